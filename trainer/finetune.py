"""rondine-finetune: trains a classifier on labelled texts, or a BART on sources and targets."""

from beam_pipelines.core.options import cli
from trainer.models.backend import load_tensorflow
from trainer.training.options import FinetuneOptions
from trainer.training.outcome import Outcome

__all__ = ["FinetuneOptions", "finetune"]


def finetune(options: FinetuneOptions) -> Outcome:
    """Fine-tunes a model, and returns the scores of its best checkpoint."""
    load_tensorflow()
    from trainer.workflows import finetuning  # It loads TensorFlow, which --help must not.

    return finetuning.run(options)


def main() -> None:
    cli.run(FinetuneOptions, lambda options: finetune(options).exit_if_stopped())


if __name__ == "__main__":
    main()
