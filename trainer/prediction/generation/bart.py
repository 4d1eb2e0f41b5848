"""Runs a BART on raw text: it writes the text anew with each [MASK] filled, or writes a target."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.console import say
from beam_pipelines.core.normalizers.normalizer import MASK
from beam_pipelines.core.preprocessing import Preprocessing
from trainer.models.bart import Bart, EncoderOutput
from trainer.models.layers import CachedPast, Dropout, KeysValues, Tensor
from trainer.prediction.generation.decoding import (
    BeamSearch,
    forbidden_ids,
    trace_step,
    warn_of_unknown,
    whole_characters,
)

_EXTRA_TOKENS = 200  # By default, an output may be this much longer than its input.


def encode_source(preprocessing: Preprocessing, text: str) -> list[int]:
    """Returns a raw text's ids, with the mask id for each [MASK], and without start or end."""
    if MASK in text:
        return preprocessing.encode_with_masks(text)
    return preprocessing.encode([text])[0].tolist()


class BartGenerator:
    """Generates by beam search with a key-value cache, for a batch of sources at once."""

    def __init__(self, model: Bart, preprocessing: Preprocessing) -> None:
        self._model, self._preprocessing = model, preprocessing
        self._tokenizer = preprocessing.tokenizer
        self._forbidden = forbidden_ids(self._tokenizer, self._tokenizer.special.unknown)
        self._step = trace_step(self._decode_step)

    def encode(self, text: str) -> list[int]:
        """Returns a raw text as the encoder reads it, and names any unknown characters."""
        preprocessing, special = self._preprocessing, self._tokenizer.special
        ids = encode_source(preprocessing, text)
        if special.unknown in ids:
            normalized = preprocessing.normalize(text.replace(MASK, ""))
            warn_of_unknown(self._tokenizer, normalized, "it reads as an unknown token")
        return [special.start, *ids, special.end]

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

    def tokens(
        self, sources: Sequence[Sequence[int]], beams: int, max_tokens: int | None
    ) -> list[list[int]]:
        """Returns each source's output: the ids that follow the start token."""
        special, config = self._tokenizer.special, self._model.config
        searches = []
        for ids in sources:
            limit = min(max_tokens or len(ids) + _EXTRA_TOKENS, config.max_length - 1)
            searches.append(BeamSearch(beams, special.end, limit))

        # The batch has one row for each beam of each source.
        encoded = tf.nest.map_structure(
            lambda tensor: tf.repeat(tensor, beams, axis=0), self._run_encoder(sources)
        )
        first_ids = [config.decoder_start(special.end), special.start]
        rows = len(sources) * beams
        log_probs, kv_cache = self._run_decoder(tf.constant([first_ids] * rows), [], encoded)
        while True:
            log_probs = np.array(log_probs)
            log_probs[:, self._forbidden] = -np.inf
            for search, of_beams in zip(searches, np.split(log_probs, len(searches)), strict=True):
                if not search.is_done:
                    search.advance(of_beams)
            if all(search.is_done for search in searches):
                return [search.best() for search in searches]
            next_ids = tf.constant(np.hstack([search.tokens for search in searches]), tf.int32)
            parents = [search.parents + index * beams for index, search in enumerate(searches)]
            parent_rows = tf.constant(np.hstack(parents))
            log_probs, kv_cache = self._step(next_ids, parent_rows, kv_cache, encoded)

    def _run_encoder(self, sources: Sequence[Sequence[int]]) -> EncoderOutput:
        lengths = np.array([len(ids) for ids in sources])
        is_token = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(is_token.shape, self._tokenizer.special.padding, np.int32)
        ids[is_token] = np.concatenate(sources)
        return self._model.encode(tf.constant(ids), tf.cast(is_token, tf.int32), Dropout())

    def _decode_step(
        self, ids: Tensor, parent_rows: Tensor, kv_cache: list[KeysValues], encoded: EncoderOutput
    ) -> tuple[Tensor, list[KeysValues]]:
        """Decodes one more token in each row, which continues its parent's row of the cache."""
        kv_cache = tf.nest.map_structure(lambda tensor: tf.gather(tensor, parent_rows), kv_cache)
        return self._run_decoder(ids[:, None], kv_cache, encoded)

    def _run_decoder(
        self, ids: Tensor, kv_cache: list[KeysValues], encoded: EncoderOutput
    ) -> tuple[Tensor, list[KeysValues]]:
        """Returns the next token's log probabilities, and the cache with `ids` added to it."""
        past = CachedPast(kv_cache, ids.shape[1])
        states = self._model.decode(ids, tf.ones_like(ids), past, encoded, Dropout())
        return tf.nn.log_softmax(self._model.token_logits(states[:, -1])), past.kv_cache
