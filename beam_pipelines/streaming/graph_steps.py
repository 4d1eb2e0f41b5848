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
from more_itertools import constrained_batches

from beam_pipelines.core.base.blocks import deserialize_table, serialize_table
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import appending
from beam_pipelines.core.dataset.appending import Appender, CleanBlock
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import Commit, Counts
from beam_pipelines.core.dataset.dataset import Dataset, ReplacedError
from beam_pipelines.core.dataset.log import Conflict, Log, new_tag
from beam_pipelines.core.dataset.post_files import has_edits
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dataset.writer import Writer
from beam_pipelines.core.dedup import fingerprint
from beam_pipelines.core.dedup.rule import Verdict
from beam_pipelines.core.reading.posts import ReadSettings
from beam_pipelines.core.reading.raw_blocks import to_blocks
from beam_pipelines.streaming.housekeeping import keep_house
from beam_pipelines.streaming.sources.source import NamedRecord

_POSTS_COMPARED_AT_ONCE = 1 << 16
_OWNER = "streaming graph"
_ABANDONED_AFTER_SECONDS = 3600


class Target(NamedTuple):
    """The dataset that the graph adds to, and how.

    It is small enough for a job's graph, since workers load the lexicon and the tokenizer from the
    dataset's files.
    """

    cleaner: Cleaner
    reading: ReadSettings
    author_key: AuthorKey
    horizon_seconds: float


class SerializedBlock(NamedTuple):
    """A `CleanBlock` as Arrow bytes, with a tag that names it."""

    tag: str
    table: bytes
    fingerprints: bytes


class BlockVerdicts(NamedTuple):
    """Which posts of a block are copies, and which commit the block belongs to."""

    block_tag: str
    copies: dict[int, Verdict]  # By row in the block's fingerprints.
    commit_tag: str
    blocks_in_commit: int
    compared_with: int  # The number of the dataset's latest commit when they were compared.


class WrittenBlock(NamedTuple):
    """The files of one block, which wait for their commit."""

    verdicts: BlockVerdicts
    run: Run
    commit: Commit  # The commit that would add this block alone.
    has_edits: bool


def clean(records: Iterable[NamedRecord], target: Target) -> Iterator[SerializedBlock]:
    for raw in to_blocks(records):
        block = appending.clean_block(target.cleaner, raw)
        yield SerializedBlock(
            new_tag(), serialize_table(block.table), serialize_table(block.fingerprints)
        )


def label(block: SerializedBlock, target: Target) -> SerializedBlock:
    # Dataflow runs a worker process on each core.
    table = appending.label_block(target.cleaner, deserialize_table(block.table), threads=1)
    return block._replace(table=serialize_table(table))


def deduplicate(blocks: Iterable[tuple[str, bytes]], target: Target) -> list[BlockVerdicts]:
    """Compares a window's blocks, as (tag, fingerprints), with each other and with the dataset."""
    tables = ((tag, deserialize_table(content)) for tag, content in blocks)
    groups = constrained_batches(
        tables, _POSTS_COMPARED_AT_ONCE, get_len=lambda pair: len(pair[1]), strict=False
    )
    copies_by_block: dict[str, dict[int, Verdict]] = {}
    with _index_lock:
        appender, _ = _appender(target)
        dataset = appender.catch_up()
        kept = None
        for group in groups:
            if kept and dataset.settings.dedup != "none":
                # The previous group's posts stay in the index until the next `catch_up`.
                appender.index.add_posts(new_tag(), fingerprint.to_store(kept), excluded=False)
            by_tag = dict(group)
            posts = pa.concat_tables(by_tag.values())
            copies = appender.find_copies(posts)
            start = 0
            for tag, table in by_tag.items():
                rows = range(start, start + len(table))
                copies_by_block[tag] = {row - start: copies[row] for row in rows if row in copies}
                start = rows.stop
            kept = posts.filter(~np.isin(np.arange(len(posts)), list(copies)))
    commit_tag = new_tag()
    return [
        BlockVerdicts(
            block_tag=tag,
            copies=copies,
            commit_tag=commit_tag,
            blocks_in_commit=len(copies_by_block),
            compared_with=dataset.commit,
        )
        for tag, copies in copies_by_block.items()
    ]


