"""Recognises a file's format from its start. Its name only settles doubts."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO, Literal, NamedTuple

from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.file_names import suffix_of
from beam_pipelines.core.reading.formats.delimited import Dialect, find_dialect, with_best_quoting
from beam_pipelines.core.reading.formats.json_records import ARCHIVE_PREFIX, CutOffError, items_of
from beam_pipelines.core.reading.formats.plain_text import Style, style_of
from beam_pipelines.core.reading.posts import (
    MAX_RECORD_CHARACTERS,
    FormatError,
    ReadSettings,
    showable,
)

Kind = Literal[
    "text", "tool_lines", "json_lines", "json_documents", "delimited", "workbook", "parquet"
]

_HEAD_CHARACTERS = 1 << 16
_QUOTING_CHARACTERS = 1 << 20
_TABLE_SUFFIXES = ("csv", "tsv", "tab", "psv")
_JSON_SUFFIXES = ("json", "jsonl", "ndjson")
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office file; save it as .xlsx or CSV",
    b"%PDF-": "a PDF file; save its text as .txt",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_LONE_RETURN = re.compile(r"\r(?![\r\n])")
# Single quotes too, so that printed Python dictionaries are refused rather than read as text.
_OBJECT_START = re.compile(r"""\s*\{\s*["'][^"'\n]*["']\s*:""")
_INDENTED_START = re.compile(r'\s*(?:\[\s*+\{|\{[ \t]*\r?\n|\[[ \t]*\r?\n)\s*"[^"\n]*"\s*[:,]')


class Format(NamedTuple):
    kind: Kind
    newline: str = "\n"
    dialect: Dialect | None = None
    style: Style | None = None
    archive_part: str | None = None  # What a file of X's archive says that it holds.


def detect(file: BinaryIO, name: str, settings: ReadSettings) -> Format:
    streams.codec_of(settings.encoding)
    first, chunks = streams.take(streams.chunks_of(file), 64, len)
    start = b"".join(first)
    if start.startswith(b"PK\x03\x04"):
        return Format("workbook")
    if start.startswith(b"PAR1") and _CONTROL.search(start[:64].decode("latin-1")):
        return Format("parquet")
    for magic, problem in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise FormatError(problem)

    text = streams.decode(chain(first, chunks), settings.encoding)
    head, beyond, text = _head(text)
    is_whole = not beyond.strip()
    start_text = head[:_HEAD_CHARACTERS]
    if len(_CONTROL.findall(start_text)) > 2 + len(start_text) // 50:
        raise FormatError(
            "a binary file of no known format; if it is an archive, unpack it, "
            "and if it is text, name its encoding, as in --encoding=utf-16"
        )
    suffix = suffix_of(name)
    declared = suffix in _TABLE_SUFFIXES
    newline = _newline(start_text, declared)
    lines = _split(head, newline, is_whole)
    if kind := _json_kind(head, lines, is_whole, suffix in _JSON_SUFFIXES):
        archive = ARCHIVE_PREFIX.match(head)
        return Format(kind, newline, archive_part=archive and archive[1])
    if settings.by_line and (style := style_of(lines)):
        return Format("tool_lines", newline, style=style)
    if dialect := find_dialect(lines, is_whole, declared, settings):
        more, text = streams.take(text, _QUOTING_CHARACTERS, len)
        is_whole = not any(streams.take(text, 1, len)[0])
        lines = _split("".join([head, beyond, *more]), newline, is_whole)
        return Format("delimited", newline, with_best_quoting(dialect, lines, is_whole))
    return Format("json_lines" if suffix in _JSON_SUFFIXES else "text", newline)


def _head(text: Iterator[str]) -> tuple[str, str, Iterator[str]]:
    """The text's start, a little of what follows, and the rest."""
    pieces, text = streams.take(text, _HEAD_CHARACTERS, len)
    head = "".join(pieces)
    if _OBJECT_START.match(head) and not _LONE_RETURN.search(head) and "\n" not in head:
        # An API page is one long line.
        limit = MAX_RECORD_CHARACTERS
        pieces, text = streams.take(text, limit, lambda p: limit if "\n" in p else len(p))
        head += "".join(pieces)
    pieces, text = streams.take(text, _HEAD_CHARACTERS, len)
    return head, "".join(pieces), text


def _newline(head: str, is_table: bool) -> str:
    """A carriage return ends lines only in a file that uses it throughout."""
    if is_table and re.match(r"[^\r\n]*+\r(?![\r\n])", head):  # Its cells may hold many \n.
        return "\r"
    return "\r" if len(_LONE_RETURN.findall(head)) > head.count("\n") else "\n"


def _split(head: str, newline: str, is_whole: bool) -> list[str]:
    lines = showable(head).split(newline)
    return lines if is_whole or len(lines) <= 2 else lines[:-1]


def _json_kind(head: str, lines: list[str], is_whole: bool, declared: bool) -> Kind | None:
    if ARCHIVE_PREFIX.match(head) or _INDENTED_START.match(head):
        return "json_documents"
    filled = [line.strip() for line in lines[:200] if line.strip()]
    starts = [line for line in filled if _OBJECT_START.match(line)]
    objects = sum(line.endswith("}") for line in starts)
    several = len(filled) > 1 or not is_whole
    if objects and several and (2 * objects > len(filled) or len(starts) == len(filled)):
        # Objects with commas between them are an array without its brackets.
        return "json_documents" if starts[0].endswith((",", "[")) else "json_lines"
    if not filled or filled[0][0] not in "[{":
        return None
    if declared:
        is_document = filled[0][0] == "[" or filled[0].endswith((",", "[", "{")) or not several
        return "json_documents" if is_document else "json_lines"
    return "json_documents" if _is_json(head) else None


def _is_json(head: str) -> bool:
    """Whether the text is JSON as far as it goes, and not posts that open with a bracket."""
    items = []
    try:
        for item, _ in items_of(iter([head])):
            items.append(item)
    except CutOffError:
        return bool(_OBJECT_START.match(head.lstrip().removeprefix("["))) or len(items) > 20
    except FormatError:
        return False
    return all(isinstance(item, dict | str) for item in items)
