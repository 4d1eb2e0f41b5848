"""Gives each column of a table one Arrow type, although its cells may come from any format.

A column whose cells are nested, or of several types, is a *JSON column*: Arrow strings that each
hold a cell as JSON, so that JSON Lines can be written with every value as it came. Its field's
metadata marks it, and `without_json` turns it into plain text or numbers.
"""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from beam_pipelines.core.reading.posts import replace_undecodable

# What a column's cells are: the Arrow types that Parquet files declare, and results of `kind_of`.
CellKinds = set[Any]

_TYPES = {
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),
    "float": pa.float64(),
    "text": pa.string(),
}
_PLAIN_TYPE = b"rondine.json_of"  # Marks a JSON column, and names its type in `without_json`.


def kind_of(value: object) -> str | None:
    """Returns the kind of a cell that came from JSON or from text, or None if it is empty."""
    if isinstance(value, str):
        return "text"
    if _is_empty(value):
        return None
    if isinstance(value, bool | float):
        return type(value).__name__
    if isinstance(value, int) and abs(value) < 2**63:
        return "int" if abs(value) <= 2**53 else "long"  # A float would round a long one.
    return "json"


def field_for(name: str, kinds: CellKinds) -> pa.Field:
    """Returns a field whose type holds every cell of these kinds exactly."""
    kinds = kinds - {None, pa.null()}
    if kinds == {"int", "float"}:
        return pa.field(name, pa.string(), metadata={_PLAIN_TYPE: "double"})
    types = {_TYPES.get(kind) if isinstance(kind, str) else kind for kind in kinds}
    if len(types) > 1 or None in types:
        return pa.field(name, pa.string(), metadata={_PLAIN_TYPE: "string"})
    only_type: pa.DataType = types.pop() if types else pa.string()
    if pa.types.is_dictionary(only_type):
        # Categories are written as they come, so their order would not be the input's.
        only_type = pa.dictionary(only_type.index_type, only_type.value_type)
    return pa.field(name, only_type)


def from_rows(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.RecordBatch:
    """Returns rows of Python values as a batch. A cell that a row lacks is null."""
    columns = ([row.get(name) for row in rows] for name in schema.names)
    arrays = list(map(_to_array, columns, schema))
    return pa.record_batch(arrays, schema=schema)


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Returns one file's batch with the columns and the types of the whole table."""
    present, arrays = set(batch.schema.names), []
    for name, field in zip(schema.names, schema, strict=True):
        if name not in present:
            arrays.append(pa.nulls(len(batch), field.type))
        elif batch[name].type == field.type and not _is_json(field):
            arrays.append(batch[name])
        else:
            arrays.append(_to_array(batch[name].to_pylist(), field))
    return pa.record_batch(arrays, schema=schema)


def python_values(column: pa.ChunkedArray, field: pa.Field) -> list[Any]:
    """Returns a column's cells as they came, with None for an empty one and for NaN."""
    values = column.to_pylist()
    if _is_json(field):
        return [None if value is None else json.loads(value) for value in values]
    if field.type == pa.string():
        return values
    return [None if _is_empty(value) else value for value in values]


def without_json(table: pa.Table) -> pa.Table:
    """Returns the table with each JSON column as numbers if it holds only those, else as text."""
    for index, field in enumerate(table.schema):
        if _is_json(field):
            plain_type = pa.type_for_alias(field.metadata[_PLAIN_TYPE].decode())
            values = python_values(table.column(index), field)
            if plain_type == pa.string():
                values = [cell_text(value) for value in values]
            table = table.set_column(index, field.name, pa.array(values, plain_type))
    return table


def cell_text(value: object) -> str | None:
    """Returns a cell of any type as it is written in a column of text, or None if it is empty."""
    if isinstance(value, str):
        return replace_undecodable(value)
    if _is_empty(value):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return (
        replace_undecodable(to_json(value)) if isinstance(value, dict | list | bool) else str(value)
    )


def to_json(value: object) -> str:
    """Returns compact JSON. Unlike orjson, the standard library takes an integer of any length."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=cell_text)


def _to_array(values: list[Any], field: pa.Field) -> pa.Array:
    if _is_json(field):
        values = [None if _is_empty(value) else to_json(value) for value in values]
    # `from_pandas` makes NaN null, which only a column of floats can do without.
    return pa.array(values, field.type, from_pandas=not pa.types.is_floating(field.type))


def _is_json(field: pa.Field) -> bool:
    return _PLAIN_TYPE in (field.metadata or ())


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, float) and value != value)
