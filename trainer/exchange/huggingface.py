"""Reads a Hugging Face model, from a folder or the hub."""

import os
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import orjson
import safetensors

from beam_pipelines.core import preprocessing as preprocessing_files
from beam_pipelines.core.base import hub
from beam_pipelines.core.base.files import Folder, absolute
from beam_pipelines.core.base.json_files import read_json
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.loading import SMALL_FILES, tokenizer_in
from beam_pipelines.errors import UserError
from trainer.exchange import heads
from trainer.exchange.importing import imported
from trainer.exchange.torch_pickle import ForeignCode, read_pickled_tensors
from trainer.families import family_of
from trainer.families.config_files import parse_config
from trainer.model_folder.checkpoints import Details, State
from trainer.model_folder.pretrained import MOST_TOKENS, Pretrained
from trainer.model_folder.weights import Arrays

CONFIG = "config.json"
WEIGHTS = "model.safetensors"

_PICKLE = "pytorch_model.bin"
_TYPES: dict[str, Any] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}


def open_huggingface(name: str, on_hub: bool = False) -> Pretrained:
    folder = (
        hub.download(name, (*SMALL_FILES, *heads.EMBEDDING_FILES)) if on_hub else Folder.at(name)
    )
    origin = hub.pinned(name, folder) if on_hub else os.path.basename(absolute(folder.path))
    values = read_json(folder, CONFIG)
    known = {"started_from": origin} | heads.label_columns(values) | values
    config = parse_config(orjson.dumps(known), f"{name}/{CONFIG}")
    family = family_of(config)
    if folder.names(preprocessing_files.FOLDER):  # It was exported from here.
        preprocessing = Preprocessing.read(folder)
    else:
        preprocessing = Preprocessing.plain(tokenizer_in(folder))

    def read_tensors() -> Arrays:
        for file in (WEIGHTS, _PICKLE):  # Many models have both, and one download is enough.
            stem, suffix = file.split(".")
            patterns = (file, _index(file), f"{stem}-*-of-*.{suffix}")
            weights = hub.download(origin, patterns) if on_hub else folder
            if parts := _parts(weights, file):
                tensors = {k: x for part in parts for k, x in _read(weights, part).items()}
                return family.from_file(tensors, values)
        raise UserError(f"{name} has neither a {WEIGHTS} nor a {_PICKLE}.")

    source = imported(name, config, preprocessing, read_tensors, family.place)
    if config.label_columns and type(values.get(MOST_TOKENS)) is int:  # It was exported from here.
        source = replace(source, state=State(details=Details(max_seq_length=values[MOST_TOKENS])))
    return heads.with_head(source, folder, values)


def has_weights(folder: Folder) -> bool:
    return any(_parts(folder, file) for file in (WEIGHTS, _PICKLE))


def _index(file: str) -> str:
    return f"{file}.index.json"


def _parts(folder: Folder, file: str) -> list[str]:
    """A large model's weights are spread over several files, which an index lists."""
    if folder.exists(file):
        return [file]
    if folder.exists(_index(file)):
        return sorted(set(read_json(folder, _index(file)).get("weight_map", {}).values()))
    return []


def _read(folder: Folder, file: str) -> Arrays:
    content = folder.read(file)
    try:
        if not file.endswith(".safetensors"):
            return read_pickled_tensors(content)
        stored = safetensors.deserialize(content)
    except ForeignCode as error:
        raise UserError(
            f"{folder.join(file)} holds more than weights: loading it would run {error}, so it is "
            "not read. If you trust it, load it with transformers and call save_pretrained."
        ) from None
    except Exception:  # A pickle can fail in any way.
        raise UserError(
            f"{folder.join(file)} is damaged, or is a Git LFS pointer. Download it again."
        ) from None
    return {
        key: np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for key, tensor in stored
        if tensor["dtype"] in _TYPES
    }
