"""BERT (Devlin et al. 2019)."""

from dataclasses import dataclass
from types import MappingProxyType

from trainer.families.config import Activation, HeadConfig, ModelConfig
from trainer.families.family import Architecture, ConfigValues, Family, Tensors, add_missing_prefix
from trainer.families.weights import (
    ModuleShapes,
    dense_shapes,
    embedding_shapes,
    norm_shapes,
    post_norm_layer_shapes,
)

_LAYER_NAMES = {
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention.output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feed_forward.expand": "intermediate.dense",
    "feed_forward.contract": "output.dense",
    "feed_forward_norm": "output.LayerNorm",
}


def backbone_names(prefix: str) -> dict[str, str]:
    """Returns `their_names` for the backbone, which transformers keeps under `prefix`."""
    return {
        "bert.tokens": f"{prefix}.embeddings.word_embeddings",
        "bert.positions": f"{prefix}.embeddings.position_embeddings",
        "bert.segments": f"{prefix}.embeddings.token_type_embeddings",
        "bert.embedding_norm": f"{prefix}.embeddings.LayerNorm",
        **{
            f"bert.layers.{{}}.{ours}": f"{prefix}.encoder.layer.{{}}.{theirs}"
            for ours, theirs in _LAYER_NAMES.items()
        },
    }


_NAMES = {
    **backbone_names("bert"),
    "bert.pooler": "bert.pooler.dense",
    "transform": "cls.predictions.transform.dense",
    "transform_norm": "cls.predictions.transform.LayerNorm",
    "output_bias": "cls.predictions.bias",
    "next_sentence": "cls.seq_relationship",
    "classifier": "classifier",
}


@dataclass(frozen=True, kw_only=True)
class BertConfig(ModelConfig):
    model_type, title = "bert", "BERT"

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    @property
    def width(self) -> int:
        return self.hidden_size

    @property
    def num_segments(self) -> int:
        """The number of segment embeddings, which transformers calls token types."""
        return self.type_vocab_size

    @property
    def has_pooler(self) -> bool:
        """True if it has the pre-trained layer on [CLS], and the next-sentence head on that."""
        return True

    @property
    def reads_pairs(self) -> bool:
        return self.has_pooler and self.num_segments > 1

    @property
    def mlm_activation(self) -> Activation:
        """The activation in the masked-LM head."""
        return self.hidden_act

    @property
    def classifier_head(self) -> HeadConfig:
        return HeadConfig(dropout=self.hidden_dropout_prob)


class BertLikeFamily(Family):
    """The base of the families whose models are those of `trainer.models.bert`."""

    def backbone_shapes(self, config: BertConfig) -> ModuleShapes:
        width, segments = config.hidden_size, config.num_segments
        layer = post_norm_layer_shapes(width, config.intermediate_size)
        return {
            "bert": {
                "tokens": embedding_shapes(config.vocab_size, width),
                "positions": embedding_shapes(config.max_position_embeddings, width),
                "segments": embedding_shapes(segments, width) if segments else None,
                "embedding_norm": norm_shapes(width),
                "layers": [layer for _ in range(config.num_hidden_layers)],
                "pooler": dense_shapes(width, width) if config.has_pooler else None,
            }
        }

    def language_head_shapes(self, config: BertConfig) -> ModuleShapes:
        width = config.hidden_size
        return {
            "transform": dense_shapes(width, width),
            "transform_norm": norm_shapes(width),
            "output_bias": (config.vocab_size,),
            "next_sentence": dense_shapes(width, 2) if config.has_pooler else None,
        }


class BertFamily(BertLikeFamily):
    config = BertConfig
    language_model = Architecture("trainer.models.bert:BertForMaskedLm", "BertForMaskedLM")
    classifier = Architecture("trainer.models.bert:BertEncoder", "BertForSequenceClassification")
    their_names = _NAMES
    optional_prefixes = ("bert.pooler.", "transform", "output_bias", "next_sentence.")
    model_inputs = ("input_ids", "token_type_ids", "attention_mask")
    fixed_config = MappingProxyType(
        {"position_embedding_type": "absolute", "is_decoder": False, "tie_word_embeddings": True}
    )

    def import_tensors(self, tensors: Tensors, values: ConfigValues) -> Tensors:
        # Early files kept TF1's names for the weights of a layer norm.
        renamed = {
            name.replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
            for name, tensor in tensors.items()
        }
        return add_missing_prefix(renamed, "bert.", ("embeddings.", "encoder.", "pooler."))
