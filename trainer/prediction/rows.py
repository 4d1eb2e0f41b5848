"""The rows of --input, each with all its columns, whether or not it is a post."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from beam_pipelines.core.base import files
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.find_files import describe, find_files
from beam_pipelines.core.reading.formats.workbooks import SHEET_PASSED_OVER
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.posts import Post, ReadSettings, Reject
from beam_pipelines.core.reading.read_posts import UNREADABLE_REASONS, check_unreadable
from beam_pipelines.errors import UserError
from trainer.prediction.cells import Kinds, kind_of

_MOST_COLUMNS = 10_000
_PARQUET_ROWS_AT_ONCE = 512


class Row(NamedTuple):
    file: str
    record: Post | Reject
    cells: dict[str, Any]

    @property
    def is_post(self) -> bool:
        return isinstance(self.record, Post)

    @property
    def place(self) -> str:
        return f"{self.file}:{self.record.position}"

    @property
    def id(self) -> str:
        return (self.is_post and self.record.id) or self.place


@dataclass
class Rows:
    """They are read once beforehand, so that a bad file fails before any work is done, and so
    that a table's columns and length are known before its first row is written."""

    inputs: dict[str, InputFile]  # By their paths, as the user would type them.
    settings: ReadSettings
    normalizer: NormalizerSettings | None = None  # That a dataset's texts have been through.
    count: int = 0
    columns: dict[str, Kinds] = field(default_factory=lambda: defaultdict(set))

    @classmethod
    def find(cls, pattern: str, settings: ReadSettings) -> Self:
        dataset = dataset_of(pattern)
        rows = cls(_inputs(pattern, dataset), replace(settings, whole_rows=True))
        if dataset and settings.fields.text in (None, "text"):
            rows.normalizer = dataset.preprocessing().settings
        filled = {name for path in rows.inputs for name in rows._survey(path)}
        if not all(map(str.isdecimal, rows.columns)):  # Then a number stands for a missing name.
            for name in set(filter(str.isdecimal, rows.columns)) - filled:
                del rows.columns[name]  # The margin of a sheet, or a separator at each line's end.
        return rows

    def __iter__(self) -> Iterator[Row]:
        return (row for path in self.inputs for row in self._read(path))

    @property
    def declared(self) -> pa.Schema | None:
        """The schema, where the input is one Parquet file."""
        return _parquet_schema(*self.inputs.values()) if len(self.inputs) == 1 else None

    def _survey(self, path: str) -> set[str]:
        """Returns the columns that hold something."""
        schema = _parquet_schema(self.inputs[path])
        declared = set(schema.names) if schema else set()
        filled = set(declared)
        for column in schema or ():
            self.columns[column.name].add(column.type)
        read, unreadable, cause = 0, 0, ""
        for _, record, cells in self._read(path):
            read += 1
            if isinstance(record, Reject) and record.reason in UNREADABLE_REASONS:
                unreadable, cause = unreadable + 1, cause or record.detail
            for name, value in cells.items():
                if name not in declared:
                    self.columns[name].add(kind_of(value))
                if value != "":
                    filled.add(name)
            if len(self.columns) > _MOST_COLUMNS:
                raise UserError(
                    f"{path} has more than {_MOST_COLUMNS:,} different keys or columns."
                )
        check_unreadable(path, read, unreadable, cause)
        self.count += read
        return filled

    def _read(self, path: str) -> Iterator[Row]:
        file = self.inputs[path]
        schema = _parquet_schema(file)
        beside = None if schema is None else _parquet_cells(file, schema.names)
        for record in file.posts(self.settings):
            if isinstance(record, Reject) and record.detail.endswith(SHEET_PASSED_OVER):
                continue  # It stands for a whole sheet of notes, and is no row.
            yield Row(path, record, next(beside) if beside else _cells(record))


def _cells(record: Post | Reject) -> dict[str, Any]:
    if record.record is None:
        if isinstance(record, Reject):
            return {"raw_record": record.text}
        return ({"id": record.id} if record.id else {}) | {"text": record.text}
    cells = dict(record.record)
    if isinstance(record, Post) and record.text and record.text not in cells.values():
        cells["post_text"] = record.text  # It was deeper in the payload, or had to be mended.
    return cells


def _parquet_schema(source: InputFile) -> pa.Schema | None:
    """Of two columns with one name, the second gets its number, as in any other table."""
    with source.open() as file:
        if not next(streams.chunks_of(file), b"").startswith(b"PAR1"):
            return None
    with source.open() as packed, streams.seekable(packed) as file:
        try:
            schema = pq.read_schema(file)
        except pa.ArrowException:
            return None  # The reader of posts says what is wrong with it.
    for index, column in enumerate(schema):
        while schema.names[index] in schema.names[:index]:
            schema = schema.set(index, column.with_name(f"{schema.names[index]}_{index + 1}"))
    return schema


def _parquet_cells(source: InputFile, names: list[str]) -> Iterator[dict[str, Any]]:
    """With their own types, which the reader of posts does not keep."""
    with source.open() as packed, streams.seekable(packed) as file:
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for batch in table.iter_batches(_PARQUET_ROWS_AT_ONCE, use_threads=False):
            yield from batch.rename_columns(names).to_pylist()


def dataset_of(path: str) -> Dataset | None:
    """The dataset that is at this path, or whose corpus is or holds it."""
    top = re.sub(r"/corpus(/[^/]*)?$", "", files.absolute(path))
    return Dataset.read(Folder(top)) if Dataset.exists(Folder(top)) else None


def _inputs(pattern: str, dataset: Dataset | None) -> dict[str, InputFile]:
    patterns = [pattern]
    if dataset and files.absolute(pattern) in (dataset.folder.path, dataset.folder.join("corpus")):
        dataset.check()
        patterns = [dataset.folder.join(shard.path) for shard in dataset.shards("corpus")]
    found = list(map(find_files, patterns))
    if skipped := [skipped for each in found for skipped in each.skipped]:
        print(describe(skipped), file=sys.stderr)
    is_relative = files.is_local(pattern) and not pattern.startswith(("/", "~"))
    typed = os.path.relpath if is_relative else str
    return {typed(file.shown): file for each in found for file in each.files}
