"""Saves transformers' tensors as Google's run_pretraining.py would have."""

import numpy as np
import tensorflow as tf

_RENAMED = [
    ("layer.", "layer_"),
    ("LayerNorm.weight", "LayerNorm.gamma"),
    ("LayerNorm.bias", "LayerNorm.beta"),
    ("_embeddings.weight", "_embeddings"),
    ("predictions.bias", "predictions.output_bias"),
    ("seq_relationship.weight", "seq_relationship.output_weights"),
    ("seq_relationship.bias", "seq_relationship.output_bias"),
    (".weight", ".kernel"),
    (".", "/"),
]


def write_tf1(tensors, prefix):
    stored = {"global_step": np.int64(1000)}
    for name, tensor in tensors.items():
        for before, after in _RENAMED:
            name = name.replace(before, after)
        tensor = tensor.T if name.endswith("kernel") else tensor
        stored |= {name: tensor, f"{name}/adam_m": tensor + 1, f"{name}/adam_v": tensor**2}
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(stored),
        shape_and_slices=[""] * len(stored),
        tensors=list(map(tf.constant, stored.values())),
    )
