"""Labelled tables: their classes, their splits and their scores. It needs no TensorFlow."""
