"""Reads a file or a message of any format as posts and rejects."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from beam_pipelines.core.reading import platforms, streams
from beam_pipelines.core.reading.columns import Header, find_columns
from beam_pipelines.core.reading.formats.delimited import split_rows
from beam_pipelines.core.reading.formats.detection import Format, detect_format
from beam_pipelines.core.reading.formats.json_records import (
    json_items,
    read_documents,
    read_json,
    read_json_lines,
)
from beam_pipelines.core.reading.formats.parquet import read_parquet, read_parquet_header
from beam_pipelines.core.reading.formats.payloads import PayloadReader, keys_behind_text
from beam_pipelines.core.reading.formats.plain_text import read_text, read_tool_lines
from beam_pipelines.core.reading.formats.tables import read_table_header, read_table_rows
from beam_pipelines.core.reading.formats.workbooks import read_workbook, read_workbook_header
from beam_pipelines.core.reading.platforms import discord, meta, x_archive
from beam_pipelines.core.reading.posts import (
    MAX_MESSAGE_BYTES,
    NO_FIELD,
    SHAPE_ERRORS,
    Fields,
    FormatError,
    InputError,
    Post,
    ReadSettings,
    Reject,
    damaged,
    not_public,
    too_large,
)
from beam_pipelines.core.reading.prose import columns_of_posts, count_posts, has_text_column
from beam_pipelines.core.reading.times import TimeReader
from beam_pipelines.errors import UserError

UNREADABLE_REASONS = frozenset({"unreadable", "too_large"})

# Given a name, this returns the content of that file in the same folder, or None.
ReadSibling = Callable[[str], bytes | None]
ByteRange = tuple[int, int]

# In these formats, each record has keys of its own.
_KEYED_FORMATS = ("json_lines", "json_documents", "tool_lines")
_KEY_CHECK_RECORDS = 1000  # JSON is refused if none of so many records is a post or a notice.
_HEADER_RECORDS = 100  # The keys of so many JSON records are taken for the columns.
_GLANCED_RECORDS = 10  # If most of so many have a text, no other key is considered.


def read_posts(
    file: BinaryIO,
    name: str,
    settings: ReadSettings,
    byte_range: ByteRange | None = None,
    read_sibling: ReadSibling | None = None,
) -> Iterator[Post | Reject]:
    """Yields every record of a seekable file, in order. A fault is raised after all before it.

    With `byte_range`, it yields those whose line starts in [start, end), with positions from 1
    within the range. All the records of a file that is not splittable belong to the range that
    starts at 0.
    """
    with _errors_naming(name):
        detected = _DetectedFile.open(file, name, settings)
        if byte_range and (streams.compression_of(file) or not detected.has_lines()):
            if byte_range[0] > 0 or byte_range[1] <= 0:
                return
            byte_range = None
        is_private = discord.is_private_chat(name, lambda: detected.header().names, read_sibling)
        clock = TimeReader(settings.fields, detected.find_date_order)
        records = detected.records(detected.reader(clock), byte_range)
        if read_sibling and detected.format.archive_part:
            records = _with_x_archive_parts(records, detected.format.archive_part, read_sibling)
        if is_private:
            records = (not_public(record.position) for record in records)
        yield from records
        if not byte_range or byte_range[0] == 0 < byte_range[1]:
            clock.check()


def read_header(file: BinaryIO, name: str, settings: ReadSettings) -> Header:
    """Returns the columns that the start of a file shows, whether or not it has those sought."""
    with _errors_naming(name):
        return _DetectedFile(file, name, settings, detect_format(file, name, settings)).header()


def read_message(data: bytes, settings: ReadSettings) -> list[Post | Reject]:
    """Returns the records in one message of JSON.

    It never raises, since a message that fails is delivered again for ever.
    """
    if len(data) > MAX_MESSAGE_BYTES:
        return [too_large(1, data[:1000].decode(errors="replace"), "7 MB for a message")]
    try:
        raw = "".join(streams.decode([data], settings.encoding))
    except FormatError as error:
        raw = data.decode(errors="replace")
        return [damaged(1, raw, str(error))._replace(code=error.code, flag=error.flag)]
    reader = PayloadReader(settings, TimeReader(settings.fields))
    records = read_json(raw, 1, reader, settings.encoding)
    if "text" in settings.remembered and not any(isinstance(each, Post) for each in records):
        return read_message(data, _without_field(settings, "text"))
    if not records:
        return [Reject(1, "not_a_post" if raw.strip() else "unreadable", raw, "it is empty")]
    # The first has its position already, and most messages hold no other.
    others = [record._replace(position=n) for n, record in enumerate(records[1:], 2)]
    return [records[0], *others]


def has_lines(file: BinaryIO, name: str, settings: ReadSettings) -> bool:
    """True if byte ranges of the file can be read apart, once it is decompressed."""
    with _errors_naming(name):
        return _DetectedFile.open(file, name, settings).has_lines()


def count_lines(file: BinaryIO, byte_range: ByteRange) -> int:
    """Returns how many lines, blank ones too, start in [start, end)."""
    count, last_has_ended = 0, True
    for chunk in filter(None, streams.chunks_in_range(file, *byte_range)):
        count += chunk.count(b"\n")
        last_has_ended = chunk.endswith(b"\n")
    return count if last_has_ended else count + 1


def check_unreadable(name: str, read: int, unreadable: int, detail: str) -> None:
    """Fails a file whose unreadable records are too many to be accidents."""
    if unreadable > 10 and unreadable * 100 > read:
        raise UserError(
            f"{name}: {unreadable:,} of {read:,} records are unreadable. Likely cause: {detail}."
        )


@contextmanager
def _errors_naming(name: str) -> Iterator[None]:
    """Turns any fault in a file's content into an InputError with the file's name."""
    try:
        yield
    except FormatError as error:
        raise error.in_file(name) from None
    except SHAPE_ERRORS as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise InputError(name, f"damaged, or of an unexpected shape ({cause})") from error


@dataclass(frozen=True)
class _DetectedFile:
    """A file whose format is known, and the settings that apply to it."""

    file: BinaryIO
    name: str
    settings: ReadSettings
    format: Format

    @staticmethod
    def open(file: BinaryIO, name: str, settings: ReadSettings) -> "_DetectedFile":
        """Detects the format, after dropping each remembered column that the file lacks."""
        for field_name in settings.remembered:
            column = (
                settings.fields.time_column
                if field_name == "time"
                else vars(settings.fields)[field_name]
            )
            if column not in (None, NO_FIELD) and not _has_column(file, name, settings, column):
                settings = _without_field(settings, field_name)
        detected = _DetectedFile(file, name, settings, detect_format(file, name, settings))
        if detected.format.kind not in _KEYED_FORMATS:
            return detected
        trial = replace(detected, settings=replace(settings, on_columns=None))
        trial._check_keys()
        fields = replace(settings.fields, text=settings.fields.text or trial._key_of_posts())
        return replace(detected, settings=replace(settings, fields=fields))

    def has_lines(self) -> bool:
        kind, settings = self.format.kind, self.settings
        return (
            (kind == "json_lines" or (kind == "text" and settings.by_line))
            and self.format.newline == "\n"
            and streams.decodes_from_any_line(settings.encoding)
        )

    def reader(self, clock: TimeReader) -> PayloadReader:
        """Returns the reader of this file's JSON values."""
        part = self.format.archive_part
        if part:
            platform = x_archive.reader_for(part)
        else:
            platform = meta.reader_for(self.name) or discord.reader_for(self.name)
        return PayloadReader(self.settings, clock, platform)

    def records(
        self, reader: PayloadReader, byte_range: ByteRange | None = None
    ) -> Iterator[Post | Reject]:
        """Returns the records, by way of the parser of the file's format."""
        format, settings, clock = self.format, self.settings, reader.clock
        if format.kind not in _KEYED_FORMATS and meta.reader_for(self.name):
            return iter([Reject(1, "not_a_post", "", "an attachment or note in Meta's download")])
        if format.kind in ("workbook", "parquet"):
            return self._read_seeking(clock)
        chunks = streams.chunks_of(self.file)
        if byte_range:
            chunks = streams.chunks_in_range(self.file, *byte_range)
        text = streams.decode(chunks, settings.encoding, not byte_range or byte_range[0] == 0)
        if format.kind == "json_documents":
            return read_documents(text, reader, settings.encoding)
        lines = streams.lines_of(text, format.newline)
        if format.kind == "json_lines":
            return read_json_lines(lines, reader, settings.encoding)
        if format.style:
            return read_tool_lines(lines, format.style, reader, settings.encoding)
        if format.dialect:
            rows = split_rows(
                lines, format.dialect, settings.encoding, keep_empty=settings.whole_rows
            )
            return read_table_rows(rows, settings, clock)
        return read_text(lines, settings)

    def header(self) -> Header:
        format, settings = self.format, self.settings
        if format.kind in _KEYED_FORMATS:
            fields = replace(settings.fields, keep=())
            detected = replace(self, settings=replace(settings, fields=fields, whole_rows=True))
            records = detected.records(detected.reader(TimeReader(fields)))
            sample, _ = streams.take(records, _HEADER_RECORDS, lambda _: 1)
            names = dict.fromkeys(key for record in sample for key in record.record or ())
            return Header(tuple(names), any(isinstance(record, Post) for record in sample))
        if format.kind in ("workbook", "parquet"):
            read = read_workbook_header if format.kind == "workbook" else read_parquet_header
            with streams.seekable(self.file) as plain:
                return read(plain, settings.fields)
        if not format.dialect:
            return Header()
        text = streams.decode(streams.chunks_of(self.file), settings.encoding)
        rows = split_rows(streams.lines_of(text, format.newline), format.dialect, settings.encoding)
        return read_table_header(rows, settings.fields)

    def find_date_order(self) -> bool | None:
        """Returns whether days come before months, or None if no date shows it.

        It reads from the start of the file in the middle of another reading, whose offset it
        restores.
        """
        offset, clock = self.file.tell(), TimeReader(self.settings.fields)
        with suppress(FormatError):  # The other reading will come to it.
            for _ in self.records(self.reader(clock)):
                if clock.day_first is not None:
                    break
        self.file.seek(offset)
        return clock.day_first

    def _read_seeking(self, clock: TimeReader) -> Iterator[Post | Reject]:
        """Yields the records of a format whose index is at the end of the file."""
        with streams.seekable(self.file) as plain:
            if self.format.kind == "workbook":
                yield from read_workbook(plain, self.settings, clock)
            else:
                yield from read_parquet(plain, self.settings, clock)

    def _key_of_posts(self) -> str | None:
        """Returns the key that clearly holds the posts, if the usual names lead to another."""
        posts = self._first_posts(_GLANCED_RECORDS, whole_rows=False)
        if count_posts(post.text for post in posts) * 2 > len(posts):
            return None
        posts = self._first_posts(_HEADER_RECORDS, whole_rows=True)
        objects = [post.record or {} for post in posts]
        names = tuple(dict.fromkeys(key for each in objects for key in each))
        rows = [[each.get(name) for name in names] for each in objects]
        wordless = keys_behind_text(names) | {
            index for index in range(len(names)) if not any(type(row[index]) is str for row in rows)
        }
        if not (platforms.KEYS.isdisjoint(names) and has_text_column(names, wordless, None, [])):
            return None
        kept = tuple(key for key in self.settings.fields.keep if key in names)
        fields = replace(self.settings.fields, time=NO_FIELD, author=NO_FIELD, keep=kept)
        text = columns_of_posts(names, wordless, fields, rows).text
        return None if text == find_columns(names, wordless, fields).text else names[text]

    def _first_posts(self, count: int, whole_rows: bool) -> list[Post]:
        """Returns the posts among the first records. A fault is left for the reading itself."""
        detected = replace(self, settings=replace(self.settings, whole_rows=whole_rows))
        records = detected.records(detected.reader(TimeReader(self.settings.fields)))
        sample, _ = streams.take(records, count, lambda _: 1)
        return [record for record in sample if isinstance(record, Post)]

    def _check_keys(self) -> None:
        """Refuses JSON that lacks the keys sought, as a table would be refused."""
        reader = self.reader(TimeReader(self.settings.fields))
        is_known = False  # True once a post or a platform's notice has come.
        with suppress(FormatError):  # Reading will raise it, after the records before it.
            for count, record in enumerate(self.records(reader), 1):
                is_known = is_known or isinstance(record, Post) or not record.detail
                if (is_known and not reader.missing_keys) or (
                    not is_known and count == _KEY_CHECK_RECORDS
                ):
                    break
        problems = list(reader.missing_keys.values()) if is_known else [reader.first_problem]
        if problem := next(filter(None, problems), None):
            raise problem


