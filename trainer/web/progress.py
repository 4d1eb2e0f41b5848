"""How a run is going, from the files that the trainer writes in its model folder."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import orjson

from trainer.model_folder.checkpoints import State
from trainer.model_folder.folder import ModelFolder

_MOST_POINTS = 300
_SCORES = "scores.json"

Line = dict[str, Any]


@dataclass(frozen=True)
class Progress:
    train: list[Line]  # Of metrics.jsonl, thinned out in a long run.
    eval: list[Line]
    best: State | None  # Of the checkpoint that is tried, exported and labelled with.
    train_at_best: Line | None
    scores: dict[str, Any] | None  # Of that checkpoint, once rondine-finetune has scored it.

    @classmethod
    def read(cls, model: Path) -> Self:
        folder = ModelFolder(str(model))
        lines, checkpoint = folder.metric_lines(), folder.checkpoints.best().checkpoint
        curves = _thinned(lines, b'"train"'), _thinned(lines, b'"eval"')
        if not checkpoint:
            return cls(*curves, None, None, None)
        step = checkpoint.state.step
        at_best = _thinned([x for x in lines if x.startswith(b'{"step":%d,' % step)], b'"train"')
        stored = _parsed([folder.read(_SCORES)]) if folder.exists(_SCORES) else []
        scores = next((each for each in stored if each["step"] == step), None)
        return cls(*curves, checkpoint.state, at_best[-1] if at_best else None, scores)

    @property
    def is_worse_than_guessing(self) -> bool:
        metrics = self.best.metrics if self.best else {}
        loss = metrics.get("masked_lm_loss", metrics.get("loss", 0))
        return loss > metrics.get("frequency_loss", math.inf)

    @property
    def is_worse_than_its_start(self) -> bool:
        """A run that continues a model evaluates it at step 0."""
        start = next((line["loss"] for line in self.eval if not line["step"]), math.inf)
        return self.best is not None and self.best.metrics.get("loss", 0) > start


def _thinned(lines: list[bytes], split: bytes) -> list[Line]:
    """Always with the last. Parsing every line of a million steps would take a second."""
    own = [line for line in lines if b'"split":' + split in line]
    stride = len(own) // _MOST_POINTS + 1
    return _parsed([*own[:-1:stride], *own[-1:]])


def _parsed(texts: list[bytes]) -> list[Line]:
    found = []
    for text in texts:
        with contextlib.suppress(orjson.JSONDecodeError):
            found.append(orjson.loads(text))
    return found
