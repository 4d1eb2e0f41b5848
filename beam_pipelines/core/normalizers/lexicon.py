"""The counts that hashtags are split with."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import islice
from math import log10
from typing import Self

from beam_pipelines.core.base.files import Folder
from beam_pipelines.errors import UserError

# The first two have ekphrasis' names and format, so that it can be run on the same counts.
WORDS_FILE = "counts_1grams.txt"
BIGRAMS_FILE = "counts_2grams.txt"
SPELLINGS_FILE = "hashtag_spellings.txt"
MARGINS_FILE = "hashtag_margins.json"
LEXICON_FILES = (WORDS_FILE, BIGRAMS_FILE, SPELLINGS_FILE, MARGINS_FILE)

_SPELLING_SAMPLE = 30_000  # Words that show which letters go together.
_PRIOR_TOTAL = 10**8  # wordfreq's rarest words then count 1.
_CORPUS_WEIGHT = 50  # So a corpus of two million words weighs as much as the prior.


@dataclass(frozen=True)
class Margins:
    """What a split must win by, in powers of ten. A lexicon stored without them has none."""

    longest_tag: int = 0  # A longer one is seldom a single word.
    name: float = 0.0  # If the only capital is the first, as in #Lacoste.
    short_word: float = 0.0  # Words of one or two letters turn up by chance in any name ...
    short_ending: float = 0.0  # ... and end few phrases.


_MARGINS = Margins(longest_tag=12, name=1.5, short_word=1.5, short_ending=1.0)


@dataclass(frozen=True)
class Lexicon:
    """Held as its files and parsed on first use, since many stages only pass it along."""

    files: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Folder) -> Self:
        return cls({name: folder.read(name) for name in LEXICON_FILES if folder.exists(name)})

    @classmethod
    def build(cls, language: str, ranked: Iterable[tuple[str, int]]) -> Self:
        """Adds the language's prior to counts of `word`, `two words` and `#SpeltWithCapitals`.

        They come commonest first, and are not asked for until the prior has been loaded.
        """
        words, corpus_counts = _prior(language), dict(ranked)
        bigrams, spellings = [], {}
        for term, count in reversed(corpus_counts.items()):
            if term.startswith("#"):
                spellings[term.lower()] = term[1:]  # The commonest comes last, and stays.
            elif " " in term:
                if all(word in corpus_counts for word in term.split(" ")):
                    bigrams.append(term.replace(" ", "\t") + f"\t{count * _CORPUS_WEIGHT}")
            else:
                words[term] = words.get(term, 0) + count * _CORPUS_WEIGHT
        lines = {
            WORDS_FILE: [f"{word}\t{count}" for word, count in words.items()],
            BIGRAMS_FILE: bigrams[::-1],
            SPELLINGS_FILE: sorted(spellings.values()),
        }
        files = {name: "\n".join([*each, ""]).encode() for name, each in lines.items()}
        return cls(files | {MARGINS_FILE: json.dumps(asdict(_MARGINS)).encode()})

    @cached_property
    def margins(self) -> Margins:
        return Margins(**json.loads(self.files.get(MARGINS_FILE, b"{}")))

    @cached_property
    def words(self) -> dict[str, int]:
        cells = self._cells(WORDS_FILE)
        return dict(zip(cells[::2], map(int, cells[1::2]), strict=True))

    @cached_property
    def total(self) -> int:
        return sum(self.words.values()) or _PRIOR_TOTAL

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


def check_language(language: str) -> None:
    import wordfreq

    known = sorted(wordfreq.available_languages())
    if language not in ("none", *known):
        raise UserError(
            f"--language={language} has no word list. Use none, which learns from your posts "
            f"alone, or one of: {' '.join(known)}."
        )


def _prior(language: str) -> dict[str, int]:
    import wordfreq

    check_language(language)
    counts: dict[str, int] = {}
    if language == "none":
        return counts
    for word, frequency in wordfreq.get_frequency_dict(language).items():
        # Hashtags cannot hold an apostrophe, and are often typed without accents.
        for form in dict.fromkeys([word, _without_accents(word).replace("'", "")]):
            if form.isalpha() or (form.isalnum() and not form.isdigit()):
                counts[form] = counts.get(form, 0) + max(1, round(frequency * _PRIOR_TOTAL))
    return counts


def _without_accents(word: str) -> str:
    if word.isascii():
        return word
    return "".join(c for c in unicodedata.normalize("NFD", word) if not "\u0300" <= c <= "\u036f")
