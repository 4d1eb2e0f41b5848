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
    CLASSIFIER,
    COMMITS,
    FORMAT_VERSION,
    MANIFEST,
    WORK,
    Amendment,
    Commit,
    Counts,
    DamagedError,
    DatasetHeader,
    Shard,
    check_shard,
    convert,
    numbered_name,
    numbers_in,
    parse_checksummed_json,
    read_shard,
    to_checksummed_json,
)
from beam_pipelines.core.dataset.post_files import is_exclusion
from beam_pipelines.core.dataset.publishing import Publication, is_published
from beam_pipelines.core.dataset.sources import SourceEntry, name_of
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.settings import Settings
from beam_pipelines.errors import UserError

ResultT = TypeVar("ResultT")

_TAGS_REMEMBERED = 1000
_PARALLEL_REQUESTS = 8
_NOT_IN_CHECKPOINTS = {"in_checkpoints": False}  # The metadata of such a field of `Dataset`.


class ReplacedError(UserError):
    """The dataset has been moved away, or another one has taken its folder."""


@dataclass(frozen=True)
class Increment:
    """The files that one commit added, as later commits have amended them, and their counts."""

    number: int  # The number of that commit.
    shards: tuple[Shard, ...]
    counts: Counts
    arrived: int = 0  # The last commit that brought new posts to it. A rebuild brings none.
    streamed_at: float | None = None
    copy_rule: int = 0

    @property
    def is_rebuilt(self) -> bool:
        return self.arrived < self.number

    @property
    def paths(self) -> set[str]:
        return {shard.path for shard in self.shards}

    def of_kind(self, kind: str) -> list[Shard]:
        return [shard for shard in self.shards if shard.kind == kind]

    def amended(self, amendment: Amendment, commit: int) -> Self:
        removed = set(amendment.removes)
        kept = (shard for shard in self.shards if shard.path not in removed)
        return replace(
            self,
            shards=(*kept, *_listed_by(commit, amendment.shards)),
            counts=Counts.total([self.counts, amendment.counts]),
        )


