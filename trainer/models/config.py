"""Model configurations. Keys are spelled as in Google's and Hugging Face's files."""

import dataclasses
import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

Activation = Literal["gelu", "gelu_new", "relu"]


@dataclass(frozen=True, kw_only=True)
class TrainingDefaults:
    """What a run uses where no flag says otherwise: the "training" key of a preset."""

    learning_rate: float = 1e-4
    train_batch_size: int = 32
    num_train_steps: int = 10_000
    context: int | None = None  # The windows on running text; by default as long as its records.


@dataclass(frozen=True)
class LabelColumn:
    name: str
    classes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model_type: ClassVar[str]

    vocab_size: int
    initializer_range: float = 0.02
    training: TrainingDefaults = dataclasses.field(default=TrainingDefaults(), compare=False)
    label_columns: tuple[LabelColumn, ...] = ()  # With any, the model is a classifier.

    @property
    def max_length(self) -> int:
        """The most tokens that one text may have."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The size of a token's state."""
        raise NotImplementedError

    @property
    def class_ranges(self) -> list[slice]:
        """A classifier's logits are its columns' classes end to end. Each column's part."""
        ends = itertools.accumulate((len(each.classes) for each in self.label_columns), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    def with_dropout(self, rate: float) -> Self:
        rates: dict[str, Any] = {f.name: rate for f in dataclasses.fields(self) if "drop" in f.name}
        return dataclasses.replace(self, **rates)

    def to_json(self) -> dict[str, Any]:
        values = {"model_type": self.model_type, **dataclasses.asdict(self)}
        return {key: value for key, value in values.items() if value != ()}


@dataclass(frozen=True, kw_only=True)
class BertConfig(ModelConfig):
    model_type = "bert"

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    @property
    def width(self) -> int:
        return self.hidden_size


@dataclass(frozen=True, kw_only=True)
class BartConfig(ModelConfig):
    model_type = "bart"

    d_model: int
    encoder_layers: int
    decoder_layers: int
    encoder_attention_heads: int
    decoder_attention_heads: int
    encoder_ffn_dim: int
    decoder_ffn_dim: int
    activation_function: Activation = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    max_position_embeddings: int = 1024
    scale_embedding: bool = False
    decoder_start_token_id: int | None = None

    def __post_init__(self) -> None:
        for key in ("encoder_attention_heads", "decoder_attention_heads"):
            if self.d_model % getattr(self, key):
                raise ValueError(f"d_model must be a multiple of {key}")
        if self.decoder_start(0) >= self.vocab_size:
            raise ValueError("decoder_start_token_id must be an id of the vocabulary")

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    @property
    def width(self) -> int:
        return self.d_model

    @property
    def embedding_scale(self) -> float:
        return math.sqrt(self.d_model) if self.scale_embedding else 1.0

    def decoder_start(self, end: int) -> int:
        """The decoder's first input. As in the published models, it is by default the `end` id."""
        return end if self.decoder_start_token_id is None else self.decoder_start_token_id


@dataclass(frozen=True, kw_only=True)
class GptConfig(ModelConfig):
    model_type = "gpt2"

    n_layer: int
    n_head: int
    n_embd: int
    n_inner: int | None = None  # By default, four times the width.
    n_positions: int = 1024
    activation_function: Activation = "gelu_new"
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    bias: bool = True
    add_bos_token: bool = False  # Whether its texts began with the start token, as prompts must.

    def __post_init__(self) -> None:
        if self.n_embd % self.n_head:
            raise ValueError("n_embd must be a multiple of n_head")

    @property
    def max_length(self) -> int:
        return self.n_positions

    @property
    def width(self) -> int:
        return self.n_embd


CONFIGS: dict[str, type[ModelConfig]] = {
    kind.model_type: kind for kind in (BertConfig, BartConfig, GptConfig)
}


def differences(
    first: ModelConfig, second: ModelConfig, ignored: Collection[str] = ()
) -> list[str]:
    """Each key on which two configs disagree, as "key is a, not b"."""
    ours, theirs = first.to_json(), second.to_json()
    return [
        f"{key} is {value}, not {theirs[key]}"
        for key, value in ours.items()
        if key not in ("training", *ignored) and theirs.get(key, value) != value
    ]
