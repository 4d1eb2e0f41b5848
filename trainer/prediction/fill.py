"""Fills each [MASK] in raw text."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.preprocessing import Preprocessing
from trainer.models.model import MaskedLanguageModel
from trainer.prediction.results import Candidate, Filled, Result, Skipped
from trainer.prediction.runner import Graphs

_MASKS_AT_ONCE = 8


class MaskFiller:
    def __init__(self, model: MaskedLanguageModel, preprocessing: Preprocessing) -> None:
        self._preprocessing, self._tokenizer = preprocessing, preprocessing.tokenizer
        self._limit = model.config.max_length
        self.graphs = Graphs(model.token_states, self._tokenizer.special, self._limit)
        self._shares = tf.function(lambda x: tf.nn.softmax(model.token_logits(x)), autograph=False)

    def __call__(self, texts: Sequence[str], top_k: int) -> list[Result]:
        encoded = list(map(self._preprocessing.encode_with_masks, texts))
        results = [
            Filled(text, [])
            if len(ids) + 2 <= self._limit
            else Skipped.too_long(text, len(ids) + 2, self._limit)
            for text, ids in zip(texts, encoded, strict=True)
        ]
        mask = self._tokenizer.special.mask
        wanted = [
            (result, ids)
            for result, ids in zip(results, encoded, strict=True)
            if isinstance(result, Filled) and mask in ids
        ]
        ids = Sequences.from_lists([ids for _, ids in wanted])
        masks = [
            (wanted[place.text][0], row[place.tokens.start + 1 + position].copy())
            for place, row in self.graphs(ids, self._limit)
            for position in np.flatnonzero(ids[place.text] == mask)
        ]
        for first in range(0, len(masks), _MASKS_AT_ONCE):
            owners, states = zip(*masks[first : first + _MASKS_AT_ONCE], strict=True)
            padded = np.pad(states, [(0, _MASKS_AT_ONCE - len(states)), (0, 0)])
            for owner, shares in zip(owners, self._shares(padded).numpy(), strict=False):
                owner.masks.append(self._likeliest(shares, top_k))
        return list(results)

    def _likeliest(self, probabilities: np.ndarray, count: int) -> list[Candidate]:
        ordinary = self._tokenizer.ordinary_ids
        best = ordinary[np.argsort(-probabilities[ordinary], kind="stable")[:count]]
        return [Candidate(self._spell(index), float(probabilities[index])) for index in best]

    def _spell(self, index: int) -> str:
        """As in a vocab.txt, whatever the tokenizer: `##` marks a piece that continues a word."""
        piece = self._tokenizer.pieces[index]
        text = self._tokenizer.decode([index]).strip() or piece
        return text if self._tokenizer.word_starts[index] else "##" + text.removeprefix("##")
