"""A classifier's scores on one set of rows. These classes are also what scores.json holds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import precision_recall_fscore_support

from trainer.families.config import LabelColumn
from trainer.labels.table import NO_LABEL

_RESAMPLES = 1000

Interval = tuple[float, float]  # Holds 95% of the resamples.


@dataclass(frozen=True)
class ClassScore:
    precision: float
    recall: float
    f1: float
    rows: int


@dataclass(frozen=True)
class BaselineScore:
    macro_f1: float
    lead_interval: Interval  # Of the model's macro F1 less this one, on the same resamples.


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
    truths: np.ndarray,  # Class ids, [rows, columns].
    guesses: np.ndarray,
    baseline: np.ndarray | None,
) -> dict[str, ColumnScore]:
    """A column that no row has a label in is left out."""
    found = {}
    for index, column in enumerate(columns):
        if (known := truths[:, index] != NO_LABEL).any():
            rival = None if baseline is None else baseline[known, index]
            found[column.name] = _score(column, truths[known, index], guesses[known, index], rival)
    return found


def macro_f1(confusion: Sequence[Sequence[int]] | np.ndarray) -> float:
    """The mean F1 of the classes that occur or are predicted, as in scikit-learn."""
    scores = _f1_by_class(np.asarray(confusion))
    return float(np.mean(scores[~np.isnan(scores)]))


def _f1_by_class(confusion: np.ndarray) -> np.ndarray:
    """NaN for a class that neither occurs nor is predicted."""
    with np.errstate(invalid="ignore"):
        return 2 * confusion.diagonal() / (confusion.sum(axis=0) + confusion.sum(axis=1))


def _score(
    column: LabelColumn, truths: np.ndarray, guesses: np.ndarray, rival: np.ndarray | None
) -> ColumnScore:
    size = len(column.classes)

    def confusion(answers: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        cells = truths[rows] * size + answers[rows]
        return np.bincount(cells, minlength=size * size).reshape(size, size)

    def resampled(answers: np.ndarray) -> np.ndarray:
        random = np.random.default_rng(0)  # So the model and the baseline meet the same rows.
        samples = (random.integers(len(truths), size=len(truths)) for _ in range(_RESAMPLES))
        scores = np.array([_f1_by_class(confusion(answers, rows)) for rows in samples])
        # Or a resample without the one class that the model misses would score 1.
        scores = np.where(np.isnan(scores), _f1_by_class(confusion(answers)), scores)
        return np.nanmean(scores, axis=1)

    spread, baseline = resampled(guesses), None
    if rival is not None:
        baseline = BaselineScore(macro_f1(confusion(rival)), _interval(spread - resampled(rival)))
    each = precision_recall_fscore_support(truths, guesses, labels=range(size), zero_division=0)
    return ColumnScore(
        rows=len(truths),
        macro_f1=macro_f1(confusion(guesses)),
        interval=_interval(spread),
        accuracy=float(np.mean(truths == guesses)),
        classes={
            label: ClassScore(float(precision), float(recall), float(f1), int(rows))
            for label, precision, recall, f1, rows in zip(column.classes, *each, strict=True)
        },
        confusion=confusion(guesses).tolist(),
        baseline=baseline,
    )


def _interval(values: np.ndarray) -> Interval:
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)
