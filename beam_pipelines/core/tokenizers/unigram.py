"""Encodes thousands of words at once with a unigram tokenizer of XLM-R's kind.

It sums the same floats as the tokenizers library and breaks ties alike, so it gives the same ids.
That library takes four times as long over a word that it has not met lately.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
import tokenizers

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.normalizers.word_search import (
    HashIndex,
    Substrings,
    hash_words,
    to_code_points,
)
from beam_pipelines.core.normalizers.words import WordCache
from beam_pipelines.core.tokenizers.by_words import Encode, steps_of

_UNKNOWN_PENALTY = 10.0  # This is the library's.
_ONE_SHORT_WORD = r"^ ?[^\pZ\p{Cc}▁]{1,64}$"
_GRAPHEME = regex.compile(r"\X")
_WORDS_AT_ONCE = 4096  # So many stay in the processor's cache.


def suits(content: dict[str, Any]) -> bool:
    """True for a tokenizer.json that cuts before spaces, if a word's ids follow from its model."""
    model, steps = content["model"], content["pre_tokenizer"].get("pretokenizers", [{}])
    return (
        model.get("unk_id") is not None  # Only a unigram model has one.
        and not model.get("byte_fallback")
        and steps[-1].get("replacement") == "▁"
        and all(token["special"] for token in content.get("added_tokens", ()))
    )


class _Normalizer:
    """Runs a normalizer of the tokenizers library, but only on the words that it may change.

    Its steps are those that `cuts_before_spaces` allows. They replace fixed strings, or graphemes.
    """

    def __init__(self, normalizer: tokenizers.normalizers.Normalizer | None) -> None:
        self._normalize = normalizer.normalize_str if normalizer else str
        steps = steps_of(normalizer, "normalizers")
        self._string_starts = {x["pattern"]["String"][:1] for x in steps if "pattern" in x}
        self._may_change = WordCache(self._character_may_change)

    def __call__(self, words: pa.Array) -> pa.Array:
        code_points = np.frombuffer("".join(words.to_pylist()).encode("utf-32-le"), "<u4")
        may_change = np.bincount(code_points) > 0  # [code points]
        seen = np.flatnonzero(may_change)
        may_change[seen] = [self._may_change[chr(point)] for point in seen.tolist()]
        word_ends = pc.utf8_length(words).to_numpy().cumsum()
        is_chosen = np.zeros(len(words), bool)
        is_chosen[word_ends.searchsorted(np.flatnonzero(may_change[code_points]), "right")] = True
        normalized = list(map(self._normalize, words.filter(is_chosen).to_pylist()))
        return pc.replace_with_mask(words, is_chosen, pa.array(normalized, words.type))

    def _character_may_change(self, character: str) -> bool:
        text = f"a{character}{character}a"
        joins_a_neighbour = len(_GRAPHEME.findall(text)) < len(text)
        return (
            joins_a_neighbour or character in self._string_starts or self._normalize(text) != text
        )


class UnigramEncoder:
    """Takes words that may have a leading space. The unusual ones are left to `otherwise`."""

    def __init__(
        self, backend: tokenizers.Tokenizer, model: dict[str, Any], otherwise: Encode
    ) -> None:
        self._normalize = _Normalizer(backend.normalizer)
        self._unknown, self._otherwise = model["unk_id"], otherwise
        pieces = (piece for piece, _ in model["vocab"])
        # No usual word has these two, and the hashes could not tell such a piece from another.
        ids = {x: id for id, x in enumerate(pieces) if "\n" not in x and "\0" not in x}
        self._pieces = HashIndex(hash_words(list(ids)))
        self._ids = np.fromiter(ids.values(), np.int32)
        self._scores = np.array([score for _, score in model["vocab"]], float)
        self._unknown_score = self._scores.min() - _UNKNOWN_PENALTY
        self._longest_piece = max(map(len, ids))

    def __call__(self, words: pa.Array) -> Sequences:
        normalized = self._normalize(words)
        is_usual = np.asarray(pc.match_substring_regex(normalized, _ONE_SHORT_WORD))
        bare = pc.ascii_ltrim(normalized, " ")
        usual, others = np.flatnonzero(is_usual), np.flatnonzero(~is_usual)
        usual = usual[np.argsort(-pc.utf8_length(bare).to_numpy()[usual])]
        parts = [
            self._encode(bare.take(usual[start : start + _WORDS_AT_ONCE]).to_pylist())
            for start in range(0, len(usual), _WORDS_AT_ONCE)
        ]
        ids = Sequences.concatenate([*parts, self._otherwise(words.take(others))])
        return ids.take(np.argsort(np.concatenate([usual, others])))

    def _encode(self, words: list[str]) -> Sequences:
        """Runs a Viterbi search on all the words in step. They come longest first."""
        code_points, lengths, word_ends = to_code_points([f"▁{word}" for word in words])
        word_starts, substrings = word_ends - lengths, Substrings(code_points)
        # These are of the best way to spell a word up to a position.
        best = np.zeros(len(code_points))
        last_ids, last_starts = np.zeros(len(best), np.int32), np.zeros(len(best), np.int64)
        for step in range(1, lengths[0] + 1):
            ends = word_starts[lengths >= step] + step
            # The tables are [pieces that end here, words]. The longest is first, and wins a tie.
            starts = ends - np.arange(min(step, self._longest_piece), 0, -1)[:, None]
            known, places = self._pieces.find(substrings.hashes(starts, ends).ravel())
            ids, scores = np.full(starts.shape, self._unknown), np.full(starts.shape, -np.inf)
            scores[-1] = self._unknown_score
            ids.put(known, self._ids[places])
            scores.put(known, self._scores[self._ids[places]])
            scores += best.take(starts)
            chosen = scores.argmax(axis=0), np.arange(len(ends))
            best[ends], last_ids[ends], last_starts[ends] = (
                x[chosen] for x in (scores, ids, starts)
            )

        is_cut, ends = np.zeros(len(best), bool), word_ends
        while len(ends):
            is_cut[ends] = True
            ends = last_starts[ends]
            ends = ends[code_points[ends] != ord("▁")]
        cuts = np.flatnonzero(is_cut)
        # A run of unknown characters is one token.
        is_unknown = is_cut & (last_ids == self._unknown)
        cuts = cuts[~(is_unknown[cuts] & is_unknown[last_starts[cuts]])]
        return Sequences(last_ids[cuts], np.searchsorted(cuts, np.append(word_starts, len(best))))
