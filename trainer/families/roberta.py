"""RoBERTa (Liu et al. 2019): BERT with other heads. XLM-R and CamemBERT differ from it by name."""

from dataclasses import dataclass

import numpy as np

from trainer.families.bert import BertConfig, BertFamily, BertLikeFamily, backbone_names
from trainer.families.config import Activation, HeadConfig
from trainer.families.family import Architecture, ConfigValues, Family, Tensors, add_missing_prefix

_POSITIONS = "roberta.embeddings.position_embeddings.weight"
_NAMES = {
    **backbone_names("roberta"),
    "transform": "lm_head.dense",
    "transform_norm": "lm_head.layer_norm",
    "output_bias": "lm_head.bias",
    "classifier.hidden": "classifier.dense",
    "classifier.output": "classifier.out_proj",
}


@dataclass(frozen=True, kw_only=True)
class RobertaConfig(BertConfig):
    model_type, title = "roberta", "RoBERTa"

    @property
    def mlm_activation(self) -> Activation:
        return "gelu"

    @property
    def has_pooler(self) -> bool:
        return False

    @property
    def classifier_head(self) -> HeadConfig:
        rate = self.hidden_dropout_prob
        return HeadConfig(input_dropout=rate, hidden_activation="tanh", dropout=rate)


class XlmRobertaConfig(RobertaConfig):
    model_type, title = "xlm-roberta", "XLM-R"


class CamembertConfig(RobertaConfig):
    model_type, title = "camembert", "CamemBERT"


def _architectures(stem: str) -> tuple[Architecture, Architecture]:
    """Returns the language model and the classifier. `stem` begins their class names."""
    return (
        Architecture("trainer.models.bert:BertForMaskedLm", f"{stem}ForMaskedLM"),
        Architecture("trainer.models.bert:BertEncoder", f"{stem}ForSequenceClassification"),
    )


class RobertaFamily(BertLikeFamily):
    """transformers counts its positions from just past the padding id. Ours start at 0, so the
    rows before that are dropped on import, and put back on export."""

    config = RobertaConfig
    language_model, classifier = _architectures("Roberta")
    adapter_rate = 5e-4
    their_names = _NAMES
    optional_prefixes = ("transform", "output_bias")
    fixed_config = BertFamily.fixed_config

    def import_tensors(self, tensors: Tensors, values: ConfigValues) -> Tensors:
        tensors = add_missing_prefix(tensors, "roberta.", ("embeddings.", "encoder."))
        if "lm_head.decoder.bias" in tensors:  # A file may keep this tied weight under either name.
            tensors.setdefault("lm_head.bias", tensors["lm_head.decoder.bias"])
        if _POSITIONS in tensors:
            tensors[_POSITIONS] = tensors[_POSITIONS][_unused_positions(values) :]
        return tensors

    def export_tensors(self, tensors: Tensors, values: ConfigValues) -> Tensors:
        table = np.pad(tensors[_POSITIONS], [(_unused_positions(values), 0), (0, 0)])
        return tensors | {_POSITIONS: table}

    def import_config(self, values: ConfigValues) -> ConfigValues:
        rows = values.get("max_position_embeddings", 512)
        if type(rows) is not int:
            return values  # `parse_config` then refuses the key by name.
        return values | {"max_position_embeddings": rows - _unused_positions(values)}

    def export_config(self, values: ConfigValues) -> ConfigValues:
        rows = values["max_position_embeddings"] + _unused_positions(values)
        return values | {"max_position_embeddings": rows}


class XlmRobertaFamily(RobertaFamily):
    config = XlmRobertaConfig
    language_model, classifier = _architectures("XLMRoberta")
    # It has collapsed at RoBERTa's rate, and is still learning after three epochs at this one.
    adapter_rate = Family.adapter_rate
    adapter_epochs = 4


class CamembertFamily(RobertaFamily):
    config = CamembertConfig
    language_model, classifier = _architectures("Camembert")
    adapter_rate = Family.adapter_rate


def _unused_positions(values: ConfigValues) -> int:
    """Returns how many rows their position table has before the first real position."""
    padding = values.get("pad_token_id", 1)
    if type(padding) is not int or padding < 0:
        raise ValueError(f"pad_token_id is {padding!r}, and must be a whole number, at least 0")
    return padding + 1
