"""The stages of a run, in order. Each is a pipeline, skipped if an earlier try finished it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any

import apache_beam as beam
import orjson

from beam_pipelines.batch.plan import Plan
from beam_pipelines.batch.workspace import Workspace
from beam_pipelines.core.base import blocks, processes
from beam_pipelines.core.base.console import say, showing
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import Commit, Source
from beam_pipelines.core.dataset.dataset import check_sizes
from beam_pipelines.core.dataset.post_files import Output
from beam_pipelines.core.dataset.record_files import CHARACTERS_IN_A_SHARD, RecordWriter, Written
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dataset.writer import addition
from beam_pipelines.core.dedup.fingerprint import to_store
from beam_pipelines.core.languages import SAMPLE_POSTS, main_language
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.options import settings as defaults
from beam_pipelines.core.options.preprocessing import build_preprocessing
from beam_pipelines.core.preprocessing import FOLDER as PREPROCESSING
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.term_counts import WordCounts
from beam_pipelines.errors import UserError
from beam_pipelines.runners.launcher import Launcher
from beam_pipelines.stages import counting, read, records
from beam_pipelines.stages.clean import CleanBlocks, Extent
from beam_pipelines.stages.compare_blocks import CompareBlocks
from beam_pipelines.stages.ranking import Ranker
from beam_pipelines.stages.read import RawBlock
from beam_pipelines.stages.shuffle import Scratch
from beam_pipelines.stages.wiring import SaveResults

_MOST_WARNINGS = 5


@dataclass(frozen=True)
class Judged:
    """Every record has its verdict, in the working files."""

    cleaner: Cleaner
    extents: list[Extent]
    exclusions: range  # The blocks of the test sets.
    records: int


class Job:
    def __init__(
        self, plan: Plan, workspace: Workspace, launcher: Launcher, ranker: Ranker | None = None
    ) -> None:
        self._plan, self._workspace, self._launcher = plan, workspace, launcher
        self._ranker = ranker or Ranker()  # One that is given may be loading already.
        self._store = workspace.store
        self._scratch = Scratch(workspace.store, spill=not launcher.is_dataflow)
        self._consumed: list[Source] = []
        self._seed = plan.settings.records.random_seed
        self._stored = plan.dataset.shards("fingerprints") if plan.dataset else []
        self._excluding = bool(plan.exclusions) or any(map(post_files.is_exclusion, self._stored))
        self._comparing = self._excluding or plan.settings.dedup != "none"

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.read(self._store)

    def judge(self) -> Judged:
        """All the stages that write only working files, and so can be resumed."""
        posts, exclusions = self._read()
        self._plan = plan = self._with_language(posts)
        with self._ranker:
            self._learn_lexicon(posts)
        cleaner = Cleaner(
            plan.normalizer, self._store, plan.settings, plan.signature, bool(plan.preprocessing)
        )
        extents = self._sift(cleaner, posts, exclusions)
        self._learn_vocabulary(extents)
        if plan.settings.records.long_text == "drop" and not cleaner.has_tokenizer:
            # Only now is it known which posts are too long, and none may go as a copy of those.
            extents = self._sift(replace(cleaner, has_tokenizer=True), posts, exclusions, "-again")
        return Judged(
            replace(cleaner, settings=self._with_split(extents), has_tokenizer=True),
            extents,
            range(len(posts), len(posts) + len(exclusions)),
            sum(block.records for block in posts),
        )

    def write(self, run: Run, judged: Judged) -> Commit:
        """Writes the data files, and gives the commit that would add them."""
        plan, extents, key = self._plan, judged.extents, None
        if any(extent.has_authors for extent in extents):
            key = AuthorKey.load(plan.dataset.author_key if plan.dataset else None)
        writer = self._record_writer(run.output, judged, key)
        starts = [0, *accumulate(extent.characters for extent in extents)]
        boundary = int(starts[-1] * (1 - judged.cleaner.settings.eval_fraction))
        tasks = [(index, boundary - start) for index, start in enumerate(starts[:-1])]
        run.will_write(max(judged.exclusions.stop, writer.train_shards, writer.eval_shards))

        def done() -> int:
            names = run.folder.names("corpus") + run.folder.names("train")
            return sum(f"/{run.tag}-" in name and "-eval" not in name for name in names)

        with showing("Writing records", done, len(tasks) + writer.train_shards):
            write = records.WriteRecords(writer, self._scratch, len(tasks))
            try:
                results = self._beam("records", tasks, write, f"-{run.tag}")
            finally:  # What a job writes after a clean-up would be on no run's list.
                run.in_doubt = bool(self._launcher.dataflow and self._launcher.dataflow.may_be_busy)
        written = Written.total(map(Written.from_json, results))
        if lost := judged.records - written.counts.read:
            raise UserError(f"The runner lost {lost:,} records, so nothing was committed.")
        if written.unwritten:
            raise OSError(  # Unlike a UserError, it leaves the finished stages in place.
                f"The runner lost {written.unwritten:,} texts on their way to the records, so "
                "nothing was committed. Run the same command to write them again."
            )
        if not (judged.records or plan.dataset or self._launcher.is_dry_run):
            raise UserError(f"No post is left to train on: {written.counts}.")
        for index in judged.exclusions:
            table = blocks.read_table(self._store, blocks.block_name("fingerprints", index))
            written.shards.append(run.output.write_table("excluded", index, to_store(table)))
        check_sizes(run.folder, written.shards)
        return addition(run, written, [*self._consumed, *plan.noted], key)

    def _read(self) -> tuple[list[RawBlock], list[RawBlock]]:
        plan = self._plan
        inputs = read.plan_tasks(plan.inputs, "input")
        exclusions = read.plan_exclusions(plan.exclusions, plan.reading)
        results = self._stage(
            "read",
            "Reading",
            lambda: self._beam("read", [*inputs, *exclusions], read.ReadFiles(self._store)),
        )
        if self._launcher.is_dry_run:
            return [], []
        posts, excluded = read.gather(inputs, results), read.gather(exclusions, results)
        self._consumed, warnings = posts.consumed, posts.warnings + excluded.warnings
        for warning in warnings[:_MOST_WARNINGS]:
            say(f"warning: {warning}")
        if len(warnings) > _MOST_WARNINGS:
            say(f"warning: {len(warnings) - _MOST_WARNINGS} more files have unreadable records.")
        return posts.blocks, excluded.blocks

    def _with_language(self, posts: Sequence[RawBlock]) -> Plan:
        plan = self._plan

        def choose() -> str:
            share = SAMPLE_POSTS / max(1, sum(block.records for block in posts))
            sample = self._beam("language", posts, counting.SamplePosts(self._store, share))
            return main_language(list(set(map(tuple, sample))), plan.settings.languages)

        if not plan.finds_language:
            return plan
        found = self._stage("language", "Finding the language", choose)
        return replace(plan, normalizer=replace(plan.normalizer, language=found))

    def _learn_lexicon(self, posts: Sequence[RawBlock]) -> None:
        plan = self._plan

        def learn() -> None:
            share = counting.LEXICON_SAMPLE_POSTS / max(1, sum(block.records for block in posts))
            count = counting.CountLexicon(
                self._scratch, share, self._seed, plan.normalizer.language
            )
            terms = self._ranker.start().rank(self._beam("lexicon", posts, count))
            for name, content in Lexicon.build(plan.normalizer.language, terms).files.items():
                self._store.write(f"{PREPROCESSING}/{name}", content)

        if plan.preprocessing:
            self._save(plan.preprocessing)
        elif plan.normalizer.splits_hashtags:
            self._stage("lexicon", "Counting words", learn)

    def _sift(
        self,
        cleaner: Cleaner,
        posts: Sequence[RawBlock],
        exclusions: Sequence[RawBlock],
        again: str = "",
    ) -> list[Extent]:
        """Cleans and deduplicates."""
        plan, new = self._plan, [*posts, *exclusions]

        def clean() -> list[Any]:
            for verdicts in ("exact", "near"):
                (self._store / verdicts).delete_all()
            tasks = [(index, block, index >= len(posts)) for index, block in enumerate(new)]
            transform = CleanBlocks(cleaner, self._store, self._comparing)
            return self._beam(f"clean{again}", tasks, transform)

        def compare() -> list[Any]:
            tasks = enumerate([*(None for _ in new), *self._stored])
            size = sum(block.records for block in new) + sum(shard.rows for shard in self._stored)
            find = CompareBlocks(
                self._scratch, plan.output, plan.settings, self._excluding, len(posts), size
            )
            return self._beam(f"dedup{again}", tasks, find)

        results = self._stage(
            f"clean{again}",
            "Dropping long texts" if again else "Normalizing",
            clean,
            done=lambda: len(self._store.names("clean")),
            total=len(new),
        )
        if self._comparing:
            results = self._stage(f"dedup{again}", "Deduplicating", compare)
        return _extents(results)[: len(posts)]

    def _learn_vocabulary(self, extents: Sequence[Extent]) -> None:
        def count(by_character: bool) -> WordCounts:
            share = counting.VOCABULARY_SAMPLE_POSTS / max(
                1, sum(extent.posts for extent in extents)
            )
            words = counting.CountWords(self._scratch, share, self._seed, by_character)
            return WordCounts(chain(*self._beam("vocabulary", range(len(extents)), words)))

        def learn() -> None:
            plan, lexicon = self._plan, Lexicon.read(self._store / PREPROCESSING)
            self._save(
                build_preprocessing(plan.options, plan.normalizer, lexicon, plan.tokenizer, count)
            )

        if not self._plan.preprocessing:
            self._stage("vocabulary", "Building the vocabulary", learn)

    def _with_split(self, extents: Sequence[Extent]) -> Settings:
        plan, settings = self._plan, self._plan.settings
        posts = sum(extent.posts for extent in extents)
        if plan.dataset or plan.options.eval_fraction is not None:
            return settings
        if settings.eval_after and posts and not any(extent.has_dates for extent in extents):
            raise UserError(
                "--eval_after needs dates, and no post has one. Name them with --time_field."
            )
        enough = float(f"{defaults.MOST_EVAL_POSTS / max(1, posts):.2g}")
        return replace(settings, eval_fraction=min(settings.eval_fraction, enough))

    def _record_writer(self, output: Output, judged: Judged, key: AuthorKey | None) -> RecordWriter:
        extents, settings = judged.extents, judged.cleaner.settings
        fraction, characters = settings.eval_fraction, sum(each.characters for each in extents)
        eval_below = int(fraction * 2**64)
        if fraction and extents and not self._plan.dataset:  # Leave neither side empty.
            lowest = min(extent.lowest_hash for extent in extents)
            highest = max(extent.highest_hash for extent in extents)
            eval_below = min(max(eval_below, lowest + 1), highest)
        if settings.eval_after:
            fraction = sum(extent.late_characters for extent in extents) / max(1, characters)
        shards = characters / CHARACTERS_IN_A_SHARD
        train, held_out = (max(1, math.ceil(shards * part)) for part in (1 - fraction, fraction))
        return RecordWriter(judged.cleaner, output, key, eval_below, train, held_out)

    def _save(self, preprocessing: Preprocessing) -> None:
        for name, content in preprocessing.files.items():
            self._store.write(name, content)

    def _stage(
        self,
        name: str,
        title: str,
        work: Callable[[], object],
        done: Callable[[], int] | None = None,
        total: int = 0,
    ) -> Any:
        """The result of `work` as JSON, from now or from an earlier try."""
        if self._workspace.is_done(name):
            say(f"{title:<24}already done")
        else:
            with showing(title, done, total):
                self._workspace.finish(name, work())
            processes.release_memory()
        return self._workspace.result(name)

    def _beam(
        self, name: str, elements: Iterable[Any], transform: beam.PTransform, tag: str = ""
    ) -> list[Any]:
        """Runs `transform` on `elements`. Its outputs, which must be small, come back as JSON.

        In a bucket the same command may be running twice, so outputs that differ need a `tag`.
        """
        store, path, elements = self._store, f"results/{name}{tag}.json", list(elements)
        if dataflow := self._launcher.dataflow:  # Another run may have begun between two jobs.
            dataflow.check_alone(beside_stream=self._plan.options.append)
        if elements or self._launcher.is_dry_run:
            steps = beam.Create(elements) | name.title() >> transform | SaveResults(store, path)
            self._launcher.run(name, lambda pipeline: pipeline | name >> steps)
        return orjson.loads(store.read(path)) if store.exists(path) else []


def _extents(results: Iterable[dict[str, Any]]) -> list[Extent]:
    return sorted((Extent(**result) for result in results), key=lambda extent: extent.index)
