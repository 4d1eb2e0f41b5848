"""The stages of prepare. `run_stages` lists them in order.

Each stage is a Beam pipeline that reads files and writes files. All but the last write only
working files, and are skipped if an earlier try finished them.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any

import msgspec

from beam_pipelines.batch.plan import Plan
from beam_pipelines.batch.workspace import Workspace
from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.console import say, stage_progress
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import Commit
from beam_pipelines.core.dataset.dataset import check_sizes
from beam_pipelines.core.dataset.increment_files import IncrementWriter, WriteResult
from beam_pipelines.core.dataset.log import Conflict, Log
from beam_pipelines.core.dataset.removal.bans import join_bans, read_bans
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dataset.sources import SourceEntry
from beam_pipelines.core.dataset.writer import make_add_commit
from beam_pipelines.core.dedup.fingerprint import to_store
from beam_pipelines.core.encoding import CHARACTERS_IN_A_SHARD, HASH_RANGE
from beam_pipelines.core.languages import SAMPLE_POSTS, main_language
from beam_pipelines.core.lexicons import build_lexicon, read_lexicon
from beam_pipelines.core.options.settings import MAX_EVAL_POSTS
from beam_pipelines.core.preprocessing import PREPROCESSING_FOLDER as PREPROCESSING
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.term_counts import MIN_POSTS, WordCounts
from beam_pipelines.errors import UserError
from beam_pipelines.stages import counting, read, records
from beam_pipelines.stages.clean import BlockSummary, CleanBlocks
from beam_pipelines.stages.dedup import CompareBlocks
from beam_pipelines.stages.labelling import LabelBlocks
from beam_pipelines.stages.ranking import TermRanker
from beam_pipelines.stages.read import RawBlock
from beam_pipelines.stages.screening import Screen, ScreenBlocks

_MOST_WARNINGS = 5
_UNPACKED = "unpacked"


@dataclass(frozen=True)
class PendingIncrement:
    """Data files that have been written, and the commit that would add them to the dataset."""

    run: Run
    commit: Commit
    cleaner: Cleaner  # It has the final settings, and loads the working files' preprocessing.


@dataclass(frozen=True)
class _RawBlocks:
    """What was read. Later stages number the blocks in this order, with the test sets' last."""

    posts: list[RawBlock]
    test_sets: list[RawBlock]
    consumed: list[SourceEntry]

    @property
    def all(self) -> list[RawBlock]:
        return [*self.posts, *self.test_sets]

    @property
    def records(self) -> int:
        return sum(block.records for block in self.posts)

    @property
    def has_authors(self) -> bool:
        return any(block.has_authors for block in self.posts)

    @property
    def has_several_authors(self) -> bool:
        """False for one person's archive, of which no word could be shared by several authors."""
        known = {author for block in self.posts for author in block.some_authors or ()}
        has_unknown = any(block.some_authors is None for block in self.posts)
        return self.has_authors and (has_unknown or len(known) >= MIN_POSTS)


@contextlib.contextmanager
def run_stages(
    plan: Plan, workspace: Workspace, log: Log, ranker: TermRanker | None = None
) -> Iterator[PendingIncrement]:
    """Turns the input files into an increment, which the caller commits inside the block.

    Whatever has not been committed is deleted afterwards. A `ranker` may be loading already.
    """
    raw = _read_files(workspace, plan)
    if plan.preprocessing.finds_language:
        language = _detect_language(workspace, plan, raw)
        plan = replace(plan, preprocessing=plan.preprocessing.with_language(language))

    reused = plan.preprocessing.reused
    if not reused:
        _find_removed_posts(workspace, plan, raw, log)
    with ranker or TermRanker() as ranker:
        if reused:
            _save_preprocessing(workspace, reused)
        elif plan.preprocessing.learns_lexicon:
            _learn_lexicon(workspace, plan, raw, ranker)

    cleaner = Cleaner(
        plan.preprocessing.normalizer,
        workspace.store,
        plan.settings,
        version=plan.signature,
        has_tokenizer=reused is not None,
    )
    summaries = _normalize_and_filter(workspace, plan, raw, cleaner)
    if plan.compares_posts:
        summaries = _deduplicate(workspace, plan, raw, log)

    if not reused:
        _learn_vocabulary(workspace, plan, raw, summaries)
        cleaner = replace(cleaner, has_tokenizer=True)
        if plan.settings.records.long_text == "drop":
            # Only now is it known which posts are too long, and none may go as a copy of those.
            summaries = _normalize_and_filter(workspace, plan, raw, cleaner, is_second_pass=True)
            if plan.compares_posts:
                summaries = _deduplicate(workspace, plan, raw, log, is_second_pass=True)

    cleaner = replace(cleaner, settings=_choose_eval_fraction(plan, summaries))
    if plan.settings.classifier:
        _label_posts(workspace, plan, raw, cleaner)
    with log.run(plan.signature) as run:
        writer = _plan_shards(plan, raw, summaries, cleaner, run)
        commit = _write_records(workspace, plan, raw, summaries, writer, run)
        yield PendingIncrement(run, commit, cleaner)


