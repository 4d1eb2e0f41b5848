"""Puts scores into words and tables, for the terminal."""

from typing import Any

import numpy as np

from trainer.labels.scores import ColumnScore
from trainer.model_folder.score_notes import (
    MEASURES,
    describe_column,
    describe_fairness,
    describe_origin,
)

_MOST_CLASSES_IN_A_MATRIX = 12
_COMMONEST_MISTAKES = 10


def describe_split(role: str, split: dict[str, Any], file: str, step: int, in_full: bool) -> str:
    """Describes the "eval" or "test" of scores.json and, `in_full`, each class of its columns."""
    model = "" if split.get("folds") else f" of step {step:,}"
    lines = [
        f"\n{role.capitalize()} score{model}, on {describe_origin(split, file)}.",
        describe_fairness(split["rows"], split["chose_checkpoint"]),
    ]
    for name, score in split["columns"].items():
        measures, *baselines = describe_column(score)
        rows = f", on {score['rows']:,} labelled rows" if score["rows"] < split["rows"] else ""
        lines += [f"{name}{rows}: {measures}", *baselines]
        if in_full and "classes" in score:
            lines += _tables(score)
    if not split["columns"]:  # The model writes its labels as text.
        loss, accuracy = split["loss"], split["accuracy"]
        lines.append(f"For each token of the targets: loss {loss:.3f}, accuracy {accuracy:.3f}")
    elif len(split["columns"]) > 1:
        lines += [_describe_mean(split, key) for key in ("macro_f1", "pearson") if key in split]
    return "\n".join(lines)


def _describe_mean(split: dict[str, Any], measure: str) -> str:
    line = f"Mean of the columns: {MEASURES[measure]} {split[measure]:.3f}"
    baselines = [score["baseline"] for score in split["columns"].values() if measure in score]
    if all(baselines):
        line += f", and {np.mean([each[measure] for each in baselines]):.3f} for TF-IDF"
    return line


def _tables(score: ColumnScore) -> list[str]:
    """Returns a table of the classes, with a confusion matrix or the commonest mistakes."""
    labels = ["".join(filter(str.isprintable, label))[:20] for label in score["classes"]]
    confusion = score.get("confusion")
    has_matrix = confusion and len(labels) <= _MOST_CLASSES_IN_A_MATRIX
    table = [["true \\ predicted", *labels] if has_matrix else ["class"]]
    table[0] += ["rows", "precision", "recall", "F1"]
    for index, each in enumerate(score["classes"].values()):
        ratios = [f"{each[x]:.3f}" if each["rows"] else "-" for x in ("precision", "recall", "f1")]
        numbers = [*score["confusion"][index], each["rows"]] if has_matrix else [each["rows"]]
        table.append([labels[index], *(f"{n:,}" for n in numbers), *ratios])
    if has_matrix or not confusion:
        return _aligned(table)
    wrong = np.array(confusion)
    np.fill_diagonal(wrong, 0)
    worst = np.argsort(-wrong, axis=None, kind="stable")[:_COMMONEST_MISTAKES]
    pairs = zip(*np.unravel_index(worst, wrong.shape), strict=True)
    mistakes = [[labels[a], labels[b], f"{wrong[a, b]:,}"] for a, b in pairs if wrong[a, b]]
    return _aligned(table) + (
        _aligned([["true", "predicted", "rows"], *mistakes]) if mistakes else []
    )


def _aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, cells)) + 2 for cells in zip(*table, strict=True)]
    return ["".join(map(str.rjust, row, widths)) for row in table]