def _has_column(file: BinaryIO, name: str, settings: ReadSettings, column: str) -> bool:
    """True if the file can be read with this column as its text."""
    fields = Fields(column, NO_FIELD, NO_FIELD)
    as_text = replace(settings, fields=fields, remembered=(), on_columns=None)
    with suppress(FormatError):
        detected = _DetectedFile.open(file, name, as_text)
        next(detected.records(detected.reader(TimeReader(as_text.fields))), None)
        return True
    return False


def _without_field(settings: ReadSettings, field_name: str) -> ReadSettings:
    """Returns the settings without the remembered "text", "time" or "author" column."""
    unset: dict[str, Any] = {field_name: None}
    remembered = tuple(each for each in settings.remembered if each != field_name)
    return replace(settings, fields=replace(settings.fields, **unset), remembered=remembered)


def _with_x_archive_parts(
    records: Iterable[Post | Reject], part: str, read_sibling: ReadSibling
) -> Iterator[Post | Reject]:
    """Completes a file of X's archive with the account and long posts beside it."""

    def sibling_posts(name: str) -> list[Post] | None:
        if (content := read_sibling(name)) is None:
            return None
        found = read_posts(io.BytesIO(content), name, ReadSettings())
        return [record for record in found if isinstance(record, Post)]

    if not x_archive.holds_posts(part):
        return iter(records)
    items = json_items(streams.decode([read_sibling("account.js") or b""], "utf-8"))
    account = x_archive.account_in(item for item, _ in items)
    return x_archive.with_long_posts(records, part, account, sibling_posts)
