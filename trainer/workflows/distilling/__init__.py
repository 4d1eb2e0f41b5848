"""Distils a classifier into a small, fast student: the body of rondine-distill."""