@dataclass(frozen=True)
class Dataset:
    """An immutable view of a dataset after some commit. `latest` returns a newer one."""

    folder: Folder = field(metadata=_NOT_IN_CHECKPOINTS)
    id: str  # Only --overwrite changes it.
    header: DatasetHeader
    started: int  # The number of the commit that is its manifest.
    commit: int  # The number of the latest commit that has been applied.
    version: int = FORMAT_VERSION  # The format of its start, and so of its data files.
    increments: tuple[Increment, ...] = ()
    sources: dict[str, SourceEntry] = field(default_factory=dict)  # The latest entry of each.
    rows_added: int = 0  # Training rows, not counting those that a rebuild wrote again.
    rebuilt_at: int = 0  # The number of the latest commit that replaced files.
    # The removals that are yet to be applied, "removed" or "excluded", with the commit of each.
    due: dict[str, int] = field(default_factory=dict)
    settled: int = 0  # The removals that were due at this commit are done.
    author_key: str | None = None
    tags: tuple[str, ...] = ()  # The tags of the latest commits.
    cancelled: tuple[str, ...] = ()  # The tags of the runs that may no longer commit.
    # What the latest commit changes in the published folders. Only this one can be unfinished.
    publication: Publication = field(default_factory=Publication)
    # The manifest's size and times when this was read, which show whether it has been replaced.
    stamp: FileInfo | None = field(default=None, metadata=_NOT_IN_CHECKPOINTS)
    # The folder in which the manifest and the header's files wait to be moved into place.
    staged: Folder | None = field(default=None, metadata=_NOT_IN_CHECKPOINTS)
    # This is set for as long as the dataset is in an older format.
    legacy_log: format_1.LegacyLog | None = field(default=None, metadata=_NOT_IN_CHECKPOINTS)

    @staticmethod
    def exists(folder: Folder) -> bool:
        # The first commit is deleted once the manifest is there, so it must be looked for first.
        return folder.exists(numbered_name(COMMITS, 0)) or folder.exists(MANIFEST)

    @classmethod
    def read(cls, folder: Folder, faults: list[str] | None = None) -> Self:
        """Reads the dataset in a folder, as of its latest commit.

        A commit that cannot be read raises DamagedError. If a list of `faults` is given, it is
        noted there and skipped instead.
        """
        while True:
            stamp = files.info(folder.join(MANIFEST))
            log_faults: list[str] = []
            dataset = cls._replay(folder, stamp, log_faults, use_checkpoint=faults is None)
            if files.info(folder.join(MANIFEST)) == stamp:  # Otherwise it was just overwritten.
                break
        if dataset is None or (log_faults and faults is None):
            raise DamagedError(log_faults[0]) if log_faults else _not_a_dataset(folder)
        if faults is not None:
            faults += log_faults
        return replace(dataset, stamp=stamp)

    def latest(self) -> Self:
        """Returns the dataset as it is now, or this very object if nothing has changed.

        It reads only the new commits, and lists no folder.
        """
        commits: list[Commit] = []
        with contextlib.suppress(FileNotFoundError):
            while True:
                name = numbered_name(COMMITS, self.commit + len(commits) + 1)
                commits.append(_read_commit(self.folder, name))
        continues = all(each.dataset == self.id and not each.header for each in commits)
        if continues and files.info(self.folder.join(MANIFEST)) == self.stamp:
            return self._apply(commits) if commits else self
        now = self.read(self.folder) if self.exists(self.folder) else None
        if not now or now.id != self.id or now.commit < self.commit:
            raise ReplacedError(
                f"The dataset in {self.folder.path} has been replaced or moved away."
            )
        return now

    def read_consistently(self, read: Callable[[Self], ResultT]) -> ResultT:
        """Returns `read(dataset)`, and retries on a newer view if a rebuild has deleted a file."""
        dataset = self
        while True:
            try:
                return read(dataset)
            except DamagedError:
                latest = dataset.latest()
                if latest.rebuilt_at == dataset.rebuilt_at:
                    raise
                dataset = latest

    @property
    def settings(self) -> Settings:
        return self.header.settings

    @property
    def counts(self) -> Counts:
        return Counts.total(increment.counts for increment in self.increments)

    @property
    def data_files(self) -> list[Shard]:
        """The files of all its increments."""
        return [shard for increment in self.increments for shard in increment.shards]

    @property
    def paths(self) -> set[str]:
        """The names of all the files that belong to it."""
        paths = {shard.path for shard in (*self.data_files, *self.header.files)}
        if self.legacy_log:
            paths.update(self.legacy_log.names)
        return paths

    def shards(self, kind: str) -> list[Shard]:
        """Returns the files of one kind, such as "train" or "corpus", in a fixed order."""
        return [shard for each in self.increments for shard in each.of_kind(kind)]

    def read_shard(self, shard: Shard) -> bytes:
        """Returns a file's content, also while it is waiting to be moved into place."""
        if self.staged and shard in self.header.files:
            with contextlib.suppress(DamagedError):
                return read_shard(self.staged, shard)
        return read_shard(self.folder, shard)

    def check_shard(self, shard: Shard) -> None:
        """Raises DamagedError if a file is missing or has changed."""
        if self.staged and shard in self.header.files:
            self.read_shard(shard)
        else:
            check_shard(self.folder, shard)

    def locate(self, shard: Shard) -> str:
        """Returns the whole path at which a file lies now, for a reader that needs a path."""
        name = next(filter(self.folder.exists, shard.places), shard.path)
        return self.folder.join(name)

    def preprocessing(self) -> Preprocessing:
        """Loads the preprocessing, after checking its files against their checksums."""
        shards = (shard for shard in self.header.files if shard.kind != CLASSIFIER)
        contents = {shard.path: self.read_shard(shard) for shard in shards}
        preprocessing = Preprocessing.read(_InMemoryFolder(self.folder.path, contents))
        if self.legacy_log:
            self.legacy_log.check_tokenizer(preprocessing)
        return preprocessing

    def check(self) -> None:
        """Checks that every data file is there and has its size, without reading any."""
        self.read_consistently(lambda dataset: check_sizes(dataset.folder, dataset.data_files))

    def to_checkpoint(self) -> bytes:
        return to_checksummed_json({name: getattr(self, name) for name in _checkpoint_fields()})

    @classmethod
    def _from_checkpoint(cls, folder: Folder, name: str) -> Self:
        content = parse_checksummed_json(folder.join(name), folder.read(name))
        state = {key: convert(content[key], kind) for key, kind in _checkpoint_fields().items()}
        return cls(folder, **state)

    @classmethod
    def _replay(
        cls, folder: Folder, stamp: FileInfo | None, faults: list[str], use_checkpoint: bool
    ) -> Self | None:
        """Applies the log's commits to the manifest, and notes in `faults` those that it cannot."""
        dataset = cls._from_manifest(folder, faults) if stamp else None
        if not (stamp or folder.exists(numbered_name(COMMITS, 0))):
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
                faults.append(
                    f"{folder.join(numbered_name(COMMITS, number))} is not of this dataset."
                )
        if dataset is None:
            return None
        last_number = numbers[-1] if numbers else dataset.commit  # A skipped commit counts too.
        return replace(dataset._apply(commits), commit=last_number)

    @classmethod
    def _from_manifest(cls, folder: Folder, faults: list[str]) -> Self | None:
        try:
            content = folder.read(MANIFEST)
            if format_1.is_legacy_manifest(content):
                commit, log = format_1.as_one_commit(folder, content, faults)
                return replace(cls._started_by(folder, commit), version=1, legacy_log=log)
            return cls._started_by(folder, _parse_commit(folder.join(MANIFEST), content))
        except FileNotFoundError:
            return None

    @classmethod
    def _started_by(cls, folder: Folder, commit: Commit) -> Self:
        assert commit.header
        empty = cls(folder, commit.dataset, commit.header, started=commit.number, commit=0)
        return replace(empty._apply([commit]), version=commit.format_version, settled=commit.number)

    def _at_last_checkpoint(self, listed: set[int]) -> Self:
        """Skips to the last checkpoint, unless it is unusable or would hide a missing commit."""
        last = max(numbers_in(self.folder, CHECKPOINTS), default=0)
        if last > self.commit and listed.issuperset(range(self.commit + 1, last + 1)):
            # A checkpoint of an older format lacks some keys.
            with contextlib.suppress(UserError, FileNotFoundError, KeyError):
                stored = self._from_checkpoint(self.folder, numbered_name(CHECKPOINTS, last))
                return stored if (stored.id, stored.started) == (self.id, self.started) else self
        return self

    def _apply(self, commits: Iterable[Commit]) -> Self:
        """Returns the dataset after these further commits."""
        increments = {each.number: each for each in self.increments}
        sources, due, tags = dict(self.sources), dict(self.due), list(self.tags)
        state: dict[str, Any] = vars(self).copy()
        for commit in commits:
            # A replaced increment is absent only where `read` has passed over a commit.
            replaced = [increments.pop(each) for each in commit.replaces if each in increments]
            if commit.shards or replaced or commit.counts.read:
                increments[commit.number] = _new_increment(commit, replaced)
            for amendment in commit.amendments:
                if old := increments.get(amendment.increment):
                    increments[old.number] = old.amended(amendment, commit.number)
            state["publication"] = _publication_of(commit, replaced)
            if commit.operation == "rebuild" or commit.amendments:
                state["rebuilt_at"] = commit.number
            if commit.operation != "rebuild":
                state["rows_added"] += sum(s.rows for s in commit.shards if s.kind == "train")
                due |= dict.fromkeys(_removals_made_due(commit), commit.number)
            if commit.settles is not None:
                due = {kind: since for kind, since in due.items() if since > commit.settles}
                state["settled"] = max(state["settled"], commit.settles)
            sources |= {name_of(entry): entry for entry in commit.consumed}
            tags.append(commit.tag)
            state["commit"] = commit.number
            state["author_key"] = state["author_key"] or commit.author_key
            state["cancelled"] += commit.cancels
        state["increments"] = tuple(increments.values())
        state |= {"sources": sources, "due": due, "tags": tuple(tags[-_TAGS_REMEMBERED:])}
        return type(self)(**state)


