"""What each step of the streaming graph does, as plain functions. Any of them may be run twice."""

import contextlib
import functools
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base.blocks import from_arrow, to_arrow
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.appending import Appender, add_streamed
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import Commit, Counts
from beam_pipelines.core.dataset.dataset import Dataset, Replaced
from beam_pipelines.core.dataset.log import Conflict, Log, new_tag
from beam_pipelines.core.dataset.record_files import RecordWriter
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dataset.writer import Writer, addition
from beam_pipelines.core.dedup import fingerprint, verdicts
from beam_pipelines.core.dedup.verdicts import Verdict
from beam_pipelines.core.reading.posts import ReadSettings
from beam_pipelines.core.reading.raw_blocks import to_blocks
from beam_pipelines.streaming.sources.source import Record

_POSTS_JUDGED_AT_ONCE = 1 << 16
_OWNER = "streaming graph"
_ABANDONED_AFTER_SECONDS = 3600


class Target(NamedTuple):
    """Small enough for a job graph: lexicon and tokenizer reach workers as the dataset's files."""

    cleaner: Cleaner
    reading: ReadSettings
    author_key: AuthorKey
    horizon_seconds: float


class Block(NamedTuple):
    tag: str
    table: bytes
    fingerprints: bytes


class Ruling(NamedTuple):
    """Which posts of a block go, and the commit that the block belongs to."""

    block: str
    verdicts: dict[int, Verdict]
    commit: str
    blocks: int  # In that commit.
    compared_with: int  # The dataset's latest commit when they were judged.


class Part(NamedTuple):
    """The files of one block."""

    ruling: Ruling
    run: Run
    addition: Commit


def clean(records: Iterable[Record], target: Target) -> Iterator[Block]:
    for raw in to_blocks(records):
        table = target.cleaner.clean(raw)
        yield Block(new_tag(), to_arrow(table), to_arrow(target.cleaner.fingerprints(table)))


def judge(blocks: Iterable[tuple[str, bytes]], target: Target) -> list[Ruling]:
    """Compares the fingerprints of a window's blocks with each other and with the dataset."""
    found: dict[str, dict[int, Verdict]] = {}
    with _lock_of_the_index:
        appender, _ = _indexed(target)
        dataset, index = appender.catch_up(), appender.index
        kept = None
        for group in _groups(blocks):
            if kept and dataset.settings.dedup != "none":  # The next `catch_up` lets them go.
                index.hold(new_tag(), fingerprint.to_store(kept), excluded=False)
            posts = pa.concat_tables(group.values())
            drops, first = verdicts.judge(posts, index, dataset.settings.dedup), 0
            for tag, table in group.items():
                places = range(first, first := first + len(table))
                found[tag] = {n - places.start: drops[n] for n in places if n in drops}
            kept = posts.filter(~np.isin(np.arange(len(posts)), list(drops)))
    tag = new_tag()
    return [Ruling(block, own, tag, len(found), dataset.commit) for block, own in found.items()]


def write(block: Block, ruling: Ruling, target: Target) -> Part:
    """Each try has a run of its own, so a worker that was given up for dead overwrites nothing."""
    fingerprints = from_arrow(block.fingerprints)
    table = verdicts.apply(from_arrow(block.table), fingerprints, ruling.verdicts)
    key = target.author_key if post_files.has_authors(table) else None
    run = Run(target.cleaner.preprocessing, new_tag(), _OWNER)
    run.claim()
    try:
        files = RecordWriter(target.cleaner, run.output, key, has_other_copy=False)
        commit = addition(run, files.write_alone(table, fingerprints), author_key=key)
    except Exception:
        with contextlib.suppress(OSError):
            run.clean_up(())
        raise
    return Part(ruling._replace(verdicts={}), run, commit)


def commit(parts: Sequence[Part], target: Target) -> Counts | None:
    """What this call added; None if another writer has cancelled a run, and the files are gone."""
    ruling, additions = parts[0].ruling, [part.addition for part in parts]
    whole = replace(
        additions[0],
        tag=ruling.commit,
        counts=Counts.total(each.counts for each in additions),
        author_key=next(filter(None, (each.author_key for each in additions)), None),
        shards=tuple(shard for each in additions for shard in each.shards),
    )
    with _lock_of_the_writer:
        committer = _committer(target)
        counts = committer.add(whole, [part.run for part in parts], ruling.compared_with)
        committer.end_runs(parts)
    return counts


def commit_alone(block: Block, ruling: Ruling, target: Target) -> Counts:
    """For a block whose files were lost before their commit."""
    while True:
        part = write(block, ruling._replace(commit=block.tag), target)
        if (counts := commit([part], target)) is not None:
            return counts


@dataclass
class _Committer:
    writer: Writer
    swept: float = field(default_factory=time.time)

    def add(self, commit: Commit, runs: list[Run], compared_with: int) -> Counts | None:
        are_listed = all(run.as_stored() for run in runs)
        now = self.writer.log.refresh()
        if commit.tag in now.tags:
            return Counts()
        if not are_listed:
            # A list goes when its run is cancelled or committed, or on a disk when it has no lock.
            is_lost = now.folder.is_local or any(run.tag in now.cancelled for run in runs)
            return None if is_lost else Counts()
        try:
            return add_streamed(self.writer, commit, replace(now, commit=compared_with), *runs)
        except Conflict:
            if any(run.tag in self.writer.log.refresh().cancelled for run in runs):
                return None
            raise

    def end_runs(self, parts: Sequence[Part]) -> None:
        log, live = self.writer.log, self.writer.dataset.paths
        for part in parts:
            if live.issuperset(shard.path for shard in part.addition.shards):
                part.run.forget()
            else:
                log.clean_up(part.run.as_stored() or part.run)
        if (before := time.time() - _ABANDONED_AFTER_SECONDS) > self.swept:
            log.sweep(also=lambda run: run.owner == _OWNER and run.started < before)
            self.swept = time.time()


# A worker's threads share one index and one writer, which read each commit once.
_lock_of_the_index, _lock_of_the_writer = threading.Lock(), threading.Lock()


@functools.lru_cache(maxsize=1)
def _indexed(target: Target) -> tuple[Appender, tempfile.TemporaryDirectory]:
    folder = tempfile.TemporaryDirectory(prefix="rondine-")
    return Appender(_writer(target), f"{folder.name}/index.sqlite", target.horizon_seconds), folder


@functools.lru_cache(maxsize=1)
def _committer(target: Target) -> _Committer:
    return _Committer(_writer(target))


def _writer(target: Target) -> Writer:
    """Whoever submitted the job has made the checks of `Writer.open`."""
    dataset = Dataset.read(target.cleaner.preprocessing)
    if dataset.id != target.cleaner.version:
        raise Replaced(f"The dataset in {dataset.folder.path} has been replaced or moved away.")
    return Writer(Log(dataset.folder, dataset), target.cleaner)


def _groups(blocks: Iterable[tuple[str, bytes]]) -> Iterator[dict[str, pa.Table]]:
    group: dict[str, pa.Table] = {}
    for tag, content in blocks:
        group[tag] = from_arrow(content)
        if sum(map(len, group.values())) >= _POSTS_JUDGED_AT_ONCE:
            yield group
            group = {}
    if group:
        yield group
