"""The dataset folder: its log, its one writer, and what is derived from it."""
