"""One run of prepare, from its flags to its commit."""

import tempfile
from dataclasses import fields, replace
from itertools import islice

from beam_pipelines.batch.pipeline import Job
from beam_pipelines.batch.plan import Plan, make_plan
from beam_pipelines.batch.workspace import Workspace
from beam_pipelines.core.base.checks import Checks, try_writing
from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset import admission
from beam_pipelines.core.dataset.commits import Counts
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.inputs.half_written import take_back
from beam_pipelines.core.dataset.log import REPORT, Conflict, Log
from beam_pipelines.core.dataset.removal import remove
from beam_pipelines.core.dataset.report.report import Report, write_views
from beam_pipelines.core.dataset.writer import Writer
from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.core.options.preprocessing import next_command
from beam_pipelines.core.reading.find_files import describe
from beam_pipelines.core.reading.posts import Post
from beam_pipelines.errors import UserError
from beam_pipelines.runners.launcher import Launcher
from beam_pipelines.stages.ranking import Ranker
from beam_pipelines.stages.read import unpacked_size

_TRIES = 3
_RECORDS_TRIED = 100


def run(options: PrepareOptions, ranker: Ranker) -> Counts:
    """An append that another writer overtakes is planned again, on what that one has left."""
    for _ in range(_TRIES - 1 if options.append else 0):
        try:
            return _run_once(options, ranker)
        except Conflict as conflict:
            say(f"{conflict} Starting again.")
    return _run_once(options, ranker)


def _run_once(options: PrepareOptions, ranker: Ranker) -> Counts:
    flags = [field.name for field in fields(options)]
    with Launcher(options.beam_args, flags, options.output) as launcher:
        if options.check:
            return _check(options, launcher)
        plan = make_plan(options)
        launcher.check_reachable(plan.output.path, *plan.paths)
        if plan.skipped:
            say(describe(plan.skipped))
        if launcher.is_dry_run:
            return _rehearse(plan, launcher)
        if launcher.dataflow:
            launcher.dataflow.check_staging()
            launcher.dataflow.check_alone(beside_stream=options.append)
        if plan.dataset:
            return _append(plan, plan.dataset, launcher)
        if not options.overwrite and Dataset.exists(plan.output):
            return _finish_interrupted(plan)
        return _start(plan, launcher, ranker)


def _check(options: PrepareOptions, launcher: Launcher) -> Counts:
    with Checks(options.output, *options.input, *options.exclude) as checks:
        plan = None
        with checks.of("Input") as line:
            plan = make_plan(options)
            launcher.check_reachable(*plan.paths)
            size = sum(each.file.size - each.start for each in plan.inputs)
            line += [f"{len(plan.inputs):,} to read, of {size / 1e6:,.1f} MB"]
            for reading in plan.inputs[:1]:
                posts = islice(reading.file.posts(reading.settings), _RECORDS_TRIED)
                kinds = [isinstance(record, Post) for record in posts]
                line += [f"{sum(kinds)} posts in the first {len(kinds)} records"]
        with checks.of("Output") as line:
            launcher.check_reachable(options.output)
            if plan and not plan.dataset:
                if not options.overwrite and Dataset.exists(plan.output):
                    _interrupted(plan)
                Log(plan.output, _existing(plan)).check_room(plan.fixed_names)
            line += [try_writing(options.output)]
        launcher.check(checks, beside_stream=options.append)
    return Counts()


def _rehearse(plan: Plan, launcher: Launcher) -> Counts:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(plan, Workspace(Folder(folder)), launcher)
        with Log(Folder(folder), None).run() as run:
            job.write(run, job.judge())
    print("Built each stage's graph. Nothing ran, and no dataset was written.")
    return Counts()


def _start(plan: Plan, launcher: Launcher, ranker: Ranker) -> Counts:
    log = Log(plan.output, _existing(plan), owner=plan.signature)
    log.check_room(plan.fixed_names)
    with Workspace.held(plan.output, plan.signature) as workspace:
        log.sweep()
        launcher.size_for(sum(map(unpacked_size, plan.inputs)))
        job = Job(plan, workspace, launcher, ranker)
        judged = job.judge()
        with log.run(plan.signature) as run:
            commit = job.write(run, judged)
            writer = Writer(log, judged.cleaner)
            identity = f"{plan.signature[:16]}-{run.tag}"
            counts = writer.start(
                run, replace(commit, dataset=identity), job.preprocessing, plan.inputs_in_output
            )
        log.sweep()  # In a bucket, an earlier try can be cancelled only once there is a log.
    print(of_run(plan, counts, Report.of(writer.dataset)))
    return counts


