"""Answers every row of --input, in order, and writes the labelled table."""

import os
import signal
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NoReturn

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base import files
from beam_pipelines.core.base.console import say, with_progress
from beam_pipelines.core.base.processes import handling_signals
from beam_pipelines.core.reading.columns import CLASH_PREFIX
from beam_pipelines.core.reading.open_table import Table, TableBatch
from beam_pipelines.core.reading.write_table import check_table_output, write_table
from beam_pipelines.errors import UserError
from trainer.prediction.classifier import ClassifierPredictor
from trainer.prediction.labelling_input import (
    SKIPPED_COLUMN,
    TRUNCATED_COLUMN,
    LabellingInput,
    dataset_at,
)
from trainer.prediction.loaded_model import LoadedModel, PredictionCache
from trainer.prediction.predictor import Predictions, Predictor
from trainer.prediction.results import printable_line
from trainer.prediction.student import LABELLED_BY

_MAX_LABELS_IN_SUMMARY = 20


def check_output(output: str, posts: LabellingInput, overwrite: bool) -> None:
    """Refuses an --output that cannot be written, or that would spoil a file or a dataset."""
    path = files.absolute(output)
    if os.path.dirname(path).endswith("/corpus") and dataset_at(path):
        raise UserError(f"--output={output} is inside the dataset's corpus. Name another folder.")
    # A corpus is read from a copy, and its own files may be gone by now.
    check_table_output(output, posts.table.files if posts.due is None else ())
    _check_not_replacing(output, overwrite)


def _check_not_replacing(output: str, overwrite: bool) -> None:
    if not overwrite and files.info(files.absolute(output)):
        raise UserError(
            f"--output={output} exists already. Name another file, or add --overwrite.",
            flag="output",
        )


def predict_rows(
    model: LoadedModel, posts: LabellingInput
) -> Iterator[tuple[TableBatch, Predictions]]:
    """Yields each batch of rows with its predictions. A row that is no post is skipped.

    A repeated text is computed once, unless hundreds of thousands of others came between.
    """
    cache = PredictionCache()
    # Samples are printed as they grow, so each row's line must end before the next row's begins.
    batch_size = 1 if model.predictor.continues_text else model.predictor.batch_size
    for batch in posts.batches(batch_size):
        texts = batch.rows["text"].to_pylist()
        reasons = batch.rows["reason"].to_pylist()
        rejects = [index for index, reason in enumerate(reasons) if reason]
        for index in rejects:
            texts[index] = ""
        predictions = model.predict(texts, cache)
        for index in rejects:
            predictions.skipped[index] = reasons[index]
            predictions.details[index] = batch.rows["detail"][index].as_py()
        yield batch, predictions


def write_labelled(model: LoadedModel, posts: LabellingInput, output: str, overwrite: bool) -> None:
    """Writes the table's own columns followed by the answers, and then prints a summary."""
    predictor, table = model.predictor, posts.table
    answer_schema = predictor.schema
    if output.lower().endswith(".parquet"):
        answer_schema = predictor.parquet_schema
    origin_columns = _origin_columns(table, output)
    classifier = predictor if isinstance(predictor, ClassifierPredictor) else None
    added = [
        *answer_schema,
        *([pa.field("trained_on", pa.bool_())] if classifier else []),
        pa.field(TRUNCATED_COLUMN, pa.bool_()),
        pa.field(SKIPPED_COLUMN, pa.string()),
        *(pa.field(name, pa.string()) for name in origin_columns),
    ]
    names = _free_names([field.name for field in added], table.schema.names)
    renamed = [field.with_name(name) for field, name in zip(added, names, strict=True)]
    schema = pa.schema([*table.schema, *renamed], table.schema.metadata)
    summary = _Summary(predictor)

    def labelled_batches() -> Iterator[pa.Table]:
        for batch, predictions in predict_rows(model, posts):
            answers = predictor.columns(predictions)
            summary.add(predictions, answers)
            if classifier:
                texts = batch.rows["text"].fill_null("").to_pylist()
                answers.append(classifier.trained_on(texts, predictions))
            columns = [
                *batch.cells.columns,
                *answers,
                pa.array(predictions.truncated),
                _skipped_column(predictions),
                *(batch.rows[source] for source in origin_columns.values()),
            ]
            yield pa.table(columns, schema=schema)
        _check_not_replacing(output, overwrite)  # A file may have appeared there meanwhile.

    say(f"Labelling {table.row_count:,} rows.")
    with handling_signals(_exit_tidily, (signal.SIGTERM, signal.SIGHUP)):
        write_table(output, schema, with_progress(labelled_batches(), len, table.row_count, "rows"))
    for field, name in zip(added, names, strict=True):
        if name != field.name:
            say(
                printable_line(
                    f"The input has a column {field.name}, so the new one is called {name}."
                )
            )
    say("\n".join(summary.lines(output)))


