"""Fine-tuning's objective: pick one class in each label column, for each text."""

from typing import Any

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.records.packing import PackedTexts
from trainer.families.config import ModelConfig
from trainer.labels.scores import macro_f1
from trainer.labels.table import NO_LABEL, Table
from trainer.models.layers import Dropout
from trainer.models.model import Classifier
from trainer.models.module import Model, Tensor
from trainer.prediction.batching import pack_texts, training_length
from trainer.training.data.sources import InMemory
from trainer.training.objective import ROW_WEIGHT, Batch, Mean, Metrics, Objective, RowNoise


class Classification(Objective):
    def __init__(
        self,
        train: Table,
        held_out: Table,
        config: ModelConfig,
        preprocessing: Preprocessing,
        most_tokens: int | None,
        balance: float,  # A class weighs its frequency to the minus this power.
    ) -> None:
        self._columns, self._ranges = config.label_columns, config.class_ranges
        train_ids = preprocessing.encode(train.texts)
        self.most_tokens = most_tokens or training_length(train_ids, config.max_length)
        self.truncated = int((train_ids.lengths + 2 > self.most_tokens).sum())

        def packed(table: Table, ids: Sequences) -> InMemory:
            # Texts that share a row are always seen together, so a sorted file is mixed first.
            order = np.random.default_rng(0).permutation(len(table.texts))
            special = preprocessing.tokenizer.special
            packing = pack_texts(ids.take(order), special, self.most_tokens, config.max_length)
            labels = packing.by_slot(table.class_ids(self._columns)[order], NO_LABEL)
            return InMemory({**packing.texts._asdict(), "labels": labels})

        self.train = packed(train, train_ids)
        self.eval = evaluation = packed(held_out, preprocessing.encode(held_out.texts))
        self.eval_digest = evaluation.digest
        self._class_weights = [
            _class_weights(labels, len(column.classes), balance)
            for column, labels in zip(self._columns, train.class_ids(self._columns).T, strict=True)
        ]

    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        return dict(rows)

    def score(self, model: Model, batch: Batch, dropout: Dropout) -> dict[str, Mean]:
        assert isinstance(model, Classifier)
        rows = batch[ROW_WEIGHT]
        logits = model.class_logits(PackedTexts(*map(batch.get, PackedTexts._fields)), dropout)
        scores, loss, hits, weight, count = {}, 0.0, 0.0, 0.0, 0.0
        for index, classes in enumerate(self._ranges):
            size = classes.stop - classes.start
            own = tf.reshape(logits[..., classes], [-1, size])  # [rows * slots, size]
            # A missing label, an empty slot and a filler row all become a row of zeros.
            truth = tf.one_hot(batch["labels"][..., index], size) * rows[:, None, None]
            truth = tf.reshape(truth, [-1, size])
            guess = tf.one_hot(tf.argmax(own, axis=1, output_type=tf.int32), size)
            weighted = truth * self._class_weights[index]
            loss -= tf.reduce_sum(weighted * tf.nn.log_softmax(own))
            weight += tf.reduce_sum(weighted)
            hits += tf.reduce_sum(truth * guess)
            count += tf.reduce_sum(truth)
            confusion = tf.matmul(truth, guess, transpose_a=True)
            scores[f"confusion_{index}"] = Mean(confusion, tf.constant(1.0))
        tokens = tf.reduce_sum(tf.cast(batch["sequence_ids"] > 0, tf.float32) * rows[:, None])
        return {
            "loss": Mean(loss, weight),
            "accuracy": Mean(hits, count),
            "tokens": Mean(tokens, tf.reduce_sum(rows)),
            **scores,
        }

    def summarize(self, sums: dict[str, Mean]) -> Metrics:
        metrics = super().summarize(sums)
        if "confusion_0" not in sums:
            return metrics
        matrices = self.details(sums)["confusion"]
        each = {f"macro_f1/{name}": macro_f1(x) for name, x in matrices.items() if np.any(x)}
        metrics["macro_f1"] = float(np.mean(list(each.values())))
        return metrics | each if len(self._columns) > 1 else metrics

    def details(self, sums: dict[str, Mean]) -> dict[str, Any]:
        """By column, the counts of [true class][predicted class]."""
        matrices = {
            column.name: sums[f"confusion_{index}"].total.round().astype(int).tolist()
            for index, column in enumerate(self._columns)
        }
        return {"confusion": matrices}

    def badness(self, metrics: Metrics) -> float:
        return -metrics["macro_f1"]


def _class_weights(labels: np.ndarray, classes: int, balance: float) -> np.ndarray:
    """Scaled so that the average text weighs 1, and so every column counts alike."""
    counts = np.maximum(np.bincount(labels[labels != NO_LABEL], minlength=classes), 1)
    weights = counts ** -float(balance)
    return (weights * counts.sum() / (weights * counts).sum()).astype(np.float32)
