"""Plumbing that knows nothing of posts: files, Cloud Storage, JSON, hashes and the console."""
