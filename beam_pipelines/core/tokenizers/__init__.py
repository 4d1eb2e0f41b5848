"""Turns text into token ids. `tokenizer.py` has the one class that does so, whatever its kind.

A tokenizer is had in three ways: `loading.py` opens a ready-made one, `learning.py` learns one from
the counts of `term_counts.py`, and `trimming.py` fits a published one to a corpus. The first two
write its files with `building.py`.
"""
