"""Which input files a dataset has read, and how far."""
