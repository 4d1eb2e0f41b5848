"""ekphrasis' hashtag segmentation, a bigram Viterbi, for thousands of hashtags at once.

It sums the same floats from the right and breaks ties alike, so it finds the same words.
"""

from collections.abc import Sequence
from math import log10
from typing import NamedTuple

import numpy as np

from beam_pipelines.core.base.hashing import mix
from beam_pipelines.core.base.sequences import ranges
from beam_pipelines.core.normalizers.code_points import spell, unspell
from beam_pipelines.core.normalizers.lexicon import Lexicon

_LONGEST = 20  # Letters in a word.
_LETTERS_AT_ONCE = 50_000


class _Index:
    """Finds where hashes stand in a list of them."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._places = np.argsort(hashes)
        self._sorted = np.append(hashes[self._places], ~np.uint64(0))
        # A hash's top bits say where to start looking, which beats a binary search. Most hashes
        # are not there, and a few more bits tell so at the first look.
        bits = len(hashes).bit_length()
        self._shift, self._finer_shift = 64 - bits, 64 - bits - 3
        counts = np.bincount((hashes >> self._shift).view(np.int64), minlength=1 << bits)
        self._starts = (counts.cumsum() - counts).astype(np.int32)
        self._may_hold = np.zeros(8 << bits, bool)
        self._may_hold[hashes >> self._finer_shift] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of `hashes` are in the list, and where."""
        likely = np.flatnonzero(self._may_hold.take((hashes >> self._finer_shift).view(np.int64)))
        hashes = hashes[likely]
        at = self._starts.take((hashes >> self._shift).view(np.int64))
        behind = np.flatnonzero(self._sorted.take(at) < hashes)
        while len(behind):
            at[behind] += 1
            behind = behind[self._sorted.take(at[behind]) < hashes[behind]]
        is_found = self._sorted.take(at) == hashes
        return likely[is_found], self._places.take(at[is_found])


class _Grid:
    """The places in some tags, which come longest first, by the letters left and then by tag.

    The places with `n` letters left are `bounds[n]` to `bounds[n + 1]`: those of the first tags.
    """

    def __init__(self, tags: Sequence[str]) -> None:
        self._text, sizes, self._ends = spell(tags)
        counts = np.bincount(sizes)[::-1].cumsum()[::-1]
        self.bounds = np.append(0, counts.cumsum())
        self.left = np.repeat(np.arange(len(counts)), counts)
        self.tags = np.arange(len(self.left)) - self.bounds[self.left]
        self.letters = self._text[self._ends[self.tags] - self.left].astype(np.uint64)
        self.following = self.bounds[self.left - 1] + self.tags
        self.openings = self.bounds[sizes] + np.arange(len(tags))

    def spaced(self, cuts: np.ndarray) -> list[str]:
        """The tags, with a space at each of these places."""
        places = self._ends[self.tags[cuts]] - self.left[cuts]
        return unspell(np.insert(self._text, places, ord(" ")))


class _Words(NamedTuple):
    """Where the lexicon's words stand in a grid."""

    starts: np.ndarray
    lengths: np.ndarray
    ends: np.ndarray
    ids: np.ndarray


