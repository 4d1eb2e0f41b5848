"""Writes --predictions_file: each scored row with its truth and prediction, mistakes first."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base import files
from beam_pipelines.core.classifier.answers import Answers, LabelColumn, class_ranges
from beam_pipelines.core.reading.write_table import check_table_output, write_table
from beam_pipelines.errors import UserError
from trainer.labels.table import LabelledTable
from trainer.labels.targets import has_label

_FLAG = "--predictions_file"


def check_predictions_file(path: str) -> None:
    """Refuses a file that exists, since somebody may have corrected labels in it."""
    check_table_output(path, inputs=(), flag=_FLAG)
    if files.info(files.absolute(path)):
        raise UserError(f"{_FLAG}={path} exists already. Name another file.")


def write_predictions(
    path: str,
    columns: Sequence[LabelColumn],
    scored: Mapping[str, tuple[LabelledTable, np.ndarray]],
) -> None:
    """`scored` has the rows and their probabilities, under "eval" and "test"."""
    rows = pa.concat_tables(_rows(role, columns, *each) for role, each in scored.items())
    tables, probs = zip(*scored.values(), strict=True)
    targets = zip(*(table.targets(columns) for table in tables), strict=True)
    sureness = [
        _sureness_of_mistakes(column, np.vstack(probs)[:, part], np.concatenate(of_column))
        for column, part, of_column in zip(columns, class_ranges(columns), targets, strict=True)
    ]
    rows = rows.take(np.argsort(-np.max(sureness, axis=0), kind="stable"))
    check_predictions_file(path)  # A file may have appeared there during the run.
    write_table(path, rows.schema, [rows])


def _rows(
    role: str, columns: Sequence[LabelColumn], table: LabelledTable, probs: np.ndarray
) -> pa.Table:
    answers = Answers(columns)
    own = {"id": pa.array(table.ids, pa.string()), "text": pa.array(table.texts, pa.string())}
    truths = {
        column.name: column.cells(targets, mask=~has_label(targets))
        for column, targets in zip(columns, table.targets(columns), strict=True)
    }
    names = answers.schema.names
    names[: len(columns)] = [f"predicted_{name}" for name in names[: len(columns)]]
    predictions = dict(zip(names, answers.columns(probs, np.zeros(len(table), bool)), strict=True))
    origins = {
        "scored_as": pa.array([role] * len(table)),
        "source_row": pa.array(map(table.location, range(len(table)))),
    }
    taken = own | predictions | origins
    truths = {f"true_{name}" if name in taken else name: cells for name, cells in truths.items()}
    return pa.table(own | truths | predictions | origins)


def _sureness_of_mistakes(
    column: LabelColumn, probs: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Returns the probability of a wrong answer, and minus that of a right one, as [rows].

    For a score it is the error, as a share of the largest one.
    """
    predicted = column.predicted(probs)
    if column.kind == "score":
        errors = np.nan_to_num(np.abs(predicted - targets))
        sureness = errors / (errors.max() or 1)
    elif column.kind == "labels":
        of_answers = np.where(predicted, probs, 1 - probs)
        sureness = np.where(predicted == targets, -of_answers, of_answers).max(axis=1)
    else:
        of_answers = probs[np.arange(len(probs)), predicted]
        sureness = np.where(predicted == targets, -of_answers, of_answers)
    return np.where(has_label(targets), sureness, -np.inf)