def write(block: SerializedBlock, verdicts: BlockVerdicts, target: Target) -> WrittenBlock:
    """Writes a block's files.

    Each try has a run of its own, so a worker that was given up for dead overwrites nothing.
    """
    tables = CleanBlock(deserialize_table(block.table), deserialize_table(block.fingerprints))
    run = Run(target.cleaner.preprocessing, new_tag(), _OWNER)
    run.claim()
    try:
        commit = appending.write_block(
            run, target.cleaner, tables, verdicts.copies, author_key=target.author_key
        )
    except Exception:
        with contextlib.suppress(OSError):
            run.clean_up(())
        raise
    return WrittenBlock(verdicts._replace(copies={}), run, commit, has_edits(tables.table))


def commit(written: Sequence[WrittenBlock], target: Target) -> Counts | None:
    """Commits a window's blocks together, and returns the counts that this call added.

    Returns None if another writer has cancelled one of their runs, so that the files are gone.
    """
    verdicts, additions = written[0].verdicts, [block.commit for block in written]
    whole = replace(
        additions[0],
        tag=verdicts.commit_tag,
        counts=Counts.total(each.counts for each in additions),
        author_key=next(filter(None, (each.author_key for each in additions)), None),
        shards=tuple(shard for each in additions for shard in each.shards),
    )
    with _writer_lock:
        committer = _committer(target)
        counts = committer.add(whole, [block.run for block in written], verdicts.compared_with)
        committer.end_runs(written)
        # Notices can wait, but until an edit is applied the dataset has its post twice.
        if counts is not None and any(block.has_edits for block in written):
            keep_house(committer.writer)
    return counts


def commit_alone(block: SerializedBlock, verdicts: BlockVerdicts, target: Target) -> Counts:
    """Writes and commits a block again, after its files were lost before their commit."""
    while True:
        written = write(block, verdicts._replace(commit_tag=block.tag), target)
        counts = commit([written], target)
        if counts is not None:
            return counts


@dataclass
class _Committer:
    """Commits the runs that other workers wrote, and cleans up after them."""

    writer: Writer
    last_sweep: float = field(default_factory=time.time)

    def add(self, commit: Commit, runs: list[Run], compared_with: int) -> Counts | None:
        """Commits unless an earlier try did. Returns None if the runs' files have been lost."""
        are_listed = all(run.read_stored() for run in runs)
        now = self.writer.log.refresh()
        if commit.tag in now.tags:
            return Counts()
        if not are_listed:
            # A run's list is deleted once it is cancelled or committed. On a disk, any writer may
            # also have taken it for dead, since it holds no lock.
            is_lost = now.folder.is_local or any(run.tag in now.cancelled for run in runs)
            return None if is_lost else Counts()
        try:
            return appending.commit_streamed(
                self.writer, commit, replace(now, commit=compared_with), *runs
            )
        except Conflict:
            if any(run.tag in self.writer.log.refresh().cancelled for run in runs):
                return None
            raise

    def end_runs(self, written: Sequence[WrittenBlock]) -> None:
        """Cleans up after these runs, and now and then after those of dead workers."""
        log, live = self.writer.log, self.writer.dataset.paths
        for block in written:
            if live.issuperset(shard.path for shard in block.commit.shards):
                block.run.forget()
            else:
                log.clean_up(block.run.read_stored() or block.run)
        before = time.time() - _ABANDONED_AFTER_SECONDS
        if before > self.last_sweep:
            log.sweep(cancel_if=lambda run: run.owner == _OWNER and run.started < before)
            self.last_sweep = time.time()


# A worker's threads share one index and one writer, which read each commit once.
_index_lock, _writer_lock = threading.Lock(), threading.Lock()


@functools.lru_cache(maxsize=1)
def _appender(target: Target) -> tuple[Appender, tempfile.TemporaryDirectory]:
    """Returns this worker's appender, and the folder of its index, which must be kept alive."""
    folder = tempfile.TemporaryDirectory(prefix="rondine-")
    return Appender(_writer(target), f"{folder.name}/index.sqlite", target.horizon_seconds), folder


@functools.lru_cache(maxsize=1)
def _committer(target: Target) -> _Committer:
    return _Committer(_writer(target))


def _writer(target: Target) -> Writer:
    """Returns a writer without the checks of `Writer.open`, which were made at submission."""
    dataset = Dataset.read(target.cleaner.preprocessing)
    if dataset.id != target.cleaner.version:
        raise ReplacedError(
            f"The dataset in {dataset.folder.path} has been replaced or moved away."
        )
    return Writer(Log(dataset.folder, dataset), target.cleaner)
