"""Writes whole increments again from their corpus, for compacting, repairing and migrating."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pyarrow as pa
from more_itertools import chunked

from beam_pipelines.core.base import blocks
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.commits import (
    Commit,
    Counts,
    DamagedError,
    Shard,
    read_shard,
    write_shard,
)
from beam_pipelines.core.dataset.dataset import Dataset, Increment
from beam_pipelines.core.dataset.format_1 import LegacyLog
from beam_pipelines.core.dataset.increment_files import IncrementWriter, WriteResult
from beam_pipelines.core.dataset.log import Log
from beam_pipelines.core.dataset.removal.bans import join_bans, read_bans
from beam_pipelines.core.dataset.report.statistics import Statistics
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dataset.stored_blocks import BlockFiles, StoredBlock
from beam_pipelines.core.dedup import fingerprint
from beam_pipelines.core.dedup.rule import Verdict
from beam_pipelines.core.encoding import CHARACTERS_IN_A_SHARD
from beam_pipelines.core.normalizers.identifiers import mask_identifiers

KEPT = Verdict("", None)  # The verdict of a copy that takes its original's place.

_SHARDS_MIXED_TOGETHER = 8
_REJECTS_IN_A_BLOCK = 1 << 16
_FORGOTTEN_REASONS = ("removed", "edited", "excluded")


@dataclass
class Drops:
    """What becomes of stored records, which are given by their block's stem and their row."""

    verdicts: dict[str, dict[int, Verdict]] = field(default_factory=dict)
    # The copies of posts that leave. They have to be compared again.
    orphans: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))

    def add(self, stem: str, verdicts: Mapping[int, Verdict]) -> None:
        """Gives verdicts to these rows of a block. A record keeps the first that it is given."""
        if verdicts:
            self.verdicts[stem] = {**verdicts, **self.of(stem)}

    def of(self, stem: str) -> Mapping[int, Verdict]:
        return self.verdicts.get(stem, {})

    def touches(self, shards: Iterable[Shard]) -> bool:
        """True if a record in any of these files has a verdict."""
        return any(self.of(files.stem) for files in BlockFiles.among(shards))


