"""One class for each thing that a model can be trained to do, and which of them a model has."""

from trainer.families import family_of
from trainer.families.config import ModelConfig
from trainer.families.family import DECODER, ENCODER, ENCODER_DECODER, ModelKind
from trainer.tasks.causal_lm import CausalLm
from trainer.tasks.classification import Classification
from trainer.tasks.denoising import Denoising
from trainer.tasks.masked_lm import MaskedLm
from trainer.tasks.seq2seq import Seq2Seq
from trainer.tasks.task import FinetuningTask, PretrainingTask

PRETRAINING_TASKS: dict[ModelKind, type[PretrainingTask]] = {
    ENCODER: MaskedLm,
    ENCODER_DECODER: Denoising,
    DECODER: CausalLm,
}
FINETUNING_TASKS: dict[ModelKind, type[FinetuningTask]] = {
    ENCODER: Classification,
    ENCODER_DECODER: Seq2Seq,
}


def pretraining_task(config: ModelConfig) -> type[PretrainingTask]:
    return PRETRAINING_TASKS[family_of(config).kind]


def finetuning_task(config: ModelConfig) -> type[FinetuningTask]:
    """A model that cannot be fine-tuned gets `Classification`, whose head then refuses it."""
    return FINETUNING_TASKS.get(family_of(config).kind, Classification)
