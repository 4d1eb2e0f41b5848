"""Converts a table's cell, or a JSON value, to a text, an id, a language or an account.

It also undoes the escapes that certain tools write in texts. Each of those is an exact format, so
nothing is guessed.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from beam_pipelines.core.reading.columns import (
    ACCOUNT_ID_KEYS,
    ACCOUNT_NAME_KEYS,
    ACCOUNT_PRIVACY_KEYS,
)
from beam_pipelines.core.reading.posts import SHAPE_ERRORS, without_surrogates

# Tools write these where an account or a post is missing.
_MISSING_MARKS = frozenset({"[deleted]", "NA", "N/A", "NaN", "nan", "None", "null", "NULL"})
# Tools write these in a cell that has no text, and spreadsheets where a text ran as a formula.
MISSING_TEXTS = (_MISSING_MARKS - {"[deleted]"}) | {
    *("Not Available", "n/a", "<NA>", "#N/A", "#N/D", "#NV", "#ERROR!", "#REF!", "#DIV/0!"),
    *("#NAME?", "#NOME?", "#NOM?", "#¿NOMBRE?", "#NAAM?"),
    *("#VALUE!", "#VALORE!", "#VALEUR!", "#¡VALOR!", "#VALOR!", "#WERT!"),
    *(f"Err:{code}" for code in range(501, 540)),  # LibreOffice
}
_UNFILLED = frozenset({"", "false", "0", "0.0", "na", "n/a", "nan", "nat", "none", "null"})
_PYTHON_BYTES = re.compile(
    r"""b(['"])((?:\\x[0-9a-f]{2}|\\[\\'nrt]|(?!\1)[ -\[\]-~])*+)\1""",
)
# R writes a character that its locale lacks as <U+0421>, or as its UTF-8 bytes: <f0><9f><98><8d>.
# It may take a byte for a character too, as in <ed><U+00A0><U+00BD>.
_R_ESCAPE = re.compile(
    r"(<[c-f][0-9a-f]>(?:<[89ab][0-9a-f]>|<U\+00[89AB][0-9A-F]>){1,3})"
    r"|<U\+([0-9A-F]{4}|000[0-9A-F]{5})>"
)
# JSON and Python write a character as \u00e8. That of a control character is left as it is.
_UNICODE_ESCAPE = re.compile(r"\\\\?(?:u(?!00[01])([0-9a-fA-F]{4})|U(0001[0-9a-fA-F]{4}))")
_LINE_BREAK_MARK = re.compile(r" ?\|LBR\| ?")  # GermEval's files have it.
# People and tools keep a spreadsheet from rounding an id by writing ="123", "123" or '123.
_WRAPPED_ID = re.compile(r"""=?"([^"]*)"|'(\d+)'?""")
_SURROGATE_PAIRS = re.compile("[\ud800-\udfff]+")


class Account(NamedTuple):
    """Who wrote a post. `author` and `handle` are as in `Post`."""

    author: str | None
    handle: str | None = None
    is_private: bool = False


def as_text(value: object) -> str:
    """Returns a cell of any type as it would stand in a CSV file."""
    if type(value) is str:
        return value
    if isinstance(value, float):
        return "" if value != value else repr(value).removesuffix(".0")
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    return "" if value is None else str(value)


def is_filled(value: object) -> bool:
    """True unless a cell is empty, false, or a tool's mark for a missing value."""
    return bool(value) and as_text(value).strip().lower() not in _UNFILLED


def is_true(value: object) -> bool:
    return as_text(value).strip().lower() in ("true", "1", "1.0")


def as_id(value: object) -> str | None:
    """Returns a post's id, or None if there is none.

    An id that a spreadsheet has rounded, such as 1.6E+18, counts as none: many posts would share
    it.
    """
    if type(value) is str:
        text = value.strip()
    elif value is None:
        return None
    elif type(value) is int:
        return str(value)
    elif isinstance(value, dict):  # MongoDB's exports wrap ids in an object.
        inner = value.get("$numberLong") or value.get("$oid")
        text = inner if type(inner) is str else ""
    else:
        text = "" if isinstance(value, list) else as_text(value)
    if '"' in text or "'" in text:
        text = unwrapped_id(text)
    if "." not in text and "+" not in text:
        return text or None
    if re.fullmatch(r"\d{1,15}\.0", text):  # pandas writes ids like this in a column with gaps.
        return text[:-2]
    return None if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", text) else text or None