class Segmenter:
    def __init__(self, lexicon: Lexicon) -> None:
        counts, total = lexicon.words, float(lexicon.total)
        self._words = _Index(_hash_words(list(counts)))
        distinct, uses = np.unique(np.fromiter(counts.values(), float), return_inverse=True)
        self._word_scores = np.array([log10(count / total) for count in distinct.tolist()])[uses]
        unknown = [log10(10.0 / (total * 10**n)) for n in range(1, _LONGEST + 1)]
        self._unknown_scores = np.array(unknown)[:, None]
        bigrams = [
            (first, second, log10(count / counts[first]))
            for first, followers in lexicon.followers.items()
            for second, count in followers.items()
            if max(len(first), len(second)) <= _LONGEST
        ]
        _, firsts = self._words.find(_hash_words([first for first, _, _ in bigrams]))
        _, seconds = self._words.find(_hash_words([second for _, second, _ in bigrams]))
        self._bigrams = _Index(_pairs(firsts, seconds))
        self._bigram_scores = np.array([score for _, _, score in bigrams])
        self._may_lead = np.bincount(firsts, minlength=len(counts)) > 0
        self._may_follow = np.bincount(seconds, minlength=len(counts)) > 0

    def __call__(self, tags: Sequence[str]) -> dict[str, str]:
        """Each tag, with spaces between its words."""
        tags, spaced = sorted(tags, key=len, reverse=True), []
        first = letters = 0
        for end, tag in enumerate(tags, 1):
            letters += len(tag)
            if letters > _LETTERS_AT_ONCE or end == len(tags):
                spaced += self._segment(_Grid(tags[first:end]))
                first, letters = end, 0
        return dict(zip(tags, spaced, strict=True))

    def _segment(self, grid: _Grid) -> list[str]:
        words = self._known_words(grid)
        leaders, followers, bigram_scores = self._known_pairs(words, grid)
        # Words that lead a known pair, in the order of their ends, and each pair's among them.
        is_new = np.diff(leaders, prepend=-1) != 0
        leading, leader_of = leaders[is_new], is_new.cumsum() - 1
        word_bounds, leading_bounds, pair_bounds = (
            np.searchsorted(places, grid.bounds).tolist()
            for places in (words.starts, words.ends[leading], words.ends[leaders])
        )
        scores, tags = self._word_scores[words.ids], grid.tags[words.starts]

        # The best score of all that follows, and the length of the first word in that. `best` and
        # `lengths` are for a place, after a word that leads no pair there; the others for a word.
        best = np.zeros((len(grid.bounds) - 1, grid.bounds[1]))  # [letters left, tags]
        lengths = np.zeros(grid.bounds[-1], np.int64)
        rest, next_lengths = np.zeros(len(scores)), np.zeros(len(scores), np.int64)
        for left in range(1, len(best)):
            width, (first, end) = min(left, _LONGEST), grid.bounds[left : left + 2]
            # [width, tags]: from this place on, for each length of the first word, longest first.
            totals = self._unknown_scores[:width][::-1] + best[left - width : left, : end - first]
            own = slice(*word_bounds[left : left + 2])
            usual = best[left - words.lengths[own], tags[own]]
            rest[own] = np.where(next_lengths[own], rest[own], usual)
            totals[width - words.lengths[own], tags[own]] = scores[own] + rest[own]
            best[left, : end - first] = totals.max(axis=0)
            lengths[first:end] = width - totals.argmax(axis=0)

            before, pairs = (slice(*x[left : left + 2]) for x in (leading_bounds, pair_bounds))
            after, seconds = totals.take(tags[leading[before]], axis=1), followers[pairs]
            cells = width - words.lengths[seconds], leader_of[pairs] - before.start
            after[cells] = bigram_scores[pairs] + rest[seconds]
            rest[leading[before]] = after.max(axis=0)
            next_lengths[leading[before]] = width - after.argmax(axis=0)

        keys = np.append(words.starts * _LONGEST + words.lengths, np.iinfo(np.int64).max)
        places, next_lengths = grid.openings, np.append(next_lengths, 0)
        steps, cuts = lengths[places], []
        while len(places):
            found = np.searchsorted(keys, key := places * _LONGEST + steps)
            after_pair = np.where(keys[found] == key, next_lengths[found], 0)
            places = grid.bounds[grid.left[places] - steps] + grid.tags[places]
            steps = np.where(after_pair, after_pair, lengths[places])
            places, steps = places[steps > 0], steps[steps > 0]
            cuts.append(places)
        return grid.spaced(np.concatenate(cuts))

    def _known_words(self, grid: _Grid) -> _Words:
        """In the order of their starts, then of their lengths."""
        hashes, found = np.zeros(grid.bounds[-1], np.uint64), []
        for length in range(1, min(_LONGEST, len(grid.bounds) - 2) + 1):
            first = grid.bounds[length]
            hashes[first:] = mix(hashes.take(grid.following[first:]) + grid.letters[first:])
            places, ids = self._words.find(hashes[first:])
            found.append((places + first) << 37 | length << 32 | ids)
        rows = np.sort(np.concatenate(found))
        starts, lengths = rows >> 37, rows >> 32 & 31
        ends = grid.bounds[grid.left[starts] - lengths] + grid.tags[starts]
        return _Words(starts, lengths, ends, rows & 0xFFFFFFFF)

    def _known_pairs(self, words: _Words, grid: _Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The two words of each bigram, and its score. In the order of the places between them."""
        leaders = np.flatnonzero(self._may_lead[words.ids])
        leaders = np.sort(words.ends[leaders] << 32 | leaders) & 0xFFFFFFFF
        followers = np.flatnonzero(self._may_follow[words.ids])
        counts = np.bincount(words.starts[followers], minlength=grid.bounds[-1])
        joints = words.ends[leaders]
        followers = followers[ranges((counts.cumsum() - counts)[joints], counts[joints])]
        leaders = np.repeat(leaders, counts[joints])
        known, bigrams = self._bigrams.find(_pairs(words.ids[leaders], words.ids[followers]))
        return leaders[known], followers[known], self._bigram_scores[bigrams]


def _hash_words(words: Sequence[str]) -> np.ndarray:
    """From the last letter to the first."""
    letters, sizes, ends = spell(words)
    hashes, longer = np.zeros(len(words), np.uint64), np.arange(len(words))
    for length in range(1, _LONGEST + 2):  # One more, so that a longer word matches nothing.
        longer = longer[sizes[longer] >= length]
        hashes[longer] = mix(hashes[longer] + letters[ends[longer] - length])
    return hashes


def _pairs(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    return mix((firsts.astype(np.int64) << 32 | seconds).view(np.uint64))
