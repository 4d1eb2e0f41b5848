"""Runs a BART on raw text: it writes the text anew with each [MASK] filled, or writes a target."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.console import say
from beam_pipelines.core.normalizers.normalizer import MASK
from beam_pipelines.core.preprocessing import Preprocessing
from trainer.models.bart import Bart, Source
from trainer.models.layers import CachedPast, Dropout, KeysValues
from trainer.models.module import Tensor
from trainer.prediction.generation.decoding import (
    BeamSearch,
    forbidden_ids,
    tell_unknown,
    traced,
    whole_characters,
)

_EXTRA_TOKENS = 200  # By default, an output may be this much longer than its input.


def encode_source(preprocessing: Preprocessing, text: str) -> list[int]:
    if MASK in text:
        return preprocessing.encode_with_masks(text)
    return preprocessing.encode([text])[0].tolist()


class Infiller:
    def __init__(self, model: Bart, preprocessing: Preprocessing) -> None:
        self._model, self._preprocessing = model, preprocessing
        self._tokenizer = preprocessing.tokenizer
        self._forbidden = forbidden_ids(self._tokenizer, self._tokenizer.special.unknown)
        self._step = traced(self._next)

    def decode(self, ids: list[int], source_text: str) -> str:
        """Returns an output as text, and says so if it was cut off before its end token."""
        if ids[-1] == self._tokenizer.special.end:
            ids = ids[:-1]
        else:
            say(
                f"The output for {source_text[:30]!r} was cut off at {len(ids)} tokens. "
                "See --max_new_tokens."
            )
        return whole_characters(self._tokenizer.decode(ids))

    def encode(self, text: str) -> list[int]:
        preprocessing, special = self._preprocessing, self._tokenizer.special
        ids = encode_source(preprocessing, text)
        if special.unknown in ids:
            normalized = preprocessing.normalize(text.replace(MASK, ""))
            tell_unknown(self._tokenizer, normalized, "it reads as an unknown token")
        return [special.start, *ids, special.end]

    def tokens(
        self, sources: Sequence[Sequence[int]], beams: int, most_tokens: int | None
    ) -> list[list[int]]:
        """What follows the start token, for each source."""
        special, config = self._tokenizer.special, self._model.config
        limits = [
            min(most_tokens or len(ids) + _EXTRA_TOKENS, config.max_length - 1) for ids in sources
        ]
        searches = [BeamSearch(beams, special.end, limit) for limit in limits]
        source = tf.nest.map_structure(lambda x: tf.repeat(x, beams, 0), self._encoded(sources))
        opening = [config.decoder_start(special.end), special.start]
        scores, cache = self._read(tf.constant([opening] * len(sources) * beams), [], source)
        while True:
            scores = np.array(scores)
            scores[:, self._forbidden] = -np.inf
            for search, own in zip(searches, np.split(scores, len(searches)), strict=True):
                if not search.is_done:
                    search.advance(own)
            if all(search.is_done for search in searches):
                return [search.best() for search in searches]
            ids = tf.constant(np.hstack([each.tokens for each in searches]), tf.int32)
            parents = np.hstack([each.parents + n * beams for n, each in enumerate(searches)])
            scores, cache = self._step(ids, tf.constant(parents), cache, source)

    def _encoded(self, sources: Sequence[Sequence[int]]) -> Source:
        lengths = np.array([len(ids) for ids in sources])
        present = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(present.shape, self._tokenizer.special.padding, np.int32)
        ids[present] = np.concatenate(sources)
        return self._model.encode(tf.constant(ids), tf.cast(present, tf.int32), Dropout())

    def _next(
        self, ids: Tensor, parents: Tensor, cache: list[KeysValues], source: Source
    ) -> tuple[Tensor, list[KeysValues]]:
        """Each row, of texts times beams, goes on from the row of the cache that is its parent."""
        cache = tf.nest.map_structure(lambda x: tf.gather(x, parents), cache)
        return self._read(ids[:, None], cache, source)

    def _read(
        self, ids: Tensor, cache: list[KeysValues], source: Source
    ) -> tuple[Tensor, list[KeysValues]]:
        past = CachedPast(cache, ids.shape[1])
        states = self._model.decode(ids, tf.ones_like(ids), past, source, Dropout())
        return tf.nn.log_softmax(self._model.token_logits(states[:, -1])), past.cache
