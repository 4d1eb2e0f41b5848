"""BERT (Devlin et al. 2019)."""

from dataclasses import dataclass
from types import MappingProxyType

from trainer.families.config import Activation, ModelConfig
from trainer.families.family import Architecture, Family, Tensors, Values

_LAYER = {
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
    return {
        "bert.tokens": f"{prefix}.embeddings.word_embeddings",
        "bert.positions": f"{prefix}.embeddings.position_embeddings",
        "bert.segments": f"{prefix}.embeddings.token_type_embeddings",
        "bert.embedding_norm": f"{prefix}.embeddings.LayerNorm",
        **{f"bert.layers.{{}}.{a}": f"{prefix}.encoder.layer.{{}}.{b}" for a, b in _LAYER.items()},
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
    def segments(self) -> int:
        return self.type_vocab_size

    @property
    def reads_pairs(self) -> bool:
        return self.segments > 1

    @property
    def head_activation(self) -> Activation:
        return self.hidden_act


class BertFamily(Family):
    config = BertConfig
    language_model = Architecture("trainer.models.bert:BertForPretraining", "BertForMaskedLM")
    classifier = Architecture("trainer.models.bert:BertClassifier", "BertForSequenceClassification")
    names = _NAMES
    optional = ("bert.pooler.", "transform", "output_bias", "next_sentence.")
    model_inputs = ("input_ids", "token_type_ids", "attention_mask")
    fixed = MappingProxyType(
        {"position_embedding_type": "absolute", "is_decoder": False, "tie_word_embeddings": True}
    )

    def from_file(self, tensors: Tensors, values: Values) -> Tensors:
        return {_modern(name): tensor for name, tensor in tensors.items()}


def _modern(name: str) -> str:
    """Early files kept TF1's names for norms, and a model with no head has no prefix."""
    name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
    return f"bert.{name}" if name.startswith(("embeddings.", "encoder.", "pooler.")) else name