def check_sizes(folder: Folder, shards: Sequence[Shard]) -> None:
    """Raises DamagedError if a file is missing or has another size than is listed."""
    listed: dict[str, int] = {}
    if not folder.is_local:  # A listing gives a thousand sizes for one request.
        kinds = {shard.kind for shard in shards}
        found = (file for kind in kinds for file in files.match(folder.join(kind)))
        listed = {file.path.removeprefix(f"{folder.path}/"): file.size for file in found}
    for shard in shards:
        size = listed.get(shard.path)
        if size is None:
            size = next((each for each in map(folder.size, shard.places) if each is not None), None)
        if size != shard.size:
            fault = "missing" if size is None else f"damaged: {size:,} bytes, not {shard.size:,}"
            raise DamagedError(f"{folder.join(shard.path)} is {fault}.")


@dataclass(frozen=True)
class _InMemoryFolder(Folder):
    """A folder whose files have already been read and checked."""

    contents: dict[str, bytes]

    def exists(self, name: str) -> bool:
        return name in self.contents

    def read(self, name: str) -> bytes:
        return self.contents[name]


def _checkpoint_fields() -> dict[str, Any]:
    """Returns the type of each field of `Dataset` that a checkpoint stores."""
    return {
        each.name: each.type for each in fields(Dataset) if each.metadata != _NOT_IN_CHECKPOINTS
    }


