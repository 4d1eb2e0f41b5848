"""A run's length, batch size and learning rates. Importing this does not load TensorFlow."""

import math
from dataclasses import dataclass, replace
from typing import Self

from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.errors import UserError
from trainer.families.config import TrainingDefaults
from trainer.training.options import RunOptions

_MOST_WARMUP_STEPS = 10_000
CONTINUED_LEARNING_RATE = 1e-4  # A rate meant for random weights would undo what was learnt.


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up to the peak rate, and then a decay. Fields are named after their flags."""

    num_train_steps: int
    train_batch_size: int
    learning_rate: float
    min_learning_rate: float
    num_warmup_steps: int
    schedule: str

    @classmethod
    def from_flags(
        cls,
        options: RunOptions,
        defaults: TrainingDefaults,
        train_rows: int,
        is_pretrained: bool = False,
    ) -> Self:
        """Takes each number from its flag, or else from `defaults`."""
        batch_size = options.train_batch_size or defaults.train_batch_size
        steps = options.num_train_steps or defaults.num_train_steps
        if options.num_train_epochs is not None:
            steps = math.ceil(options.num_train_epochs * train_rows / batch_size)
        usual_rate = defaults.learning_rate
        if is_pretrained:
            usual_rate = min(usual_rate, CONTINUED_LEARNING_RATE)
        return cls.of_length(options, steps, batch_size, usual_rate)

    @classmethod
    def of_length(cls, options: RunOptions, steps: int, batch_size: int, usual_rate: float) -> Self:
        """Adds the flags' warm-up and rates to a length and a batch size that are settled."""
        check_divisible("train_batch_size", batch_size, 1, options.gradient_accumulation_steps)
        if options.warmup_proportion is not None:
            warmup = round(options.warmup_proportion * steps)
        elif options.num_warmup_steps is not None:
            warmup = options.num_warmup_steps
        else:
            warmup = min(steps // 10, _MOST_WARMUP_STEPS)
        peak = usual_rate if options.learning_rate is None else options.learning_rate
        if options.min_learning_rate > peak:
            raise UserError(
                f"--min_learning_rate={options.min_learning_rate} is above the peak rate, {peak}."
            )
        return cls(steps, batch_size, peak, options.min_learning_rate, warmup, options.schedule)

    def as_defaults(self, defaults: TrainingDefaults) -> TrainingDefaults:
        """Returns what the model's config stores, so that the run resumes without its flags."""
        return replace(
            defaults,
            num_train_steps=self.num_train_steps,
            train_batch_size=self.train_batch_size,
            learning_rate=self.learning_rate,
        )

    def rate(self, steps_done: int) -> float:
        """Returns the learning rate of the next update."""
        if steps_done < self.num_warmup_steps:
            return self.learning_rate * (steps_done + 1) / self.num_warmup_steps
        decay_steps = self.num_train_steps - self.num_warmup_steps
        progress = (steps_done - self.num_warmup_steps) / decay_steps
        factors = {
            "constant": 1,
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
        }
        span = self.learning_rate - self.min_learning_rate
        return self.min_learning_rate + span * factors[self.schedule]


def check_divisible(flag: str, batch_size: int, replicas: int, micro_batches: int) -> None:
    """Refuses a batch that the replicas and micro-batches cannot share evenly."""
    if batch_size % (replicas * micro_batches):
        raise UserError(
            f"--{flag}={batch_size} must be a multiple of {replicas * micro_batches}: "
            f"{replicas} device(s) times {micro_batches} micro-batch(es)."
        )


def check_rows_fit(records: RecordSettings, context: int) -> None:
    """Refuses records that are longer than the `context` that the model reads."""
    if records.max_seq_length > context:
        raise UserError(
            f"The records are {records.max_seq_length} tokens long, and the model has {context} "
            "positions. Raise --context, or prepare the data with a lower --max_seq_length.",
            code="rows_too_long",
            flag="context",
        )
