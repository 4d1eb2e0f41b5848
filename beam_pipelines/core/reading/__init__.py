"""Finds input files, and reads them as posts or as tables."""
