"""Writes batches of rows as Parquet, JSON Lines or CSV."""

import codecs
import csv
import json
import re
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.prediction.cells import as_json, as_text, is_empty

Batches = Iterable[list[dict[str, Any]]]

_ROW_GROUP_BYTES = 32 << 20
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@－＋＝＠]").match
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII).fullmatch
_WITH_GAPS = {pa.int64(): "Int64", pa.uint64(): "UInt64"}


def for_pandas(schema: pa.Schema, declared: pa.Schema | None) -> pa.Schema:
    """Unless it is told a column's type, pandas rounds the ids in one that has an empty cell.

    `declared` is the input's. If pandas wrote that, its index and its types come back.
    """
    own = (declared and declared.pandas_metadata) or {}
    columns = own.get("columns") or [
        {"name": x.name, "pandas_type": str(x.type), "numpy_type": _WITH_GAPS[x.type]}
        | {"metadata": None}
        for x in schema
        if x.type in _WITH_GAPS
    ]
    notes = {"index_columns": own.get("index_columns", []), "columns": columns}
    return schema.with_metadata({"pandas": json.dumps(notes | {"column_indexes": []})})


def _write_parquet(file: BinaryIO, schema: pa.Schema, batches: Batches) -> None:
    def array(column: pa.Field, rows: list[dict[str, Any]]) -> pa.Array:
        values = [row.get(column.name) for row in rows]
        if column.type == pa.string():
            return pa.array(map(as_text, values), column.type)
        return pa.array(values, column.type, from_pandas=not pa.types.is_floating(column.type))

    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        waiting, size = [], 0
        for rows in batches:
            waiting.append(pa.record_batch([array(each, rows) for each in schema], schema))
            if (size := size + waiting[-1].nbytes) > _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(waiting))
                waiting, size = [], 0
        writer.write_table(pa.Table.from_batches(waiting, schema))


def _write_json_lines(file: BinaryIO, schema: pa.Schema, batches: Batches) -> None:
    names = schema.names
    for rows in batches:
        for row in rows:
            cells = {name: None if is_empty(row.get(name)) else row[name] for name in names}
            # Half an emoji goes out as the escape that it came in as.
            file.write(as_json(cells).encode(errors="backslashreplace") + b"\n")


def _write_csv(file: BinaryIO, schema: pa.Schema, batches: Batches) -> None:
    # Without a byte-order mark, Excel garbles accents and emoji.
    writer, names = csv.writer(codecs.getwriter("utf-8-sig")(file)), schema.names
    writer.writerow(map(_inert, names))
    for rows in batches:
        writer.writerows([_inert(row.get(name)) for name in names] for row in rows)


def _inert(value: object) -> str:
    """After an apostrophe, a spreadsheet takes a cell for text."""
    text = as_text(value) or ""
    return f"'{text}" if _FORMULA(text) and not _NUMBER(text) else text


WRITERS: dict[str, Callable[[BinaryIO, pa.Schema, Batches], None]] = {
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
    ".csv": _write_csv,
}
