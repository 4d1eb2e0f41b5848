"""rondine-train: pre-trains a model on a dataset."""

from beam_pipelines.core.options import cli
from trainer.models.backend import load_tensorflow
from trainer.training.options import TrainOptions
from trainer.training.outcome import Outcome

__all__ = ["TrainOptions", "train"]


def train(options: TrainOptions) -> Outcome:
    """Trains or resumes a language model, and returns its last evaluation."""
    return _train(options, owns_process=False)


def _train(options: TrainOptions, owns_process: bool) -> Outcome:
    load_tensorflow()
    from trainer.workflows import pretraining  # It loads TensorFlow, which --help must not.

    return pretraining.run(options, owns_process)


def main() -> None:
    cli.run(TrainOptions, lambda options: _train(options, owns_process=True).exit_if_stopped())


if __name__ == "__main__":
    main()
