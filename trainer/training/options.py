"""The flags of train, finetune and distill. Importing them does not load TensorFlow.

--help lists a dataclass's fields from its last base to its first. So each command keeps its own
flags in a private base, which puts them above the flags that all three share.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from beam_pipelines.core.base.checks import CHECK_HELP
from beam_pipelines.core.options.cli import Options, option
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.errors import UserError
from trainer.families.config import ModelConfig
from trainer.families.config_files import preset_names
from trainer.families.options import ArchitectureOptions

SAVE_STEPS = 1000
DEFAULT_STUDENT = "bert-tiny"


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """The flags of any training run: its length, optimizer, checkpoints and devices."""

    model_dir: str = option("The model folder, local or gs://. A run already in it is resumed.")
    init_checkpoint: str | None = option(
        "Start from these weights: a model folder, a Hugging Face folder or hub name, or one of "
        "Google's TF1 checkpoints.",
        None,
    )
    adapter_rank: int | None = option(
        "Train low-rank adapters of this rank on frozen layers, which takes less time and memory; "
        "0 trains every weight (default: 16 for a published base model, else 0).",
        None,
        minimum=0,
        maximum=1024,
    )
    freeze_layers: int | None = option(
        "Leave the embeddings and this many lower layers as they are, which is faster; -1 trains "
        "the embeddings too (default: -1; 0 with adapters or a multilingual vocabulary; with a "
        "classifier's adapters, a quarter of its layers).",
        None,
        minimum=-1,
    )

    num_train_steps: int | None = option(
        "Length in updates (default: the preset's).", None, minimum=1
    )
    num_train_epochs: float | None = option("Length in passes over the records.", None, minimum=0)
    train_batch_size: int | None = option(
        "Rows in one update, over all devices (default: the preset's).", None, minimum=1
    )
    gradient_accumulation_steps: int = option(
        "Compute each update in this many parts, to save memory. Only the dropout differs.",
        1,
        minimum=1,
    )
    shuffle_buffer: int = option("Rows that are shuffled together.", 10_000, minimum=1)
    prefetch_buffer: int | None = option(
        "Batches that are prepared ahead (default: as many as help).", None, minimum=1
    )
    random_seed: int = option(
        "Decides first weights, data order, masks and dropout.", 12345, minimum=0, maximum=2**31 - 1
    )

    learning_rate: float | None = option("The peak rate (default: the preset's).", None, minimum=0)
    min_learning_rate: float = option("Where the decay ends.", 0.0, minimum=0)
    schedule: Literal["linear", "cosine", "constant"] = option("The decay after warm-up.", "linear")
    num_warmup_steps: int | None = option(
        "Warm-up in updates (default: a tenth of the run, at most 10,000).", None, minimum=0
    )
    warmup_proportion: float | None = option(
        "Warm-up as a share of the run.", None, minimum=0, maximum=1
    )
    weight_decay: float = option("AdamW's decay, which spares norms and biases.", 0.01, minimum=0)
    adam_beta1: float = option("AdamW's momentum.", 0.9, minimum=0, maximum=0.999999)
    adam_beta2: float = option("AdamW's memory of squares.", 0.98, minimum=0, maximum=0.999999)
    adam_epsilon: float = option("AdamW's guard against division by zero.", 1e-6, minimum=1e-20)
    clip_norm: float = option("The largest gradient norm; 0 for no limit.", 1.0, minimum=0)

    save_checkpoints_steps: int | None = option(
        "Evaluate and save this often.", SAVE_STEPS, minimum=1
    )
    keep_checkpoints: int | None = option(
        "Keep this many of the last, and the best (default: 3, and 1 once the run is finished).",
        None,
        minimum=1,
    )
    log_steps: int | None = option(
        "Record training metrics this often (default: 10, or --steps_per_call).", None, minimum=1
    )
    eval_batch_size: int | None = option(
        "Rows evaluated at once (default: as in training).", None, minimum=1
    )
    max_eval_rows: int | None = option(
        "Evaluate on no more rows than this (default: all, but few when continuing on a CPU).",
        None,
        minimum=1,
    )
    eval_only: bool = option("Evaluate the model in --model_dir, and change nothing.", False)

    device: Literal["auto", "cpu", "gpu", "tpu"] = option("Where to run.", "auto")
    tpu_name: str | None = option("`local` on a TPU VM, or the name of a pod.", None)
    precision: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "The type to compute in; auto takes the fastest. Models are saved in float32.", "auto"
    )
    xla: bool | None = option(
        "Compile the step with XLA (default: on a GPU or TPU; on a CPU, only parts of it).", None
    )
    steps_per_call: int | None = option(
        "Updates in one call to the device (default: 1 on a CPU, 10 on a GPU, 100 on a TPU).",
        None,
        minimum=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for first, second in [
            ("num_train_steps", "num_train_epochs"),
            ("num_warmup_steps", "warmup_proportion"),
        ]:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise UserError(f"Give --{first} or --{second}, not both.")
        if self.num_train_epochs == 0:
            raise UserError("--num_train_epochs must be above 0.")
        if self.tpu_name and self.device not in ("auto", "tpu"):
            raise UserError(f"--tpu_name contradicts --device={self.device}. Remove one.")


@dataclass(frozen=True, kw_only=True)
class _PretrainingOptions(Options):
    data: Sequence[str] = option(
        "A dataset folder, or a glob of BERT's TFRecords with --tokenizer. Repeat it to mix."
    )
    model: str | None = option(
        f"A config file, or a preset: {', '.join(preset_names())} (default: modernbert-mini; "
        "bert-mini for pairs, and gpt-nano for running text).",
        None,
    )
    data_weights: str | None = option(
        "Each --data's share of the rows, as in 3,1 (default: by size).", None
    )
    eval_data: Sequence[str] = option(
        "Evaluate on this instead of the held-out part of --data.", ()
    )
    tokenizer: str | None = option("The tokenizer of TFRecords that another tool wrote.", None)
    mask_token: str | None = option("The mask of --tokenizer, if it has an unusual name.", None)
    masking: Literal["dynamic", "stored"] = option(
        "Encoders: train on fresh masks, or on those in the records. Evaluation uses those.",
        "dynamic",
    )
    masked_lm_prob: float | None = option(
        "Encoders: the share of tokens that fresh masks pick (default: the dataset's; for "
        "the mini presets, 0.3 in place of 0.15).",
        None,
        minimum=0,
        maximum=1,
    )
    whole_word_mask: bool | None = option(
        "Encoders: fresh masks cover whole words (default: as in the dataset).", None
    )
    infilling_rate: float = option(
        "BART: the share of tokens that masked spans cover; 0 for none.", 0.3, minimum=0, maximum=1
    )
    permute_sentences: bool = option("BART: shuffle the sentences of each text.", True)
    sentence_end_token: str | None = option(
        "BART: the piece that ends a sentence (default: any that ends in . ! ? or the like).", None
    )
    follow: bool = option(
        "Take in the increments that are committed to --data during the run, and wait for the "
        "first if there are no records yet.",
        False,
    )
    check: bool = option(CHECK_HELP, False)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(RunOptions, ArchitectureOptions, _PretrainingOptions):
    """Trains a language model on a dataset that rondine-prepare made.

    rondine-train --data=dataset --model_dir=model

    Stop it at any time: the same command resumes.
    """

    num_train_steps: int | None = option(
        "Length in updates (default: one epoch, and at least the preset's; from --init_checkpoint, "
        "three epochs; each up to a budget of tokens that suits the device).",
        None,
        minimum=1,
    )
    save_checkpoints_steps: int | None = option(
        f"Evaluate and save this often (default: {SAVE_STEPS}; from --init_checkpoint, at "
        "least ten times).",
        None,
        minimum=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise UserError("--data is required.")
        if self.masking == "stored" and (self.masked_lm_prob, self.whole_word_mask) != (None, None):
            raise UserError(
                "--masked_lm_prob and --whole_word_mask shape fresh masks. "
                "Remove them, or --masking=stored."
            )
        if self.follow and self.num_train_epochs:
            raise UserError("A dataset that grows has no epochs. Give --follow --num_train_steps.")
        self.mixture_weights()

    def context_for(self, records: RecordSettings, config: ModelConfig) -> int | None:
        """Returns --context or, for running text, the length that the model was last shown."""
        if records.layout == "continuous":
            return self.context or config.training.context
        return self.context

    def mixture_weights(self) -> list[float] | None:
        """Returns --data_weights as numbers, or None if it is not given."""
        if self.data_weights is None:
            return None
        try:
            weights = [float(weight) for weight in self.data_weights.split(",")]
        except ValueError:
            weights = []
        if len(weights) != len(self.data) or not all(0 < weight < math.inf for weight in weights):
            raise UserError(
                f"--data_weights={self.data_weights} must be {len(self.data)} positive number(s) "
                "with commas between: one for each --data."
            )
        return weights


@dataclass(frozen=True, kw_only=True)
class _FinetuningOptions(Options):
    train_file: Sequence[str] = option(
        "A table of texts and labels, in a format that rondine-prepare reads. Repeat it to learn "
        "from several. It is required, but for --eval_only.",
        (),
    )
    eval_file: str | None = option(
        "One such table, to choose the best checkpoint on (default: a tenth of each class).", None
    )
    test_file: str | None = option("The same, to score that checkpoint on, once.", None)
    folds: int | None = option(
        "Learn from every training row, and score on them all by cross-validation in this many "
        "folds. The folds' models are kept, for rondine-predict --cross_fitted.",
        None,
        minimum=2,
    )
    predictions_file: str | None = option(
        "A new .csv, .parquet or .jsonl file for each scored row with its truth and prediction, "
        "surest mistakes first.",
        None,
    )
    text_field: str | None = option("The column or key that holds the text.", None)
    label_field: Sequence[str] = option(
        "The column or key that holds the label. Repeat it to learn several at once. "
        "By default it is `label`. A BART learns to write it as text.",
        (),
    )
    encoding: str = option("The encoding of those files.", "utf-8")
    class_weights: Literal["sqrt", "balanced", "none"] = option(
        "A class's texts weigh 1/√frequency, 1/frequency, or all the same.", "sqrt"
    )
    max_seq_length: int | None = option(
        "Cut longer texts at this many tokens, in predicting too (default: training cuts at 128, "
        "or up to 512 if many texts are longer, and predicting reads all that the model can).",
        None,
        minimum=3,
    )
    dropout: float = option("The model's dropout rates.", 0.1, minimum=0, maximum=0.9)
    preprocessing: str | None = option(
        "A dataset or model folder whose normalizer and tokenizer to use (default: the model's).",
        None,
    )
    model: str | None = option("A preset or config file, to start from random weights.", None)


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions(RunOptions, _FinetuningOptions):
    """Trains a model to give a text one class, several labels or a score, and scores it.

    rondine-finetune --init_checkpoint=model --train_file=train.csv --test_file=test.csv \\
        --label_field=mood --model_dir=classifier

    A BART learns to write the label, which can be any text, and keeps the epoch with the least
    loss. Columns named source and target, or the only two of a table, need no flags.
    """

    num_train_steps: int | None = option("Length in updates.", None, minimum=1)
    num_train_epochs: float | None = option(
        "Length in passes over the texts (default: 3, and more for a small table).",
        None,
        minimum=0,
    )
    train_batch_size: int | None = option(
        "About this many texts in one update, packed into rows (default: 32, or 16 for a published "
        "base model).",
        None,
        minimum=1,
    )
    learning_rate: float | None = option(
        "The peak rate (default: one that suits the model, and is lowered if the run collapses).",
        None,
        minimum=0,
    )
    save_checkpoints_steps: int | None = option(
        "Evaluate and save this often (default: after each epoch, or each few of a small table).",
        None,
        minimum=1,
    )
    keep_checkpoints: int = option("Keep this many of the last, and the best.", 1, minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.label_field)) < len(self.label_field):
            raise UserError("Give --label_field once for each label column.")
        if "" in (self.train_file or ()):
            raise UserError("--train_file is empty. Name a table of texts and labels.")
        if self.folds and self.eval_file:
            raise UserError(
                "--folds scores on the training rows, and takes no --eval_file. Give that table "
                "as another --train_file, or as --test_file."
            )
        if not (self.train_file or self.eval_only):
            raise UserError("--train_file is required: a table of texts and labels.")
        if not (self.train_file or self.eval_file or self.test_file):
            raise UserError("Give the rows to score on, as --test_file or --eval_file.")

    def length_for(self, config: ModelConfig) -> int | None:
        """Returns --max_seq_length, but no more than the model can read."""
        return self.max_seq_length and min(self.max_seq_length, config.max_length)


@dataclass(frozen=True, kw_only=True)
class _DistillingOptions(Options):
    teacher: str = option("A classifier: a model folder, or a Hugging Face folder or hub name.")
    data: str = option("A dataset that has the teacher's normalizer, as after --base_model.")
    model: str | None = option(
        f"The student: a preset or a config file (default: {DEFAULT_STUDENT}).", None
    )
    max_posts: int = option(
        "Learn from this many posts. The teacher must label each.",
        50_000,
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
