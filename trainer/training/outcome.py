"""What train, finetune and distill return. Importing it does not load TensorFlow."""

import signal
import sys
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Metrics: TypeAlias = dict[str, float]


@dataclass(frozen=True)
class Outcome:
    """How a run ended. `metrics` and `details` are those of its last evaluation.

    A run that a signal stopped has that signal in `stopped_by`, and no metrics.
    """

    step: int
    metrics: Metrics
    stopped_by: signal.Signals | None = None
    details: dict[str, Any] = field(default_factory=dict)

    def exit_if_stopped(self) -> None:
        """Exits as if the signal had killed the process, so that no script takes it for done."""
        if self.stopped_by:
            sys.exit(128 + self.stopped_by)
