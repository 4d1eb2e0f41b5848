"""Reads plain text by line, by paragraph or by file, and the line formats of a few tools."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from beam_pipelines.core.reading.cells import may_have_escapes, undo_escapes
from beam_pipelines.core.reading.columns import text_rank
from beam_pipelines.core.reading.formats.payloads import PayloadReader
from beam_pipelines.core.reading.posts import (
    MAX_RECORD_CHARACTERS,
    FormatError,
    Post,
    ReadSettings,
    Reject,
    bare_post,
    is_decoded,
    too_large,
    undecodable,
)

ToolStyle = Literal["twint", "fasttext", "events"]

_TWINT = re.compile(r"(\d{1,20}) (\d{4}-\d\d-\d\d [\d:]{8} [^<>]{1,40}) <(\w+)> ?(.*)", re.DOTALL)
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__([^\s,;]+)(?!\S)")
_EVENT_FIELD = re.compile(r"(?:event|data|):")  # These start the lines of Mastodon's HTTP stream.
# A phone writes the date and the time as its language does, with a word such as `PM` or `下午`.
_DATE = r"\d{1,4}\u200f?[./-] ?\d\d?\u200f?[./-] ?\d{1,4}\.?"
_PART_OF_DAY = r"(?:[A-ZÖ]\.?\s?[A-ZÖ]\.?|(?:[^A-Z\d\s:\[\]-]{1,10}+\s?){1,3})?"
_TIME = rf"{_PART_OF_DAY}\s?\d\d?[:.]\d\d(?:[:.]\d\d)?\s?{_PART_OF_DAY}"
_WHEN = rf"(?:{_DATE}[,،]? {_TIME}|{_TIME}, {_DATE})"
_WHATSAPP = re.compile(rf"[\u200e\u200f]?\[?\u200f?{_WHEN}(?:\] | - )([^:]{{1,50}}: )?")


def read_text(lines: Iterable[str], settings: ReadSettings) -> Iterator[Post | Reject]:
    """Returns the records of plain text. Its only column, which may be kept, is the text."""
    fields = settings.fields
    for name in fields.keep:
        if fields.are_labels or (name != fields.text and text_rank(name) is None):
            raise FormatError(f"plain text, so it has no column {name!r}; use a table or JSON")
    by_line = settings.by_line
    records = _read_lines(lines, settings.encoding) if by_line else _read_units(lines, settings)
    if by_line and settings.whole_rows:
        records = _with_blank_lines(records)
    if not fields.keep:
        return records
    return (
        record._replace(fields=(record.text,) * len(fields.keep))
        if isinstance(record, Post)
        else record
        for record in records
    )


def _read_lines(lines: Iterable[str], encoding: str) -> Iterator[Post | Reject]:
    for position, line in enumerate(lines, 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            yield too_large(position, line)
        elif not (line.isascii() or is_decoded(line)):
            yield undecodable(position, line.rstrip("\r\n"), encoding)
        elif not line.isspace():
            text, repair = line.rstrip("\r\n"), None
            if may_have_escapes(text):
                text, repair = undo_escapes(text)
            yield bare_post(position, None, text, repair=repair)


def _with_blank_lines(records: Iterable[Post | Reject]) -> Iterator[Post | Reject]:
    """Adds an empty post for each blank line between two records."""
    last = None
    for record in records:
        if last:
            for position in range(last.position + 1, record.position):
                yield Post(position, None, "")
        yield record
        last = record


def _read_units(lines: Iterable[str], settings: ReadSettings) -> Iterator[Post | Reject]:
    for position, text in _units(lines, settings):
        if len(text) > MAX_RECORD_CHARACTERS:
            yield too_large(position, text)
        elif not is_decoded(text):
            yield undecodable(position, text, settings.encoding)
        else:
            yield Post(position, None, text if settings.keep_line_breaks else text.rstrip())


def _units(lines: Iterable[str], settings: ReadSettings) -> Iterator[tuple[int, str]]:
    """Yields each unit's first line number and its text, with the blank lines that follow it."""
    unit, start, after_blank = io.StringIO(), 0, False
    for position, line in enumerate(lines, 1):
        is_blank = line.isspace()
        ends_unit = settings.text_unit == "line" or (
            settings.text_unit == "paragraph" and after_blank
        )
        if not is_blank and start and ends_unit:
            yield start, unit.getvalue()
            unit, start = io.StringIO(), 0
        if not is_blank and not start:
            start = position
        after_blank = is_blank
        if unit.tell() > MAX_RECORD_CHARACTERS:
            continue
        if settings.keep_line_breaks:
            unit.write(line)
        elif start:
            unit.write(line.rstrip("\r\n") + "\n")
    if unit.tell():
        yield start or 1, unit.getvalue()


def find_tool_style(lines: Sequence[str]) -> ToolStyle | None:
    """Returns the tool that wrote these first lines, or None. It refuses a WhatsApp chat."""
    filled = [line for line in lines[:200] if line.strip()]
    if not filled:
        return None
    if _WHATSAPP.match(filled[0]) and any(
        match and match[1] for match in map(_WHATSAPP.match, filled)
    ):
        raise FormatError("a WhatsApp chat, and private messages are not read; leave it out")
    if _TWINT.match(filled[0]):
        return "twint"
    labelled = [bool(_FASTTEXT_LABEL.search(line)) for line in filled]
    if labelled[0] and sum(labelled) >= 0.8 * len(filled):
        return "fasttext"
    is_stream = all(map(_EVENT_FIELD.match, filled))
    return "events" if is_stream and any(line.startswith("event:") for line in filled) else None


def read_tool_lines(
    lines: Iterable[str], style: ToolStyle, reader: PayloadReader, encoding: str
) -> Iterator[Post | Reject]:
    """Reads each line as the object that the tool would have written in JSON."""
    event = ""
    for record in _read_lines(lines, encoding):
        position, line = record.position, record.text
        if isinstance(record, Reject):
            yield record
        elif style == "twint":
            match = _TWINT.match(line)
            id, time, name, text = match.groups() if match else (None, None, None, line)
            yield from reader.read({"id": id, "date": time, "user": name, "text": text}, position)
        elif style == "fasttext":
            label = ",".join(_FASTTEXT_LABEL.findall(line))
            text = _FASTTEXT_LABEL.sub("", line).strip().removeprefix(", ")
            yield from reader.read({"label": label, "text": text}, position)
        elif line.startswith("event:"):
            event = line.removeprefix("event:").strip()
        elif not line.startswith(":"):
            payload = line.removeprefix("data:").strip()
            yield from reader.read({"event": event, "payload": payload}, position)
