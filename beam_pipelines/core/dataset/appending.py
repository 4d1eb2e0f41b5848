"""Adds a stream's blocks to a dataset: each is cleaned, labelled, deduplicated and committed.

`Appender.add` does these steps in one process. The Dataflow graph calls the same functions, and
cleans, labels and writes on many workers.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import admission, post_files
from beam_pipelines.core.dataset.amending import MADE_FROM, WITHOUT_ROWS
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import Commit, Counts, Shard
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.increment_files import IncrementWriter
from beam_pipelines.core.dataset.labelling import labels_of
from beam_pipelines.core.dataset.log import SPLITS
from beam_pipelines.core.dataset.report.report import splits_yaml
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dataset.sources import SourceEntry, has_file_content
from beam_pipelines.core.dataset.writer import Writer, make_add_commit
from beam_pipelines.core.dedup import fingerprint, verdicts
from beam_pipelines.core.dedup.index import FingerprintIndex
from beam_pipelines.core.dedup.rule import Verdict

# A removal may rewrite any number of files. A batch waits this long for the index to follow it.
_SECONDS_FOR_AMENDED_FILES = 0.25


class CleanBlock(NamedTuple):
    """A normalized and filtered block, with the fingerprints of its kept posts."""

    table: pa.Table
    fingerprints: pa.Table


def clean_block(cleaner: Cleaner, raw: pa.Table) -> CleanBlock:
    table = cleaner.clean(raw)
    return CleanBlock(table, cleaner.fingerprints(table))


def label_block(cleaner: Cleaner, table: pa.Table, threads: int | None = None) -> pa.Table:
    """Appends the answers of the dataset's classifier, if it has one, to a clean block."""
    if not cleaner.settings.classifier:
        return table
    return post_files.with_labels(table, labels_of(table, cleaner, threads), cleaner.settings)


def write_block(
    run: Run,
    cleaner: Cleaner,
    block: CleanBlock,
    copies: Mapping[int, Verdict],
    *,
    author_key: AuthorKey | None,
    consumed: Sequence[SourceEntry] = (),
    receipts: Sequence[str] = (),
) -> Commit:
    """Writes a block with the verdicts on its `copies`, and returns the commit that adds them."""
    table = verdicts.apply(block.table, block.fingerprints, copies)
    key = author_key if post_files.has_authors(table) else None
    is_from_files = any(map(has_file_content, consumed))
    files = IncrementWriter(cleaner, run.output, key, is_from_files=is_from_files)
    result = files.write_single_block(table, block.fingerprints)
    if receipts:
        lines = "\n".join([*receipts, ""]).encode()
        result.shards.append(run.output.write("messages", 0, lines, len(receipts)))
    return make_add_commit(run, result, consumed, key)


def commit_streamed(writer: Writer, commit: Commit, planned_on: Dataset, *runs: Run) -> Counts:
    """Commits as `Writer.add` does, and stamps the time from which a stream's horizon counts."""
    splits_before = splits_yaml(writer.dataset)
    commit = replace(commit, streamed_at=round(time.time(), 3))
    counts = writer.add(runs[0], commit, planned_on, *runs[1:])
    splits_now = splits_yaml(writer.dataset)
    if splits_now != splits_before:
        writer.log.folder.write(SPLITS, splits_now)
    return counts


