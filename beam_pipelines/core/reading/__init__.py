"""Finds input files, and reads them as posts or as tables.

Start at `find_files`, which turns a path, a folder, a glob or an archive into InputFiles.
`read_posts` turns one of those into posts and rejects, and `raw_blocks` packs these into Arrow
tables for the pipelines. Commands that need a file's own columns use `open_table` and
`write_table`. `formats/` parses each file format, and `platforms/` knows each platform's JSON.
"""
