"""The flags of rondine-predict. Importing them loads no heavy library."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from beam_pipelines.core.options.cli import Options, option
from beam_pipelines.errors import UserError

PRECISIONS = ("auto", "float32", "bfloat16", "int8")
DEFAULT_CANDIDATES = 5
DEFAULT_NEW_TOKENS = 200
ENCODER_BATCH_SIZE = 4096
GENERATION_BATCH_SIZE = 128


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """The flags that say how a model is run, which `trainer.predict.load` takes too."""

    embed: bool = option("Give a vector of length 1 for each text instead.", False)
    teacher: str | None = option(
        "For a student from rondine-distill: its teacher, which labels the posts that it is unsure "
        "of.",
        None,
    )
    profile: Literal["light", "none"] | None = option(
        "For a published model: light writes @user and http for handles and links, and none leaves "
        "the text as it is (default: light for a tweet classifier that asks for it).",
        None,
    )
    precision: Literal["auto", "float32", "bfloat16", "int8"] = option(
        "auto is the fastest that keeps float32's labels, and for a GPT float32. int8 is faster "
        "still, and changes a few labels.",
        "auto",
    )
    device: Literal["auto", "cpu", "gpu"] = option("auto takes a GPU if there is one.", "auto")
    cross_fitted: bool = option(
        "Label each post with one fold's model, which for a training row is the one that did not "
        "see it. The classifier must have been trained with --folds.",
        False,
    )
    top_k: int | None = option(
        f"BERT: candidates for each mask (default: {DEFAULT_CANDIDATES}). GPT: pick among this "
        "many of the likeliest tokens (default: all).",
        None,
        minimum=1,
    )
    top_p: float = option(
        "GPT: pick among the likeliest tokens that add up to this.", 1.0, minimum=0, maximum=1
    )
    temperature: float = option("GPT: lower is tamer, and 0 is greedy.", 1.0, minimum=0)
    num_samples: int = option("GPT: continuations of each text.", 1, minimum=1)
    random_seed: int | None = option(
        "Decides a GPT's samples (default: new ones each time).", None, minimum=0
    )
    num_beams: int = option("BART: outputs searched side by side; 1 is greedy.", 1, minimum=1)
    max_new_tokens: int | None = option(
        f"GPT and BART: stop after this many (default: {DEFAULT_NEW_TOKENS}; for a BART, so many "
        "more than the text has).",
        None,
        minimum=1,
    )
    batch_size: int | None = option(
        f"Texts taken at once (default: {ENCODER_BATCH_SIZE}, or {GENERATION_BATCH_SIZE} to write "
        "text).",
        None,
        minimum=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher and (self.embed or self.cross_fitted):
            raise UserError(
                "--teacher goes with neither --embed nor --cross_fitted.", flag="teacher"
            )
        if self.precision == "int8" and self.device == "gpu":
            raise UserError("--precision=int8 runs on a CPU. Leave out --device=gpu.")


@dataclass(frozen=True, kw_only=True)
class _FileOptions(Options):
    model_dir: str = option("A model folder, local or gs://, or a Hugging Face folder or hub name.")
    text: Sequence[str] = option("A text. Repeat it for several.", ())
    input: str | None = option(
        "A file, folder or glob of posts, in any format that rondine-prepare reads, or a dataset.",
        None,
    )
    output: str | None = option(
        "Write the rows of --input, with the answers in new columns, to this .parquet, .jsonl or "
        ".csv file.",
        None,
    )
    overwrite: bool = option("Replace --output if it exists.", False)
    text_field: str | None = option("The column or key of --input that holds the text.", None)
    encoding: str = option("The encoding of --input.", "utf-8")
    json: bool = option("Print one JSON object for each text.", False)


@dataclass(frozen=True, kw_only=True)
class PredictOptions(ModelOptions, _FileOptions):
    """Runs a model on raw text, which is first normalized as the training data was.

    rondine-predict --model_dir=model --text='Buongiorno a [MASK]!'

    rondine-predict --model_dir=classifier --input=posts.csv --output=labelled.parquet

    A BERT lists tokens for each [MASK], a BART writes the text with each [MASK] filled, and a GPT
    continues the text. A model from rondine-finetune classifies, or writes its target.
    """

    def __post_init__(self) -> None:
        texts = () if self.text is None else self.text
        if not (isinstance(texts, Sequence) and all(isinstance(text, str) for text in texts)):
            raise UserError(
                "`text` takes a string or a list of them. For a column, call "
                "trainer.predict.load(folder)(texts)."
            )
        super().__post_init__()
        if bool(self.text) == (self.input is not None):
            raise UserError("Give either --text or --input.")
        if self.output is not None and (self.json or self.input is None):
            raise UserError("--output goes with --input, and without --json.")
