"""A commit, and the values that it holds. docs/log.md specifies the files."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

import google_crc32c
import orjson

from beam_pipelines.core.base.files import Folder, checksum_of, file_checksum
from beam_pipelines.core.base.json_files import parse_versioned, to_json
from beam_pipelines.core.settings import Settings
from beam_pipelines.errors import UserError

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
COMMITS = "commits"
CHECKPOINTS = f"{COMMITS}/checkpoints"
WORK = "_work"

Operation = Literal["start", "add", "rebuild", "note"]
Source = dict[str, Any]  # How far one input has been read. Its "path" names it.

_END = b"\n}\n"


class DamagedError(UserError):
    """A file of the dataset is missing, or is not as it was written."""


@dataclass(frozen=True)
class Shard:
    """One file. Its first folder says which kind: train, eval, corpus, rejects, …"""

    path: str  # Relative to the dataset folder.
    size: int
    checksum: str  # "crc32c:" and eight hex digits, the checksum that GCS keeps too.
    rows: int = 0
    tokens: int = 0  # Record files only: ids that are not padding.

    @classmethod
    def of(cls, path: str, content: bytes) -> Self:
        return cls(path, len(content), checksum_of(content))

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        inside(content["path"])
        return cls(**content)

    @property
    def kind(self) -> str:
        return self.path.partition("/")[0]


@dataclass(frozen=True)
class Counts:
    """What happened to the input records: read = kept + all dropped."""

    read: int = 0
    kept: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    changed: dict[str, int] = field(default_factory=dict)  # Kept, but "split" or "truncated".

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        read = kept = 0
        dropped: Counter[str] = Counter()
        changed: Counter[str] = Counter()
        for part in parts:
            read, kept = read + part.read, kept + part.kept
            dropped.update(part.dropped)
            changed.update(part.changed)
        return cls(read, kept, _without_zeros(dropped), _without_zeros(changed))

    def __sub__(self, other: Self) -> Self:
        dropped, changed = (
            {name: -count for name, count in each.items()}
            for each in (other.dropped, other.changed)
        )
        return self.total([self, type(self)(-other.read, -other.kept, dropped, changed)])

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
        text = f"{self.read:,} read, {self.kept:,} kept, {self.read - self.kept:,} dropped"
        return text + f" ({reasons})" * bool(reasons)


@dataclass(frozen=True)
class Header:
    """What the commit that starts a dataset fixes."""

    settings: Settings
    tokenizer_hash: str
    vocab_size: int
    files: tuple[Shard, ...]  # Those with fixed names: the preprocessing and the schema.

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        files = tuple(map(Shard.from_json, content["files"]))
        settings = Settings.from_json(content["settings"])
        return cls(settings, content["tokenizer_hash"], content["vocab_size"], files)


@dataclass(frozen=True, kw_only=True)
class Commit:
    number: int = 0
    operation: Operation
    tag: str  # By this a writer knows its own commit.
    dataset: str = ""  # The dataset's id.
    header: Header | None = None
    counts: Counts = field(default_factory=Counts)  # What it adds to the dataset's.
    consumed: tuple[Source, ...] = ()
    streamed_at: float | None = None  # A stream's horizon counts from this time.
    copy_rule: int = 0  # The version of the rule that made its fingerprints.
    author_key: str | None = None  # A digest of the key that hashed its authors.
    replaces: tuple[int, ...] = ()  # Increments, by the commits that added them.
    cancels: tuple[str, ...] = ()  # Runs that may no longer commit.
    settles: int | None = None  # The removals that were due at this commit are done.
    shards: tuple[Shard, ...] = ()

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        plain = {name: content[name] for name in cls.__annotations__ if name in content}
        parsed: dict[str, Any] = {
            "header": Header.from_json(content) if "settings" in content else None,
            "counts": Counts(**content["counts"]),
            "shards": tuple(map(Shard.from_json, content["shards"])),
            **{name: tuple(content.get(name, ())) for name in ("consumed", "replaces", "cancels")},
        }
        return cls(**plain | parsed)

    def to_json(self) -> bytes:
        content = {name: value for name, value in asdict(self).items() if value is not None}
        return sealed(content.pop("header", {}) | content)


def inside(path: str) -> str:
    """A dataset may come from a stranger, and the files that it lists get deleted."""
    if {"", ".."} & set(path.split("/")):
        raise ValueError(f"{path} leads out of the dataset")
    return path


def numbered(folder: str, number: int) -> str:
    return f"{folder}/{number:09}.json"


def numbers_in(folder: Folder, subfolder: str) -> list[int]:
    found = (re.fullmatch(r".*/(\d{9})\.json", name) for name in folder.names(subfolder))
    return [int(match[1]) for match in found if match]


def sealed(content: dict[str, Any]) -> bytes:
    """JSON whose last key is the checksum of every byte before it."""
    body = to_json({"format_version": FORMAT_VERSION, **content}).removesuffix(_END)
    return body + _seal(body)


def unsealed(path: str, content: bytes) -> dict[str, Any]:
    parsed = parse_versioned(path, content, FORMAT_VERSION)
    body = content[: -len(_seal(b""))]
    if body + _seal(body) != content:
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    return parsed


def write_shard(folder: Folder, name: str, parts: Iterable[tuple[bytes, int, int]]) -> Shard:
    """Writes a dataset's file from parts: each its bytes, its rows and its tokens."""
    size = checksum = rows = tokens = 0
    with folder.create(name, durable=True) as file:
        for content, part_rows, part_tokens in parts:
            file.write(content)
            checksum = google_crc32c.extend(checksum, content)
            size, rows, tokens = size + len(content), rows + part_rows, tokens + part_tokens
    return Shard(name, size, f"crc32c:{checksum:08x}", rows, tokens)


def read_shard(folder: Folder, shard: Shard) -> bytes:
    with _expecting(folder, shard):
        content = folder.read(shard.path)
    _compare(folder, shard, checksum_of(content))
    return content


def check_shard(folder: Folder, shard: Shard) -> None:
    """In little memory. A bucket knows each checksum, so nothing is downloaded from it."""
    with _expecting(folder, shard):
        _compare(folder, shard, file_checksum(folder.join(shard.path)))


@contextlib.contextmanager
def _expecting(folder: Folder, shard: Shard) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DamagedError(f"{folder.join(shard.path)} is missing.") from None


def _compare(folder: Folder, shard: Shard, checksum: str) -> None:
    if checksum != shard.checksum:
        raise DamagedError(f"{folder.join(shard.path)} is damaged: it does not match its checksum.")


def _seal(body: bytes) -> bytes:
    return b',\n  "checksum": ' + orjson.dumps(checksum_of(body)) + _END


def _without_zeros(counts: Counter[str]) -> dict[str, int]:
    return {name: count for name, count in sorted(counts.items()) if count}
