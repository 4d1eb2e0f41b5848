"""Devices, inputs, the optimizer, the loop and checkpoints. It knows no model family."""
