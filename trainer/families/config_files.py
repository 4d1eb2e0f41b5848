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
    """Reads a JSON config, ignoring keys it has no use for. `vocab_size` is the tokenizer's.

    A model folder's own has a format_version. Any other is read as transformers would read it.
    """
    try:
        values = orjson.loads(content.decode("utf-8-sig"))
        if not isinstance(values, dict):
            raise ValueError("it must hold one JSON object")
        # Google's files do not say, and nor do many that were written by hand.
        guess = "bart" if "d_model" in values else "gpt2" if "n_embd" in values else "bert"
        family = values.get("model_type", guess)
        if not isinstance(family, str) or family not in FAMILIES:
            raise ValueError(f"model_type is {family!r}, and must be one of: {', '.join(FAMILIES)}")
        if "format_version" not in values:
            values = _with_our_keys(FAMILIES[family], values)
        if vocab_size is not None:
            values.setdefault("vocab_size", vocab_size)
        config = _from_values(FAMILIES[family].config, values)
    except ValueError as error:
        raise UserError(f"{source} is not a usable model config: {error}.") from None
    if vocab_size not in (None, config.vocab_size):
        raise UserError(
            f"{source} has vocab_size {config.vocab_size}, but the tokenizer has {vocab_size} "
            "pieces. Correct that key, or remove it to take the size from the data."
        )
    return config


def _with_our_keys(family: Family, values: dict[str, Any]) -> dict[str, Any]:
    for key, value in family.fixed.items():
        if values.get(key) not in (None, value):
            raise ValueError(f"{key} is {values[key]!r}, and only {value!r} is supported")
    return family.import_config(values)


def _from_values(kind: Any, values: dict[str, Any]) -> Any:
    found = {}
    for field in dataclasses.fields(kind):
        if values.get(field.name) is not None:
            found[field.name] = _checked(field.name, field.type, values[field.name])
        elif field.default is dataclasses.MISSING:
            raise ValueError(f"the key {field.name} is missing")
    return kind(**found)


def _checked(key: str, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.UnionType):  # Optional.
        kind = typing.get_args(kind)[0]
    if dataclasses.is_dataclass(kind):
        if isinstance(value, dict):
            return _from_values(kind, value)
        raise ValueError(f"{key} must be a JSON object")
    if typing.get_origin(kind) is tuple:
        if isinstance(value, list):
            return tuple(_checked(key, typing.get_args(kind)[0], each) for each in value)
        raise ValueError(f"{key} must be a JSON list")
    if kind is str and not isinstance(value, str):
        raise ValueError(f"{key} holds {value!r}, which is not a string")
    if kind is bool and not isinstance(value, bool):
        raise ValueError(f"{key} is {value!r}, and must be true or false")
    least = 0 if key.endswith("_id") else 1
    if kind is int and not (type(value) is int and value >= least):
        raise ValueError(f"{key} is {value!r}, and must be a whole number, at least {least}")
    limit = 1 if "drop" in key else math.inf
    if kind is float and not (type(value) in (int, float) and 0 <= value < limit):
        raise ValueError(f"{key} is {value!r}, and must be a number in [0, {limit})")
    if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
        raise ValueError(f"{key} is {value!r}, not one of: {', '.join(typing.get_args(kind))}")
    return value
