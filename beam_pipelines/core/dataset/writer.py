"""The one writer, through which prepare, the stream and the Dataflow graph all add their posts."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import admission, authors, post_files
from beam_pipelines.core.dataset.amending import amend
from beam_pipelines.core.dataset.commits import (
    FORMAT_VERSION,
    Commit,
    Counts,
    DamagedError,
    DatasetHeader,
    Shard,
    check_shard,
)
from beam_pipelines.core.dataset.dataset import Dataset, Increment
from beam_pipelines.core.dataset.increment_files import WriteResult
from beam_pipelines.core.dataset.log import Log
from beam_pipelines.core.dataset.rebuilding import (
    Drops,
    Rewriter,
    latest_streamed_at,
    load_cleaner,
    replace_increments,
)
from beam_pipelines.core.dataset.removal.bans import BanKind, Bans, join_bans
from beam_pipelines.core.dataset.removal.restoring import judge_orphans, write_restored
from beam_pipelines.core.dataset.removal.search import BanSearch
from beam_pipelines.core.dataset.report.report import write_report_files
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dataset.sources import SourceEntry
from beam_pipelines.core.dataset.stored_blocks import BlockFiles
from beam_pipelines.core.dedup import fingerprint
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.records.schema import FLOAT_FEATURES, RecordSettings
from beam_pipelines.core.settings import Settings
from beam_pipelines.errors import UserError


def make_add_commit(
    run: Run,
    written: WriteResult,
    consumed: Sequence[SourceEntry] = (),
    author_key: authors.AuthorKey | None = None,
) -> Commit:
    """Writes a run's statistics, and returns the commit that would add its files."""
    return Commit(
        operation="add",
        tag=run.tag,
        counts=written.counts,
        consumed=tuple(consumed),
        copy_rule=fingerprint.RULE_VERSION,
        author_key=author_key.digest if author_key else None,
        shards=written.finish(run.output) if written.counts.read else tuple(written.shards),
    )


def fixed_files(preprocessing: Preprocessing, settings: Settings) -> dict[str, bytes]:
    """Returns the contents of the files that have the same names in every dataset."""
    return {**preprocessing.files, "schema.pbtxt": _schema_text(settings.records)}


