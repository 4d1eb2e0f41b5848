"""What the training loop asks of a task. Nothing else in the loop depends on what is trained."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from trainer.families.weights import Arrays
from trainer.model_folder.checkpoints import DataVersion
from trainer.models.layers import Dropout, Tensor
from trainer.models.model import Model
from trainer.training.data.sources import EvalRows, TrainRows
from trainer.training.outcome import Metrics

Batch: TypeAlias = dict[str, Tensor]

ROW_WEIGHT = "row_weight"  # In every batch: 0 for the rows that fill up the last one, else 1.


class Mean(NamedTuple):
    """A weighted mean, as a float32 numerator and denominator.

    It is divided only after all replicas and micro-batches are summed, so their number does not
    change it. A `total` that is not a scalar is kept in evaluation alone.
    """

    total: Tensor
    weight: Tensor


class RowNoise:
    """Random numbers that depend only on the seed and on a row's position in the stream.

    They do not depend on the batch size, the number of hosts or where a run was resumed.
    """

    def __init__(self, seed: int, first_row: Tensor, rows: int) -> None:
        self._seed, self._first_row, self._rows = seed, first_row, rows
        self._draws = 0

    def uniform(self, width: int) -> Tensor:
        """Returns float32 [rows, width] in [0, 1). Each call gives new numbers."""
        self._draws += 1
        # Philox turns each value of its counter into four numbers, so any row can be jumped to.
        blocks = math.ceil(width / 4)
        counter = tf.stack([self._first_row * blocks, tf.constant(self._draws, tf.int64)])
        return tf.raw_ops.StatelessRandomUniformV2(
            shape=[self._rows, 4 * blocks],
            key=tf.constant([self._seed], tf.uint64),
            counter=tf.cast(counter, tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
        )[:, :width]


class Objective(ABC):
    """The rows to train and evaluate on, their features, and the loss of a batch."""

    train: TrainRows
    eval: EvalRows | None  # Without any, the last checkpoint is the model.
    eval_digest: str  # Identifies the evaluation. Checkpoints compete only within the same one.
    data: tuple[DataVersion, ...] = ()  # `train` is read from these. Resuming needs the same.

    @abstractmethod
    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        """Turns a batch of rows into int32 and float32 tensors of static shape.

        It runs in the input pipeline, on the hosts, so it must use TensorFlow ops only.
        """

    @abstractmethod
    def score(self, model: Model, batch: Batch, dropout: Dropout) -> dict[str, Mean]:
        """Returns the "loss", the real "tokens" and other metrics, all weighted by ROW_WEIGHT."""

    def initial_weights(self, random_weights: Arrays) -> Arrays:
        """Returns better first values for those of the new weights that the data can inform."""
        return {}

    def summarize(self, sums: dict[str, Mean]) -> Metrics:
        """Returns the metrics to report, from summed scores that are NumPy values."""
        return {
            name: float(total / weight)
            for name, (total, weight) in sums.items()
            if total.ndim == 0 and weight > 0 and name != "tokens"
        }

    def details(self, sums: dict[str, Mean]) -> dict[str, Any]:
        """Returns the results that are no single number, as fields of a checkpoint's `Details`."""
        return {}

    def selection_loss(self, metrics: Metrics) -> float:
        """Returns the number by which checkpoints are ranked. The lowest is the best."""
        return metrics["loss"]

    def selection_margin(self, sums: dict[str, Mean]) -> float:
        """Returns how far chance could move a difference in `selection_loss` on these rows.

        An earlier checkpoint is preferred to the last only if it is better by more than this.
        """
        return 0.0
