"""BART (Lewis et al. 2020), weight for weight, with all attention confined to each packed post."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from beam_pipelines.core.records.packing import PackedTexts
from trainer.families.bart import UNUSED_POSITIONS, BartConfig
from trainer.families.weights import Arrays
from trainer.models import layers
from trainer.models.first_weights import copy_the_input
from trainer.models.layers import (
    Attention,
    Dropout,
    Embedding,
    FeedForward,
    KeysValues,
    LayerNorm,
    Module,
    Past,
    Tensor,
    weight,
)
from trainer.models.model import Model

_NORM_EPSILON = 1e-5


class EncoderOutput(NamedTuple):
    """The encoder's output, in the form in which the decoder reads it."""

    cross_kv: Sequence[KeysValues]  # The keys and values of each decoder layer's cross-attention.
    sequence_ids: Tensor  # [batch, source length]


class BartEncoderLayer(Module):
    def __init__(self, config: BartConfig, heads: int, inner_width: int) -> None:
        width = config.d_model
        self.attention = Attention(width, heads, config.attention_dropout)
        self.attention_norm = LayerNorm(width, _NORM_EPSILON)
        self.feed_forward = FeedForward(width, inner_width, config.activation_function)
        self.feed_forward_norm = LayerNorm(width, _NORM_EPSILON)
        self.config = config

    def self_attend(self, x: Tensor, kv: KeysValues, bias: Tensor, dropout: Dropout) -> Tensor:
        attended = self.attention(x, kv, bias, dropout)
        return self.attention_norm(x + dropout(attended, self.config.dropout))

    def apply_feed_forward(self, x: Tensor, dropout: Dropout) -> Tensor:
        y = self.feed_forward(x, lambda inner: dropout(inner, self.config.activation_dropout))
        return self.feed_forward_norm(x + dropout(y, self.config.dropout))


class BartDecoderLayer(BartEncoderLayer):
    def __init__(self, config: BartConfig, heads: int, inner_width: int) -> None:
        super().__init__(config, heads, inner_width)
        self.cross_attention = Attention(config.d_model, heads, config.attention_dropout)
        self.cross_attention_norm = LayerNorm(config.d_model, _NORM_EPSILON)

    def cross_attend(self, x: Tensor, kv: KeysValues, bias: Tensor, dropout: Dropout) -> Tensor:
        attended = self.cross_attention(x, kv, bias, dropout)
        return self.cross_attention_norm(x + dropout(attended, self.config.dropout))


class InputBlock(Module):
    """Adds positions to the token embeddings and normalizes them. Each stack has its own."""

    def __init__(self, config: BartConfig, dtype: str) -> None:
        rows = config.max_position_embeddings + UNUSED_POSITIONS
        self.positions = Embedding(rows, config.d_model)
        self.norm = LayerNorm(config.d_model, _NORM_EPSILON)
        self.config, self.dtype = config, dtype

    def __call__(self, embedded: Tensor, positions: Tensor, dropout: Dropout) -> Tensor:
        # The table is cut, since OpenVINO 2026.5 adds an offset to a batch's positions wrongly.
        x = embedded * self.config.embedding_scale
        x = x + ops.take(self.positions.table[UNUSED_POSITIONS:], positions, axis=0)
        return dropout(ops.cast(self.norm(x), self.dtype), self.config.dropout)


class Bart(Model):
    config: BartConfig

    def __init__(self, config: BartConfig, dtype: str = "float32") -> None:
        super().__init__(config, dtype)
        self.tokens = Embedding(config.vocab_size, config.d_model)
        self.encoder_entry = InputBlock(config, dtype)
        self.encoder_layers = [
            BartEncoderLayer(config, config.encoder_attention_heads, config.encoder_ffn_dim)
            for _ in range(config.encoder_layers)
        ]
        self.decoder_entry = InputBlock(config, dtype)
        self.decoder_layers = [
            BartDecoderLayer(config, config.decoder_attention_heads, config.decoder_ffn_dim)
            for _ in range(config.decoder_layers)
        ]
        self.output_bias = weight(config.vocab_size)

    def encode(self, input_ids: Tensor, sequence_ids: Tensor, dropout: Dropout) -> EncoderOutput:
        """Runs the encoder. Both kinds of ids are [batch, source length]."""
        x = self._encoder_states(input_ids, sequence_ids, dropout)
        cross_kv = [layer.cross_attention.project_kv(x) for layer in self.decoder_layers]
        return EncoderOutput(cross_kv, sequence_ids)

    def token_states(self, texts: PackedTexts) -> Tensor:
        return self._encoder_states(texts.input_ids, texts.sequence_ids, Dropout())

    def _encoder_states(self, input_ids: Tensor, sequence_ids: Tensor, dropout: Dropout) -> Tensor:
        positions = layers.positions_in_sequence(sequence_ids)
        x = self.encoder_entry(self.tokens(input_ids), positions, dropout)
        bias = layers.attention_bias(layers.same_sequence(sequence_ids, sequence_ids))
        for layer in self.encoder_layers:
            x = layer.self_attend(x, layer.attention.project_kv(x), bias, dropout)
            x = layer.apply_feed_forward(x, dropout)
        return x

    def decode(
        self,
        input_ids: Tensor,
        sequence_ids: Tensor,
        past: Past,
        source: EncoderOutput,
        dropout: Dropout,
    ) -> Tensor:
        """Returns the decoder's final states, [batch, length, width].

        A token attends to the source post that has its own sequence id.
        """
        x = self.decoder_entry(self.tokens(input_ids), past.positions, dropout)
        source_bias = layers.attention_bias(layers.same_sequence(sequence_ids, source.sequence_ids))
        for index, layer in enumerate(self.decoder_layers):
            kv = past.update(index, layer.attention.project_kv(x))
            x = layer.self_attend(x, kv, past.bias, dropout)
            x = layer.cross_attend(x, source.cross_kv[index], source_bias, dropout)
            x = layer.apply_feed_forward(x, dropout)
        return x

    def token_logits(self, states: Tensor) -> Tensor:
        """Returns the logits of the next token: […, width] -> […, vocabulary]."""
        return self.tokens.logits(states, self.output_bias)

    def initial_weights(self, random: np.random.Generator) -> Arrays:
        return copy_the_input(super().initial_weights(random), self.config, random)
