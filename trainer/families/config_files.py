"""Reads model configurations from JSON, and finds the presets."""

import dataclasses
import math
import types
import typing
from importlib import resources
from typing import Any, Literal

import orjson

from beam_pipelines.errors import UserError
from trainer.families import FAMILIES
from trainer.families.config import ModelConfig
from trainer.families.family import Family

_PRESETS = resources.files("configs") / "models"


def preset_names() -> list[str]:
    return sorted(file.name.removesuffix(".json") for file in _PRESETS.iterdir())


def read_preset(name: str) -> bytes:
    return (_PRESETS / f"{name}.json").read_bytes()


def parse_config(content: bytes, source: str, vocab_size: int | None = None) -> ModelConfig:
    """Reads a JSON config, ignoring keys that it has no use for.

    A model folder's config has a format_version. Any other is read as transformers would read it.
    `source` names the file in messages. `vocab_size` is the tokenizer's: the config may leave it
    out, but must not contradict it.
    """
    try:
        values = orjson.loads(content.decode("utf-8-sig"))
        if not isinstance(values, dict):
            raise ValueError("it must hold one JSON object")
        family = _family_named_in(values)
        if "format_version" not in values:
            values = _with_our_keys(family, values)
        if vocab_size is not None:
            values.setdefault("vocab_size", vocab_size)
        config = _parse_dataclass(family.config, values)
    except ValueError as error:
        raise UserError(f"{source} is not a usable model config: {error}.") from None
    if vocab_size not in (None, config.vocab_size):
        raise UserError(
            f"{source} has vocab_size {config.vocab_size}, but the tokenizer has {vocab_size} "
            "pieces. Correct that key, or remove it to take the size from the data."
        )
    return config


def _family_named_in(values: dict[str, Any]) -> Family:
    """Guesses from the other keys if there is no model_type, as in Google's files."""
    if "model_type" in values:
        model_type = values["model_type"]
    elif "d_model" in values:
        model_type = "bart"
    elif "n_embd" in values:
        model_type = "gpt2"
    else:
        model_type = "bert"
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(f"model_type is {model_type!r}, and must be one of: {', '.join(FAMILIES)}")
    return FAMILIES[model_type]


def _with_our_keys(family: Family, values: dict[str, Any]) -> dict[str, Any]:
    for key, supported in family.fixed_config.items():
        if values.get(key) not in (None, supported):
            raise ValueError(f"{key} is {values[key]!r}, and only {supported!r} is supported")
    return family.import_config(values)


def _parse_dataclass(cls: Any, values: dict[str, Any]) -> Any:
    """Builds `cls` from JSON values. A null counts as a missing key."""
    arguments = {}
    for field in dataclasses.fields(cls):
        if values.get(field.name) is not None:
            arguments[field.name] = _parse_value(field.name, field.type, values[field.name])
        elif field.default is dataclasses.MISSING:
            raise ValueError(f"the key {field.name} is missing")
    return cls(**arguments)


def _parse_value(key: str, annotation: Any, value: Any) -> Any:
    """Returns `value` as the annotated type, or raises a ValueError that is worded for users."""
    if isinstance(annotation, types.UnionType):  # The only unions are `X | None`.
        annotation = typing.get_args(annotation)[0]
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if dataclasses.is_dataclass(annotation):
        if isinstance(value, dict):
            return _parse_dataclass(annotation, value)
        raise ValueError(f"{key} must be a JSON object")
    if origin is tuple:
        if isinstance(value, list):
            return tuple(_parse_value(key, arguments[0], item) for item in value)
        raise ValueError(f"{key} must be a JSON list")
    if annotation is str and not isinstance(value, str):
        raise ValueError(f"{key} holds {value!r}, which is not a string")
    if annotation is bool and not isinstance(value, bool):
        raise ValueError(f"{key} is {value!r}, and must be true or false")
    minimum = 0 if key.endswith("_id") else 1
    if annotation is int and not (type(value) is int and value >= minimum):
        raise ValueError(f"{key} is {value!r}, and must be a whole number, at least {minimum}")
    limit = 1 if "drop" in key else math.inf
    if annotation is float and not (type(value) in (int, float) and 0 <= value < limit):
        raise ValueError(f"{key} is {value!r}, and must be a number in [0, {limit})")
    if origin is Literal and value not in arguments:
        raise ValueError(f"{key} is {value!r}, not one of: {', '.join(arguments)}")
    return value
