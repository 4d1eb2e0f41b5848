"""What a commit stores about each source that it has read from.

The log carries these entries as JSON, so opening a dataset costs nothing for each of its input
files. Only this module knows their keys.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from beam_pipelines.core.reading.content import Extent

SourceEntry = dict[str, Any]  # One element of a commit's `consumed`.

_TEST_SET_PREFIX = "--exclude "


@dataclass
class FileProgress:
    """How far an input file has been read, and what it takes to recognize the file again."""

    path: str  # The file's name in the dataset, which ids are made from.
    skipped: str = ""  # Why it was not read.
    heads: tuple[str, ...] = ()  # Digests of ever longer prefixes of its content.
    extent: Extent = field(default_factory=Extent)
    place: str = ""  # A digest of its whole path.
    stamp: str = ""  # A digest of its path, size and times.
    encoding: str = ""
    records: int = 0
    digests: tuple[int, int] = (0, 0)  # Of the records read: without the last one, and with it.
    position: int = 0  # The position of the last record.
    # A hash of the last record's id. It is "" for a post without an id, and None for a reject.
    last_id: str | None = None
    after_commit: int = 0  # The last record was committed later than this commit.
    unfinished: bool = False
    # Until the file has been read to its end, the name of other content that was at its path.
    overwrites: str = ""
    fault: str = ""  # Why reading stopped before the end.
    undecoded: bool = False  # Some record was not in the encoding.
    # The numbers of records and of bytes that were read in each other encoding.
    other_encodings: dict[str, list[int]] = field(default_factory=dict)
    earlier: tuple["FileProgress", ...] = ()  # Its states before it grew, to recognize old copies.

    @classmethod
    def from_entry(cls, entry: SourceEntry) -> Self:
        values = {each.name: entry[each.name] for each in fields(cls) if each.name in entry}
        values["heads"] = tuple(entry.get("heads", "").split())
        values["extent"] = Extent(**entry.get("extent", {}))
        values["digests"] = tuple(int(digest, 16) for digest in entry.get("digests", ("0", "0")))
        values["earlier"] = tuple(map(cls.from_entry, entry.get("earlier", ())))
        return cls(**values)

    def to_entry(self) -> SourceEntry:
        """Leaves out the fields that are empty, except that an empty `last_id` has a meaning."""
        values = vars(self) | {
            "content": self.heads[-1] if self.heads else None,
            "heads": " ".join(self.heads),
            "extent": self.extent._asdict() if self.extent.size else None,
            "digests": [f"{digest:x}" for digest in self.digests] if self.records else None,
            "earlier": [state.to_entry() for state in self.earlier],
        }
        entry = {name: value for name, value in values.items() if value}
        if self.last_id == "":
            entry["last_id"] = ""
        return entry

    def has_more(self, encoding: str) -> bool:
        """True if reading the same bytes again, in this encoding, may give further posts."""
        _, bytes_read = self.other_encodings.get(encoding, [0, 0])
        is_new_encoding = encoding != self.encoding and bytes_read != self.extent.size
        return self.unfinished or (self.undecoded and is_new_encoding)

    def without_last(self) -> Self:
        """Returns the progress before the last record, so that it is read again."""
        return replace(self, records=self.records - 1, digests=(0, self.digests[0]), last_id=None)


@dataclass(frozen=True)
class JetstreamCursor:
    """How far a Jetstream server has been read."""

    path: str  # The server's address.
    cursor: int  # The last event's sequence number, or its time if the server gives none.
    time_us: int
    at_that_time: tuple[str, ...]  # Digests of the events at `time_us` that were read.

    @classmethod
    def from_entry(cls, entry: SourceEntry) -> Self:
        return cls(entry["path"], entry["cursor"], entry["time_us"], tuple(entry["at_that_time"]))

    def to_entry(self) -> SourceEntry:
        return vars(self) | {"at_that_time": list(self.at_that_time)}


@dataclass(frozen=True)
class ExcludedFile:
    """A test set that was given to --exclude, which is known by its checksum alone."""

    checksum: str

    @property
    def path(self) -> str:
        return _TEST_SET_PREFIX + self.checksum

    def to_entry(self) -> SourceEntry:
        return {"path": self.path}


def parse_entry(entry: SourceEntry) -> FileProgress | JetstreamCursor | ExcludedFile:
    if is_cursor(entry):
        return JetstreamCursor.from_entry(entry)
    if entry.keys() == {"path"} and entry["path"].startswith(_TEST_SET_PREFIX):
        return ExcludedFile(entry["path"].removeprefix(_TEST_SET_PREFIX))
    return FileProgress.from_entry(entry)


def name_of(entry: SourceEntry) -> str:
    """Returns the source's name. Of the entries with one name, the latest holds."""
    return entry["path"]


def is_cursor(entry: SourceEntry) -> bool:
    return "time_us" in entry


def has_file_content(entry: SourceEntry) -> bool:
    """True if the entry is of a file that is not empty."""
    return "content" in entry


def identities(entry: SourceEntry) -> set[tuple[str, str]]:
    """Returns the source's name and content. Two entries that share either may be one source."""
    return {(key, entry[key]) for key in ("path", "content") if key in entry}
