"""A classifier's scores on one set of rows, as scores.json holds them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.stats import rankdata

from beam_pipelines.core.classifier.answers import LabelColumn
from trainer.labels.targets import as_matrix, has_label
from trainer.model_folder.score_notes import BASELINES, main_measure

_RESAMPLES = 1000

# One column's measures by name. An "interval" holds 95% of the bootstrap resamples.
ColumnScore: TypeAlias = dict[str, Any]
# Gives a column's main measure, from how often each row is counted.
_Measure: TypeAlias = Callable[[np.ndarray], float]


def score_columns(
    columns: Sequence[LabelColumn],
    targets: Sequence[np.ndarray],
    predicted: Sequence[np.ndarray],
    baselines: Mapping[str, Sequence[np.ndarray]] | None = None,
) -> dict[str, ColumnScore]:
    """Scores a model's predictions, and those of `BASELINES`. Each has an array for each column.

    A column in which no row has a label is left out.
    """
    scores = {}
    for index, column in enumerate(columns):
        rows = has_label(targets[index])
        if rows.any():
            rivals = {name: each[index][rows] for name, each in (baselines or {}).items()}
            truths, guesses = targets[index][rows], predicted[index][rows]
            scores[column.name] = _score_column(column, truths, guesses, rivals)
    return scores


def macro_f1(hits: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> float:
    """Returns the mean F1 of the classes that some row truly has, from counts for each class.

    Predicting any other class already costs the true one its recall. To count a zero for it too
    would let one mistake take a whole class's share off the score.
    """
    occurs = true > 0
    return float(np.mean(2 * hits[occurs] / (true + predicted)[occurs])) if occurs.any() else 0.0


def _score_column(
    column: LabelColumn, truths: np.ndarray, guesses: np.ndarray, rivals: dict[str, np.ndarray]
) -> ColumnScore:
    def measure(predictions: np.ndarray) -> _Measure:
        if column.kind == "score":
            return lambda counts: _pearson(truths, predictions, counts)
        return _macro_f1_measure(as_matrix(column, truths), as_matrix(column, predictions))

    def resampled(measure: _Measure) -> np.ndarray:
        random = np.random.default_rng(0)  # The model and the baselines get the same resamples.
        samples = (random.integers(len(truths), size=len(truths)) for _ in range(_RESAMPLES))
        return np.array([measure(np.bincount(rows, minlength=len(truths))) for rows in samples])

    if column.kind == "score":
        score = _regression_measures(truths, guesses)
    else:
        score = _class_measures(column, truths, guesses)
    own = resampled(measure(guesses))
    score |= {"interval": _interval(own), **dict.fromkeys(BASELINES)}
    for name, predictions in rivals.items():
        rival = measure(predictions)
        score[name] = {
            main_measure(score): rival(np.ones(len(truths))),
            "lead_interval": _interval(own - resampled(rival)),  # The lead is the model's.
        }
    return score


def _class_measures(column: LabelColumn, truths: np.ndarray, guesses: np.ndarray) -> ColumnScore:
    """A ratio whose denominator is 0 counts as 0."""
    is_true, is_predicted = as_matrix(column, truths), as_matrix(column, guesses)
    hits, true, predicted = (x.sum(axis=0) for x in (is_true * is_predicted, is_true, is_predicted))
    score: ColumnScore = {
        "rows": len(truths),
        "macro_f1": macro_f1(hits, true, predicted),
        "accuracy": float((is_true == is_predicted).all(axis=1).mean()),
        "classes": {
            label: {
                "precision": float(hits[n] / max(predicted[n], 1)),
                "recall": float(hits[n] / max(true[n], 1)),
                "f1": float(2 * hits[n] / max(true[n] + predicted[n], 1)),
                "rows": int(true[n]),
            }
            for n, label in enumerate(column.classes)
        },
    }
    if column.kind == "labels":
        score["micro_f1"] = float(2 * hits.sum() / max(true.sum() + predicted.sum(), 1))
    else:
        confusion = coo_array((np.ones(len(truths), int), (truths, guesses)), (column.size,) * 2)
        score["confusion"] = confusion.toarray().tolist()  # [true class][predicted class]
    return score


def _macro_f1_measure(is_true: np.ndarray, is_predicted: np.ndarray) -> _Measure:
    """Takes 0 and 1 as [rows, classes]. Sparse sums keep a thousand classes quick."""
    occurs = is_true.any(axis=0)
    hits = csr_array((is_true * is_predicted)[:, occurs].T)
    totals = csr_array((is_true + is_predicted)[:, occurs].T)
    on_all_rows = 2 * hits.sum(axis=1) / totals.sum(axis=1)

    def measure(counts: np.ndarray) -> float:
        # A class that a resample lacks keeps its F1 on all rows. Otherwise a resample without the
        # one class that the model misses would score 1.
        total = totals @ counts
        f1 = np.where(total > 0, 2 * (hits @ counts) / np.maximum(total, 1), on_all_rows)
        return float(f1.mean()) if occurs.any() else 0.0

    return measure


def _regression_measures(truths: np.ndarray, guesses: np.ndarray) -> ColumnScore:
    once = np.ones(len(truths))
    return {
        "rows": len(truths),
        "pearson": _pearson(truths, guesses, once),
        "spearman": _pearson(rankdata(truths), rankdata(guesses), once),
        "rmse": float(np.sqrt(np.mean((guesses - truths) ** 2))),
        "mae": float(np.abs(guesses - truths).mean()),
    }


def _pearson(x: np.ndarray, y: np.ndarray, counts: np.ndarray) -> float:
    """Returns the correlation of rows that count so many times, or 0 if either side is constant."""
    if not (np.ptp(x[counts > 0]) and np.ptp(y[counts > 0])):
        return 0.0
    x, y = x - np.average(x, weights=counts), y - np.average(y, weights=counts)
    return float(counts @ (x * y) / np.sqrt((counts @ x**2) * (counts @ y**2)))


def _interval(values: np.ndarray) -> list[float]:
    return np.percentile(values, [2.5, 97.5]).tolist()
