"""A run's plan: all that its flags, its model and the size of its data decide, as one value.

Pre-training, fine-tuning and distilling differ only in their defaults, and each has one function
here that makes its plan. The loop takes the plan as it is.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from trainer.families import family_of
from trainer.model_folder.checkpoints import Details
from trainer.training.devices import Devices
from trainer.training.options import SAVE_STEPS, RunOptions, TrainOptions
from trainer.training.schedule import Schedule
from trainer.training.start import Start

_CONTINUED_EPOCHS = 3
_MOST_CONTINUED_STEPS = 10_000
_DISTILLING_EPOCHS = 2
_FEWEST_EVALUATIONS = 10  # A model that is already trained may soon be past its best.
_FEWEST_CLASSIFIER_STEPS = 200  # In a few dozen updates, a classifier learns only one class.
_MOST_EPOCH_REPEATS = 5

_BASE_WIDTH = 768
_MULTILINGUAL_VOCAB_SIZE = 100_000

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
    freeze_layers: int | None  # None trains every weight.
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
        return asdict(self.schedule) | flags | {"freeze_layers": self.freeze_layers}


def plan_pretraining(options: TrainOptions, devices: Devices, start: Start, rows: int) -> Plan:
    """Follows the preset. A trained model gets a few epochs, however long its first run was."""
    defaults = start.config.training
    if start.pretrained and not options.follow:  # A dataset that grows has no epochs.
        batch_size = options.train_batch_size or defaults.train_batch_size
        steps = max(math.ceil(_CONTINUED_EPOCHS * rows / batch_size), _FEWEST_EVALUATIONS)
        defaults = replace(defaults, num_train_steps=min(steps, _MOST_CONTINUED_STEPS))
    schedule = Schedule.from_flags(options, defaults, rows, is_pretrained=bool(start.origin))
    usual_period = _frequent_evaluations(schedule) if start.origin else SAVE_STEPS
    period = options.save_checkpoints_steps or usual_period
    return Plan(options, devices, start, schedule, period, options.freeze_layers)


def plan_finetuning(
    options: RunOptions, devices: Devices, start: Start, rows: int, texts: int
) -> Plan:
    """Fine-tuning's flags count texts and epochs, where the loop counts packed rows and steps."""
    usual = _finetuning_defaults(start)

    texts_in_a_batch = min(options.train_batch_size or usual.texts_in_a_batch, texts)
    multiple = devices.replicas * options.gradient_accumulation_steps
    batch_size = multiple * max(1, round(texts_in_a_batch * rows / texts / multiple))

    epoch_steps = math.ceil(rows / batch_size)
    if not (options.num_train_steps or options.num_train_epochs):
        # A small table is read several times for each epoch, to make enough updates.
        repeats = math.ceil(_FEWEST_CLASSIFIER_STEPS / (usual.epochs * epoch_steps))
        epoch_steps *= min(repeats, _MOST_EPOCH_REPEATS)
    epochs = options.num_train_epochs or usual.epochs
    steps = options.num_train_steps or math.ceil(epochs * epoch_steps)

    freeze_layers = options.freeze_layers
    if freeze_layers is None:
        freeze_layers = usual.freeze_layers
    elif freeze_layers < 0:
        freeze_layers = None

    schedule = Schedule.of_length(options, steps, batch_size, usual.learning_rate)
    period = options.save_checkpoints_steps or epoch_steps
    return Plan(options, devices, start, schedule, period, freeze_layers)


def plan_distilling(options: RunOptions, devices: Devices, start: Start, rows: int) -> Plan:
    """A student makes a few passes over its posts, or more if that would be too few updates."""
    defaults = start.config.training
    epoch_steps = rows / (options.train_batch_size or defaults.train_batch_size)
    steps = math.ceil(max(_DISTILLING_EPOCHS * epoch_steps, _FEWEST_CLASSIFIER_STEPS))
    defaults = replace(defaults, num_train_steps=steps)
    schedule = Schedule.from_flags(options, defaults, rows, is_pretrained=bool(start.origin))
    period = options.save_checkpoints_steps or _frequent_evaluations(schedule)
    return Plan(options, devices, start, schedule, period, options.freeze_layers)


@dataclass(frozen=True)
class _FinetuningDefaults:
    epochs: int
    texts_in_a_batch: int
    learning_rate: float
    freeze_layers: int | None = None


def _finetuning_defaults(start: Start) -> _FinetuningDefaults:
    """A published base model has much to lose, so it takes more and smaller steps."""
    config = start.config
    is_base_model = config.started_from and config.is_classifier and config.width >= _BASE_WIDTH
    base_rate = family_of(config).finetuning_rate if is_base_model else 5e-5
    # A narrower model takes a higher rate. It is rounded to one digit, as people would write it.
    rate = min(base_rate * (_BASE_WIDTH / config.width) ** 1.5, 1e-3)
    rate = float(f"{rate:.0e}")
    if not is_base_model:
        return _FinetuningDefaults(epochs=3, texts_in_a_batch=32, learning_rate=rate)

    # A multilingual embedding table is most of the weights, and a task meets few of its rows, so it
    # is frozen. That does not hold with placeholders, whose rows may be new.
    is_multilingual = config.vocab_size > _MULTILINGUAL_VOCAB_SIZE
    freezes_embeddings = is_multilingual and not start.preprocessing.settings.placeholders
    return _FinetuningDefaults(
        epochs=4,
        texts_in_a_batch=16,
        learning_rate=rate,
        freeze_layers=0 if freezes_embeddings else None,
    )


def _frequent_evaluations(schedule: Schedule) -> int:
    """Returns the steps between evaluations that give a short run at least ten of them."""
    return min(math.ceil(schedule.num_train_steps / _FEWEST_EVALUATIONS), SAVE_STEPS)
