"""Recognizes retweets: whether they were cut off, and whom and what they quote.

The functions take normalized texts, unless they say otherwise.
"""

import re
from collections.abc import Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.dedup.terms import matches_pattern
from beam_pipelines.core.normalizers.patterns import RETWEET_MARK, RETWEET_PUNCTUATION, RETWEET_WORD

_THEN_A_HANDLE = rf"(?: [{RETWEET_PUNCTUATION}])* <user>"
_QUOTED_HANDLE = r"(?:^|[\"“«] )<user> : "
_RETWEETED_AUTHOR = rf"(?i)\b{RETWEET_MARK}[ {RETWEET_PUNCTUATION}]+@(?P<name>\w+)"  # In raw text.
# This matches `RT @ada`, `MT @ada`, `RT ada:` and `“@ada: …”`, but not `RT if you agree`.
_RETWEET = (
    rf"(?i:^[^\pL\pN]*(?:{RETWEET_MARK}{_THEN_A_HANDLE}|{RETWEET_WORD}(?: \S+)? : )"
    r"|^[\"“”«] <user> : )"
)
_MANUAL_RETWEET = rf"(?i)(?:^| )(?:{RETWEET_MARK}|via|h / t){_THEN_A_HANDLE}|{_QUOTED_HANDLE}"
_BEFORE_A_QUOTE = re.compile(
    rf"(?i)(?:^| ){RETWEET_MARK}{_THEN_A_HANDLE}|{_QUOTED_HANDLE}|^\W*{RETWEET_WORD} \S+ : "
)
_CREDITED = re.compile(
    rf"(?i)(.*) (?:(?:via|h / t){_THEN_A_HANDLE}|{RETWEET_MARK}{_THEN_A_HANDLE}\W*(?:<url>)?$)"
)
_WORD = re.compile(r" \w")
_MOST_QUOTES = 4  # A retweet may quote a retweet. The limit keeps the time linear.
_AFTER_A_CUT = r"(?: [\"”»])?(?: <url>)?$"
_SHORTEST_CUT = 100  # In characters. In a shorter text the dots are the author's.


def are_retweets(texts: Sequence[str]) -> np.ndarray:
    """True for each text that starts as a retweet does."""
    return matches_pattern(texts, _RETWEET)


def are_manual_retweets(texts: Sequence[str]) -> np.ndarray:
    """True for each retweet typed by hand, as in `So true RT @ada: …` or `… via @ada`."""
    return matches_pattern(texts, _MANUAL_RETWEET)


def may_quote(texts: Sequence[str]) -> np.ndarray:
    """A quick test that no retweet fails. It takes raw texts, or those of any profile."""
    return matches_pattern(texts, rf"(?i)\b(?:{RETWEET_MARK}|via|h ?/ ?t)\b|(?:<user>|@\w+) ?:")


def retweeted_authors(raws: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns the name in each raw text's first `RT @name`, or null."""
    return pc.struct_field(pc.extract_regex(raws, _RETWEETED_AUTHOR), "name")


def quoted_parts(texts: Sequence[str], are_reposts: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Returns each retweet's text from every point at which the quoted post may begin.

    The first result is the index in `texts` of each such part. A platform's own repost names its
    original by id, so of that only what the original in turn quotes is returned.
    """
    parts, is_retweet = [], are_retweets(texts)
    for row in np.flatnonzero(is_retweet | are_manual_retweets(texts)).tolist():
        text = texts[row]
        # Every mark ends with one of these, so the slow search can stop after the last.
        end = max(text.rfind("<user>") + len("<user>"), text.rfind(" : ") + len(" : "))
        marks = list(islice(_BEFORE_A_QUOTE.finditer(text, 0, end), _MOST_QUOTES))
        start = marks.pop(0).end() if marks and marks[0].start() == 0 else 0
        if (start or is_retweet[row]) and not are_reposts[row]:
            parts.append((row, text[start:]))
        elif credited := _CREDITED.match(text, start):
            # The credit is left out, or two posts that give the same one would quote each other.
            parts.append((row, credited[1]))
        later = (mark.end() for mark in marks if _WORD.search(text, mark.end() - 1))
        parts += [(row, text[offset:]) for offset in later]
    return np.array([row for row, _ in parts], np.int64), [part for _, part in parts]


def are_cut(texts: Sequence[str]) -> np.ndarray:
    """True for each text that ends in an ellipsis because a platform or a retweet cut it off."""
    column = pa.array(texts, pa.string())
    rows = np.flatnonzero(matches_pattern(column, rf"(?:…|\.\.\.){_AFTER_A_CUT}"))
    dotted, is_cut = column.take(rows), np.zeros(len(column), bool)
    is_long = pc.utf8_length(dotted).to_numpy() >= _SHORTEST_CUT
    by_a_platform = is_long & matches_pattern(dotted, f"…{_AFTER_A_CUT}")
    is_cut[rows] = by_a_platform | are_retweets(dotted) | are_manual_retweets(dotted)
    return is_cut
