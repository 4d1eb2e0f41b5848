"""GPT-2 (Radford et al. 2019), weight for weight, with attention confined to each packed post."""

import numpy as np
from keras import ops

from beam_pipelines.core.records.packing import PackedTexts
from trainer.families.gpt import GptConfig
from trainer.families.weights import Arrays
from trainer.models.first_weights import scale_residual_projections
from trainer.models.layers import (
    Attention,
    Dropout,
    Embedding,
    FeedForward,
    LayerNorm,
    Module,
    PackedPast,
    Past,
    Tensor,
)
from trainer.models.model import Model


class GptLayer(Module):
    def __init__(self, config: GptConfig, index: int) -> None:
        width, epsilon, bias = config.n_embd, config.layer_norm_epsilon, config.bias
        self.attention_norm = LayerNorm(width, epsilon, bias)
        self.attention = Attention(width, config.n_head, config.attn_pdrop, bias)
        self.feed_forward_norm = LayerNorm(width, epsilon, bias)
        self.feed_forward = FeedForward(width, config.inner_width, config.activation_function, bias)
        self.index = index
        self.dropout_rate = config.resid_pdrop

    def __call__(self, x: Tensor, past: Past, dropout: Dropout) -> Tensor:
        normed = self.attention_norm(x)
        kv = past.update(self.index, self.attention.project_kv(normed))
        x = x + dropout(self.attention(normed, kv, past.bias, dropout), self.dropout_rate)
        return x + dropout(self.feed_forward(self.feed_forward_norm(x)), self.dropout_rate)


class Gpt(Model):
    config: GptConfig

    def __init__(self, config: GptConfig, dtype: str = "float32") -> None:
        super().__init__(config, dtype)
        self.tokens = Embedding(config.vocab_size, config.n_embd)
        self.positions = Embedding(config.n_positions, config.n_embd)
        self.layers = [GptLayer(config, index) for index in range(config.n_layer)]
        self.final_norm = LayerNorm(config.n_embd, config.layer_norm_epsilon, config.bias)

    def __call__(self, input_ids: Tensor, past: Past, dropout: Dropout) -> Tensor:
        """Maps ids, [batch, length], to final states, [batch, length, width]."""
        x = self.tokens(input_ids) + self.positions(past.positions)
        x = dropout(ops.cast(x, self.dtype), self.config.embd_pdrop)
        for layer in self.layers:
            x = layer(x, past, dropout)
        return self.final_norm(x)

    def token_states(self, texts: PackedTexts) -> Tensor:
        return self(texts.input_ids, PackedPast(texts.sequence_ids), Dropout())

    def token_logits(self, states: Tensor) -> Tensor:
        """Returns the logits of the next token: […, width] -> […, vocabulary]."""
        return self.tokens.logits(states)

    def initial_weights(self, random: np.random.Generator) -> Arrays:
        return scale_residual_projections(super().initial_weights(random), self.config.n_layer)
