"""Results on standard output, as JSON or as lines that a table reader loads."""

import sys
from typing import TYPE_CHECKING

import orjson

from trainer.prediction.results import Continued, Result, shown

if TYPE_CHECKING:
    from trainer.prediction.predictor import LoadedModel

_KEYS = {"classify": ("label", "probabilities"), "embed": ("embedding",), "fill": ("masks",)}


class Printer:
    def __init__(self, as_json: bool, is_table: bool) -> None:
        self._as_json, self._is_table = as_json, is_table
        self._has_told_of_cut = False

    def print(self, model: "LoadedModel", result: Result) -> None:
        if result.truncated and not (self._has_told_of_cut or model.is_random):
            limit = model.most_tokens
            print(
                f"The model reads only the first {limit} tokens of a longer text.", file=sys.stderr
            )
            self._has_told_of_cut = True
        if self._as_json:
            fields = {k: x for k, x in vars(result).items() if x is not None and x is not False}
            if result.skipped:
                fields |= dict.fromkeys(_KEYS.get(model.task, ["outputs"]))
            print(orjson.dumps(fields).decode(), flush=model.is_random)
        elif isinstance(result, Continued):  # It has been shown, but for the end of its line.
            print("\n" if self._is_table else "")
        elif not self._is_table or model.task == "fill":
            print(result)
        elif not model.is_random:
            line = _blank_line(model, result) if result.skipped else str(result)
            print("\t".join(map(_quoted, line.split("\t"))) or '""')


def _blank_line(model: "LoadedModel", result: Result) -> str:
    """With as many cells as the other lines have."""
    if model.task == "embed":
        return " ".join(["nan"] * model.config.width)
    if model.task == "classify":
        return "\t" * max(2, len(model.config.label_columns)) + shown(result.text)
    return ""


def _quoted(cell: str) -> str:
    """A reader takes an opening quote for the start of a cell that runs on to the next quote."""
    return '"' + cell.replace('"', '""') + '"' if cell.startswith('"') else cell
