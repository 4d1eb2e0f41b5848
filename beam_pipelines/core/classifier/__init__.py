"""Runs a compiled classifier, without TensorFlow, so that workers can label posts."""
