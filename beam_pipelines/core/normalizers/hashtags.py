"""Splits a hashtag into its likeliest words, taking the author's capitals as evidence."""

import re
import unicodedata
from itertools import accumulate, pairwise
from math import inf, log10

from beam_pipelines.core.normalizers import scripts
from beam_pipelines.core.normalizers.lexicon import Lexicon, Margins

# Costs are in powers of ten of probability. Those in the first group were tuned on lower-cased
# hashtags whose authors had marked the words with capitals.
_UNKNOWN_WORD, _UNKNOWN_LETTER = 3.5, 0.7
_RARE, _RARITY = 6.0, 0.6  # Rare entries of a word list are often two words run together.
_FRAGMENT, _COMMON_FRAGMENT = 3.5, 3.0  # And rare short ones, stubs of an unknown word.

_NUMBER = 2.5
_IGNORED_HINT = 5.0  # A word that runs across a capital or a digit ...
_COMMON, _IGNORED_HINT_IF_COMMON = 5.3, 1.0  # ... unless it is as common as YouTube.
_UNHINTED_CUT = 2.5  # A cut where an author who capitalizes words did not.
_LONGEST_WORD = 24

_DIGITS = re.compile(r"\d+").match


def split_hashtag(tag: str, lexicon: Lexicon, language: str) -> list[str]:
    """The words of `tag`, which has no `#`, in their own letter case."""
    return [word for part in tag.split("_") if part for word in _split(part, lexicon, language)]


def has_inner_capitals(tag: str) -> bool:
    return not tag.isupper() and any(map(str.isupper, tag[1:]))


def _split(tag: str, lexicon: Lexicon, language: str) -> list[str]:
    lower = scripts.lower(tag.replace("Σ", "σ"), language)  # Of the same length, even with İ.
    spelt = tag if has_inner_capitals(tag) else lexicon.spellings.get(lower, tag)
    if len(spelt) != len(tag):
        spelt = tag
    hints = _hints(spelt)
    cut_costs = _cut_costs(spelt, hints)

    # best[i] is the cheapest reading of tag[:i]: (cost, where its last word starts).
    best = [(0.0, 0)] + [(inf, 0)] * len(tag)
    unknown = (inf, 0)  # The same, for a reading that ends in an unknown word still growing.
    whole = _UNKNOWN_WORD  # The cost of not splitting.
    counts = lexicon.words
    for start in range(len(tag)):
        so_far = best[start][0] + cut_costs[start]
        cost, begun = min(
            (unknown[0] + hints[start] * _IGNORED_HINT, unknown[1]), (so_far + _UNKNOWN_WORD, start)
        )
        letter_cost = _UNKNOWN_LETTER * lexicon.letter_cost(lower[max(0, start - 2) : start + 1])
        unknown, whole = (cost + letter_cost, begun), whole + letter_cost
        best[start + 1] = min(best[start + 1], unknown)

        previous = lower[best[start][1] : start]
        after = lexicon.followers.get(previous, {})
        ahead = lower[start : start + _LONGEST_WORD]
        for word in filter(counts.__contains__, accumulate(ahead)):
            end, cost = start + len(word), _known_cost(word, lexicon)
            ignoring = _IGNORED_HINT_IF_COMMON if cost < _COMMON else _IGNORED_HINT
            if word in after:
                cost = min(cost, log10(counts[previous] / after[word]))
            cost += so_far + ignoring * sum(hints[start + 1 : end])
            if cost < best[end][0]:
                best[end] = cost, start
        if number := _DIGITS(ahead):
            end = start + number.end()
            best[end] = min(best[end], (so_far + _NUMBER, start))

    cuts = [len(tag)]
    while cuts[-1]:
        cuts.append(best[cuts[-1]][1])
    words = [tag[start:end] for start, end in pairwise(reversed(cuts))]
    margin = 0.0 if any(hints) else _margin(words, lexicon.margins)
    if margin and lower in counts:
        whole = min(whole, _known_cost(lower, lexicon))
    return [tag] if margin and whole - best[-1][0] < margin else words


def _margin(words: list[str], margins: Margins) -> float:
    """How much likelier than the whole tag its words must be, if no capital vouches for them."""
    lengths = list(map(len, words))
    if len(words) == 1 or sum(lengths) > margins.longest_tag:
        return 0.0
    return (
        margins.name * words[0].istitle()
        + margins.short_word * (min(lengths) <= 2)
        + margins.short_ending * (lengths[-1] <= 2)
    )


def _known_cost(word: str, lexicon: Lexicon) -> float:
    cost = log10(lexicon.total / lexicon.words[word])
    if cost > _RARE:
        cost += _RARITY * (cost - _RARE)
    return cost + _FRAGMENT * (len(word) <= 2 and cost > _COMMON_FRAGMENT)


def _hints(tag: str) -> list[bool]:
    """For each place in `tag`, and its end: does the spelling suggest that a word starts here?"""
    hints = [False] * (len(tag) + 1)
    for i in range(1, len(tag)):
        before, here, after = tag[i - 1], tag[i], tag[i + 1 : i + 3]
        hints[i] = (
            before.isdigit() != here.isdigit()
            or (before.islower() and here.isupper())
            # NASAMission, but not DVDs.
            or (before.isupper() and here.isupper() and len(after) == 2 and after.islower())
        )
    return hints


def _cut_costs(tag: str, hints: list[bool]) -> list[float]:
    unhinted = _UNHINTED_CUT if has_inner_capitals(tag) else 0.0
    costs = [0.0]
    for i in range(1, len(tag)):
        if unicodedata.category(tag[i]).startswith("M") or tag[i - 1 : i + 1].isdigit():
            costs.append(100.0)  # Only where nothing else fits: inside a letter or a number.
        else:
            costs.append(0.0 if hints[i] else unhinted)
    return costs
