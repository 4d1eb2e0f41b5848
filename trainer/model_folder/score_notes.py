"""The sentences that qualify a score, which the terminal and the model card both give."""

_FEW_ROWS = 50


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


def describe_lead(lead: float, lowest_lead: float) -> str:
    """Says whether the model beats its baseline. `lowest_lead` is where the interval starts."""
    if lead <= 0:
        return "The model does not beat it."
    if lowest_lead <= 0:
        return f"The model does not clearly beat it: its lead of {lead:.3f} may be chance."
    return f"The model beats it by {lead:.3f}."
