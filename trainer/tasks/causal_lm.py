"""GPT's objective: guess each token from those before it."""

import tensorflow as tf

from trainer.families.config import ModelConfig
from trainer.models.gpt import Gpt
from trainer.models.layers import Dropout, PackedPast
from trainer.models.module import Model, Tensor
from trainer.tasks.pretraining import Pretraining
from trainer.tasks.token_loss import NextToken
from trainer.training.data.corpus import Corpus
from trainer.training.data.sources import PAST_THE_END, Cut
from trainer.training.objective import Batch, RowNoise


class CausalLm(Pretraining, NextToken):
    def __init__(self, corpus: Corpus, config: ModelConfig, context: int | None = None) -> None:
        """`context` is the length of the windows on running text: by default, that of its rows."""
        length = context or min(corpus.records.max_seq_length, config.max_length)
        # One token more, for the last place's label. So evaluation predicts each token once.
        super().__init__(corpus, context or config.max_length, Cut(length + 1, stride=length))

    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        if self.is_running_text:
            ids, sequence_ids = tf.maximum(rows, 0), tf.cast(rows != PAST_THE_END, tf.int32)
        else:
            one_more = [[0, 0], [0, 1]]  # Rows keep their length, which suits the hardware.
            ids, sequence_ids = (tf.pad(x, one_more) for x in self.clean_posts(rows))
        own, following = sequence_ids[:, :-1], sequence_ids[:, 1:]
        return {
            "input_ids": ids[:, :-1],
            "sequence_ids": own,
            "labels": ids[:, 1:],
            "is_target": tf.cast(tf.equal(own, following) & (own > 0), tf.float32),
        }

    def logits(self, model: Model, batch: Batch, dropout: Dropout) -> Tensor:
        assert isinstance(model, Gpt)
        past = PackedPast(batch["sequence_ids"])
        return model.token_logits(model(batch["input_ids"], past, dropout))
