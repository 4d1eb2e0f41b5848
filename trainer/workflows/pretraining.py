"""Pre-trains a language model on a dataset: the body of rondine-train."""

import functools
import math
import shlex
from dataclasses import replace

from beam_pipelines.core.base.checks import CannotTell, Checks, try_writing
from beam_pipelines.core.records.schema import RecordSettings
from trainer.families import family_of
from trainer.families.config import ModelConfig
from trainer.families.config_files import preset_names
from trainer.families.family import ENCODER
from trainer.families.options import KEYS_SET_BY_DATA, ArchitectureOptions, check_flags_apply
from trainer.tasks import PRETRAINING_TASKS, pretraining_task
from trainer.tasks.task import PretrainingTask
from trainer.training import loop
from trainer.training.backend_errors import explaining_failures
from trainer.training.data.corpus import Corpus, open_corpus
from trainer.training.data.following import CorpusFollower, wait_for_records
from trainer.training.devices import Devices, connect, enable_lanes, may_use_lanes
from trainer.training.options import TrainOptions
from trainer.training.outcome import Metrics, Outcome
from trainer.training.plan import Plan, plan_pretraining
from trainer.training.start import Start, StartFinder


def run(options: TrainOptions, owns_process: bool) -> Outcome:
    """Opens the data, plans the run, and trains.

    Only a run that `owns_process` may change TensorFlow's threads, as that cannot be undone.
    """
    if options.check:
        _check(options)
        return Outcome(0, {})
    if options.follow:
        wait_for_records(options.data)

    # Lanes depend on the model and must be enabled before connecting, but any device other than a
    # lone CPU must be connected before the data is opened.
    open_once = functools.cache(lambda: open_data_and_model(options))
    if owns_process and may_use_lanes(options):
        _, start = open_once()
        enable_lanes(options, start.config)
    devices = connect(options)
    corpus, start = open_once()

    task = _make_task(options, corpus, start.config)
    plan = _plan(options, devices, start, corpus, task)
    if not corpus.has_held_out_rows:
        devices.say("No records are held out, so evaluation uses training rows. See --eval_data.")
    outcome = loop.fit(plan, task, CorpusFollower(corpus, task.use_corpus, polls=options.follow))

    if not (outcome.stopped_by or options.eval_only):
        if _is_worse_than_guessing(outcome.metrics):
            devices.say(
                "On held-out posts, the model does worse than guessing from token frequencies. "
                "It has too few posts to learn more than those, or too few steps."
            )
        folder, kind = shlex.quote(options.model_dir), family_of(start.config).kind
        devices.say(f"Next: rondine-predict --model_dir={folder} --text='{kind.example}'")
        if kind is ENCODER:
            flags = f"--init_checkpoint={folder} --train_file=labels.csv --model_dir=classifier"
            devices.say(f"Next: rondine-finetune {flags}")
    return outcome


def open_data_and_model(options: TrainOptions) -> tuple[Corpus, Start]:
    """Opens the data, and finds the model to start from, as the flags and the data shape it."""
    with explaining_failures():
        corpus = open_corpus(
            options.data,
            options.mixture_weights(),
            options.eval_data,
            options.tokenizer,
            options.mask_token,
        )
        start = StartFinder(options, options.model, corpus.preprocessing).find(
            overridden=[*options.config_keys(), *KEYS_SET_BY_DATA],
            default_model=corpus.records.preset,
        )
    flags_by_kind = {kind: task.flags for kind, task in PRETRAINING_TASKS.items()}
    check_flags_apply(options, flags_by_kind, start.config)
    config = _shaped_config(options, start, corpus.records)
    training = replace(config.training, masked_lm_prob=_mask_share(options, start, corpus.records))
    return corpus, replace(start, config=replace(config, training=training))


def _shaped_config(options: TrainOptions, start: Start, records: RecordSettings) -> ModelConfig:
    """Applies --layers, --context and the like, and what the model must know of its records."""
    if start.resumed:
        return options.apply_to_trained(start.config, start.folder.path)
    family = family_of(start.config)
    config, context = family.for_records(start.config, records), options.context
    if start.pretrained:
        config = options.apply_to_trained(config, start.pretrained.name)
    elif family.kind.context_from_data:
        if options.model in (None, *preset_names()):
            # A position that training never reaches would spoil whatever is generated there.
            config = ArchitectureOptions(context=records.max_seq_length).apply_to_new(config)
        config = options.apply_to_new(config)
        context = config.max_length
    else:
        config = options.apply_to_new(config)
    if records.layout == "continuous" and context:
        # The config stores it, so that a later run cuts the same windows.
        config = replace(config, training=replace(config.training, context=context))
    return config


def _mask_share(options: TrainOptions, start: Start, records: RecordSettings) -> float | None:
    """Returns the share of tokens to mask, or None for the dataset's own.

    The flag comes first, then what a resumed run began with, then a share that the dataset was
    explicitly prepared with, and last the preset's.
    """
    if options.masked_lm_prob is not None:
        return options.masked_lm_prob
    is_chosen_by_data = records.masked_lm_prob != RecordSettings.masked_lm_prob
    if is_chosen_by_data and not start.resumed:
        return None
    return start.config.training.masked_lm_prob


def _make_task(options: TrainOptions, corpus: Corpus, config: ModelConfig) -> PretrainingTask:
    with explaining_failures():
        return pretraining_task(config).from_options(options, corpus, config)


def _plan(
    options: TrainOptions, devices: Devices, start: Start, corpus: Corpus, task: PretrainingTask
) -> Plan:
    window = options.context_for(corpus.records, start.config) if task.is_running_text else None
    row_length = window or corpus.records.max_seq_length
    return plan_pretraining(options, devices, start, task.train.rows, row_length)


def _is_worse_than_guessing(metrics: Metrics) -> bool:
    return metrics.get("masked_lm_loss", metrics["loss"]) > metrics.get("frequency_loss", math.inf)


def _check(options: TrainOptions) -> None:
    """Tries each thing that the run will need, for --check."""
    devices = task = None
    with Checks(options.model_dir, *options.data, *options.eval_data) as checks:
        with checks.of("Devices") as line:
            devices = connect(options)
            line.append(str(devices))
        with checks.of("Data") as line:
            corpus, start = open_data_and_model(options)
            task = _make_task(options, corpus, start.config)
            line.append(f"{task.train.rows:,} rows for a {start.config.title}")
        if not options.eval_only:
            with checks.of("Model folder") as line:
                line.append(try_writing(options.model_dir))
        with checks.of("One step") as line:
            if not (devices and task):
                raise CannotTell("it needs the devices and the data")
            plan = _plan(options, devices, start, corpus, task)
            line.append(loop.try_one_step(plan, task))