class Writer:
    """Commits increments, after dropping the posts that other writers' commits rule out."""

    def __init__(self, log: Log, cleaner: Cleaner) -> None:
        self.log, self.cleaner = log, cleaner
        self.bans = Bans()
        self._author_limit = admission.AuthorLimit(log.folder, cleaner.settings)

    @classmethod
    def open(cls, dataset: Dataset, owner: str = "", repair: bool = False) -> Self:
        """Opens a dataset for writing.

        It checks the files' sizes, cleans up after dead writers, and upgrades what is in an old
        format. To `repair` is to first make again the damaged files that follow from the corpus.
        """
        log = Log(dataset.folder, dataset, owner)
        writer = cls(log, load_cleaner(log.refresh()))
        is_repaired = repair and writer._repair()
        log.dataset.check()
        had_dead_runs = log.sweep()
        if writer._upgrade() or had_dead_runs or is_repaired:
            write_report_files(log)
        return writer

    @classmethod
    def create_empty(
        cls,
        folder: Folder,
        preprocessing: Preprocessing,
        settings: Settings,
        owner: str = "",
        classifier_files: Mapping[str, bytes] = {},
    ) -> Self:
        log = Log(folder, None, owner)
        with log.run() as run:
            writer = cls(log, Cleaner(preprocessing.settings, folder, settings, run.tag))
            writer.start(run, make_add_commit(run, WriteResult()), preprocessing, classifier_files)
        return cls.open(log.dataset, owner)

    @property
    def dataset(self) -> Dataset:
        return self.log.dataset

    def start(
        self,
        run: Run,
        commit: Commit,
        preprocessing: Preprocessing,
        classifier_files: Mapping[str, bytes] = {},
        keep_files: Collection[str] = (),
    ) -> Counts:
        """Makes a dataset of a run's files, in place of any other. Returns the committed counts.

        The old dataset's files that are named in `keep_files` are not deleted.
        """
        settings, tokenizer = self.cleaner.settings, preprocessing.tokenizer
        files = {**fixed_files(preprocessing, settings), **classifier_files}
        listed = tuple(Shard.of(name, content) for name, content in files.items())
        header = DatasetHeader(settings, tokenizer.digest, tokenizer.vocab_size, listed)
        dataset_id, is_started = commit.dataset or run.tag, False
        with self._pending_runs(run) as runs:
            while not is_started:
                bans, author_key = self._inherited_bans(commit.author_key)
                commit = runs.carry_out(self._judge(commit, compared=None, now=None), commit)
                _check_has_training_data(commit)
                first = replace(
                    commit,
                    operation="start",
                    dataset=dataset_id,
                    header=header,
                    shards=(*commit.shards, *bans),
                    author_key=author_key,
                )
                is_started = self.log.try_start(first, files, *runs.all, keep_files=keep_files)
            self.cleaner = replace(self.cleaner, preprocessing=self.log.folder, version=run.tag)
            write_report_files(self.log)
        return commit.counts

    def add(self, run: Run, commit: Commit, planned_on: Dataset, *others: Run) -> Counts:
        """Commits the files of a run and of any `others`, and returns the committed counts.

        Their posts have been compared with `planned_on`. They are compared here with whatever has
        been committed since.
        """
        log, compared = self.log, planned_on
        with self._pending_runs(*others, run) as runs:
            log.refresh()
            while commit.tag not in log.dataset.tags:
                now = log.dataset
                admission.check_sources(commit.consumed, planned_on, now)
                authors.check_same_key(now.author_key, commit.author_key)
                try:
                    judgement = self._judge(commit, compared, now)
                except DamagedError:
                    if log.refresh().rebuilt_at == now.rebuilt_at:
                        raise
                    continue  # A rebuild has replaced a file that was being compared.
                commit = runs.carry_out(judgement, commit)
                compared = now
                if log.try_commit(commit, *runs.all):
                    break
        return commit.counts

    def _inherited_bans(self, author_key: str | None) -> tuple[list[Shard], str | None]:
        """Returns the ban files and the author key's digest that a new dataset takes from the old.

        What was removed from a dataset stays out of one that replaces it.
        """
        if not self.log.is_started:
            return [], author_key
        old = self.log.dataset
        shards = old.shards("removed")
        self.bans = self.bans.with_files(old.folder, shards)
        inherited = old.author_key if shards else None
        authors.check_same_key(inherited, author_key)
        return shards, inherited or author_key

    def _judge(self, commit: Commit, compared: Dataset | None, now: Dataset | None) -> "_Judgement":
        """Finds a commit's posts that are banned, over the author limit, or copies of newer ones.

        Newer posts are those that were committed between `compared` and `now`.
        """
        folder, shards = self.log.folder, commit.shards
        if now:
            self.bans = self.bans.with_files(folder, now.shards("removed"))
        # A stream's own deletion notices wait for its next removal. Otherwise most of its batches
        # would have to be written twice.
        bans = self.bans if commit.streamed_at else self.bans.with_files(folder, shards)
        stored = now.data_files if now else []
        search = BanSearch(folder, self.cleaner, bans, is_arriving=True, stored=stored)
        search.run(BlockFiles.among(shards))
        if now and compared and now.commit > compared.commit:
            newer = [
                increment for increment in now.increments if increment.arrived > compared.commit
            ]
            admission.check_messages(folder, shards, newer)
            added = [shard for increment in newer for shard in increment.of_kind("fingerprints")]
            admission.find_copies(folder, self.cleaner, shards, added, search.drops)
        corpus = now.shards("corpus") if now else []
        self._author_limit.find_excess(shards, corpus, bans, search.drops)
        drops, bans_to_add, restored = search.drops, search.new_bans, None
        if now and any(drops.orphans.values()):
            # Their originals may be stored yet, so the next removal looks at them again.
            bans_to_add = join_bans([bans_to_add, self._bans_for_orphans(commit, drops)])
        if not commit.streamed_at:
            restored = judge_orphans(folder, self.cleaner, [*shards, *stored], drops)
        return _Judgement(drops, bans_to_add, restored)

    def _bans_for_orphans(self, commit: Commit, drops: Drops) -> pa.Table:
        """Returns the bans that make a commit's orphans due, unless the commit has them."""
        folder, originals = self.log.folder, []
        for files in BlockFiles.among(commit.shards):
            if rows := sorted(drops.orphans[files.stem]):
                records = files.read(folder, self.cleaner.settings).records(
                    self.cleaner, np.array(rows)
                )
                originals += records["duplicate_of"].to_pylist()
        wanted = BanKind.ORPHAN.rows(post_files.id_keys(originals))
        own = Bans().with_files(folder, commit.shards)
        return wanted.filter(~own.contain(wanted["key"].to_numpy()))

    @contextlib.contextmanager
    def _pending_runs(self, *first: Run) -> Iterator["_PendingRuns"]:
        with contextlib.ExitStack() as stack:
            yield _PendingRuns(self.log, self.cleaner, stack, [*first])

    def _repair(self) -> bool:
        """Rebuilds each increment with a damaged file of a derived kind. True if there was any."""
        log, is_repaired, sound = self.log, False, set[str]()
        while True:
            now = log.refresh()
            derived = filter(post_files.is_derived, now.data_files)
            sound.update(s.path for s in derived if s.path in sound or _is_sound(log.folder, s))
            damaged = [
                increment
                for increment in now.increments
                if any(post_files.is_derived(s) and s.path not in sound for s in increment.shards)
            ]
            if not damaged:
                return is_repaired
            with log.suppress_if_rebuilt():
                if now.version < FORMAT_VERSION:
                    self._migrate(now, with_records=True)
                else:
                    replace_increments(log, self.cleaner, damaged[:1], with_records=True)
            is_repaired = True

    def _upgrade(self) -> bool:
        """Migrates an older format, and rebuilds outdated fingerprints.

        Returns True if it did either.
        """
        log, upgraded = self.log, False
        while True:
            now = log.refresh()
            stale = [each for each in now.increments if _has_old_fingerprints(each)]
            if not (stale or now.version < FORMAT_VERSION):
                return upgraded
            with log.suppress_if_rebuilt():
                if now.version < FORMAT_VERSION:
                    self._migrate(now)
                else:
                    replace_increments(log, self.cleaner, stale[:1], with_records=False)
            upgraded = True

    def _migrate(self, old: Dataset, with_records: bool = False) -> None:
        """Rewrites a dataset of an older format as one start, with the same id and records."""
        files = {shard.path: old.read_shard(shard) for shard in old.header.files}
        with self.log.run() as run, self._pending_runs(run) as runs:
            shards, counts = Rewriter(run, self.cleaner).rebuild(
                old.data_files, Drops(), with_records=with_records, legacy=old.legacy_log
            )
            commit = Commit(
                operation="start",
                tag=run.tag,
                dataset=old.id,
                header=old.header,
                counts=counts,
                consumed=tuple(old.sources.values()),
                streamed_at=latest_streamed_at(old.increments),
                copy_rule=fingerprint.RULE_VERSION,
                author_key=old.author_key,
                shards=shards,
            )
            if old.due:  # Nothing is due after a start, so that is done now.
                search = BanSearch(old.folder, self.cleaner, Bans().with_files(old.folder, shards))
                if "excluded" in old.due:
                    search.find_excluded(shards)
                search.run(BlockFiles.among(shards))
                commit = runs.carry_out(_Judgement(search.drops, search.new_bans, None), commit)
            self.log.try_start(commit, files, *runs.all)


