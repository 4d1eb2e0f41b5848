"""Writes increments again from their corpus, for compacting, removing and migrating."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from more_itertools import chunked

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.commits import Commit, Counts, Shard, read_shard, write_shard
from beam_pipelines.core.dataset.dataset import Dataset, Increment
from beam_pipelines.core.dataset.format_1 import LegacyLog
from beam_pipelines.core.dataset.increment_files import IncrementWriter, WriteResult
from beam_pipelines.core.dataset.log import Log
from beam_pipelines.core.dataset.post_files import Reject, RunFiles
from beam_pipelines.core.dataset.report.statistics import Statistics
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dedup import fingerprint
from beam_pipelines.core.dedup.rule import Verdict
from beam_pipelines.core.encoding import CHARACTERS_IN_A_SHARD
from beam_pipelines.core.normalizers.identifiers import mask_identifiers

_SHARDS_MIXED_TOGETHER = 8
_REJECTS_IN_A_FILE = 1 << 16


@dataclass
class Drops:
    """What a rebuild takes out. Posts and rejects are given by their file's path and their row."""

    posts: dict[str, dict[int, Verdict]] = field(default_factory=lambda: defaultdict(dict))
    rejects: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    bans: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # New bans.
    ids: set[str] = field(default_factory=set)  # The ids of `posts`.

    def add(self, shard: Shard, corpus: pa.Table, verdicts: Mapping[int, Verdict]) -> None:
        """Drops these rows of a corpus file. A post keeps the first reason that it is given."""
        self.posts[shard.path] = {**verdicts, **self.posts[shard.path]}
        self.ids.update(corpus["id"].take(pa.array(verdicts, pa.int64())).to_pylist())

    def touches(self, shards: Iterable[Shard]) -> bool:
        """True if any of these files has a post to drop or a reject to blank."""
        return any(self.posts.get(s.path) or self.rejects.get(s.path) for s in shards)


def load_cleaner(dataset: Dataset) -> Cleaner:
    """Returns a dataset's cleaner, after checking the preprocessing that it will load."""
    return Cleaner(dataset.preprocessing().settings, dataset.folder, dataset.settings, dataset.id)


def corpus_as_block(corpus: pa.Table) -> pa.Table:
    """Returns stored posts in the shape of a clean block, as far as the corpus has its columns."""
    nulls = pa.nulls(len(corpus), pa.string())
    return corpus.append_column("reason", nulls).append_column("duplicate_of", nulls)


def replace_increments(
    log: Log, cleaner: Cleaner, increments: Sequence[Increment], drops: Drops, merging: bool = False
) -> Counts:
    """Commits one rebuilt increment in place of these, and returns the change in the counts."""
    old = [shard for increment in increments for shard in increment.shards]
    times = [increment.streamed_at for increment in increments]
    with log.run() as run:
        shards, counts = rebuild(run, cleaner, old, drops, merging=merging)
        run.declare_replaced(shard.path for shard in old)
        commit = Commit(
            operation="rebuild",
            tag=run.tag,
            counts=counts - Counts.total(increment.counts for increment in increments),
            streamed_at=max(filter(None, times)) if all(times) else None,
            copy_rule=fingerprint.RULE_VERSION,
            replaces=tuple(increment.number for increment in increments),
            shards=shards,
        )
        log.commit(commit, run)
    return commit.counts


def rebuild(
    run: Run,
    cleaner: Cleaner,
    old: Sequence[Shard],
    drops: Drops,
    *,
    merging: bool = False,
    legacy: LegacyLog | None = None,
) -> tuple[tuple[Shard, ...], Counts]:
    """Writes the files that replace `old`, and returns them with their counts.

    The old records are kept unless posts are dropped or increments are merged. `legacy` reads the
    files of a dataset that is being migrated.
    """
    by_kind: dict[str, list[Shard]] = defaultdict(list)
    for shard in old:
        by_kind["excluded" if post_files.is_exclusion(shard) else shard.kind].append(shard)
    with_records = merging or any(drops.posts.get(shard.path) for shard in by_kind["corpus"])
    folder, writer = run.folder, IncrementWriter(cleaner, run.output)

    new_rejects: list[Reject] = []
    if legacy:
        tables = legacy.read_corpus(by_kind["corpus"])
    else:
        tables = (
            _read_without_drops(folder, shard, drops, new_rejects) for shard in by_kind["corpus"]
        )
    results = list(_write_posts(run, writer, tables, with_records))

    def all_rejects() -> Iterator[Reject]:
        for shard in by_kind["rejects"]:
            to_blank = drops.rejects.get(shard.path, ())
            stored = (
                legacy.read_rejects(shard) if legacy else post_files.read_rejects(folder, shard)
            )
            for row, reject in enumerate(stored):
                yield post_files.blanked(reject) if row in to_blank else reject
        yield from new_rejects

    for number, rejects in enumerate(chunked(all_rejects(), _REJECTS_IN_A_FILE)):
        run.declare_blocks(number + 1)
        results.append(writer.write_rejects(number, rejects))

    statistics = _carried_statistics(folder, by_kind["statistics"], drops, with_records)
    results.append(WriteResult(statistics=statistics))
    other_files = list(by_kind["excluded"])
    if not with_records:
        other_files += by_kind["train"] + by_kind["eval"]
    other_files += _merge_bans_and_receipts(
        run.output, by_kind["removed"], by_kind["messages"], drops.bans
    )
    total = WriteResult.total(results)
    return (*total.finish(run.output), *other_files), total.counts


