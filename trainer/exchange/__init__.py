"""Exchanges models with Hugging Face and with Google's TF1 code. It needs no TensorFlow."""
