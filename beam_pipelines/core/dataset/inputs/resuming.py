"""Reads the records of a file that a dataset lacks, and finds where they begin if it has grown."""

import contextlib
from collections.abc import Container, Generator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Self

from xxhash import xxh3_64_intdigest

from beam_pipelines.core.dataset.post_files import id_keys
from beam_pipelines.core.dataset.sources import FileProgress
from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.content import Extent
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.posts import (
    Post,
    ReadSettings,
    Reject,
    is_undecodable,
    text_to_digest,
)
from beam_pipelines.core.reading.read_posts import ByteRange, count_lines
from beam_pipelines.errors import UserError

_EARLIER_KEPT = 3  # How many former states of a file are kept, besides its first.


def _digest_of(record: Post | Reject, before: int) -> int:
    """Returns the digest of the records so far, from that of the records `before` this one."""
    return xxh3_64_intdigest(text_to_digest(record).encode(errors="replace"), before)


def _is_last_record(record: Post | Reject, progress: FileProgress) -> bool:
    """True if the record is the same as the last one that was read."""
    without_last, with_last = progress.digests
    return _digest_of(record, without_last) == with_last


@dataclass
class FileReader:
    """Reads the records of a file that a dataset lacks, and updates `progress` as it goes."""

    file: InputFile
    settings: ReadSettings
    progress: FileProgress
    start: int = 0  # In a file of lines, the first byte to read.
    lines_before: int = 0  # The number of lines that begin before `start`.
    # The earlier progress, if its last post was half written and has since been completed.
    half_written: FileProgress | None = None
    # The numbers, from 0, of records that are passed over since the dataset has them already.
    held: Container[int] = ()
    lines_in_part: int = 0  # The number of lines in the part that `records` last read.
    _last: Post | Reject | None = None

    @classmethod
    def whole(cls, file: InputFile, settings: ReadSettings, name: str | None = None) -> Self:
        """Returns a reader of the whole file, which has this `name` in the dataset."""
        # From here on `settings` alone decide, since resuming may need an earlier run's encoding.
        file, settings = replace(file, own_flags=()), file.own_settings(settings)
        progress = FileProgress(
            name or file.name,
            heads=file.heads,
            place=file.place,
            stamp=file.stamp,
            encoding=streams.codec_of(settings.encoding),
            unfinished=True,
        )
        return cls(file, settings, progress)

    def has_lines(self) -> bool:
        """True if ranges of the content can be read apart, with no old records to skip."""
        must_count = self.progress.records or self.progress.other_encodings
        return bool(self.start) or (not must_count and self.file.has_lines(self.settings))

    def records(self, part: ByteRange | None = None) -> Generator[Post | Reject, None, None]:
        """Yields the new records of the file, or of one `part` of it.

        Positions in a part do not count the lines of the parts before it.
        """
        progress, others = self.progress, self.progress.other_encodings
        already_read = [
            self._positions_read_as(encoding, count) for encoding, (count, _) in others.items()
        ]
        with self.file.open() as file:
            if not progress.extent.size and (not part or part[0] == self.start):
                progress.extent = self.file.measure(file)
            rest = (self.start, self.file.size) if self.start else None
            records = self.file.posts(self.settings, part or rest, file)
            digest = progress.digests[1] if self.start else 0
            for record in islice(records, 0 if self.start else progress.records):
                digest = _digest_of(record, digest)
            for record in records:
                if self.lines_before:
                    record = record._replace(position=record.position + self.lines_before)
                before = digest
                digest = _digest_of(record, before)
                progress.digests = before, digest
                progress.records += 1
                self._last = record
                if self.held and progress.records - 1 in self.held:
                    continue
                if already_read and any(record.position in positions for positions in already_read):
                    continue
                if type(record) is Reject and is_undecodable(record):
                    progress.undecoded = True
                yield record
            self.lines_in_part = count_lines(file, part) if part else 0
        progress.unfinished, progress.fault, progress.overwrites = False, "", ""

    def reached(self) -> FileProgress:
        """Returns a copy of the progress so far, which also says where to find the last record."""
        last = self._last
        if not last:
            return replace(self.progress)
        last_id = None
        if isinstance(last, Post):
            last_id = f"{id_keys([last.id])[0]:x}" if last.id else ""
        return replace(self.progress, position=last.position, last_id=last_id)

    def _positions_read_as(self, encoding: str, records: int) -> "_PositionsRead":
        positions, settings = _PositionsRead(), replace(self.settings, encoding=encoding)
        with contextlib.suppress(UserError):
            for record in islice(self.file.posts(settings), records):
                positions.last = record.position
                if isinstance(record, Reject) and is_undecodable(record):
                    positions.missed.add(record.position)
        return positions


