"""GPT-2 (Radford et al. 2019)."""

from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np

from beam_pipelines.core.records.schema import RecordSettings
from trainer.families.config import Activation, ModelConfig
from trainer.families.family import (
    DECODER,
    Architecture,
    Family,
    Place,
    Tensors,
    Values,
    fused,
    unfused,
)

_FUSED = {"c_attn": ("query", "key", "value")}
_LAYER = {
    "attention_norm": "ln_1",
    **{f"attention.{part}": f"attn.c_attn[{part}]" for part in _FUSED["c_attn"]},
    "attention.output": "attn.c_proj",
    "feed_forward_norm": "ln_2",
    "feed_forward.expand": "mlp.c_fc",
    "feed_forward.contract": "mlp.c_proj",
}
_NAMES = {
    "tokens": "transformer.wte",
    "positions": "transformer.wpe",
    **{f"layers.{{}}.{a}": f"transformer.h.{{}}.{b}" for a, b in _LAYER.items()},
    "final_norm": "transformer.ln_f",
}


@dataclass(frozen=True, kw_only=True)
class GptConfig(ModelConfig):
    model_type, title = "gpt2", "GPT-2"

    n_layer: int
    n_head: int
    n_embd: int
    n_inner: int | None = None  # By default, four times the width.
    n_positions: int = 1024
    activation_function: Activation = "gelu_new"
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    bias: bool = True
    add_bos_token: bool = False  # Whether its texts began with the start token, as prompts must.

    def __post_init__(self) -> None:
        if self.n_embd % self.n_head:
            raise ValueError("n_embd must be a multiple of n_head")

    @property
    def max_length(self) -> int:
        return self.n_positions

    @property
    def width(self) -> int:
        return self.n_embd


class GptFamily(Family):
    config = GptConfig
    kind = DECODER
    language_model = Architecture("trainer.models.gpt:Gpt", "GPT2LMHeadModel")
    names = _NAMES
    fixed = MappingProxyType(
        {
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
            "tie_word_embeddings": True,
        }
    )

    def for_records(self, config: ModelConfig, records: RecordSettings) -> ModelConfig:
        assert isinstance(config, GptConfig)
        return replace(config, add_bos_token=records.layout != "continuous")

    def place(self, name: str) -> Place:
        return Place(super().place(name).name)  # Their Conv1D keeps a kernel as we do.

    def from_file(self, tensors: Tensors, values: Values) -> Tensors:
        # OpenAI's files lack the prefix.
        found = {f"transformer.{k.removeprefix('transformer.')}": x for k, x in tensors.items()}
        return unfused(found, _FUSED, axis=-1)

    def to_file(self, tensors: Tensors, values: Values) -> Tensors:
        stored = fused(tensors, _FUSED, axis=-1)
        # transformers has no GPT-2 without biases, and zeros compute the same.
        for name, tensor in list(stored.items()):
            if name.endswith(".weight") and not name.endswith(("wte.weight", "wpe.weight")):
                zeros = np.zeros(tensor.shape[-1], np.float32)
                stored.setdefault(f"{name.removesuffix('weight')}bias", zeros)
        return stored

    def export_config(self, values: Values) -> Values:
        # Whoever trains it there trains the biases too, and they must then come back.
        return {key: value for key, value in values.items() if key != "bias"}

    def frame(self, config: ModelConfig) -> tuple[bool, bool]:
        assert isinstance(config, GptConfig)
        return config.add_bos_token, False
