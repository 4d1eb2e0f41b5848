"""Puts scores into words and tables, for the terminal."""

import numpy as np

from trainer.labels.scores import ColumnScore
from trainer.labels.splits import EvalSet
from trainer.model_folder.score_notes import describe_fairness, describe_lead

_MOST_CLASSES_IN_A_MATRIX = 12
_COMMONEST_MISTAKES = 10


def describe_rows(role: str, eval_set: EvalSet, step: int) -> str:
    """Returns the heading of a score: which rows it is of, and whether the model saw them."""
    rows, chose = len(eval_set.table), eval_set.checkpoint_selection_rows
    source = f"{'held out of' if eval_set.is_held_out else 'of'} {eval_set.table.name}"
    fairness = describe_fairness(rows, chose)
    return f"\n{role.capitalize()} score of step {step:,}, on {rows:,} rows {source}.\n{fairness}"


def describe_column(name: str, score: ColumnScore, rows: int, in_full: bool) -> str:
    """Returns a column's score beside the baseline's and, `in_full`, a table of its classes."""
    low, high = score.interval
    lines = [
        f"{name}: macro F1 {score.macro_f1:.3f} (95% interval {low:.3f} to {high:.3f}), accuracy "
        f"{score.accuracy:.3f}"
        + (f", on {score.rows:,} labelled rows" if score.rows < rows else "")
    ]
    if absent := [repr(label) for label, each in score.classes.items() if not each.rows]:
        lines[0] += f". Not scored, as no row has it: {', '.join(absent)}"
    if baseline := score.baseline:
        verdict = describe_lead(score.macro_f1 - baseline.macro_f1, baseline.lead_interval[0])
        lines.append(f"Character TF-IDF baseline: macro F1 {baseline.macro_f1:.3f}. {verdict}")
    return "\n".join(lines + (_tables(score) if in_full else []))


def describe_mean(metrics: dict[str, float], columns: dict[str, ColumnScore]) -> str:
    """Returns the line that sums up a model with several label columns, or with none."""
    if not columns:  # The model writes its labels as text.
        loss, accuracy = metrics["loss"], metrics["accuracy"]
        return f"For each token of the targets: loss {loss:.3f}, accuracy {accuracy:.3f}"
    line = f"Mean of the columns: macro F1 {metrics['macro_f1']:.3f}"
    if baseline_f1s := [each.baseline.macro_f1 for each in columns.values() if each.baseline]:
        line += f", and {np.mean(baseline_f1s):.3f} for the baseline"
    return line


def _tables(score: ColumnScore) -> list[str]:
    """Returns the lines of a confusion matrix or, for many classes, of the commonest mistakes."""
    labels = ["".join(filter(str.isprintable, label))[:20] for label in score.classes]
    has_matrix = len(labels) <= _MOST_CLASSES_IN_A_MATRIX
    table = [["true \\ predicted", *labels] if has_matrix else ["class"]]
    table[0] += ["rows", "precision", "recall", "F1"]
    for label, each, counts in zip(labels, score.classes.values(), score.confusion, strict=True):
        ratios = [f"{x:.3f}" if each.rows else "-" for x in (each.precision, each.recall, each.f1)]
        numbers = [*counts, each.rows] if has_matrix else [each.rows]
        table.append([label, *(f"{n:,}" for n in numbers), *ratios])
    if has_matrix:
        return _aligned(table)
    wrong = np.array(score.confusion)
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
