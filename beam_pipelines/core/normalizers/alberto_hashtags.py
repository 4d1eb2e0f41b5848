"""ekphrasis' hashtag segmentation, a bigram Viterbi search, for thousands of hashtags at once.

It sums the same floats from the right and breaks ties alike, so it finds the same words.
"""

from collections.abc import Sequence
from math import log10
from typing import NamedTuple

import numpy as np

from .lexicon import Lexicon
from .word_search import (
    LexiconIndex,
    from_code_points,
    longest_first,
    prepend_letters,
    to_code_points,
)

_MAX_WORD_LENGTH = 20

# Several numbers are packed into one int64, which sorts faster than their columns would.
_ID_BITS, _LENGTH_BITS = 32, _MAX_WORD_LENGTH.bit_length()
_ID_MASK, _LENGTH_MASK = (1 << _ID_BITS) - 1, (1 << _LENGTH_BITS) - 1


class _Lattice:
    """Numbers every position in some hashtags, which must come longest first.

    Positions are ordered by how many letters remain after them, and then by hashtag. Those with `n`
    letters remaining are `bounds[n]` to `bounds[n + 1]`, and belong to the first few hashtags.
    """

    def __init__(self, tags: Sequence[str]) -> None:
        self._code_points, lengths, self._ends = to_code_points(tags)
        counts = np.bincount(lengths)[::-1].cumsum()[::-1]
        self.bounds = np.append(0, counts.cumsum())
        # These four have a value for each position.
        self.remaining = np.repeat(np.arange(len(counts)), counts)
        self.tags = np.arange(len(self.remaining)) - self.bounds[self.remaining]
        self.letters = self._code_points[self._ends[self.tags] - self.remaining].astype(np.uint64)
        self.next_positions = self.bounds[self.remaining - 1] + self.tags
        self.first_positions = self.bounds[lengths] + np.arange(len(tags))  # [hashtags]

    def advance(self, positions: np.ndarray, letters: np.ndarray) -> np.ndarray:
        """Returns the positions that lie so many letters further on in the same hashtags."""
        return self.bounds[self.remaining[positions] - letters] + self.tags[positions]

    def with_spaces(self, cuts: np.ndarray) -> list[str]:
        """Returns the hashtags, with a space at each of the positions in `cuts`."""
        indices = self._ends[self.tags[cuts]] - self.remaining[cuts]
        return from_code_points(np.insert(self._code_points, indices, ord(" ")))


class _WordMatches(NamedTuple):
    """Every occurrence of a lexicon word in a lattice, ordered by start and then by length."""

    starts: np.ndarray
    lengths: np.ndarray
    ends: np.ndarray
    ids: np.ndarray  # These are indices into the lexicon's words.


class _BigramMatches(NamedTuple):
    """Every occurrence of a lexicon bigram, ordered by the position between its two words."""

    firsts: np.ndarray  # These two are indices into the word matches.
    seconds: np.ndarray
    scores: np.ndarray


