"""Reads JSON Lines, and JSON documents an item at a time: arrays and X's tweets.js."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import msgspec

from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.cells import MISSING_TEXTS, as_id
from beam_pipelines.core.reading.columns import Columns
from beam_pipelines.core.reading.formats.payloads import PayloadReader
from beam_pipelines.core.reading.formats.rows import row_to_post
from beam_pipelines.core.reading.platforms import telegram
from beam_pipelines.core.reading.posts import (
    MAX_RECORD_CHARACTERS,
    SHAPE_ERRORS,
    FormatError,
    Post,
    Reject,
    bare_post,
    damaged,
    is_decoded,
    replace_undecodable,
    too_large,
    undecodable,
)

# Unlike quicker parsers, it takes half a surrogate pair, NaN and a raw tab, as real files have.
DECODER = json.JSONDecoder(strict=False)
_TOO_DEEP = "JSON nested past the limit of about 1,000 levels"

# Each file of X's archive starts with an assignment, which names the part that it holds.
ARCHIVE_PREFIX = re.compile(r"\s*window\.(?:YTD\.|(?=__THAR_CONFIG))(\w+)[\w.]*\s*=")
_BETWEEN_VALUES = re.compile(r"[\s,;\ufeff]*")
_READ_CHARACTERS = 1 << 16
_LONGEST_MISSING_TEXT = max(map(len, MISSING_TEXTS))
_LONGEST_TOKEN = 16  # A fault this near the buffer's end may be a literal or escape cut in two.


def read_json_lines(
    lines: Iterable[str], reader: PayloadReader, encoding: str
) -> Iterator[Post | Reject]:
    """Yields what `read_json` gives for each line, with a short cut for plain records."""
    plain_columns = lru_cache(maxsize=256)(reader.plain_columns)
    parse = msgspec.json.Decoder().decode  # What it refuses is left to `DECODER`.
    last_names, columns = None, None  # The keys of the record before, and what they mean.
    text_key, id_key = "", None  # `id_key` is set only if the records hold no other metadata.
    for position, line in enumerate(lines, 1):
        try:
            record = parse(line) if len(line) <= MAX_RECORD_CHARACTERS else None
        except (msgspec.DecodeError, *SHAPE_ERRORS):
            record = None
        if type(record) is not dict:
            yield from read_json(line, position, reader, encoding)
            continue
        if (names := tuple(record)) != last_names:
            last_names, columns, id_key = names, plain_columns(names), None
            if columns:
                text_key = names[columns.text]
                if columns.id is not None and columns.language is None and columns.metadata is None:
                    id_key = names[columns.id]
        if not columns or type(text := record[text_key]) is not str or not text:
            yield from reader.read(record, position)
        elif (  # The commonest record has an id and a text, with nothing to repair in either.
            id_key
            and (id := as_id(record[id_key]))
            # This is `may_have_escapes`, without the time that a call takes.
            and not ("<" in text or "\\" in text or "|" in text or text[0] == "b")
            and (len(text) > _LONGEST_MISSING_TEXT or text not in MISSING_TEXTS)
        ):
            yield bare_post(position, id, text)
        else:
            yield from _read_plain(record, position, columns, reader)


def _read_plain(
    record: dict[str, object], position: int, columns: Columns, reader: PayloadReader
) -> list[Post | Reject]:
    """Returns the record of an object whose columns are known, quickly if nothing is amiss."""
    try:
        return [row_to_post(position, [*record.values()], columns, reader.clock)]
    except SHAPE_ERRORS:
        return reader.read(record, position)


def read_json(raw: str, position: int, reader: PayloadReader, encoding: str) -> list[Post | Reject]:
    """Returns the records in the text of one JSON value."""
    if len(raw) > MAX_RECORD_CHARACTERS:
        return [too_large(position, raw)]
    raw = raw.lstrip("\ufeff").strip()  # Joined files have a byte-order mark at each seam.
    if is_decoded(raw[:-3]) and not raw.endswith(("}", "]", '"', ",")):
        raw = replace_undecodable(raw)  # The line was cut off, perhaps inside a character.
    if not is_decoded(raw):
        return [undecodable(position, raw, encoding)]
    if not raw:
        return []
    try:
        value = DECODER.decode(raw.removesuffix(","))
    except RecursionError:
        return [damaged(position, raw[:1000], _TOO_DEEP)]
    except ValueError as error:
        cause = getattr(error, "msg", "a number is too long").removesuffix(" at")
        return [damaged(position, raw, f"cut off or not JSON ({cause})")]
    return reader.read(value, position)


class CutOffError(FormatError):
    """The JSON is right as far as it goes, but it stops too soon."""


def read_documents(
    text: Iterator[str], reader: PayloadReader, encoding: str
) -> Iterator[Post | Reject]:
    """Yields the records of a JSON document, numbered from 1."""
    position = 0
    for value, raw in json_items(text):
        if not is_decoded(raw):
            position += 1
            yield undecodable(position, raw, encoding)
            continue
        for record in reader.read(value, 0):
            position += 1
            yield record._replace(position=position)


def json_items(text: Iterator[str]) -> Iterator[tuple[object, str]]:
    """Yields each item of a top-level array and each other top-level value, with its text."""
    buffer = _JsonBuffer(text)
    if buffer.starts_with(telegram.EXPORT_START):
        yield from _pieces(buffer, telegram.EXPORT_PATH)
    in_array = False
    while character := buffer.peek():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            buffer.offset += 1
        else:
            yield buffer.take_value()
    if in_array:
        raise buffer.cut_off()


def _pieces(buffer: "_JsonBuffer", path: Sequence[str]) -> Iterator[tuple[object, str]]:
    """Yields the next object again and again, each time with one item of its innermost list.

    Only the keys in `path` are entered, the last of which has that list. Of the other keys, those
    that come before the item and hold a single value are kept.
    """
    head: dict[str, object] = {}
    head_text = ""
    for _ in buffer.members("{", "}"):
        key = str(buffer.take_value()[0])
        buffer.expect(":")
        is_list = buffer.peek() == "["
        if key not in path:
            value, raw = buffer.take_value()
            if not isinstance(value, dict | list):
                head[key], head_text = value, f'{head_text}"{key}":{raw},'
            continue
        for _ in buffer.members("[", "]") if is_list else [None]:
            for value, raw in [buffer.take_value()] if key == path[-1] else _pieces(buffer, path):
                # A damaged item's text must still show whether its chat is private.
                yield head | {key: [value] if is_list else value}, head_text + raw


class _JsonBuffer:
    """Holds as much of a long JSON text as its next value needs."""

    def __init__(self, stream: Iterator[str]) -> None:
        self._stream = stream
        self._text = self._read(_READ_CHARACTERS)
        self._lines_before = 0
        prefix = ARCHIVE_PREFIX.match(self._text)
        self.offset = prefix.end() if prefix else 0

    def peek(self) -> str:
        """Returns the first character of the next value or bracket, or "" at the end."""
        while True:
            self.offset = _BETWEEN_VALUES.match(self._text, self.offset).end()  # type: ignore[union-attr]
            if self.offset < len(self._text) or not self._read_more():
                return self._text[self.offset : self.offset + 1]

    def starts_with(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.match(self._text, self.offset))

    def expect(self, mark: str) -> None:
        """Passes over a bracket or a colon, which must come next."""
        if (found := self.peek()) != mark:
            raise self._fault(self.offset, f"not JSON (no {mark})") if found else self.cut_off()
        self.offset += 1

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Enters an object or an array, and yields before each member, which the caller takes."""
        self.expect(opening)
        while self.peek() not in (closing, ""):
            yield
        self.expect(closing)

    def take_value(self) -> tuple[object, str]:
        """Returns the next value and its text, reading more until it is whole."""
        while True:
            near_end = len(self._text) - _LONGEST_TOKEN
            try:
                value, end = DECODER.raw_decode(self._text, self.offset)
            except json.JSONDecodeError as error:
                if error.pos < near_end and not error.msg.startswith("Unterminated"):
                    raise self._fault(error.pos, f"not JSON ({error.msg})") from None
                if not self._read_more():
                    raise self.cut_off() from None
            except RecursionError:
                raise self._fault(self.offset, _TOO_DEEP) from None
            except ValueError:
                raise self._fault(self.offset, "a number is too long") from None
            else:
                if end < near_end or isinstance(value, dict | list | str) or not self._read_more():
                    start, self.offset = self.offset, end
                    return value, self._text[start:end]

    def cut_off(self) -> CutOffError:
        line = self._line(len(self._text))
        return CutOffError(f"line {line}: the JSON is cut off or broken; copy or export it again")

    def _read_more(self) -> bool:
        """Drops what has been parsed and reads on. False at the end of the text."""
        unparsed = len(self._text) - self.offset
        room = MAX_RECORD_CHARACTERS + 2 * _LONGEST_TOKEN - unparsed
        if room <= 0:
            raise self._fault(
                self.offset,
                f"one JSON value is over the limit of {MAX_RECORD_CHARACTERS:,} characters; "
                "save the posts as JSON Lines or as one top-level array",
            )
        # Doubling keeps the repeated parsing of a long value linear.
        more = self._read(min(max(unparsed, _READ_CHARACTERS), room))
        if more:
            self._lines_before += self._text.count("\n", 0, self.offset)
            self._text, self.offset = self._text[self.offset :] + more, 0
        return bool(more)

    def _read(self, characters: int) -> str:
        pieces, self._stream = streams.take(self._stream, characters, len)
        return "".join(pieces) or next(self._stream, "")  # `next` raises a fault that was put off.

    def _line(self, offset: int) -> int:
        return self._lines_before + self._text.count("\n", 0, offset) + 1

    def _fault(self, offset: int, problem: str) -> FormatError:
        return FormatError(f"line {self._line(offset)}: {problem}")
