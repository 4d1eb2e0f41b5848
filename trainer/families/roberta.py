"""RoBERTa (Liu et al. 2019): BERT with other heads. XLM-R and CamemBERT differ from it by name."""

from dataclasses import dataclass

import numpy as np

from trainer.families.bert import BertConfig, BertFamily, backbone_names
from trainer.families.config import Activation
from trainer.families.family import Architecture, Family, Tensors, Values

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
    def reads_pairs(self) -> bool:
        return False

    @property
    def head_activation(self) -> Activation:
        return "gelu"


class XlmRobertaConfig(RobertaConfig):
    model_type, title = "xlm-roberta", "XLM-R"


class CamembertConfig(RobertaConfig):
    model_type, title = "camembert", "CamemBERT"


def _architectures(stem: str) -> tuple[Architecture, Architecture]:
    return (
        Architecture("trainer.models.bert:BertForMaskedLm", f"{stem}ForMaskedLM"),
        Architecture("trainer.models.bert:RobertaClassifier", f"{stem}ForSequenceClassification"),
    )


class RobertaFamily(Family):
    """Their positions are counted from just past the padding id. Ours start at 0, so the rows
    before that are dropped on the way in, and put back on the way out."""

    config = RobertaConfig
    language_model, classifier = _architectures("Roberta")
    names = _NAMES
    optional = ("transform", "output_bias")
    fixed = BertFamily.fixed

    def from_file(self, tensors: Tensors, values: Values) -> Tensors:
        found = {  # A model with no head has no prefix.
            f"roberta.{name}" if name.startswith(("embeddings.", "encoder.")) else name: tensor
            for name, tensor in tensors.items()
        }
        if "lm_head.decoder.bias" in found:  # A file keeps either of its names.
            found.setdefault("lm_head.bias", found["lm_head.decoder.bias"])
        if _POSITIONS in found:
            found[_POSITIONS] = found[_POSITIONS][_unused_positions(values) :]
        return found

    def to_file(self, tensors: Tensors, values: Values) -> Tensors:
        table = np.pad(tensors[_POSITIONS], [(_unused_positions(values), 0), (0, 0)])
        return tensors | {_POSITIONS: table}

    def import_config(self, values: Values) -> Values:
        rows = values.get("max_position_embeddings", 512)
        if type(rows) is not int:
            return values  # Which is then refused.
        return values | {"max_position_embeddings": rows - _unused_positions(values)}

    def export_config(self, values: Values) -> Values:
        rows = values["max_position_embeddings"] + _unused_positions(values)
        return values | {"max_position_embeddings": rows}


class XlmRobertaFamily(RobertaFamily):
    config = XlmRobertaConfig
    language_model, classifier = _architectures("XLMRoberta")


class CamembertFamily(RobertaFamily):
    config = CamembertConfig
    language_model, classifier = _architectures("Camembert")


def _unused_positions(values: Values) -> int:
    padding = values.get("pad_token_id", 1)
    if type(padding) is not int or padding < 0:
        raise ValueError(f"pad_token_id is {padding!r}, and must be a whole number, at least 0")
    return padding + 1
