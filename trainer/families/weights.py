"""The names and shapes of a model's weights, which are known without building the model.

A weight is named by its attribute path in the model, as in "bert.layers.0.attention.query.kernel".
Checkpoints store these names. The shape functions here mirror the layers in `trainer.models`.
"""

import re
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

Arrays: TypeAlias = dict[str, np.ndarray]  # A model's weights, by name.
WeightShapes: TypeAlias = dict[str, tuple[int, ...]]
# A weight's shape, a module's parts by name, a list of layers, or None for a part that is left out.
ShapeTree: TypeAlias = "tuple[int, ...] | Mapping[str, ShapeTree] | list[ShapeTree] | None"
ModuleShapes: TypeAlias = dict[str, ShapeTree]

TOKEN_TABLE = "tokens.table"  # In every family, the name of the token embeddings ends with this.
CLASSIFIER_PREFIX = "classifier."  # The names of a classification head's weights start with this.


def has_row_per_token(name: str) -> bool:
    """True if the weight has one row for each piece of the vocabulary."""
    return name.endswith((TOKEN_TABLE, "output_bias"))


def has_column_per_class(name: str) -> bool:
    """True for the kernel and the bias of a classifier's output layer."""
    return re.fullmatch(r"classifier\.(output\.)?(kernel|bias)", name) is not None


def dense_shapes(inputs: int, outputs: int, use_bias: bool = True) -> ModuleShapes:
    return {"kernel": (inputs, outputs), "bias": (outputs,) if use_bias else None}


def norm_shapes(width: int, use_bias: bool = True) -> ModuleShapes:
    return {"scale": (width,), "bias": (width,) if use_bias else None}


def embedding_shapes(count: int, width: int) -> ModuleShapes:
    return {"table": (count, width)}


def attention_shapes(width: int, use_bias: bool = True) -> ModuleShapes:
    projections = ("query", "key", "value", "output")
    return {name: dense_shapes(width, width, use_bias) for name in projections}


def feed_forward_shapes(width: int, inner_width: int, use_bias: bool = True) -> ModuleShapes:
    return {
        "expand": dense_shapes(width, inner_width, use_bias),
        "contract": dense_shapes(inner_width, width, use_bias),
    }


def post_norm_layer_shapes(width: int, inner_width: int) -> ModuleShapes:
    """Returns the shapes of the original transformer's encoder layer, which BERT and BART have."""
    return {
        "attention": attention_shapes(width),
        "attention_norm": norm_shapes(width),
        "feed_forward": feed_forward_shapes(width, inner_width),
        "feed_forward_norm": norm_shapes(width),
    }


def flatten_shapes(tree: ShapeTree, path: tuple[str, ...] = ()) -> WeightShapes:
    """Returns every shape in `tree` under its dotted name, in the tree's order."""
    if tree is None:
        return {}
    if isinstance(tree, tuple):
        return {".".join(path): tree}
    shapes: WeightShapes = {}
    for key, part in enumerate(tree) if isinstance(tree, list) else tree.items():
        shapes |= flatten_shapes(part, (*path, str(key)))
    return shapes