def _read_files(workspace: Workspace, plan: Plan) -> _RawBlocks:
    """Reads the inputs and the test sets into raw blocks, and warns of unreadable records."""
    unpacked = _unpack_files(workspace, plan)
    post_tasks = read.plan_tasks(plan.inputs, "input", unpacked)
    test_tasks = read.plan_test_sets(plan.test_sets, plan.read_settings)

    def read_all() -> list[Any]:
        tasks = [*post_tasks, *test_tasks]
        return workspace.run_beam("read", tasks, read.ReadFiles(workspace.store))

    results = workspace.run_stage("read", "Reading", read_all)
    if unpacked:
        (workspace.store / _UNPACKED).delete_all()
    if workspace.launcher.is_dry_run:
        return _RawBlocks(posts=[], test_sets=[], consumed=[])
    posts, test_sets = read.summarize(post_tasks, results), read.summarize(test_tasks, results)
    warnings = posts.warnings + test_sets.warnings
    for warning in warnings[:_MOST_WARNINGS]:
        say(f"warning: {warning}")
    if len(warnings) > _MOST_WARNINGS:
        say(f"warning: {len(warnings) - _MOST_WARNINGS} more files have unreadable records.")
    return _RawBlocks(posts.blocks, test_sets.blocks, posts.consumed)


def _unpack_files(workspace: Workspace, plan: Plan) -> dict[InputFile, tuple[Folder, list[int]]]:
    """Unpacks the largest compressed files, and returns each one's folder and range bounds."""
    store = workspace.store / _UNPACKED
    files = {str(number): file for number, file in enumerate(read.files_to_unpack(plan.inputs))}
    if not files:
        return {}

    def unpack() -> list[Any]:
        return workspace.run_beam("unpack", files.items(), read.UnpackFiles(store))

    results = workspace.run_stage("unpack", "Decompressing", unpack)
    return {files[name]: (store / name, bounds) for name, bounds in results}


def _detect_language(workspace: Workspace, plan: Plan, raw: _RawBlocks) -> str:
    def detect() -> str:
        sample_posts = counting.SamplePosts(workspace.store, SAMPLE_POSTS / max(1, raw.records))
        sample = workspace.run_beam("language", raw.posts, sample_posts)
        return main_language(list(set(map(tuple, sample))), plan.settings.languages)

    return workspace.run_stage("language", "Finding the language", detect)


def _find_removed_posts(workspace: Workspace, plan: Plan, raw: _RawBlocks, log: Log) -> None:
    """Marks the posts that the inputs' notices and edits, or the old dataset's bans, take out."""
    inherited = log.dataset.shards("removed") if log.is_started else []
    if not (inherited or any(block.has_bans for block in raw.posts)):
        return
    store, tasks = workspace.store, list(enumerate(raw.posts))

    def find() -> None:
        expected_key = log.dataset.author_key if inherited else None
        key = AuthorKey.load(expected_key) if raw.has_authors else None
        cleaner = Cleaner(
            plan.preprocessing.normalizer, store, plan.settings, plan.signature, has_lexicon=False
        )
        screen = Screen(store, cleaner, key, compares_all_texts=bool(inherited))
        bans = [read_bans(plan.output, shard) for shard in inherited]
        for step in ("read_notices", "find_posts"):
            names = workspace.run_beam(step.replace("_", "-"), tasks, ScreenBlocks(screen, step))
            bans += (blocks.read_table(store, name) for name in names)
            screen = replace(screen, bans=f"bans/{step}.arrow")
            blocks.write_table(store, screen.bans, join_bans(bans))
        workspace.run_beam("find-retweets", tasks, ScreenBlocks(screen, "find_retweets"))

    workspace.run_stage("removed", "Finding removed posts", find)


