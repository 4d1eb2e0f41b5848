"""Finds a lexicon's words and bigrams inside thousands of hashtags at once, by their hashes."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import TypeVar

import numpy as np

from .lexicon import Lexicon

ValueT = TypeVar("ValueT")

WORD_END = ord("\n")

_LETTERS_PER_BATCH = 50_000
# Multiplying by 2^64 divided by the golden ratio spreads a value over a hash's top bits.
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15


def to_code_points(words: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns all code points with WORD_END after each word, the words' lengths, and their ends."""
    code_points = np.frombuffer("\n".join([*words, ""]).encode("utf-32-le"), "<u4")
    ends = np.flatnonzero(code_points == WORD_END)
    return code_points, np.diff(ends, prepend=-1) - 1, ends


def from_code_points(code_points: np.ndarray) -> list[str]:
    return code_points.tobytes().decode("utf-32-le").split("\n")[:-1]


def longest_first(work: Callable[[list[str]], list[ValueT]], tags: Sequence[str]) -> list[ValueT]:
    """Returns the result of `work` for each tag. It gets them in batches, sorted by length."""
    ordered, results = sorted(tags, key=len, reverse=True), []
    start = letters = 0
    for end, tag in enumerate(ordered, 1):
        letters += len(tag)
        if letters > _LETTERS_PER_BATCH or end == len(ordered):
            results += work(ordered[start:end])
            start, letters = end, 0
    return list(map(dict(zip(ordered, results, strict=True)).__getitem__, tags))


class Substrings:
    """Hashes any runs of some code points, at a cost that does not depend on their lengths."""

    def __init__(self, code_points: np.ndarray) -> None:
        # A hash is a polynomial in the multiplier. Its inverse moves a run to the first position.
        powers, self._inverse_powers = (
            np.full(len(code_points) + 1, pow(_HASH_MULTIPLIER, sign, 2**64), np.uint64).cumprod()
            for sign in (1, -1)
        )
        self._sums = np.zeros(len(powers), np.uint64)
        np.cumsum(code_points * powers[1:], out=self._sums[1:])

    def hashes(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return (self._sums.take(ends) - self._sums.take(starts)) * self._inverse_powers.take(starts)


def prepend_letters(letters: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Returns the hashes of words that have grown by a letter at the front."""
    return (hashes + letters) * np.uint64(_HASH_MULTIPLIER)


class HashIndex:
    """Looks up many hashes at once in a fixed list of them."""

    _FILTER_BITS = 3

    def __init__(self, hashes: np.ndarray) -> None:
        self._order = np.argsort(hashes)
        self._sorted = np.append(hashes[self._order], ~np.uint64(0))
        # A hash's top bits say where to start looking, which beats a binary search. Most hashes
        # are not there, and a table over a few more bits tells so at the first look.
        bits = len(hashes).bit_length()
        self._bucket_shift = 64 - bits
        self._filter_shift = 64 - bits - self._FILTER_BITS
        counts = np.bincount((hashes >> self._bucket_shift).view(np.int64), minlength=1 << bits)
        self._bucket_starts = (counts.cumsum() - counts).astype(np.int32)
        self._filter = np.zeros(1 << (bits + self._FILTER_BITS), bool)
        self._filter[hashes >> self._filter_shift] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of those `hashes` that are in the list, and where they are in it."""
        likely = np.flatnonzero(self._filter.take((hashes >> self._filter_shift).view(np.int64)))
        hashes = hashes[likely]
        slots = self._bucket_starts.take((hashes >> self._bucket_shift).view(np.int64))
        behind = np.flatnonzero(self._sorted.take(slots) < hashes)
        while len(behind):
            slots[behind] += 1
            behind = behind[self._sorted.take(slots[behind]) < hashes[behind]]
        is_found = self._sorted.take(slots) == hashes
        return likely[is_found], self._order.take(slots[is_found])


class LexiconIndex:
    """A lexicon as arrays. An id is the place of a word or a bigram in them."""

    def __init__(self, lexicon: Lexicon) -> None:
        self.words = HashIndex(hash_words(list(lexicon.words)))
        self._counts = np.fromiter(lexicon.words.values(), np.int64, len(lexicon.words))
        first_words, second_words, counts = lexicon.bigrams
        firsts, seconds = np.full((2, len(counts)), -1)
        for ids, words in (firsts, first_words), (seconds, second_words):
            known, known_ids = self.words.find(hash_words(words))
            ids[known] = known_ids
        is_known = (firsts >= 0) & (seconds >= 0)
        self.firsts, self.seconds = firsts[is_known], seconds[is_known]
        self._bigrams = HashIndex(_hash_pairs(self.firsts, self.seconds))
        self._bigram_counts = list(compress(counts, is_known.tolist()))

    def find_bigrams(
        self, firsts: np.ndarray, seconds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of the pairs of word ids that are bigrams, and those bigrams' ids."""
        return self._bigrams.find(_hash_pairs(firsts, seconds))

    def map_words(self, score: Callable[[int], float]) -> np.ndarray:
        """Returns the score of each word's count. NumPy's logarithms differ between processors."""
        distinct, inverse = np.unique(self._counts, return_inverse=True)
        return np.fromiter(map(score, distinct.tolist()), float)[inverse]

    def map_bigrams(self, score: Callable[[int, int], float]) -> np.ndarray:
        """Returns the score of each bigram, from its count and that of its first word."""
        first_counts = self._counts[self.firsts].tolist()
        return np.fromiter(map(score, self._bigram_counts, first_counts), float)


def hash_words(words: Sequence[str]) -> np.ndarray:
    code_points, lengths, ends = to_code_points(words)
    return Substrings(code_points).hashes(ends - lengths, ends)


def _hash_pairs(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    return (firsts.astype(np.int64) << 32 | seconds).view(np.uint64) * np.uint64(_HASH_MULTIPLIER)