def _exit_tidily(number: signal.Signals) -> NoReturn:
    """Exits by an exception, which deletes the table's draft. That holds raw posts."""
    raise SystemExit(128 + number)


def _origin_columns(table: Table, output: str) -> dict[str, str]:
    """Maps each added column that says where a row came from to its name in `TableBatch.rows`."""
    columns = {}
    if len(table.files) > 1:
        columns["source_file"] = "file"
    # By the id, labels can be joined to a corpus of the same input.
    if name := table.id_column_to_add(output):
        columns[name] = "id"
    return columns


def _free_names(wanted: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Prefixes each name that is taken. Databases and spreadsheets do not tell Label from label."""
    used = {name.strip().casefold() for name in taken}
    names = []
    for name in wanted:
        while name.casefold() in used:
            name = CLASH_PREFIX + name
        used.add(name.casefold())
        names.append(name)
    return names


def _skipped_column(predictions: Predictions) -> pa.Array:
    cells = predictions.skipped.copy()
    for index in np.flatnonzero(predictions.details):
        cells[index] = f"{cells[index]}: {predictions.details[index]}"
    return pa.array(cells, pa.string())


class _Summary:
    """Counts the rows, those that were skipped or cut, and a classifier's labels."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._rows = 0
        self._truncated = 0
        self._handed_on: int | None = None
        self._skipped: Counter[str] = Counter()
        self._labels: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, predictions: Predictions, answers: list[pa.Array]) -> None:
        self._rows += len(predictions)
        self._truncated += int(predictions.truncated.sum())
        self._skipped.update(predictions.skipped[predictions.is_skipped])
        for name, column in zip(self._predictor.schema.names, answers, strict=True):
            if name == LABELLED_BY:
                self._handed_on = (self._handed_on or 0) + column.to_pylist().count("teacher")
            if name in self._predictor.label_names and column.null_count < len(column):
                self._labels[name].update(column.drop_null().to_pylist())

    def lines(self, output: str) -> Iterator[str]:
        yield f"Wrote {self._rows:,} rows to {output}."
        if self._skipped:
            reasons = ", ".join(
                f"{count:,} {reason.replace('_', ' ')}"
                for reason, count in self._skipped.most_common()
            )
            yield f"{self._skipped.total():,} have no answer: {reasons}."
        if self._truncated:
            limit = self._predictor.max_tokens
            yield f"{self._truncated:,} were cut at {limit} tokens, and are marked truncated."
        if self._handed_on is not None:
            yield f"The student handed {self._handed_on:,} on to its teacher."
        for name, counts in self._labels.items():
            yield printable_line(f"{name}, by the model's count:")
            for label, count in counts.most_common(_MAX_LABELS_IN_SUMMARY):
                yield f"  {count / counts.total():6.1%}  {printable_line(label)} ({count:,})"
            if len(counts) > _MAX_LABELS_IN_SUMMARY:
                yield f"  and {len(counts) - _MAX_LABELS_IN_SUMMARY:,} rarer labels"
        if self._labels:
            yield (
                "A model's count can be several points off. For shares with intervals, label a "
                "sheet from rondine-sample and run rondine-estimate."
            )
