"""A classifier's scores on one set of rows. These classes are also what scores.json holds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer.families.config import LabelColumn
from trainer.labels.table import NO_LABEL

_RESAMPLES = 1000

Interval = tuple[float, float]  # It holds 95% of the bootstrap resamples.


@dataclass(frozen=True)
class ClassScore:
    precision: float
    recall: float
    f1: float
    rows: int


@dataclass(frozen=True)
class BaselineScore:
    macro_f1: float
    lead_interval: Interval  # The lead is the model's macro F1 less this one.


@dataclass(frozen=True)
class ColumnScore:
    rows: int
    macro_f1: float
    interval: Interval
    accuracy: float
    classes: dict[str, ClassScore]
    confusion: list[list[int]]  # [true class][predicted class]
    baseline: BaselineScore | None


def score_columns(
    columns: Sequence[LabelColumn],
    true_ids: np.ndarray,
    predicted_ids: np.ndarray,
    baseline_ids: np.ndarray | None,
) -> dict[str, ColumnScore]:
    """Scores a model's class ids, and a baseline's. All three arrays are [rows, columns].

    A column in which no row has a label is left out.
    """
    scores = {}
    for index, column in enumerate(columns):
        has_label = true_ids[:, index] != NO_LABEL
        if has_label.any():
            scores[column.name] = _score_column(
                column,
                true_ids[has_label, index],
                predicted_ids[has_label, index],
                None if baseline_ids is None else baseline_ids[has_label, index],
            )
    return scores


def macro_f1(confusion: Sequence[Sequence[int]] | np.ndarray) -> float:
    """Returns the mean F1 of the classes that some row truly has.

    Predicting any other class already costs the true one its recall. To count a zero for it too
    would let one mistake take a whole class's share off the score.
    """
    counts = np.asarray(confusion)
    return float(np.mean(_f1_by_class(counts)[counts.any(axis=1)]))


def _f1_by_class(confusion: np.ndarray) -> np.ndarray:
    """Returns [classes], with NaN for a class that neither occurs nor is predicted."""
    with np.errstate(invalid="ignore"):
        return 2 * confusion.diagonal() / (confusion.sum(axis=0) + confusion.sum(axis=1))


def _score_column(
    column: LabelColumn,
    true_ids: np.ndarray,
    predicted_ids: np.ndarray,
    baseline_ids: np.ndarray | None,
) -> ColumnScore:
    size = len(column.classes)

    def confusion(ids: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        cells = true_ids[rows] * size + ids[rows]
        return np.bincount(cells, minlength=size * size).reshape(size, size)

    def resampled(ids: np.ndarray) -> np.ndarray:
        random = np.random.default_rng(0)  # The model and the baseline get the same resamples.
        samples = (random.integers(len(true_ids), size=len(true_ids)) for _ in range(_RESAMPLES))
        scores = np.array([_f1_by_class(confusion(ids, rows)) for rows in samples])
        # A class that a resample lacks keeps its F1 on all rows. Otherwise a resample without the
        # one class that the model misses would score 1.
        scores = np.where(np.isnan(scores), _f1_by_class(confusion(ids)), scores)
        return scores[:, np.unique(true_ids)].mean(axis=1)

    resampled_f1, baseline = resampled(predicted_ids), None
    if baseline_ids is not None:
        baseline = BaselineScore(
            macro_f1(confusion(baseline_ids)), _interval(resampled_f1 - resampled(baseline_ids))
        )
    counts = confusion(predicted_ids)
    return ColumnScore(
        rows=len(true_ids),
        macro_f1=macro_f1(counts),
        interval=_interval(resampled_f1),
        accuracy=float(np.mean(true_ids == predicted_ids)),
        classes={label: _score_class(counts, n) for n, label in enumerate(column.classes)},
        confusion=counts.tolist(),
        baseline=baseline,
    )


def _score_class(confusion: np.ndarray, class_id: int) -> ClassScore:
    """A ratio whose denominator is 0 counts as 0."""
    hits = int(confusion[class_id, class_id])
    rows, predicted = int(confusion[class_id].sum()), int(confusion[:, class_id].sum())
    return ClassScore(
        precision=hits / max(predicted, 1),
        recall=hits / max(rows, 1),
        f1=2 * hits / max(rows + predicted, 1),
        rows=rows,
    )


def _interval(values: np.ndarray) -> Interval:
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)