def _learn_lexicon(workspace: Workspace, plan: Plan, raw: _RawBlocks, ranker: TermRanker) -> None:
    """Counts the words by which hashtags are split, and saves them among the working files."""
    language, seed = plan.preprocessing.normalizer.language, plan.settings.records.random_seed

    def learn() -> None:
        share = counting.LEXICON_SAMPLE_POSTS / max(1, raw.records)
        count = counting.CountLexicon(
            workspace.scratch, share, seed, language, raw.has_several_authors
        )
        terms = ranker.start().rank(workspace.run_beam("lexicon", enumerate(raw.posts), count))
        for name, content in build_lexicon(language, terms).files.items():
            workspace.store.write(f"{PREPROCESSING}/{name}", content)

    workspace.run_stage("lexicon", "Counting words", learn)


def _normalize_and_filter(
    workspace: Workspace,
    plan: Plan,
    raw: _RawBlocks,
    cleaner: Cleaner,
    is_second_pass: bool = False,
) -> list[BlockSummary]:
    """Cleans and fingerprints every raw block, and returns a summary of each block of posts."""
    name, store = "clean-again" if is_second_pass else "clean", workspace.store

    def clean() -> list[Any]:
        for folder in ("exact", "near"):  # These hold the duplicates that an earlier pass found.
            (store / folder).delete_all()
        tasks = [(index, block, index >= len(raw.posts)) for index, block in enumerate(raw.all)]
        return workspace.run_beam(name, tasks, CleanBlocks(cleaner, store, plan.compares_posts))

    title = "Dropping long texts" if is_second_pass else "Normalizing"
    results = workspace.run_stage(
        name, title, clean, done=lambda: len(store.names("clean")), total=len(raw.all)
    )
    return _summaries_of_posts(results, raw)


def _deduplicate(
    workspace: Workspace, plan: Plan, raw: _RawBlocks, log: Log, is_second_pass: bool = False
) -> list[BlockSummary]:
    """Compares the posts with each other, with the test sets, and with the dataset's posts."""
    name, stored = "dedup-again" if is_second_pass else "dedup", plan.stored_fingerprints

    def compare() -> list[Any]:
        tasks = enumerate([None] * len(raw.all) + stored)  # None marks a block of this run.
        size = sum(block.records for block in raw.all) + sum(shard.rows for shard in stored)
        transform = CompareBlocks(
            workspace.scratch, plan.output, plan.settings, plan.has_test_sets, len(raw.posts), size
        )
        return workspace.run_beam(name, tasks, transform)

    try:
        return _summaries_of_posts(workspace.run_stage(name, "Deduplicating", compare), raw)
    except UserError:
        # A rebuild deletes the fingerprint files that this stage reads.
        if plan.dataset and log.is_started and log.refresh().rebuilt_at != plan.dataset.rebuilt_at:
            raise Conflict(f"Another process has rewritten {plan.output.path}.") from None
        raise


def _learn_vocabulary(
    workspace: Workspace, plan: Plan, raw: _RawBlocks, summaries: Sequence[BlockSummary]
) -> None:
    """Learns or fits the tokenizer, and saves the whole preprocessing among the working files."""

    def count(by_character: bool) -> WordCounts:
        share = counting.VOCABULARY_SAMPLE_POSTS / max(1, sum(block.posts for block in summaries))
        seed = plan.settings.records.random_seed
        transform = counting.CountWords(
            workspace.scratch, share, seed, by_character, raw.has_several_authors
        )
        counts = workspace.run_beam("vocabulary", range(len(summaries)), transform)
        return WordCounts(chain(*counts))

    def learn() -> None:
        lexicon = read_lexicon(workspace.store / PREPROCESSING)
        _save_preprocessing(workspace, plan.preprocessing.build(lexicon, count))

    workspace.run_stage("vocabulary", "Building the vocabulary", learn)


def _choose_eval_fraction(plan: Plan, summaries: Sequence[BlockSummary]) -> Settings:
    """Returns the settings, with a lower default fraction if the corpus is large."""
    settings = plan.settings
    if plan.dataset or plan.options.eval_fraction is not None:
        return settings
    posts = sum(block.posts for block in summaries)
    if settings.eval_after and posts and not any(block.has_dates for block in summaries):
        raise UserError(
            "--eval_after needs dates, and no post has one. Name them with --time_field."
        )
    max_eval_fraction = float(f"{MAX_EVAL_POSTS / max(1, posts):.2g}")
    return replace(settings, eval_fraction=min(settings.eval_fraction, max_eval_fraction))


