"""The flags of rondine-distill. Importing them does not load TensorFlow."""

from collections.abc import Sequence
from dataclasses import dataclass

from beam_pipelines.core.options.cli import Options, option
from trainer.training.options import RunOptions

DEFAULT_STUDENT = "bert-tiny"


@dataclass(frozen=True, kw_only=True)
class _DistillingOptions(Options):
    teacher: str = option("A classifier: a model folder, or a Hugging Face folder or hub name.")
    data: str = option("A dataset that has the teacher's normalizer, as after --base_model.")
    model: str | None = option(
        f"The student: a preset or a config file (default: {DEFAULT_STUDENT}).", None
    )
    max_posts: int = option(
        "Learn from this many posts. The teacher must label each.",
        20_000,
        minimum=20,
    )
    eval_file: str | None = option("A table of texts and labels, to score both models on.", None)
    test_file: str | None = option("The same, for the score that you will report.", None)
    text_field: str | None = option("The column or key that holds their text.", None)
    label_field: Sequence[str] = option(
        "The column or key that holds their label (default: the teacher's).", ()
    )
    encoding: str = option("The encoding of those files.", "utf-8")


@dataclass(frozen=True, kw_only=True)
class DistillOptions(RunOptions, _DistillingOptions):
    """Lets a classifier label a dataset's posts, and trains a small, fast one on its answers.

    rondine-distill --teacher=classifier --data=dataset --model_dir=student

    Stop it at any time: the same command resumes.
    """

    init_checkpoint: str | None = option(
        "A small pre-trained model to be the student. It keeps its own tokenizer.", None
    )
    learning_rate: float | None = option(
        "The peak rate (default: the preset's; from --init_checkpoint, up to 1e-4).",
        None,
        minimum=0,
    )
    num_train_steps: int | None = option("Length in updates.", None, minimum=1)
    num_train_epochs: float | None = option(
        "Length in passes over the posts (default: 2, or more if they are few).", None, minimum=0
    )
    save_checkpoints_steps: int | None = option(
        "Evaluate and save this often (default: ten times).", None, minimum=1
    )
    keep_checkpoints: int = option("Keep this many of the last, and the best.", 1, minimum=1)
