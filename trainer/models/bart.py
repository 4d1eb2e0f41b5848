"""BART (Lewis et al. 2020), weight for weight, with all attention confined to each packed post."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from beam_pipelines.core.records.packing import PackedTexts
from trainer.families.bart import BartConfig
from trainer.model_folder.weights import Arrays
from trainer.models import layers
from trainer.models.first_weights import copying_start
from trainer.models.layers import (
    Attention,
    Dropout,
    Embedding,
    FeedForward,
    KeysValues,
    LayerNorm,
    Past,
)
from trainer.models.module import Model, Module, Tensor, weight

_EPSILON = 1e-5
_UNUSED_POSITIONS = 2  # Published position tables begin with two rows that nothing reads.


class Source(NamedTuple):
    """An encoded input, as the decoder reads it."""

    memories: Sequence[KeysValues]  # One for each decoder layer.
    sequence_ids: Tensor  # [batch, source length]


class EncoderLayer(Module):
    def __init__(self, config: BartConfig, heads: int, inner: int) -> None:
        width = config.d_model
        self.attention = Attention(width, heads, config.attention_dropout)
        self.attention_norm = LayerNorm(width, _EPSILON)
        self.feed_forward = FeedForward(width, inner, config.activation_function)
        self.feed_forward_norm = LayerNorm(width, _EPSILON)
        self.config = config

    def attend(self, x: Tensor, memory: KeysValues, bias: Tensor, dropout: Dropout) -> Tensor:
        attended = self.attention(x, memory, bias, dropout)
        return self.attention_norm(x + dropout(attended, self.config.dropout))

    def transform(self, x: Tensor, dropout: Dropout) -> Tensor:
        y = self.feed_forward(x, lambda inner: dropout(inner, self.config.activation_dropout))
        return self.feed_forward_norm(x + dropout(y, self.config.dropout))


class DecoderLayer(EncoderLayer):
    def __init__(self, config: BartConfig, heads: int, inner: int) -> None:
        super().__init__(config, heads, inner)
        self.cross_attention = Attention(config.d_model, heads, config.attention_dropout)
        self.cross_attention_norm = LayerNorm(config.d_model, _EPSILON)

    def consult(self, x: Tensor, memory: KeysValues, bias: Tensor, dropout: Dropout) -> Tensor:
        attended = self.cross_attention(x, memory, bias, dropout)
        return self.cross_attention_norm(x + dropout(attended, self.config.dropout))


class Entry(Module):
    """How tokens enter the encoder or the decoder. Each has positions and a norm of its own."""

    def __init__(self, config: BartConfig, dtype: str) -> None:
        rows = config.max_position_embeddings + _UNUSED_POSITIONS
        self.positions = Embedding(rows, config.d_model)
        self.norm = LayerNorm(config.d_model, _EPSILON)
        self.config, self.dtype = config, dtype

    def __call__(self, embedded: Tensor, positions: Tensor, dropout: Dropout) -> Tensor:
        x = embedded * self.config.embedding_scale + self.positions(positions + _UNUSED_POSITIONS)
        return dropout(ops.cast(self.norm(x), self.dtype), self.config.dropout)


class Bart(Model):
    config: BartConfig

    def __init__(self, config: BartConfig, dtype: str = "float32") -> None:
        super().__init__(config, dtype)
        self.tokens = Embedding(config.vocab_size, config.d_model)
        self.encoder_entry = Entry(config, dtype)
        self.encoder_layers = [
            EncoderLayer(config, config.encoder_attention_heads, config.encoder_ffn_dim)
            for _ in range(config.encoder_layers)
        ]
        self.decoder_entry = Entry(config, dtype)
        self.decoder_layers = [
            DecoderLayer(config, config.decoder_attention_heads, config.decoder_ffn_dim)
            for _ in range(config.decoder_layers)
        ]
        self.output_bias = weight(config.vocab_size)

    def encode(self, input_ids: Tensor, sequence_ids: Tensor, dropout: Dropout) -> Source:
        """Both are [batch, source length]; `sequence_ids` tells posts apart, and 0 is padding."""
        x = self._encoder_states(input_ids, sequence_ids, dropout)
        memories = [layer.cross_attention.remember(x) for layer in self.decoder_layers]
        return Source(memories, sequence_ids)

    def token_states(self, texts: PackedTexts) -> Tensor:
        return self._encoder_states(texts.input_ids, texts.sequence_ids, Dropout())

    def _encoder_states(self, input_ids: Tensor, sequence_ids: Tensor, dropout: Dropout) -> Tensor:
        positions = layers.positions_in_sequence(sequence_ids)
        x = self.encoder_entry(self.tokens(input_ids), positions, dropout)
        bias = layers.attention_bias(layers.same_sequence(sequence_ids, sequence_ids))
        for layer in self.encoder_layers:
            x = layer.attend(x, layer.attention.remember(x), bias, dropout)
            x = layer.transform(x, dropout)
        return x

    def decode(
        self, input_ids: Tensor, sequence_ids: Tensor, past: Past, source: Source, dropout: Dropout
    ) -> Tensor:
        """Final states, [batch, length, width]. A token reads the source post of its own number."""
        x = self.decoder_entry(self.tokens(input_ids), past.positions, dropout)
        source_bias = layers.attention_bias(layers.same_sequence(sequence_ids, source.sequence_ids))
        for index, layer in enumerate(self.decoder_layers):
            memory = past.extended(index, layer.attention.remember(x))
            x = layer.attend(x, memory, past.bias, dropout)
            x = layer.consult(x, source.memories[index], source_bias, dropout)
            x = layer.transform(x, dropout)
        return x

    def token_logits(self, states: Tensor) -> Tensor:
        """Of the token that comes next: […, width] -> […, vocabulary]"""
        return self.tokens.logits(states, self.output_bias)

    def initial_weights(self, random: np.random.Generator) -> Arrays:
        return copying_start(super().initial_weights(random), self.config, random)
