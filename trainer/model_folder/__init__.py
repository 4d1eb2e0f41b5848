"""A model at rest: its folder, its checkpoints and its weights. It needs no TensorFlow."""
