"""Writes Arrow batches to a Parquet, JSON Lines or CSV file, which appears whole or not at all."""

import codecs
import csv
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from beam_pipelines.core.base import files
from beam_pipelines.core.reading.column_types import cell_text, python_values, to_json, without_json
from beam_pipelines.core.reading.columns import added_columns, find_columns
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.posts import Fields, FormatError
from beam_pipelines.core.reading.spreadsheets import guarded
from beam_pipelines.errors import UserError

_ROW_GROUP_BYTES = 32 << 20
_NULLABLE_IN_PANDAS = {pa.int64(): "Int64", pa.uint64(): "UInt64"}


def check_table_output(path: str, inputs: Iterable[InputFile], flag: str = "--output") -> None:
    """Refuses a path that `write_table` cannot write, or that would replace one of the inputs."""
    if _suffix(path) not in _WRITERS:
        raise UserError(f"{flag}={path} must end in one of: {', '.join(_WRITERS)}.")
    absolute = files.absolute(path)
    exists = files.is_local(absolute) and os.path.exists(absolute)
    if exists and os.path.isdir(absolute):
        raise UserError(f"{flag}={path} is a folder. Name a file.")
    for stored in (file.stored_path for file in inputs):
        is_link_to_it = exists and files.is_local(stored) and os.path.samefile(stored, absolute)
        if stored == absolute or is_link_to_it:
            raise UserError(f"{flag}={path} is a file of --input. Name another.")


def write_table(path: str, schema: pa.Schema, batches: Iterable[pa.Table]) -> None:
    """Writes batches with the columns of `schema`, in the format that the path's suffix names.

    If `batches` raises, a file that was at the path stays as it was.
    """
    folder, _, name = files.absolute(path).rpartition("/")
    with files.Folder(folder).create(name, durable=True) as file:
        # The schema, unlike a batch that was put together from arrays, marks the JSON columns.
        tables = (pa.table(batch.columns, schema=schema) for batch in batches)
        _WRITERS[_suffix(name)](file, schema, tables)


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _write_parquet(file: BinaryIO, schema: pa.Schema, batches: Iterable[pa.Table]) -> None:
    schema = _with_pandas_metadata(without_json(schema.empty_table()).schema)
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        row_group, size = [], 0
        for batch in batches:
            row_group += without_json(batch).to_batches()
            size += batch.nbytes
            if size > _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(row_group, schema))
                row_group, size = [], 0
        writer.write_table(pa.Table.from_batches(row_group, schema))


def _with_pandas_metadata(schema: pa.Schema) -> pa.Schema:
    """Tells pandas the columns' types, or it would round the ids in one that has an empty cell.

    If pandas wrote the input, its index and its own types come back.
    """
    original = schema.pandas_metadata or {}
    columns = original.get("columns") or [
        {
            "name": field.name,
            "pandas_type": str(field.type),
            "numpy_type": _NULLABLE_IN_PANDAS[field.type],
            "metadata": None,
        }
        for field in schema
        if field.type in _NULLABLE_IN_PANDAS
    ]
    index_columns = original.get("index_columns", [])
    metadata = {"index_columns": index_columns, "columns": columns, "column_indexes": []}
    return schema.with_metadata({"pandas": json.dumps(metadata)})


def _write_json_lines(file: BinaryIO, schema: pa.Schema, batches: Iterable[pa.Table]) -> None:
    names = schema.names
    for row in _python_rows(batches):
        file.write(to_json(dict(zip(names, row, strict=True))).encode() + b"\n")


def _write_csv(file: BinaryIO, schema: pa.Schema, batches: Iterable[pa.Table]) -> None:
    # Without a byte-order mark, Excel garbles accents and emoji.
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file))
    writer.writerow(map(guarded, schema.names))
    exact = _text_and_id(tuple(schema.names))
    for row in _python_rows(batches):
        writer.writerow(guarded(cell_text(cell) or "", at in exact) for at, cell in enumerate(row))


def _text_and_id(names: tuple[str, ...]) -> tuple[int | None, ...]:
    """Returns the columns that must outlast a spreadsheet, if readers will take their guard off."""
    with suppress(FormatError):
        columns = find_columns(names, frozenset(), Fields())
        if columns.is_own:
            return columns.text, columns.id
    return added_columns(names)


def _python_rows(batches: Iterable[pa.Table]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(*map(python_values, batch.columns, batch.schema), strict=True)


_WRITERS: dict[str, Callable[[BinaryIO, pa.Schema, Iterable[pa.Table]], None]] = {
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
    ".csv": _write_csv,
}
