"""The one writer: prepare, the stream and the Dataflow graph all add their posts through it."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import admission, authors, post_files
from beam_pipelines.core.dataset.commits import Commit, Counts, DamagedError, Header, Shard, Source
from beam_pipelines.core.dataset.dataset import Dataset, Increment
from beam_pipelines.core.dataset.log import Log
from beam_pipelines.core.dataset.rebuilding import Drops, cleaner_of, rebuild, replace_increments
from beam_pipelines.core.dataset.record_files import Written
from beam_pipelines.core.dataset.removal.bans import Bans, Search
from beam_pipelines.core.dataset.report.report import write_views
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dedup import fingerprint
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.records.schema import FLOAT_FEATURES, RecordSettings
from beam_pipelines.core.settings import Settings
from beam_pipelines.errors import UserError


def addition(
    run: Run,
    written: Written,
    consumed: Sequence[Source] = (),
    author_key: authors.AuthorKey | None = None,
) -> Commit:
    """The commit that would add a run's files."""
    return Commit(
        operation="add",
        tag=run.tag,
        counts=written.counts,
        consumed=tuple(consumed),
        copy_rule=fingerprint.RULE_VERSION,
        author_key=author_key.digest if author_key else None,
        shards=written.finished(run.output) if written.counts.read else tuple(written.shards),
    )


def fixed_files(preprocessing: Preprocessing, settings: Settings) -> dict[str, bytes]:
    return {**preprocessing.files, "schema.pbtxt": schema_text(settings.records)}


