"""BART (Lewis et al. 2020)."""

import math
from dataclasses import dataclass

import numpy as np

from trainer.families.config import Activation, ModelConfig
from trainer.families.family import ENCODER_DECODER, Architecture, Family, Tensors, Values

_BIAS = "final_logits_bias"
_TOKENS = "model.shared.weight"
_TIED = ("model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight", "lm_head.weight")
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
_LAYER = {
    **{f"attention.{a}": f"self_attn.{b}" for a, b in _PROJECTIONS.items()},
    "attention_norm": "self_attn_layer_norm",
    **{f"cross_attention.{a}": f"encoder_attn.{b}" for a, b in _PROJECTIONS.items()},
    "cross_attention_norm": "encoder_attn_layer_norm",
    "feed_forward.expand": "fc1",
    "feed_forward.contract": "fc2",
    "feed_forward_norm": "final_layer_norm",
}
_SIDE = {
    "entry.positions": "embed_positions",
    "entry.norm": "layernorm_embedding",
    **{f"layers.{{}}.{a}": f"layers.{{}}.{b}" for a, b in _LAYER.items()},
}
_NAMES = {
    "tokens.table": _TOKENS,
    **{f"encoder_{a}": f"model.encoder.{b}" for a, b in _SIDE.items()},
    **{f"decoder_{a}": f"model.decoder.{b}" for a, b in _SIDE.items()},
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

    def decoder_start(self, end: int) -> int:
        """The decoder's first input. As in the published models, it is by default the `end` id."""
        return end if self.decoder_start_token_id is None else self.decoder_start_token_id


class BartFamily(Family):
    config = BartConfig
    kind = ENCODER_DECODER
    language_model = Architecture("trainer.models.bart:Bart", "BartForConditionalGeneration")
    names = _NAMES

    def from_file(self, tensors: Tensors, values: Values) -> Tensors:
        """A model with no head has no prefix and no output bias, as facebook/bart-base."""
        found = {
            f"model.{name}" if name.startswith(("shared.", "encoder.", "decoder.")) else name: x
            for name, x in tensors.items()
        }
        for name in filter(found.__contains__, _TIED):  # A file keeps any one of its names.
            found.setdefault(_TOKENS, found[name])
        return found | {_BIAS: np.ravel(found.get(_BIAS, np.zeros(values["vocab_size"])))}

    def to_file(self, tensors: Tensors, values: Values) -> Tensors:
        return tensors | {_BIAS: tensors[_BIAS][None]}

    def import_config(self, values: Values) -> Values:
        return {"initializer_range": values.get("init_std")} | values

    def export_config(self, values: Values) -> Values:
        start = values["decoder_start_token_id"]
        return values | {
            "is_encoder_decoder": True,
            "init_std": values["initializer_range"],
            "decoder_start_token_id": values["eos_token_id"] if start is None else start,
            "forced_eos_token_id": None,  # Its default is the id in Facebook's vocabulary.
        }

    def generation_config(self, values: Values) -> Values:
        ids = {key: value for key, value in values.items() if key.endswith("_token_id")}
        return ids | {"forced_bos_token_id": values["bos_token_id"]}
