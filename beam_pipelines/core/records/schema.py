"""The record schema: Google BERT's seven features, and what each layout adds or leaves out."""

from dataclasses import astuple, dataclass
from typing import Literal, Protocol

import numpy as np

Layout = Literal["packed", "pairs", "continuous"]

FLOAT_FEATURES = frozenset({"masked_lm_weights"})  # Every other feature is an int64 list.
_PRESETS = {"packed": "modernbert-mini", "pairs": "bert-mini", "continuous": "gpt-nano"}


@dataclass(frozen=True)
class SpecialIds:
    """The special tokens' ids by their role, since tokenizers spell and number them differently."""

    padding: int
    start: int
    end: int
    mask: int | None
    unknown: int | None

    @property
    def all(self) -> list[int]:
        return sorted({index for index in astuple(self) if index is not None})


class Vocabulary(Protocol):
    """The part of a tokenizer that packing and masking need. `Tokenizer` explains each member."""

    @property
    def special(self) -> SpecialIds: ...
    @property
    def ordinary_ids(self) -> np.ndarray: ...
    @property
    def word_starts(self) -> np.ndarray: ...
    @property
    def sentence_ends(self) -> np.ndarray: ...


@dataclass(frozen=True)
class RecordSettings:
    """How token ids become records.

    packed:     `[CLS] post [SEP] [CLS] post [SEP] … padding`; `sequence_ids` counts posts from 1.
    pairs:      `[CLS] A [SEP] B [SEP] padding`; `next_sentence_labels` is 1 for a random B.
    continuous: `input_ids` alone, in text order; the last record of a file may be shorter.
    """

    layout: Layout = "packed"
    max_seq_length: int = 128
    masked_lm_prob: float = 0.15
    max_predictions_per_seq: int = 20
    whole_word_mask: bool = False
    dupe_factor: int = 1
    long_text: Literal["split", "truncate", "drop"] = "split"
    random_seed: int = 12345

    @property
    def preset(self) -> str:
        """The preset that is trained on such records, unless a model is named."""
        return _PRESETS[self.layout]

    def feature_lengths(self) -> dict[str, int]:
        """Returns how many values each feature of a full record has."""
        length, predictions = self.max_seq_length, self.max_predictions_per_seq
        if self.layout == "continuous":
            return {"input_ids": length}
        lengths = {
            "input_ids": length,
            "input_mask": length,
            "segment_ids": length,
            "masked_lm_positions": predictions,
            "masked_lm_ids": predictions,
            "masked_lm_weights": predictions,
            "next_sentence_labels": 1,
        }
        if self.layout == "packed":
            lengths["sequence_ids"] = length
        return lengths
