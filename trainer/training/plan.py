"""A run's plan: all that its flags, its model and the size of its data decide, as one value.

Pre-training, fine-tuning and distilling differ only in their defaults, and each has one function
here that makes its plan. The loop takes the plan as it is.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from beam_pipelines.errors import UserError
from trainer.families import family_of
from trainer.families.config import ModelConfig
from trainer.families.config_files import preset_names
from trainer.families.options import ArchitectureOptions
from trainer.families.weights import has_row_per_token
from trainer.model_folder.checkpoints import Details
from trainer.training.devices import Devices
from trainer.training.options import SAVE_STEPS, RunOptions, TrainOptions
from trainer.training.schedule import CONTINUED_LEARNING_RATE, Schedule
from trainer.training.start import Start

_CONTINUED_EPOCHS = 3
_MOST_CONTINUED_STEPS = 10_000
_DISTILLING_EPOCHS = 2
# A student learns its rare classes last, and may never name one after a few hundred updates.
_ENOUGH_DISTILLING_STEPS = 1000
_MOST_DISTILLING_EPOCHS = 7
_FEWEST_EVALUATIONS = 10  # A model that is already trained may soon be past its best.
_FEWEST_CLASSIFIER_STEPS = 200  # In a few dozen updates, a classifier learns only one class.
_MOST_EPOCH_REPEATS = 5

_BASE_WIDTH = 768
_MULTILINGUAL_VOCAB_SIZE = 100_000
_ADAPTER_RANK = 16

# A default run reads at most this many tokens. A budget of time could not be repeated exactly.
_CPU_TOKENS = 20_000_000
_ACCELERATOR_TOKENS = 1_000_000_000
# Continuing on a CPU has this budget of tokens times weights: 1M tokens for a base model.
_CPU_CONTINUING_WORK = 9.2e13
_CPU_BATCH_TOKENS = 2048  # A base model needs about 0.6 MB for each token of a batch.
_CPU_EVAL_SHARE = 0.015  # Each evaluation reads this share of the budget.

# With the schedule, these flags decide whether a resumed run equals an unbroken one.
_DECISIVE_FLAGS = (
    "random_seed",
    "shuffle_buffer",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "clip_norm",
)


@dataclass(frozen=True)
class Plan:
    """Everything about a run but its task. Where a field here names a flag, it overrules it."""

    options: RunOptions  # Read it for the flags with a fixed default, such as the seed.
    devices: Devices
    start: Start
    schedule: Schedule
    save_checkpoints_steps: int
    adapter_rank: int  # 0 means no adapters.
    freeze_layers: int | None  # None trains the embeddings too.
    max_eval_rows: int | None
    token_budget: int | None = None  # It is set if it has cut the default length short.
    details: Details = field(default_factory=Details)  # Each checkpoint stores them.
    files: Mapping[str, bytes] = field(default_factory=dict)  # They go into the model folder.

    @property
    def is_finished(self) -> bool:
        """True if the model folder already has every step of the schedule."""
        return self.start.step >= self.schedule.num_train_steps

    @property
    def settings(self) -> dict[str, Any]:
        """The values that a checkpoint stores, so that a resumed run can point out a change."""
        flags = {flag: getattr(self.options, flag) for flag in _DECISIVE_FLAGS}
        planned = ("adapter_rank", "freeze_layers", "max_eval_rows")
        return asdict(self.schedule) | flags | {flag: getattr(self, flag) for flag in planned}


def plan_pretraining(
    options: TrainOptions, devices: Devices, start: Start, rows: int, row_length: int
) -> Plan:
    """The length follows the data, up to a budget. A resumed run has its own in its config."""
    weights = _choose_weights(options, start, _is_published_base_model(start.config))
    defaults, is_cpu = start.config.training, devices.kind == "CPU"
    batch_size = options.train_batch_size or defaults.train_batch_size
    eval_rows = start.settings.get("max_eval_rows")
    budget = _CPU_TOKENS if is_cpu else _ACCELERATOR_TOKENS
    wanted_steps = steps = defaults.num_train_steps

    if start.is_trained and not start.step:
        if is_cpu:
            budget = min(budget, round(_CPU_CONTINUING_WORK / _weights_for_a_token(start.config)))
            eval_rows = math.ceil(_CPU_EVAL_SHARE * budget / row_length)
            fitting = _rows_in_a_batch(_CPU_BATCH_TOKENS / row_length, options, devices)
            batch_size = options.train_batch_size or min(batch_size, fitting)
        wanted_steps = _MOST_CONTINUED_STEPS
        if not options.follow:  # A dataset that grows has no epochs.
            epochs = math.ceil(_CONTINUED_EPOCHS * rows / batch_size)
            wanted_steps = min(wanted_steps, max(epochs, _FEWEST_EVALUATIONS))
        steps = min(wanted_steps, math.ceil(budget / (batch_size * row_length)))
        rate = min(defaults.learning_rate, CONTINUED_LEARNING_RATE)
        if weights.adapter_rank:
            rate = _scaled_rate(family_of(start.config).adapter_rate, start.config)
        defaults = replace(defaults, learning_rate=rate)
    elif not start.step and options.model in (None, *preset_names()):
        wanted_steps = max(steps, math.ceil(rows / batch_size))
        steps = max(steps, min(wanted_steps, math.ceil(budget / (batch_size * row_length))))

    defaults = replace(defaults, num_train_steps=steps, train_batch_size=batch_size)
    schedule = Schedule.from_flags(options, defaults, rows)
    usual_period = _frequent_evaluations(schedule) if start.origin else SAVE_STEPS
    period = options.save_checkpoints_steps or usual_period
    is_cut = steps < wanted_steps and not (options.num_train_steps or options.num_train_epochs)
    eval_rows = options.max_eval_rows or eval_rows
    return Plan(
        options, devices, start, schedule, period, *weights, eval_rows, budget if is_cut else None
    )


def plan_finetuning(
    options: RunOptions, devices: Devices, start: Start, rows: int, texts: int
) -> Plan:
    """Fine-tuning's flags count texts and epochs, where the loop counts packed rows and steps.

    A resumed run keeps what it began with, wherever no flag says otherwise.
    """
    config, began_with = start.config, start.settings
    is_base_model = _is_published_base_model(config)
    # A multilingual embedding table is most of the weights, and a task meets few of its rows.
    is_multilingual = bool(config.started_from) and config.vocab_size > _MULTILINGUAL_VOCAB_SIZE
    # A classifier has little to change in the lowest layers, so gradients need not reach them.
    lowest_layers = (ArchitectureOptions.of(config).layers or 0) // 4 if config.is_classifier else 0
    weights = _choose_weights(options, start, is_base_model, is_multilingual, lowest_layers)
    usual = _finetuning_defaults(config, has_adapters=weights.adapter_rank > 0)

    texts_in_a_batch = min(options.train_batch_size or usual.texts_in_a_batch, texts)
    batch_size = _rows_in_a_batch(texts_in_a_batch * rows / texts, options, devices)
    if not options.train_batch_size:
        batch_size = began_with.get("train_batch_size", batch_size)

    period = epoch_steps = math.ceil(rows / batch_size)
    if options.num_train_steps or options.num_train_epochs:
        steps = options.num_train_steps or math.ceil((options.num_train_epochs or 0) * epoch_steps)
    else:
        # A small table is read several times for each epoch, to make enough updates.
        repeats = math.ceil(_FEWEST_CLASSIFIER_STEPS / (usual.epochs * epoch_steps))
        # A base model's new head starts at chance, and its low rate takes all those updates.
        is_slow_to_start = is_base_model and config.is_classifier
        period *= repeats if is_slow_to_start else min(repeats, _MOST_EPOCH_REPEATS)
        steps = began_with.get("num_train_steps", usual.epochs * period)

    rate = began_with.get("learning_rate", usual.learning_rate)
    schedule = Schedule.of_length(options, steps, batch_size, rate)
    period = options.save_checkpoints_steps or period
    return Plan(options, devices, start, schedule, period, *weights, options.max_eval_rows)


def plan_distilling(options: RunOptions, devices: Devices, start: Start, rows: int) -> Plan:
    """A student makes a few passes over its posts, or more if that would be too few updates."""
    defaults = start.config.training
    epoch_steps = rows / (options.train_batch_size or defaults.train_batch_size)
    enough = min(_ENOUGH_DISTILLING_STEPS, _MOST_DISTILLING_EPOCHS * epoch_steps)
    steps = math.ceil(max(_DISTILLING_EPOCHS * epoch_steps, enough, _FEWEST_CLASSIFIER_STEPS))
    defaults = replace(defaults, num_train_steps=steps)
    schedule = Schedule.from_flags(options, defaults, rows, is_pretrained=bool(start.origin))
    period = options.save_checkpoints_steps or _frequent_evaluations(schedule)
    weights = _choose_weights(options, start, uses_adapters=False)
    return Plan(options, devices, start, schedule, period, *weights, options.max_eval_rows)


class _TrainedWeights(NamedTuple):
    adapter_rank: int
    freeze_layers: int | None


def _choose_weights(
    options: RunOptions,
    start: Start,
    uses_adapters: bool,
    freezes_embeddings: bool = False,
    layers_without_adapters: int = 0,
) -> _TrainedWeights:
    """Decides which weights are trained. The last three arguments are a new run's defaults."""
    rank = options.adapter_rank
    if start.step:
        began_with = start.settings.get("adapter_rank", 0)
        if rank not in (None, began_with):
            raise UserError(
                f"{start.folder.path} holds a run with --adapter_rank={began_with}, which cannot "
                "change. Leave out the flag, or name a new --model_dir."
            )
        rank, freeze_layers = began_with, start.settings.get("freeze_layers")
    else:
        if rank and not start.is_trained:
            raise UserError("--adapter_rank needs trained weights to adapt: an --init_checkpoint.")
        if rank is None:
            rank = _ADAPTER_RANK if uses_adapters and start.is_trained else 0
        freeze_layers = layers_without_adapters if rank else 0
        # The embeddings of placeholders may be new, and must then be learnt.
        if start.preprocessing.settings.placeholders or not (rank or freezes_embeddings):
            freeze_layers = None
    if options.freeze_layers is not None:
        freeze_layers = options.freeze_layers if options.freeze_layers >= 0 else None
    return _TrainedWeights(rank, freeze_layers)


