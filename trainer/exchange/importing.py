"""What every import does, whatever the files' format: read the config, and check each tensor."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from trainer.families import family_of
from trainer.families.config import ModelConfig
from trainer.families.family import Place
from trainer.model_folder.pretrained import Pretrained
from trainer.model_folder.weights import Arrays, is_by_token
from trainer.models.model import build_model


def imported(
    name: str,
    stored: ModelConfig,
    preprocessing: Preprocessing,
    read_tensors: Callable[[], Arrays],
    place: Callable[[str], Place],
) -> Pretrained:
    """`place` says where each of our weights is among the tensors."""
    pieces = preprocessing.tokenizer.vocab_size
    if pieces > stored.vocab_size:
        raise UserError(
            f"{name} has a tokenizer of {pieces:,} pieces, but its vocab_size is "
            f"{stored.vocab_size:,}. Its files are not of one model."
        )

    def read_weights() -> Arrays:
        arrays = _gather(name, stored, read_tensors(), place)
        return {key: x[:pieces] if is_by_token(key) else x for key, x in arrays.items()}

    spare = stored.vocab_size - pieces
    notes = (f"Its last {spare:,} token rows have no piece, and are left out.",) if spare else ()
    config = replace(stored, vocab_size=pieces)
    return Pretrained(name, config, preprocessing, read_weights, notes=notes)


def _gather(
    source: str, config: ModelConfig, tensors: Arrays, place: Callable[[str], Place]
) -> Arrays:
    shapes = {name: tuple(x.shape) for name, x in build_model(config).weights().items()}
    present = [name for name in shapes if place(name).name in tensors]
    optional = family_of(config).optional
    absent = tuple(head for head in optional if not any(n.startswith(head) for n in present))
    arrays = {}
    for name, shape in shapes.items():
        if name.startswith(absent):
            continue
        theirs, transposed = place(name)
        if theirs not in tensors:
            raise UserError(f"{source} has no tensor {theirs}, which its config calls for.")
        tensor, wanted = tensors[theirs], shape[::-1] if transposed else shape
        if tensor.shape != wanted:
            raise UserError(
                f"{source} holds {theirs} with shape {tensor.shape}, and its config calls for "
                f"{wanted}."
            )
        arrays[name] = np.asarray(tensor.T if transposed else tensor, np.float32)
    return arrays
