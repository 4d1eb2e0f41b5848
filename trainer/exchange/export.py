"""Turns a model into the files of a folder that transformers loads."""

import functools
import re
from dataclasses import replace

import orjson

from beam_pipelines.core.base.json_files import to_json
from trainer.exchange import huggingface
from trainer.exchange.card import columns_card, model_card
from trainer.exchange.export_tokenizer import tokenizer_files
from trainer.families import family_of
from trainer.families.config import ModelConfig
from trainer.families.family import ConfigValues, Tensors
from trainer.families.weights import Arrays, has_column_per_class
from trainer.model_folder.checkpoints import to_safetensors
from trainer.model_folder.pretrained import Pretrained

_MAX_FOLDER_NAME = 60


def exported_files(source: Pretrained) -> dict[str, bytes]:
    """Returns the content of each file of the export, by its path in the folder.

    transformers takes one softmax over all of a classifier's logits, so each label column gets a
    folder of its own. If all columns are of no and yes, they stay one multi-label model.
    """
    columns = source.config.label_columns
    if len(columns) < 2 or _is_multi_label(source.config):
        return _model_files(source)
    source = replace(source, read_weights=functools.cache(source.read_weights))
    folders = _folder_names([column.name for column in columns])
    files = {"README.md": columns_card(folders).encode()}
    for column in columns:
        for name, content in _model_files(source.with_labels((column,))).items():
            files[f"{folders[column.name]}/{name}"] = content
    return files


def _is_multi_label(config: ModelConfig) -> bool:
    columns = config.label_columns
    return len(columns) > 1 and all(
        (column.kind, column.classes) == ("class", huggingface.NO_OR_YES) for column in columns
    )


def _folder_names(columns: list[str]) -> dict[str, str]:
    """Returns a safe and distinct name for each column, even where letter case is ignored."""
    names = [re.sub(r"[^\w-]+", "_", column)[:_MAX_FOLDER_NAME] or "_" for column in columns]
    if len(set(map(str.casefold, names))) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    return dict(zip(columns, names, strict=True))


def _model_files(source: Pretrained) -> dict[str, bytes]:
    family = family_of(source.config)
    arrays = source.read_weights()
    values = family.export_config(_config_values(source))
    tensors = family.export_tensors(_to_their_tensors(arrays, source.config), values)
    num_weights = sum(array.size for array in arrays.values())
    files = {}
    if generation_config := family.generation_config(values):
        files["generation_config.json"] = to_json(generation_config)
    return files | {
        huggingface.WEIGHTS: to_safetensors(tensors, {"format": "pt"}),
        **source.preprocessing.files,
        **_sentence_transformers_files(source),
        **tokenizer_files(source),
        "README.md": model_card(source, num_weights).encode(),
        huggingface.CONFIG: to_json(values),
    }


def _to_their_tensors(arrays: Arrays, config: ModelConfig) -> Tensors:
    family, tensors = family_of(config), {}
    for name, array in arrays.items():
        if has_column_per_class(name) and _is_multi_label(config):
            no, yes = array[..., ::2], array[..., 1::2]
            array = yes - no  # The sigmoid of this logit is the softmax's probability of "yes".
        their_name, transposed = family.locate(name)
        tensors[their_name] = array.T if transposed else array
    return tensors


def _config_values(source: Pretrained) -> ConfigValues:
    """Returns our config with the keys that transformers needs for any family."""
    config, special = source.config, source.preprocessing.tokenizer.special
    values = config.to_json()
    del values["training"]
    values |= {
        "architectures": [family_of(config).architecture(config).their_class],
        "bos_token_id": special.start,
        "eos_token_id": special.end,
        "pad_token_id": special.padding,
    }
    if not config.is_classifier:
        return values
    first = config.label_columns[0]
    labels = first.classes or (first.name,)
    if _is_multi_label(config):
        labels = tuple(column.name for column in config.label_columns)
        values["problem_type"] = huggingface.MULTI_LABEL
    elif first.kind != "class":
        values["problem_type"] = huggingface.MULTI_LABEL if first.classes else "regression"
    values["id2label"] = {str(index): label for index, label in enumerate(labels)}
    values["label2id"] = {label: index for index, label in enumerate(labels)}
    values[huggingface.MAX_SEQ_LENGTH] = source.max_tokens
    return values


def _sentence_transformers_files(source: Pretrained) -> dict[str, bytes]:
    """Returns the files that say how the model embeds, if it was imported with such files."""
    pooling = source.state.details.pooling
    if pooling is None:
        return {}
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {
            "idx": 1,
            "name": "1",
            "path": "1_Pooling",
            "type": "sentence_transformers.models.Pooling",
        },
    ]
    pooling_config = {"word_embedding_dimension": source.config.width, "pooling_mode": pooling}
    return {
        huggingface.POOLING_FILE: orjson.dumps(pooling_config),
        huggingface.LENGTH_FILE: orjson.dumps({huggingface.MAX_SEQ_LENGTH: source.max_tokens}),
        huggingface.MODULES_FILE: orjson.dumps(modules),
    }