def _read_without_drops(
    folder: Folder, shard: Shard, drops: Drops, new_rejects: list[Reject]
) -> pa.Table:
    """Reads a corpus file without its dropped posts, which are appended to `new_rejects`."""
    corpus, verdicts = post_files.read_parquet(folder, shard), drops.posts.get(shard.path)
    if not verdicts:
        return corpus
    rows = corpus.select(["id", "text", "author", "removal_keys"]).take(list(verdicts)).to_pylist()
    for row, verdict in zip(rows, verdicts.values(), strict=True):
        row |= verdict._asdict() | {"text": mask_identifiers(row["text"])}
        reject = {name: value for name, value in row.items() if value}
        is_forgotten = verdict.reason in ("removed", "excluded") and not verdict.duplicate_of
        new_rejects.append(post_files.blanked(reject) if is_forgotten else reject)
    return corpus.filter(~np.isin(np.arange(len(corpus)), list(verdicts)))


def _write_posts(
    run: Run, writer: IncrementWriter, tables: Iterable[pa.Table], with_records: bool
) -> Iterator[WriteResult]:
    """Writes posts in files of full size. Records are shuffled across a few files at a time."""
    cleaner, first = writer.cleaner, 0
    for group in chunked(_in_full_files(tables), _SHARDS_MIXED_TOGETHER):
        run.declare_blocks(first + len(group))
        eval_shards = max(1, math.ceil(len(group) * cleaner.settings.eval_fraction))
        writer = replace(
            writer, train_shards=len(group), eval_shards=eval_shards, first_shard=first
        )
        segment_tables = []
        for number, corpus in enumerate(group, first):
            fingerprints = None
            if cleaner.settings.dedup != "none" and len(corpus):
                fingerprints = cleaner.fingerprints(corpus_as_block(corpus))
            result, segments = writer.write_corpus(
                number, corpus, fingerprints, with_records=with_records
            )
            if len(segments):
                segment_tables.append(segments)
            yield result
        if segment_tables:
            yield from writer.write_shards(pa.concat_tables(segment_tables))
        first += len(group)


def _in_full_files(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Joins tables until each has at least a shard's worth of text. The last may have less."""
    pending, size = [], 0
    for table in tables:
        pending.append(table)
        size += table["text"].nbytes
        if size >= CHARACTERS_IN_A_SHARD:
            yield pa.concat_tables(pending)
            pending, size = [], 0
    if pending:
        yield pa.concat_tables(pending)


def _carried_statistics(
    folder: Folder, shards: Sequence[Shard], drops: Drops, with_records: bool
) -> Statistics:
    """Returns the part of the old statistics that cannot be computed again from the corpus."""
    old = Statistics.total(Statistics.from_bytes(read_shard(folder, shard)) for shard in shards)
    # A sample's last field is its post's id.
    samples = [sample for sample in old.samples if sample[-1] not in drops.ids]
    carried = Statistics(repairs=old.repairs, samples=samples)
    return carried if with_records else replace(carried, fills=old.fills)


def _merge_bans_and_receipts(
    output: RunFiles, bans: Sequence[Shard], messages: Sequence[Shard], new_bans: np.ndarray
) -> Iterator[Shard]:
    """Writes all the bans as one file, and all the messages' receipts as another."""
    stored = (post_files.read_parquet(output.folder, shard)["key"].to_numpy() for shard in bans)
    keys = np.concatenate([new_bans, *stored])
    if len(keys):
        yield output.write_bans(0, keys)
    if messages:
        parts = ((read_shard(output.folder, shard), shard.rows, 0) for shard in messages)
        yield write_shard(output.folder, output.name("messages", 0), parts)
