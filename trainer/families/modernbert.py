"""ModernBERT (Warner et al. 2024)."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from trainer.families.config import Activation, HeadConfig, ModelConfig
from trainer.families.family import (
    Architecture,
    ConfigValues,
    Family,
    Tensors,
    add_missing_prefix,
    join_fused,
    split_fused,
)
from trainer.families.weights import (
    ModuleShapes,
    attention_shapes,
    dense_shapes,
    embedding_shapes,
    norm_shapes,
)

_FUSED = {"Wqkv": ("query", "key", "value"), "Wi": ("expand", "gate")}
_LAYER_NAMES = {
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
    **{
        f"layers.{{}}.{ours}": f"model.layers.{{}}.{theirs}"
        for ours, theirs in _LAYER_NAMES.items()
    },
    "final_norm": "model.final_norm",
    "transform": "head.dense",
    "transform_norm": "head.norm",
    "output_bias": "decoder.bias",
    "classifier": "classifier",
}
_THETA_KEYS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(ModelConfig):
    model_type, title = "modernbert", "ModernBERT"

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    hidden_activation: Activation = "gelu"
    max_position_embeddings: int = 8192
    global_attn_every_n_layers: int = 3  # The layers in between attend only within a window.
    local_attention: int = 128  # That window's size. Half of it lies on each side of a token.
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

    @property
    def classifier_head(self) -> HeadConfig:
        return HeadConfig(pooling=self.classifier_pooling, dropout=self.classifier_dropout)


class ModernBertFamily(Family):
    config = ModernBertConfig
    language_model = Architecture(
        "trainer.models.modernbert:ModernBertForMaskedLm", "ModernBertForMaskedLM"
    )
    classifier = Architecture(
        "trainer.models.modernbert:ModernBertEncoder", "ModernBertForSequenceClassification"
    )
    finetuning_rate = 5e-5
    their_names = _NAMES
    optional_prefixes = ("transform", "output_bias")
    fixed_config = MappingProxyType(
        {"tie_word_embeddings": True, "decoder_bias": True, "rope_scaling": None}
    )

    def backbone_shapes(self, config: ModernBertConfig) -> ModuleShapes:
        width, inner_width = config.hidden_size, config.intermediate_size
        norm = norm_shapes(width, config.norm_bias)
        layer: ModuleShapes = {
            "attention_norm": norm,
            "attention": attention_shapes(width, config.attention_bias),
            "feed_forward_norm": norm,
            "feed_forward": {
                "expand": dense_shapes(width, inner_width, config.mlp_bias),
                "gate": dense_shapes(width, inner_width, config.mlp_bias),
                "contract": dense_shapes(inner_width, width, config.mlp_bias),
            },
        }
        first_layer = layer | {"attention_norm": None}
        return {
            "tokens": embedding_shapes(config.vocab_size, width),
            "embedding_norm": norm,
            "layers": [first_layer, *(layer for _ in range(1, config.num_hidden_layers))],
            "final_norm": norm,
            "transform": dense_shapes(width, width, config.classifier_bias),
            "transform_norm": norm,
        }

    def import_tensors(self, tensors: Tensors, values: ConfigValues) -> Tensors:
        tensors = add_missing_prefix(tensors, "model.", ("embeddings.", "layers.", "final_"))
        if "decoder.weight" in tensors:  # A file may keep this tied weight under either name.
            tensors.setdefault(f"{_NAMES['tokens']}.weight", tensors["decoder.weight"])
        return split_fused(tensors, _FUSED, axis=0)

    def export_tensors(self, tensors: Tensors, values: ConfigValues) -> Tensors:
        return join_fused(tensors, _FUSED, axis=0)

    def import_config(self, values: ConfigValues) -> ConfigValues:
        # transformers 5 lists each layer's type, and gives each type its rotary parameters.
        values = dict(values)
        for layer_type, rope in (values.get("rope_parameters") or {}).items():
            if layer_type not in _THETA_KEYS or rope.get("rope_type", "default") != "default":
                raise ValueError(
                    f"rope_parameters has {layer_type} {rope!r}, which is not supported"
                )
            values[_THETA_KEYS[layer_type]] = rope.get("rope_theta")
        if layer_types := values.get("layer_types"):
            values["global_attn_every_n_layers"] = _global_attention_period(layer_types)
        return values

    def export_config(self, values: ConfigValues) -> ConfigValues:
        ids = {"cls_token_id": values["bos_token_id"], "sep_token_id": values["eos_token_id"]}
        return values | ids


def _global_attention_period(layer_types: list[str]) -> int:
    """Returns n if just the layers 0, n, 2n, … have full attention, or else raises ValueError."""
    global_layers = [index for index, name in enumerate(layer_types) if name == "full_attention"]
    period = global_layers[1] if len(global_layers) > 1 else len(layer_types)
    if global_layers != list(range(0, len(layer_types), period)):
        raise ValueError("layer_types must have full_attention at even steps, from 0")
    return period
