"""Where pipelines run: file systems, runners and worker processes."""
