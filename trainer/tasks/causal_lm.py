"""Causal language modelling, GPT's task: predict each token from those before it."""

from typing import Self

import tensorflow as tf

from trainer.families.config import ModelConfig
from trainer.models.gpt import Gpt
from trainer.models.layers import Dropout, PackedPast, Tensor
from trainer.models.model import Model
from trainer.tasks.task import PretrainingTask
from trainer.tasks.token_loss import NextTokenLoss
from trainer.training.data.corpus import Corpus
from trainer.training.data.sources import PAST_THE_END, WindowShape
from trainer.training.objective import Batch, RowNoise
from trainer.training.options import TrainOptions


class CausalLm(PretrainingTask, NextTokenLoss):
    flags = ("bias",)

    @classmethod
    def from_options(cls, options: TrainOptions, corpus: Corpus, config: ModelConfig) -> Self:
        return cls(corpus, config, options.context_for(corpus.records, config))

    def __init__(self, corpus: Corpus, config: ModelConfig, context: int | None = None) -> None:
        """`context` is the length of the windows on running text: by default, that of its rows."""
        length = context or min(corpus.records.max_seq_length, config.max_length)
        # A window has one more token, as the last label. So evaluation predicts each token once.
        window = WindowShape(length + 1, stride=length)
        super().__init__(corpus, context or config.max_length, window)

    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        if self.is_running_text:
            ids, sequence_ids = tf.maximum(rows, 0), tf.cast(rows != PAST_THE_END, tf.int32)
        else:
            # With one token of padding, the inputs keep the rows' length, which suits hardware.
            ids, sequence_ids = (tf.pad(x, [[0, 0], [0, 1]]) for x in self.unmasked_posts(rows))
        current, following = sequence_ids[:, :-1], sequence_ids[:, 1:]
        return {
            "input_ids": ids[:, :-1],
            "sequence_ids": current,
            "labels": ids[:, 1:],
            "is_target": tf.cast(tf.equal(current, following) & (current > 0), tf.float32),
        }

    def logits(self, model: Model, batch: Batch, dropout: Dropout) -> Tensor:
        assert isinstance(model, Gpt)
        past = PackedPast(batch["sequence_ids"])
        return model.token_logits(model(batch["input_ids"], past, dropout))
