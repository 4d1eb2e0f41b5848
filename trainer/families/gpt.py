"""GPT-2 (Radford et al. 2019)."""

from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np

from beam_pipelines.core.records.schema import RecordSettings
from trainer.families.config import Activation, ModelConfig
from trainer.families.family import (
    DECODER,
    Architecture,
    ConfigValues,
    Family,
    TensorLocation,
    Tensors,
    join_fused,
    split_fused,
)
from trainer.families.weights import (
    ModuleShapes,
    attention_shapes,
    embedding_shapes,
    feed_forward_shapes,
    norm_shapes,
)

_FUSED = {"c_attn": ("query", "key", "value")}
_LAYER_NAMES = {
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
    **{
        f"layers.{{}}.{ours}": f"transformer.h.{{}}.{theirs}"
        for ours, theirs in _LAYER_NAMES.items()
    },
    "final_norm": "transformer.ln_f",
}


@dataclass(frozen=True, kw_only=True)
class GptConfig(ModelConfig):
    model_type, title = "gpt2", "GPT-2"

    n_layer: int
    n_head: int
    n_embd: int
    n_inner: int | None = None  # The feed-forward width. See `inner_width` for its default.
    n_positions: int = 1024
    activation_function: Activation = "gelu_new"
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    bias: bool = True
    add_bos_token: bool = False  # Whether training texts, and so prompts, have the start token.

    def __post_init__(self) -> None:
        if self.n_embd % self.n_head:
            raise ValueError("n_embd must be a multiple of n_head")

    @property
    def max_length(self) -> int:
        return self.n_positions

    @property
    def width(self) -> int:
        return self.n_embd

    @property
    def inner_width(self) -> int:
        return self.n_inner or 4 * self.n_embd


class GptFamily(Family):
    config = GptConfig
    kind = DECODER
    language_model = Architecture("trainer.models.gpt:Gpt", "GPT2LMHeadModel")
    their_names = _NAMES
    fixed_config = MappingProxyType(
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

    def backbone_shapes(self, config: GptConfig) -> ModuleShapes:
        width, use_bias = config.n_embd, config.bias
        layer: ModuleShapes = {
            "attention_norm": norm_shapes(width, use_bias),
            "attention": attention_shapes(width, use_bias),
            "feed_forward_norm": norm_shapes(width, use_bias),
            "feed_forward": feed_forward_shapes(width, config.inner_width, use_bias),
        }
        return {
            "tokens": embedding_shapes(config.vocab_size, width),
            "positions": embedding_shapes(config.n_positions, width),
            "layers": [layer for _ in range(config.n_layer)],
            "final_norm": norm_shapes(width, use_bias),
        }

    def language_head_shapes(self, config: GptConfig) -> ModuleShapes:
        return {}  # The output layer is the token embeddings, without a bias.

    def locate(self, name: str) -> TensorLocation:
        # Their Conv1D keeps a kernel as [inputs, outputs], as we do.
        return TensorLocation(super().locate(name).name, transposed=False)

    def import_tensors(self, tensors: Tensors, values: ConfigValues) -> Tensors:
        # OpenAI's files lack the prefix.
        prefixed = {
            f"transformer.{name.removeprefix('transformer.')}": tensor
            for name, tensor in tensors.items()
        }
        return split_fused(prefixed, _FUSED, axis=-1)

    def export_tensors(self, tensors: Tensors, values: ConfigValues) -> Tensors:
        stored = join_fused(tensors, _FUSED, axis=-1)
        # transformers has no GPT-2 without biases, and zeros compute the same.
        for name, tensor in list(stored.items()):
            if name.endswith(".weight") and not name.endswith(("wte.weight", "wpe.weight")):
                zeros = np.zeros(tensor.shape[-1], np.float32)
                stored.setdefault(f"{name.removesuffix('weight')}bias", zeros)
        return stored

    def export_config(self, values: ConfigValues) -> ConfigValues:
        # Training it in transformers trains the biases too, and an import must then keep them.
        return {key: value for key, value in values.items() if key != "bias"}

    def adds_start_and_end(self, config: ModelConfig) -> tuple[bool, bool]:
        assert isinstance(config, GptConfig)
        return config.add_bos_token, False
