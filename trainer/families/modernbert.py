"""ModernBERT (Warner et al. 2024)."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from trainer.families.config import Activation, ModelConfig
from trainer.families.family import Architecture, Family, Tensors, Values, fused, unfused

_FUSED = {"Wqkv": ("query", "key", "value"), "Wi": ("expand", "gate")}
_LAYER = {
    "attention_norm": "attn_norm",
    **{f"attention.{part}": f"attn.Wqkv[{part}]" for part in _FUSED["Wqkv"]},
    "attention.output": "attn.Wo",
    "feed_forward_norm": "mlp_norm",
    **{f"feed_forward.{part}": f"mlp.Wi[{part}]" for part in _FUSED["Wi"]},
    "feed_forward.contract": "mlp.Wo",
}
_NAMES = {
    "tokens": "model.embeddings.tok_embeddings",
    "embedding_norm": "model.embeddings.norm",
    **{f"layers.{{}}.{a}": f"model.layers.{{}}.{b}" for a, b in _LAYER.items()},
    "final_norm": "model.final_norm",
    "transform": "head.dense",
    "transform_norm": "head.norm",
    "output_bias": "decoder.bias",
    "classifier": "classifier",
}
_THETAS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(ModelConfig):
    model_type, title = "modernbert", "ModernBERT"

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    hidden_activation: Activation = "gelu"
    max_position_embeddings: int = 8192
    global_attn_every_n_layers: int = 3  # Those between see only a window.
    local_attention: int = 128  # That window: half of it on each side.
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    classifier_bias: bool = False
    classifier_activation: Activation = "gelu"
    classifier_pooling: Literal["cls", "mean"] = "cls"
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    mlp_dropout: float = 0.0
    classifier_dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("hidden_size must be an even multiple of num_attention_heads")

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    @property
    def width(self) -> int:
        return self.hidden_size


class ModernBertFamily(Family):
    config = ModernBertConfig
    language_model = Architecture(
        "trainer.models.modernbert:ModernBertForMaskedLm", "ModernBertForMaskedLM"
    )
    classifier = Architecture(
        "trainer.models.modernbert:ModernBertClassifier", "ModernBertForSequenceClassification"
    )
    finetuning_rate = 5e-5
    names = _NAMES
    optional = ("transform", "output_bias")
    fixed = MappingProxyType(
        {"tie_word_embeddings": True, "decoder_bias": True, "rope_scaling": None}
    )

    def from_file(self, tensors: Tensors, values: Values) -> Tensors:
        found = {  # A model with no head has no prefix.
            f"model.{name}" if name.startswith(("embeddings.", "layers.", "final_")) else name: x
            for name, x in tensors.items()
        }
        if "decoder.weight" in found:  # A file keeps either of its names.
            found.setdefault(f"{_NAMES['tokens']}.weight", found["decoder.weight"])
        return unfused(found, _FUSED, axis=0)

    def to_file(self, tensors: Tensors, values: Values) -> Tensors:
        return fused(tensors, _FUSED, axis=0)

    def import_config(self, values: Values) -> Values:
        """transformers 5 lists each layer's type, and each type's rotation."""
        values = dict(values)
        for kind, rope in (values.get("rope_parameters") or {}).items():
            if kind not in _THETAS or rope.get("rope_type", "default") != "default":
                raise ValueError(f"rope_parameters has {kind} {rope!r}, which is not supported")
            values[_THETAS[kind]] = rope.get("rope_theta")
        if types := values.get("layer_types"):
            is_global = [each == "full_attention" for each in types]
            period = [*is_global[1:], True].index(True) + 1
            if is_global != [index % period == 0 for index in range(len(types))]:
                raise ValueError("layer_types must have full_attention at even steps, from 0")
            values["global_attn_every_n_layers"] = period
        return values

    def export_config(self, values: Values) -> Values:
        ids = {"cls_token_id": values["bos_token_id"], "sep_token_id": values["eos_token_id"]}
        return values | ids
