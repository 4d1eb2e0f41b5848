"""A trained model, wherever it came from, and the changes that fit it to a new job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from beam_pipelines.core.tokenizers.trimming import NEW, original_ids
from beam_pipelines.errors import UserError
from trainer.families.config import LabelColumn, ModelConfig
from trainer.model_folder.checkpoints import WEIGHTS, State
from trainer.model_folder.folder import ModelFolder, converted_files
from trainer.model_folder.weights import HEAD, Arrays, is_by_token, output_layer

# Keys of a state's details.
MOST_TOKENS = "max_seq_length"
POOLING = "pooling"

_NEW_ROW_NOISE = 0.5  # As a share of the spread of the other rows.
_MOST_UNKNOWN = 0.1  # Of tokens. An English BERT on tweets full of emoji stays well below.
_SAMPLE_TEXTS = 2000


@dataclass(frozen=True)
class Pretrained:
    name: str
    config: ModelConfig
    preprocessing: Preprocessing
    # Called last, so that a mistake is refused before a long download. Heads may be absent.
    read_weights: Callable[[], Arrays]
    state: State = field(default_factory=State)
    notes: tuple[str, ...] = ()  # What the user should be told.
    unread_head: str | None = None  # Its head, if that is of a kind which no model here has.

    @classmethod
    def from_folder(cls, folder: ModelFolder) -> Self:
        best = folder.best_checkpoint()
        return cls(
            folder.path, folder.config, folder.preprocessing, lambda: best.read(WEIGHTS), best.state
        )

    def as_files(self) -> dict[str, bytes]:
        """Of a model folder that holds it as step 0."""
        weights = self.read_weights()
        return converted_files(self.config, self.preprocessing, weights, self.state.details)

    @property
    def most_tokens(self) -> int:
        """Where to cut a text: at the model's whole length, unless its makers chose another."""
        whole = self.config.max_length
        limit = self.state.details.max_seq_length
        return whole if limit is None else min(limit, whole)

    def check_head(self) -> None:
        """For a job that would be wrong without it."""
        if self.unread_head:
            raise UserError(
                f"{self.name} has a head that is not supported ({self.unread_head}). The rest of "
                "it can be an --init_checkpoint, or give embeddings."
            )

    def with_labels(self, label_columns: tuple[LabelColumn, ...]) -> Self:
        """A trained head is kept if it has each of these classes, in whatever order."""
        if label_columns == self.config.label_columns:
            return self
        outputs, notes = _outputs_by_name(self.config, label_columns), self.notes
        if self.config.label_columns and outputs is None:
            known = ", ".join(self.config.label_columns[0].classes[:10])
            notes += (f"Its head, which is for other classes ({known}), is dropped.",)

        def read_weights() -> Arrays:
            arrays = self.read_weights()
            if outputs is None:
                return {name: x for name, x in arrays.items() if not name.startswith(HEAD)}
            return arrays | {name: arrays[name][..., outputs] for name in output_layer(arrays)}

        config = replace(self.config, label_columns=label_columns)
        return replace(self, config=config, read_weights=read_weights, notes=notes)

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """The new tokenizer may have filled this model's reserved slots, and left pieces out."""
        old, new = self.preprocessing.tokenizer, preprocessing.tokenizer
        rows = original_ids(new, old)
        if rows is None:
            advice = f"Prepare the data with --base_model={self.name}."
            raise _other_tokenizer(self.name, old, new, advice)
        if new.digest == old.digest:
            return replace(self, preprocessing=preprocessing)
        spellings = {index: new.pieces[index] for index in np.flatnonzero(rows == NEW).tolist()}

        def read_weights() -> Arrays:
            return {
                name: _for_new_ids(array, rows, spellings, old) if is_by_token(name) else array
                for name, array in self.read_weights().items()
            }

        notes = self.notes
        if spellings:
            notes += (f"{len(spellings):,} new tokens take the place of reserved ones.",)
        if new.vocab_size < old.vocab_size:
            notes += (f"It keeps {new.vocab_size:,} of its {old.vocab_size:,} pieces.",)
        config = replace(self.config, vocab_size=new.vocab_size)
        return replace(
            self, config=config, preprocessing=preprocessing, read_weights=read_weights, notes=notes
        )

    @property
    def is_as_published(self) -> bool:
        """Nothing is then known of how its texts were normalized."""
        return self.preprocessing.is_plain and not self.state.step

    def for_posts(self) -> Self:
        """A published model is shown posts as the tweet models are: with the `light` profile."""
        if not self.is_as_published:
            return self
        light = replace(self.preprocessing.settings, profile="light")
        return replace(self, preprocessing=replace(self.preprocessing, settings=light))

    def check_spelling(self, texts: Sequence[str]) -> None:
        """Refuses texts of which the model would see too little, if it is a published one."""
        if not self.config.started_from or self.state.step:
            return
        ids = self.preprocessing.encode(texts[:: len(texts) // _SAMPLE_TEXTS + 1]).values
        share = np.count_nonzero(ids == self.preprocessing.tokenizer.special.unknown) / max(
            len(ids), 1
        )
        if share > _MOST_UNKNOWN:
            raise UserError(
                f"{self.name} has no piece for {share:.0%} of these texts' tokens. It was made for "
                "another language, or for text that is normalized in its own way, as AlBERTo was."
                f"\nFor that, run rondine-prepare --base_model={self.name} --profile=alberto on "
                "some posts, and give the dataset as --preprocessing."
            )


def check_tokenizer(name: str, own: Preprocessing, other: Preprocessing, advice: str) -> None:
    if own.tokenizer.digest != other.tokenizer.digest:
        raise _other_tokenizer(name, own.tokenizer, other.tokenizer, advice)


def _outputs_by_name(own: ModelConfig, wanted: tuple[LabelColumn, ...]) -> list[int] | None:
    """Where each wanted class is among a classifier's logits. An only column's name is free."""

    def keys(columns: tuple[LabelColumn, ...]) -> list[tuple[str, str]]:
        return [
            (column.name if own.label_columns[1:] or wanted[1:] else "", label.casefold())
            for column in columns
            for label in column.classes
        ]

    places = {key: index for index, key in enumerate(keys(own.label_columns))}
    outputs = [places.get(key, -1) for key in keys(wanted)]
    return outputs if outputs and -1 not in outputs else None


def _other_tokenizer(name: str, theirs: Tokenizer, ours: Tokenizer, advice: str) -> UserError:
    return UserError(
        f"{name} was trained with another tokenizer ({theirs.vocab_size:,} pieces) than "
        f"the data has ({ours.vocab_size:,} pieces).\n{advice}"
    )


def _for_new_ids(
    array: np.ndarray, rows: np.ndarray, spellings: dict[int, str], old: Tokenizer
) -> np.ndarray:
    """Pre-training has pushed reserved rows to where they are never predicted. A new token starts
    as the mean of the pieces that used to spell it or, if there were none, of all pieces."""
    fitted = array[rows]
    if not spellings:
        return fitted
    ordinary, random = array[old.ordinary_ids], np.random.default_rng(0)
    mean, spread = ordinary.mean(axis=0), ordinary.std(axis=0)
    for index, ids in zip(spellings, old.encode(list(spellings.values())), strict=True):
        known = ids[ids != old.special.unknown]
        if len(known):
            fitted[index] = array[known].mean(axis=0)
        else:  # With noise, so that the model can tell two emoji apart from the first step.
            fitted[index] = mean + _NEW_ROW_NOISE * spread * random.standard_normal(mean.shape)
    return fitted