def unwrapped_id(cell: str) -> str:
    wrapped = _WRAPPED_ID.fullmatch(cell)
    return cell if not wrapped else wrapped[1] or wrapped[2] or ""


def as_reference(value: object) -> str | None:
    """Returns the id of another post or of an account, or None for a tool's mark for none."""
    text = as_id(value)
    return None if text is None or text in _MISSING_MARKS else text.removeprefix("@") or None


def as_language(value: object) -> str | None:
    """Returns a language tag, or a list of them joined by commas."""
    if isinstance(value, list):
        value = ",".join(tag for tag in value if isinstance(tag, str))
    return value.strip() or None if isinstance(value, str) else None


def as_account(id: object, name: object = None) -> Account:
    """Returns the account with this id and name. Either may be an object that holds both."""
    is_private = False
    for given in (name, id):
        if isinstance(given, dict):
            is_private = any(given.get(key) is True for key in ACCOUNT_PRIVACY_KEYS)
            id = next(filter(None, map(given.get, ACCOUNT_ID_KEYS)), id)
            name = next(filter(None, map(given.get, ACCOUNT_NAME_KEYS)), name)
    author, handle = as_reference(id), as_reference(name)
    return Account(author or handle, author and handle, is_private)


def may_have_escapes(text: str) -> bool:
    """False for most texts that `undo_escapes` would leave alone, and far quicker than it."""
    return "<" in text or "\\" in text or "|" in text or text[:1] == "b"


def undo_escapes(text: str) -> tuple[str, str | None]:
    """Returns the text without a tool's escapes, and the name of the last repair or None."""
    if text.startswith(("b'", 'b"')) and (found := _PYTHON_BYTES.fullmatch(text)):
        decoded = from_byte_escapes(found[2].encode().decode("unicode_escape"))
        return (text, None) if decoded is None else (decoded, "python_bytes")
    repair = None
    for name, sign, escape, meaning in _ESCAPES:
        if sign in text and (plain := escape.sub(meaning, text)) != text:
            text, repair = _SURROGATE_PAIRS.sub(_join_surrogates, plain), name
    return text, repair


def from_byte_escapes(text: str) -> str | None:
    """Reads the characters as bytes of UTF-8. Returns None if they are not that."""
    try:
        return text.encode("latin-1").decode()
    except UnicodeError:
        return None


def from_takeout_segments(cell: str) -> str | None:
    """Returns the text of a YouTube comment from Google Takeout, else None.

    Takeout writes it as pieces of JSON: {"text":"a"},{"text":"b"}.
    """
    try:
        pieces = json.loads(f"[{cell}]", strict=False)
        pieces = pieces[0].get("takeoutSegments", pieces)
        return without_surrogates("".join(piece.get("text", "") for piece in pieces))
    except SHAPE_ERRORS:
        return None


def _r_character(escape: re.Match[str]) -> str:
    """Returns the character that one match of `_R_ESCAPE` stands for."""
    if escape[2]:
        return chr(int(escape[2], 16))
    try:
        return bytes.fromhex("".join(re.findall("(..)>", escape[1]))).decode(errors="surrogatepass")
    except UnicodeError:
        return escape[0]


def _join_surrogates(halves: re.Match[str]) -> str:
    """Joins each pair of surrogates into its character, and drops a lone one."""
    return halves[0].encode("utf-16-le", "surrogatepass").decode("utf-16-le", "ignore")


# Each repair's name, a sign that all its escapes have, their pattern, and what one stands for.
_ESCAPES: tuple[tuple[str, str, re.Pattern[str], Callable[[re.Match[str]], str]], ...] = (
    ("r_escapes", "<", _R_ESCAPE, _r_character),
    ("unicode_escapes", "\\", _UNICODE_ESCAPE, lambda found: chr(int(found[1] or found[2], 16))),
    ("line_break_marks", "|LBR|", _LINE_BREAK_MARK, lambda _: " "),
)
