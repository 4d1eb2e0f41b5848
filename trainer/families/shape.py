"""Flags and families: sizes under one name for all, and flags that only one family has."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from beam_pipelines.core.options.cli import Options, option
from beam_pipelines.errors import UserError
from trainer.families import FAMILIES, family_of
from trainer.families.config import ModelConfig
from trainer.families.family import Kind

DECIDED_BY_DATA = ("n_positions", "add_bos_token")
DROPOUT_KEYS = tuple(
    {f.name: None for each in FAMILIES.values() for f in fields(each.config) if "drop" in f.name}
)

_KEYS = {
    "layers": ("num_hidden_layers", "encoder_layers", "decoder_layers", "n_layer"),
    "heads": (
        "num_attention_heads",
        "encoder_attention_heads",
        "decoder_attention_heads",
        "n_head",
    ),
    "width": ("hidden_size", "d_model", "n_embd"),
    "context": ("max_position_embeddings", "n_positions"),
    "dropout": DROPOUT_KEYS,
    "bias": ("bias",),
}
_INNER_WIDTHS = ("intermediate_size", "encoder_ffn_dim", "decoder_ffn_dim", "n_inner")


@dataclass(frozen=True, kw_only=True)
class Shape(Options):
    layers: int | None = option(
        "Layers, instead of --model's. A BART has this many on each side.", None, minimum=1
    )
    heads: int | None = option("Attention heads, instead of --model's.", None, minimum=1)
    width: int | None = option(
        "The size of a token's state, instead of --model's. Feed-forward layers grow with it.",
        None,
        minimum=2,
    )
    context: int | None = option(
        "The most tokens that a new model reads, and the length of the windows on a continuous "
        "text (default for those, and for a GPT preset: the length of the records).",
        None,
        minimum=3,
    )
    dropout: float | None = option(
        "All dropout rates, instead of the model's.", None, minimum=0, maximum=0.9
    )
    bias: bool | None = option("GPT: whether dense layers and norms have a bias.", None)

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        """What the flags would have to say to describe `config`."""
        values = config.to_json()
        own = {flag: [values[key] for key in keys if key in values] for flag, keys in _KEYS.items()}
        return cls(**{flag: found[0] for flag, found in own.items() if found})

    def config_keys(self) -> list[str]:
        """Those that the given flags decide, in any family."""
        keys = [key for _, key, _ in self._settings()]
        return [*keys, *_INNER_WIDTHS] if self.width else keys

    def fit_new(self, config: ModelConfig) -> ModelConfig:
        changes = {key: value for _, key, value in self._settings() if hasattr(config, key)}
        for key in _INNER_WIDTHS:
            if self.width and (inner := getattr(config, key, None)):
                changes[key] = max(1, inner * self.width // config.width)
        width = self.width or config.width
        for key in filter(vars(config).__contains__, _KEYS["heads"]):
            if width % (heads := self.heads or getattr(config, key)):
                raise UserError(f"--width={width} must be a multiple of --heads={heads}.")
        try:
            return replace(config, **changes)
        except ValueError as error:
            raise UserError(f"--width and --heads do not suit a {config.title}: {error}.") from None

    def fit_trained(self, config: ModelConfig, name: str) -> ModelConfig:
        """Weights fix all but the dropout. A model may be shown less than its whole context."""
        for flag, key, value in self._settings():
            own = getattr(config, key, value)
            if own != value and flag != "dropout" and not (flag == "context" and value < own):
                raise UserError(
                    f"--{flag}={value}, but {name} has {key} {own}, which its weights fix. "
                    "Remove the flag, or train a new model."
                )
        return config if self.dropout is None else config.with_dropout(self.dropout)

    def _settings(self) -> list[tuple[str, str, Any]]:
        values = {flag: getattr(self, flag) for flag in _KEYS}
        return [(f, key, x) for f, x in values.items() if x is not None for key in _KEYS[f]]


def check_flags_apply(
    options: Options, flags_by_kind: Mapping[Kind, Collection[str]], config: ModelConfig
) -> None:
    """Refuses a flag that was given but does nothing for this kind of model.

    `flags_by_kind` lists the flags that only some kinds use. Any other flag applies to all.
    """
    restricted = {flag for flags in flags_by_kind.values() for flag in flags}
    unused = restricted.difference(flags_by_kind.get(family_of(config).kind, ()))
    for flag in fields(options):
        if flag.name in unused and getattr(options, flag.name) != flag.default:
            raise UserError(f"--{flag.name} does nothing for a {config.title} model. Remove it.")


def check_family(options: Options, own: Mapping[str, Collection[str]], config: ModelConfig) -> None:
    """Refuses a flag that would do nothing. `own` has, by `Kind.task`, those that not all have."""
    for each in fields(options):
        tasks = [task for task, flags in own.items() if each.name in flags]
        is_given = getattr(options, each.name) != each.default
        if is_given and tasks and family_of(config).kind.task not in tasks:
            raise UserError(f"--{each.name} does nothing for a {config.title} model. Remove it.")
