"""What a family's entry states: its config, its models, its weights, and how transformers stores
them. In this package, "ours" is Rondine's name or layout and "theirs" is transformers'."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.errors import UserError
from trainer.families.config import ModelConfig
from trainer.families.weights import ModuleShapes, WeightShapes, dense_shapes, flatten_shapes

Tensors: TypeAlias = dict[str, np.ndarray]  # Weights under another program's names.
ConfigValues: TypeAlias = dict[str, Any]  # The content of a config.json.

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
# The last part of a weight's name: ours, and PyTorch's.
_PARAMETER_NAMES = {"kernel": "weight", "table": "weight", "scale": "weight", "bias": "bias"}


@dataclass(frozen=True, kw_only=True)
class ModelKind:
    """Encoder, encoder-decoder or decoder. It decides how a model is pre-trained and used."""

    skill: str  # What its language model does, in words for the web page.
    example: str = "Your text with a [MASK]"  # A text to try it on, for the hint after training.
    needs_mask: bool = True  # Whether its tokenizer must have a mask token.
    reads_running_text: bool = True  # Whether it can be trained on the `continuous` layout.
    context_from_data: bool = False  # Whether a preset's context is the length of the data's rows.
    pipeline_tag: str  # The hub's name for its task, for a model card.
    auto_class: str  # The class of transformers that loads its language model.


ENCODER = ModelKind(
    skill="fills masks",
    reads_running_text=False,
    pipeline_tag="fill-mask",
    auto_class="AutoModelForMaskedLM",
)
ENCODER_DECODER = ModelKind(
    skill="rewrites spans",
    pipeline_tag="text-generation",
    auto_class="AutoModelForSeq2SeqLM",
)
DECODER = ModelKind(
    skill="writes text",
    example="The start of a text",
    needs_mask=False,
    context_from_data=True,
    pipeline_tag="text-generation",
    auto_class="AutoModelForCausalLM",
)


class TensorLocation(NamedTuple):
    """Where another program keeps one of our weights, and whether it keeps it transposed."""

    name: str
    transposed: bool = False


class Architecture(NamedTuple):
    """One of our model classes, and the class of transformers that holds the same weights."""

    our_class: str  # Given as "module:class", since importing it loads TensorFlow.
    their_class: str


class Family:
    """The base of every entry in `FAMILIES`."""

    config: ClassVar[type[ModelConfig]]
    kind: ClassVar[ModelKind] = ENCODER
    language_model: ClassVar[Architecture]
    # Here `our_class` is the encoder, on which `build_model` puts the classification head.
    classifier: ClassVar[Architecture | None] = None

    # The learning rates for the family's published base model: to train every weight into a
    # classifier, and to train adapters.
    finetuning_rate: ClassVar[float] = 2e-5
    adapter_rate: ClassVar[float] = 3e-4
    adapter_epochs: ClassVar[int] = 3  # In fine-tuning.

    # Maps our name for a module, or for a weight that stands alone, to theirs. {} stands for a
    # layer's number.
    their_names: ClassVar[Mapping[str, str]]
    # A checkpoint may lack all of the weights whose names start with one of these, but not some.
    optional_prefixes: ClassVar[tuple[str, ...]] = ()
    # Their config keys that change what a model computes, each with the only value that we support.
    fixed_config: ClassVar[Mapping[str, Any]] = {"tie_word_embeddings": True}
    # What the exported tokenizer must give the model.
    model_inputs: ClassVar[tuple[str, ...]] = ("input_ids", "attention_mask")

    def architecture(self, config: ModelConfig) -> Architecture:
        """Returns `classifier` or `language_model`, whichever `config` describes."""
        if not config.is_classifier:
            return self.language_model
        if self.classifier is None:
            raise UserError(
                f"A {config.title} model cannot be made a classifier. To adapt it to your texts, "
                "use rondine-train --init_checkpoint."
            )
        return self.classifier

    def for_records(self, config: ModelConfig, records: RecordSettings) -> ModelConfig:
        """Returns `config` with whatever the model must remember about its training data."""
        return config

    def weight_shapes(self, config: ModelConfig) -> WeightShapes:
        """Returns the names and shapes of the weights of `build_model(config)`, in their order."""
        if self.architecture(config) is self.classifier:
            head = _classifier_head_shapes(config)
        else:
            head = self.language_head_shapes(config)
        return flatten_shapes(self.backbone_shapes(config) | head)

    def backbone_shapes(self, config: Any) -> ModuleShapes:
        """Returns the shapes of all but the head. `config` is of the family's own class."""
        raise NotImplementedError

    def language_head_shapes(self, config: Any) -> ModuleShapes:
        """Returns the shapes of the weights that only the language model has."""
        return {"output_bias": (config.vocab_size,)}

    def locate(self, name: str) -> TensorLocation:
        """Returns where transformers keeps our weight `name`."""
        layer_numbers = _LAYER_NUMBER.findall(name)
        pattern = _LAYER_NUMBER.sub("{}", name)
        if pattern in self.their_names:
            return TensorLocation(self.their_names[pattern].format(*layer_numbers))
        module, _, parameter = pattern.rpartition(".")
        their_module = self.their_names[module].format(*layer_numbers)
        their_name = f"{their_module}.{_PARAMETER_NAMES[parameter]}"
        return TensorLocation(their_name, transposed=parameter == "kernel")

    def import_tensors(self, tensors: Tensors, values: ConfigValues) -> Tensors:
        """Returns a file's tensors under the names that `locate` gives, renamed or split as needed.

        `values` is the config.json beside the file.
        """
        return tensors

    def export_tensors(self, tensors: Tensors, values: ConfigValues) -> Tensors:
        """Does the reverse of `import_tensors`."""
        return tensors

    def import_config(self, values: ConfigValues) -> ConfigValues:
        """Returns their config.json with our keys. Raises ValueError for what we cannot compute."""
        return values

    def export_config(self, values: ConfigValues) -> ConfigValues:
        """Does the reverse of `import_config`. `values` also has bos_, eos_ and pad_token_id."""
        return values

    def generation_config(self, values: ConfigValues) -> ConfigValues:
        """Returns generation_config.json, or {} if the exported config's `values` are enough."""
        return {}

    def adds_start_and_end(self, config: ModelConfig) -> tuple[bool, bool]:
        """Returns whether the exported tokenizer adds the start token, and the end token."""
        return True, True


