"""A cell of a table, or a value of JSON, as a text, an id, a language or an account."""

import json
import re
from typing import NamedTuple

from beam_pipelines.core.reading.columns import (
    ACCOUNT_ID_KEYS,
    ACCOUNT_NAME_KEYS,
    ACCOUNT_PRIVACY_KEYS,
)

_NOBODY = frozenset({"[deleted]", "NA", "N/A", "NaN", "nan", "None", "null", "NULL"})


class Account(NamedTuple):
    author: str | None
    handle: str | None = None
    is_private: bool = False


def as_text(value: object) -> str:
    """A typed cell as it would stand in a CSV file."""
    if type(value) is str:
        return value
    if isinstance(value, float):
        return "" if value != value else repr(value).removesuffix(".0")
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    return "" if value is None else str(value)


def as_id(value: object) -> str | None:
    """None also for an id that a spreadsheet rounded, as 1.6E+18: many posts would share it."""
    if type(value) is str:
        text = value.strip()
    elif value is None or type(value) is int:
        return None if value is None else str(value)
    elif isinstance(value, dict):  # MongoDB's exports wrap them.
        inner = value.get("$numberLong") or value.get("$oid")
        text = inner if type(inner) is str else ""
    else:
        text = "" if isinstance(value, list) else as_text(value)
    if "." not in text and "+" not in text:
        return text or None
    if re.fullmatch(r"\d{1,15}\.0", text):  # What pandas writes in a column with gaps.
        return text[:-2]
    return None if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", text) else text or None


def as_reference(value: object) -> str | None:
    """Another post's id or an account's, where tools have their words for a missing one."""
    text = as_id(value)
    return None if text is None or text in _NOBODY else text.removeprefix("@") or None


def as_language(value: object) -> str | None:
    if isinstance(value, list):
        value = ",".join(tag for tag in value if isinstance(tag, str))
    return value.strip() or None if isinstance(value, str) else None


def as_account(id: object, name: object = None) -> Account:
    """From an account's id and its name, of which either may be an object that holds both."""
    is_private = False
    for given in (name, id):
        if isinstance(given, dict):
            is_private = any(given.get(key) is True for key in ACCOUNT_PRIVACY_KEYS)
            id = next(filter(None, map(given.get, ACCOUNT_ID_KEYS)), id)
            name = next(filter(None, map(given.get, ACCOUNT_NAME_KEYS)), name)
    author, handle = as_reference(id), as_reference(name)
    return Account(author or handle, author and handle, is_private)
