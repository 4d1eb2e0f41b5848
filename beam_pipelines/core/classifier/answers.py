"""Turns a classifier's logits into its answers: probabilities, labels and scores.

The logits are those of its label columns, end to end. The "probabilities" here are laid out alike,
and in a column of scores they are the score itself.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa

BETWEEN_LABELS = ", "  # It joins the several labels of one cell.

_TABLE_DECIMALS = 7


@dataclass(frozen=True)
class LabelColumn:
    """One thing that a classifier predicts, with its classes in the order of their logits.

    By its `kind`, a text has one "class", any number of "labels", or a "score" and no classes.
    """

    name: str
    classes: tuple[str, ...]
    kind: Literal["class", "labels", "score"] = "class"
    # A label is chosen by its probability times its weight. Without any, it is the likeliest.
    label_weights: tuple[float, ...] = field(default=(), compare=False)

    @property
    def size(self) -> int:
        """The number of its logits."""
        return 1 if self.kind == "score" else len(self.classes)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Takes the softmax of classes, or the sigmoid of each label. Both are [texts, size]."""
        if self.kind == "score":
            return logits
        if self.kind == "labels":
            return np.exp(-np.logaddexp(0, -logits))
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    def predicted(self, probs: np.ndarray) -> np.ndarray:
        """Returns class ids or scores as [texts], or 0 and 1 for each label as [texts, size]."""
        if self.kind == "score":
            return probs[:, 0]
        weighted = probs * (self.label_weights or 1)
        if self.kind == "labels":
            return (weighted > 1 - probs).astype(np.int32)
        return weighted.argmax(axis=1)

    def named(self, predicted: np.ndarray) -> list[Any]:
        """Turns what `predicted` returns into each text's class, list of labels or float."""
        if self.kind == "score":
            return predicted.tolist()
        if self.kind == "labels":
            return [list(itertools.compress(self.classes, row)) for row in predicted]
        return [self.classes[index] for index in predicted]

    def cells(self, predicted: np.ndarray, mask: np.ndarray | None = None) -> pa.Array:
        """Writes what `predicted` returns as a table's column, with nulls where `mask` is true."""
        if self.kind == "score":
            return pa.array(predicted.round(_TABLE_DECIMALS), pa.float64(), mask=mask)
        if self.kind == "labels":
            cells = list(map(BETWEEN_LABELS.join, self.named(predicted)))
            return pa.array(cells, pa.string(), mask=mask)
        return pa.array(self.classes, pa.string()).take(pa.array(predicted, mask=mask))


def class_ranges(columns: Sequence[LabelColumn]) -> list[slice]:
    """Returns, for each label column, the part of a classifier's logits that belongs to it."""
    bounds = itertools.accumulate((column.size for column in columns), initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


class Answers:
    """The answers of a classifier with these label columns, and the table's columns for them."""

    def __init__(self, label_columns: Sequence[LabelColumn]) -> None:
        self.class_ranges = class_ranges(label_columns)
        self._parts = list(zip(label_columns, self.class_ranges, strict=True))
        answers, probabilities = [], []
        for column in label_columns:
            suffix = f"_{column.name}" if len(label_columns) > 1 else ""
            if column.kind == "score":
                answers.append(pa.field(f"score{suffix}", pa.float64()))
            else:
                answers.append(pa.field(f"label{suffix}", pa.string()))
            probabilities += [f"probability{suffix}_{label}" for label in column.classes]
        self.label_names = [each.name for each in answers if each.type == pa.string()]
        self.schema = pa.schema(answers + [(name, pa.float64()) for name in probabilities])

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Maps [texts, logits] to float64 of the same shape."""
        logits = logits.astype(np.float64)
        return np.hstack([column.probabilities(logits[:, part]) for column, part in self._parts])

    def predicted(self, probs: np.ndarray) -> list[np.ndarray]:
        """Returns what `LabelColumn.predicted` gives for each label column."""
        return [column.predicted(probs[:, part]) for column, part in self._parts]

    def columns(self, probs: np.ndarray, is_skipped: np.ndarray) -> list[pa.Array]:
        """Returns one array for each field of `schema`, which is null where a text was skipped."""
        answers, probabilities = [], []
        for column, part in self._parts:
            answers.append(column.cells(column.predicted(probs[:, part]), is_skipped))
            if column.classes:
                rounded = probs[:, part].round(_TABLE_DECIMALS)
                probabilities += [pa.array(of_class, mask=is_skipped) for of_class in rounded.T]
        return answers + probabilities

    def margins(self, logits: np.ndarray) -> np.ndarray:
        """Returns [texts]: by how many logits the closest decision was made. A score makes none."""
        margins = np.full(len(logits), np.inf)
        for column, part in self._parts:
            weighted = logits[:, part] + np.log(column.label_weights or 1)
            if column.kind == "labels":
                margins = np.minimum(margins, np.abs(weighted).min(axis=1))
            elif column.kind == "class":
                second, first = np.sort(weighted, axis=1)[:, -2:].T
                margins = np.minimum(margins, first - second)
        return margins
