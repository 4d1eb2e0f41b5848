"""The one type of a column whose cells came from files of any format, and cells as text."""

import datetime
import json
from typing import Any

import pyarrow as pa

from beam_pipelines.core.reading.posts import showable

# What its cells are: Arrow types that a file declares, and for other files these names.
Kinds = set[Any]

_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "long": pa.int64(), "float": pa.float64()}


def kind_of(value: object) -> str | None:
    if is_empty(value):
        return None
    if isinstance(value, bool | float):
        return type(value).__name__
    if isinstance(value, int) and abs(value) < 2**63:
        return "int" if abs(value) <= 2**53 else "long"  # A float would round a long one.
    return "text"


def column_type(kinds: Kinds) -> pa.DataType:
    """Text, where no other type holds every cell exactly."""
    kinds = kinds - {None, pa.null()}
    if kinds == {"int", "float"}:
        return pa.float64()
    types = {_TYPES.get(kind, pa.string()) if isinstance(kind, str) else kind for kind in kinds}
    kind = types.pop() if len(types) == 1 else pa.string()
    # Categories are written as they come, so an order of them would be another than the input's.
    return pa.dictionary(kind.index_type, kind.value_type) if pa.types.is_dictionary(kind) else kind


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def as_text(value: object) -> str | None:
    if isinstance(value, str):
        return showable(value)
    if is_empty(value):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return showable(as_json(value)) if isinstance(value, dict | list | bool) else str(value)


def as_json(value: object) -> str:
    """By the standard library, which unlike orjson takes a whole number of any length."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=as_text)
