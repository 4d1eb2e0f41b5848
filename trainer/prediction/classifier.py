"""Classifies texts: from logits to the probabilities and the predicted class of each label column.

A classifier's logits are the classes of its label columns, end to end, and so are the
probabilities here. `config.class_ranges` has each column's slice.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.classifier.answers import Answers
from trainer.families.config import ModelConfig
from trainer.prediction.options import PRECISIONS
from trainer.prediction.predictor import PackedPredictor, Predictions
from trainer.prediction.results import Classified, ClassifiedByColumn, Result, printable_line

_TABLE_DECIMALS = 7


def class_probabilities(logits: np.ndarray, config: ModelConfig) -> np.ndarray:
    """Takes a softmax within each label column: [texts, classes] -> float64 [texts, classes]."""
    probs = logits.astype(np.float64)
    for classes in config.class_ranges:
        weights = np.exp(probs[:, classes] - probs[:, classes].max(axis=1, keepdims=True))
        probs[:, classes] = weights / weights.sum(axis=1, keepdims=True)
    return probs


def predicted_classes(probs: np.ndarray, config: ModelConfig) -> np.ndarray:
    """Returns the likeliest class's index within each label column, as [texts, label columns]."""
    return np.column_stack([probs[:, classes].argmax(axis=1) for classes in config.class_ranges])


class ClassifierPredictor(PackedPredictor):
    """Its values are the probabilities, float64 [texts, classes]."""

    answer_keys = ("label", "probabilities")
    precisions = PRECISIONS

    def _load(self) -> None:
        self.pretrained.check_head()
        self._use_runner("logits", Answers(self.pretrained.config.label_columns))

        self._config = self.pretrained.config
        self._label_columns = self._config.label_columns
        has_several = len(self._label_columns) > 1
        label_names, probability_names = [], []
        for column in self._label_columns:
            suffix = f"_{column.name}" if has_several else ""
            label_names.append(f"label{suffix}")
            probability_names += [f"probability{suffix}_{label}" for label in column.classes]
        self.label_names = label_names
        self.schema = pa.schema(
            [(name, pa.string()) for name in label_names]
            + [(name, pa.float64()) for name in probability_names]
        )

    def logits(self, ids: Sequences) -> np.ndarray:
        """Returns float64 [texts, classes] for texts that are already tokenized."""
        logits = self._blank_values(len(ids))
        for indices, batch_logits in self._batcher.slot_outputs(ids, self.max_tokens):
            logits[indices] = batch_logits
        return logits

    def predict(self, texts: Sequence[str]) -> Predictions:
        ids = self.pretrained.preprocessing.encode(texts)
        probs = class_probabilities(self.logits(ids), self._config)
        return self._whole_text_predictions(ids, probs)

    def columns(self, predictions: Predictions) -> list[pa.Array]:
        probs, is_skipped = predictions.values, predictions.is_skipped
        class_ids = predicted_classes(probs, self._config)
        labels = [
            pa.array(column.classes, pa.string()).take(pa.array(ids, mask=is_skipped))
            for column, ids in zip(self._label_columns, class_ids.T, strict=True)
        ]
        rounded = probs.round(_TABLE_DECIMALS)
        return labels + [pa.array(of_class, mask=is_skipped) for of_class in rounded.T]

    def _results(self, texts: Sequence[str], values: np.ndarray) -> list[Result]:
        ranges = self._config.class_ranges
        class_ids = predicted_classes(values, self._config)
        results: list[Result] = []
        for text, probs, ids in zip(texts, values.tolist(), class_ids.tolist(), strict=True):
            labels, by_class = {}, {}
            for column, classes, class_id in zip(self._label_columns, ranges, ids, strict=True):
                labels[column.name] = column.classes[class_id]
                by_class[column.name] = dict(zip(column.classes, probs[classes], strict=True))
            if len(self._label_columns) > 1:
                results.append(ClassifiedByColumn(text, labels, by_class))
            else:
                name = self._label_columns[0].name
                results.append(Classified(text, labels[name], by_class[name]))
        return results

    def _blank_values(self, count: int) -> np.ndarray:
        return np.zeros((count, self._config.class_ranges[-1].stop))

    def _skipped_line(self, result: Result) -> str:
        cells_before_text = max(2, len(self._label_columns))
        return "\t" * cells_before_text + printable_line(result.text)
