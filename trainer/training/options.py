"""The flags of a run, whatever it trains. Importing them does not load TensorFlow."""

from dataclasses import dataclass
from typing import Literal

from beam_pipelines.core.options.cli import Options, option
from beam_pipelines.errors import UserError


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    model_dir: str = option("The model folder, local or gs://. A run already in it is resumed.")
    init_checkpoint: str | None = option(
        "Start from these weights: a model folder, a Hugging Face folder or hub name, or one of "
        "Google's TF1 checkpoints.",
        None,
    )
    freeze_layers: int | None = option(
        "Leave the embeddings and this many lower layers as they are, which is faster.",
        None,
        minimum=0,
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

    save_checkpoints_steps: int | None = option("Evaluate and save this often.", 1000, minimum=1)
    keep_checkpoints: int = option("Keep this many of the last, and the best.", 3, minimum=1)
    log_steps: int | None = option(
        "Record training metrics this often (default: 10, or --steps_per_call).", None, minimum=1
    )
    eval_batch_size: int | None = option(
        "Rows evaluated at once (default: as in training).", None, minimum=1
    )
    max_eval_rows: int | None = option("Evaluate on no more rows than this.", None, minimum=1)
    eval_only: bool = option("Evaluate the model in --model_dir, and change nothing.", False)

    device: Literal["auto", "cpu", "gpu", "tpu"] = option("Where to run.", "auto")
    tpu_name: str | None = option("`local` on a TPU VM, or the name of a pod.", None)
    precision: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "The type to compute in; auto takes the fastest. Weights stay float32.", "auto"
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
