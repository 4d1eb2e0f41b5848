"""The flags that change a model's config, which have the same names for every family, and the
check for flags that only some kinds of model use."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from beam_pipelines.core.options.cli import Options, option
from beam_pipelines.errors import UserError
from trainer.families import FAMILIES, family_of
from trainer.families.config import ModelConfig
from trainer.families.family import ModelKind

# A GPT takes these config keys from its data, so they need not match those of --model.
KEYS_SET_BY_DATA = ("n_positions", "add_bos_token")
DROPOUT_KEYS = tuple(
    dict.fromkeys(key for family in FAMILIES.values() for key in family.config.dropout_keys())
)

# For each flag, the config keys that it sets. A family has only some of them.
_CONFIG_KEYS = {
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
_INNER_WIDTH_KEYS = ("intermediate_size", "encoder_ffn_dim", "decoder_ffn_dim", "n_inner")


@dataclass(frozen=True, kw_only=True)
class ArchitectureOptions(Options):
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
        """Returns the flags that would describe `config`."""
        values, flags = config.to_json(), {}
        for flag, keys in _CONFIG_KEYS.items():
            if present := [key for key in keys if key in values]:
                flags[flag] = values[present[0]]
        return cls(**flags)

    def config_keys(self) -> list[str]:
        """Returns the config keys, of any family, that the given flags decide."""
        keys = [key for _, key, _ in self._overrides()]
        return [*keys, *_INNER_WIDTH_KEYS] if self.width else keys

    def apply_to_new(self, config: ModelConfig) -> ModelConfig:
        """Returns the config of a new model, changed as the flags say."""
        changes = {key: value for _, key, value in self._overrides() if hasattr(config, key)}
        for key in _INNER_WIDTH_KEYS:
            inner_width = getattr(config, key, None)
            if self.width and inner_width:
                changes[key] = max(1, inner_width * self.width // config.width)
        width = self.width or config.width
        for key in _CONFIG_KEYS["heads"]:
            if hasattr(config, key):
                heads = self.heads or getattr(config, key)
                if width % heads:
                    raise UserError(f"--width={width} must be a multiple of --heads={heads}.")
        try:
            return replace(config, **changes)
        except ValueError as error:
            raise UserError(f"--width and --heads do not suit a {config.title}: {error}.") from None

    def apply_to_trained(self, config: ModelConfig, name: str) -> ModelConfig:
        """Returns the config of the trained model `name`, with --dropout applied.

        Its weights fix everything else, so a flag that disagrees is refused. The exception is a
        shorter --context, since a model need not be given all the tokens that it could read.
        """
        for flag, key, value in self._overrides():
            trained = getattr(config, key, value)
            may_differ = flag == "dropout" or (flag == "context" and value < trained)
            if value != trained and not may_differ:
                raise UserError(
                    f"--{flag}={value}, but {name} has {key} {trained}, which its weights fix. "
                    "Remove the flag, or train a new model."
                )
        return config if self.dropout is None else config.with_dropout(self.dropout)

    def _overrides(self) -> list[tuple[str, str, Any]]:
        """Returns (flag, config key, value) for every key that a given flag sets in some family."""
        return [
            (flag, key, getattr(self, flag))
            for flag, keys in _CONFIG_KEYS.items()
            if getattr(self, flag) is not None
            for key in keys
        ]


def check_flags_apply(
    options: Options, flags_by_kind: Mapping[ModelKind, Collection[str]], config: ModelConfig
) -> None:
    """Refuses a flag that was given but does nothing for this kind of model.

    `flags_by_kind` lists the flags that only some kinds use. Any other flag applies to all.
    """
    restricted = {flag for flags in flags_by_kind.values() for flag in flags}
    unused = restricted.difference(flags_by_kind.get(family_of(config).kind, ()))
    for flag in fields(options):
        if flag.name in unused and getattr(options, flag.name) != flag.default:
            raise UserError(f"--{flag.name} does nothing for a {config.title} model. Remove it.")
