"""Classification: give each text one class, several labels or a score, in each label column."""

from typing import Any, Self

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.records.packing import PackedTexts
from trainer.families.config import LabelColumn, ModelConfig
from trainer.labels.calibration import TrainingLabels
from trainer.labels.scores import macro_f1
from trainer.labels.table import NO_LABEL, LabelledFiles, LabelledTable
from trainer.model_folder.pretrained import Pretrained
from trainer.models.layers import Dropout, Tensor
from trainer.models.model import Model
from trainer.prediction.batching import pack_texts, training_length
from trainer.tasks.scoring import ClassifierScorer, mean_measures
from trainer.tasks.task import FinetuningTask, Labels
from trainer.training.data.sources import InMemory
from trainer.training.objective import ROW_WEIGHT, Batch, Mean, RowNoise
from trainer.training.options import FinetuneOptions
from trainer.training.outcome import Metrics


class _ColumnLoss:
    """The loss and the running measure of one label column, which a subclass gives for its kind.

    `logits` and `truths` are [texts, logits]. `counts` is [texts], and is 0 for an empty cell, an
    empty slot and a filler row.
    """

    measure = "macro_f1"

    def __init__(self, labels: TrainingLabels) -> None:
        self.name, self.size = labels.column.name, labels.column.size
        self.weights = labels.weights.astype(np.float32)
        self.constant_logits = labels.constant_logits.astype(np.float32)

    def truths(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the truths of the column's cells in a batch, and which of them are known."""
        raise NotImplementedError

    def loss(self, logits: Tensor, truths: Tensor, counts: Tensor) -> Mean:
        raise NotImplementedError

    def statistics(self, logits: Tensor, truths: Tensor, counts: Tensor) -> Tensor:
        """Returns sums over the texts, from which `evaluate` works out the measure."""
        raise NotImplementedError

    def evaluate(self, statistics: np.ndarray) -> tuple[float, float]:
        """Returns the measure, and about two of its standard errors."""
        raise NotImplementedError


class _OneClass(_ColumnLoss):
    """The class-weighted cross-entropy. Its statistics are the confusion matrix."""

    def truths(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        ids = tf.reshape(cells, [-1])
        return tf.one_hot(ids, self.size), ids != NO_LABEL

    def loss(self, logits: Tensor, truths: Tensor, counts: Tensor) -> Mean:
        weighted = truths * self.weights * counts[:, None]
        return Mean(-tf.reduce_sum(weighted * tf.nn.log_softmax(logits)), tf.reduce_sum(weighted))

    def statistics(self, logits: Tensor, truths: Tensor, counts: Tensor) -> Tensor:
        predicted = tf.one_hot(tf.argmax(logits, axis=1, output_type=tf.int32), self.size)
        return tf.matmul(truths * counts[:, None], predicted, transpose_a=True)

    def evaluate(self, statistics: np.ndarray) -> tuple[float, float]:
        return _f1_and_margin(statistics.diagonal(), statistics.sum(axis=1), statistics.sum(axis=0))


class _SeveralLabels(_ColumnLoss):
    """The mean of each label's binary cross-entropy, in which a rare label's texts weigh more."""

    def truths(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        cells = tf.reshape(cells, [-1, self.size])
        return tf.cast(cells == 1, tf.float32), cells[:, 0] != NO_LABEL

    def loss(self, logits: Tensor, truths: Tensor, counts: Tensor) -> Mean:
        losses = tf.nn.weighted_cross_entropy_with_logits(truths, logits, self.weights)
        return Mean(tf.reduce_sum(counts * tf.reduce_mean(losses, axis=1)), tf.reduce_sum(counts))

    def statistics(self, logits: Tensor, truths: Tensor, counts: Tensor) -> Tensor:
        predicted = tf.cast(logits > 0, tf.float32)
        indicators = tf.stack([truths * predicted, truths, predicted])  # [3, texts, labels]
        return tf.reduce_sum(indicators * counts[:, None], axis=1)

    def evaluate(self, statistics: np.ndarray) -> tuple[float, float]:
        return _f1_and_margin(*statistics)


class _Score(_ColumnLoss):
    """The squared error of a standardized score. Its statistics are the second moments."""

    measure = "pearson"

    def truths(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        scores = tf.reshape(cells, [-1, 1])
        is_unknown = tf.math.is_nan(scores)
        return tf.where(is_unknown, 0.0, scores), ~is_unknown[:, 0]

    def loss(self, logits: Tensor, truths: Tensor, counts: Tensor) -> Mean:
        return Mean(tf.reduce_sum(counts * (logits - truths)[:, 0] ** 2), tf.reduce_sum(counts))

    def statistics(self, logits: Tensor, truths: Tensor, counts: Tensor) -> Tensor:
        values = tf.concat([tf.ones_like(truths), truths, logits], axis=1)  # [texts, 3]
        return tf.matmul(values * counts[:, None], values, transpose_a=True)

    def evaluate(self, statistics: np.ndarray) -> tuple[float, float]:
        rows = statistics[0, 0]
        means = statistics[0, 1:] / rows
        covariance = statistics[1:, 1:] / rows - np.outer(means, means)
        spread = np.sqrt(np.maximum(covariance.diagonal(), 1e-12).prod())
        return float(np.clip(covariance[0, 1] / spread, -1, 1)), float(rows**-0.5)


_LOSSES = {"class": _OneClass, "labels": _SeveralLabels, "score": _Score}


class Classification(FinetuningTask):
    flags = ("class_weights", "folds", "predictions_file")

    @classmethod
    def read_labels(cls, files: LabelledFiles, known: tuple[LabelColumn, ...]) -> Labels:
        tables = files.read_labels(known)
        return Labels(tables, known or tables["train"].columns(tables["train"].names))

    @classmethod
    def check_labels(
        cls, table: LabelledTable, config: ModelConfig, preprocessing: Preprocessing
    ) -> None:
        table.targets(config.label_columns)

    @classmethod
    def scorer(cls, source: Pretrained, train: LabelledTable | None) -> ClassifierScorer:
        return ClassifierScorer(source, train)

    @classmethod
    def from_options(
        cls,
        options: FinetuneOptions,
        train: LabelledTable,
        held_out: LabelledTable | None,
        config: ModelConfig,
        preprocessing: Preprocessing,
    ) -> Self:
        max_tokens = options.length_for(config)
        return cls(train, held_out, config, preprocessing, max_tokens, options.class_weights)

    def __init__(
        self,
        train: LabelledTable,
        held_out: LabelledTable | None,
        config: ModelConfig,
        preprocessing: Preprocessing,
        max_tokens: int | None,
        class_weights: str,
    ) -> None:
        columns, self._class_ranges = config.label_columns, config.class_ranges
        labels = [
            TrainingLabels.of(column, targets, class_weights)
            for column, targets in zip(columns, train.targets(columns), strict=True)
        ]
        self._losses = [_LOSSES[each.column.kind](each) for each in labels]
        train_ids = preprocessing.encode(train.texts)
        self.max_tokens = max_tokens or training_length(train_ids, config.max_length)
        self.truncated = int((train_ids.lengths + 2 > self.max_tokens).sum())

        def packed(table: LabelledTable, ids: Sequences) -> InMemory:
            # Texts that share a row are always seen together, so a sorted file is mixed first.
            order = np.random.default_rng(0).permutation(len(table))
            special = preprocessing.tokenizer.special
            packing = pack_texts(ids.take(order), special, self.max_tokens, config.max_length)
            arrays = packing.texts._asdict()
            for index, (each, targets) in enumerate(
                zip(labels, table.targets(columns), strict=True)
            ):
                empty: Any = NO_LABEL
                if each.column.kind == "score":
                    targets, empty = ((targets - each.mean) / each.std).astype(np.float32), np.nan
                arrays[f"labels_{index}"] = packing.by_slot(targets[order], empty)
            return InMemory(arrays)

        self.train = packed(train, train_ids)
        self.eval, self.eval_digest = None, ""
        if held_out is not None:
            eval_rows = packed(held_out, preprocessing.encode(held_out.texts))
            self.eval, self.eval_digest = eval_rows, eval_rows.digest

    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        return dict(rows)

    def score(self, model: Model, batch: Batch, dropout: Dropout) -> dict[str, Mean]:
        """The loss is a weighted mean over the known cells of all label columns together."""
        all_logits = batch_logits(model, batch, dropout)
        slot_weights = tf.repeat(batch[ROW_WEIGHT], all_logits.shape[1])  # [rows * slots]
        scores, losses, frequency_losses, accuracies = {}, [], [], []
        for index, (column, part) in enumerate(zip(self._losses, self._class_ranges, strict=True)):
            logits = tf.reshape(all_logits[..., part], [-1, column.size])
            truths, is_known = column.truths(batch[f"labels_{index}"])
            counts = slot_weights * tf.cast(is_known, tf.float32)
            losses.append(column.loss(logits, truths, counts))
            constant_logits = tf.zeros_like(logits) + column.constant_logits
            frequency_losses.append(column.loss(constant_logits, truths, counts))
            statistics = column.statistics(logits, truths, counts)
            scores[f"statistics_{index}"] = Mean(statistics, tf.constant(1.0))
            if isinstance(column, _OneClass):
                hits = tf.reduce_sum(statistics * tf.eye(column.size))
                accuracies.append(Mean(hits, tf.reduce_sum(counts)))
        means = {"loss": losses, "frequency_loss": frequency_losses, "accuracy": accuracies}
        pooled = {name: Mean(*map(sum, zip(*x, strict=True))) for name, x in means.items() if x}
        return pooled | scores | {"tokens": count_tokens(batch)}

    def summarize(self, sums: dict[str, Mean]) -> Metrics:
        by_column = {
            column.name: {column.measure: measure} for column, measure, _ in self._evaluated(sums)
        }
        metrics = super().summarize(sums)
        metrics.pop("frequency_loss", None)  # Only the watch for a collapse reads it.
        return metrics | mean_measures(by_column, len(self._losses) > 1)

    def details(self, sums: dict[str, Mean]) -> dict[str, Any]:
        """Returns the confusion matrix of each column of classes, as [true][predicted]."""
        matrices = {
            column.name: sums[f"statistics_{index}"].total.round().astype(int).tolist()
            for index, column in enumerate(self._losses)
            if isinstance(column, _OneClass)
        }
        return {"confusion": matrices or None}

    def selection_loss(self, metrics: Metrics) -> float:
        return -float(np.mean([metrics[key] for key in ("macro_f1", "pearson") if key in metrics]))

    def selection_margin(self, sums: dict[str, Mean]) -> float:
        margins = [margin for _, _, margin in self._evaluated(sums)]
        return float(np.linalg.norm(margins) / len(margins))

    def _evaluated(self, sums: dict[str, Mean]) -> list[tuple[_ColumnLoss, float, float]]:
        """Returns each column that has a label in these rows, with its measure and margin.

        A training step keeps only scalars, and so has none.
        """
        return [
            (column, *column.evaluate(statistics.total))
            for index, column in enumerate(self._losses)
            if (statistics := sums.get(f"statistics_{index}"))
            and (statistics.total.any() or len(self._losses) == 1)
        ]


def batch_logits(model: Any, batch: Batch, dropout: Dropout) -> Tensor:
    """Runs a classifier on a batch of packed texts. Returns float32 [rows, slots, classes]."""
    return model.class_logits(PackedTexts(*(batch[name] for name in PackedTexts._fields)), dropout)


def count_tokens(batch: Batch) -> Mean:
    """Returns the real tokens in each real row of a batch of packed texts."""
    row_weights = batch[ROW_WEIGHT]
    is_real = tf.cast(batch["sequence_ids"] > 0, tf.float32) * row_weights[:, None]
    return Mean(tf.reduce_sum(is_real), tf.reduce_sum(row_weights))


def _f1_and_margin(
    hits: np.ndarray, true: np.ndarray, predicted: np.ndarray
) -> tuple[float, float]:
    """Takes counts for each class. A class's F1 on n rows has a standard error of about 0.5/√n."""
    rows = true[true > 0]
    margin = np.sqrt((1 / rows).sum()) / max(len(rows), 1)
    return macro_f1(hits, true, predicted), float(margin)