def _label_posts(workspace: Workspace, plan: Plan, raw: _RawBlocks, cleaner: Cleaner) -> None:
    """Labels each block's posts and copies. It may take hours, so it resumes at a block."""
    store = workspace.store
    if plan.dataset:  # Workers load its classifier from where it lies, without another copy.
        cleaner = replace(cleaner, preprocessing=plan.output)

    def label() -> None:
        for name, content in plan.classifier_files.items():
            store.write(name, content)
        done = set(store.names("labels"))
        tasks = [i for i in range(len(raw.posts)) if blocks.block_name("labels", i) not in done]
        transform = LabelBlocks(cleaner, store, workspace.launcher.cores_per_worker)
        workspace.run_beam("labels", tasks, transform)

    workspace.run_stage(
        "labels", "Labelling", label, done=lambda: len(store.names("labels")), total=len(raw.posts)
    )


def _plan_shards(
    plan: Plan, raw: _RawBlocks, summaries: Sequence[BlockSummary], cleaner: Cleaner, run: Run
) -> IncrementWriter:
    """Returns a writer that knows where the split falls, and how many shards each side has."""
    author_key = None
    if raw.has_authors:
        author_key = AuthorKey.load(plan.dataset.author_key if plan.dataset else None)
    fraction = cleaner.settings.eval_fraction
    eval_below = int(fraction * HASH_RANGE)
    if fraction and summaries and not plan.dataset:  # Neither side of a new dataset may be empty.
        lowest = min(block.lowest_hash for block in summaries)
        highest = max(block.highest_hash for block in summaries)
        eval_below = min(max(eval_below, lowest + 1), highest)
    characters = sum(block.characters for block in summaries)
    if cleaner.settings.eval_after:
        fraction = sum(block.late_characters for block in summaries) / max(1, characters)
    shards = characters / CHARACTERS_IN_A_SHARD
    return IncrementWriter(
        cleaner,
        run.output,
        author_key,
        eval_below=eval_below,
        train_shards=max(1, math.ceil(shards * (1 - fraction))),
        eval_shards=max(1, math.ceil(shards * fraction)),
    )


def _write_records(
    workspace: Workspace,
    plan: Plan,
    raw: _RawBlocks,
    summaries: Sequence[BlockSummary],
    writer: IncrementWriter,
    run: Run,
) -> Commit:
    """Writes the data files into the dataset's folder, and returns the commit that adds them."""
    launcher = workspace.launcher
    # Running text is split at one character. Each task is told how far ahead that lies.
    starts = [0, *accumulate(block.characters for block in summaries)]
    train_characters = int(starts[-1] * (1 - writer.cleaner.settings.eval_fraction))
    tasks = [(index, train_characters - start) for index, start in enumerate(starts[:-1])]
    run.declare_blocks(max(len(raw.all), writer.train_shards, writer.eval_shards))

    def files_done() -> int:
        names = run.folder.names("corpus") + run.folder.names("train")
        return sum(run.tag in name and "-eval" not in name for name in names)

    with stage_progress("Writing records", files_done, len(tasks) + writer.train_shards):
        transform = records.WriteRecords(writer, workspace.scratch, len(tasks))
        try:
            outputs = workspace.run_beam("records", tasks, transform, tag=f"-{run.tag}")
        finally:  # What a job writes after a clean-up would be on no run's list.
            run.in_doubt = bool(launcher.dataflow and launcher.dataflow.may_be_busy)
    result = WriteResult.total(map(records.parse_result, outputs))
    _check_nothing_was_lost(result, raw.records)
    if not (raw.records or plan.dataset or launcher.is_dry_run):
        raise UserError(f"No post is left to train on: {result.counts}.")
    for index in range(len(raw.posts), len(raw.all)):
        fingerprints = blocks.read_table(workspace.store, blocks.block_name("fingerprints", index))
        result.shards.append(run.output.write_table("excluded", index, to_store(fingerprints)))
    check_sizes(run.folder, result.shards)
    return make_add_commit(run, result, [*raw.consumed, *plan.other_entries], writer.author_key)


def _check_nothing_was_lost(result: WriteResult, records_read: int) -> None:
    lost = records_read - result.counts.read
    if lost:
        raise UserError(f"The runner lost {lost:,} records, so nothing was committed.")
    if result.pending_segments:
        raise OSError(  # Unlike a UserError, it leaves the finished stages in place.
            f"The runner lost {result.pending_segments:,} texts on their way to the records, so "
            "nothing was committed. Run the same command to write them again."
        )


def _save_preprocessing(workspace: Workspace, preprocessing: Preprocessing) -> None:
    for name, content in preprocessing.files.items():
        workspace.store.write(name, content)


def _summaries_of_posts(results: list[Any], raw: _RawBlocks) -> list[BlockSummary]:
    """Parses a stage's outputs, and returns them in block order, without the test sets'."""
    summaries = sorted(msgspec.convert(results, list[BlockSummary]), key=lambda block: block.index)
    return summaries[: len(raw.posts)]
