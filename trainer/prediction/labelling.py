"""Answers every row of some files, in order and in constant memory, and writes them as a table."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from beam_pipelines.core.base import files
from beam_pipelines.core.base.console import say, with_progress
from beam_pipelines.core.base.files import Folder
from beam_pipelines.errors import UserError
from trainer.prediction.cells import column_type
from trainer.prediction.loaded_model import LoadedModel, PredictionCache
from trainer.prediction.predictor import Predictions
from trainer.prediction.results import shown
from trainer.prediction.rows import Row, Rows, dataset_of
from trainer.prediction.table_files import WRITERS, for_pandas

_BATCH_CHARACTERS = 4 << 20
_MOST_SHARES_SHOWN = 20


def predict_rows(
    model: LoadedModel, rows: Iterable[Row]
) -> Iterator[tuple[list[Row], Predictions]]:
    """A repeated text is computed once, unless hundreds of thousands of others came between."""
    cache, predictor = PredictionCache(), model.predictor
    for batch in _batches(rows, 1 if predictor.is_generative else predictor.batch_size):
        predictions = model.predict([x.record.text if x.is_post else "" for x in batch], cache)
        for index, row in enumerate(batch):
            if not row.is_post:
                record: Any = row.record
                predictions.skipped[index] = record.reason
                predictions.details[index] = record.detail or None
        yield batch, predictions


def check_output(output: str, rows: Rows) -> None:
    if os.path.splitext(output)[1].lower() not in WRITERS:
        raise UserError(f"--output={output} must end in one of: {', '.join(WRITERS)}.")
    path = files.absolute(output)
    exists = files.is_local(path) and os.path.exists(path)
    if exists and os.path.isdir(path):
        raise UserError(f"--output={output} is a folder. Name a file.")
    if os.path.dirname(path).endswith("/corpus") and dataset_of(path):
        raise UserError(f"--output={output} is inside the dataset's corpus. Name another folder.")
    for each in (file.stored_path for file in rows.inputs.values()):
        if each == path or (exists and files.is_local(each) and os.path.samefile(each, path)):
            raise UserError(f"--output={output} is a file of --input. Name another.")


def write_labelled(model: LoadedModel, rows: Rows, output: str) -> None:
    predictor = model.predictor
    marks = {"truncated": pa.bool_(), "skipped": pa.string()}
    marks |= {"source_file": pa.string()} if len(rows.inputs) > 1 else {}
    wanted = {column.name: column.type for column in predictor.schema} | marks
    names = _free_names(wanted, rows.columns)
    schema = pa.schema(
        [(name, column_type(kinds)) for name, kinds in rows.columns.items()]
        + list(zip(names, wanted.values(), strict=True))
    )
    schema = for_pandas(schema, rows.declared)
    tally = _Tally(predictor.label_names)

    def batches() -> Iterator[list[dict[str, Any]]]:
        say(f"Labelling {rows.count:,} rows.")
        answers = with_progress(predict_rows(model, rows), lambda x: len(x[0]), rows.count, "rows")
        for batch, predictions in answers:
            columns = [array.to_pylist() for array in predictor.columns(predictions)]
            cells = []
            for index, row in enumerate(batch):
                values = [column[index] for column in columns]
                skipped, detail = predictions.skipped[index], predictions.details[index]
                truncated = bool(predictions.truncated[index])
                tally.add(truncated, skipped, values)
                values += [truncated, f"{skipped}: {detail}" if detail else skipped, row.file]
                cells.append(row.cells | dict(zip(names, values, strict=False)))
            yield cells
        if tally.rows != rows.count:
            raise UserError("--input changed while it was read. Run the command again.")

    folder, _, name = files.absolute(output).rpartition("/")
    with Folder(folder).create(name, durable=True) as file:
        WRITERS[os.path.splitext(name)[1].lower()](file, schema, batches())
    for own, free in zip(wanted, names, strict=True):
        if own != free:
            say(shown(f"The input has a column {own}, so the new one is called {free}."))
    say("\n".join(tally.lines(output, predictor.max_tokens)))


def _free_names(wanted: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Databases and spreadsheets do not tell Label from label."""
    used, names = {name.strip().casefold() for name in taken}, []
    for name in wanted:
        while name.casefold() in used:
            name = f"predicted_{name}"
        used.add(name.casefold())
        names.append(name)
    return names


def _batches(rows: Iterable[Row], most: int) -> Iterator[list[Row]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += len(row.record.text)
        if len(batch) == most or size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class _Tally:
    def __init__(self, names: Iterable[str]) -> None:
        self._labels = dict(enumerate(names))
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._skipped: Counter[str] = Counter()
        self.rows = self._truncated = 0

    def add(self, truncated: bool, skipped: str | None, values: list[Any]) -> None:
        self.rows += 1
        self._truncated += truncated
        if skipped:
            self._skipped[skipped.replace("_", " ")] += 1
            return
        for index, name in self._labels.items():
            self._counts[name][values[index]] += 1

    def lines(self, output: str, most_tokens: int) -> Iterator[str]:
        yield f"Wrote {self.rows:,} rows to {output}."
        if self._skipped:
            reasons = ", ".join(f"{n:,} {reason}" for reason, n in self._skipped.most_common())
            yield f"{self._skipped.total():,} have no answer: {reasons}."
        if self._truncated:
            yield f"{self._truncated:,} were cut at {most_tokens} tokens, and are marked truncated."
        for name, counts in self._counts.items():
            yield shown(f"{name}:")
            for label, count in counts.most_common(_MOST_SHARES_SHOWN):
                yield f"  {count / counts.total():6.1%}  {shown(label)} ({count:,})"
            if (others := len(counts) - _MOST_SHARES_SHOWN) > 0:
                yield f"  and {others:,} rarer labels"
