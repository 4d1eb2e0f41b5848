"""Distilling's objective: give each text the probabilities that a teacher gave it."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.records.packing import PackedTexts
from beam_pipelines.core.records.schema import SpecialIds
from trainer.families.config import ModelConfig
from trainer.model_folder.weights import Arrays
from trainer.models.layers import Dropout
from trainer.models.model import Classifier
from trainer.models.module import Model, Tensor
from trainer.prediction.batching import pack_texts, training_length
from trainer.training.data.sources import InMemory
from trainer.training.objective import ROW_WEIGHT, Batch, Mean, Objective, RowNoise

# Both sides' logits are divided by it, so that the teacher's second choices count too.
_TEMPERATURE = 4.0


class Lesson(NamedTuple):
    ids: Sequences
    logits: np.ndarray  # The teacher's: [texts, classes]

    def take(self, rows: np.ndarray) -> "Lesson":
        return Lesson(self.ids.take(rows), self.logits[rows])


class Distillation(Objective):
    def __init__(
        self,
        train: Lesson,
        held_out: Lesson,
        config: ModelConfig,
        special: SpecialIds,
        first_weights: Arrays,
    ) -> None:
        self._ranges, self._first_weights = config.class_ranges, first_weights
        length = training_length(train.ids, config.max_length)

        def packed(lesson: Lesson) -> InMemory:
            packing = pack_texts(lesson.ids, special, length, config.max_length)
            logits = packing.by_slot(lesson.logits, 0)
            is_text = packing.by_slot(np.ones(len(lesson.ids), np.float32), 0)
            return InMemory({**packing.texts._asdict(), "logits": logits, "is_text": is_text})

        self.train = packed(train)
        self.eval = evaluation = packed(held_out)
        self.eval_digest = evaluation.digest

    def initial_weights(self, random: Arrays) -> Arrays:
        return self._first_weights

    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        return dict(rows)

    def score(self, model: Model, batch: Batch, dropout: Dropout) -> dict[str, Mean]:
        """The loss is the KL divergence from the teacher: 0 for a perfect student."""
        assert isinstance(model, Classifier)
        rows = batch[ROW_WEIGHT]
        weights = batch["is_text"] * rows[:, None]  # [rows, slots]
        logits = model.class_logits(PackedTexts(*map(batch.get, PackedTexts._fields)), dropout)
        loss, hits = 0.0, 0.0
        for classes in self._ranges:
            ours, theirs = (
                tf.nn.log_softmax(x[..., classes] / _TEMPERATURE) for x in (logits, batch["logits"])
            )
            loss += tf.reduce_sum(weights[..., None] * tf.exp(theirs) * (theirs - ours))
            agrees = tf.argmax(ours, -1, tf.int32) == tf.argmax(theirs, -1, tf.int32)
            hits += tf.reduce_sum(weights * tf.cast(agrees, tf.float32))
        count = len(self._ranges) * tf.reduce_sum(weights)
        tokens = tf.reduce_sum(tf.cast(batch["sequence_ids"] > 0, tf.float32) * rows[:, None])
        return {
            "loss": Mean(_TEMPERATURE**2 * loss, count),
            "agreement": Mean(hits, count),
            "tokens": Mean(tokens, tf.reduce_sum(rows)),
        }
