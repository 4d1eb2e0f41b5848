"""One run of prepare, from its flags to its commit."""

import tempfile
from dataclasses import fields, replace
from itertools import islice

from beam_pipelines.batch.pipeline import run_stages
from beam_pipelines.batch.plan import Plan, check_author_key, make_plan
from beam_pipelines.batch.workspace import Workspace, has_work_folder, holding_work_folder
from beam_pipelines.core.base.checks import Checks, try_writing
from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset import admission, verifying
from beam_pipelines.core.dataset.commits import Counts
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.labelling import describe_labels
from beam_pipelines.core.dataset.log import REPORT, Conflict, Log
from beam_pipelines.core.dataset.publishing import is_published
from beam_pipelines.core.dataset.removal import remove
from beam_pipelines.core.dataset.report.report import Report, write_report_files
from beam_pipelines.core.dataset.writer import Writer
from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.core.options.preprocessing import next_command
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.describing import describe_columns
from beam_pipelines.core.reading.find_files import describe_skipped
from beam_pipelines.core.reading.posts import Post
from beam_pipelines.errors import UserError
from beam_pipelines.runners.launcher import Launcher
from beam_pipelines.stages.ranking import TermRanker
from beam_pipelines.stages.read import unpacked_size

_TRIES = 3
_RECORDS_TRIED = 100


def run(options: PrepareOptions, ranker: TermRanker) -> Counts:
    """Runs prepare, and returns this run's counts.

    An append that conflicts with another writer is planned again, on top of that writer's commit.
    """
    retries = _TRIES - 1 if options.append else 0
    for _ in range(retries):
        try:
            return _run_once(options, ranker)
        except Conflict as conflict:
            say(f"{conflict} Starting again.")
    return _run_once(options, ranker)


def _run_once(options: PrepareOptions, ranker: TermRanker) -> Counts:
    flags = [field.name for field in fields(options)]
    with Launcher(options.beam_args, flags, options.output) as launcher:
        if options.check:
            return _check(options, launcher)
        plan = make_plan(options)
        launcher.check_reachable(plan.output.path, *plan.paths)
        if plan.skipped:
            say(describe_skipped(plan.skipped))
        if columns := _describe_columns(plan):
            say(columns)
        if launcher.is_dry_run:
            return _dry_run(plan, launcher)
        if launcher.dataflow:
            launcher.dataflow.check_staging()
            launcher.dataflow.check_alone(beside_stream=options.append)
        if plan.dataset:
            return _append(plan, plan.dataset, launcher)
        if not options.overwrite and Dataset.exists(plan.output):
            return _finish_interrupted(plan)
        return _start(plan, launcher, ranker)


def _check(options: PrepareOptions, launcher: Launcher) -> Counts:
    """Tries the inputs, the output and the runner for --check, and runs no stage."""
    with Checks(options.output, *options.input, *options.exclude) as checks:
        plan = None
        with checks.of("Input") as line:
            plan = make_plan(options)
            launcher.check_reachable(*plan.paths)
            size = sum(each.file.size - each.start for each in plan.inputs)
            line += [f"{len(plan.inputs):,} to read, of {size / 1e6:,.1f} MB"]
            for reader in plan.inputs[:1]:
                posts = islice(reader.file.posts(reader.settings), _RECORDS_TRIED)
                kinds = [isinstance(record, Post) for record in posts]
                line += [f"{sum(kinds)} posts in the first {len(kinds)} records"]
            line += (each.removesuffix(".") for each in _describe_columns(plan).splitlines())
        with checks.of("Output") as line:
            launcher.check_reachable(options.output)
            if plan and not plan.dataset:
                if not options.overwrite and Dataset.exists(plan.output):
                    _interrupted_dataset(plan)
                _log_for_start(plan)
            line += [try_writing(options.output)]
        launcher.check(checks, beside_stream=options.append)
    return Counts()


def _describe_columns(plan: Plan) -> str:
    return describe_columns([reader.file for reader in plan.inputs], plan.read_settings)


def _dry_run(plan: Plan, launcher: Launcher) -> Counts:
    with tempfile.TemporaryDirectory() as path:
        workspace = Workspace(Folder(path), launcher, plan.options.append)
        with run_stages(plan, workspace, Log(Folder(path), None)):
            pass
    print("Built each stage's graph. Nothing ran, and no dataset was written.")
    return Counts()


