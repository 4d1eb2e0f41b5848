"""BERT, RoBERTa and DistilBERT, weight for weight, with attention confined to each packed post."""

import numpy as np
from keras import ops

from trainer.families.bert import BertConfig
from trainer.families.weights import Arrays
from trainer.models import layers
from trainer.models.first_weights import attend_to_neighbours
from trainer.models.layers import (
    Attention,
    Dense,
    Dropout,
    Embedding,
    FeedForward,
    LayerNorm,
    Module,
    Tensor,
    weight,
)
from trainer.models.model import Encoder, MaskedLanguageModel


class BertLayer(Module):
    def __init__(self, config: BertConfig) -> None:
        width = config.hidden_size
        self.attention = Attention(
            width, config.num_attention_heads, config.attention_probs_dropout_prob
        )
        self.attention_norm = LayerNorm(width, config.layer_norm_eps)
        self.feed_forward = FeedForward(width, config.intermediate_size, config.hidden_act)
        self.feed_forward_norm = LayerNorm(width, config.layer_norm_eps)
        self.dropout_rate = config.hidden_dropout_prob

    def __call__(self, x: Tensor, context: Tensor, bias: Tensor, dropout: Dropout) -> Tensor:
        """`x` attends to `context`. It is all of that, or the tokens whose output is wanted."""
        attended = self.attention(x, self.attention.project_kv(context), bias, dropout)
        x = self.attention_norm(x + dropout(attended, self.dropout_rate))
        return self.feed_forward_norm(x + dropout(self.feed_forward(x), self.dropout_rate))


class Bert(Module):
    """The embeddings and the layers. Their stored names start with "bert.", as Google's do."""

    def __init__(self, config: BertConfig, dtype: str) -> None:
        width = config.hidden_size
        self.tokens = Embedding(config.vocab_size, width)
        self.positions = Embedding(config.max_position_embeddings, width)
        self.segments = Embedding(config.num_segments, width) if config.num_segments else None
        self.embedding_norm = LayerNorm(width, config.layer_norm_eps)
        self.layers = [BertLayer(config) for _ in range(config.num_hidden_layers)]
        self.pooler = Dense(width, width) if config.has_pooler else None
        self.dropout_rate = config.hidden_dropout_prob
        self.dtype = dtype

    def __call__(
        self,
        input_ids: Tensor,
        segment_ids: Tensor,
        sequence_ids: Tensor,
        dropout: Dropout,
        output_positions: Tensor | None = None,
    ) -> Tensor:
        """Returns the final states, as `Encoder.states` describes them."""
        x = self.tokens(input_ids) + self.positions(layers.positions_in_sequence(sequence_ids))
        if self.segments:
            x = x + self.segments(segment_ids)
        x = dropout(ops.cast(self.embedding_norm(x), self.dtype), self.dropout_rate)

        bias = layers.attention_bias(layers.same_sequence(sequence_ids, sequence_ids))
        for layer in self.layers[:-1]:
            x = layer(x, x, bias, dropout)
        if output_positions is None:
            return self.layers[-1](x, x, bias, dropout)

        # Nothing reads the last layer's other outputs, so most of its work can be left undone.
        query_ids = layers.take_positions(sequence_ids, output_positions)
        bias = layers.attention_bias(layers.same_sequence(query_ids, sequence_ids))
        return self.layers[-1](layers.take_positions(x, output_positions), x, bias, dropout)


class BertEncoder(Encoder):
    config: BertConfig

    def __init__(self, config: BertConfig, dtype: str = "float32") -> None:
        super().__init__(config, dtype)
        self.bert = Bert(config, dtype)

    def states(
        self,
        input_ids: Tensor,
        sequence_ids: Tensor,
        dropout: Dropout,
        output_positions: Tensor | None = None,
        segment_ids: Tensor | None = None,
    ) -> Tensor:
        segment_ids = ops.zeros_like(input_ids) if segment_ids is None else segment_ids
        return self.bert(input_ids, segment_ids, sequence_ids, dropout, output_positions)

    def head_input(self, states: Tensor) -> Tensor:
        """Applies the pooler, which makes the state of [CLS] a summary of its text."""
        return ops.tanh(self.bert.pooler(states)) if self.bert.pooler else states

    def initial_weights(self, random: np.random.Generator) -> Arrays:
        return attend_to_neighbours(super().initial_weights(random), self.config)


class BertForMaskedLm(BertEncoder, MaskedLanguageModel):
    def __init__(self, config: BertConfig, dtype: str = "float32") -> None:
        super().__init__(config, dtype)
        self.transform = Dense(config.hidden_size, config.hidden_size)
        self.transform_norm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.output_bias = weight(config.vocab_size)
        self.next_sentence = Dense(config.hidden_size, 2) if config.has_pooler else None

    def token_logits(self, states: Tensor) -> Tensor:
        x = layers.activate(self.transform(states), self.config.mlm_activation)
        return self.bert.tokens.logits(self.transform_norm(x), self.output_bias)

    def next_sentence_logits(self, first_state: Tensor) -> Tensor:
        assert self.next_sentence
        return ops.cast(self.next_sentence(self.head_input(first_state)), "float32")
