"""The classification head, which fits on any encoder, and the pooling that feeds it."""

import keras
from keras import ops

from trainer.families.config import HeadConfig
from trainer.models.layers import Dense, Dropout, Module, Tensor, same_sequence

_HIDDEN_ACTIVATIONS = {"tanh": ops.tanh, "relu": ops.relu}


class ClassificationHead(Module):
    """Turns one vector for each text into logits: an optional hidden layer, then a linear one."""

    def __init__(self, config: HeadConfig, width: int, num_classes: int) -> None:
        self.hidden = Dense(width, width) if config.hidden_activation else None
        self.output = Dense(width, num_classes)
        self.config = config

    def __call__(self, pooled: Tensor, dropout: Dropout) -> Tensor:
        """Maps [..., width] to float32 [..., classes]."""
        x = pooled
        if self.hidden and self.config.hidden_activation:
            activation = _HIDDEN_ACTIVATIONS[self.config.hidden_activation]
            x = activation(self.hidden(dropout(x, self.config.input_dropout)))
        return ops.cast(self.output(dropout(x, self.config.dropout)), "float32")

    def weights(self) -> dict[str, keras.Variable]:
        """A head of one layer is stored as that layer: "kernel", and not "output.kernel"."""
        return super().weights() if self.hidden else self.output.weights()


def mean_pool(states: Tensor, sequence_ids: Tensor, slots: int) -> Tensor:
    """Averages the states of each packed text: [rows, length, width] -> [rows, slots, width].

    A slot that holds no text gets zeros.
    """
    slot_ids = ops.arange(slots)[None] + 1  # Sequence ids count from 1.
    members = ops.cast(same_sequence(slot_ids, sequence_ids), "float32")  # [rows, slots, length]
    token_weights = members / ops.maximum(ops.sum(members, -1, keepdims=True), 1)
    return ops.matmul(ops.cast(token_weights, states.dtype), states)
