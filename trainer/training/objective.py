"""What the engine asks of an objective. Nothing else in the engine depends on what is trained."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from trainer.model_folder.checkpoints import DataVersion
from trainer.model_folder.weights import Arrays
from trainer.models.layers import Dropout
from trainer.models.module import Model, Tensor
from trainer.training.data.sources import Rows, Source

Batch: TypeAlias = dict[str, Tensor]
Metrics: TypeAlias = dict[str, float]

ROW_WEIGHT = "row_weight"  # In every batch: 0 for the rows that fill up the last one, else 1.


class Mean(NamedTuple):
    """Divided only once all replicas and micro-batches are summed, so their number is of no
    consequence. Both are float32. A `total` that is not a scalar is kept in evaluation alone."""

    total: Tensor
    weight: Tensor


class RowNoise:
    """Random numbers that depend on the seed and a row's place in the stream, and on nothing else:
    not on the batch size, the number of hosts or where a run was resumed."""

    def __init__(self, seed: int, first_row: Tensor, rows: int) -> None:
        self._seed, self._first_row, self._rows = seed, first_row, rows
        self._draws = 0

    def uniform(self, width: int) -> Tensor:
        """float32 [rows, width] in [0, 1). Each call gives new numbers."""
        self._draws += 1
        # Philox turns each value of its counter into four numbers, so any row can be jumped to.
        blocks = -(-width // 4)
        counter = tf.stack([self._first_row * blocks, tf.constant(self._draws, tf.int64)])
        return tf.raw_ops.StatelessRandomUniformV2(
            shape=[self._rows, 4 * blocks],
            key=tf.constant([self._seed], tf.uint64),
            counter=tf.cast(counter, tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
        )[:, :width]


class Objective(ABC):
    train: Source
    eval: Rows
    eval_digest: str  # Names the evaluation task: checkpoints compete only within the same one.
    data: tuple[DataVersion, ...] = ()  # What `train` is read from. Resuming needs the same.

    @abstractmethod
    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        """A batch of a source's rows as int32 and float32 tensors of static shape.

        It runs in the input pipeline, on the hosts, so it must use TensorFlow ops only.
        """

    @abstractmethod
    def score(self, model: Model, batch: Batch, dropout: Dropout) -> dict[str, Mean]:
        """The "loss", the real "tokens" and any other metrics, all weighted by ROW_WEIGHT."""

    def initial_weights(self, random: Arrays) -> Arrays:
        """Those of a model's new, `random` weights that the data can set better than chance."""
        return {}

    def summarize(self, sums: dict[str, Mean]) -> Metrics:
        """What is reported, given summed scores as NumPy values."""
        return {
            name: float(total / weight)
            for name, (total, weight) in sums.items()
            if total.ndim == 0 and weight > 0 and name != "tokens"
        }

    def details(self, sums: dict[str, Mean]) -> dict[str, Any]:
        """What an evaluation finds that is no single number. Its checkpoint keeps it, as JSON."""
        return {}

    def badness(self, metrics: Metrics) -> float:
        """The best checkpoint is the one whose evaluation has the least."""
        return metrics["loss"]