def _classifier_head_shapes(config: ModelConfig) -> ModuleShapes:
    output = dense_shapes(config.width, config.num_classes)
    if config.classifier_head.hidden_activation is None:
        return {"classifier": output}
    return {"classifier": {"hidden": dense_shapes(config.width, config.width), "output": output}}


def add_missing_prefix(tensors: Tensors, prefix: str, modules: tuple[str, ...]) -> Tensors:
    """Puts `prefix` before the names that start with one of `modules`.

    transformers saves a model that has no head without the backbone's prefix.
    """
    return {
        f"{prefix}{name}" if name.startswith(modules) else name: tensor
        for name, tensor in tensors.items()
    }


def split_fused(tensors: Tensors, fused: Mapping[str, Sequence[str]], axis: int) -> Tensors:
    """Splits the tensors of modules that do the work of several, such as a joint QKV projection.

    `fused` maps such a module to its parts. Each part is given the name `module[part]`.
    """
    result = dict(tensors)
    for module, parts in fused.items():
        for name, tensor in tensors.items():
            if f".{module}." in name and tensor.ndim > 0:
                del result[name]
                pieces = np.array_split(tensor, len(parts), axis)
                for part, piece in zip(parts, pieces, strict=True):
                    result[name.replace(module, f"{module}[{part}]")] = piece
    return result


def join_fused(tensors: Tensors, fused: Mapping[str, Sequence[str]], axis: int) -> Tensors:
    """Does the reverse of `split_fused`."""
    result = dict(tensors)
    for module, parts in fused.items():
        first_part = f"{module}[{parts[0]}]"
        for name in tensors:
            if first_part in name:
                pieces = [result.pop(name.replace(first_part, f"{module}[{x}]")) for x in parts]
                result[name.replace(first_part, module)] = np.concatenate(pieces, axis)
    return result
