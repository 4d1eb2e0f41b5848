"""The flags that say how a model is run. Importing them does not load TensorFlow."""

from dataclasses import dataclass
from typing import Literal

from beam_pipelines.core.options.cli import Options, option

CANDIDATES = 5
NEW_TOKENS = 200
TEXTS_AT_ONCE, WRITTEN_AT_ONCE = 512, 128

OWN_FLAGS = {
    "fill": ("top_k",),
    "infill": ("max_new_tokens", "num_beams"),
    "generate": ("max_new_tokens", "num_samples", "temperature", "top_k", "top_p", "precision"),
}


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    embed: bool = option("Give a vector of length 1 for each text instead.", False)
    top_k: int | None = option(
        f"BERT: candidates for each mask (default: {CANDIDATES}). GPT: pick among this many of "
        "the likeliest tokens (default: all).",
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
    precision: Literal["float32", "bfloat16"] = option(
        "GPT: bfloat16 rounds the weights, which is faster where the processor has it.", "float32"
    )
    num_beams: int = option("BART: outputs searched side by side; 1 is greedy.", 1, minimum=1)
    max_new_tokens: int | None = option(
        f"GPT and BART: stop after this many (default: {NEW_TOKENS}; for a BART, so many more "
        "than the text has).",
        None,
        minimum=1,
    )
    batch_size: int | None = option(
        f"Texts taken at once (default: {TEXTS_AT_ONCE}, or {WRITTEN_AT_ONCE} to write text).",
        None,
        minimum=1,
    )
