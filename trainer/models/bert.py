"""BERT, RoBERTa and DistilBERT, weight for weight, with attention confined to each packed post."""

import numpy as np
from keras import ops

from beam_pipelines.core.records.packing import PackedTexts
from trainer.families.bert import BertConfig
from trainer.model_folder.weights import Arrays
from trainer.models import layers
from trainer.models.first_weights import NeighbourStart
from trainer.models.layers import Attention, Dense, Dropout, Embedding, FeedForward, LayerNorm
from trainer.models.model import Classifier, Encoder, MaskedLanguageModel
from trainer.models.module import Module, Tensor, weight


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
        """`x` is `context`, or only those of its tokens whose output is wanted."""
        attended = self.attention(x, self.attention.remember(context), bias, dropout)
        x = self.attention_norm(x + dropout(attended, self.dropout_rate))
        return self.feed_forward_norm(x + dropout(self.feed_forward(x), self.dropout_rate))


class Bert(Module):
    """The backbone, without a head."""

    def __init__(self, config: BertConfig, dtype: str, has_pooler: bool) -> None:
        width = config.hidden_size
        self.tokens = Embedding(config.vocab_size, width)
        self.positions = Embedding(config.max_position_embeddings, width)
        self.segments = Embedding(config.segments, width) if config.segments else None
        self.embedding_norm = LayerNorm(width, config.layer_norm_eps)
        self.layers = [BertLayer(config) for _ in range(config.num_hidden_layers)]
        self.pooler = Dense(width, width) if has_pooler else None
        self.dropout_rate = config.hidden_dropout_prob
        self.dtype = dtype

    def __call__(
        self,
        input_ids: Tensor,
        segment_ids: Tensor,
        sequence_ids: Tensor,
        dropout: Dropout,
        at: Tensor | None = None,
    ) -> Tensor:
        """See `Encoder.states`."""
        x = self.tokens(input_ids) + self.positions(layers.positions_in_sequence(sequence_ids))
        if self.segments:
            x = x + self.segments(segment_ids)
        x = dropout(ops.cast(self.embedding_norm(x), self.dtype), self.dropout_rate)

        bias = layers.attention_bias(layers.same_sequence(sequence_ids, sequence_ids))
        for layer in self.layers[:-1]:
            x = layer(x, x, bias, dropout)
        if at is None:
            return self.layers[-1](x, x, bias, dropout)

        # Nothing reads the last layer's other outputs, so most of its work can be left undone.
        wanted_ids = layers.take_positions(sequence_ids, at)
        bias = layers.attention_bias(layers.same_sequence(wanted_ids, sequence_ids))
        return self.layers[-1](layers.take_positions(x, at), x, bias, dropout)

    def pool(self, first_state: Tensor) -> Tensor:
        """The state of [CLS], [batch, width], as a summary of its text."""
        assert self.pooler
        return ops.tanh(self.pooler(first_state))


class _BertModel(Encoder):
    config: BertConfig
    has_pooler = False

    def __init__(self, config: BertConfig, dtype: str) -> None:
        super().__init__(config, dtype)
        self.bert = Bert(config, dtype, self.has_pooler)

    def states(
        self,
        input_ids: Tensor,
        sequence_ids: Tensor,
        dropout: Dropout,
        at: Tensor | None = None,
        segment_ids: Tensor | None = None,
    ) -> Tensor:
        segment_ids = ops.zeros_like(input_ids) if segment_ids is None else segment_ids
        return self.bert(input_ids, segment_ids, sequence_ids, dropout, at)

    def initial_weights(self, random: np.random.Generator) -> Arrays:
        config, arrays = self.config, super().initial_weights(random)
        start = NeighbourStart(config.hidden_size, config.num_attention_heads)
        amplitude = 2 * config.initializer_range
        arrays["bert.positions.table"] = amplitude * start.positions(config.max_position_embeddings)
        query, key = start.query_and_key()
        arrays["bert.layers.0.attention.query.kernel"] += query
        arrays["bert.layers.0.attention.key.kernel"] += key
        return arrays


class BertForMaskedLm(_BertModel, MaskedLanguageModel):
    def __init__(self, config: BertConfig, dtype: str = "float32") -> None:
        super().__init__(config, dtype)
        self.transform = Dense(config.hidden_size, config.hidden_size)
        self.transform_norm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.output_bias = weight(config.vocab_size)

    def token_logits(self, states: Tensor) -> Tensor:
        x = layers.activate(self.transform(states), self.config.head_activation)
        return self.bert.tokens.logits(self.transform_norm(x), self.output_bias)


class BertForPretraining(BertForMaskedLm):
    has_pooler = True

    def __init__(self, config: BertConfig, dtype: str = "float32") -> None:
        super().__init__(config, dtype)
        self.next_sentence = Dense(config.hidden_size, 2)

    def next_sentence_logits(self, first_state: Tensor) -> Tensor:
        return ops.cast(self.next_sentence(self.bert.pool(first_state)), "float32")


class BertClassifier(_BertModel, Classifier):
    has_pooler = True

    def __init__(self, config: BertConfig, dtype: str = "float32") -> None:
        super().__init__(config, dtype)
        self.classifier = Dense(config.hidden_size, config.class_ranges[-1].stop)

    def class_logits(self, texts: PackedTexts, dropout: Dropout) -> Tensor:
        states = self.states(texts.input_ids, texts.sequence_ids, dropout, texts.starts)
        pooled = dropout(self.bert.pool(states), self.config.hidden_dropout_prob)
        return ops.cast(self.classifier(pooled), "float32")


class TwoLayers(Module):
    def __init__(self, width: int, outputs: int) -> None:
        self.hidden = Dense(width, width)
        self.output = Dense(width, outputs)


class RobertaClassifier(_BertModel, Classifier):
    """In place of a pre-trained pooler, its head has a hidden layer."""

    def __init__(self, config: BertConfig, dtype: str = "float32") -> None:
        super().__init__(config, dtype)
        self.classifier = TwoLayers(config.hidden_size, config.class_ranges[-1].stop)

    def class_logits(self, texts: PackedTexts, dropout: Dropout) -> Tensor:
        states = self.states(texts.input_ids, texts.sequence_ids, dropout, texts.starts)
        pooled = dropout(self.pool(states, dropout), self.config.hidden_dropout_prob)
        return ops.cast(self.classifier.output(pooled), "float32")

    def pool(self, states: Tensor, dropout: Dropout) -> Tensor:
        return ops.tanh(self.classifier.hidden(dropout(states, self.config.hidden_dropout_prob)))


class DistilBertClassifier(RobertaClassifier):
    def pool(self, states: Tensor, dropout: Dropout) -> Tensor:
        return ops.relu(self.classifier.hidden(states))