def _new_increment(commit: Commit, replaced: Sequence[Increment]) -> Increment:
    """Returns the increment that a commit makes of its files, in place of those `replaced`."""
    arrived = max((old.arrived for old in replaced), default=commit.number)
    # Format 2 did not note when each post was added. This is the latest that it can have been.
    listed_by = commit.number if commit.format_version > 2 else arrived
    return Increment(
        number=commit.number,
        shards=_listed_by(listed_by, commit.shards),
        counts=Counts.total([commit.counts, *(old.counts for old in replaced)]),
        arrived=arrived,
        streamed_at=commit.streamed_at,
        copy_rule=commit.copy_rule,
    )


def _listed_by(commit: int, shards: Iterable[Shard]) -> tuple[Shard, ...]:
    """Notes the commit in each file of posts that no earlier commit has listed."""
    return tuple(
        replace(shard, commit=commit)
        if shard.commit is None and is_published(shard.path)
        else shard
        for shard in shards
    )


def _publication_of(commit: Commit, replaced: Sequence[Increment]) -> Publication:
    removed = [*commit.withdraws, *(path for old in replaced for path in old.paths)]
    listed = list(commit.shards)
    for amendment in commit.amendments:
        removed += amendment.removes
        listed += amendment.shards
    return Publication.of(removed, (shard.path for shard in listed))


def _removals_made_due(commit: Commit) -> Iterator[str]:
    """Yields the kinds of removal that a commit asks for. A start has no posts to remove."""
    if commit.operation != "add":
        return
    for shard in commit.shards:
        if shard.kind == "removed":
            yield "removed"
        elif is_exclusion(shard):
            yield "excluded"


def _read_commits(folder: Folder, numbers: Sequence[int]) -> list[Commit | str]:
    """Returns each commit, or a message that says what is wrong with it."""

    def read(number: int) -> Commit | str:
        name = numbered_name(COMMITS, number)
        try:
            return _read_commit(folder, name)
        except FileNotFoundError:
            return f"{folder.join(name)} is a missing commit: the log has a gap."
        except UserError as error:
            return str(error)

    if folder.is_local:
        return list(map(read, numbers))
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        return list(pool.map(read, numbers))


def _read_commit(folder: Folder, name: str) -> Commit:
    return _parse_commit(folder.join(name), folder.read(name))


def _parse_commit(path: str, content: bytes) -> Commit:
    try:
        return Commit.from_json(parse_checksummed_json(path, content))
    except (KeyError, TypeError, ValueError):
        raise DamagedError(f"{path} is damaged or was not written by Rondine.") from None


def _not_a_dataset(folder: Folder) -> UserError:
    return UserError(
        f"{folder.path} is not a finished dataset: it has no {MANIFEST}. "
        "Make one with rondine-prepare."
    )
