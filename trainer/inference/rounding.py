"""Kernels rounded to bfloat16. A new token reads every kernel once, so their size is its cost."""

import copy
from typing import Any

import tensorflow as tf

from trainer.models.layers import Dense
from trainer.models.module import Module, Tensor


class RoundedDense:
    """Takes and gives float32, so that only the matrix product is rounded."""

    def __init__(self, rows: Tensor, bias: Tensor | None = None) -> None:
        # [outputs, inputs], which a few rows of input multiply faster than its transpose.
        self._rows = tf.cast(rows, tf.bfloat16)
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        flat = tf.reshape(tf.cast(x, tf.bfloat16), [-1, x.shape[-1]])
        y = tf.cast(tf.matmul(flat, self._rows, transpose_b=True), tf.float32)
        return tf.reshape(y if self._bias is None else y + self._bias, [*x.shape[:-1], -1])


def rounded(part: Any) -> Any:
    """A twin of a model, or of a part of one, whose dense layers are rounded."""
    if isinstance(part, Dense):
        return RoundedDense(tf.transpose(part.kernel), part.bias)
    if isinstance(part, list):
        return list(map(rounded, part))
    if not isinstance(part, Module):
        return part
    twin = copy.copy(part)
    vars(twin).update({name: rounded(value) for name, value in vars(part).items()})
    return twin
