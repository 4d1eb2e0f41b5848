"""A model's weights at rest: NumPy arrays, each named by its place in the model."""

import re
from typing import TypeAlias

import numpy as np

Arrays: TypeAlias = dict[str, np.ndarray]
TOKEN_TABLE = "tokens.table"  # The end of its name, in every family.


HEAD = "classifier."  # How the names of the weights that depend on the labels start.


def is_by_token(name: str) -> bool:
    """Whether a weight has one row for each piece of the vocabulary."""
    return name.endswith((TOKEN_TABLE, "output_bias"))


def output_layer(arrays: Arrays) -> list[str]:
    """The names of the weights whose last axis is the classes."""
    return [name for name in arrays if re.fullmatch(r"classifier\.(output\.)?(kernel|bias)", name)]
