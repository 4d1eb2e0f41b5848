"""Writes the files of an increment: its blocks, bans and records."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core import encoding
from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import Counts, Shard, write_shard
from beam_pipelines.core.dataset.key_index import index_bytes
from beam_pipelines.core.dataset.labelling import count_classes
from beam_pipelines.core.dataset.post_files import RunFiles
from beam_pipelines.core.dataset.removal.bans import bans_from_block
from beam_pipelines.core.dataset.report.statistics import Statistics
from beam_pipelines.core.dataset.stored_blocks import StoredBlock
from beam_pipelines.core.dedup import fingerprint
from beam_pipelines.core.settings import Settings


@dataclass(frozen=True)
class WriteResult:
    """The files that a step wrote, with their counts. Counts are data, not Beam metrics."""

    shards: list[Shard] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    statistics: Statistics = field(default_factory=Statistics)
    # The segments that were sent to shards, less those written. The sum over a run must be 0.
    pending_segments: int = 0

    @classmethod
    def total(cls, results: Iterable[Self]) -> Self:
        results = list(results)
        shards = (shard for result in results for shard in result.shards)
        return cls(
            sorted(shards, key=lambda shard: shard.path),
            Counts.total(result.counts for result in results),
            Statistics.total(result.statistics for result in results),
            sum(result.pending_segments for result in results),
        )

    def finish(self, output: RunFiles, number: int = 0) -> tuple[Shard, ...]:
        """Writes the statistics to a file, and returns all the files, with that one last."""
        statistics = output.write("statistics", number, self.statistics.to_bytes(), rows=0)
        return (*self.shards, statistics)


@dataclass(frozen=True)
class IncrementWriter:
    """Holds what a worker needs to write an increment. The tokenizer is loaded from files."""

    cleaner: Cleaner
    output: RunFiles
    author_key: AuthorKey | None = None
    eval_below: int | None = None  # This and the numbers of shards are as in `RecordEncoder`.
    train_shards: int = 1
    eval_shards: int = 1
    first_shard: int = 0  # The number of the first record file that `write_shard` writes.
    is_from_files: bool = True  # False for messages, of which the source keeps no copy.

    def write_single_block(self, block: pa.Table, fingerprints: pa.Table) -> WriteResult:
        """Writes every file of an increment that consists of one deduplicated block."""
        characters = int(encoding.text_lengths(blocks.kept_records(block)).sum())
        train_characters = round(characters * (1 - self.cleaner.settings.eval_fraction))
        result, segments = self.write_block(0, block, fingerprints, train_characters)
        return WriteResult.total([result, *self.write_shards(segments)])

    def write_block(
        self, number: int, block: pa.Table, fingerprints: pa.Table | None, train_characters: int
    ) -> tuple[WriteResult, pa.Table]:
        """Writes a deduplicated block, and also returns its segments for `write_shard`.

        In running text, `train_characters` of the block come before the held-out end.
        """
        encoder = self.encoder
        block, ids = encoder.tokenize(post_files.with_hashed_names(block, self.author_key))
        if fingerprints is not None:
            fingerprints = encoding.fingerprints_of_kept(block, fingerprints)
        posts = encoder.split(blocks.kept_records(block), fingerprints, train_characters)

        settings = self.cleaner.settings
        corpus = post_files.to_corpus(posts, settings)
        rejects = post_files.to_rejects(block, self.is_from_files, self.author_key)
        stored = StoredBlock(corpus, fingerprints, post_files.to_copies(block, settings), rejects)
        encoded, segments = self.encode_corpus(number, corpus, ids)
        raw_statistics = WriteResult(statistics=Statistics.of_raw_posts(posts))
        results = [self.write_stored(number, stored), encoded, raw_statistics]
        if len(bans := bans_from_block(block)):
            results.append(WriteResult([self.output.write_table("removed", number, bans)]))
        return WriteResult.total(results), segments

    def write_stored(self, number: int, block: StoredBlock) -> WriteResult:
        """Writes a block's corpus, fingerprints, copies, labels, rejects and index."""
        output, settings = self.output, self.cleaner.settings
        corpus, fingerprints = block.corpus, block.fingerprints
        if not (len(corpus) or block.rejects):
            return WriteResult()
        # The other files follow the order in which the corpus is read back.
        order = np.argsort(pc.equal(corpus["split"], "eval").to_numpy(), kind="stable")
        corpus = corpus.take(order)
        label_columns = post_files.label_schema(settings).names
        shards = output.write_corpus(number, corpus.drop_columns(label_columns))
        fingerprints = fingerprints.take(order) if fingerprints and len(corpus) else None
        if settings.dedup != "none" and len(corpus):
            fingerprints = fingerprints or self.cleaner.fingerprints(blocks.as_kept(corpus))
            shards.append(
                output.write_table("fingerprints", number, fingerprint.to_store(fingerprints))
            )
        block = replace(block, corpus=corpus, fingerprints=fingerprints)
        if len(block.copies):
            copies = block.copies.drop_columns(label_columns)
            shards.append(output.write_table("copies", number, copies))
        if settings.classifier and len(labels := block.labels(settings)):
            shards.append(output.write_table("labels", number, labels))
        if block.rejects:
            shards.append(output.write_rejects(number, block.rejects))
        shards.append(output.write("index", number, block.index(self.cleaner), rows=0))
        return WriteResult(shards, counts_of(block, settings), Statistics.of_rejects(block.rejects))

    def encode_corpus(
        self, number: int, corpus: pa.Table, ids: Sequences | None = None, with_records: bool = True
    ) -> tuple[WriteResult, pa.Table]:
        """Counts the tokens of posts, and returns their segments for `write_shard`.

        Running text has no segments, and its records are written here.
        """
        if not len(corpus):
            return WriteResult(), encoding.no_segments()
        encoded = self.encoder.encode(number, corpus, ids, with_records)
        kept = post_files.kept_columns(self.cleaner.settings)
        result = WriteResult(
            counts=Counts(changed=encoded.changed),
            statistics=Statistics.of_corpus(corpus, encoded.ids, kept),
            pending_segments=len(encoded.segments),
        )
        records = map(self.write_records, encoded.shards)
        return WriteResult.total([result, *records]), encoded.segments

    def write_shards(self, segments: pa.Table) -> Iterator[WriteResult]:
        """Groups segments by partition in this process, and writes each partition's records."""
        for partition in segments["partition"].unique().to_pylist():
            yield self.write_shard(partition, segments.filter(pc.field("partition") == partition))

    def write_shard(self, partition: int, segments: pa.Table) -> WriteResult:
        """Writes one record file from all the segments of a partition."""
        shard = self.encoder.shard(partition, segments)
        result = self.write_records(shard._replace(number=self.first_shard + shard.number))
        return replace(result, pending_segments=-len(segments))

    @property
    def encoder(self) -> encoding.RecordEncoder:
        return encoding.RecordEncoder(
            self.cleaner.settings,
            self.cleaner.tokenizer,
            eval_below=self.eval_below,
            train_shards=self.train_shards,
            eval_shards=self.eval_shards,
        )

    def write_records(self, records: encoding.RecordShard) -> WriteResult:
        """Writes one record file and, for packed rows, its index."""
        rows_by_length = np.zeros(self.cleaner.settings.records.max_seq_length + 1, np.int64)
        entries = []

        def parts() -> Iterator[tuple[bytes, int, int]]:
            for content, row_lengths, segments in records.batches:
                if segments:
                    probes, rows = segments
                    entries.append((probes, rows + rows_by_length.sum()))
                rows_by_length[:] += np.bincount(row_lengths, minlength=len(rows_by_length))
                yield content, len(row_lengths), int(row_lengths.sum())

        output, split, number = self.output, records.split, records.number
        shards = [write_shard(output.folder, output.name(split, number), parts())]
        if entries:
            shards.append(output.write(f"{split} index", number, index_bytes(entries), rows=0))
        return WriteResult(shards, statistics=Statistics(fills=rows_by_length))


def counts_of(block: StoredBlock, settings: Settings) -> Counts:
    return Counts(
        read=len(block.corpus) + len(block.rejects),
        kept=len(block.corpus),
        dropped=Counter(reject["reason"] for reject in block.rejects),
        labels=count_classes(block.labels(settings).drop_columns("id")),
    )
