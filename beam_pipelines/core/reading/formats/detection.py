"""Recognizes a file's format from its first bytes. Its name only settles doubts."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO, Literal, NamedTuple

from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.file_names import suffix_of
from beam_pipelines.core.reading.formats.delimited import Dialect, find_dialect, with_best_quoting
from beam_pipelines.core.reading.formats.json_records import ARCHIVE_PREFIX, CutOffError, json_items
from beam_pipelines.core.reading.formats.plain_text import ToolStyle, find_tool_style
from beam_pipelines.core.reading.platforms import telegram
from beam_pipelines.core.reading.posts import (
    MAX_RECORD_CHARACTERS,
    FormatError,
    ReadSettings,
    replace_undecodable,
)

Kind = Literal[
    "text", "tool_lines", "json_lines", "json_documents", "delimited", "workbook", "parquet"
]

_HEAD_CHARACTERS = 1 << 16
_QUOTING_CHARACTERS = 1 << 20
_TABLE_SUFFIXES = ("csv", "tsv", "tab", "psv")
_JSON_SUFFIXES = ("json", "jsonl", "ndjson")
_REFUSED_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office file; save it as .xlsx or CSV",
    b"%PDF-": "a PDF file; save its text as .txt",
    rb"\$FL[23]@\(#\)": "an SPSS file; save it as CSV or .xlsx",
    rb"<stata_dta>|[\x6e-\x73][\x01\x02]\x01\x00": "a Stata file; save it with `export delimited`",
    rb"RD[ABX][23]\n|[BX]\n\x00\x00\x00[\x02\x03]": "an R data file; save it with `write.csv`",
    rb"\x00{12}\xc2\xea\x81\x60": "a SAS file; save it as CSV",
    rb"ARROW1\x00\x00": "a Feather or Arrow file; save it as Parquet",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a]")
_LONE_RETURN = re.compile(r"\r(?![\r\n])")
# Single quotes count too, so that printed Python dictionaries are refused rather than read as text.
_OBJECT_START = re.compile(r"""\s*\{\s*["'][^"'\n]*["']\s*:""")
_INDENTED_START = re.compile(r'\s*(?:\[\s*+\{|\{[ \t]*\r?\n|\[[ \t]*\r?\n)\s*"[^"\n]*"\s*[:,]')


class Format(NamedTuple):
    """A file's format, and what its parser needs to know."""

    kind: Kind
    newline: str = "\n"
    dialect: Dialect | None = None  # For "delimited".
    style: ToolStyle | None = None  # For "tool_lines".
    archive_part: str | None = None  # What a file of X's archive says that it holds.


def detect_format(file: BinaryIO, name: str, settings: ReadSettings) -> Format:
    """Returns the file's format, or raises FormatError for one that is not read."""
    streams.codec_of(settings.encoding)
    first, chunks = streams.take(streams.chunks_of(file), 64, len)
    start = b"".join(first)
    if start.startswith(b"PK\x03\x04"):
        return Format("workbook")
    if start.startswith(b"PAR1") and _CONTROL_CHARACTER.search(start[:64].decode("latin-1")):
        return Format("parquet")
    for magic, problem in _REFUSED_FORMATS.items():
        if re.match(magic, start):
            raise FormatError(problem)

    text = streams.decode(chain(first, chunks), settings.encoding)
    head, beyond, text = _split_head(text)
    is_whole = not beyond.strip()  # The head is then all that the file holds.
    start_text = head[:_HEAD_CHARACTERS]
    if len(_CONTROL_CHARACTER.findall(start_text)) > 2 + len(start_text) // 50:
        raise FormatError(
            "a binary file of no known format; if it is an archive, unpack it, "
            "and if it is text, name its encoding, as in --encoding=utf-16"
        )
    suffix = suffix_of(name)
    is_named_table = suffix in _TABLE_SUFFIXES
    newline = _find_newline(start_text, is_named_table)
    lines = _whole_lines(head, newline, is_whole)
    if kind := _json_kind(head, lines, is_whole, is_named_json=suffix in _JSON_SUFFIXES):
        archive = ARCHIVE_PREFIX.match(head)
        return Format(kind, newline, archive_part=archive and archive[1])
    if settings.by_line and (style := find_tool_style(lines)):
        return Format("tool_lines", newline, style=style)
    if dialect := find_dialect(lines, is_whole, is_named_table, settings):
        more, text = streams.take(text, _QUOTING_CHARACTERS, len)
        is_whole = not any(streams.take(text, 1, len)[0])
        lines = _whole_lines("".join([head, beyond, *more]), newline, is_whole)
        return Format("delimited", newline, with_best_quoting(dialect, lines, is_whole))
    return Format("json_lines" if suffix in _JSON_SUFFIXES else "text", newline)


def _split_head(text: Iterator[str]) -> tuple[str, str, Iterator[str]]:
    """Returns the text's start, a little of what follows, and an iterator of the rest."""
    pieces, text = streams.take(text, _HEAD_CHARACTERS, len)
    head = "".join(pieces)
    if _OBJECT_START.match(head) and not _LONE_RETURN.search(head) and "\n" not in head:
        # A page of an API's results is one long line, so this reads on to the first line's end.
        limit = MAX_RECORD_CHARACTERS
        pieces, text = streams.take(text, limit, lambda p: limit if "\n" in p else len(p))
        head += "".join(pieces)
    pieces, text = streams.take(text, _HEAD_CHARACTERS, len)
    return head, "".join(pieces), text


def _find_newline(head: str, is_table: bool) -> str:
    """Returns what ends a line. A carriage return does only if a file uses it throughout."""
    if is_table and re.match(r"[^\r\n]*+\r(?![\r\n])", head):  # Its cells may hold many \n.
        return "\r"
    return "\r" if len(_LONE_RETURN.findall(head)) > head.count("\n") else "\n"


def _whole_lines(head: str, newline: str, is_whole: bool) -> list[str]:
    """Returns the lines of a file's start, without a last one that may be cut off."""
    lines = replace_undecodable(head).split(newline)
    return lines if is_whole or len(lines) <= 2 else lines[:-1]


def _json_kind(head: str, lines: list[str], is_whole: bool, is_named_json: bool) -> Kind | None:
    """Returns the kind of JSON that the file's start shows, or None if it is no JSON."""
    is_one_export = len(lines) == 1 and telegram.EXPORT_START.match(head)
    if is_one_export or ARCHIVE_PREFIX.match(head) or _INDENTED_START.match(head):
        return "json_documents"
    filled_lines = [line.strip() for line in lines[:200] if line.strip()]
    object_starts = [line for line in filled_lines if _OBJECT_START.match(line)]
    whole_objects = sum(line.endswith("}") for line in object_starts)
    has_several_lines = len(filled_lines) > 1 or not is_whole
    if (
        whole_objects
        and has_several_lines
        and (2 * whole_objects > len(filled_lines) or len(object_starts) == len(filled_lines))
    ):
        # Objects with commas between them are an array without its brackets.
        return "json_documents" if object_starts[0].endswith((",", "[")) else "json_lines"
    if not filled_lines or filled_lines[0][0] not in "[{":
        return None
    if is_named_json:
        is_document = (
            filled_lines[0][0] == "["
            or filled_lines[0].endswith((",", "[", "{"))
            or not has_several_lines
        )
        return "json_documents" if is_document else "json_lines"
    return "json_documents" if _is_json(head) else None


def _is_json(head: str) -> bool:
    """True if the text is JSON as far as it goes, and not posts that open with a bracket."""
    items = []
    try:
        for item, _ in json_items(iter([head])):
            items.append(item)
    except CutOffError:
        return bool(_OBJECT_START.match(head.lstrip().removeprefix("["))) or len(items) > 20
    except FormatError:
        return False
    return all(isinstance(item, dict | str) for item in items)
