"""TEMPORARY: these names have moved to layers.py and model.py."""

from trainer.models.layers import Module, Tensor
from trainer.models.model import Model

__all__ = ["Model", "Module", "Tensor"]
