"""rondine-distill: trains a small classifier to give a large one's answers."""

import sys
from typing import TYPE_CHECKING

from beam_pipelines.core.options import cli
from trainer.models.backend import load_tensorflow
from trainer.workflows.distilling.options import DistillOptions

if TYPE_CHECKING:
    from trainer.training.loop import Outcome


def distill(options: DistillOptions) -> "Outcome":
    """Returns the best checkpoint's agreement with the teacher, and both scores and speeds."""
    load_tensorflow()
    from trainer.workflows.distilling.run import Run

    return Run(options).finish()


def _command(options: DistillOptions) -> None:
    if signal := distill(options).stopped_by:
        sys.exit(128 + signal)


def main() -> None:
    cli.run(DistillOptions, _command)


if __name__ == "__main__":
    main()
