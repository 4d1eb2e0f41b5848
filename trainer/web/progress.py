"""Reads how a training run is going from its model folder, and lays out its loss curves."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias

import orjson

from beam_pipelines.errors import UserError
from trainer.model_folder.checkpoints import State
from trainer.model_folder.folder import ModelFolder

MetricsLine: TypeAlias = dict[str, Any]  # This is one line of metrics.jsonl.
Point: TypeAlias = tuple[float, float]
Tick: TypeAlias = tuple[float, str]  # A position on an axis is paired with its label.

_MAX_POINTS_PER_CURVE = 300

# An axis spans at least this much, so that it has distinct ticks.
_MIN_LOSS_RANGE = 0.01
_MIN_STEP_RANGE = 5


@dataclass(frozen=True)
class TrainingProgress:
    """A run's metrics so far, and its best checkpoint, which Predict, Try and Export use."""

    train: list[MetricsLine]
    eval: list[MetricsLine]
    best: State | None = None
    train_at_best: MetricsLine | None = None
    scores: dict[str, Any] = field(default_factory=dict)  # rondine-finetune scores `best`.

    @classmethod
    def read(cls, model_dir: Path) -> Self:
        folder = ModelFolder(str(model_dir))
        lines = folder.metric_lines()
        checkpoint = folder.checkpoints.best().checkpoint
        train, evaluations = _curve(lines, "train"), _curve(lines, "eval")
        if not checkpoint:
            return cls(train, evaluations)
        step = checkpoint.state.step
        lines_at_best = [line for line in lines if line.startswith(b'{"step":%d,' % step)]
        train_at_best = _curve(lines_at_best, "train")
        try:
            scores = folder.read_scores(step)
        except UserError:  # The curves are worth showing even if the scores are damaged.
            scores = {}
        return cls(
            train,
            evaluations,
            best=checkpoint.state,
            train_at_best=train_at_best[-1] if train_at_best else None,
            scores=scores,
        )

    @property
    def has_scores(self) -> bool:
        """True if there are scores that templates/scores.html can draw."""
        return bool((self.scores.get("test") or self.scores.get("eval", {})).get("columns"))

    @property
    def is_worse_than_guessing(self) -> bool:
        """True if the best checkpoint's loss is above that of guessing by token frequency."""
        metrics = self.best.metrics if self.best else {}
        loss = metrics.get("masked_lm_loss", metrics.get("loss", 0))
        return loss > metrics.get("frequency_loss", math.inf)

    @property
    def is_worse_than_its_start(self) -> bool:
        """True if the best checkpoint is worse than the continued model, which step 0 evaluates."""
        start_loss = next((line["loss"] for line in self.eval if line["step"] == 0), math.inf)
        return self.best is not None and self.best.metrics.get("loss", 0) > start_loss


@dataclass(frozen=True)
class LossChart:
    """The loss curves as templates/training.html draws them.

    Positions are percentages, with y downwards, so that labels keep their size at any width.
    """

    curves: dict[str, list[Point]]
    step_ticks: list[Tick]
    loss_ticks: list[Tick]

    @classmethod
    def lay_out(cls, curves: Mapping[str, Sequence[Point]], last_step: int) -> Self:
        """Scales curves of (step, loss) to the chart. They must have a point between them."""
        losses = [loss for points in curves.values() for _, loss in points]
        loss_ticks = _round_numbers(min(losses), max(*losses, min(losses) + _MIN_LOSS_RANGE))
        step_ticks = _round_numbers(0, max(last_step, _MIN_STEP_RANGE))

        def x(step: float) -> float:
            return round(100 * step / last_step, 2)

        def y(loss: float) -> float:
            height = (loss - loss_ticks[0]) / (loss_ticks[-1] - loss_ticks[0])
            return round(100 * (1 - height), 2)

        return cls(
            curves={
                split: [(x(step), y(loss)) for step, loss in points]
                for split, points in curves.items()
            },
            step_ticks=[(x(step), f"{step:,.0f}") for step in step_ticks if step <= last_step],
            loss_ticks=[(y(loss), f"{loss:g}") for loss in loss_ticks],
        )


def _curve(lines: list[bytes], split: str) -> list[MetricsLine]:
    """Parses evenly spaced lines of one split, and always its last.

    Parsing every line of a million steps would take a second.
    """
    marker = f'"split":"{split}"'.encode()
    of_split = [line for line in lines if marker in line]
    stride = len(of_split) // _MAX_POINTS_PER_CURVE + 1
    parsed = []
    for line in [*of_split[:-1:stride], *of_split[-1:]]:
        with contextlib.suppress(orjson.JSONDecodeError):
            parsed.append(orjson.loads(line))
    return parsed


def _round_numbers(low: float, high: float) -> list[float]:
    """Returns a few round numbers, the first at or below `low` and the last at or above `high`."""
    rough_gap = (high - low) / 4
    power = 10 ** math.floor(math.log10(rough_gap))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough_gap)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