@dataclass(frozen=True)
class _FinetuningDefaults:
    epochs: int
    texts_in_a_batch: int
    learning_rate: float


def _finetuning_defaults(config: ModelConfig, has_adapters: bool) -> _FinetuningDefaults:
    """A published base model has much to lose, so it takes more and smaller steps."""
    family = family_of(config)
    if has_adapters:
        rate = _scaled_rate(family.adapter_rate, config)
        return _FinetuningDefaults(family.adapter_epochs, 16, rate)
    if config.is_classifier and _is_published_base_model(config):
        return _FinetuningDefaults(4, 16, _scaled_rate(family.finetuning_rate, config))
    return _FinetuningDefaults(3, 32, _scaled_rate(5e-5, config))


def _is_published_base_model(config: ModelConfig) -> bool:
    """True for a published model of the usual base size or larger, also after continuing."""
    return bool(config.started_from) and config.width >= _BASE_WIDTH


def _scaled_rate(base_rate: float, config: ModelConfig) -> float:
    """A narrower model takes a higher rate. It is rounded to one digit, as people write it."""
    rate = min(base_rate * (_BASE_WIDTH / config.width) ** 1.5, 1e-3)
    return float(f"{rate:.0e}")


def _rows_in_a_batch(wanted: float, options: RunOptions, devices: Devices) -> int:
    """Returns the nearest number of rows that the replicas and micro-batches can share evenly."""
    multiple = devices.replicas * options.gradient_accumulation_steps
    return multiple * max(1, round(wanted / multiple))


def _weights_for_a_token(config: ModelConfig) -> float:
    """Returns the weights that a token passes. Only masked tokens pass the output layer."""
    shapes = family_of(config).weight_shapes(config).items()
    return sum(math.prod(shape) / (4 if has_row_per_token(name) else 1) for name, shape in shapes)


def _frequent_evaluations(schedule: Schedule) -> int:
    """Returns the steps between evaluations that give a short run at least ten of them."""
    return min(math.ceil(schedule.num_train_steps / _FEWEST_EVALUATIONS), SAVE_STEPS)
