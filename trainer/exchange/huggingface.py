"""Opens a Hugging Face model, from a folder or the hub, with its head or its way of embedding."""

import contextlib
import os
import re
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import orjson
import safetensors

from beam_pipelines.core.base import hub
from beam_pipelines.core.base.files import Folder, absolute
from beam_pipelines.core.base.json_files import read_json
from beam_pipelines.core.preprocessing import (
    PREPROCESSING_FOLDER,
    Preprocessing,
)
from beam_pipelines.core.tokenizers.loading import SMALL_FILES, load_tokenizer_in
from beam_pipelines.errors import UserError
from trainer.exchange.importing import TWEET_MODEL_NOTE, import_model
from trainer.exchange.torch_pickle import ForeignCode, read_pickled_tensors
from trainer.families import FAMILIES, family_of
from trainer.families.config import LabelColumn
from trainer.families.config_files import parse_config
from trainer.families.family import ConfigValues, Tensors
from trainer.families.weights import Arrays, has_column_per_class
from trainer.model_folder.checkpoints import Details, State
from trainer.model_folder.pretrained import Pretrained

CONFIG = "config.json"
WEIGHTS = "model.safetensors"

# sentence-transformers says in these files how a model embeds a text.
MODULES_FILE = "modules.json"
POOLING_FILE = "1_Pooling/config.json"
LENGTH_FILE = "sentence_bert_config.json"

MAX_SEQ_LENGTH = "max_seq_length"  # A key of LENGTH_FILE, and of an exported classifier's config.
MULTI_LABEL = "multi_label_classification"  # A config's problem_type.
NO_OR_YES = ("no", "yes")  # The classes of each label column of a multi-label model.

_CARD = "README.md"
# Cardiff's tweet models, and those that others have tuned from them, are known by these names.
_TWEET_MODEL_NAME = re.compile(r"cardiffnlp(/|--)|twitter-(xlm-)?roberta|timelm", re.IGNORECASE)
_PICKLED_WEIGHTS = "pytorch_model.bin"
_FLOAT_TYPES: dict[str, Any] = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": ml_dtypes.bfloat16,
}
_TASK_ARCHITECTURE = re.compile(r"\w+For(\w+Classification|QuestionAnswering|MultipleChoice)")
_DEFAULT_LABELS = {"0": "LABEL_0", "1": "LABEL_1"}  # What transformers assumes without id2label.
_MIN_SEQ_LENGTH = 3  # One token, between the start token and the end token.


def open_huggingface(name: str, on_hub: bool = False) -> Pretrained:
    """Opens a folder, or a name on the hub. The weights are fetched only when they are read."""
    if on_hub:
        folder = hub.download(name, (*SMALL_FILES, MODULES_FILE, POOLING_FILE, LENGTH_FILE))
        origin = hub.name_with_commit(name, folder)
    else:
        folder = Folder.at(name)
        origin = os.path.basename(absolute(folder.path))
    values = read_json(folder, CONFIG)
    # A config that Rondine exported has these keys already, and keeps its own.
    inferred = {"started_from": origin, "label_columns": _label_columns(values)}
    config = parse_config(orjson.dumps(inferred | values), f"{name}/{CONFIG}")
    family, columns = family_of(config), config.label_columns
    has_pairs = values.get("problem_type") == MULTI_LABEL and columns and columns[0].kind == "class"
    if has_pairs:  # Their head has one logit for each of our columns of no and yes.
        names = tuple(column.name for column in columns)
        config = replace(config, label_columns=(LabelColumn("label", names, "labels"),))
    is_exported = bool(folder.names(PREPROCESSING_FOLDER))  # Rondine wrote it.
    if is_exported:
        preprocessing = Preprocessing.read(folder)
    else:
        preprocessing = Preprocessing.plain(load_tokenizer_in(folder))

    def read_tensors() -> Tensors:
        for file in (WEIGHTS, _PICKLED_WEIGHTS):  # Many models have both, and one is enough.
            source = hub.download(origin, _download_patterns(file)) if on_hub else folder
            if shards := _shard_files(source, file):
                tensors: Tensors = {}
                for shard in shards:
                    tensors |= _read_shard(source, shard)
                return family.import_tensors(tensors, values)
        raise UserError(f"{name} has neither a {WEIGHTS} nor a {_PICKLED_WEIGHTS}.")

    model = import_model(
        name, config, preprocessing, read_tensors=read_tensors, locate=family.locate
    )
    if has_pairs:
        model = _from_multi_label(model, columns)
    if config.is_classifier and not is_exported:
        if on_hub:
            with contextlib.suppress(UserError):  # Offline, the cache may lack only the card.
                hub.download(origin, (_CARD,))
        if _wants_masked_posts(name, folder, values):
            model = replace(model.with_light_profile(), notes=(*model.notes, TWEET_MODEL_NOTE))
    max_seq_length = _embedding_length(folder)
    if max_seq_length is None and config.is_classifier and type(values.get(MAX_SEQ_LENGTH)) is int:
        max_seq_length = values[MAX_SEQ_LENGTH]
    details = Details(max_seq_length=max_seq_length, pooling=_pooling(folder))
    return _with_head(replace(model, state=State(details=details)), values)


