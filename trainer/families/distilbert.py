"""DistilBERT (Sanh et al. 2019): BERT without segments or a pooler, under other names."""

from dataclasses import dataclass

from trainer.families.bert import BertConfig, BertLikeFamily
from trainer.families.config import HeadConfig
from trainer.families.family import Architecture, ConfigValues, Tensors, add_missing_prefix

_LAYER_NAMES = {
    "attention.query": "attention.q_lin",
    "attention.key": "attention.k_lin",
    "attention.value": "attention.v_lin",
    "attention.output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "feed_forward.expand": "ffn.lin1",
    "feed_forward.contract": "ffn.lin2",
    "feed_forward_norm": "output_layer_norm",
}
_NAMES = {
    "bert.tokens": "distilbert.embeddings.word_embeddings",
    "bert.positions": "distilbert.embeddings.position_embeddings",
    "bert.embedding_norm": "distilbert.embeddings.LayerNorm",
    **{
        f"bert.layers.{{}}.{ours}": f"distilbert.transformer.layer.{{}}.{theirs}"
        for ours, theirs in _LAYER_NAMES.items()
    },
    "transform": "vocab_transform",
    "transform_norm": "vocab_layer_norm",
    "output_bias": "vocab_projector.bias",
    "classifier.hidden": "pre_classifier",
    "classifier.output": "classifier",
}
_THEIR_CONFIG_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
}
# These keys of a BERT config mean nothing in a DistilBERT config of theirs.
_BERT_ONLY_KEYS = ("type_vocab_size", "layer_norm_eps")


@dataclass(frozen=True, kw_only=True)
class DistilBertConfig(BertConfig):
    model_type, title = "distilbert", "DistilBERT"

    @property
    def num_segments(self) -> int:
        return 0

    @property
    def has_pooler(self) -> bool:
        return False

    @property
    def classifier_head(self) -> HeadConfig:
        return HeadConfig(hidden_activation="relu", dropout=self.hidden_dropout_prob)


class DistilBertFamily(BertLikeFamily):
    config = DistilBertConfig
    language_model = Architecture("trainer.models.bert:BertForMaskedLm", "DistilBertForMaskedLM")
    classifier = Architecture(
        "trainer.models.bert:BertEncoder", "DistilBertForSequenceClassification"
    )
    their_names = _NAMES
    optional_prefixes = ("transform", "output_bias")

    def import_tensors(self, tensors: Tensors, values: ConfigValues) -> Tensors:
        return add_missing_prefix(tensors, "distilbert.", ("embeddings.", "transformer."))

    def import_config(self, values: ConfigValues) -> ConfigValues:
        renamed = {
            ours: values[theirs] for ours, theirs in _THEIR_CONFIG_KEYS.items() if theirs in values
        }
        return {key: value for key, value in values.items() if key not in _BERT_ONLY_KEYS} | renamed

    def export_config(self, values: ConfigValues) -> ConfigValues:
        return {
            _THEIR_CONFIG_KEYS.get(key, key): value
            for key, value in values.items()
            if key not in _BERT_ONLY_KEYS
        }