@dataclass
class Rewriter:
    """Writes the files of one run, and gives each the next free number."""

    run: Run
    cleaner: Cleaner
    next_number: int = 0

    @property
    def writer(self) -> IncrementWriter:
        return IncrementWriter(self.cleaner, self.run.output)

    def take_numbers(self, count: int = 1) -> int:
        """Returns the first of so many numbers, which the run then lists."""
        first, self.next_number = self.next_number, self.next_number + count
        if self.next_number > self.run.blocks:  # With room to spare, the list is seldom written.
            self.run.declare_blocks(2 * self.next_number)
        return first

    def write_bans(self, bans: pa.Table) -> Shard:
        return self.run.output.write_table("removed", self.take_numbers(), bans)

    def write_blocks(self, parts: Iterable[StoredBlock], with_records: bool = True) -> WriteResult:
        """Writes blocks in files of full size. Records are shuffled across a few at a time."""
        results = []
        for group in chunked(_in_full_blocks(parts), _SHARDS_MIXED_TOGETHER):
            first = self.take_numbers(len(group))
            train_shards = max(1, sum(len(block.corpus) > 0 for block in group))
            eval_shards = max(1, math.ceil(train_shards * self.cleaner.settings.eval_fraction))
            writer = replace(
                self.writer, train_shards=train_shards, eval_shards=eval_shards, first_shard=first
            )
            segment_tables = []
            for number, block in enumerate(group, first):
                encoded, segments = writer.encode_corpus(number, block.corpus, None, with_records)
                results += [encoded, writer.write_stored(number, block)]
                if len(segments):
                    segment_tables.append(segments)
            if segment_tables:
                results += writer.write_shards(pa.concat_tables(segment_tables))
            results = [WriteResult.total(results)]
        return WriteResult.total(results)

    def finish(self, result: WriteResult) -> tuple[Shard, ...]:
        return result.finish(self.run.output, self.take_numbers())

    def rebuild(
        self,
        old: Sequence[Shard],
        drops: Drops,
        *,
        with_records: bool,
        legacy: LegacyLog | None = None,
    ) -> tuple[tuple[Shard, ...], Counts]:
        """Writes the files that replace `old`, and returns them with their counts.

        It reads no file that can be made from others. Unless it is to be `with_records`, those of
        `old` are listed again. `legacy` reads the files of a dataset in format 1.
        """
        folder, settings = self.run.folder, self.cleaner.settings
        dropped_ids: set[str] = set()

        def revised_blocks() -> Iterator[StoredBlock]:
            for files in BlockFiles.among(old):
                block, dropped = revise(files.read(folder, settings), drops.of(files.stem))
                dropped_ids.update(dropped["id"].to_pylist())
                yield block

        parts = _legacy_blocks(legacy, old) if legacy else revised_blocks()
        written = self.write_blocks(parts, with_records)
        before = self._read_statistics(old)
        # The rest of the statistics has been computed again from the corpus.
        carried = Statistics(repairs=before.repairs, samples=samples_without(before, dropped_ids))
        kept = list(filter(post_files.is_exclusion, old))
        if not with_records:
            carried = replace(carried, fills=before.fills)
            kept += (s for s in old if s.kind in ("train", "eval") or post_files.is_record_index(s))
        total = WriteResult.total([written, WriteResult(statistics=carried)])
        return (*self.finish(total), *kept, *self._merge_bans_and_receipts(old)), total.counts

    def _read_statistics(self, shards: Sequence[Shard]) -> Statistics:
        """Sums the statistics among the files. One that is lost only leaves the report poorer."""
        parts = []
        for shard in (each for each in shards if each.kind == "statistics"):
            with contextlib.suppress(DamagedError):
                parts.append(Statistics.from_bytes(read_shard(self.run.folder, shard)))
        return Statistics.total(parts)

    def _merge_bans_and_receipts(self, shards: Sequence[Shard]) -> Iterator[Shard]:
        """Writes all the bans as one file, and all the messages' receipts as another."""
        folder = self.run.folder
        if bans := [shard for shard in shards if shard.kind == "removed"]:
            yield self.write_bans(join_bans(read_bans(folder, shard) for shard in bans))
        if messages := [shard for shard in shards if shard.kind == "messages"]:
            parts = ((read_shard(folder, shard), shard.rows, 0) for shard in messages)
            yield write_shard(folder, self.run.output.name("messages", self.take_numbers()), parts)


def load_cleaner(dataset: Dataset) -> Cleaner:
    """Returns a dataset's cleaner, after checking the preprocessing that it will load."""
    return Cleaner(dataset.preprocessing().settings, dataset.folder, dataset.settings, dataset.id)


def replace_increments(
    log: Log, cleaner: Cleaner, increments: Sequence[Increment], with_records: bool
) -> None:
    """Commits one rebuilt increment in place of these."""
    old = [shard for increment in increments for shard in increment.shards]
    with log.run() as run:
        shards, counts = Rewriter(run, cleaner).rebuild(old, Drops(), with_records=with_records)
        run.declare_replaced(shard.path for shard in old)
        commit = Commit(
            operation="rebuild",
            tag=run.tag,
            counts=counts - Counts.total(increment.counts for increment in increments),
            streamed_at=latest_streamed_at(increments),
            copy_rule=fingerprint.RULE_VERSION,
            replaces=tuple(increment.number for increment in increments),
            shards=shards,
        )
        log.commit(commit, run)


def latest_streamed_at(increments: Iterable[Increment]) -> float | None:
    """Returns the time from which their posts' horizon counts, or None if any were prepared."""
    times = [each.streamed_at for each in increments if each.streamed_at or each.counts.read]
    return max(filter(None, times)) if times and all(times) else None


