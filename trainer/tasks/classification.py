"""Classification: pick one class in each label column, for each text."""

from typing import Any, Self

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.records.packing import PackedTexts
from trainer.families.config import LabelColumn, ModelConfig
from trainer.labels.baseline import Baseline
from trainer.labels.scores import macro_f1, score_columns
from trainer.labels.table import NO_LABEL, LabelledFiles, LabelledTable
from trainer.model_folder.pretrained import Pretrained
from trainer.models.layers import Dropout, Tensor
from trainer.models.model import Model
from trainer.prediction.batching import pack_texts, training_length
from trainer.prediction.classifier import (
    ClassifierPredictor,
    class_probabilities,
    predicted_classes,
)
from trainer.tasks.task import FinetuningTask, Labels, TableScore
from trainer.training.data.sources import InMemory
from trainer.training.objective import ROW_WEIGHT, Batch, Mean, RowNoise
from trainer.training.options import FinetuneOptions
from trainer.training.outcome import Metrics

# A text's weight is frequency(class) ** -exponent. The keys are --class_weights.
_WEIGHT_EXPONENTS = {"none": 0.0, "sqrt": 0.5, "balanced": 1.0}


class Classification(FinetuningTask):
    flags = ("class_weights",)

    @classmethod
    def read_labels(cls, files: LabelledFiles, known: tuple[LabelColumn, ...]) -> Labels:
        names = files.label_names(known)
        tables = files.read(files.text_field, names)
        return Labels(tables, known or tables["train"].columns(names))

    @classmethod
    def check_labels(
        cls, table: LabelledTable, config: ModelConfig, preprocessing: Preprocessing
    ) -> None:
        table.class_ids(config.label_columns)

    @classmethod
    def scorer(cls, source: Pretrained, train: LabelledTable | None) -> "ClassifierScorer":
        return ClassifierScorer(source, train)

    @classmethod
    def from_options(
        cls,
        options: FinetuneOptions,
        train: LabelledTable,
        held_out: LabelledTable,
        config: ModelConfig,
        preprocessing: Preprocessing,
    ) -> Self:
        exponent = _WEIGHT_EXPONENTS[options.class_weights]
        return cls(train, held_out, config, preprocessing, options.length_for(config), exponent)

    def __init__(
        self,
        train: LabelledTable,
        held_out: LabelledTable,
        config: ModelConfig,
        preprocessing: Preprocessing,
        max_tokens: int | None,
        weight_exponent: float,
    ) -> None:
        self._columns, self._class_ranges = config.label_columns, config.class_ranges
        train_ids = preprocessing.encode(train.texts)
        self.max_tokens = max_tokens or training_length(train_ids, config.max_length)
        self.truncated = int((train_ids.lengths + 2 > self.max_tokens).sum())

        def packed(table: LabelledTable, ids: Sequences) -> InMemory:
            # Texts that share a row are always seen together, so a sorted file is mixed first.
            order = np.random.default_rng(0).permutation(len(table))
            special = preprocessing.tokenizer.special
            packing = pack_texts(ids.take(order), special, self.max_tokens, config.max_length)
            labels = packing.by_slot(table.class_ids(self._columns)[order], NO_LABEL)
            return InMemory({**packing.texts._asdict(), "labels": labels})

        self.train = packed(train, train_ids)
        eval_rows = packed(held_out, preprocessing.encode(held_out.texts))
        self.eval, self.eval_digest = eval_rows, eval_rows.digest
        self._class_weights = [
            _class_weights(labels, len(column.classes), weight_exponent)
            for column, labels in zip(self._columns, train.class_ids(self._columns).T, strict=True)
        ]

    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        return dict(rows)

    def score(self, model: Model, batch: Batch, dropout: Dropout) -> dict[str, Mean]:
        """The loss is the class-weighted cross-entropy, over all label columns together."""
        row_weights, logits = batch[ROW_WEIGHT], batch_logits(model, batch, dropout)
        loss, weight, hits, count = 0.0, 0.0, 0.0, 0.0
        confusions = {}
        for index, classes in enumerate(self._class_ranges):
            size = classes.stop - classes.start
            column_logits = tf.reshape(logits[..., classes], [-1, size])  # [rows * slots, size]
            # A missing label, an empty slot and a filler row all become a row of zeros.
            truth = tf.one_hot(batch["labels"][..., index], size) * row_weights[:, None, None]
            truth = tf.reshape(truth, [-1, size])
            predicted = tf.one_hot(tf.argmax(column_logits, axis=1, output_type=tf.int32), size)
            weighted_truth = truth * self._class_weights[index]
            loss -= tf.reduce_sum(weighted_truth * tf.nn.log_softmax(column_logits))
            weight += tf.reduce_sum(weighted_truth)
            hits += tf.reduce_sum(truth * predicted)
            count += tf.reduce_sum(truth)
            confusion = tf.matmul(truth, predicted, transpose_a=True)
            confusions[f"confusion_{index}"] = Mean(confusion, tf.constant(1.0))
        return {
            "loss": Mean(loss, weight),
            "accuracy": Mean(hits, count),
            "tokens": count_tokens(batch),
            **confusions,
        }

    def summarize(self, sums: dict[str, Mean]) -> Metrics:
        metrics = super().summarize(sums)
        if "confusion_0" not in sums:  # A training step keeps only scalars.
            return metrics
        by_column = {
            f"macro_f1/{name}": macro_f1(confusion)
            for name, confusion in self.details(sums)["confusion"].items()
            if np.any(confusion)
        }
        metrics["macro_f1"] = float(np.mean(list(by_column.values())))
        return metrics | by_column if len(self._columns) > 1 else metrics

    def details(self, sums: dict[str, Mean]) -> dict[str, Any]:
        """Returns each column's confusion matrix, as [true class][predicted class]."""
        matrices = {
            column.name: sums[f"confusion_{index}"].total.round().astype(int).tolist()
            for index, column in enumerate(self._columns)
        }
        return {"confusion": matrices}

    def selection_loss(self, metrics: Metrics) -> float:
        return -metrics["macro_f1"]


