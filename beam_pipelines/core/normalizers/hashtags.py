"""Splits a hashtag into its likeliest words, taking the author's capitals as evidence."""

import re
import unicodedata
from itertools import accumulate, pairwise
from math import inf, log10

from .lexicon import Lexicon, Margins
from .scripts import lower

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

_match_digits = re.compile(r"\d+").match


def split_hashtag(tag: str, lexicon: Lexicon, language: str) -> list[str]:
    """Returns the words of `tag`, which has no `#`, in their own letter case."""
    return [word for part in tag.split("_") if part for word in _split(part, lexicon, language)]


def has_inner_capitals(tag: str) -> bool:
    return not tag.isupper() and any(map(str.isupper, tag[1:]))


def _split(tag: str, lexicon: Lexicon, language: str) -> list[str]:
    """Finds the cheapest split of a tag without underscores, by a Viterbi search."""
    lowered = lower(tag.replace("Σ", "σ"), language)  # It has the same length, even with İ.
    spelling = tag if has_inner_capitals(tag) else lexicon.spellings.get(lowered, tag)
    if len(spelling) != len(tag):
        spelling = tag
    hints = _hints(spelling)
    if tag.isalpha() and not (lexicon.words or any(hints)):  # Nothing speaks for a cut.
        return [tag]
    cut_costs = _cut_costs(spelling, hints)

    # best[i] is the cheapest split of tag[:i], as its cost and the start of its last word.
    best = [(0.0, 0)] + [(inf, 0)] * len(tag)
    unknown = (inf, 0)  # This is the same, for a split whose last word is unknown and may go on.
    unsplit_cost = _UNKNOWN_WORD_COST
    counts, word_costs, letter_costs = lexicon.words, lexicon.word_costs, lexicon.letter_costs
    hints_up_to = list(accumulate(hints))
    for start in range(len(tag)):
        so_far = best[start][0] + cut_costs[start]
        continued = (unknown[0] + hints[start] * _IGNORED_HINT_COST, unknown[1])
        cost, unknown_start = min(continued, (so_far + _UNKNOWN_WORD_COST, start))
        trigram = lowered[max(0, start - 2) : start + 1]
        letter_cost = _UNKNOWN_LETTER_WEIGHT * letter_costs[trigram]
        unknown = (cost + letter_cost, unknown_start)
        unsplit_cost += letter_cost
        best[start + 1] = min(best[start + 1], unknown)

        previous = lowered[best[start][1] : start]
        followers = lexicon.followers.get(previous, {})
        ahead = lowered[start : start + _MAX_WORD_LENGTH]
        for word in filter(counts.__contains__, accumulate(ahead)):
            end, cost = start + len(word), word_costs.get(word) or _known_word_cost(word, lexicon)
            hint_cost = _IGNORED_HINT_COST_IF_COMMON if cost < _COMMON_BELOW else _IGNORED_HINT_COST
            if word in followers:
                cost = min(cost, log10(counts[previous] / followers[word]))
            cost += so_far + hint_cost * (hints_up_to[end - 1] - hints_up_to[start])
            if cost < best[end][0]:
                best[end] = cost, start
        if number := _match_digits(ahead):
            end = start + number.end()
            best[end] = min(best[end], (so_far + _NUMBER_COST, start))

    cuts = [len(tag)]
    while cuts[-1]:
        cuts.append(best[cuts[-1]][1])
    words = [tag[start:end] for start, end in pairwise(reversed(cuts))]
    margin = 0.0 if any(hints) else _margin(words, lexicon.margins)
    if margin and lowered in counts:
        unsplit_cost = min(unsplit_cost, _known_word_cost(lowered, lexicon))
    return [tag] if margin and unsplit_cost - best[-1][0] < margin else words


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


def _known_word_cost(word: str, lexicon: Lexicon) -> float:
    cost = log10(lexicon.total / lexicon.words[word])
    if cost > _RARE_ABOVE:
        cost += _RARITY_WEIGHT * (cost - _RARE_ABOVE)
    if len(word) <= 2 and cost > _FRAGMENT_ABOVE:
        cost += _FRAGMENT_COST
    lexicon.word_costs[word] = cost
    return cost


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
    """Returns the cost of starting a word at each position in `tag`."""
    unhinted = _UNHINTED_CUT_COST if has_inner_capitals(tag) else 0.0
    if tag.isalpha():  # It has no accent of its own and no number, to be kept whole.
        return [0.0, *(0.0 if hint else unhinted for hint in hints[1:-1])]
    costs = [0.0]
    for i in range(1, len(tag)):
        if unicodedata.category(tag[i]).startswith("M") or tag[i - 1 : i + 1].isdigit():
            costs.append(_LAST_RESORT_CUT_COST)
        else:
            costs.append(0.0 if hints[i] else unhinted)
    return costs
