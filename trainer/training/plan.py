"""The numbers of a run, once flags, the preset and the size of the data have had their say."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from beam_pipelines.errors import UserError
from trainer.families import family_of
from trainer.families.config import ModelConfig, TrainingDefaults
from trainer.training.options import RunOptions

_MOST_WARMUP_STEPS = 10_000
_CONTINUED_LEARNING_RATE = 1e-4  # A rate meant for random weights would undo what was learnt.
_CONTINUED_EPOCHS = 3
_EVALUATIONS = 10  # In a run that continues a model.
SAVE_STEPS = 1000
_DISTILLING_EPOCHS = 2
_FEWEST_UPDATES = 200  # Of a classifier.
_MOST_STRETCH = 5
_BASE_WIDTH = 768
_MULTILINGUAL_PIECES = 100_000


@dataclass(frozen=True)
class Plan:
    """Fields are named after their flags."""

    num_train_steps: int
    train_batch_size: int
    learning_rate: float
    min_learning_rate: float
    num_warmup_steps: int
    schedule: str

    @classmethod
    def make(cls, options: RunOptions, defaults: TrainingDefaults, train_rows: int) -> Self:
        batch_size = options.train_batch_size or defaults.train_batch_size
        check_divisible("train_batch_size", batch_size, 1, options.gradient_accumulation_steps)
        steps = options.num_train_steps or defaults.num_train_steps
        if options.num_train_epochs is not None:
            steps = math.ceil(options.num_train_epochs * train_rows / batch_size)

        warmup = options.num_warmup_steps
        if options.warmup_proportion is not None:
            warmup = round(options.warmup_proportion * steps)
        if warmup is None:
            warmup = min(steps // 10, _MOST_WARMUP_STEPS)

        peak = options.learning_rate
        if peak is None:
            limit = _CONTINUED_LEARNING_RATE if options.init_checkpoint else math.inf
            peak = min(defaults.learning_rate, limit)
        if options.min_learning_rate > peak:
            raise UserError(
                f"--min_learning_rate={options.min_learning_rate} is above the peak rate, {peak}."
            )
        return cls(steps, batch_size, peak, options.min_learning_rate, warmup, options.schedule)

    def as_defaults(self, defaults: TrainingDefaults) -> TrainingDefaults:
        """For the model's config, which then tells what was run, and lets it resume unchanged."""
        numbers = {key: value for key, value in vars(self).items() if hasattr(defaults, key)}
        return replace(defaults, **numbers)

    def rate(self, steps_done: int) -> float:
        """The learning rate of the next update."""
        if steps_done < self.num_warmup_steps:
            return self.learning_rate * (steps_done + 1) / self.num_warmup_steps
        done = (steps_done - self.num_warmup_steps) / (self.num_train_steps - self.num_warmup_steps)
        left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        span = self.learning_rate - self.min_learning_rate
        return self.min_learning_rate + span * left[self.schedule]


class FinetuningDefaults(NamedTuple):
    epochs: int
    texts_in_an_update: int
    learning_rate: float
    freezes_embeddings: bool = False

    def stretch(self, steps_in_an_epoch: int) -> int:
        """How many times as long a small table needs: a few dozen updates learn only one class."""
        return min(math.ceil(_FEWEST_UPDATES / (self.epochs * steps_in_an_epoch)), _MOST_STRETCH)


def for_finetuning(config: ModelConfig, has_placeholders: bool) -> FinetuningDefaults:
    """A published base model has much to lose, so it takes more and smaller steps."""
    is_base = config.started_from and config.label_columns and config.width >= _BASE_WIDTH
    rate = family_of(config).finetuning_rate if is_base else 5e-5
    rate = float(f"{min(rate * (_BASE_WIDTH / config.width) ** 1.5, 1e-3):.0e}")
    if not is_base:
        return FinetuningDefaults(3, 32, rate)
    # Such a table is most of the weights, and a task meets few of its rows. But the rows of
    # placeholders may be new, and have all to learn.
    freezes = config.vocab_size > _MULTILINGUAL_PIECES and not has_placeholders
    return FinetuningDefaults(4, 16, rate, freezes)


def for_continuing(options: RunOptions, defaults: TrainingDefaults, rows: int) -> TrainingDefaults:
    """A trained model needs a few passes over new posts, however long its first run was."""
    batch_size = options.train_batch_size or defaults.train_batch_size
    steps = max(math.ceil(_CONTINUED_EPOCHS * rows / batch_size), _EVALUATIONS)
    return replace(defaults, num_train_steps=min(steps, TrainingDefaults.num_train_steps))


def for_distilling(options: RunOptions, defaults: TrainingDefaults, rows: int) -> TrainingDefaults:
    """A few passes over the posts, or more of them if that makes too few updates."""
    epoch = rows / (options.train_batch_size or defaults.train_batch_size)
    steps = max(_DISTILLING_EPOCHS * epoch, _FEWEST_UPDATES)
    return replace(defaults, num_train_steps=math.ceil(steps))


def steps_between_evaluations(plan: Plan) -> int:
    """Of a run that continues a model, and may soon be past its best."""
    return min(math.ceil(plan.num_train_steps / _EVALUATIONS), SAVE_STEPS)


def check_divisible(flag: str, batch_size: int, replicas: int, parts: int) -> None:
    if batch_size % (replicas * parts):
        raise UserError(
            f"--{flag}={batch_size} must be a multiple of {replicas * parts}: "
            f"{replicas} device(s) times {parts} micro-batch(es)."
        )
