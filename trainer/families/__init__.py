"""One entry for each model family, under its `model_type`. None of this needs TensorFlow."""

from trainer.families.bart import BartFamily
from trainer.families.bert import BertFamily
from trainer.families.config import ModelConfig
from trainer.families.distilbert import DistilBertFamily
from trainer.families.family import Family
from trainer.families.gpt import GptFamily
from trainer.families.modernbert import ModernBertFamily
from trainer.families.roberta import CamembertFamily, RobertaFamily, XlmRobertaFamily

FAMILIES: dict[str, Family] = {
    family.config.model_type: family
    for family in (
        BertFamily(),
        RobertaFamily(),
        XlmRobertaFamily(),
        CamembertFamily(),
        DistilBertFamily(),
        ModernBertFamily(),
        BartFamily(),
        GptFamily(),
    )
}


def family_of(config: ModelConfig) -> Family:
    return FAMILIES[config.model_type]
