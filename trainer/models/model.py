"""What an encoder and a classifier offer, whatever their family, and building one from a config."""

import pkgutil

import numpy as np

from beam_pipelines.core.records.packing import PackedTexts
from beam_pipelines.errors import UserError
from trainer.families import family_of
from trainer.families.config import ModelConfig
from trainer.model_folder.pretrained import Pretrained
from trainer.models.layers import Dropout
from trainer.models.module import Model, Tensor


class Encoder(Model):
    def states(
        self,
        input_ids: Tensor,  # [batch, length]
        sequence_ids: Tensor,  # Which post a token is of; 0 for padding. An input mask will do.
        dropout: Dropout,
        at: Tensor | None = None,  # [batch, count]
        segment_ids: Tensor | None = None,  # Only if `config.reads_pairs`.
    ) -> Tensor:
        """The final state of every token, or of those `at` some positions: [batch, count, width]"""
        raise NotImplementedError

    def token_states(self, texts: PackedTexts) -> Tensor:
        return self.states(texts.input_ids, texts.sequence_ids, Dropout())


class MaskedLanguageModel(Encoder):
    """Its head's weights are named `transform`, `transform_norm` and `output_bias`."""

    def token_logits(self, states: Tensor) -> Tensor:
        """[…, width] -> float32 […, vocabulary]"""
        raise NotImplementedError

    def next_sentence_logits(self, first_state: Tensor) -> Tensor:
        """[batch, width] -> float32 [batch, 2]. Only if `config.reads_pairs`."""
        raise NotImplementedError


class Classifier(Model):
    def class_logits(self, texts: PackedTexts, dropout: Dropout) -> Tensor:
        """float32 [rows, slots, classes]. `config.class_ranges` says which are whose."""
        raise NotImplementedError


def build_model(config: ModelConfig, dtype: str = "float32") -> Model:
    """A model whose weights are still to be assigned."""
    architecture = family_of(config).architecture(config)
    if architecture is None:
        raise UserError(
            f"A {config.title} model cannot be made a classifier. To adapt it to your texts, use "
            "rondine-train --init_checkpoint."
        )
    return pkgutil.resolve_name(architecture.ours)(config, dtype)


def load_model(source: Pretrained, dtype: str = "float32") -> Model:
    """Builds a trained model. Weights that it was saved without, such as a head, are random."""
    model, arrays = build_model(source.config, dtype), source.read_weights()
    model.random_weights = frozenset(model.weights().keys() - arrays.keys())
    if model.random_weights:
        arrays = model.initial_weights(np.random.default_rng(0)) | arrays
    model.assign(arrays, source.name)
    return model
