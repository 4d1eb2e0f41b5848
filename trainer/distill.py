"""rondine-distill: trains a small classifier to give a large one's answers."""

from beam_pipelines.core.options import cli
from trainer.models.backend import load_tensorflow
from trainer.training.options import DistillOptions
from trainer.training.outcome import Outcome

__all__ = ["DistillOptions", "distill"]


def distill(options: DistillOptions) -> Outcome:
    """Trains a student, and returns its agreement with the teacher and both scores and speeds."""
    load_tensorflow()
    from trainer.workflows.distilling.run import run  # It loads TensorFlow, which --help must not.

    return run(options)


def main() -> None:
    cli.run(DistillOptions, lambda options: distill(options).exit_if_stopped())


if __name__ == "__main__":
    main()
