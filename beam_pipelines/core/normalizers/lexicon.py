"""The lexicon: the counts of words, bigrams and spellings with which hashtags are split."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from math import log10

from .words import WordCache

# The first two have ekphrasis' names and format, so that it can be run on the same counts.
WORDS_FILE = "counts_1grams.txt"
BIGRAMS_FILE = "counts_2grams.txt"
SPELLINGS_FILE = "hashtag_spellings.txt"
MARGINS_FILE = "hashtag_margins.json"
LEXICON_FILES = (WORDS_FILE, BIGRAMS_FILE, SPELLINGS_FILE, MARGINS_FILE)

_NGRAM_SAMPLE_WORDS = 30_000  # So many words are enough to show which letters go together.
_ALPHABET_SIZE = 30  # This is for the add-one smoothing of letter counts.
PRIOR_TOTAL = 10**8  # In a corpus of this size, wordfreq's rarest words would occur once.


@dataclass(frozen=True)
class Margins:
    """By how much a split must beat the whole hashtag, in powers of ten of probability.

    A lexicon that was stored without margins gets these zeros.
    """

    longest_tag: int = 0  # A longer one is seldom a single word.
    name: float = 0.0  # This applies if the only capital is the first, as in #Lacoste.
    short_word: float = 0.0  # Words of one or two letters turn up by chance in any name.
    short_ending: float = 0.0  # Few phrases end in such a word.


@dataclass(frozen=True)
class Lexicon:
    """A lexicon, held as its files and parsed on first use, since many stages only pass it on."""

    files: Mapping[str, bytes] = field(default_factory=dict)

    @cached_property
    def margins(self) -> Margins:
        return Margins(**json.loads(self.files.get(MARGINS_FILE, b"{}")))

    @cached_property
    def words(self) -> dict[str, int]:
        """The count of each word."""
        fields = self._fields(WORDS_FILE)
        return dict(zip(fields[::2], map(int, fields[1::2]), strict=True))

    @cached_property
    def total(self) -> int:
        return sum(self.words.values()) or PRIOR_TOTAL

    @property
    def bigrams(self) -> tuple[list[str], list[str], list[int]]:
        """The first words, the second words and the counts of the bigrams."""
        fields = self._fields(BIGRAMS_FILE)
        return fields[::3], fields[1::3], list(map(int, fields[2::3]))

    @cached_property
    def spellings(self) -> dict[str, str]:
        """The commonest capitalization of each hashtag: `labuonascuola` gives `LaBuonaScuola`."""
        return {tag.lower(): tag for tag in self._fields(SPELLINGS_FILE)}

    @cached_property
    def letter_costs(self) -> WordCache[float]:
        """-log10 of the chance of the last of up to three letters, given those before."""
        return WordCache(self._letter_cost)

    def _letter_cost(self, letters: str) -> float:
        counts = self._letter_ngrams
        return log10((counts[letters[:-1]] + _ALPHABET_SIZE) / (counts[letters] + 1))

    @cached_property
    def _letter_ngrams(self) -> Counter[str]:
        text = " ".join(islice(self.words, 0, None, len(self.words) // _NGRAM_SAMPLE_WORDS + 1))
        counts = Counter(text[i : i + size] for size in (1, 2, 3) for i in range(len(text)))
        counts[""] = len(text)
        return counts

    def _fields(self, name: str) -> list[str]:
        return self.files.get(name, b"").decode().split()
