"""Notices when a model has collapsed, and gives every text the same answer.

Too high a learning rate can do that to a trained model, which then seldom recovers. The sign is
a training loss no lower than that of the best constant answer to the same batches. A task that
wants to be watched scores the latter as "frequency_loss".
"""

from collections import deque

from trainer.training.schedule import Schedule
from trainer.training.step import Scores

_LEARNING = 0.99  # A model has learnt something if its loss is below this share of the constant's.
_WRECKED = 1.5  # A loss of this many times its first is not that of a model that is merely slow.
_SHORTEST_WINDOW, _LONGEST_WINDOW = 20, 200
_FEWEST_STEPS = 50  # A shorter run may not have begun to learn.
_FIRST_CHECK = 100
_MOST_STEPS_AFTER_WARMUP = 500


class CollapseWatch:
    """Compares the two losses over the last updates. A run resumes at `first_step`."""

    def __init__(self, schedule: Schedule, first_step: int, is_pretrained: bool) -> None:
        self._last_step = steps = schedule.num_train_steps
        window = min(max(steps // 5, _SHORTEST_WINDOW), _LONGEST_WINDOW, steps)
        self._losses: deque[tuple[float, float]] = deque(maxlen=window)
        self._first_loss: float | None = None
        # Random weights can be slow to start, so they are judged only at the end.
        self._first_check = steps
        if is_pretrained:
            overdue = min(steps // 3, schedule.num_warmup_steps + _MOST_STEPS_AFTER_WARMUP)
            self._first_check = min(max(overdue, _FIRST_CHECK), steps)
        self.sound_step = first_step  # The model had not collapsed by this step.

    def has_collapsed(self, step: int, scores: Scores) -> bool:
        """Takes the scores of update number `step`, and judges the run so far."""
        if "frequency_loss" not in scores:
            return False
        self._losses.append((scores["loss"].total, scores["frequency_loss"].total))
        if self._first_loss is None:
            self._first_loss = max(self._losses[0])
        window = len(self._losses)
        if window != self._losses.maxlen:
            return False
        loss, constant_loss = map(sum, zip(*self._losses, strict=True))
        if loss <= _LEARNING * constant_loss:
            self.sound_step = step - window
            return False
        if self._last_step < _FEWEST_STEPS:
            limit = _WRECKED * max(window * self._first_loss, constant_loss)
            return step == self._last_step and loss > limit
        return step >= self._first_check
