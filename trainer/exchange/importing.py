"""What every import does, whatever its format: it finds each weight, and checks its shape."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from trainer.families import family_of
from trainer.families.config import ModelConfig
from trainer.families.family import TensorLocation, Tensors
from trainer.families.weights import Arrays, has_row_per_token
from trainer.model_folder.pretrained import Pretrained

TWEET_MODEL_NOTE = (
    "It learnt from posts with @user and http for handles and links, so it gets the light profile."
)


def import_model(
    name: str,
    config: ModelConfig,
    preprocessing: Preprocessing,
    *,
    read_tensors: Callable[[], Tensors],
    locate: Callable[[str], TensorLocation],
) -> Pretrained:
    """Returns another program's model as one of ours. Its tensors are read only when needed.

    `locate` says where each of our weights is among them.
    """
    pieces = preprocessing.tokenizer.vocab_size
    if pieces > config.vocab_size:
        raise UserError(
            f"{name} has a tokenizer of {pieces:,} pieces, but its vocab_size is "
            f"{config.vocab_size:,}. Its files are not of one model."
        )

    def read_weights() -> Arrays:
        arrays = _to_our_weights(name, config, read_tensors(), locate)
        return {
            weight: array[:pieces] if has_row_per_token(weight) else array
            for weight, array in arrays.items()
        }

    notes: tuple[str, ...] = ()
    if spare_rows := config.vocab_size - pieces:
        notes = (f"Its last {spare_rows:,} token rows have no piece, and are left out.",)
    trimmed_config = replace(config, vocab_size=pieces)
    return Pretrained(name, trimmed_config, preprocessing, read_weights, notes=notes)


def _to_our_weights(
    source: str, config: ModelConfig, tensors: Tensors, locate: Callable[[str], TensorLocation]
) -> Arrays:
    """Returns float32 arrays under our names. An optional part may be absent, but only whole."""
    family = family_of(config)
    shapes = family.weight_shapes(config)
    present = [name for name in shapes if locate(name).name in tensors]
    absent_prefixes = tuple(
        prefix
        for prefix in family.optional_prefixes
        if not any(name.startswith(prefix) for name in present)
    )
    arrays = {}
    for name, shape in shapes.items():
        if name.startswith(absent_prefixes):
            continue
        their_name, transposed = locate(name)
        if their_name not in tensors:
            raise UserError(f"{source} has no tensor {their_name}, which its config calls for.")
        tensor = tensors[their_name]
        expected_shape = shape[::-1] if transposed else shape
        if tensor.shape != expected_shape:
            raise UserError(
                f"{source} holds {their_name} with shape {tensor.shape}, and its config calls for "
                f"{expected_shape}."
            )
        arrays[name] = np.asarray(tensor.T if transposed else tensor, np.float32)
    return arrays