def _start(plan: Plan, launcher: Launcher, ranker: TermRanker) -> Counts:
    """Makes a new dataset, in place of any that is there."""
    log = _log_for_start(plan)
    with holding_work_folder(plan.output, plan.work_tag) as work:
        log.sweep()
        launcher.start_workers_for(sum(map(unpacked_size, plan.inputs)))
        workspace = Workspace(work, launcher, is_appending=False)
        with run_stages(plan, workspace, log, ranker) as pending:
            writer = Writer(log, pending.cleaner)
            commit = replace(pending.commit, dataset=f"{plan.work_tag}-{pending.run.tag}")
            counts = writer.start(
                pending.run,
                commit,
                Preprocessing.read(work),
                plan.classifier_files,
                keep_files=plan.inputs_in_output,
            )
        log.sweep()  # In a bucket, an earlier try can be cancelled only once there is a log.
    print(_summary(plan, counts, Report.of(writer.dataset)))
    return counts


def _log_for_start(plan: Plan) -> Log:
    """Returns the output's log, having refused what would go wrong once the work is done."""
    old = _existing_dataset(plan)
    log = Log(plan.output, old, owner=plan.signature)
    log.check_room(plan.fixed_names)
    if old:
        verifying.check_bans_are_whole(old)
        if old.shards("removed"):  # The new dataset takes them over, and with them the key.
            check_author_key(old, plan.inputs)
        if inputs := list(filter(is_published, plan.inputs_in_output)):
            raise UserError(
                f"{plan.output.join(inputs[0])} is an input, so it would stay, and readers of its "
                "folder would find its posts twice. Choose another --output, or read a copy of it."
            )
    return log


def _append(plan: Plan, planned_on: Dataset, launcher: Launcher) -> Counts:
    if not (plan.inputs or plan.test_sets):
        # A run that was killed may have left work to finish. Adding nothing migrates nothing.
        if not planned_on.legacy_log:
            remove.apply_due(Writer.open(planned_on, plan.signature))
        print(f"{plan.options.output} already holds these files.")
        return Counts()
    with holding_work_folder(plan.output, plan.work_tag) as work:
        writer = Writer.open(planned_on, plan.signature)
        for reader in plan.inputs:
            if reader.half_written:
                remove.remove_half_written(writer, reader.half_written, planned_on)
        compared = writer.dataset
        admission.check_sources(plan.claimed, planned_on, compared)
        launcher.start_workers_for(sum(map(unpacked_size, plan.inputs)))
        workspace = Workspace(work, launcher, is_appending=True)
        with run_stages(replace(plan, dataset=compared), workspace, writer.log) as pending:
            counts = writer.add(pending.run, pending.commit, compared)
        removed = remove.apply_due(writer)
        write_report_files(writer.log)
    print(_summary(plan, counts, Report.of(writer.dataset), removed.posts))
    return counts


def _finish_interrupted(plan: Plan) -> Counts:
    """Cleans up after the same command, which was killed after its commit."""
    dataset = _interrupted_dataset(plan)
    with holding_work_folder(plan.output, plan.work_tag):
        writer = Writer.open(dataset, plan.signature)
        remove.apply_due(writer)
        write_report_files(writer.log)
    print(f"{plan.options.output} already holds these files.")
    return dataset.counts


def _interrupted_dataset(plan: Plan) -> Dataset:
    """Returns the dataset if this command made it but did not clean up, and refuses any other."""
    dataset = _existing_dataset(plan)
    is_ours = dataset and dataset.id.startswith(plan.work_tag)
    if not (dataset and is_ours and has_work_folder(plan.output, plan.work_tag)):
        raise UserError(
            f"{plan.output.path} already holds a dataset. Add --overwrite to replace it, or "
            "--append to add to it."
        )
    return dataset


def _existing_dataset(plan: Plan) -> Dataset | None:
    """Returns the output's dataset, skipping damaged commits so that it can be replaced."""
    if not Dataset.exists(plan.output):
        return None
    try:
        return Dataset.read(plan.output, faults=[])
    except UserError as error:
        raise UserError(
            f"{error} So {plan.output.path} is no dataset that can be replaced. Choose another "
            "--output."
        ) from None


def _summary(plan: Plan, counts: Counts, report: Report, removed: int = 0) -> str:
    """Returns the closing lines. `counts` are this run's, and `report` is the dataset's."""
    records, folder = report.settings.records, plan.options.output.rstrip("/")
    lines = ["", f"{counts}."] if plan.inputs else [""]
    for change, count in counts.changed.items():
        fate = "split over several rows, losing nothing" if change == "split" else change
        lines.append(f"Texts longer than a row: {count:,}, {fate}.")
    if plan.settings.classifier and counts.labels:
        lines.append(describe_labels(plan.settings.classifier.name, counts.labels))
    if removed or (plan.dataset and plan.test_sets):
        lines.append(f"Earlier posts removed, as deleted or excluded: {removed:,}.")
    if plan.preprocessing.finds_language:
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
