"""A family's entry: its config, its models, what they are for, and how transformers stores them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from beam_pipelines.core.records.schema import RecordSettings
from trainer.families.config import ModelConfig

Tensors: TypeAlias = dict[str, np.ndarray]  # Under another program's names.
Values: TypeAlias = dict[str, Any]  # Of a config.json.

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_LEAVES = {"kernel": "weight", "table": "weight", "scale": "weight", "bias": "bias"}


@dataclass(frozen=True, kw_only=True)
class Kind:
    # What its language model does with a text, and so which objective pre-trains it.
    task: Literal["fill", "infill", "generate"]
    finetuning: Literal["classification", "pairs"] | None  # The objective of rondine-finetune.
    skill: str  # The task in plain words.
    example: str = "Your text with a [MASK]"
    needs_mask: bool = True
    reads_running_text: bool = True
    context_from_data: bool = False  # Whether a preset reads just as many tokens as a row has.
    # For a model card: the hub's name for the task, and the class that loads the model.
    pipeline_tag: str
    auto_class: str


ENCODER = Kind(
    task="fill",
    finetuning="classification",
    skill="fills masks",
    reads_running_text=False,
    pipeline_tag="fill-mask",
    auto_class="AutoModelForMaskedLM",
)
ENCODER_DECODER = Kind(
    task="infill",
    finetuning="pairs",
    skill="rewrites spans",
    pipeline_tag="text-generation",
    auto_class="AutoModelForSeq2SeqLM",
)
DECODER = Kind(
    task="generate",
    finetuning=None,
    skill="writes text",
    example="The start of a text",
    needs_mask=False,
    context_from_data=True,
    pipeline_tag="text-generation",
    auto_class="AutoModelForCausalLM",
)


class Place(NamedTuple):
    """Where another program keeps one of our weights."""

    name: str
    transposed: bool = False


class Architecture(NamedTuple):
    ours: str  # "module:class", since importing it loads TensorFlow.
    theirs: str  # The class of transformers that holds the same weights.


class Family:
    config: ClassVar[type[ModelConfig]]
    kind: ClassVar[Kind] = ENCODER
    language_model: ClassVar[Architecture]
    classifier: ClassVar[Architecture | None] = None

    finetuning_rate: ClassVar[float] = 2e-5  # For a classifier from its published base model.

    # Our name for a module, or for a weight that stands alone -> theirs. {} is a layer's number.
    names: ClassVar[Mapping[str, str]]
    # Groups of weights, by how our names start, that a checkpoint may lack as a whole.
    optional: ClassVar[tuple[str, ...]] = ()
    # Their config keys that change what a model computes, with the only value that ours computes.
    fixed: ClassVar[Mapping[str, Any]] = {"tie_word_embeddings": True}
    model_inputs: ClassVar[tuple[str, ...]] = ("input_ids", "attention_mask")

    def architecture(self, config: ModelConfig) -> Architecture | None:
        return self.classifier if config.label_columns else self.language_model

    def for_records(self, config: ModelConfig, records: RecordSettings) -> ModelConfig:
        """The config, with what the model must remember of the data that it is trained on."""
        return config

    def place(self, name: str) -> Place:
        numbers, pattern = _NUMBER.findall(name), _NUMBER.sub("{}", name)
        if pattern in self.names:
            return Place(self.names[pattern].format(*numbers))
        module, _, leaf = pattern.rpartition(".")
        return Place(f"{self.names[module].format(*numbers)}.{_LEAVES[leaf]}", leaf == "kernel")

    def from_file(self, tensors: Tensors, values: Values) -> Tensors:
        """A file's tensors under the names that `place` gives: renamed, or cut where fused.
        `values` is the config.json beside it."""
        return tensors

    def to_file(self, tensors: Tensors, values: Values) -> Tensors:
        """The reverse of `from_file`."""
        return tensors

    def import_config(self, values: Values) -> Values:
        """Their config.json with our keys. It raises ValueError for what we cannot compute."""
        return values

    def export_config(self, values: Values) -> Values:
        """The reverse of `import_config`. It is given bos_, eos_ and pad_token_id too."""
        return values

    def generation_config(self, values: Values) -> Values:
        """Its generation_config.json, if the exported config's `values` are not enough."""
        return {}

    def frame(self, config: ModelConfig) -> tuple[bool, bool]:
        """Whether the exported tokenizer puts the start token before a text, and the end after."""
        return True, True


def unfused(tensors: Tensors, parts: Mapping[str, Sequence[str]], axis: int) -> Tensors:
    """Cuts the tensors of each module that does the work of several: `module[part]` for each."""
    found = dict(tensors)
    for module, own in parts.items():
        for name in [name for name, x in tensors.items() if f".{module}." in name and x.ndim]:
            pieces = zip(own, np.array_split(found.pop(name), len(own), axis), strict=True)
            found |= {name.replace(module, f"{module}[{part}]"): x for part, x in pieces}
    return found


def fused(tensors: Tensors, parts: Mapping[str, Sequence[str]], axis: int) -> Tensors:
    """The reverse of `unfused`."""
    stored = dict(tensors)
    for module, own in parts.items():
        first = f"{module}[{own[0]}]"
        for name in [name for name in tensors if first in name]:
            pieces = [stored.pop(name.replace(first, f"{module}[{part}]")) for part in own]
            stored[name.replace(first, module)] = np.concatenate(pieces, axis)
    return stored
