"""Classifies texts: gives each label column's probabilities, and its label or score."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.classifier.answers import Answers
from trainer.labels.history import SeenTexts
from trainer.prediction.options import PRECISIONS
from trainer.prediction.predictor import PackedPredictor, Predictions
from trainer.prediction.results import (
    Classified,
    ClassifiedByColumn,
    Labelled,
    Result,
    Scored,
    printable_line,
)


class ClassifierPredictor(PackedPredictor):
    """Its values are the probabilities, float64 [texts, classes]."""

    precisions = PRECISIONS

    def _load(self) -> None:
        self.pretrained.check_head()
        self._describe_answers()
        self._use_runner("logits", self._answers)

    def _describe_answers(self) -> None:
        self._label_columns = self.pretrained.config.label_columns
        self._answers = Answers(self._label_columns)
        self.schema, self.label_names = self._answers.schema, self._answers.label_names
        is_score = [column.kind for column in self._label_columns] == ["score"]
        self.answer_keys = ("score",) if is_score else ("label", "probabilities")

    @cached_property
    def _seen_texts(self) -> SeenTexts | None:
        return SeenTexts.of(self.pretrained)

    def trained_on(self, texts: Sequence[str], predictions: Predictions) -> pa.Array:
        """Says whether the model that labelled each text has seen it. It is null if unknown."""
        if not self._seen_texts:
            return pa.nulls(len(texts), pa.bool_())
        has_seen = self._seen_texts.trained_on(texts, self.options.cross_fitted)
        return pa.array(has_seen, mask=predictions.is_skipped)

    def logits(self, ids: Sequences) -> np.ndarray:
        """Returns float64 [texts, classes] for texts that are already tokenized."""
        logits = np.zeros((len(ids), self.pretrained.config.num_classes))
        for indices, batch_logits in self._batcher.slot_outputs(ids, self.max_tokens):
            logits[indices] = batch_logits
        return logits

    def predict(self, texts: Sequence[str]) -> Predictions:
        ids = self.pretrained.preprocessing.encode(texts)
        return self._whole_text_predictions(ids, self._answers.probabilities(self.logits(ids)))

    def columns(self, predictions: Predictions) -> list[pa.Array]:
        return self._answers.columns(predictions.values, predictions.is_skipped)

    def _results(self, texts: Sequence[str], values: np.ndarray) -> list[Result]:
        labels, by_class = {}, {}  # For each column's name, these have an entry for each text.
        for column, part in zip(self._label_columns, self._answers.class_ranges, strict=True):
            probs = values[:, part]
            labels[column.name] = column.named(column.predicted(probs))
            by_class[column.name] = [
                dict(zip(column.classes, row, strict=False)) for row in probs.tolist()
            ]
        if len(self._label_columns) > 1:
            return [
                ClassifiedByColumn(
                    text,
                    {name: each[index] for name, each in labels.items()},
                    {name: each[index] for name, each in by_class.items()},
                )
                for index, text in enumerate(texts)
            ]
        (column,) = self._label_columns
        if column.kind == "score":
            return list(map(Scored, texts, labels[column.name]))
        result = Labelled if column.kind == "labels" else Classified
        return list(map(result, texts, labels[column.name], by_class[column.name]))

    def _blank_values(self, count: int) -> np.ndarray:
        return np.zeros((count, self.pretrained.config.num_classes))

    def _skipped_line(self, result: Result) -> str:
        # A single class has its probability in a cell of its own.
        is_one_class = [column.kind for column in self._label_columns] == ["class"]
        cells_before_text = 2 if is_one_class else len(self._label_columns)
        return "\t" * cells_before_text + printable_line(result.text)
