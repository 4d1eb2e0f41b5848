"""The counts that hashtags are split with."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from itertools import islice
from math import log10
from typing import Any

# The first two have ekphrasis' names and format, so that it can be run on the same counts.
WORDS_FILE = "counts_1grams.txt"
BIGRAMS_FILE = "counts_2grams.txt"
SPELLINGS_FILE = "hashtag_spellings.txt"
MARGINS_FILE = "hashtag_margins.json"
LEXICON_FILES = (WORDS_FILE, BIGRAMS_FILE, SPELLINGS_FILE, MARGINS_FILE)

_SPELLING_SAMPLE = 30_000  # Words that show which letters go together.
PRIOR_TOTAL = 10**8  # wordfreq's rarest words then count 1.


@dataclass(frozen=True)
class Margins:
    """What a split must win by, in powers of ten. A lexicon stored without them has none."""

    longest_tag: int = 0  # A longer one is seldom a single word.
    name: float = 0.0  # If the only capital is the first, as in #Lacoste.
    short_word: float = 0.0  # Words of one or two letters turn up by chance in any name ...
    short_ending: float = 0.0  # ... and end few phrases.


@dataclass(frozen=True)
class Lexicon:
    """Held as its files and parsed on first use, since many stages only pass it along."""

    files: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Any) -> "Lexicon":  # TRANSITIONAL
        return import_module("beam_pipelines.core.lexicons").read_lexicon(folder)

    @classmethod
    def build(cls, language: str, ranked: Any) -> "Lexicon":  # TRANSITIONAL
        return import_module("beam_pipelines.core.lexicons").build_lexicon(language, ranked)

    @cached_property
    def margins(self) -> Margins:
        return Margins(**json.loads(self.files.get(MARGINS_FILE, b"{}")))

    @cached_property
    def words(self) -> dict[str, int]:
        cells = self._cells(WORDS_FILE)
        return dict(zip(cells[::2], map(int, cells[1::2]), strict=True))

    @cached_property
    def total(self) -> int:
        return sum(self.words.values()) or PRIOR_TOTAL

    @cached_property
    def followers(self) -> dict[str, dict[str, int]]:
        """`followers[first][second]` is the bigram's count."""
        cells = self._cells(BIGRAMS_FILE)
        followers: dict[str, dict[str, int]] = {}
        for first, second, count in zip(cells[::3], cells[1::3], cells[2::3], strict=True):
            if first in self.words and second in self.words:
                followers.setdefault(first, {})[second] = int(count)
        return followers

    @cached_property
    def spellings(self) -> dict[str, str]:
        """How authors most often capitalize a hashtag: `labuonascuola` gives `LaBuonaScuola`."""
        return {tag.lower(): tag for tag in self._cells(SPELLINGS_FILE)}

    def letter_cost(self, letters: str) -> float:
        """How unlikely, in powers of ten, a word is to go on with the last of up to 3 letters."""
        runs = self._letter_runs
        return log10((runs[letters[:-1]] + 30) / (runs[letters] + 1))

    @cached_property
    def _letter_runs(self) -> Counter[str]:
        text = " ".join(islice(self.words, 0, None, len(self.words) // _SPELLING_SAMPLE + 1))
        runs = Counter(text[i : i + size] for size in (1, 2, 3) for i in range(len(text)))
        runs[""] = len(text)
        return runs

    def _cells(self, name: str) -> list[str]:
        return self.files.get(name, b"").decode().split()
