"""A trained model, wherever it came from, and the changes that fit it to a new job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from beam_pipelines.core.tokenizers.trimming import NEW_TOKEN, original_ids
from beam_pipelines.errors import UserError
from trainer.families.config import LabelColumn, ModelConfig
from trainer.families.weights import (
    CLASSIFIER_PREFIX,
    Arrays,
    has_column_per_class,
    has_row_per_token,
)
from trainer.model_folder.calibration import Calibration
from trainer.model_folder.checkpoints import WEIGHTS, State
from trainer.model_folder.folder import ModelFolder, converted_files

_NEW_ROW_NOISE = 0.5  # This is relative to the standard deviation of the other rows.
_MAX_UNKNOWN_SHARE = 0.1  # An English BERT on tweets full of emoji stays well below it.
_SAMPLE_TEXTS = 2000


@dataclass(frozen=True)
class Pretrained:
    """A model at rest. The `with_` methods return a changed copy, and read no weights."""

    name: str  # The path or hub name that it was opened by.
    config: ModelConfig
    preprocessing: Preprocessing
    # Call this last, so that a mistake is refused before a long download. Heads may be absent.
    read_weights: Callable[[], Arrays]
    state: State = field(default_factory=State)
    notes: tuple[str, ...] = ()  # What the user should be told about it.
    unsupported_head: str | None = None  # The name of its head, if no model of ours has the like.

    @classmethod
    def from_folder(cls, folder: ModelFolder, calibration: Calibration | None = None) -> Self:
        """Opens the folder's best checkpoint, with this calibration or else with its own."""
        best = folder.best_checkpoint()
        trained = cls(
            name=folder.path,
            config=folder.config,
            preprocessing=folder.preprocessing,
            read_weights=lambda: best.read(WEIGHTS),
            state=best.state,
        )
        calibration = calibration or Calibration.read(folder)
        return trained.with_calibration(calibration) if calibration else trained

    def as_files(self) -> dict[str, bytes]:
        """Returns the files of a model folder that holds this model as its step 0."""
        weights = self.read_weights()
        return converted_files(self.config, self.preprocessing, weights, self.state.details)

    @property
    def max_tokens(self) -> int:
        """The length at which texts are cut: the model's full length, unless it records less."""
        recorded = self.state.details.max_seq_length
        return self.config.max_length if recorded is None else min(recorded, self.config.max_length)

    @property
    def is_as_published(self) -> bool:
        """True if it was imported and not trained here, so that its normalizer is unknown."""
        return self.preprocessing.is_plain and not self.state.step

    def check_head(self) -> None:
        """Refuses a model whose head is not supported, for a job that would be wrong without it."""
        if self.unsupported_head:
            raise UserError(
                f"{self.name} has a head that is not supported ({self.unsupported_head}). The rest "
                "of it can be an --init_checkpoint, or give embeddings."
            )

    def check_unknown_tokens(self, texts: Sequence[str]) -> None:
        """Refuses a published model whose tokenizer makes too many unknown tokens of `texts`."""
        if not self.config.started_from or self.state.step:
            return
        stride = len(texts) // _SAMPLE_TEXTS + 1
        ids = self.preprocessing.encode(texts[::stride]).values
        unknown = np.count_nonzero(ids == self.preprocessing.tokenizer.special.unknown)
        share = unknown / max(len(ids), 1)
        if share > _MAX_UNKNOWN_SHARE:
            raise UserError(
                f"{self.name} has no piece for {share:.0%} of these texts' tokens. It was made for "
                "another language, or for text that is normalized in its own way, as AlBERTo was."
                f"\nFor that, run rondine-prepare --base_model={self.name} --profile=alberto on "
                "some posts, and give the dataset as --preprocessing."
            )

    def with_light_profile(self) -> Self:
        """Gives a published model the `light` profile, by which the tweet models read posts."""
        if not self.is_as_published:
            return self
        light = replace(self.preprocessing.settings, profile="light")
        return replace(self, preprocessing=replace(self.preprocessing, settings=light))

    def with_calibration(self, calibration: Calibration) -> Self:
        """Returns the classifier with the correction folded into its head."""
        columns = calibration.of_columns(self.config.label_columns)
        return replace(
            self,
            config=replace(self.config, label_columns=columns),
            read_weights=lambda: calibration.of_weights(self.read_weights()),
        )

    def with_labels(self, label_columns: tuple[LabelColumn, ...]) -> Self:
        """Returns it as a classifier of these columns, or as a language model if there are none.

        A trained head is kept if it has each of these classes, in whatever order.
        """
        if label_columns == self.config.label_columns:
            return self
        indices = _logit_indices(self.config.label_columns, label_columns)
        notes = self.notes
        if self.config.is_classifier and indices is None:
            known = ", ".join(self.config.label_columns[0].classes[:10]) or "a score"
            notes += (f"Its head, which is for other classes ({known}), is dropped.",)

        def read_weights() -> Arrays:
            arrays = self.read_weights().items()
            if indices is None:
                return {name: x for name, x in arrays if not name.startswith(CLASSIFIER_PREFIX)}
            return {
                name: array[..., indices] if has_column_per_class(name) else array
                for name, array in arrays
            }

        config = replace(self.config, label_columns=label_columns)
        return replace(self, config=config, read_weights=read_weights, notes=notes)

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """Returns it with another normalizer and tokenizer, and its embeddings fitted to them.

        The new tokenizer must be this model's own, except that it may have left pieces out, and
        put new ones into reserved slots.
        """
        old, new = self.preprocessing.tokenizer, preprocessing.tokenizer
        old_ids = original_ids(new, old)
        if old_ids is None:
            advice = f"Prepare the data with --base_model={self.name}."
            raise _tokenizer_mismatch(self.name, old, new, advice)
        if new.digest == old.digest:
            return replace(self, preprocessing=preprocessing)
        new_pieces = {
            index: new.pieces[index] for index in np.flatnonzero(old_ids == NEW_TOKEN).tolist()
        }

        def read_weights() -> Arrays:
            return {
                name: _remap_rows(x, old_ids, new_pieces, old) if has_row_per_token(name) else x
                for name, x in self.read_weights().items()
            }

        notes = self.notes
        if new_pieces:
            notes += (f"{len(new_pieces):,} new tokens take the place of reserved ones.",)
        if new.vocab_size < old.vocab_size:
            notes += (f"It keeps {new.vocab_size:,} of its {old.vocab_size:,} pieces.",)
        config = replace(self.config, vocab_size=new.vocab_size)
        return replace(
            self, config=config, preprocessing=preprocessing, read_weights=read_weights, notes=notes
        )


