"""The words for what scores.json holds, which the terminal, the page and the model card share."""

from typing import Any

# The measures that a label column can have, in the order in which they are shown.
MEASURES = {
    "macro_f1": "macro F1",
    "micro_f1": "micro F1",
    "accuracy": "accuracy",
    "pearson": "Pearson's r",
    "spearman": "Spearman's rho",
    "rmse": "RMSE",
    "mae": "MAE",
}
BASELINES = {"baseline": "Character TF-IDF baseline", "embedding_baseline": "Embedding baseline"}

_FEW_ROWS = 50


def main_measure(column: dict[str, Any]) -> str:
    """Returns the key of the measure that a column's interval and baselines are about."""
    return "pearson" if "pearson" in column else "macro_f1"


def describe_origin(split: dict[str, Any], file: str | None = None) -> str:
    """Says which rows a score is of. `file` replaces the stored name of their file."""
    rows, file = f"{split['rows']:,} rows", file or split["file"]
    if folds := split.get("folds"):
        return f"all {rows} of {file}, by cross-validation in {folds} folds"
    return f"{rows} {'held out of' if split['held_out'] else 'of'} {file}"


def describe_fairness(rows: int, selection_rows: int | None) -> str:
    """Says how far a score on `rows` can be trusted, if so many of them chose the checkpoint."""
    if selection_rows is None:
        sentence = (
            "The model does not record whether it saw them, in training or to choose a checkpoint."
        )
    elif selection_rows == rows:
        sentence = "They also chose the checkpoint, so the score may flatter it."
    elif selection_rows:
        sentence = f"{selection_rows:,} of them, or their copies, also chose the checkpoint."
    else:
        sentence = "They were not trained on, and did not choose the checkpoint."
    return f"{sentence} So few rows say little." if rows < _FEW_ROWS else sentence


def describe_column(column: dict[str, Any]) -> list[str]:
    """Returns a line with a column's measures, and one for each of its baselines."""
    main = main_measure(column)
    low, high = column["interval"]
    measures = [f"{MEASURES[main]} {column[main]:.3f} (95% interval {low:.3f} to {high:.3f})"]
    for key, name in MEASURES.items():
        if key in column and key != main:
            measures.append(f"{name} {column[key]:{'.4g' if key in ('rmse', 'mae') else '.3f'}}")
    lines = [", ".join(measures)]
    classes = column.get("classes", {})
    if absent := [repr(label) for label, each in classes.items() if not each["rows"]]:
        lines[0] += f". Not scored, as no row has it: {', '.join(absent)}"
    for key, name in BASELINES.items():
        if baseline := column.get(key):
            verdict = describe_lead(column[main] - baseline[main], baseline["lead_interval"][0])
            lines.append(f"{name}: {MEASURES[main]} {baseline[main]:.3f}. {verdict}")
    return lines


def describe_lead(lead: float, lowest_lead: float) -> str:
    """Says whether the model beats its baseline. `lowest_lead` is where the interval starts."""
    if lead <= 0:
        return "The model does not beat it."
    if lowest_lead <= 0:
        return f"The model does not clearly beat it: its lead of {lead:.3f} may be chance."
    return f"The model beats it by {lead:.3f}."
