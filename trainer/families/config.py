"""What every family's config has. Keys are spelled as in Google's and Hugging Face's files."""

import dataclasses
import itertools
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
    masked_lm_prob: float | None = None  # Of fresh masks; by default the dataset's.


@dataclass(frozen=True)
class LabelColumn:
    name: str
    classes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model_type: ClassVar[str]
    title: ClassVar[str]  # The family's name in a sentence.

    vocab_size: int
    initializer_range: float = 0.02
    training: TrainingDefaults = dataclasses.field(default=TrainingDefaults(), compare=False)
    label_columns: tuple[LabelColumn, ...] = ()  # With any, the model is a classifier.
    # The published model that its weights descend from: name@commit, or the name of its folder.
    started_from: str | None = dataclasses.field(default=None, compare=False)

    @property
    def is_classifier(self) -> bool:
        """True if it has a classification head, and False for a language model."""
        return bool(self.label_columns)

    @property
    def max_length(self) -> int:
        """The most tokens that one text may have."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The size of a token's state."""
        raise NotImplementedError

    @property
    def reads_pairs(self) -> bool:
        """Whether it has segments and a head for the second text of a pair."""
        return False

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
        unsaid = [key for key in ("label_columns", "started_from") if not values[key]]
        return {key: value for key, value in values.items() if key not in unsaid}


def differences(
    first: ModelConfig, second: ModelConfig, ignored: Collection[str] = ()
) -> list[str]:
    """Each key on which two configs disagree, as "key is a, not b"."""
    ours, theirs = first.to_json(), second.to_json()
    return [
        f"{key} is {value}, not {theirs[key]}"
        for key, value in ours.items()
        if key not in ("training", "started_from", *ignored) and theirs.get(key, value) != value
    ]
