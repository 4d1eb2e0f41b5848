"""Adds one block after another to a dataset, each as a commit: what a stream does."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from beam_pipelines.core.dataset import admission, post_files
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import Commit, Counts, Shard, Source
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import SPLITS
from beam_pipelines.core.dataset.record_files import RecordWriter
from beam_pipelines.core.dataset.report.report import splits
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dataset.writer import Writer, addition
from beam_pipelines.core.dedup import fingerprint, verdicts
from beam_pipelines.core.dedup.index import Index


def add_streamed(writer: Writer, commit: Commit, planned_on: Dataset, *runs: Run) -> Counts:
    """As `Writer.add`, with the time from which the horizon counts."""
    before, commit = splits(writer.dataset), replace(commit, streamed_at=round(time.time(), 3))
    counts = writer.add(runs[0], commit, planned_on, *runs[1:])
    if (now := splits(writer.dataset)) != before:
        writer.log.folder.write(SPLITS, now)
    return counts


class Appender:
    """Its index is only a cache of the dataset's fingerprints and messages."""

    def __init__(self, writer: Writer, index: Path | str, horizon: float = math.inf) -> None:
        dataset = writer.dataset
        identity = f"{dataset.id} {fingerprint.RULE_VERSION} {horizon:f}"
        self.writer, self._horizon = writer, horizon
        self.index = Index.open(index, dataset.settings.dedup, identity)
        self._counts = Counts()  # Of the latest block.

    def close(self) -> None:
        self.index.close()

    def catch_up(self) -> Dataset:
        """Brings the index up to the latest commit, whoever made it."""
        return self.writer.log.refresh().consistently(self._take_in)

    def add(
        self,
        tag: str,
        raw: pa.Table,
        consumed: Sequence[Source] = (),
        receipts: Sequence[str] = (),
        planned_on: Dataset | None = None,
    ) -> Counts:
        """Commits a raw block. After a fault, call it again with the same `tag`.

        `consumed` says how far its sources have been read, going by what `planned_on` said of
        them. `receipts` name the messages that it came from, so that a repeat is known.
        """
        writer, cleaner = self.writer, self.writer.cleaner
        dataset = self.catch_up()
        if tag in dataset.tags:
            return self._counts
        admission.check_sources(consumed, planned_on or dataset, dataset)
        if self.index.committed(receipts):
            raise admission.same_messages(dataset.folder)
        block = cleaner.clean(raw)
        fingerprints = cleaner.fingerprints(block)
        found = verdicts.judge(fingerprints, self.index, dataset.settings.dedup)
        key = AuthorKey.load(dataset.author_key) if post_files.has_authors(block) else None
        from_files = any("content" in source for source in consumed)
        with writer.log.run() as run:
            files = RecordWriter(cleaner, run.output, key, has_other_copy=from_files)
            written = files.write_alone(verdicts.apply(block, fingerprints, found), fingerprints)
            if receipts:
                lines = "\n".join([*receipts, ""]).encode()
                written.shards.append(run.output.write("messages", 0, lines, len(receipts)))
            commit = replace(addition(run, written, consumed, key), tag=tag)
            self._counts = written.counts
            self._counts = add_streamed(writer, commit, dataset, run)
        return self._counts

    def _take_in(self, dataset: Dataset) -> Dataset:
        now, wanted = time.time(), dict[str, Shard]()
        for increment in dataset.increments:
            # What prepare wrote is never forgotten.
            expires = (increment.streamed_at or math.inf) + self._horizon
            for shard in increment.shards if expires > now else ():
                if shard.kind in ("fingerprints", "messages"):
                    wanted[shard.path] = shard
        held = self.index.files()
        self.index.release(held - wanted.keys())
        for shard in (wanted[path] for path in wanted if path not in held):
            if shard.kind == "messages":
                receipts = dataset.read_shard(shard).decode().splitlines()
                self.index.hold_receipts(shard.path, receipts)
            else:
                table = post_files.read_parquet(dataset.folder, shard)
                self.index.hold(shard.path, table, post_files.is_exclusion(shard))
        return dataset