class _Judgement(NamedTuple):
    """What must change in an increment before it is committed."""

    drops: Drops
    bans: pa.Table  # The further bans that it must have.
    restored: pa.Table | None  # Its copies that are kept in place of a dropped post.


@dataclass
class _PendingRuns:
    """The run that wrote an increment, and those that rewrote it before its commit."""

    log: Log
    cleaner: Cleaner
    stack: contextlib.ExitStack
    all: list[Run]

    def carry_out(self, judgement: _Judgement, commit: Commit) -> Commit:
        """Returns the commit with the files that must change written again, in a new run."""
        if not (judgement.drops.verdicts or len(judgement.bans)):
            return commit
        self.all.append(self.stack.enter_context(self.log.run()))
        rewriter = Rewriter(self.all[-1], self.cleaner)
        shards, counts = list(commit.shards), [commit.counts]
        if judgement.drops.verdicts:
            change = amend(rewriter, Increment(0, commit.shards, commit.counts), judgement.drops)
            rewriter.run.declare_replaced(change.removes)
            shards = [*(each for each in shards if each.path not in change.removes), *change.shards]
            counts.append(change.counts)
        if judgement.restored:
            restored_shards, restored_counts = write_restored(rewriter, judgement.restored)
            shards += restored_shards
            counts.append(restored_counts)
        if len(judgement.bans):
            shards.append(rewriter.write_bans(judgement.bans))
        return replace(commit, shards=tuple(shards), counts=Counts.total(counts))


def _check_has_training_data(commit: Commit) -> None:
    counts = commit.counts
    if counts.read and not any(shard.kind == "train" for shard in commit.shards):
        held_out = f", and {counts.kept:,} held out" if counts.kept else ""
        raise UserError(f"No post is left to train on: {counts}{held_out}.")


def _is_sound(folder: Folder, shard: Shard) -> bool:
    with contextlib.suppress(DamagedError):
        check_shard(folder, shard)
        return True
    return False


def _has_old_fingerprints(increment: Increment) -> bool:
    files = increment.of_kind("fingerprints")
    has_fingerprints = any(not post_files.is_exclusion(shard) for shard in files)
    return has_fingerprints and increment.copy_rule < fingerprint.RULE_VERSION


def _schema_text(settings: RecordSettings) -> bytes:
    """Returns schema.pbtxt, which describes the records to TensorFlow's tools."""
    # Only the start of a dataset needs these, and they are slow to import.
    from google.protobuf import text_format
    from tensorflow_metadata.proto.v0 import schema_pb2

    schema = schema_pb2.Schema()
    for name, length in settings.feature_lengths().items():
        kind = schema_pb2.FLOAT if name in FLOAT_FEATURES else schema_pb2.INT
        feature = schema.feature.add(name=name, type=kind)
        feature.presence.min_fraction = 1
        if settings.layout == "continuous":
            feature.value_count.min, feature.value_count.max = 1, length
        else:
            feature.shape.dim.add(size=length)
    return text_format.MessageToString(schema).encode()
