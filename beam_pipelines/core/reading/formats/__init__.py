"""Recognizes and parses each file format."""