class HashtagSegmenter:
    """Splits lower-case hashtags into their likeliest words. Scores are log10 probabilities."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._index = index = LexiconIndex(lexicon)
        total = float(lexicon.total)
        self._word_scores = index.map_words(lambda count: log10(count / total))
        unknown = [log10(10.0 / (total * 10**n)) for n in range(1, _MAX_WORD_LENGTH + 1)]
        self._unknown_scores = np.array(unknown)[:, None]  # [length - 1, 1]
        self._bigram_scores = index.map_bigrams(lambda count, of_first: log10(count / of_first))
        self._starts_bigram = np.bincount(index.firsts, minlength=len(lexicon.words)) > 0
        self._ends_bigram = np.bincount(index.seconds, minlength=len(lexicon.words)) > 0

    def __call__(self, tags: Sequence[str]) -> list[str]:
        """Returns each hashtag, given without its `#`, with spaces between its words."""
        return longest_first(self._segment, tags)

    def _segment(self, tags: list[str]) -> list[str]:
        lattice = _Lattice(tags)
        words = self._match_words(lattice)
        lengths, next_lengths = self._search(lattice, words, self._match_bigrams(lattice, words))
        return lattice.with_spaces(_trace_cuts(lattice, words, lengths, next_lengths))

    def _search(
        self, lattice: _Lattice, words: _WordMatches, bigrams: _BigramMatches
    ) -> tuple[np.ndarray, np.ndarray]:
        """Runs Viterbi from the ends of the hashtags, and returns two arrays of word lengths.

        The first has, for each position, the length of the best word to start there if the word
        before starts no bigram. The second has, for each word match that does start a bigram, the
        length of the best word to follow it, and 0 for the other matches.
        """
        # A leader is a word match that starts a bigram. They come in the order of their ends.
        is_new = np.diff(bigrams.firsts, prepend=-1) != 0
        leaders, leader_of_bigram = bigrams.firsts[is_new], is_new.cumsum() - 1
        word_bounds, leader_bounds, bigram_bounds = (
            np.searchsorted(positions, lattice.bounds).tolist()
            for positions in (words.starts, words.ends[leaders], words.ends[bigrams.firsts])
        )
        scores, tags = self._word_scores[words.ids], lattice.tags[words.starts]

        # `best` is the best score of all that follows a position, and `rest` of all that follows
        # a word match.
        best = np.zeros((len(lattice.bounds) - 1, lattice.bounds[1]))  # [remaining, hashtags]
        rest = np.zeros(len(scores))
        lengths = np.zeros(lattice.bounds[-1], np.int64)
        next_lengths = np.zeros(len(scores), np.int64)
        for remaining in range(1, len(best)):
            width = min(remaining, _MAX_WORD_LENGTH)
            start, end = lattice.bounds[remaining : remaining + 2]
            # [width, hashtags]: the score from here on, for each first word, the longest first.
            after_unknown = best[remaining - width : remaining, : end - start]
            totals = self._unknown_scores[:width][::-1] + after_unknown
            starting = slice(*word_bounds[remaining : remaining + 2])
            without_bigram = best[remaining - words.lengths[starting], tags[starting]]
            rest[starting] = np.where(next_lengths[starting], rest[starting], without_bigram)
            rows = width - words.lengths[starting]
            totals[rows, tags[starting]] = scores[starting] + rest[starting]
            best[remaining, : end - start] = totals.max(axis=0)
            lengths[start:end] = width - totals.argmax(axis=0)

            # [width, leaders]: the same after each leader that ends here, with its bigrams' scores.
            ending = slice(*leader_bounds[remaining : remaining + 2])
            joined = slice(*bigram_bounds[remaining : remaining + 2])
            after_leader = totals.take(tags[leaders[ending]], axis=1)
            seconds = bigrams.seconds[joined]
            cells = width - words.lengths[seconds], leader_of_bigram[joined] - ending.start
            after_leader[cells] = bigrams.scores[joined] + rest[seconds]
            rest[leaders[ending]] = after_leader.max(axis=0)
            next_lengths[leaders[ending]] = width - after_leader.argmax(axis=0)
        return lengths, next_lengths

    def _match_words(self, lattice: _Lattice) -> _WordMatches:
        hashes, matches = np.zeros(lattice.bounds[-1], np.uint64), []
        for length in range(1, min(_MAX_WORD_LENGTH, len(lattice.bounds) - 2) + 1):
            first = lattice.bounds[length]
            shorter = hashes.take(lattice.next_positions[first:])
            hashes[first:] = prepend_letters(lattice.letters[first:], shorter)
            positions, ids = self._index.words.find(hashes[first:])
            matches.append(((positions + first) << _LENGTH_BITS | length) << _ID_BITS | ids)
        packed = np.sort(np.concatenate(matches))
        starts = packed >> (_LENGTH_BITS + _ID_BITS)
        lengths = (packed >> _ID_BITS) & _LENGTH_MASK
        return _WordMatches(starts, lengths, lattice.advance(starts, lengths), packed & _ID_MASK)

    def _match_bigrams(self, lattice: _Lattice, words: _WordMatches) -> _BigramMatches:
        firsts = np.flatnonzero(self._starts_bigram[words.ids])
        firsts = np.sort(words.ends[firsts] << _ID_BITS | firsts) & _ID_MASK  # Now by their ends.
        seconds = np.flatnonzero(self._ends_bigram[words.ids])

        # Each first word is paired with every second word that starts where it ends.
        starting = np.bincount(words.starts[seconds], minlength=lattice.bounds[-1])  # [positions]
        joints = words.ends[firsts]
        pair_counts = starting[joints]
        shifts = np.repeat(starting.cumsum()[joints] - pair_counts.cumsum(), pair_counts)
        seconds = seconds[np.arange(len(shifts)) + shifts]
        firsts = np.repeat(firsts, pair_counts)

        known, ids = self._index.find_bigrams(words.ids[firsts], words.ids[seconds])
        return _BigramMatches(firsts[known], seconds[known], self._bigram_scores[ids])


def _trace_cuts(
    lattice: _Lattice, words: _WordMatches, lengths: np.ndarray, next_lengths: np.ndarray
) -> np.ndarray:
    """Follows the best words from the start of each hashtag, and returns the positions between."""
    # A key finds the word match, if any, of a start and a length. The last one matches nothing.
    keys = np.append(words.starts * _MAX_WORD_LENGTH + words.lengths, np.iinfo(np.int64).max)
    next_lengths = np.append(next_lengths, 0)
    positions, cuts = lattice.first_positions, []
    steps = lengths[positions]
    while len(positions):
        wanted = positions * _MAX_WORD_LENGTH + steps
        matches = np.searchsorted(keys, wanted)
        by_bigram = np.where(keys[matches] == wanted, next_lengths[matches], 0)
        positions = lattice.advance(positions, steps)
        steps = np.where(by_bigram, by_bigram, lengths[positions])
        positions, steps = positions[steps > 0], steps[steps > 0]
        cuts.append(positions)
    return np.concatenate(cuts)
