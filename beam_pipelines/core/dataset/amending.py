"""Takes records out of an increment by rewriting only the files that hold them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core import encoding
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.commits import Amendment, Counts, DamagedError, Shard, read_shard
from beam_pipelines.core.dataset.dataset import Increment
from beam_pipelines.core.dataset.increment_files import WriteResult, counts_of
from beam_pipelines.core.dataset.key_index import find_rows, read_index
from beam_pipelines.core.dataset.rebuilding import Drops, Rewriter, revise, samples_without
from beam_pipelines.core.dataset.report.statistics import Statistics
from beam_pipelines.core.dataset.stored_blocks import BlockFiles
from beam_pipelines.core.records import packing
from beam_pipelines.core.records.tfrecords import from_tfrecord, split_records

# The metadata of a fingerprint file that is another one less some rows. With them, a stream
# updates its index without adding the other posts again.
MADE_FROM, WITHOUT_ROWS = b"made_from", b"without_rows"

_NO_TEXT = "…"  # A cluster shows this once its example is gone. Nearly any text sorts before it.


def amend(rewriter: Rewriter, increment: Increment, drops: Drops) -> Amendment:
    """Writes the files that carry out the verdicts in an increment, and returns the change.

    A post can be cut out of a packed row alone. Other layouts join posts, so there the whole
    increment is written again. So are the records of an older format, which have no index.
    """
    old, folder = increment.shards, rewriter.run.folder
    touched = [files for files in BlockFiles.among(old) if drops.of(files.stem)]
    loses_posts = any(min(drops.of(files.stem)) < files.first_copy_row for files in touched)
    records = [shard for shard in old if shard.kind in ("train", "eval")]
    is_indexed = increment.paths.issuperset(map(post_files.record_index_name, records))
    if is_indexed or not loses_posts:
        change = _Change(rewriter, increment)
        try:
            stored = (read_shard(folder, shard) for shard in increment.of_kind("statistics"))
            statistics = Statistics.total(map(Statistics.from_bytes, stored))
            for files in touched:
                change.revise_block(files, drops)
            change.cut_out_of_records()
            return change.finish(statistics)
        except DamagedError:  # If it is a derived file, a rebuild does without it.
            rewriter.run.declare_replaced(s.path for each in change.added for s in each.shards)
    shards, counts = rewriter.rebuild(old, drops, with_records=True)
    removes = tuple(shard.path for shard in old if shard not in shards)
    added = tuple(shard for shard in shards if shard not in old)
    return Amendment(increment.number, removes, added, counts - increment.counts)


@dataclass
class _Change:
    """The files that leave and join one increment, with their counts and statistics."""

    rewriter: Rewriter
    increment: Increment
    removed: list[WriteResult] = field(default_factory=list)
    added: list[WriteResult] = field(default_factory=list)
    dropped: list[pa.Table] = field(default_factory=list)  # The posts that leave the corpus.

    def revise_block(self, files: BlockFiles, drops: Drops) -> None:
        rewriter, verdicts = self.rewriter, drops.of(files.stem)
        old = files.read(rewriter.run.folder, rewriter.cleaner.settings, with_fingerprints=True)
        new, dropped = revise(old, verdicts)
        if new.fingerprints is not None and (made_from := files.of_kind("fingerprints")):
            rows = " ".join(str(row) for row in sorted(verdicts) if row < len(old.corpus))
            metadata = {MADE_FROM: made_from.path, WITHOUT_ROWS: rows}
            new = replace(new, fingerprints=new.fingerprints.replace_schema_metadata(metadata))
        statistics = Statistics.of_rejects(old.rejects)
        counts = counts_of(old, rewriter.cleaner.settings)
        self.removed.append(WriteResult(list(files.shards), counts, statistics))
        self.added.append(rewriter.writer.write_stored(rewriter.take_numbers(), new))
        self.dropped.append(dropped)

    def cut_out_of_records(self) -> None:
        """Rewrites the record files that hold the dropped posts."""
        writer, posts = self.rewriter.writer, pa.concat_tables(self.dropped)
        for split in posts["split"].unique().to_pylist():
            result, table = writer.encode_corpus(0, posts.filter(pc.field("split") == split))
            self.removed.append(result)
            segments = Sequences.from_binary(table["ids"].combine_chunks())
            repeats = writer.cleaner.settings.records.dupe_factor if split == "train" else 1
            unwanted = Counter([ids.tobytes() for ids in segments] * repeats)
            probes = np.unique(encoding.segment_probes(segments))
            for shard in self.increment.of_kind(split):
                self._cut_out(shard, probes, unwanted)
            if unwanted.total():
                raise DamagedError("The records lack a post of the corpus.")

    def finish(self, statistics: Statistics) -> Amendment:
        added = WriteResult.total(self.added)
        ids = {each for posts in self.dropped for each in posts["id"].to_pylist()}
        statistics = replace(statistics, samples=samples_without(statistics, ids))
        for part in self.removed:
            statistics = _less(statistics, part.statistics)
        result = WriteResult.total([added, WriteResult(statistics=statistics)])
        removed = chain(self.increment.of_kind("statistics"), *(p.shards for p in self.removed))
        return Amendment(
            increment=self.increment.number,
            removes=tuple(shard.path for shard in removed),
            shards=self.rewriter.finish(result),
            counts=added.counts - Counts.total(part.counts for part in self.removed),
        )

    def _cut_out(self, shard: Shard, probes: np.ndarray, unwanted: Counter[bytes]) -> None:
        """Takes segments out of a record file, and off the count of those that are `unwanted`.

        The other segments of their rows are packed again. All other rows keep their bytes.
        """
        folder, writer = self.rewriter.run.folder, self.rewriter.writer
        name = post_files.record_index_name(shard)
        index_shard = next(each for each in self.increment.shards if each.path == name)
        index = read_shard(folder, index_shard)
        candidates = find_rows(index, probes).tolist()
        if not candidates:
            return
        records = split_records(read_shard(folder, shard))
        left, row_lengths = [], {}
        for row in candidates:
            features = {key: values[None] for key, values in from_tfrecord(records[row]).items()}
            segments = packing.unpack(features)[0]
            others = list(_not_among(unwanted, segments))
            if len(others) < len(segments):
                left += others
                row_lengths[row] = int(features["input_mask"].sum())
        if not row_lengths:
            return
        fills = Statistics(fills=np.bincount(list(row_lengths.values())))
        self.removed.append(WriteResult([shard, index_shard], statistics=fills))
        if len(row_lengths) == len(records) and not left:
            return

        batches = [_other_rows(records, index, list(row_lengths))]
        if left:
            batches += writer.encoder.pack_again(
                Sequences.from_lists([ids.tolist() for ids in left])
            )
        number = self.rewriter.take_numbers()
        result = writer.write_records(encoding.RecordShard(shard.kind, number, iter(batches)))
        written, written_index = result.shards
        tokens = written.tokens + shard.tokens - sum(row_lengths.values())
        result.statistics.fills[0] = 0  # The rows that stay were not decoded, and count already.
        self.added.append(replace(result, shards=[replace(written, tokens=tokens), written_index]))


def _not_among(unwanted: Counter[bytes], segments: Sequences) -> Iterator[np.ndarray]:
    """Yields the segments that stay. Of posts with the same tokens, it is all one which leaves."""
    for ids in segments:
        if unwanted[key := ids.tobytes()]:
            unwanted[key] -= 1
        else:
            yield ids


def _other_rows(records: Sequence[bytes], index: bytes, rows: list[int]) -> encoding.RecordBatch:
    """Returns the records but for these rows, as a batch whose rows have the length 0."""
    stays = ~np.isin(np.arange(len(records)), rows)
    content = b"".join(record for record, keep in zip(records, stays, strict=True) if keep)
    probes, old_rows = read_index(index)
    entries = stays[old_rows]
    segments = probes[entries], (np.cumsum(stays) - 1)[old_rows[entries]]
    return encoding.RecordBatch(content, np.zeros(stays.sum(), np.int32), segments)


def _less(whole: Statistics, part: Statistics) -> Statistics:
    """Returns the statistics of `whole` without a part of it, and without that part's texts."""
    changes = {}
    for name in ("lengths", "fills", "uses"):
        histogram, less = getattr(whole, name).copy(), getattr(part, name)
        shared = min(len(histogram), len(less))
        histogram[:shared] -= less[:shared]
        changes[name] = histogram.clip(min=0)
    for name in ("days", "days_by_value", "languages", "authors"):
        if less := getattr(part, name):
            changes[name] = dict(Counter(getattr(whole, name)) - Counter(less))
    clusters = dict(whole.clusters)
    for source, (copies, text) in part.clusters.items():
        total, quoted = clusters.pop(source, (0, text))
        if total > copies:
            clusters[source] = total - copies, _NO_TEXT if quoted == text else quoted
    return replace(whole, **changes, clusters=clusters)
