"""Writes increments again from their corpus. Compacting, removing and migrating are all this."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import format_1, post_files
from beam_pipelines.core.dataset.commits import Commit, Counts, Shard, read_shard, write_shard
from beam_pipelines.core.dataset.dataset import Dataset, Increment
from beam_pipelines.core.dataset.log import Log
from beam_pipelines.core.dataset.post_files import Output, Reject
from beam_pipelines.core.dataset.record_files import CHARACTERS_IN_A_SHARD, RecordWriter, Written
from beam_pipelines.core.dataset.report.statistics import Statistics
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dedup import fingerprint
from beam_pipelines.core.dedup.verdicts import Verdict
from beam_pipelines.core.normalizers.identifiers import mask_identifiers

PartT = TypeVar("PartT")

_SHARDS_MIXED_TOGETHER = 8
_REJECTS_IN_A_FILE = 1 << 16


@dataclass
class Drops:
    """What a rebuild leaves out, by file and row."""

    posts: dict[str, dict[int, Verdict]] = field(default_factory=lambda: defaultdict(dict))
    rejects: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # To blank.
    bans: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # To add.
    ids: set[str] = field(default_factory=set)  # Of `posts`.

    def add(self, shard: Shard, corpus: pa.Table, verdicts: Mapping[int, Verdict]) -> None:
        """A post keeps the first reason that it is given."""
        self.posts[shard.path] = {**verdicts, **self.posts[shard.path]}
        self.ids.update(corpus["id"].take(pa.array(verdicts, pa.int64())).to_pylist())

    def touches(self, shards: Iterable[Shard]) -> bool:
        return any(self.posts.get(s.path) or self.rejects.get(s.path) for s in shards)


def cleaner_of(dataset: Dataset) -> Cleaner:
    """Checks the preprocessing, which the cleaner then loads as it needs it."""
    return Cleaner(dataset.preprocessing().settings, dataset.folder, dataset.settings, dataset.id)


def as_block(corpus: pa.Table) -> pa.Table:
    """Stored posts in the shape of a clean block, as far as the corpus has its columns."""
    nulls = pa.nulls(len(corpus), pa.string())
    return corpus.append_column("reason", nulls).append_column("duplicate_of", nulls)


def replace_increments(
    log: Log, cleaner: Cleaner, increments: Sequence[Increment], drops: Drops, merging: bool = False
) -> Counts:
    """Commits one increment in place of these, and gives what that changed in the counts."""
    old = [shard for increment in increments for shard in increment.shards]
    times = [increment.streamed_at for increment in increments]
    with log.run() as run:
        shards, counts = rebuild(run, cleaner, old, drops, merging)
        run.will_retire(shard.path for shard in old)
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
    merging: bool = False,
    is_format_1: bool = False,
) -> tuple[tuple[Shard, ...], Counts]:
    """The files and counts that stand for `old`. The records stay if no post comes or goes."""
    by_kind: dict[str, list[Shard]] = defaultdict(list)
    for shard in old:
        by_kind["excluded" if post_files.is_exclusion(shard) else shard.kind].append(shard)
    with_records = merging or any(drops.posts.get(shard.path) for shard in by_kind["corpus"])
    folder, writer, leaving = run.folder, RecordWriter(cleaner, run.output), list[Reject]()

    if is_format_1:
        tables = format_1.read_corpus(folder, by_kind["corpus"], cleaner.settings)
    else:
        tables = (_without(folder, shard, drops, leaving) for shard in by_kind["corpus"])
    parts = list(_write_posts(run, writer, tables, with_records))

    def rejects() -> Iterator[Reject]:
        for shard in by_kind["rejects"]:
            blank = drops.rejects.get(shard.path, ())
            for row, reject in enumerate(post_files.read_rejects(folder, shard)):
                reject = format_1.upgrade_reject(reject) if is_format_1 else reject
                yield post_files.blanked(reject) if row in blank else reject
        yield from leaving

    for number, some in enumerate(_batched(rejects(), lambda _: 1, _REJECTS_IN_A_FILE)):
        run.will_write(number + 1)
        parts.append(writer.write_rejects(number, some))

    parts.append(Written(statistics=_carried(folder, by_kind["statistics"], drops, with_records)))
    staying = by_kind["excluded"] + ([] if with_records else by_kind["train"] + by_kind["eval"])
    staying += _joined(run.output, by_kind["removed"], by_kind["messages"], drops.bans)
    written = Written.total(parts)
    return (*written.finished(run.output), *staying), written.counts


def _without(folder: Folder, shard: Shard, drops: Drops, leaving: list[Reject]) -> pa.Table:
    """A corpus file less its drops, which join `leaving`."""
    corpus, verdicts = post_files.read_parquet(folder, shard), drops.posts.get(shard.path)
    if not verdicts:
        return corpus
    rows = corpus.select(["id", "text", "author", "removal_keys"]).take(list(verdicts)).to_pylist()
    for row, verdict in zip(rows, verdicts.values(), strict=True):
        row |= verdict._asdict() | {"text": mask_identifiers(row["text"])}
        reject = {name: value for name, value in row.items() if value}
        is_forgotten = verdict.reason in ("removed", "excluded") and not verdict.duplicate_of
        leaving.append(post_files.blanked(reject) if is_forgotten else reject)
    return corpus.filter(~np.isin(np.arange(len(corpus)), list(verdicts)))


def _write_posts(
    run: Run, writer: RecordWriter, tables: Iterable[pa.Table], with_records: bool
) -> Iterator[Written]:
    cleaner, first = writer.cleaner, 0
    files = map(pa.concat_tables, _batched(tables, _text_size, CHARACTERS_IN_A_SHARD))
    for group in _batched(files, lambda _: 1, _SHARDS_MIXED_TOGETHER):
        run.will_write(first + len(group))
        eval_shards = max(1, math.ceil(len(group) * cleaner.settings.eval_fraction))
        writer = replace(
            writer, train_shards=len(group), eval_shards=eval_shards, first_shard=first
        )
        pieces = []
        for number, corpus in enumerate(group, first):
            compared = cleaner.settings.dedup != "none" and len(corpus)
            fingerprints = cleaner.fingerprints(as_block(corpus)) if compared else None
            written, some = writer.write_corpus(number, corpus, fingerprints, None, with_records)
            pieces += [some] * bool(len(some))
            yield written
        if pieces:
            yield from writer.write_shards(pa.concat_tables(pieces))
        first += len(group)


def _carried(
    folder: Folder, shards: Sequence[Shard], drops: Drops, with_records: bool
) -> Statistics:
    """What the old statistics know and the corpus does not."""
    old = Statistics.total(Statistics.from_bytes(read_shard(folder, shard)) for shard in shards)
    samples = [sample for sample in old.samples if sample[3] not in drops.ids]
    fills = old.fills[: 0 if with_records else None]
    return Statistics(fills=fills, repairs=old.repairs, samples=samples)


def _joined(
    output: Output, bans: Sequence[Shard], messages: Sequence[Shard], new_bans: np.ndarray
) -> Iterator[Shard]:
    stored = (post_files.read_parquet(output.folder, shard)["key"].to_numpy() for shard in bans)
    if len(keys := np.concatenate([new_bans, *stored])):
        yield output.write_bans(0, keys)
    if messages:
        parts = ((read_shard(output.folder, shard), shard.rows, 0) for shard in messages)
        yield write_shard(output.folder, output.name("messages", 0), parts)


def _text_size(corpus: pa.Table) -> int:
    return corpus["text"].nbytes


def _batched(
    parts: Iterable[PartT], size: Callable[[PartT], int], enough: int
) -> Iterator[list[PartT]]:
    batch, held = [], 0
    for part in parts:
        batch.append(part)
        if (held := held + size(part)) >= enough:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch
