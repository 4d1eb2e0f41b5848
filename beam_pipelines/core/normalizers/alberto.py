"""The `alberto` profile: AlBERTo's ekphrasis recipe, to the letter and faults included.

It is faster than ekphrasis because each distinct word is tokenized once, a cheap test guards each
pattern, and hashtags are split many at a time.
"""

import html
import re
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

from .alberto_hashtags import HashtagSegmenter
from .lexicon import Lexicon
from .patterns import ENTITIES, PATTERNS, TAG_BY_EMOTICON, token_pattern
from .words import BatchCache, WordCache

_ENTITY = {name: re.compile(PATTERNS[name]) for name in ENTITIES}
_HASHTAG = re.compile(f"({PATTERNS['hashtag']})")
_CAMEL_SPLIT = re.compile(PATTERNS["camel_split"])
_SPACES = re.compile("  +")
_DELETED = re.compile(r"[^a-zA-ZÀ-ú</>!?♥♡\s\U00010000-\U0010ffff]+")
_TRIPLED = re.compile(r"(\w)\1\1+")

# A guard is a quick pattern that finds something in every text that the slow one matches.
_MONTH = "(?:[Jj](?:an|u[nl])|[Ff]eb|[Mm]a[ry]|[Aa](?:pr|ug)|[Ss]ep|[Oo]ct|[Nn]ov|[Dd]ec)"
_has_digit = re.compile(r"\d").search
_may_have_email = re.compile(r"@(?<=[\w+-]@)").search
_SPACED_NUMBERS = {
    "phone": r"\d\d\d[\s.-]?\d{4}",
    "time": r"\d(?::\d|[aApP]\.?[mM])",
    "date": rf"\d(?:[./-]\d\d?[./-]\d|[./-]\d{{4}}|,? ?{_MONTH})|{_MONTH}[a-z]{{0,6}},? ?'?\d",
}
_NUMBERS = {"percent": "%", "money": r"[$€£¢](?:\d|(?<=\d.))", **_SPACED_NUMBERS}
_NUMBER_GUARDS = {name: re.compile(guard).search for name, guard in _NUMBERS.items()}
# Besides phones, times and dates, only faces such as `^ ^` and `(o o)` are tokens with a space.
_SPACED_FACE = re.compile(r"[\^;](?: [\^;])|\([\W_oTOJ]{2,7}\)")


class AlbertoNormalizer:
    """Normalizes texts in three steps: addresses, then numbers and hashtags, then tokens."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # A stray `[[`.
            self._find_tokens = re.compile(token_pattern()).findall
        self._unpacked_hashtags = BatchCache(self._unpack)
        self.tokenized_words = WordCache(self._tokenize_and_clean)

    def __call__(self, texts: Sequence[str]) -> list[str]:
        return self.after_addresses(list(map(replace_addresses, texts)))

    @cached_property
    def _segment(self) -> HashtagSegmenter:
        return HashtagSegmenter(self._lexicon)

    def after_addresses(self, texts: Sequence[str]) -> list[str]:
        return list(map(self.tokenize, self.replace_numbers_and_hashtags(texts)))

    def replace_numbers_and_hashtags(self, texts: Sequence[str]) -> list[str]:
        texts = list(map(_replace_numbers, texts))
        # In each split, the hashtags are at the odd indices.
        splits = {index: _HASHTAG.split(text) for index, text in enumerate(texts) if "#" in text}
        unpacked = iter(self._unpacked_hashtags([tag for x in splits.values() for tag in x[1::2]]))
        for index, parts in splits.items():
            parts[1::2] = islice(unpacked, len(parts) // 2)
            texts[index] = "".join(parts)
        return texts

    def _unpack(self, hashtags: list[str]) -> Iterator[str]:
        """Yields each hashtag's words between tags."""
        bodies = [hashtag[1:] for hashtag in hashtags]
        segmented = iter(self._segment(list(filter(str.islower, bodies))))
        for body in bodies:
            if body.islower():
                words = next(segmented).replace("-", " ").replace("_", " ")
            else:
                words = _CAMEL_SPLIT.sub(r" \1", body).replace("-", "").replace("_", "")
            yield f" <hashtag> {words} </hashtag> "

    def tokenize(self, text: str) -> str:
        """Tokenizes a text by its cached words, unless a token may span several of them."""
        words = text.split()
        if "allcaps>" in text:
            words = _without_allcaps_in_hashtags(words)
        if "&" in text:
            text = html.unescape(" ".join(words))
            words = text.split(" ")
        else:
            text = " ".join(words)
        if _may_hold_spaced_token(text):
            return self._tokenize_and_clean(text)
        return " ".join(filter(None, map(self.tokenized_words.__getitem__, words)))

    def _tokenize_and_clean(self, text: str) -> str:
        """Spaces the tokens, tags emoticons, deletes other characters and shortens repeats."""
        tokens = [TAG_BY_EMOTICON.get(x, x) for x in map(str.lower, self._find_tokens(text))]
        text = " ".join(_DELETED.sub(" ", " ".join(tokens)).split())
        return _TRIPLED.sub(r"\1\1", text) if _TRIPLED.search(text) else text


def replace_addresses(text: str) -> str:
    """Lower-cases the text, and replaces its links, e-mail addresses and handles."""
    text = text.lower()
    if "  " in text:
        text = _SPACES.sub(" ", text)
    if "http" in text or "www." in text:
        text = _ENTITY["url"].sub(" <url> ", text)
    if "@" in text:
        if _may_have_email(text):
            text = _ENTITY["email"].sub(" <email> ", text)
        text = _ENTITY["user"].sub(" <user> ", text)
    return text


def _replace_numbers(text: str) -> str:
    if _has_digit(text):
        for name, guard in _NUMBER_GUARDS.items():
            if guard(text):
                text = _ENTITY[name].sub(f" <{name}> ", text)
        text = _ENTITY["number"].sub(" <number> ", text)
    return text


def _may_hold_spaced_token(text: str) -> bool:
    if ("(" in text or "^" in text or ";" in text) and _SPACED_FACE.search(text):
        return True
    if not _has_digit(text):
        return False
    return any(_NUMBER_GUARDS[name](text) for name in _SPACED_NUMBERS)


def _without_allcaps_in_hashtags(words: list[str]) -> list[str]:
    kept, in_hashtag = [], False
    for word in words:
        in_hashtag = word == "<hashtag>" or (in_hashtag and word != "</hashtag>")
        if not (in_hashtag and word in ("<allcaps>", "</allcaps>")):
            kept.append(word)
    return kept
