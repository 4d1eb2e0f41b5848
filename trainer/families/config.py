"""What every family's config has. Keys are spelled as in Google's and Hugging Face's files."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from beam_pipelines.core.classifier.answers import LabelColumn as LabelColumn
from beam_pipelines.core.classifier.answers import class_ranges

Activation = Literal["gelu", "gelu_new", "relu"]


@dataclass(frozen=True, kw_only=True)
class TrainingDefaults:
    """What a run uses where no flag says otherwise. It is the "training" key of a preset."""

    learning_rate: float = 1e-4
    train_batch_size: int = 32
    num_train_steps: int = 10_000
    context: int | None = None  # The length of windows on running text; by default its records'.
    masked_lm_prob: float | None = None  # For masks drawn in training; by default the dataset's.


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """How a family sets up the classification head, so that it computes what transformers' does."""

    dropout: float  # The rate before the output layer.
    pooling: Literal["cls", "mean"] = "cls"
    hidden_activation: Literal["tanh", "relu"] | None = None  # None means no hidden layer.
    input_dropout: float = 0.0  # The rate before the hidden layer.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The base of every family's config. Its fields are the keys of config.json."""

    model_type: ClassVar[str]
    title: ClassVar[str]  # The family's name, as it is written in a sentence.

    vocab_size: int
    initializer_range: float = 0.02
    training: TrainingDefaults = dataclasses.field(default=TrainingDefaults(), compare=False)
    label_columns: tuple[LabelColumn, ...] = ()  # A language model has none.
    # The published model that its weights descend from: name@commit, or the name of its folder.
    started_from: str | None = dataclasses.field(default=None, compare=False)

    @property
    def max_length(self) -> int:
        """The most tokens that one text may have."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The size of a token's hidden state."""
        raise NotImplementedError

    @property
    def reads_pairs(self) -> bool:
        """True if it has segment embeddings and a next-sentence head, for pairs of texts."""
        return False

    @property
    def is_classifier(self) -> bool:
        """True if it has a classification head, and False for a language model."""
        return bool(self.label_columns)

    @property
    def classifier_head(self) -> HeadConfig:
        """The head that it has as a classifier. Only families with a `classifier` define it."""
        raise NotImplementedError

    @property
    def num_classes(self) -> int:
        """The number of a classifier's logits: one for each class, and one for each score."""
        return sum(column.size for column in self.label_columns)

    @property
    def class_ranges(self) -> list[slice]:
        """For each label column, the part of a classifier's logits that holds its classes."""
        return class_ranges(self.label_columns)

    @classmethod
    def dropout_keys(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if "drop" in field.name]

    def with_dropout(self, rate: float) -> Self:
        """Returns a copy in which every dropout rate is `rate`."""
        rates: dict[str, Any] = dict.fromkeys(self.dropout_keys(), rate)
        return dataclasses.replace(self, **rates)

    def to_json(self) -> dict[str, Any]:
        values = {"model_type": self.model_type, **dataclasses.asdict(self)}
        for column in values["label_columns"]:
            if column["kind"] == "class":  # It is the default.
                del column["kind"]
            if not column["label_weights"]:
                del column["label_weights"]
        for optional_key in ("label_columns", "started_from"):
            if not values[optional_key]:
                del values[optional_key]
        return values


def config_differences(
    first: ModelConfig, second: ModelConfig, ignored: Collection[str] = ()
) -> list[str]:
    """Returns "key is a, not b" for each key that both configs have, with different values."""
    other_values = second.to_json()
    skipped = {"training", "started_from", *ignored}
    return [
        f"{key} is {value}, not {other_values[key]}"
        for key, value in first.to_json().items()
        if key not in skipped and other_values.get(key, value) != value
    ]