def revise(block: StoredBlock, verdicts: Mapping[int, Verdict]) -> tuple[StoredBlock, pa.Table]:
    """Returns a block with the verdicts carried out, and the posts that have left its corpus."""
    first_copy, first_reject = len(block.corpus), block.first_reject_row
    rejects: list[post_files.Reject | None] = list(block.rejects)
    lines, originals = (block.copies[name].to_pylist() for name in ("reject_line", "duplicate_of"))
    is_copy = np.ones(len(block.copies), bool)
    for row, verdict in verdicts.items():
        if row >= first_reject:
            rejects[row - first_reject] = post_files.blanked(block.rejects[row - first_reject])
        elif row >= first_copy:
            index = row - first_copy
            rejects[lines[index]] = _revised_line(block.rejects[lines[index]], verdict)
            originals[index] = verdict.duplicate_of
            is_copy[index] = verdict.reason in post_files.COPY_REASONS
    copies = blocks.with_column(block.copies, "duplicate_of", pa.array(originals, pa.string()))

    rows = np.array(sorted(row for row in verdicts if row < first_copy), np.int64)
    dropped, reasons = block.corpus.take(rows), [verdicts[row] for row in rows.tolist()]
    new_lines = np.arange(len(rejects), len(rejects) + len(rows))
    rejects += _lines_of_posts(dropped, reasons)
    duplicate_of = pa.array([each.duplicate_of for each in reasons], pa.string())
    new_copies = dropped.append_column("duplicate_of", duplicate_of)
    new_copies = new_copies.append_column("reject_line", pa.array(new_lines))
    is_new_copy = np.array([each.reason in post_files.COPY_REASONS for each in reasons], bool)
    copies = pa.concat_tables(
        [
            copies.filter(is_copy),
            post_files.with_schema(new_copies.filter(is_new_copy), copies.schema),
        ]
    )

    # A copy that is kept after all has no line any more, so the later ones move up.
    line_now = np.cumsum([reject is not None for reject in rejects], dtype=np.int64) - 1
    copies = blocks.with_column(
        copies, "reject_line", pa.array(line_now[copies["reject_line"].to_numpy()])
    )
    stays = ~np.isin(np.arange(first_copy), rows)
    fingerprints = None if block.fingerprints is None else block.fingerprints.filter(stays)
    remaining = [reject for reject in rejects if reject is not None]
    return StoredBlock(block.corpus.filter(stays), fingerprints, copies, remaining), dropped


def samples_without(statistics: Statistics, ids: Collection[str]) -> list:
    """Returns the report's samples, but for those of these posts. Each one ends with its id."""
    return [sample for sample in statistics.samples if sample[-1] not in ids]


def _revised_line(line: post_files.Reject, verdict: Verdict) -> post_files.Reject | None:
    """Returns a copy's line among the rejects, now that it has this verdict."""
    if verdict == KEPT:
        return None
    if _is_forgotten(verdict):
        return post_files.blanked(line)
    return {name: value for name, value in (line | verdict._asdict()).items() if value is not None}


def _lines_of_posts(posts: pa.Table, verdicts: Sequence[Verdict]) -> Iterator[post_files.Reject]:
    texts = posts["text"].to_pylist()
    for line, text, verdict in zip(post_files.reject_lines(posts), texts, verdicts, strict=True):
        line |= {name: value for name, value in verdict._asdict().items() if value}
        if _is_forgotten(verdict):
            yield post_files.blanked(line)
        else:
            yield line | {"text": mask_identifiers(text)}


def _is_forgotten(verdict: Verdict) -> bool:
    """True if nothing of the record may stay. What matches a test set as it arrives is shown."""
    return verdict.reason in _FORGOTTEN_REASONS and not verdict.duplicate_of


def _legacy_blocks(legacy: LegacyLog, shards: Sequence[Shard]) -> Iterator[StoredBlock]:
    settings = legacy.header.settings
    no_posts = post_files.corpus_schema(settings).empty_table()
    no_copies = post_files.copies_schema(settings).empty_table()
    posts = legacy.read_corpus([shard for shard in shards if shard.kind == "corpus"])
    rejects = (legacy.read_rejects(shard) for shard in shards if shard.kind == "rejects")
    return chain(
        (StoredBlock(table, None, no_copies, []) for table in posts),
        (StoredBlock(no_posts, None, no_copies, lines) for lines in rejects),
    )


def _in_full_blocks(parts: Iterable[StoredBlock]) -> Iterator[StoredBlock]:
    """Joins blocks until each has a shard's worth of text, or many rejects."""
    pending, size, rejects = [], 0, 0
    for part in parts:
        pending.append(part)
        size, rejects = size + part.corpus["text"].nbytes, rejects + len(part.rejects)
        if size >= CHARACTERS_IN_A_SHARD or rejects >= _REJECTS_IN_A_BLOCK:
            yield StoredBlock.join(pending)
            pending, size, rejects = [], 0, 0
    if pending:
        yield StoredBlock.join(pending)