class Writer:
    def __init__(self, log: Log, cleaner: Cleaner) -> None:
        self.log, self.cleaner = log, cleaner
        self.bans = Bans()
        self._limit = admission.AuthorLimit(log.folder, cleaner.settings.max_posts_per_author)

    @classmethod
    def open(cls, dataset: Dataset, owner: str = "") -> Self:
        """Makes the cheap checks, finishes what dead writers left, and upgrades what is old."""
        log = Log(dataset.folder, dataset, owner)
        log.refresh().check()
        writer = cls(log, cleaner_of(log.dataset))
        had_dead_runs = log.sweep()
        if writer._upgrade() or had_dead_runs:
            write_views(log)
        return writer

    @classmethod
    def create_empty(
        cls, folder: Folder, preprocessing: Preprocessing, settings: Settings, owner: str = ""
    ) -> Self:
        log = Log(folder, None, owner)
        with log.run() as run:
            writer = cls(log, Cleaner(preprocessing.settings, folder, settings, run.tag))
            writer.start(run, addition(run, Written()), preprocessing)
        return cls.open(log.dataset, owner)

    @property
    def dataset(self) -> Dataset:
        return self.log.dataset

    def start(
        self, run: Run, commit: Commit, preprocessing: Preprocessing, sparing: Collection[str] = ()
    ) -> Counts:
        """Makes a dataset of a run's files, in place of any other. Gives the committed counts."""
        settings, tokenizer = self.cleaner.settings, preprocessing.tokenizer
        files = fixed_files(preprocessing, settings)
        listed = tuple(Shard.of(name, content) for name, content in files.items())
        header = Header(settings, tokenizer.digest, tokenizer.vocab_size, listed)
        identity, is_started = commit.dataset or run.tag, False
        with self._runs(run) as runs:
            while not is_started:
                bans, author_key = self._inherited_bans(commit.author_key)
                commit = runs.without(self._inadmissible(commit, None, None), commit, self.cleaner)
                if commit.counts.read and not any(shard.kind == "train" for shard in commit.shards):
                    held_out = f", and {commit.counts.kept:,} held out" * bool(commit.counts.kept)
                    raise UserError(f"No post is left to train on: {commit.counts}{held_out}.")
                first = replace(commit, operation="start", header=header, dataset=identity)
                first = replace(first, shards=(*commit.shards, *bans), author_key=author_key)
                is_started = self.log.try_start(first, files, *runs.all, sparing=sparing)
            self.cleaner = replace(self.cleaner, preprocessing=self.log.folder, version=run.tag)
            write_views(self.log)
        return commit.counts

    def add(self, run: Run, commit: Commit, planned_on: Dataset, *others: Run) -> Counts:
        """Commits the files of a run and any `others`, whose posts were compared with `planned_on`.

        Whatever has been committed since is compared now. Gives the counts that were committed.
        """
        log, compared = self.log, planned_on
        with self._runs(*others, run) as runs:
            log.refresh()
            while commit.tag not in (now := log.dataset).tags:
                admission.check_sources(commit.consumed, planned_on, now)
                authors.check_same(now.author_key, commit.author_key)
                try:
                    drops = self._inadmissible(commit, compared, now)
                except DamagedError:
                    if log.refresh().rebuilt_at == now.rebuilt_at:
                        raise
                    continue
                commit, compared = runs.without(drops, commit, self.cleaner), now
                if log.try_commit(commit, *runs.all):
                    break
        return commit.counts

    def _inherited_bans(self, author_key: str | None) -> tuple[list[Shard], str | None]:
        """What was removed from a dataset stays out of one that replaces it, under the same key."""
        if not self.log.is_started:
            return [], author_key
        old, shards = self.log.dataset, []
        for shard in old.shards("removed"):
            with contextlib.suppress(DamagedError):  # A damaged dataset can be replaced.
                self.bans = self.bans.with_files(old.folder, [shard])
                shards.append(shard)
        inherited = old.author_key if shards else None
        authors.check_same(inherited, author_key)
        return shards, inherited or author_key

    def _inadmissible(self, commit: Commit, compared: Dataset | None, now: Dataset | None) -> Drops:
        folder, shards = self.log.folder, commit.shards
        if now:
            self.bans = self.bans.with_files(folder, now.shards("removed"))
        # A stream's own notices wait for its next removal: most of its batches would be rebuilt.
        bans = self.bans if commit.streamed_at else self.bans.with_files(folder, shards)
        search = Search(folder, self.cleaner, bans, is_arriving=True)
        search.run(shards)
        if now and compared and now.commit > compared.commit:
            newer = [each for each in now.increments if each.arrived > compared.commit]
            admission.check_messages(folder, shards, newer)
            held = [shard for each in newer for shard in each.of_kind("fingerprints")]
            admission.find_copies(folder, self.cleaner, shards, held, search.drops)
        self._limit.find_excess(shards, now.shards("corpus") if now else [], search.drops)
        return search.drops

    @contextlib.contextmanager
    def _runs(self, *first: Run) -> Iterator["_Runs"]:
        with contextlib.ExitStack() as stack:
            yield _Runs(self.log, stack, [*first])

    def _upgrade(self) -> bool:
        """Migrates format 1, and rebuilds fingerprints whose rule is older. Was there any?"""
        log, upgraded = self.log, False
        while True:
            now = log.refresh()
            stale = [each for each in now.increments if _has_old_fingerprints(each)]
            if not (stale or now.format_1_files):
                return upgraded
            with log.unless_overtaken():
                if now.format_1_files:
                    self._migrate(now)
                else:
                    replace_increments(log, self.cleaner, stale[:1], Drops())
            upgraded = True

    def _migrate(self, old: Dataset) -> None:
        files = {shard.path: old.read_shard(shard) for shard in old.header.files}
        stored = [shard for increment in old.increments for shard in increment.shards]
        with self.log.run() as run:
            shards, counts = rebuild(run, self.cleaner, stored, Drops(), is_format_1=True)
            commit = Commit(
                operation="start",
                tag=run.tag,
                dataset=old.id,
                header=old.header,
                counts=counts,
                consumed=tuple(old.sources.values()),
                copy_rule=fingerprint.RULE_VERSION,
                shards=shards,
            )
            self.log.try_start(commit, files, run)


@dataclass
class _Runs:
    """The run that wrote an increment, and those that rewrote it before its commit."""

    log: Log
    stack: contextlib.ExitStack
    all: list[Run]

    def without(self, drops: Drops, commit: Commit, cleaner: Cleaner) -> Commit:
        if not drops.touches(commit.shards):
            return commit
        self.all[-1].will_retire(shard.path for shard in commit.shards)
        self.all.append(self.stack.enter_context(self.log.run()))
        shards, counts = rebuild(self.all[-1], cleaner, commit.shards, drops)
        return replace(commit, shards=shards, counts=counts)


def _has_old_fingerprints(increment: Increment) -> bool:
    own = [s for s in increment.of_kind("fingerprints") if not post_files.is_exclusion(s)]
    return bool(own) and increment.copy_rule < fingerprint.RULE_VERSION


def schema_text(settings: RecordSettings) -> bytes:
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