@dataclass
class _PositionsRead:
    """The positions that were read in another encoding: all up to `last`, except the `missed`."""

    last: int = 0
    missed: set[int] = field(default_factory=set)

    def __contains__(self, position: int) -> bool:
        return position <= self.last and position not in self.missed


def resume_after_bytes(new: FileReader, old: FileProgress, shared: Extent) -> FileReader:
    """Continues a file whose first bytes, `shared`, are those that `old` was read from."""
    if shared.size == new.progress.extent.size:
        return _continuing(new, old, old)
    is_alike = old.encoding == new.progress.encoding and not old.unfinished
    if is_alike and _has_lines(new):
        return _resume_after_lines(new, old, shared)
    last, _ = _last_old_record(new, old)
    if not last or _is_last_record(last, old):
        return _continuing(new, old, old)
    return replace(
        _continuing(new, old, old.without_last()), half_written=_if_half_written(old, last)
    )


def resume_after_records(new: FileReader, old: FileProgress) -> tuple[FileReader, bool] | None:
    """Continues a file that was written anew with more records, as a workbook or a JSON array is.

    Returns the reader and whether the last old record is unchanged, or None if the file does not
    begin with the old records.
    """
    last, before = _last_old_record(new, old)
    if not last or before != old.digests[0]:
        return None
    if _is_last_record(last, old):
        return _continuing(new, old, old), True
    return (_continuing(new, old, old.without_last()), False) if old.records > 1 else None


def _has_lines(new: FileReader) -> bool:
    with contextlib.suppress(UserError):  # Reading will raise it.
        return new.file.is_splittable(new.settings)
    return False


def _resume_after_lines(new: FileReader, old: FileProgress, shared: Extent) -> FileReader:
    """Seeks to the first new line. If the last old line had no line break, it is checked again."""
    start, lines = shared.line_start, shared.lines
    if start == shared.size:
        return replace(_continuing(new, old, old), start=start, lines_before=lines)
    last_line = list(new.file.posts(new.settings, (start, start + 1)))
    if last_line and _is_last_record(last_line[-1], old):
        return replace(_continuing(new, old, old), start=shared.size, lines_before=lines + 1)
    was_record = old.position > lines
    reader = _continuing(new, old, old.without_last() if was_record else old)
    half = _if_half_written(old, last_line[0]) if was_record and last_line else None
    return replace(reader, start=start, lines_before=lines, half_written=half)


def _if_half_written(old: FileProgress, now: Post | Reject) -> FileProgress | None:
    """Returns `old` if its last record was a post, and a post now stands in that place."""
    return old if old.last_id is not None and isinstance(now, Post) else None


def _last_old_record(new: FileReader, old: FileProgress) -> tuple[Post | Reject | None, int]:
    """Returns the record at the last old one's place, and the digest of those before it."""
    settings, digest = replace(new.settings, encoding=old.encoding or new.settings.encoding), 0
    with contextlib.suppress(UserError):
        for count, record in enumerate(islice(new.file.posts(settings), old.records), 1):
            if count == old.records:
                return record, digest
            digest = _digest_of(record, digest)
    return None, digest


def _continuing(new: FileReader, old: FileProgress, taken: FileProgress) -> FileReader:
    """Returns a reader that skips the records of `taken`.

    `taken` is `old`, or `old` without a last record that must be read again.
    """
    now, earlier, others = new.progress, old.earlier, dict(old.other_encodings)
    if old.heads and not old.unfinished and old.extent.size != now.extent.size:
        earlier = (*earlier, replace(old, earlier=(), place="", stamp=""))
        earlier = (earlier[0], *earlier[1:][-_EARLIER_KEPT:])
    others[old.encoding or now.encoding] = [taken.records, old.extent.size]
    records = others.pop(now.encoding, [0])[0]
    progress = replace(
        now,
        records=records,
        digests=taken.digests,
        position=taken.position,
        last_id=taken.last_id,
        after_commit=min(now.after_commit, old.after_commit),
        fault=old.fault if old.extent.size == now.extent.size else "",
        undecoded=old.undecoded,
        other_encodings=others,
        earlier=earlier,
    )
    return replace(new, progress=progress)
