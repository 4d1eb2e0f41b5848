"""Lets a classifier read a sentence-transformers model's embedding, the mean of its tokens' states.

Such a model was trained for that mean, and a few labels teach far more from it than from the first
token, which is all that a BERT's classifier reads in transformers. So the model gains a last layer
that puts the mean into every token. It stays an ordinary BERT, which any program can run.
"""

from dataclasses import replace

import numpy as np

from trainer.families import family_of
from trainer.families.bert import BertConfig
from trainer.families.weights import Arrays
from trainer.model_folder.pretrained import Pretrained

# The values and the output each multiply the mean by this, so that it drowns a token's own state.
_GAIN = 8.0
_POOLER_GAIN = 0.5  # It keeps the pooler's tanh nearly linear.


def with_mean_pooling(source: Pretrained) -> Pretrained:
    """Returns a classifier with the added layer, or as it is if it does not embed by the mean."""
    config = source.config
    if not (_embeds_by_mean(source) and isinstance(config, BertConfig)):
        return source
    layer = f"bert.layers.{config.num_hidden_layers}."
    config = replace(config, num_hidden_layers=config.num_hidden_layers + 1)
    identity = np.eye(config.width, dtype=np.float32)

    def read_weights() -> Arrays:
        # With queries and keys of zero, attention is even. A feed-forward of zeros adds nothing.
        added = {
            name: np.full(shape, name.endswith(".scale"), np.float32)
            for name, shape in family_of(config).weight_shapes(config).items()
            if name.startswith((layer, "bert.pooler."))
        }
        for projection in ("value", "output"):
            added[f"{layer}attention.{projection}.kernel"] = _GAIN * identity
        if config.has_pooler:
            added["bert.pooler.kernel"] = _POOLER_GAIN * identity
        return source.read_weights() | added

    notes = (*source.notes, "It gains a last layer, which takes the mean of a text's tokens.")
    return replace(source, config=config, read_weights=read_weights, notes=notes)


def head_inputs(source: Pretrained, embeddings: np.ndarray) -> np.ndarray | None:
    """Returns what the head's one layer first reads for these embeddings, [texts, width].

    It is None unless `with_mean_pooling` has given the model its added layer and its pooler.
    """
    config = source.config
    if not (_embeds_by_mean(source) and isinstance(config, BertConfig) and config.has_pooler):
        return None
    centred = embeddings - embeddings.mean(axis=1, keepdims=True)
    return np.tanh(_POOLER_GAIN * centred / centred.std(axis=1, keepdims=True))


def _embeds_by_mean(source: Pretrained) -> bool:
    return source.state.details.pooling == "mean"
