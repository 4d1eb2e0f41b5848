"""ModernBERT (Warner et al. 2024), weight for weight, with attention confined to each packed post.

Rotary positions and the local window depend only on the distance between two tokens, so both can
count from the start of the row, whichever post a token is of.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from beam_pipelines.core.records.packing import PackedTexts
from trainer.families.modernbert import ModernBertConfig
from trainer.model_folder.weights import Arrays
from trainer.models import layers
from trainer.models.layers import Attention, Dense, Dropout, Embedding, LayerNorm
from trainer.models.model import Classifier, Encoder, MaskedLanguageModel
from trainer.models.module import Module, Tensor, weight


@dataclass(frozen=True)
class Rotation:
    """Turns each pair of a head's units by an angle that grows with the token's place."""

    cos: Tensor  # [batch or 1, 1, tokens, head width / 2]
    sin: Tensor

    @classmethod
    def at(cls, places: Tensor, head_width: int, theta: float) -> "Rotation":
        speeds = np.float32(theta) ** -(np.arange(0, head_width, 2, dtype=np.float32) / head_width)
        angles = ops.cast(places, "float32")[:, None, :, None] * speeds
        return cls(ops.cos(angles), ops.sin(angles))

    def __call__(self, x: Tensor) -> Tensor:
        """x: [batch, heads, tokens, head width]"""
        first, second = ops.split(x, 2, axis=-1)
        cos, sin = ops.cast(self.cos, x.dtype), ops.cast(self.sin, x.dtype)
        return ops.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Sight(NamedTuple):
    """How the queries of a layer see its keys."""

    bias: Tensor  # [batch, 1, queries, keys]
    turn_queries: Rotation
    turn_keys: Rotation


class GatedFeedForward(Module):
    def __init__(self, config: ModernBertConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.expand = Dense(width, inner, config.mlp_bias)
        self.gate = Dense(width, inner, config.mlp_bias)
        self.contract = Dense(inner, width, config.mlp_bias)
        self.config = config

    def __call__(self, x: Tensor, dropout: Dropout) -> Tensor:
        inner = layers.activate(self.expand(x), self.config.hidden_activation) * self.gate(x)
        return self.contract(dropout(inner, self.config.mlp_dropout))


class ModernBertLayer(Module):
    def __init__(self, config: ModernBertConfig, index: int) -> None:
        self.attention_norm = _norm(config) if index else None  # The embeddings have just had one.
        self.attention = Attention(
            config.hidden_size,
            config.num_attention_heads,
            config.attention_dropout,
            config.attention_bias,
        )
        self.feed_forward_norm = _norm(config)
        self.feed_forward = GatedFeedForward(config)
        self.is_global = index % config.global_attn_every_n_layers == 0

    def __call__(self, x: Tensor, sight: Sight, dropout: Dropout, at: Tensor | None) -> Tensor:
        """The output of every token, or of those `at` some positions."""
        normed = self.attention_norm(x) if self.attention_norm else x
        memory = self.attention.remember(normed)
        memory = memory._replace(keys=sight.turn_keys(memory.keys))
        if at is not None:
            x, normed = layers.take_positions(x, at), layers.take_positions(normed, at)
        attended = self.attention(normed, memory, sight.bias, dropout, sight.turn_queries)
        x = x + dropout(attended, self.attention.dropout_rate)
        return x + self.feed_forward(self.feed_forward_norm(x), dropout)


class _ModernBert(Encoder):
    config: ModernBertConfig

    def __init__(self, config: ModernBertConfig, dtype: str) -> None:
        super().__init__(config, dtype)
        self.tokens = Embedding(config.vocab_size, config.hidden_size)
        self.embedding_norm = _norm(config)
        self.layers = [ModernBertLayer(config, n) for n in range(config.num_hidden_layers)]
        self.final_norm = _norm(config)
        self.transform = Dense(config.hidden_size, config.hidden_size, config.classifier_bias)
        self.transform_norm = _norm(config)

    def states(
        self,
        input_ids: Tensor,
        sequence_ids: Tensor,
        dropout: Dropout,
        at: Tensor | None = None,
        segment_ids: Tensor | None = None,
    ) -> Tensor:
        x = ops.cast(self.embedding_norm(self.tokens(input_ids)), self.dtype)
        x = dropout(x, self.config.embedding_dropout)
        *lower, last = self.layers
        sights = {each: self._sight(sequence_ids, each, None) for each in (False, True)}
        for layer in lower:
            x = layer(x, sights[layer.is_global], dropout, None)
        # Nothing reads the last layer's other outputs, so most of its work can be left undone.
        return self.final_norm(last(x, self._sight(sequence_ids, last.is_global, at), dropout, at))

    def _sight(self, sequence_ids: Tensor, is_global: bool, at: Tensor | None) -> Sight:
        config, keys = self.config, ops.arange(sequence_ids.shape[1])[None]
        queries = keys if at is None else at
        own = sequence_ids if at is None else layers.take_positions(sequence_ids, at)
        allowed = layers.same_sequence(own, sequence_ids)
        if not is_global:
            allowed &= ops.abs(queries[:, :, None] - keys[:, None]) <= config.local_attention // 2
        theta = config.global_rope_theta if is_global else config.local_rope_theta
        head_width = config.hidden_size // config.num_attention_heads
        turns = (Rotation.at(places, head_width, theta) for places in (queries, keys))
        return Sight(layers.attention_bias(allowed), *turns)

    def transformed(self, states: Tensor) -> Tensor:
        """The hidden layer that both heads have."""
        x = layers.activate(self.transform(states), self.config.classifier_activation)
        return self.transform_norm(x)

    def initial_weights(self, random: np.random.Generator) -> Arrays:
        return layers.steadied(super().initial_weights(random), len(self.layers))


class ModernBertForMaskedLm(_ModernBert, MaskedLanguageModel):
    def __init__(self, config: ModernBertConfig, dtype: str = "float32") -> None:
        super().__init__(config, dtype)
        self.output_bias = weight(config.vocab_size)

    def token_logits(self, states: Tensor) -> Tensor:
        return self.tokens.logits(self.transformed(states), self.output_bias)


class ModernBertClassifier(_ModernBert, Classifier):
    def __init__(self, config: ModernBertConfig, dtype: str = "float32") -> None:
        super().__init__(config, dtype)
        self.classifier = Dense(config.hidden_size, config.class_ranges[-1].stop)

    def class_logits(self, texts: PackedTexts, dropout: Dropout) -> Tensor:
        if self.config.classifier_pooling == "cls":
            pooled = self.states(texts.input_ids, texts.sequence_ids, dropout, texts.starts)
        else:
            slots = ops.arange(texts.starts.shape[1])[None] + 1
            members = ops.cast(layers.same_sequence(slots, texts.sequence_ids), "float32")
            shares = members / ops.maximum(ops.sum(members, -1, keepdims=True), 1)
            states = self.states(texts.input_ids, texts.sequence_ids, dropout)
            pooled = ops.matmul(ops.cast(shares, states.dtype), states)  # [rows, slots, width]
        pooled = dropout(self.transformed(pooled), self.config.classifier_dropout)
        return ops.cast(self.classifier(pooled), "float32")


def _norm(config: ModernBertConfig) -> LayerNorm:
    return LayerNorm(config.hidden_size, config.norm_eps, config.norm_bias)
