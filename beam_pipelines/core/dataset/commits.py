"""A commit and the values that it holds, with the checksums that guard them.

docs/log.md specifies the files.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self, TypeVar

import google_crc32c
import msgspec
import orjson
import pyarrow as pa

from beam_pipelines.core.base.files import Folder, checksum_of, file_checksum
from beam_pipelines.core.base.json_files import parse_versioned, to_json
from beam_pipelines.core.dataset.publishing import is_published, name_before_commit
from beam_pipelines.core.dataset.sources import SourceEntry
from beam_pipelines.core.settings import Settings
from beam_pipelines.errors import UserError

ValueT = TypeVar("ValueT")

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
COMMITS = "commits"
CHECKPOINTS = f"{COMMITS}/checkpoints"
WORK = "_work"
CLASSIFIER = "compiled_classifier"  # The folder of a labelled dataset's own copy of its classifier.
ADDED_IN = "added_in"  # The column of the corpus that holds the commit which added a post.

Operation = Literal["start", "add", "rebuild", "note"]

_JSON_END = b"\n}\n"


class DamagedError(UserError):
    """A file of the dataset is missing, or is not as it was written."""


@dataclass(frozen=True)
class Shard:
    """One file of a dataset. Its top folder is its kind: train, eval, corpus, rejects and so on."""

    path: str  # Relative to the dataset folder.
    size: int
    checksum: str  # "crc32c:" and eight hex digits, the checksum that GCS keeps too.
    rows: int = 0
    tokens: int = 0  # In a record file, the number of tokens that are not padding.
    # For a file of posts, the commit that first listed it. Reading the log fills this in.
    commit: int | None = None

    def __post_init__(self) -> None:
        check_path(self.path)

    @classmethod
    def of(cls, path: str, content: bytes) -> Self:
        return cls(path, len(content), checksum_of(content))

    @property
    def kind(self) -> str:
        return self.path.partition("/")[0]

    @property
    def places(self) -> tuple[str, ...]:
        """The names to try, in order, to find a file that may be published at any moment."""
        if not is_published(self.path):
            return (self.path,)
        as_it_moves = (name_before_commit(self.path), self.path)
        return as_it_moves if self.commit is None else (self.path, *as_it_moves)


@dataclass(frozen=True)
class Counts:
    """What happened to the input records. `read` is always `kept` plus all of `dropped`."""

    read: int = 0
    kept: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # By reason.
    changed: dict[str, int] = field(default_factory=dict)  # Kept, but "split" or "truncated".
    labels: dict[str, int] = field(default_factory=dict)  # The kept posts and copies, by class.

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        read = kept = 0
        dropped: Counter[str] = Counter()
        changed: Counter[str] = Counter()
        labels: Counter[str] = Counter()
        for part in parts:
            read, kept = read + part.read, kept + part.kept
            dropped.update(part.dropped)
            changed.update(part.changed)
            labels.update(part.labels)
        return cls(read, kept, *map(_without_zeros, (dropped, changed, labels)))

    def __sub__(self, other: Self) -> Self:
        negated = type(self)(
            read=-other.read,
            kept=-other.kept,
            dropped={reason: -count for reason, count in other.dropped.items()},
            changed={change: -count for change, count in other.changed.items()},
            labels={label: -count for label, count in other.labels.items()},
        )
        return self.total([self, negated])

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
        text = f"{self.read:,} read, {self.kept:,} kept, {self.read - self.kept:,} dropped"
        return f"{text} ({reasons})" if reasons else text


@dataclass(frozen=True)
class DatasetHeader:
    """What is fixed by the commit that starts a dataset."""

    settings: Settings
    tokenizer_hash: str
    vocab_size: int
    files: tuple[Shard, ...]  # Those with fixed names: preprocessing, schema and classifier.


@dataclass(frozen=True)
class Amendment:
    """A change to single files of an earlier increment, which keeps its number and its others."""

    increment: int
    removes: tuple[str, ...] = ()  # The paths of the files that leave it.
    shards: tuple[Shard, ...] = ()  # The files that join it.
    counts: Counts = field(default_factory=Counts)  # What is added to its counts.


@dataclass(frozen=True, kw_only=True)
class Commit:
    """One entry of the log: the files that it adds, and those that it replaces."""

    format_version: int = FORMAT_VERSION
    number: int = 0
    operation: Operation
    tag: str  # A writer recognizes its own commit by this.
    dataset: str = ""  # The dataset's id.
    header: DatasetHeader | None = None
    counts: Counts = field(default_factory=Counts)  # What it adds, apart from its amendments.
    consumed: tuple[SourceEntry, ...] = ()
    streamed_at: float | None = None  # A stream's horizon counts from this time.
    copy_rule: int = 0  # The version of the rule that made its fingerprints.
    author_key: str | None = None  # A digest of the key that hashed its authors.
    replaces: tuple[int, ...] = ()  # The numbers of the increments that it replaces.
    amendments: tuple[Amendment, ...] = ()
    withdraws: tuple[str, ...] = ()  # In a start, the published files of the dataset before it.
    cancels: tuple[str, ...] = ()  # The tags of runs that may no longer commit.
    settles: int | None = None  # The removals that were due at this commit are done.
    shards: tuple[Shard, ...] = ()

    def __post_init__(self) -> None:
        for path in self.withdraws:
            check_path(path)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Raises ValueError if it is no commit. A header's keys lie among the commit's own."""
        header = content if "settings" in content else None
        return convert(content | {"header": header}, cls)

    def to_json(self) -> bytes:
        content = {name: value for name, value in asdict(self).items() if value is not None}
        return to_checksummed_json(content.pop("header", {}) | content)


