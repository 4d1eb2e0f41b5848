"""What every layer and model is: an object whose weights are named by their attribute paths."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import keras
import numpy as np

from beam_pipelines.core.records.packing import PackedTexts
from beam_pipelines.errors import UserError
from trainer.families.config import ModelConfig
from trainer.model_folder.weights import Arrays

Tensor: TypeAlias = Any


_LAYER_NUMBER = re.compile(r"layers\.(\d+)\.")


def weight(*shape: int) -> keras.Variable:
    """Weights are float32 whatever the precision, and zero until `Module.assign` fills them."""
    return keras.Variable("zeros", shape, "float32", autocast=False)


class Module:
    def weights(self) -> dict[str, keras.Variable]:
        """Every weight, under a name like "bert.layers.0.attention.query.kernel"."""
        found = {}
        for name, value in vars(self).items():
            if isinstance(value, keras.Variable):
                found[name] = value
            elif isinstance(value, Module):
                found |= {f"{name}.{path}": each for path, each in value.weights().items()}
            elif isinstance(value, list):
                for index, module in enumerate(value):
                    found |= {f"{name}.{index}.{path}": w for path, w in module.weights().items()}
        return found

    def arrays(self) -> Arrays:
        return {name: variable.numpy() for name, variable in self.weights().items()}

    def assign(self, arrays: Mapping[str, np.ndarray], source: str = "The checkpoint") -> None:
        """Sets every weight. Arrays that the model has no place for are ignored."""
        for name, variable in self.weights().items():
            if name not in arrays:
                raise UserError(f"{source} has no tensor {name}.")
            if arrays[name].shape != tuple(variable.shape):
                raise UserError(
                    f"{source} holds {name} with shape {arrays[name].shape}, and the model "
                    f"needs {tuple(variable.shape)}."
                )
            variable.assign(arrays[name])


class Model(Module):
    """A whole network. It computes in `dtype`, and gives its logits in float32."""

    def __init__(self, config: ModelConfig, dtype: str) -> None:
        self.config = config
        self.dtype = dtype
        self.random_weights = frozenset[str]()  # The names that `load_model` found no array for.

    def token_states(self, texts: PackedTexts) -> Tensor:
        """The final state of every token, [rows, length, width], from which embeddings are made."""
        raise UserError(f"A {self.config.title} model cannot embed texts.")

    def lower_weights(self, layers: int) -> list[str]:
        """The names of the embeddings and of the first `layers` layers."""
        names: list[str] = []
        reached = 0  # Weights are listed in the order in which a text passes them.
        for name in self.weights():
            number = int(found[1]) + 1 if (found := _LAYER_NUMBER.search(name)) else 0
            if number > layers or number < reached:
                break
            names.append(name)
            reached = number
        if reached < layers:
            raise UserError(f"--freeze_layers={layers}, but the model has only {reached} layers.")
        return names

    def initial_weights(self, random: np.random.Generator) -> Arrays:
        """Drawn in NumPy, so that a seed gives the same model on every device and worker."""
        arrays = {}
        for name, variable in self.weights().items():
            if len(variable.shape) > 1:
                noise = random.standard_normal(variable.shape, np.float32)
                arrays[name] = noise * np.float32(self.config.initializer_range)
            else:
                arrays[name] = np.full(variable.shape, name.endswith(".scale"), np.float32)
        return arrays
