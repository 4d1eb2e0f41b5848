"""BART (Lewis et al. 2020)."""

import math
from dataclasses import dataclass

import numpy as np

from trainer.families.config import Activation, ModelConfig
from trainer.families.family import (
    ENCODER_DECODER,
    Architecture,
    ConfigValues,
    Family,
    Tensors,
    add_missing_prefix,
)
from trainer.families.weights import (
    ModuleShapes,
    attention_shapes,
    embedding_shapes,
    norm_shapes,
    post_norm_layer_shapes,
)

UNUSED_POSITIONS = 2  # Published position tables begin with two rows that nothing reads.

_BIAS = "final_logits_bias"
_TOKENS = "model.shared.weight"
_TIED_TO_TOKENS = (
    "model.encoder.embed_tokens.weight",
    "model.decoder.embed_tokens.weight",
    "lm_head.weight",
)
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
_LAYER_NAMES = {
    **{f"attention.{ours}": f"self_attn.{theirs}" for ours, theirs in _PROJECTIONS.items()},
    "attention_norm": "self_attn_layer_norm",
    **{
        f"cross_attention.{ours}": f"encoder_attn.{theirs}" for ours, theirs in _PROJECTIONS.items()
    },
    "cross_attention_norm": "encoder_attn_layer_norm",
    "feed_forward.expand": "fc1",
    "feed_forward.contract": "fc2",
    "feed_forward_norm": "final_layer_norm",
}
# The encoder and the decoder are each a stack of this form.
_STACK_NAMES = {
    "entry.positions": "embed_positions",
    "entry.norm": "layernorm_embedding",
    **{f"layers.{{}}.{ours}": f"layers.{{}}.{theirs}" for ours, theirs in _LAYER_NAMES.items()},
}
_NAMES = {
    "tokens.table": _TOKENS,
    **{f"encoder_{ours}": f"model.encoder.{theirs}" for ours, theirs in _STACK_NAMES.items()},
    **{f"decoder_{ours}": f"model.decoder.{theirs}" for ours, theirs in _STACK_NAMES.items()},
    "output_bias": _BIAS,
}


@dataclass(frozen=True, kw_only=True)
class BartConfig(ModelConfig):
    model_type, title = "bart", "BART"

    d_model: int
    encoder_layers: int
    decoder_layers: int
    encoder_attention_heads: int
    decoder_attention_heads: int
    encoder_ffn_dim: int
    decoder_ffn_dim: int
    activation_function: Activation = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    max_position_embeddings: int = 1024
    scale_embedding: bool = False
    decoder_start_token_id: int | None = None

    def __post_init__(self) -> None:
        for key in ("encoder_attention_heads", "decoder_attention_heads"):
            if self.d_model % getattr(self, key):
                raise ValueError(f"d_model must be a multiple of {key}")
        if self.decoder_start(0) >= self.vocab_size:
            raise ValueError("decoder_start_token_id must be an id of the vocabulary")

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    @property
    def width(self) -> int:
        return self.d_model

    @property
    def embedding_scale(self) -> float:
        return math.sqrt(self.d_model) if self.scale_embedding else 1.0

    def decoder_start(self, end_id: int) -> int:
        """Returns the decoder's first input. By default it is `end_id`, as in published models."""
        return end_id if self.decoder_start_token_id is None else self.decoder_start_token_id


class BartFamily(Family):
    config = BartConfig
    kind = ENCODER_DECODER
    language_model = Architecture("trainer.models.bart:Bart", "BartForConditionalGeneration")
    their_names = _NAMES

    def backbone_shapes(self, config: BartConfig) -> ModuleShapes:
        width = config.d_model
        entry: ModuleShapes = {
            "positions": embedding_shapes(config.max_position_embeddings + UNUSED_POSITIONS, width),
            "norm": norm_shapes(width),
        }
        encoder_layer = post_norm_layer_shapes(width, config.encoder_ffn_dim)
        decoder_layer: ModuleShapes = {
            **post_norm_layer_shapes(width, config.decoder_ffn_dim),
            "cross_attention": attention_shapes(width),
            "cross_attention_norm": norm_shapes(width),
        }
        return {
            "tokens": embedding_shapes(config.vocab_size, width),
            "encoder_entry": entry,
            "encoder_layers": [encoder_layer for _ in range(config.encoder_layers)],
            "decoder_entry": entry,
            "decoder_layers": [decoder_layer for _ in range(config.decoder_layers)],
        }

    def import_tensors(self, tensors: Tensors, values: ConfigValues) -> Tensors:
        tensors = add_missing_prefix(tensors, "model.", ("shared.", "encoder.", "decoder."))
        for name in _TIED_TO_TOKENS:  # A file may keep a tied weight under any one of its names.
            if name in tensors:
                tensors.setdefault(_TOKENS, tensors[name])
        # A model that was saved without its head, as facebook/bart-base was, has no output bias.
        bias = tensors.get(_BIAS, np.zeros(values["vocab_size"]))
        return tensors | {_BIAS: np.ravel(bias)}

    def export_tensors(self, tensors: Tensors, values: ConfigValues) -> Tensors:
        return tensors | {_BIAS: tensors[_BIAS][None]}

    def import_config(self, values: ConfigValues) -> ConfigValues:
        return {"initializer_range": values.get("init_std")} | values

    def export_config(self, values: ConfigValues) -> ConfigValues:
        start = values["decoder_start_token_id"]
        return values | {
            "is_encoder_decoder": True,
            "init_std": values["initializer_range"],
            "decoder_start_token_id": values["eos_token_id"] if start is None else start,
            "forced_eos_token_id": None,  # Its default is the id in Facebook's vocabulary.
        }

    def generation_config(self, values: ConfigValues) -> ConfigValues:
        ids = {key: value for key, value in values.items() if key.endswith("_token_id")}
        return ids | {"forced_bos_token_id": values["bos_token_id"]}
