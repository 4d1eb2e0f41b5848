"""Answers every row of some files, in order and in constant memory, and writes them as a table."""

import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from cachetools import LRUCache
from xxhash import xxh3_128_digest

from beam_pipelines.core.base import files
from beam_pipelines.core.base.console import say, with_progress
from beam_pipelines.core.base.files import Folder
from beam_pipelines.errors import UserError
from trainer.prediction.answer_columns import Column, answer_columns
from trainer.prediction.cells import column_type
from trainer.prediction.results import Result, Skipped, shown
from trainer.prediction.rows import Row, Rows, dataset_of
from trainer.prediction.table_files import WRITERS, for_pandas

if TYPE_CHECKING:
    from trainer.prediction.predictor import LoadedModel

Answers = list[tuple[Row, Result]]

_REMEMBERED_BYTES = 256 << 20
_BYTES_AN_ENTRY = 300  # What the cache itself spends.
_BATCH_CHARACTERS = 4 << 20
_MOST_SHARES_SHOWN = 20


def answered(model: "LoadedModel", rows: Iterable[Row]) -> Iterator[Answers]:
    """A repeated text is computed once, unless hundreds of thousands of others came between."""
    # Pickled, because their size is then known, and a fraction of that of the objects.
    known = LRUCache(_REMEMBERED_BYTES, getsizeof=lambda x: len(x) + _BYTES_AN_ENTRY)
    for batch in _batches(rows, 1 if model.is_random else model.batch_size):
        keys = {x.record.text: xxh3_128_digest(x.record.text.encode()) for x in batch if x.is_post}
        results = {text: pickle.loads(known[key]) for text, key in keys.items() if key in known}
        new = [text for text in keys if text not in results]
        for text, result in zip(new, model.results(new), strict=True):
            results[text] = result
            if not model.is_random and len(text) < _BATCH_CHARACTERS:
                known[keys[text]] = pickle.dumps(result)
        yield [(x, results[x.record.text] if x.is_post else _no_post(x.record)) for x in batch]


def _no_post(record: Any) -> Skipped:
    return Skipped(record.text, record.detail or None, skipped=record.reason)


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


def write_labelled(model: "LoadedModel", rows: Rows, output: str) -> None:
    added = answer_columns(model.task, model.config)
    marks = {"truncated": pa.bool_(), "skipped": pa.string()}
    marks |= {"source_file": pa.string()} if len(rows.inputs) > 1 else {}
    wanted = {column.name: column.type for column in added} | marks
    names = _free_names(wanted, rows.columns)
    schema = pa.schema(
        [(name, column_type(kinds)) for name, kinds in rows.columns.items()]
        + list(zip(names, wanted.values(), strict=True))
    )
    schema = for_pandas(schema, rows.declared)
    tally = _Tally(added if model.task == "classify" else [])

    def cells(row: Row, result: Result) -> dict[str, Any]:
        values = [None if result.skipped else column.value(result) for column in added]
        tally.add(result, values)
        detail = getattr(result, "detail", None)
        reason = f"{result.skipped}: {detail}" if detail else result.skipped
        values += [result.truncated, reason, row.file]
        return row.cells | dict(zip(names, values, strict=False))  # One file is not named.

    def batches() -> Iterator[list[dict[str, Any]]]:
        say(f"Labelling {rows.count:,} rows.")
        for answers in with_progress(answered(model, rows), len, rows.count, "rows"):
            yield list(starmap(cells, answers))
        if tally.rows != rows.count:
            raise UserError("--input changed while it was read. Run the command again.")

    folder, _, name = files.absolute(output).rpartition("/")
    with Folder(folder).create(name, durable=True) as file:
        WRITERS[os.path.splitext(name)[1].lower()](file, schema, batches())
    for own, free in zip(wanted, names, strict=True):
        if own != free:
            say(shown(f"The input has a column {own}, so the new one is called {free}."))
    say("\n".join(tally.lines(output, model.most_tokens)))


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
    def __init__(self, columns: list[Column]) -> None:
        self._labels = {n: each.name for n, each in enumerate(columns) if each.type == pa.string()}
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._skipped: Counter[str] = Counter()
        self.rows = self._truncated = 0

    def add(self, result: Result, values: list[Any]) -> None:
        self.rows += 1
        self._truncated += result.truncated
        if result.skipped:
            self._skipped[result.skipped.replace("_", " ")] += 1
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