def convert(content: object, to: type[ValueT]) -> ValueT:
    """Turns parsed JSON into a typed value, or raises ValueError."""
    try:
        return msgspec.convert(content, to, strict=False)  # A caller may have given 1 for True.
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def check_path(path: str) -> str:
    """Returns the path, or raises ValueError if it leads out of the dataset.

    A dataset may come from a stranger, and the files that it lists get deleted.
    """
    if {"", ".."} & set(path.split("/")):
        raise ValueError(f"{path} leads out of the dataset")
    return path


def numbered_name(folder: str, number: int) -> str:
    """Returns the name of the commit or checkpoint with this number."""
    return f"{folder}/{number:09}.json"


def numbers_in(folder: Folder, subfolder: str) -> list[int]:
    """Returns the numbers of the commits or checkpoints in a subfolder."""
    matches = (re.fullmatch(r".*/(\d{9})\.json", name) for name in folder.names(subfolder))
    return [int(match[1]) for match in matches if match]


def to_checksummed_json(content: dict[str, Any]) -> bytes:
    """Returns JSON whose last key holds the checksum of every byte before it."""
    body = to_json({"format_version": FORMAT_VERSION, **content}).removesuffix(_JSON_END)
    return body + _checksum_trailer(body)


def parse_checksummed_json(path: str, content: bytes) -> dict[str, Any]:
    parsed = parse_versioned(path, content, FORMAT_VERSION)
    body = content[: -len(_checksum_trailer(b""))]
    if body + _checksum_trailer(body) != content:
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    return parsed


def write_shard(folder: Folder, name: str, parts: Iterable[tuple[bytes, int, int]]) -> Shard:
    """Writes a dataset's file from parts, each of which is (bytes, rows, tokens)."""
    size = checksum = rows = tokens = 0
    with folder.create(name_before_commit(name), durable=True) as file:
        for content, part_rows, part_tokens in parts:
            file.write(content)
            checksum = google_crc32c.extend(checksum, content)
            size, rows, tokens = size + len(content), rows + part_rows, tokens + part_tokens
    return Shard(name, size, f"crc32c:{checksum:08x}", rows, tokens)


def read_shard(folder: Folder, shard: Shard) -> bytes:
    """Returns a file's content, or raises DamagedError if it is missing or has changed."""
    content = _at_first_place(folder, shard, folder.read)
    _check_checksum(folder, shard, checksum_of(content))
    return content


def check_shard(folder: Folder, shard: Shard) -> None:
    """Checks a file without holding it in memory.

    A bucket knows each checksum, so nothing is downloaded from it.
    """
    checksum = _at_first_place(folder, shard, lambda name: file_checksum(folder.join(name)))
    _check_checksum(folder, shard, checksum)


def with_added_in(posts: pa.Table, shard: Shard) -> pa.Table:
    """Returns the posts of a corpus file, each with the number of the commit that added it.

    A file is written before its commit has a number, so new posts have a null there, and files of
    older formats lack the column. Posts must pass through here before they are written again.
    """
    commit = pa.scalar(shard.commit, pa.int64())
    if ADDED_IN not in posts.column_names:
        return posts.append_column(ADDED_IN, pa.repeat(commit, len(posts)))
    index = posts.schema.get_field_index(ADDED_IN)
    return posts.set_column(index, ADDED_IN, posts[ADDED_IN].fill_null(commit))


def _at_first_place(folder: Folder, shard: Shard, read: Callable[[str], ValueT]) -> ValueT:
    """Returns `read(name)` for the name that a file has now, or raises DamagedError."""
    for name in shard.places:
        with contextlib.suppress(FileNotFoundError):
            return read(name)
    raise DamagedError(f"{folder.join(shard.path)} is missing.")


def _check_checksum(folder: Folder, shard: Shard, checksum: str) -> None:
    if checksum != shard.checksum:
        raise DamagedError(f"{folder.join(shard.path)} is damaged: it does not match its checksum.")


def _checksum_trailer(body: bytes) -> bytes:
    return b',\n  "checksum": ' + orjson.dumps(checksum_of(body)) + _JSON_END


def _without_zeros(counts: Counter[str]) -> dict[str, int]:
    return {name: count for name, count in sorted(counts.items()) if count}
