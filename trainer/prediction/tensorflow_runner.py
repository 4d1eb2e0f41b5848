"""The runner that computes a batch with TensorFlow."""

import threading
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from beam_pipelines.core.records.packing import PackedTexts
from trainer.models import cpu
from trainer.models.layers import Tensor
from trainer.prediction.batching import LARGE_BATCH_TOKENS, Runner


class TensorFlowRunner(Runner):
    """Traces `forward` into one graph for each shape of batch, when it first meets that shape.

    Run op by op, a small model would spend most of its time in Python.
    """

    concurrent_batches = 2  # Cores that wait for the end of one batch's op work on the other's.

    def __init__(self, forward: Callable[[PackedTexts], Tensor]) -> None:
        def tuned_forward(texts: PackedTexts) -> Tensor:
            is_large = texts.input_ids.shape.num_elements() >= LARGE_BATCH_TOKENS
            with cpu.fast_paths(is_large and not tf.config.get_visible_devices("GPU")):
                return forward(texts)

        self._function = tf.function(tuned_forward, autograph=False)
        self._graphs: dict[tuple[int, ...], Callable[[PackedTexts], Tensor]] = {}
        self._tracing = threading.Lock()

    def __call__(self, texts: PackedTexts) -> np.ndarray:
        tensors = PackedTexts(*map(tf.constant, texts))
        shape = texts.input_ids.shape
        with self._tracing:
            if shape not in self._graphs:
                self._graphs[shape] = self._function.get_concrete_function(tensors)
        return self._graphs[shape](tensors).numpy()
