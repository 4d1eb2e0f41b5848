"""Low-rank adapters (LoRA, Hu et al. 2021), which train a model while its layers stay frozen.

Frozen layers need no gradients and no moments, and can be held in the type that is computed in.
That saves a third of a step's products, and most of its memory. Adapters exist only in training:
a checkpoint's weights have them merged in, and so are an ordinary model's.
"""

import keras
import numpy as np

from trainer.families.weights import Arrays
from trainer.models.layers import Adapter, Dense
from trainer.models.model import Model, layer_number


class Adapters:
    """Puts an adapter of this rank on each dense layer within `model`'s transformer layers.

    The first `freeze_layers` layers get none, and with a rank of 0 none does. `frozen` names the
    weights to leave alone. Create it in the strategy's scope, before the weights are assigned.
    """

    def __init__(self, model: Model, rank: int, freeze_layers: int | None = None) -> None:
        self._model = model
        self._layers: dict[str, Dense] = {}
        self.weights: dict[str, keras.Variable] = {}
        self.frozen = set(() if freeze_layers is None else model.names_to_freeze(freeze_layers))
        if not rank:
            return
        self._layers = {
            path: module
            for path, module in model.modules().items()
            if isinstance(module, Dense)
            and layer_number(path) is not None
            and f"{path}.kernel" not in self.frozen
        }
        self.frozen |= {name for name in model.weights() if layer_number(name) is not None}
        # float16 has too little range to hold weights in.
        kernel_type = "bfloat16" if model.dtype == "bfloat16" else "float32"
        for path, dense in self._layers.items():
            inputs, outputs = dense.kernel.shape
            dense.kernel = keras.Variable("zeros", (inputs, outputs), kernel_type, autocast=False)
            dense.adapter = Adapter(inputs, outputs, rank)
            self.weights |= dense.adapter.weights_under(f"{path}.adapter")

    def initial_weights(self, random: np.random.Generator) -> Arrays:
        """Returns adapters that change nothing yet, drawn as the peft library draws them."""
        arrays = {}
        for name, variable in self.weights.items():
            bound = variable.shape[0] ** -0.5 if name.endswith(".down") else 0
            arrays[name] = random.uniform(-bound, bound, variable.shape).astype(np.float32)
        return arrays

    def arrays(self) -> Arrays:
        return {name: variable.numpy() for name, variable in self.weights.items()}

    def merged(self) -> Arrays:
        """Returns the float32 weights of an ordinary model that computes what this one does."""
        arrays = self._model.arrays()
        adapters = {name: arrays.pop(name) for name in self.weights}
        for path in self._layers:
            arrays[f"{path}.kernel"] = arrays[f"{path}.kernel"] + _product(adapters, path)
        return arrays

    def unmerged(self, merged: Arrays, stored: Arrays) -> Arrays:
        """Does the reverse of `merged`, given the adapters in `stored`, so that a run can resume.

        The subtraction is off by float32's rounding, which casting to bfloat16 takes away again.
        """
        kernels = {
            f"{path}.kernel": merged[f"{path}.kernel"] - _product(stored, path)
            for path in self._layers
        }
        return merged | kernels | {name: stored[name] for name in self.weights}


def _product(adapters: Arrays, path: str) -> np.ndarray:
    """Returns what the adapter of the layer at `path` adds to its kernel, [inputs, outputs]."""
    return Adapter.SCALE * adapters[f"{path}.adapter.down"] @ adapters[f"{path}.adapter.up"]
