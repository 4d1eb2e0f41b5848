"""Splits a hashtag into its likeliest words, taking the author's capitals as evidence."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain, islice
from math import log10
from typing import NamedTuple

import numpy as np

from .lexicon import Lexicon, Margins
from .scripts import lower
from .word_search import LexiconIndex, Substrings, longest_first, to_code_points

# A cost is a negative log10 probability. Those in the first group were tuned on lower-cased
# hashtags whose authors had marked the words with capitals.
_UNKNOWN_WORD_COST = 3.5
_UNKNOWN_LETTER_WEIGHT = 0.7
# A rare entry of a word list is often two words run together, so it is made dearer still.
_RARE_ABOVE, _RARITY_WEIGHT = 6.0, 0.6
# A rare entry of one or two letters is often the stub of an unknown word.
_FRAGMENT_ABOVE, _FRAGMENT_COST = 3.0, 3.5

_NUMBER_COST = 2.5
# A hint is a capital or a digit that suggests a new word. A word pays for running across one, but
# pays less if it is as common as YouTube.
_IGNORED_HINT_COST = 5.0
_COMMON_BELOW, _IGNORED_HINT_COST_IF_COMMON = 5.3, 1.0
_UNHINTED_CUT_COST = 2.5  # This is for a cut where an author who capitalizes words made none.
_LAST_RESORT_CUT_COST = 100.0  # This is for a cut inside an accented letter or a number.
_MAX_WORD_LENGTH = 24

_DIGITS = re.compile(r"\d+")
_NO_WORD = -1


class _Candidates(NamedTuple):
    """The known words and the numbers in some hashtags, by how far into its hashtag each ends."""

    starts: np.ndarray
    ends: np.ndarray
    ids: np.ndarray  # A number has _NO_WORD.
    costs: np.ndarray
    hint_costs: np.ndarray  # This is for the hints that each runs across.


class _Letters:
    """Some hashtags in a row, longest first, with an array for all that is known of a position."""

    def __init__(self, lowered: list[str], spellings: list[str]) -> None:
        self.text = "\n".join([*lowered, ""])
        code_points, self.lengths, self.ends = to_code_points(lowered)
        self.starts = self.ends - self.lengths
        self.substrings = Substrings(code_points)
        hints = list(map(_hints, spellings))
        self.hints = np.fromiter(chain.from_iterable(hints), bool)
        self.has_hints = np.logical_or.reduceat(self.hints, self.starts)  # [hashtags]
        self.cut_costs = np.fromiter(chain.from_iterable(map(_cut_costs, spellings, hints)), float)
        # This many letters of the same hashtag come before a position.
        self.depths = np.arange(len(code_points)) - np.repeat(self.starts, self.lengths + 1)


class HashtagSplitter:
    """Splits thousands of hashtags at once. They take each step of a Viterbi search together."""

    def __init__(self, lexicon: Lexicon, language: str) -> None:
        self._lexicon, self._language = lexicon, language
        self._index = LexiconIndex(lexicon)
        self._word_costs = self._index.map_words(lambda count: log10(lexicon.total / count))
        self._bigram_costs = self._index.map_bigrams(lambda count, first: log10(first / count))

    def __call__(self, tags: Sequence[str]) -> list[str]:
        """Returns each tag, which has no `#`, with spaces between its words and in its own case."""
        parts = [list(filter(None, tag.split("_"))) for tag in tags]
        splits = iter(longest_first(self._split, list(chain.from_iterable(parts))))
        return [" ".join(islice(splits, len(each))) for each in parts]

    def _split(self, tags: list[str]) -> list[str]:
        """Splits tags that have no underscores, and that come longest first."""
        # Each keeps its length, even with İ.
        lowered = lower("\n".join(tags).replace("Σ", "σ"), self._language).split("\n")
        letters = _Letters(lowered, list(map(self._spelling, tags, lowered)))
        costs, word_starts, whole_costs = self._search(letters)
        known, ids = self._index.words.find(letters.substrings.hashes(letters.starts, letters.ends))
        whole_costs[known] = np.minimum(
            whole_costs[known], self._known_word_costs(ids, letters.lengths[known])
        )
        gains = (whole_costs - costs[letters.ends]).tolist()
        word_lengths, splits = (np.arange(len(costs)) - word_starts).tolist(), []
        for tag, start, has_hints, gain in zip(
            tags, letters.starts.tolist(), letters.has_hints.tolist(), gains, strict=True
        ):
            words, end = list[str](), len(tag)
            while end:
                words.insert(0, tag[end - word_lengths[start + end] : end])
                end -= len(words[0])
            margin = 0.0 if has_hints else _margin(words, self._lexicon.margins)
            has_no_evidence = tag.isalpha() and not (self._lexicon.words or has_hints)
            splits.append(tag if has_no_evidence or (margin and gain < margin) else " ".join(words))
        return splits

    def _spelling(self, tag: str, lowered: str) -> str:
        """Returns the tag with its author's capitals, or else with those that others give it."""
        spelling = tag if has_inner_capitals(tag) else self._lexicon.spellings.get(lowered, tag)
        return spelling if len(spelling) == len(tag) else tag

    def _search(self, letters: _Letters) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the cost of the cheapest split up to each position, and its last word's start.

        The third result is each hashtag's cost as one unknown word. Of equal costs, that of the
        longer last word is taken.
        """
        candidates, letter_costs = self._candidates(letters), self._letter_costs(letters)
        steps = np.arange(letters.lengths[0] + 2)
        bounds = np.searchsorted(letters.depths[candidates.ends], steps).tolist()
        unfinished = np.searchsorted(-letters.lengths, -steps, side="right").tolist()
        costs, word_starts = np.zeros(len(letters.text)), np.arange(len(letters.text))
        last_words = np.full(len(costs), _NO_WORD)
        # These two are the same for each hashtag's best split whose last word is unknown so far.
        unknown_costs, unknown_starts = np.full(len(letters.starts), np.inf), letters.starts
        whole_costs = np.full(len(letters.starts), _UNKNOWN_WORD_COST)
        for step in steps[1:-1].tolist():
            count = unfinished[step]
            ends = letters.starts[:count] + step
            last = ends - 1
            costs[last] += letters.cut_costs[last]  # From now on it only leads to further words.
            continued = unknown_costs[:count] + letters.hints[last] * _IGNORED_HINT_COST
            begun = costs[last] + _UNKNOWN_WORD_COST
            word_starts[ends] = np.where(begun < continued, last, unknown_starts[:count])
            costs[ends] = np.minimum(begun, continued) + letter_costs[last]
            unknown_costs, unknown_starts = costs[ends], word_starts[ends]
            whole_costs[:count] += letter_costs[last]

            words = _Candidates(*(each[bounds[step] : bounds[step + 1]] for each in candidates))
            joined, bigrams = self._index.find_bigrams(last_words[words.starts], words.ids)
            words.costs[joined] = np.minimum(words.costs[joined], self._bigram_costs[bigrams])
            totals = words.costs + (costs[words.starts] + words.hint_costs)
            np.minimum.at(costs, words.ends, totals)
            word_starts[ends] = np.where(costs[ends] < unknown_costs, ends, unknown_starts)
            is_best = totals == costs[words.ends]
            np.minimum.at(word_starts, words.ends[is_best], words.starts[is_best])
            known, ids = self._index.words.find(letters.substrings.hashes(word_starts[ends], ends))
            last_words[ends[known]] = ids
        return costs, word_starts, whole_costs

    def _candidates(self, letters: _Letters) -> _Candidates:
        lengths_by_end = np.minimum(letters.depths, _MAX_WORD_LENGTH)
        ends = np.repeat(np.arange(len(letters.text)), lengths_by_end)
        starts = ends - (np.repeat(lengths_by_end.cumsum(), lengths_by_end) - np.arange(len(ends)))
        known, ids = self._index.words.find(letters.substrings.hashes(starts, ends))
        starts, ends = starts[known], ends[known]
        costs = self._known_word_costs(ids, ends - starts)
        hints_up_to = letters.hints.cumsum()
        hint_costs = (hints_up_to[ends - 1] - hints_up_to[starts]) * np.where(
            costs < _COMMON_BELOW, _IGNORED_HINT_COST_IF_COMMON, _IGNORED_HINT_COST
        )
        numbers = [
            (start, min(run.end(), start + _MAX_WORD_LENGTH), _NO_WORD, _NUMBER_COST, 0.0)
            for run in _DIGITS.finditer(letters.text)
            for start in range(*run.span())
        ]
        columns = [starts, ends, ids, costs, hint_costs]
        if numbers:
            columns = list(map(np.append, columns, zip(*numbers, strict=True)))
        order = np.argsort(letters.depths[columns[1]].astype(np.uint16), kind="stable")
        return _Candidates(*(column[order] for column in columns))

    def _known_word_costs(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        costs = self._word_costs[ids]
        costs += _RARITY_WEIGHT * np.maximum(costs - _RARE_ABOVE, 0)
        return costs + _FRAGMENT_COST * ((lengths <= 2) & (costs > _FRAGMENT_ABOVE))

    def _letter_costs(self, letters: _Letters) -> np.ndarray:
        """Returns what each letter adds to an unknown word, given the two before it."""
        ends = np.arange(len(letters.text)) + 1
        starts = ends - 1 - np.minimum(letters.depths, 2)
        hashes = letters.substrings.hashes(starts, ends)
        _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        spans = map(slice, starts[first].tolist(), ends[first].tolist())
        costs = map(self._lexicon.letter_costs.__getitem__, map(letters.text.__getitem__, spans))
        return _UNKNOWN_LETTER_WEIGHT * np.fromiter(costs, float)[inverse]


def has_inner_capitals(tag: str) -> bool:
    return not tag.isupper() and any(map(str.isupper, tag[1:]))


def _margin(words: list[str], margins: Margins) -> float:
    """Returns how much cheaper than the whole tag its words must be, if it has no hints."""
    lengths = list(map(len, words))
    margin = 0.0
    if len(words) == 1 or sum(lengths) > margins.longest_tag:
        return margin
    if words[0].istitle():
        margin += margins.name
    if min(lengths) <= 2:
        margin += margins.short_word
    if lengths[-1] <= 2:
        margin += margins.short_ending
    return margin


def _hints(tag: str) -> list[bool]:
    """Returns, for each position in `tag` and its end, whether the spelling starts a word there."""
    hints = [False] * (len(tag) + 1)
    if tag.isalpha() and (tag[1:].islower() or tag.isupper()):  # Most tags are like this.
        return hints
    for i in range(1, len(tag)):
        before, here, after = tag[i - 1], tag[i], tag[i + 1 : i + 3]
        hints[i] = (
            before.isdigit() != here.isdigit()
            or (before.islower() and here.isupper())
            # This holds in NASAMission, but not in DVDs.
            or (before.isupper() and here.isupper() and len(after) == 2 and after.islower())
        )
    return hints


def _cut_costs(tag: str, hints: list[bool]) -> list[float]:
    """Returns the cost of starting a word at each position in `tag`, and 0 for its end."""
    unhinted = _UNHINTED_CUT_COST if has_inner_capitals(tag) else 0.0
    if tag.isalpha():  # It has no accent of its own and no number, to be kept whole.
        return [0.0, *(0.0 if hint else unhinted for hint in hints[1:-1]), 0.0]
    costs = [0.0]
    for i in range(1, len(tag)):
        if unicodedata.category(tag[i]).startswith("M") or tag[i - 1 : i + 1].isdigit():
            costs.append(_LAST_RESORT_CUT_COST)
        else:
            costs.append(0.0 if hints[i] else unhinted)
    return [*costs, 0.0]