class Appender:
    """Adds blocks one at a time, with an index of the dataset's fingerprints and messages.

    The index is only a cache. It forgets streamed posts after `horizon` seconds. Indexing a large
    dataset takes minutes, so `check_time` is called before each file, and may raise to end it.
    """

    def __init__(
        self,
        writer: Writer,
        index: Path | str,
        horizon: float = math.inf,
        check_time: Callable[[], None] = lambda: None,
    ) -> None:
        dataset = writer.dataset
        identity = f"{dataset.id} {fingerprint.RULE_VERSION} {horizon:f}"
        self.writer, self._horizon, self._check_time = writer, horizon, check_time
        self.index = FingerprintIndex.open(index, dataset.settings.dedup, identity)
        self._latest_counts = Counts()
        self._indexed_commit = -1
        self.is_behind = False  # True while the index has yet to follow a removal.
        self.labelling_seconds = math.inf  # How long the latest block took to label.

    def close(self) -> None:
        self.index.close()

    def catch_up(self, in_full: bool = True) -> Dataset:
        """Brings the index up to the latest commit, whoever made it.

        Unless `in_full`, it may keep removed posts for now. A post that is then dropped as the copy
        of one takes its place at the next removal.
        """
        deadline = math.inf if in_full else time.monotonic() + _SECONDS_FOR_AMENDED_FILES
        dataset = self.writer.log.refresh()
        return dataset.read_consistently(partial(self._update_index, deadline=deadline))

    def add(
        self,
        tag: str,
        raw: pa.Table,
        consumed: Sequence[SourceEntry] = (),
        receipts: Sequence[str] = (),
        planned_on: Dataset | None = None,
    ) -> Counts:
        """Commits a raw block, and returns its counts.

        After a failure, call it again with the same `tag`.

        `consumed` says how far the block's sources have been read, continuing from what
        `planned_on` said of them. `receipts` name the messages that it came from, so that a repeat
        is recognized.
        """
        writer, cleaner = self.writer, self.writer.cleaner
        # A file's half-written post may just have left, and the whole one must not go as its copy.
        dataset = self.catch_up(in_full=any(map(has_file_content, consumed)))
        if tag in dataset.tags:
            return self._latest_counts
        admission.check_sources(consumed, planned_on or dataset, dataset)
        if self.index.known_receipts(receipts):
            raise admission.messages_conflict(dataset.folder)
        block = clean_block(cleaner, raw)
        started = time.perf_counter()
        block = block._replace(table=label_block(cleaner, block.table))
        self.labelling_seconds = time.perf_counter() - started
        copies = self.find_copies(block.fingerprints)
        key = AuthorKey.load(dataset.author_key) if post_files.has_authors(raw) else None
        with writer.log.run() as run:
            commit = write_block(
                run, cleaner, block, copies, author_key=key, consumed=consumed, receipts=receipts
            )
            # A retry returns these counts if the commit succeeds but its answer is lost.
            self._latest_counts = commit.counts
            self._latest_counts = commit_streamed(writer, replace(commit, tag=tag), dataset, run)
        return self._latest_counts

    def find_copies(self, fingerprints: pa.Table) -> dict[int, Verdict]:
        """Returns the posts that are copies of each other or of indexed ones, by their row."""
        return verdicts.find_duplicates(
            fingerprints, self.index, self.writer.dataset.settings.dedup
        )

    def _update_index(self, dataset: Dataset, deadline: float) -> Dataset:
        """Adds the dataset's new files to the index, and removes those replaced or expired."""
        now, indexed = time.time(), self.index.files()
        wanted, new, amended = set(), list[Shard](), list[Shard]()
        for increment in dataset.increments:
            # Only streamed posts expire. What prepare wrote stays in the index.
            if increment.streamed_at and increment.streamed_at + self._horizon <= now:
                continue
            for shard in increment.shards:
                if shard.kind in ("fingerprints", "messages"):
                    wanted.add(shard.path)
                    if shard.path not in indexed:
                        is_new = increment.number > self._indexed_commit or shard.kind == "messages"
                        (new if is_new else amended).append(shard)
        for shard in new:
            self._index_file(dataset, shard, indexed)
        self._indexed_commit = dataset.commit
        self.is_behind = bool(amended)
        for shard in amended:
            self._index_file(dataset, shard, indexed)
            if time.monotonic() > deadline:  # The old files stand in for the others meanwhile.
                return dataset
        self.index.remove_files(indexed - wanted)
        if amended:
            self.index.wipe_journal()
        self.is_behind = False
        return dataset

    def _index_file(self, dataset: Dataset, shard: Shard, indexed: set[str]) -> None:
        """Adds a file to the index, in place of the `indexed` one that it was made from, if any."""
        self._check_time()
        if shard.kind == "messages":
            self.index.add_receipts(shard.path, dataset.read_shard(shard).decode().splitlines())
            return
        table = post_files.read_parquet(dataset.folder, shard)
        metadata = table.schema.metadata or {}
        if (made_from := metadata.get(MADE_FROM, b"").decode()) in indexed:
            self.index.shrink_file(
                made_from, shard.path, [*map(int, metadata[WITHOUT_ROWS].split())]
            )
            indexed.remove(made_from)
        else:
            self.index.add_posts(shard.path, table, post_files.is_exclusion(shard))