class ClassifierScorer:
    """Scores a classifier by the predictions that users get, beside a baseline from `train`."""

    def __init__(self, source: Pretrained, train: LabelledTable | None) -> None:
        self.predictor = ClassifierPredictor(source)
        self._source = source
        self._baseline = None
        if train is not None:
            self._baseline = Baseline(train.texts, train.class_ids(source.config.label_columns))
            if self._baseline.rows < len(train):
                say(f"The baseline learns from a sample of {self._baseline.rows:,} rows.")

    def __call__(self, table: LabelledTable) -> TableScore:
        config = self._source.config
        true_ids = table.class_ids(config.label_columns)  # [rows, columns]
        logits = self.predictor.logits(self._source.preprocessing.encode(table.texts))
        probs = class_probabilities(logits, config)
        predicted_ids = predicted_classes(probs, config)
        baseline_ids = self._baseline(table.texts) if self._baseline else None
        columns = score_columns(config.label_columns, true_ids, predicted_ids, baseline_ids)

        has_label = true_ids != NO_LABEL
        first_classes = [classes.start for classes in config.class_ranges]
        true_probs = np.take_along_axis(probs, true_ids + first_classes, axis=1)
        metrics = {
            "loss": -float(np.log(true_probs[has_label]).mean()),
            "accuracy": float((true_ids == predicted_ids)[has_label].mean()),
            "macro_f1": float(np.mean([score.macro_f1 for score in columns.values()])),
        }
        if len(config.label_columns) > 1:
            metrics |= {f"macro_f1/{name}": score.macro_f1 for name, score in columns.items()}
        return TableScore(metrics, columns)


def batch_logits(model: Any, batch: Batch, dropout: Dropout) -> Tensor:
    """Runs a classifier on a batch of packed texts. Returns float32 [rows, slots, classes]."""
    return model.class_logits(PackedTexts(*(batch[name] for name in PackedTexts._fields)), dropout)


def count_tokens(batch: Batch) -> Mean:
    """Returns the real tokens in each real row of a batch of packed texts."""
    row_weights = batch[ROW_WEIGHT]
    is_real = tf.cast(batch["sequence_ids"] > 0, tf.float32) * row_weights[:, None]
    return Mean(tf.reduce_sum(is_real), tf.reduce_sum(row_weights))


def _class_weights(labels: np.ndarray, classes: int, exponent: float) -> np.ndarray:
    """Returns float32 [classes], scaled so that the average text weighs 1 in every column."""
    counts = np.maximum(np.bincount(labels[labels != NO_LABEL], minlength=classes), 1)
    weights = counts ** -float(exponent)
    return (weights * counts.sum() / (weights * counts).sum()).astype(np.float32)