def _append(plan: Plan, planned_on: Dataset, launcher: Launcher) -> Counts:
    if not (plan.inputs or plan.exclusions):
        if not planned_on.format_1_files:  # A run that was killed may have left work to finish.
            remove.apply_due(Writer.open(planned_on, plan.signature))
        print(f"{plan.options.output} already holds these files.")
        return Counts()
    with Workspace.held(plan.output, plan.signature) as workspace:
        writer = Writer.open(planned_on, plan.signature)
        for reading in plan.inputs:
            take_back(writer, reading, planned_on)
        log, compared = writer.log, writer.dataset
        admission.check_sources(plan.claimed, planned_on, compared)
        launcher.size_for(sum(map(unpacked_size, plan.inputs)))
        job = Job(replace(plan, dataset=compared), workspace, launcher)
        try:
            judged = job.judge()
        except UserError:
            if log.refresh().rebuilt_at != compared.rebuilt_at:  # Its fingerprints have moved.
                raise Conflict(f"Another process has rewritten {plan.output.path}.") from None
            raise
        with log.run(plan.signature) as run:
            counts = writer.add(run, job.write(run, judged), compared)
        removed = remove.apply_due(writer)
        write_views(log)
    print(of_run(plan, counts, Report.of(writer.dataset), removed.posts))
    return counts


def _finish_interrupted(plan: Plan) -> Counts:
    dataset = _interrupted(plan)
    with Workspace.held(plan.output, plan.signature):
        write_views(Writer.open(dataset, plan.signature).log)
    print(f"{plan.options.output} already holds these files.")
    return dataset.counts


def _interrupted(plan: Plan) -> Dataset:
    """A run may be killed between its commit and its clean-up."""
    dataset = _existing(plan)
    is_ours = dataset and dataset.id.startswith(plan.signature[:16])
    if not (dataset and is_ours and Workspace.is_left(plan.output, plan.signature)):
        raise UserError(
            f"{plan.output.path} already holds a dataset. Add --overwrite to replace it, or "
            "--append to add to it."
        )
    return dataset


def _existing(plan: Plan) -> Dataset | None:
    """As far as its log can be read, so that a damaged dataset can be replaced."""
    if not Dataset.exists(plan.output):
        return None
    try:
        return Dataset.read(plan.output, faults=[])
    except UserError as error:
        raise UserError(
            f"{error} So {plan.output.path} is no dataset that can be replaced. Choose another "
            "--output."
        ) from None


def of_run(plan: Plan, counts: Counts, report: Report, removed: int = 0) -> str:
    """`counts` are the run's own, and `report` is of the whole dataset."""
    records, folder = report.settings.records, plan.options.output.rstrip("/")
    lines = ["", f"{counts}."] if plan.inputs else [""]
    for change, count in counts.changed.items():
        fate = "split over several rows, losing nothing" if change == "split" else change
        lines.append(f"Texts longer than a row: {count:,}, {fate}.")
    if removed or (plan.dataset and plan.exclusions):
        lines.append(f"Earlier posts removed, as deleted or excluded: {removed:,}.")
    if plan.finds_language:
        language = report.preprocessing.settings.language
        lines.append(
            "No word list fits the posts' language, so hashtags are split by the corpus alone."
            if language == "none"
            else f"Language, taken from the posts: {language}. --language names another."
        )
    if plan.dataset:
        lines.append(f"The dataset now holds {report.dataset.counts.kept:,} posts.")
    lines += [
        f"{report.rows('train'):,} train and {report.rows('eval'):,} eval rows of "
        f"{records.max_seq_length} tokens, {report.fill:.1%} full.",
        f"{report.preprocessing.tokenizer.vocab_size:,} pieces in the vocabulary; "
        f"{report.unknown_share:.2%} of tokens are unknown.",
        f"Report: {folder}/{REPORT}",
    ]
    command = next_command(plan.options, report.preprocessing, records)
    return "\n".join([*lines, f"\nNext: {command}"])
