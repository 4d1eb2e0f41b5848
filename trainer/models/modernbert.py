"""ModernBERT (Warner et al. 2024), weight for weight, with attention confined to each packed post.

Rotary positions and the local window depend only on the distance between two tokens. So both can
count from the start of the row, whichever post a token is in.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from keras import ops

from trainer.families.modernbert import ModernBertConfig
from trainer.families.weights import Arrays
from trainer.models import layers
from trainer.models.first_weights import scale_residual_projections
from trainer.models.layers import (
    Attention,
    Dense,
    Dropout,
    Embedding,
    LayerNorm,
    Module,
    Tensor,
    weight,
)
from trainer.models.model import Encoder, MaskedLanguageModel


@dataclass(frozen=True)
class RotaryEmbedding:
    """RoPE: rotates each pair of a head's units by an angle that grows with the position."""

    cos: Tensor  # [batch or 1, 1, tokens, head width / 2]
    sin: Tensor

    @classmethod
    def output_positions(cls, positions: Tensor, head_width: int, theta: float) -> Self:
        exponents = np.arange(0, head_width, 2, dtype=np.float32) / head_width
        frequencies = np.float32(theta) ** -exponents
        angles = ops.cast(positions, "float32")[:, None, :, None] * frequencies
        return cls(ops.cos(angles), ops.sin(angles))

    def __call__(self, x: Tensor) -> Tensor:
        """`x` is [batch, heads, tokens, head width]."""
        first, second = ops.split(x, 2, axis=-1)
        cos, sin = ops.cast(self.cos, x.dtype), ops.cast(self.sin, x.dtype)
        return ops.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class AttentionPattern(NamedTuple):
    """The mask and the rotary embeddings that all global layers share, or all local ones."""

    bias: Tensor  # [batch, 1, queries, keys]
    query_rope: RotaryEmbedding
    key_rope: RotaryEmbedding


class GatedFeedForward(Module):
    def __init__(self, config: ModernBertConfig) -> None:
        width, inner_width = config.hidden_size, config.intermediate_size
        self.expand = Dense(width, inner_width, config.mlp_bias)
        self.gate = Dense(width, inner_width, config.mlp_bias)
        self.contract = Dense(inner_width, width, config.mlp_bias)
        self.config = config

    def __call__(self, x: Tensor, dropout: Dropout) -> Tensor:
        inner = layers.activate(self.expand(x), self.config.hidden_activation) * self.gate(x)
        return self.contract(dropout(inner, self.config.mlp_dropout))


class ModernBertLayer(Module):
    def __init__(self, config: ModernBertConfig, index: int) -> None:
        # The first layer reads the embeddings, which have just been normalized.
        self.attention_norm = _norm(config) if index > 0 else None
        self.attention = Attention(
            config.hidden_size,
            config.num_attention_heads,
            config.attention_dropout,
            config.attention_bias,
        )
        self.feed_forward_norm = _norm(config)
        self.feed_forward = GatedFeedForward(config)
        self.is_global = index % config.global_attn_every_n_layers == 0

    def __call__(
        self,
        x: Tensor,
        pattern: AttentionPattern,
        dropout: Dropout,
        output_positions: Tensor | None = None,
    ) -> Tensor:
        """Returns the output of every token, or only of those at `output_positions`."""
        normed = self.attention_norm(x) if self.attention_norm else x
        kv = self.attention.project_kv(normed)
        kv = kv._replace(keys=pattern.key_rope(kv.keys))
        if output_positions is not None:
            x, normed = (
                layers.take_positions(x, output_positions),
                layers.take_positions(normed, output_positions),
            )
        attended = self.attention(normed, kv, pattern.bias, dropout, apply_rope=pattern.query_rope)
        x = x + dropout(attended, self.attention.dropout_rate)
        return x + self.feed_forward(self.feed_forward_norm(x), dropout)


class ModernBertEncoder(Encoder):
    config: ModernBertConfig

    def __init__(self, config: ModernBertConfig, dtype: str = "float32") -> None:
        super().__init__(config, dtype)
        self.tokens = Embedding(config.vocab_size, config.hidden_size)
        self.embedding_norm = _norm(config)
        self.layers = [ModernBertLayer(config, index) for index in range(config.num_hidden_layers)]
        self.final_norm = _norm(config)
        self.transform = Dense(config.hidden_size, config.hidden_size, config.classifier_bias)
        self.transform_norm = _norm(config)

    def states(
        self,
        input_ids: Tensor,
        sequence_ids: Tensor,
        dropout: Dropout,
        output_positions: Tensor | None = None,
        segment_ids: Tensor | None = None,
    ) -> Tensor:
        x = ops.cast(self.embedding_norm(self.tokens(input_ids)), self.dtype)
        x = dropout(x, self.config.embedding_dropout)
        local_pattern = self._attention_pattern(sequence_ids, is_global=False)
        global_pattern = self._attention_pattern(sequence_ids, is_global=True)
        *lower_layers, last_layer = self.layers
        for layer in lower_layers:
            x = layer(x, global_pattern if layer.is_global else local_pattern, dropout)
        # Nothing reads the last layer's other outputs, so most of its work can be left undone.
        pattern = self._attention_pattern(sequence_ids, last_layer.is_global, output_positions)
        return self.final_norm(last_layer(x, pattern, dropout, output_positions))

    def head_input(self, states: Tensor) -> Tensor:
        """Applies the hidden layer that the masked-LM head and a classifier share."""
        x = layers.activate(self.transform(states), self.config.classifier_activation)
        return self.transform_norm(x)

    def initial_weights(self, random: np.random.Generator) -> Arrays:
        return scale_residual_projections(super().initial_weights(random), len(self.layers))

    def _attention_pattern(
        self, sequence_ids: Tensor, is_global: bool, output_positions: Tensor | None = None
    ) -> AttentionPattern:
        config = self.config
        key_positions = ops.arange(ops.shape(sequence_ids)[1], dtype="int32")[None]
        query_positions = key_positions if output_positions is None else output_positions
        query_ids = (
            sequence_ids
            if output_positions is None
            else layers.take_positions(sequence_ids, output_positions)
        )
        allowed = layers.same_sequence(query_ids, sequence_ids)
        if not is_global:
            distances = ops.abs(query_positions[:, :, None] - key_positions[:, None])
            allowed &= distances <= config.local_attention // 2
        theta = config.global_rope_theta if is_global else config.local_rope_theta
        head_width = config.hidden_size // config.num_attention_heads
        return AttentionPattern(
            bias=layers.attention_bias(allowed),
            query_rope=RotaryEmbedding.output_positions(query_positions, head_width, theta),
            key_rope=RotaryEmbedding.output_positions(key_positions, head_width, theta),
        )


class ModernBertForMaskedLm(ModernBertEncoder, MaskedLanguageModel):
    def __init__(self, config: ModernBertConfig, dtype: str = "float32") -> None:
        super().__init__(config, dtype)
        self.output_bias = weight(config.vocab_size)

    def token_logits(self, states: Tensor) -> Tensor:
        return self.tokens.logits(self.head_input(states), self.output_bias)


def _norm(config: ModernBertConfig) -> LayerNorm:
    return LayerNorm(config.hidden_size, config.norm_eps, config.norm_bias)
