"""One entry for each model family. Listing them needs no TensorFlow."""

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


def task_of(config: ModelConfig) -> str:
    """What the model does with a text: "classify", or its `Kind.task`."""
    return "classify" if config.label_columns else family_of(config).kind.task
