"""Files and messages in, posts and rejects out. Other packages need only this and `posts`."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.columns import Header
from beam_pipelines.core.reading.file_names import is_data_file
from beam_pipelines.core.reading.formats.delimited import split_rows
from beam_pipelines.core.reading.formats.detection import Format, detect
from beam_pipelines.core.reading.formats.json_records import (
    items_of,
    read_documents,
    read_json,
    read_json_lines,
)
from beam_pipelines.core.reading.formats.parquet import read_parquet, read_parquet_header
from beam_pipelines.core.reading.formats.payloads import PayloadReader
from beam_pipelines.core.reading.formats.plain_text import read_text, read_tool_lines
from beam_pipelines.core.reading.formats.tables import read_table, read_table_header
from beam_pipelines.core.reading.formats.workbooks import read_workbook, read_workbook_header
from beam_pipelines.core.reading.platforms import meta, x_archive
from beam_pipelines.core.reading.posts import (
    MAX_MESSAGE_BYTES,
    NO_FIELD,
    SURPRISES,
    Fields,
    FormatError,
    InputError,
    LabelFields,
    Post,
    ReadSettings,
    Reject,
    too_large,
)
from beam_pipelines.core.reading.times import Clock
from beam_pipelines.errors import UserError

__all__ = [
    "UNREADABLE_REASONS",
    "check_unreadable",
    "count_lines",
    "is_data_file",
    "is_splittable",
    "read_message",
    "read_posts",
    "read_rows",
]

UNREADABLE_REASONS = frozenset({"unreadable", "too_large"})

Beside = Callable[[str], bytes | None]  # The content of another file in the same folder, by name.
ByteRange = tuple[int, int]

_KEYED = ("json_lines", "json_documents", "tool_lines")  # Each record has keys of its own.
_HEADER_RECORDS = 100  # The keys of so many JSON records are taken for the columns.


def read_posts(
    file: BinaryIO,
    name: str,
    settings: ReadSettings,
    byte_range: ByteRange | None = None,
    beside: Beside | None = None,
) -> Iterator[Post | Reject]:
    """Every record of a seekable file, in order. A fault is raised after all that precede it.

    With `byte_range`, those whose line starts in [start, end), with positions from 1 within the
    range. All the records of a file that is not splittable belong to the range that starts at 0.
    """
    with _naming(name):
        source = _Source.open(file, name, settings)
        if byte_range and not source.is_splittable():
            if byte_range[0] > 0 or byte_range[1] <= 0:
                return
            byte_range = None
        clock = Clock(settings.fields, source.find_date_order)
        records = source.records(source.reader(clock), byte_range)
        if beside and source.format.archive_part:
            records = _joined(records, source.format.archive_part, beside)
        yield from records
        if not byte_range or byte_range[0] == 0 < byte_range[1]:
            clock.check()


def read_rows(
    file: BinaryIO, name: str, settings: ReadSettings, fields: Sequence[str]
) -> Iterator[tuple[Post, tuple[str, ...]] | Reject]:
    """Each post of a table or JSON file, with the values of the columns in `fields`."""
    labels = LabelFields(settings.fields.text, NO_FIELD, NO_FIELD, tuple(fields))
    for record in read_posts(file, name, replace(settings, fields=labels)):
        yield (
            record
            if isinstance(record, Reject)
            else (record._replace(fields=None), record.fields or ())
        )


def read_header(file: BinaryIO, name: str, settings: ReadSettings) -> Header:
    """Returns the columns that the start of a file shows, whether or not it has those sought."""
    with _naming(name):
        return _Source(file, name, settings, detect(file, name, settings)).header()


def read_message(data: bytes, settings: ReadSettings) -> list[Post | Reject]:
    """The records in one message of JSON. Never raises, as a failed message comes back for ever."""
    if len(data) > MAX_MESSAGE_BYTES:
        return [too_large(1, data[:1000].decode(errors="replace"), "7 MB for a message")]
    try:
        raw = "".join(streams.decode([data], settings.encoding))
    except FormatError as error:
        return [Reject(1, "unreadable", data.decode(errors="replace"), str(error))]
    reader = PayloadReader(settings, Clock(settings.fields))
    records = read_json(raw, 1, reader, settings.encoding)
    if "text" in settings.remembered and not any(isinstance(each, Post) for each in records):
        return read_message(data, _forgetting(settings, "text"))
    if not records:
        return [Reject(1, "not_a_post" if raw.strip() else "unreadable", raw, "it is empty")]
    return [records[0], *(each._replace(position=n) for n, each in enumerate(records[1:], 2))]


def is_splittable(file: BinaryIO, name: str, settings: ReadSettings) -> bool:
    """Whether byte ranges of the file can be read apart."""
    with _naming(name):
        return _Source.open(file, name, settings).is_splittable()


def count_lines(file: BinaryIO, byte_range: ByteRange) -> int:
    """How many lines, blank ones too, start in [start, end)."""
    count, last = 0, b"\n"
    for chunk in filter(None, streams.chunks_in_range(file, *byte_range)):
        count, last = count + chunk.count(b"\n"), chunk
    return count + (not last.endswith(b"\n"))


def check_unreadable(name: str, read: int, unreadable: int, detail: str) -> None:
    """Fails a file whose bad records are too many to be accidents."""
    if unreadable > 10 and unreadable * 100 > read:
        raise UserError(
            f"{name}: {unreadable:,} of {read:,} records are unreadable. Likely cause: {detail}."
        )


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise error.in_file(name) from None
    except SURPRISES as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise InputError(name, f"damaged, or of an unexpected shape ({cause})") from error


@dataclass(frozen=True)
class _Source:
    file: BinaryIO
    name: str
    settings: ReadSettings
    format: Format

    @staticmethod
    def open(file: BinaryIO, name: str, settings: ReadSettings) -> "_Source":
        for choice in settings.remembered:
            column = (
                settings.fields.time_column if choice == "time" else vars(settings.fields)[choice]
            )
            if column not in (None, NO_FIELD) and not _has_column(file, name, settings, column):
                settings = _forgetting(settings, choice)
        source = _Source(file, name, settings, detect(file, name, settings))
        if source.format.kind in _KEYED:
            source._check_keys()
        return source

    def is_splittable(self) -> bool:
        kind, settings = self.format.kind, self.settings
        return (
            (kind == "json_lines" or (kind == "text" and settings.by_line))
            and self.format.newline == "\n"
            and streams.decodes_from_any_line(settings.encoding)
            and not streams.compression_of(self.file)
        )

    def reader(self, clock: Clock) -> PayloadReader:
        part = self.format.archive_part
        only = x_archive.reader_for(part) if part else meta.reader_for(self.name)
        return PayloadReader(self.settings, clock, only)

    def records(
        self, reader: PayloadReader, byte_range: ByteRange | None = None
    ) -> Iterator[Post | Reject]:
        format, settings, clock = self.format, self.settings, reader.clock
        if format.kind not in _KEYED and meta.reader_for(self.name):
            return iter([Reject(1, "not_a_post", "", "an attachment or note in Meta's download")])
        if format.kind in ("workbook", "parquet"):
            return self._from_its_end(clock)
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
            return read_table(rows, settings, clock)
        return read_text(lines, settings)

    def header(self) -> Header:
        format, settings = self.format, self.settings
        if format.kind in _KEYED:
            fields = replace(settings.fields, keep=())
            source = replace(self, settings=replace(settings, fields=fields, whole_rows=True))
            records = source.records(source.reader(Clock(fields)))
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
        """Reads from the start to the first date that tells, in the middle of another reading."""
        place, clock = self.file.tell(), Clock(self.settings.fields)
        with suppress(FormatError):  # The other reading will come to it.
            for _ in self.records(self.reader(clock)):
                if clock.day_first is not None:
                    break
        self.file.seek(place)
        return clock.day_first

    def _from_its_end(self, clock: Clock) -> Iterator[Post | Reject]:
        with streams.seekable(self.file) as plain:
            if self.format.kind == "workbook":
                yield from read_workbook(plain, self.settings, clock)
            else:
                yield from read_parquet(plain, self.settings, clock)

    def _check_keys(self) -> None:
        """Refuses JSON that lacks the keys sought, as a table would be refused."""
        reader = self.reader(Clock(self.settings.fields))
        is_known = False  # Whether a post or a platform's notice has come.
        with suppress(FormatError):  # Reading will raise it, after the records before it.
            for count, record in enumerate(self.records(reader), 1):
                is_known = is_known or isinstance(record, Post) or not record.detail
                if (is_known and not reader.missing) or (not is_known and count == 1000):
                    break
        problems = [*reader.missing.values()] if is_known else [reader.first_problem]
        if problem := next(filter(None, problems), None):
            raise problem


def _has_column(file: BinaryIO, name: str, settings: ReadSettings, column: str) -> bool:
    alone = replace(settings, fields=Fields(column, NO_FIELD, NO_FIELD), remembered=())
    with suppress(FormatError):
        source = _Source.open(file, name, alone)
        next(source.records(source.reader(Clock(alone.fields))), None)
        return True
    return False


def _forgetting(settings: ReadSettings, choice: str) -> ReadSettings:
    unset: dict[str, Any] = {choice: None}
    remembered = tuple(each for each in settings.remembered if each != choice)
    return replace(settings, fields=replace(settings.fields, **unset), remembered=remembered)


def _joined(records: Iterable[Post | Reject], part: str, beside: Beside) -> Iterator[Post | Reject]:
    def sibling(name: str) -> list[Post] | None:
        if (content := beside(name)) is None:
            return None
        found = read_posts(io.BytesIO(content), name, ReadSettings())
        return [record for record in found if isinstance(record, Post)]

    if not x_archive.holds_posts(part):
        return iter(records)
    items = items_of(streams.decode([beside("account.js") or b""], "utf-8"))
    account = x_archive.account_in(item for item, _ in items)
    return x_archive.joined(records, part, account, sibling)
