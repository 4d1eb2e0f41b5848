"""Fills each [MASK] in raw text with a masked language model's likeliest tokens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from more_itertools import chunked

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.normalizers.normalizer import MASK
from beam_pipelines.errors import UserError
from trainer.prediction.options import DEFAULT_CANDIDATES
from trainer.prediction.predictor import PackedPredictor, Predictions
from trainer.prediction.results import Candidate, Filled, Result

NO_MASK = "no_mask"  # The code of the error for a text that has nothing to fill.

_MASKS_PER_BATCH = 8
# TensorFlow holds every head's attention scores at once, which is gigabytes for a longer text.
_MAX_LENGTH_FOR_TENSORFLOW = 1024
_CANDIDATE_DTYPE = np.dtype([("id", np.int32), ("probability", np.float32)])
_CANDIDATE_TYPE = pa.struct([("token", pa.string()), ("probability", pa.float64())])


class FillMaskPredictor(PackedPredictor):
    """A text's value is an array [masks, top_k] of ids and probabilities, the likeliest first."""

    answer_keys = ("masks",)
    flags = ("top_k",)
    schema = pa.schema([("masks", pa.list_(pa.list_(_CANDIDATE_TYPE)))])

    def _load(self) -> None:
        import tensorflow as tf

        from trainer.models.model import load_model

        self.pretrained.check_head()
        model: Any = load_model(self.pretrained)
        if "transform.kernel" in model.untrained_weights:
            raise UserError(f"{self.pretrained.name} was saved without the head that fills masks.")
        if self.pretrained.config.max_length > _MAX_LENGTH_FOR_TENSORFLOW:
            self.options = replace(self.options, precision="float32")
            self._use_runner("states")
        else:
            self._use_tensorflow(model, model.token_states)
        self._token_probs = tf.function(
            lambda states: tf.nn.softmax(model.token_logits(states)), autograph=False
        )
        self._tokenizer = self.pretrained.preprocessing.tokenizer

    @classmethod
    def check_text(cls, text: str) -> None:
        if MASK not in text:
            raise UserError(
                f"--text has nothing to fill. Write {MASK} in place of a word, or add --embed.",
                code=NO_MASK,
                flag="text",
            )

    def predict(self, texts: Sequence[str]) -> Predictions:
        predictions = self.blank_predictions(len(texts))
        limit = self.pretrained.config.max_length
        with_masks: dict[int, list[int]] = {}
        for index, text in enumerate(texts):
            ids = self.pretrained.preprocessing.encode_with_masks(text)
            if len(ids) + 2 > limit:
                predictions.skip_too_long(index, len(ids) + 2, limit)
            elif self._tokenizer.special.mask in ids:
                with_masks[index] = ids

        candidates = defaultdict(list)
        for batch in chunked(list(self._mask_states(with_masks)), _MASKS_PER_BATCH):
            indices, states = zip(*batch, strict=True)
            padded = np.pad(states, [(0, _MASKS_PER_BATCH - len(states)), (0, 0)])
            for index, probs in zip(indices, self._token_probs(padded).numpy(), strict=False):
                candidates[index].append(self._top_k(probs))
        for index in range(len(texts)):
            predictions.values[index] = np.array(candidates[index], _CANDIDATE_DTYPE)
        return predictions

    def _mask_states(self, ids_by_text: dict[int, list[int]]) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each mask's text index and final state. A text's masks come in their order."""
        indices = list(ids_by_text)
        ids = Sequences.from_lists(list(ids_by_text.values()))
        for number, states in self._batcher.token_outputs(ids, self.pretrained.config.max_length):
            without_start = states[1:]
            for position in np.flatnonzero(ids[number] == self._tokenizer.special.mask):
                yield indices[number], without_start[position].copy()

    def _top_k(self, probs: np.ndarray) -> np.ndarray:
        ordinary = self._tokenizer.ordinary_ids
        count = self.options.top_k or DEFAULT_CANDIDATES
        best = ordinary[np.argsort(-probs[ordinary], kind="stable")[:count]]
        candidates = np.empty(len(best), _CANDIDATE_DTYPE)
        candidates["id"] = best
        candidates["probability"] = probs[best]
        return candidates

    def columns(self, predictions: Predictions) -> list[pa.Array]:
        cells = [
            None if is_skipped else self._with_tokens(value)
            for value, is_skipped in zip(predictions.values, predictions.is_skipped, strict=True)
        ]
        return [pa.array(cells, self.schema.field("masks").type)]

    def _results(self, texts: Sequence[str], values: np.ndarray) -> list[Result]:
        return [
            Filled(text, [[Candidate(*pair) for pair in mask] for mask in self._with_tokens(value)])
            for text, value in zip(texts, values, strict=True)
        ]

    def _with_tokens(self, value: np.ndarray) -> list[list[tuple[str, float]]]:
        """Returns each mask's candidates as (token, probability) pairs."""
        return [
            [(self._token_text(token_id), probability) for token_id, probability in mask]
            for mask in value.tolist()
        ]

    def _token_text(self, token_id: int) -> str:
        """Whatever the tokenizer, `##` marks a piece that continues a word, as in a vocab.txt."""
        text = self._tokenizer.decode([token_id]).strip() or self._tokenizer.pieces[token_id]
        return text if self._tokenizer.word_starts[token_id] else "##" + text.removeprefix("##")

    def printed(self, result: Result, is_row: bool) -> str:
        return str(result)  # The candidates take several lines, so rows do not make a table.