def check_tokenizer(name: str, model: Preprocessing, data: Preprocessing, advice: str) -> None:
    """Refuses data whose tokenizer is not that of the model `name`."""
    if model.tokenizer.digest != data.tokenizer.digest:
        raise _tokenizer_mismatch(name, model.tokenizer, data.tokenizer, advice)


def _tokenizer_mismatch(name: str, model: Tokenizer, data: Tokenizer, advice: str) -> UserError:
    return UserError(
        f"{name} was trained with another tokenizer ({model.vocab_size:,} pieces) than "
        f"the data has ({data.vocab_size:,} pieces).\n{advice}"
    )


def _logit_indices(
    trained: tuple[LabelColumn, ...], wanted: tuple[LabelColumn, ...]
) -> list[int] | None:
    """Returns the index of each wanted class among the trained logits, or None if one is missing.

    Letter case is ignored. So are the columns' names, if each side has only one column.
    """
    match_names = len(trained) > 1 or len(wanted) > 1

    def keys(columns: tuple[LabelColumn, ...]) -> list[tuple[str, str, str]]:
        return [
            (column.name if match_names else "", column.kind, label.casefold())
            for column in columns
            for label in column.classes or ("",)  # A score has one logit, and no class.
        ]

    index_of = {key: index for index, key in enumerate(keys(trained))}
    wanted_keys = keys(wanted)
    if not wanted_keys or any(key not in index_of for key in wanted_keys):
        return None
    return [index_of[key] for key in wanted_keys]


def _remap_rows(
    array: np.ndarray, old_ids: np.ndarray, new_pieces: dict[int, str], old: Tokenizer
) -> np.ndarray:
    """Returns a weight that has a row for each token, with its rows in the new tokenizer's order.

    A new token cannot keep its reserved row, which pre-training has pushed to where it is never
    predicted. It starts as the mean of the pieces that used to spell it or, failing that, of all.
    """
    remapped = array[old_ids]
    if not new_pieces:
        return remapped
    ordinary_rows = array[old.ordinary_ids]
    mean, std = ordinary_rows.mean(axis=0), ordinary_rows.std(axis=0)
    random = np.random.default_rng(0)
    for index, spelling in zip(new_pieces, old.encode(list(new_pieces.values())), strict=True):
        known_ids = spelling[spelling != old.special.unknown]
        if len(known_ids):
            remapped[index] = array[known_ids].mean(axis=0)
        else:  # The noise lets the model tell two emoji apart from the first step.
            remapped[index] = mean + _NEW_ROW_NOISE * std * random.standard_normal(mean.shape)
    return remapped
