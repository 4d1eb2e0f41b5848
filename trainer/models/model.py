"""What a model, an encoder and a classifier offer in any family, and how one is built or loaded."""

import pkgutil
import re

import keras
import numpy as np

from beam_pipelines.core.records.packing import PackedTexts
from beam_pipelines.errors import UserError
from trainer.families import family_of
from trainer.families.config import ModelConfig
from trainer.families.weights import Arrays
from trainer.model_folder.pretrained import Pretrained
from trainer.models.heads import ClassificationHead, mean_pool
from trainer.models.layers import Dropout, Module, Tensor

_LAYER_NUMBER = re.compile(r"layers\.(\d+)\.")


def layer_number(name: str) -> int | None:
    """Returns which transformer layer a weight is in, from 0, or None if it is in none."""
    match = _LAYER_NUMBER.search(name)
    return int(match[1]) if match else None


class Model(Module):
    """A whole network. It computes in `dtype`, and gives its logits in float32."""

    def __init__(self, config: ModelConfig, dtype: str) -> None:
        self.config = config
        self.dtype = dtype
        self.untrained_weights = frozenset[str]()  # The names that `load_model` found no array for.

    def token_states(self, texts: PackedTexts) -> Tensor:
        """Returns every token's final state, [rows, length, width], to make embeddings from."""
        raise UserError(f"A {self.config.title} model cannot embed texts.")

    def names_to_freeze(self, layers: int) -> list[str]:
        """Returns the names of the weights of the embeddings and of the first `layers` layers."""
        names: list[str] = []
        depth_reached = 0
        for name in self.weights():  # They are listed in the order in which a text passes them.
            layer = layer_number(name)
            depth = 0 if layer is None else layer + 1
            # The depth falls again at whatever follows the last layer.
            if depth > layers or depth < depth_reached:
                break
            names.append(name)
            depth_reached = depth
        if depth_reached < layers:
            raise UserError(
                f"--freeze_layers={layers}, but the model has only {depth_reached} layers."
            )
        return names

    def initial_weights(self, random: np.random.Generator) -> Arrays:
        """Returns the weights of a new model.

        They are drawn in NumPy, so that a seed gives the same model on every device and worker.
        """
        return _standard_init(self.weights(), self.config.initializer_range, random)


class Encoder(Model):
    """A bidirectional backbone, on which a masked-LM head or a classification head goes."""

    def states(
        self,
        input_ids: Tensor,
        sequence_ids: Tensor,
        dropout: Dropout,
        output_positions: Tensor | None = None,
        segment_ids: Tensor | None = None,
    ) -> Tensor:
        """Returns the final state of every token, [batch, length, width].

        All ids are [batch, length]. `sequence_ids` says which post a token is in, with 0 for
        padding, so an attention mask will do. `segment_ids` is only for `config.reads_pairs`.
        Given `output_positions`, [batch, count], it returns only theirs: [batch, count, width].
        """
        raise NotImplementedError

    def token_states(self, texts: PackedTexts) -> Tensor:
        return self.states(texts.input_ids, texts.sequence_ids, Dropout())

    def head_input(self, states: Tensor) -> Tensor:
        """Applies any pre-trained layer that lies before a head, such as BERT's pooler."""
        return states


class MaskedLanguageModel(Encoder):
    """An encoder with its pre-training head: `transform`, `transform_norm` and `output_bias`."""

    def token_logits(self, states: Tensor) -> Tensor:
        """Maps […, width] to float32 […, vocabulary]."""
        raise NotImplementedError

    def next_sentence_logits(self, first_state: Tensor) -> Tensor:
        """Maps [batch, width] to float32 [batch, 2]. It is only for `config.reads_pairs`."""
        raise NotImplementedError


class Classifier(Model):
    """An encoder of any family, with the classification head."""

    def __init__(self, encoder: Encoder) -> None:
        config = encoder.config
        super().__init__(config, encoder.dtype)
        self.encoder = encoder
        self.head = ClassificationHead(config.classifier_head, config.width, config.num_classes)

    def class_logits(self, texts: PackedTexts, dropout: Dropout) -> Tensor:
        """Returns float32 [rows, slots, classes]. `config.class_ranges` splits it by column."""
        if self.head.config.pooling == "cls":
            pooled = self.encoder.states(texts.input_ids, texts.sequence_ids, dropout, texts.starts)
        else:
            states = self.encoder.states(texts.input_ids, texts.sequence_ids, dropout)
            pooled = mean_pool(states, texts.sequence_ids, slots=texts.starts.shape[1])
        return self.head(self.encoder.head_input(pooled), dropout)

    def token_states(self, texts: PackedTexts) -> Tensor:
        return self.encoder.token_states(texts)

    def weights(self) -> dict[str, keras.Variable]:
        """The encoder's weights keep their own names, so a language model's checkpoint fits."""
        return self.encoder.weights() | self._head_weights()

    def modules(self) -> dict[str, Module]:
        return self.encoder.modules() | {"classifier": self.head}

    def initial_weights(self, random: np.random.Generator) -> Arrays:
        arrays = self.encoder.initial_weights(random)
        return arrays | _standard_init(self._head_weights(), self.config.initializer_range, random)

    def _head_weights(self) -> dict[str, keras.Variable]:
        return self.head.weights_under("classifier")


def build_model(config: ModelConfig, dtype: str = "float32") -> Model:
    """Returns the model that `config` describes. Its weights are still to be assigned."""
    model_class = pkgutil.resolve_name(family_of(config).architecture(config).our_class)
    model = model_class(config, dtype)
    return Classifier(model) if config.is_classifier else model


def load_model(source: Pretrained, dtype: str = "float32") -> Model:
    """Builds a trained model. Weights that it was saved without, such as a head, are random."""
    model = build_model(source.config, dtype)
    arrays = source.read_weights()
    model.untrained_weights = frozenset(model.weights().keys() - arrays.keys())
    if model.untrained_weights:
        arrays = model.initial_weights(np.random.default_rng(0)) | arrays
    model.assign(arrays, source.name)
    return model


def _standard_init(
    weights: dict[str, keras.Variable], std: float, random: np.random.Generator
) -> Arrays:
    """Returns normal noise for matrices, ones for the scales of norms, and zeros for biases."""
    arrays = {}
    for name, variable in weights.items():
        if len(variable.shape) > 1:
            arrays[name] = random.standard_normal(variable.shape, np.float32) * np.float32(std)
        elif name.endswith(".scale"):
            arrays[name] = np.ones(variable.shape, np.float32)
        else:
            arrays[name] = np.zeros(variable.shape, np.float32)
    return arrays
