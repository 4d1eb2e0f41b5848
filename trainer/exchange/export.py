"""Writes a model as a folder that transformers loads."""

import functools
import re
from dataclasses import replace
from typing import Any

from beam_pipelines.core.base.json_files import to_json
from trainer.exchange.card import columns_card, model_card
from trainer.exchange.export_tokenizer import tokenizer_files
from trainer.exchange.heads import MULTI_LABEL, YES_OR_NO, embedding_files
from trainer.exchange.huggingface import CONFIG, WEIGHTS
from trainer.families import family_of
from trainer.model_folder.checkpoints import to_safetensors
from trainer.model_folder.pretrained import MOST_TOKENS, Pretrained
from trainer.model_folder.weights import output_layer


def exported_files(source: Pretrained) -> dict[str, bytes]:
    """By name. transformers takes one softmax over all logits, so each column gets a folder,
    unless all are of yes and no: it has sigmoids for those."""
    columns = source.config.label_columns
    if len(columns) < 2 or all(column.classes == YES_OR_NO for column in columns):
        return _model_files(source)
    source = replace(source, read_weights=functools.cache(source.read_weights))
    folders = _folder_names([column.name for column in columns])
    files = {"README.md": columns_card(folders).encode()}
    for column in columns:
        own = _model_files(source.with_labels((column,)))
        files |= {f"{folders[column.name]}/{name}": content for name, content in own.items()}
    return files


def _folder_names(columns: list[str]) -> dict[str, str]:
    """A column may be called anything, and some file systems ignore letter case."""
    names = [re.sub(r"[^\w-]+", "_", column)[:60] or "_" for column in columns]
    if len(set(map(str.casefold, names))) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    return dict(zip(columns, names, strict=True))


def _model_files(source: Pretrained) -> dict[str, bytes]:
    family = family_of(source.config)
    arrays, tensors = source.read_weights(), {}
    for name, array in arrays.items():
        if source.config.label_columns[1:] and name in output_layer(arrays):
            array = array[..., 1::2] - array[..., ::2]  # Its sigmoid is the softmax of "yes".
        theirs, transposed = family.place(name)
        tensors[theirs] = array.T if transposed else array
    values = family.export_config(_config_values(source))
    generation = family.generation_config(values)
    return {
        **({"generation_config.json": to_json(generation)} if generation else {}),
        WEIGHTS: to_safetensors(family.to_file(tensors, values), {"format": "pt"}),
        **source.preprocessing.files,
        **embedding_files(source),
        **tokenizer_files(source),
        "README.md": model_card(source, sum(x.size for x in arrays.values())).encode(),
        CONFIG: to_json(values),
    }


def _config_values(source: Pretrained) -> dict[str, Any]:
    config, special = source.config, source.preprocessing.tokenizer.special
    architecture = family_of(config).architecture(config)
    assert architecture
    values = {key: value for key, value in config.to_json().items() if key != "training"}
    values |= {
        "architectures": [architecture.theirs],
        "bos_token_id": special.start,
        "eos_token_id": special.end,
        "pad_token_id": special.padding,
    }
    if config.label_columns:
        labels = config.label_columns[0].classes
        if config.label_columns[1:]:
            labels = tuple(column["name"] for column in values.pop("label_columns"))
            values["problem_type"] = MULTI_LABEL
        values["id2label"] = {str(index): label for index, label in enumerate(labels)}
        values["label2id"] = {label: index for index, label in enumerate(labels)}
        values[MOST_TOKENS] = source.most_tokens
    return values