def has_weights(folder: Folder) -> bool:
    return any(_shard_files(folder, file) for file in (WEIGHTS, _PICKLED_WEIGHTS))


def _wants_masked_posts(name: str, folder: Folder, values: ConfigValues) -> bool:
    """True if the model is one of Cardiff's or comes from one, or its card asks for their masks."""
    card = folder.read(_CARD).decode(errors="replace") if folder.exists(_CARD) else ""
    base_models = re.findall(r"^base_model:\s*(?:-\s*)?(\S+)", card, re.MULTILINE)
    names = (name, str(values.get("_name_or_path")), *base_models)
    asks_for_masks = re.search(r"@user\b", card) and re.search(r"\bhttp\b(?!:)", card)
    return bool(asks_for_masks) or any(map(_TWEET_MODEL_NAME.search, names))


def _index_file(file: str) -> str:
    return f"{file}.index.json"


def _download_patterns(file: str) -> tuple[str, ...]:
    stem, suffix = file.split(".")
    return file, _index_file(file), f"{stem}-*-of-*.{suffix}"


def _shard_files(folder: Folder, file: str) -> list[str]:
    """Returns `file` itself or, for a large model, the shards that its index lists."""
    if folder.exists(file):
        return [file]
    if folder.exists(_index_file(file)):
        return sorted(set(read_json(folder, _index_file(file)).get("weight_map", {}).values()))
    return []


def _read_shard(folder: Folder, file: str) -> Tensors:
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
        name: np.frombuffer(tensor["data"], _FLOAT_TYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in stored
        if tensor["dtype"] in _FLOAT_TYPES
    }


def _label_columns(values: ConfigValues) -> list[dict[str, Any]]:
    """Returns that key of our config. It is empty unless the model classifies whole texts."""
    architectures = str(values.get("architectures"))
    is_supported = any(
        family.classifier and family.classifier.their_class in architectures
        for family in FAMILIES.values()
    )
    labels = values.get("id2label") or _DEFAULT_LABELS
    problem_type = values.get("problem_type")
    if not is_supported:
        return []
    classes = [str(labels.get(str(index), index)) for index in range(len(labels))]
    if problem_type == MULTI_LABEL:
        return [{"name": label, "classes": NO_OR_YES} for label in classes]
    if problem_type == "regression" or len(classes) == 1:
        return [{"name": name, "classes": [], "kind": "score"} for name in classes]
    return [{"name": "label", "classes": classes}]


def _with_head(model: Pretrained, values: ConfigValues) -> Pretrained:
    """Takes note of a head that no model of ours has."""
    match = _TASK_ARCHITECTURE.search(str(values.get("architectures")))
    if model.config.is_classifier or not match:
        return model
    notes = (*model.notes, f"Its head ({match[0]}) is dropped.")
    return replace(model, unsupported_head=match[0], notes=notes)


def _from_multi_label(model: Pretrained, columns: tuple[LabelColumn, ...]) -> Pretrained:
    """Fits a multi-label head to columns of no and yes, one for each label.

    The sigmoid of a logit is its softmax against a logit of 0, so "no" gets weights of zero.
    """

    def read_weights() -> Arrays:
        arrays = model.read_weights()
        for name in filter(has_column_per_class, arrays):
            pairs = np.stack([np.zeros_like(arrays[name]), arrays[name]], axis=-1)
            arrays[name] = pairs.reshape(*pairs.shape[:-2], -1)
        return arrays

    config = replace(model.config, label_columns=columns)
    return replace(model, config=config, read_weights=read_weights)


def _embedding_length(folder: Folder) -> int | None:
    """Returns the length at which a sentence-transformers model cuts a text, if it says so."""
    if not folder.exists(LENGTH_FILE):
        return None
    length = read_json(folder, LENGTH_FILE).get(MAX_SEQ_LENGTH)
    if not length:
        return None
    if type(length) is not int or length < _MIN_SEQ_LENGTH:
        raise UserError(
            f"{folder.join(LENGTH_FILE)} has {MAX_SEQ_LENGTH} {length!r}. "
            f"It must be {_MIN_SEQ_LENGTH} or more."
        )
    return length


def _pooling(folder: Folder) -> str | None:
    """Returns how a sentence-transformers model pools: "cls", "mean and a dense layer", etc."""
    if not folder.exists(POOLING_FILE):
        return None
    values = read_json(folder, POOLING_FILE)
    # Newer files name the modes. Older ones have a switch for each, like pooling_mode_cls_token.
    switched_on = [
        re.sub(r"^pooling_mode_|_tokens?$", "", key)
        for key, is_on in values.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    modes = values.get("pooling_mode") or switched_on or "mean"
    steps = [modes] if isinstance(modes, str) else [str(mode) for mode in modes]
    if folder.exists(MODULES_FILE) and b'.Dense"' in folder.read(MODULES_FILE):
        steps.append("a dense layer")
    return " and ".join(steps)
