"""A dataset as it stands after some commit: its manifest with the later commits applied."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeVar

from beam_pipelines.core.base import files
from beam_pipelines.core.base.files import FileInfo, Folder
from beam_pipelines.core.dataset import format_1
from beam_pipelines.core.dataset.commits import (
    CHECKPOINTS,
    COMMITS,
    MANIFEST,
    WORK,
    Commit,
    Counts,
    DamagedError,
    Header,
    Shard,
    Source,
    numbered,
    numbers_in,
    read_shard,
    sealed,
    unsealed,
)
from beam_pipelines.core.dataset.post_files import is_exclusion
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.settings import Settings
from beam_pipelines.errors import UserError

ResultT = TypeVar("ResultT")

_TAGS_REMEMBERED = 1000
_NOT_IN_CHECKPOINTS = ("folder", "stamp", "staged", "format_1_files")


class Replaced(UserError):
    """Another dataset has taken the folder."""


@dataclass(frozen=True)
class Increment:
    """The files that one commit added, and the counts of the records in them."""

    number: int
    shards: tuple[Shard, ...]
    counts: Counts
    arrived: int = 0  # The last commit that brought it posts.
    streamed_at: float | None = None
    copy_rule: int = 0

    @property
    def is_rebuilt(self) -> bool:
        return self.arrived < self.number

    def of_kind(self, kind: str) -> list[Shard]:
        return [shard for shard in self.shards if shard.kind == kind]


@dataclass(frozen=True)
class Dataset:
    folder: Folder
    id: str  # It stays through every commit but that of --overwrite.
    header: Header
    started: int  # The number of the commit that is its manifest.
    commit: int
    increments: tuple[Increment, ...] = ()
    sources: dict[str, Source] = field(default_factory=dict)  # The latest entry for each path.
    rows_added: int = 0  # Training rows, not counting those that a rebuild wrote again.
    rebuilt_at: int = 0
    due: dict[str, int] = field(default_factory=dict)  # "removed" or "excluded", and since when.
    author_key: str | None = None
    tags: tuple[str, ...] = ()  # Of the latest commits.
    cancelled: tuple[str, ...] = ()
    stamp: FileInfo | None = None  # Of the manifest, when this was read.
    staged: Folder | None = None  # Where the manifest and header files wait, until they are moved.
    format_1_files: tuple[str, ...] = ()  # Its log, for as long as it is in format 1.

    @staticmethod
    def exists(folder: Folder) -> bool:
        # The first commit goes once the manifest is there, so the order of asking matters.
        return folder.exists(numbered(COMMITS, 0)) or folder.exists(MANIFEST)

    @classmethod
    def read(cls, folder: Folder, faults: list[str] | None = None) -> Self:
        """Given `faults`, it notes there the commits that it cannot read, and goes on."""
        while True:
            stamp, found = files.info(folder.join(MANIFEST)), list[str]()
            dataset = cls._replay(folder, stamp, found, use_checkpoint=faults is None)
            if files.info(folder.join(MANIFEST)) == stamp:  # Else a start has just been installed.
                break
        if dataset is None or (found and faults is None):
            raise DamagedError(found[0]) if found else _not_a_dataset(folder)
        if faults is not None:
            faults += found
        return replace(dataset, stamp=stamp)

    def latest(self) -> Self:
        """Reads only the commits that are new, and lists nothing."""
        commits: list[Commit] = []
        with contextlib.suppress(FileNotFoundError):
            while True:
                name = numbered(COMMITS, self.commit + len(commits) + 1)
                commits.append(_read_commit(self.folder, name))
        continues = all(each.dataset == self.id and not each.header for each in commits)
        if continues and files.info(self.folder.join(MANIFEST)) == self.stamp:
            return self._after(commits) if commits else self
        now = self.read(self.folder) if self.exists(self.folder) else None
        if not now or now.id != self.id or now.commit < self.commit:
            raise Replaced(f"The dataset in {self.folder.path} has been replaced or moved away.")
        return now

    def consistently(self, read: Callable[[Self], ResultT]) -> ResultT:
        """A rebuild deletes the files that it replaces, so a reader that misses one looks again."""
        dataset = self
        while True:
            try:
                return read(dataset)
            except DamagedError:
                if (latest := dataset.latest()).rebuilt_at == dataset.rebuilt_at:
                    raise
                dataset = latest

    @property
    def settings(self) -> Settings:
        return self.header.settings

    @property
    def counts(self) -> Counts:
        return Counts.total(increment.counts for increment in self.increments)

    @property
    def paths(self) -> set[str]:
        """Every file that it lists."""
        shards = (shard for each in self.increments for shard in each.shards)
        return {*(shard.path for shard in (*shards, *self.header.files)), *self.format_1_files}

    def shards(self, kind: str) -> list[Shard]:
        """Every file of one kind ("train", "eval", "corpus", …), in a fixed order."""
        return [shard for each in self.increments for shard in each.of_kind(kind)]

    def read_shard(self, shard: Shard) -> bytes:
        if self.staged and shard in self.header.files:
            with contextlib.suppress(DamagedError):
                return read_shard(self.staged, shard)
        return read_shard(self.folder, shard)

    def preprocessing(self) -> Preprocessing:
        contents = {shard.path: self.read_shard(shard) for shard in self.header.files}
        preprocessing = Preprocessing.read(_FilesAtHand(self.folder.path, contents))
        if self.format_1_files:
            format_1.check_tokenizer(self.folder, self.header, preprocessing)
        return preprocessing

    def check(self) -> None:
        """The cheap check: every data file is there, with its size."""
        self.consistently(
            lambda now: check_sizes(now.folder, [s for each in now.increments for s in each.shards])
        )

    def to_checkpoint(self) -> bytes:
        names = (each.name for each in fields(self) if each.name not in _NOT_IN_CHECKPOINTS)
        return sealed({name: getattr(self, name) for name in names})

    @classmethod
    def _from_checkpoint(cls, folder: Folder, name: str) -> Self:
        content = unsealed(folder.join(name), folder.read(name))
        del content["format_version"], content["checksum"]
        for each in content["increments"]:
            each["shards"] = tuple(map(Shard.from_json, each["shards"]))
            each["counts"] = Counts(**each["counts"])
        parsed: dict[str, Any] = {
            "header": Header.from_json(content["header"]),
            "increments": tuple(Increment(**each) for each in content["increments"]),
            **{name: tuple(content[name]) for name in ("tags", "cancelled")},
        }
        return cls(folder, **content | parsed)

    @classmethod
    def _replay(
        cls, folder: Folder, stamp: FileInfo | None, faults: list[str], use_checkpoint: bool
    ) -> Self | None:
        dataset = cls._from_manifest(folder, faults) if stamp else None
        if not (stamp or folder.exists(numbered(COMMITS, 0))):
            return None
        listed = set(numbers_in(folder, COMMITS))
        if dataset and use_checkpoint:
            dataset = dataset._at_last_checkpoint(listed)
        numbers = range(dataset.commit + 1 if dataset else 0, max(listed, default=-1) + 1)
        commits: list[Commit] = []
        for number, commit in zip(numbers, _read_commits(folder, numbers), strict=True):
            if isinstance(commit, str):
                faults.append(commit)
            elif commit.header:  # Whatever came before it no longer counts.
                staged = folder / WORK / commit.tag / "install"
                dataset, commits = replace(cls._started_by(folder, commit), staged=staged), []
                faults.clear()
            elif dataset and (commit.dataset, commit.number) == (dataset.id, number):
                commits.append(commit)
            else:
                faults.append(f"{folder.join(numbered(COMMITS, number))} is not of this dataset.")
        if dataset is None:
            return None
        return replace(dataset._after(commits), commit=max([dataset.commit, *numbers[-1:]]))

    @classmethod
    def _from_manifest(cls, folder: Folder, faults: list[str]) -> Self | None:
        try:
            content = folder.read(MANIFEST)
            if format_1.is_its_manifest(content):
                commit, log = format_1.as_one_commit(folder, content, faults)
                return replace(cls._started_by(folder, commit), format_1_files=log)
            return cls._started_by(folder, _parse_commit(folder.join(MANIFEST), content))
        except FileNotFoundError:
            return None

    @classmethod
    def _started_by(cls, folder: Folder, commit: Commit) -> Self:
        assert commit.header
        return cls(folder, commit.dataset, commit.header, commit.number, 0)._after([commit])

    def _at_last_checkpoint(self, listed: set[int]) -> Self:
        """A checkpoint is only a short cut, and never hides a gap in the log."""
        last = max(numbers_in(self.folder, CHECKPOINTS), default=0)
        if last > self.commit and listed.issuperset(range(self.commit + 1, last + 1)):
            with contextlib.suppress(UserError, FileNotFoundError):
                stored = self._from_checkpoint(self.folder, numbered(CHECKPOINTS, last))
                return stored if (stored.id, stored.started) == (self.id, self.started) else self
        return self

    def _after(self, commits: Iterable[Commit]) -> Self:
        increments = {each.number: each for each in self.increments}
        sources, due, tags = dict(self.sources), dict(self.due), list(self.tags)
        state: dict[str, Any] = vars(self).copy()
        for commit in commits:
            # A replaced increment is absent only where `read` has passed over a commit.
            replaced = [increments.pop(each) for each in commit.replaces if each in increments]
            if commit.shards or replaced or commit.counts.read:
                increments[commit.number] = Increment(
                    commit.number,
                    commit.shards,
                    Counts.total([commit.counts, *(each.counts for each in replaced)]),
                    max((each.arrived for each in replaced), default=commit.number),
                    commit.streamed_at,
                    commit.copy_rule,
                )
            if commit.operation == "rebuild":
                state["rebuilt_at"] = commit.number
            else:
                state["rows_added"] += sum(s.rows for s in commit.shards if s.kind == "train")
                due |= dict.fromkeys(_removals_brought(commit), commit.number)
            if commit.settles is not None:
                due = {kind: since for kind, since in due.items() if since > commit.settles}
            sources |= {source["path"]: source for source in commit.consumed}
            tags.append(commit.tag)
            state["commit"] = commit.number
            state["author_key"] = state["author_key"] or commit.author_key
            state["cancelled"] += commit.cancels
        state["increments"] = tuple(increments.values())
        state |= {"sources": sources, "due": due, "tags": tuple(tags[-_TAGS_REMEMBERED:])}
        return type(self)(**state)


def check_sizes(folder: Folder, shards: Sequence[Shard]) -> None:
    if folder.is_local:
        size_of: Callable[[str], int | None] = folder.size
    else:  # A listing gives a thousand sizes for one request.
        kinds = {shard.kind for shard in shards}
        listed = (file for kind in kinds for file in files.match(folder.join(kind)))
        size_of = {file.path.removeprefix(f"{folder.path}/"): file.size for file in listed}.get
    for shard in shards:
        if (size := size_of(shard.path)) != shard.size:
            fault = "missing" if size is None else f"damaged: {size:,} bytes, not {shard.size:,}"
            raise DamagedError(f"{folder.join(shard.path)} is {fault}.")


@dataclass(frozen=True)
class _FilesAtHand(Folder):
    contents: dict[str, bytes]

    def exists(self, name: str) -> bool:
        return name in self.contents

    def read(self, name: str) -> bytes:
        return self.contents[name]


def _removals_brought(commit: Commit) -> Iterator[str]:
    """A start has no earlier posts to remove."""
    for shard in commit.shards if commit.operation == "add" else ():
        if shard.kind == "removed":
            yield "removed"
        elif is_exclusion(shard):
            yield "excluded"


def _read_commits(folder: Folder, numbers: Sequence[int]) -> list[Commit | str]:
    """Each commit, or what is wrong with it."""

    def read(number: int) -> Commit | str:
        name = numbered(COMMITS, number)
        try:
            return _read_commit(folder, name)
        except FileNotFoundError:
            return f"{folder.join(name)} is a missing commit: the log has a gap."
        except UserError as error:
            return str(error)

    if folder.is_local:
        return list(map(read, numbers))
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(read, numbers))


def _read_commit(folder: Folder, name: str) -> Commit:
    return _parse_commit(folder.join(name), folder.read(name))


def _parse_commit(path: str, content: bytes) -> Commit:
    try:
        return Commit.from_json(unsealed(path, content))
    except (KeyError, TypeError, ValueError):
        raise DamagedError(f"{path} is damaged or was not written by Rondine.") from None


def _not_a_dataset(folder: Folder) -> UserError:
    return UserError(
        f"{folder.path} is not a finished dataset: it has no {MANIFEST}. "
        "Make one with rondine-prepare."
    )
