"""Distillation: give each text the probabilities that a teacher gave it."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy.sparse import csr_array
from sklearn.linear_model import Ridge

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.records.schema import SpecialIds
from trainer.families.config import ModelConfig
from trainer.families.weights import Arrays
from trainer.models.layers import Dropout, Tensor
from trainer.models.model import Model
from trainer.prediction.batching import pack_texts, training_length
from trainer.tasks.classification import batch_logits, count_tokens
from trainer.tasks.task import Task
from trainer.training.data.sources import InMemory
from trainer.training.objective import ROW_WEIGHT, Batch, Mean, RowNoise

# Both sides' logits are divided by it, so that the teacher's second choices count too.
_TEMPERATURE = 4.0

_ROWS_TO_FIT_ON = 50_000
# It is large, so that training does not move the tokens that it sees far from those it does not.
_EMBEDDING_STD = 0.3
_TASK_AXES_GAIN = 2


class SoftTargets(NamedTuple):
    """Texts as the student's token ids, with the teacher's logits, [texts, classes]."""

    ids: Sequences
    logits: np.ndarray

    def take(self, rows: np.ndarray) -> "SoftTargets":
        return SoftTargets(self.ids.take(rows), self.logits[rows])


class Distillation(Task):
    """`first_weights` replace the student's random ones, if it has no trained ones."""

    def __init__(
        self,
        train: SoftTargets,
        held_out: SoftTargets,
        config: ModelConfig,
        special: SpecialIds,
        first_weights: Arrays,
    ) -> None:
        self._class_ranges, self._first_weights = config.class_ranges, first_weights
        length = training_length(train.ids, config.max_length)

        def packed(targets: SoftTargets) -> InMemory:
            packing = pack_texts(targets.ids, special, length, config.max_length)
            logits = packing.by_slot(targets.logits, 0)
            is_text = packing.by_slot(np.ones(len(targets.ids), np.float32), 0)
            return InMemory({**packing.texts._asdict(), "logits": logits, "is_text": is_text})

        self.train = packed(train)
        eval_rows = packed(held_out)
        self.eval, self.eval_digest = eval_rows, eval_rows.digest

    def initial_weights(self, random_weights: Arrays) -> Arrays:
        return self._first_weights

    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        return dict(rows)

    def score(self, model: Model, batch: Batch, dropout: Dropout) -> dict[str, Mean]:
        """The loss is the KL divergence from the teacher: 0 for a perfect student."""
        weights = batch["is_text"] * batch[ROW_WEIGHT][:, None]  # [rows, slots]
        logits = batch_logits(model, batch, dropout)
        loss, hits = 0.0, 0.0
        for classes in self._class_ranges:
            student = tf.nn.log_softmax(logits[..., classes] / _TEMPERATURE)
            teacher = tf.nn.log_softmax(batch["logits"][..., classes] / _TEMPERATURE)
            loss += tf.reduce_sum(weights[..., None] * tf.exp(teacher) * (teacher - student))
            agrees = tf.argmax(student, -1, tf.int32) == tf.argmax(teacher, -1, tf.int32)
            hits += tf.reduce_sum(weights * tf.cast(agrees, tf.float32))
        count = len(self._class_ranges) * tf.reduce_sum(weights)
        return {
            "loss": Mean(_TEMPERATURE**2 * loss, count),
            "agreement": Mean(hits, count),
            "tokens": count_tokens(batch),
        }


def student_embeddings(teacher_table: np.ndarray, train: SoftTargets, width: int) -> np.ndarray:
    """Projects the teacher's token embeddings down to [vocabulary, width].

    A sample of posts holds few of a language's words, and this carries over what the teacher knows
    of the others. It keeps the table's principal axes. It also keeps the axes that best predict the
    teacher's logits from a bag of words, most of which the principal ones would lose.
    """
    table = teacher_table - teacher_table.mean(axis=0)
    table /= np.linalg.norm(table, axis=1, keepdims=True) + 1e-9

    ids, logits = train.take(np.arange(min(len(train.ids), _ROWS_TO_FIT_ON)))
    weights = np.repeat(np.maximum(ids.lengths, 1) ** -0.5, ids.lengths).astype(np.float32)
    bags_of_words = csr_array((weights, (ids.owners, ids.values)), (len(ids), len(table)))
    token_logits = table @ Ridge().fit(bags_of_words @ table, logits).coef_.T

    task_width = min(logits.shape[1], max(width // 4, 1))
    task_axes = _TASK_AXES_GAIN * _principal_components(token_logits, task_width)
    general_axes = _principal_components(table, width - task_width)
    return (_EMBEDDING_STD * np.hstack([general_axes, task_axes])).astype(np.float32)


def _principal_components(vectors: np.ndarray, width: int) -> np.ndarray:
    """Returns [vectors, width] with a standard deviation of 1, padded with zeros if need be."""
    sample = vectors[:: len(vectors) // _ROWS_TO_FIT_ON + 1]
    axes = np.linalg.eigh(sample.T @ sample).eigenvectors[:, ::-1][:, :width]
    components = np.pad(vectors @ axes, [(0, 0), (0, width - axes.shape[1])])
    return components / (components.std() or 1)
