"""How far one input has been read, and reading on from there."""

import contextlib
from collections.abc import Generator
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from typing import Any, Self

from xxhash import xxh3_64_intdigest

from beam_pipelines.core.dataset.commits import Source
from beam_pipelines.core.dataset.post_files import id_keys
from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.content import Extent
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.posts import Post, ReadSettings, Reject, is_undecodable
from beam_pipelines.core.reading.read_posts import ByteRange, count_lines
from beam_pipelines.errors import UserError


@dataclass
class Progress:
    """An entry of a commit's `consumed`. docs/inputs.md says what each field is for."""

    path: str  # Its name in the dataset, and so in ids.
    skipped: str = ""  # Why it was not read.
    heads: tuple[str, ...] = ()
    extent: Extent = field(default_factory=Extent)
    place: str = ""
    stamp: str = ""
    encoding: str = ""
    records: int = 0
    digests: tuple[int, int] = (0, 0)  # Of the records before the last, and with the last.
    position: int = 0  # Of the last record,
    last_id: str | None = None  # and, if that is a post, a hash of its own id or "".
    after_commit: int = 0  # That record was committed later than this.
    unfinished: bool = False
    fault: str = ""
    undecoded: bool = False  # Some record was not in the encoding.
    other_encodings: dict[str, list[int]] = field(default_factory=dict)  # Records and bytes.
    earlier: tuple["Progress", ...] = ()  # As it was before it grew, so that old copies are known.

    @classmethod
    def of(cls, entry: Source) -> Self:
        parsed: dict[str, Any] = {
            "heads": tuple(entry.get("heads", "").split()),
            "extent": Extent(**entry.get("extent", {})),
            "digests": tuple(int(each, 16) for each in entry.get("digests", "00")),
            "earlier": tuple(map(cls.of, entry.get("earlier", ()))),
        }
        return cls(**{f.name: entry[f.name] for f in fields(cls) if f.name in entry} | parsed)

    def to_entry(self) -> Source:
        entry = vars(self) | {
            "content": self.heads and self.heads[-1],
            "heads": " ".join(self.heads),
            "extent": self.extent.size and self.extent._asdict(),
            "digests": self.records and [f"{each:x}" for each in self.digests],
            "earlier": [each.to_entry() for each in self.earlier],
        }
        kept = {name: value for name, value in entry.items() if value}
        return kept | ({"last_id": ""} if self.last_id == "" else {})

    def has_more(self, encoding: str) -> bool:
        """Whether the same bytes may give further posts."""
        is_tried = self.other_encodings.get(encoding, [0, 0])[1] == self.extent.size
        return self.unfinished or (self.undecoded and encoding != self.encoding and not is_tried)

    def ends_with(self, record: Post | Reject) -> bool:
        return digest_of(record, self.digests[0]) == self.digests[1]

    def without_last(self) -> Self:
        return replace(self, records=self.records - 1, digests=(0, self.digests[0]), last_id=None)


def digest_of(record: Post | Reject, before: int) -> int:
    return xxh3_64_intdigest((record.text or repr(record[1:])).encode(errors="replace"), before)


@dataclass
class Reading:
    """The records of a file that a dataset lacks. `progress` follows them as they are taken."""

    file: InputFile
    settings: ReadSettings
    progress: Progress
    start: int = 0  # For a file of lines: the first byte to look at,
    lines_before: int = 0  # and the lines that begin before it.
    half_written: Progress | None = None  # Its last post has since been completed.
    lines_in_part: int = 0
    _last: Post | Reject | None = None

    @classmethod
    def whole(cls, file: InputFile, settings: ReadSettings, name: str | None = None) -> Self:
        encoding = streams.codec_of(settings.encoding)
        progress = Progress(name or file.name, "", file.heads, Extent(), file.place, file.stamp)
        return cls(file, settings, replace(progress, encoding=encoding, unfinished=True))

    def is_splittable(self) -> bool:
        must_count = self.progress.records or self.progress.other_encodings
        return bool(self.start) or (not must_count and self.file.is_splittable(self.settings))

    def records(self, part: ByteRange | None = None) -> Generator[Post | Reject, None, None]:
        """Positions in a `part` of the file leave out the lines of the parts before it."""
        progress, others = self.progress, self.progress.other_encodings
        taken = [self._taken_as(encoding, count) for encoding, (count, _) in others.items()]
        with self.file.open() as file:
            if not progress.extent.size and (not part or part[0] == self.start):
                progress.extent = self.file.measure(file)
            rest = (self.start, self.file.size) if self.start else None
            records = self.file.posts(self.settings, part or rest, file)
            digest = progress.digests[1] if self.start else 0
            for record in islice(records, 0 if self.start else progress.records):
                digest = digest_of(record, digest)
            for record in records:
                if self.lines_before:
                    record = record._replace(position=record.position + self.lines_before)
                progress.digests = digest, (digest := digest_of(record, digest))
                progress.records += 1
                self._last = record
                if taken and any(record.position in each for each in taken):
                    continue
                if type(record) is Reject and is_undecodable(record):
                    progress.undecoded = True
                yield record
            self.lines_in_part = count_lines(file, part) if part else 0
        progress.unfinished, progress.fault = False, ""

    def reached(self) -> Progress:
        if not (last := self._last):
            return replace(self.progress)
        own_id = f"{id_keys([last.id])[0]:x}" if last.id else ""
        last_id = own_id if isinstance(last, Post) else None
        return replace(self.progress, position=last.position, last_id=last_id)

    def _taken_as(self, encoding: str, records: int) -> "_Taken":
        taken, settings = _Taken(), replace(self.settings, encoding=encoding)
        with contextlib.suppress(UserError):
            for record in islice(self.file.posts(settings), records):
                taken.last = record.position
                if isinstance(record, Reject) and is_undecodable(record):
                    taken.missed.add(record.position)
        return taken


@dataclass
class _Taken:
    """The positions that a reading in another encoding has dealt with."""

    last: int = 0
    missed: set[int] = field(default_factory=set)

    def __contains__(self, position: int) -> bool:
        return position <= self.last and position not in self.missed
