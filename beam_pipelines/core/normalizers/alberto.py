"""The `alberto` profile: AlBERTo's ekphrasis recipe, to the letter and faults included.

It is faster than ekphrasis because each distinct word is rewritten once, a cheap test guards each
pattern, and hashtags are split many at a time.
"""

import contextlib
import html
import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_lowercase

import pyarrow as pa
import pyarrow.compute as pc
from ekphrasis.classes.tokenizer import SocialTokenizer
from ekphrasis.dicts.emoticons import emoticons

from beam_pipelines.core.normalizers.alberto_hashtags import Segmenter
from beam_pipelines.core.normalizers.alberto_plain import NOT_PLAIN, rewrite_plain
from beam_pipelines.core.normalizers.distinct_words import TEXT, Rewrite, by_word, either
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.patterns import ENTITIES, PATTERNS, without_backtracking
from beam_pipelines.core.normalizers.words import REMEMBERED_WORDS, Memo

EMOTICON_TAGS = tuple(sorted(set(emoticons.values())))

_ENTITY = {name: re.compile(PATTERNS[name]) for name in ENTITIES}
_HASHTAG = re.compile(f"({PATTERNS['hashtag']})")
_CAMEL_SPLIT = re.compile(PATTERNS["camel_split"])
_SPACES = re.compile("  +")
_DELETED = re.compile(r"[^a-zA-ZÀ-ú</>!?♥♡\s\U00010000-\U0010ffff]+")
_TRIPLED = re.compile(r"(\w)\1\1+")

# Each guard finds something in every text that its pattern matches.
_MONTH = "(?:[Jj](?:an|u[nl])|[Ff]eb|[Mm]a[ry]|[Aa](?:pr|ug)|[Ss]ep|[Oo]ct|[Nn]ov|[Dd]ec)"
_DIGIT = re.compile(r"\d").search
_EMAIL_GUARD = re.compile(r"@(?<=[\w+-]@)").search
_SPACED_NUMBERS = {
    "phone": r"\d\d\d[\s.-]?\d{4}",
    "time": r"\d(?::\d|[aApP]\.?[mM])",
    "date": rf"\d(?:[./-]\d\d?[./-]\d|[./-]\d{{4}}|,? ?{_MONTH})|{_MONTH}[a-z]{{0,6}},? ?'?\d",
}
_NUMBERS = {"percent": "%", "money": r"[$€£¢](?:\d|(?<=\d.))", **_SPACED_NUMBERS}
_NUMERIC_GUARDS = {name: re.compile(guard).search for name, guard in _NUMBERS.items()}
# Faces such as `^ ^` and `(o o)`. With phones, times and dates, the tokens that may hold a space.
_SPACED_FACE = re.compile(r"[\^;](?: [\^;])|\([\W_oTOJ]{2,7}\)")

# For RE2: where a word may come out differently among its neighbours than alone. It reads texts
# whose white space is as it came.
_GAP = r"[\s\v\x1c-\x1f\x{85}\p{Z}]"
_MONTH_NAME = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|june?|july?|aug(?:ust)?|sept?(?:ember)?"
    "|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_TANGLED = "|".join(
    [
        r"&[^ ]{2}|allcaps>",  # An entity may spell a space, a digit or a part of a face.
        rf"[\^;]{_GAP}+[\^;]|\((?:{_GAP}+|[\W_o]){{2,7}}\)",
        rf"\d\d\d(?:{_GAP}+|[.-])?\d{{4}}",
        rf":\d\d{_GAP}+[ap]\.?m",
        rf"\d,?{_GAP}*{_MONTH_NAME}(?:[^a-z]|$)|{_MONTH_NAME},?{_GAP}*'?\d",
    ]
).replace(r"\d", r"\p{Nd}")
_HARMLESS_ENTITY = "&(?:amp|lt|gt|quot);"
# Any other word comes out as it is.
_MAY_CHANGE = "|".join(["[^a-z]", "^.?x.?$", *(3 * letter for letter in ascii_lowercase)])
_SMALLEST_BATCH = 100  # Arrow takes milliseconds to compile those patterns.


class AlbertoNormalizer:
    def __init__(self, lexicon: Lexicon) -> None:
        self._segment = Segmenter(lexicon)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # A stray `[[`.
            self._tokenize = re.compile(without_backtracking(SocialTokenizer().tok.pattern)).findall
        self._words: dict[str, str] = {}
        self._hashtags: dict[str, str] = {}
        self._finished = Memo(self._finish)

    def __call__(self, texts: Sequence[str]) -> list[str]:
        texts = list(map(_replace_addresses, texts))
        if len(texts) >= _SMALLEST_BATCH:
            with contextlib.suppress(UnicodeEncodeError):  # Arrow cannot hold half an emoji.
                return self._in_arrow(pa.array(texts, TEXT)).to_pylist()
        return list(map(self._split_words, self._annotate(texts)))

    def _in_arrow(self, posts: pa.Array) -> pa.Array:
        unescaped = pc.replace_substring_regex(posts, _HARMLESS_ENTITY, "~")
        is_tangled = pc.match_substring_regex(unescaped, _TANGLED)
        words = partial(_by_kind, self._remembered)
        return either(is_tangled, self._rewrite, partial(by_word, words), posts)

    def _remembered(self, words: pa.Array) -> pa.Array:
        known = self._words = _unless_full(self._words)
        found = pa.array(list(map(known.get, words.to_pylist())), TEXT)
        new = words.filter(found.is_null())
        rewritten = self._rewrite(new)
        known.update(zip(new.to_pylist(), rewritten.to_pylist(), strict=True))
        return pc.replace_with_mask(found, found.is_null(), rewritten)

    def _rewrite(self, parts: pa.Array) -> pa.Array:
        """All of the recipe after the addresses, for whole posts or single words."""
        texts = pa.array(self._annotate(parts.to_pylist()), TEXT)
        whole, words = _each(self._split_words), _each(self._finished.__getitem__)
        is_tangled = pc.match_substring_regex(texts, f"&|{_TANGLED}")
        return either(is_tangled, whole, partial(by_word, partial(_by_kind, words)), texts)

    def _annotate(self, parts: Sequence[str]) -> list[str]:
        """Replaces numbers, and unpacks hashtags."""
        texts = list(map(_replace_numbers, parts))
        tagged = {index: _HASHTAG.split(text) for index, text in enumerate(texts) if "#" in text}
        unpacked = self._unpack({hashtag for pieces in tagged.values() for hashtag in pieces[1::2]})
        for index, pieces in tagged.items():
            pieces[1::2] = map(unpacked.__getitem__, pieces[1::2])
            texts[index] = "".join(pieces)
        return texts

    def _unpack(self, hashtags: set[str]) -> dict[str, str]:
        known = self._hashtags = _unless_full(self._hashtags)
        bodies = [hashtag[1:] for hashtag in hashtags if hashtag not in known]
        segmented = self._segment(list(filter(str.islower, bodies)))
        for body in bodies:
            if body.islower():
                words = segmented[body].replace("-", " ").replace("_", " ")
            else:
                words = _CAMEL_SPLIT.sub(r" \1", body).replace("-", "").replace("_", "")
            known[f"#{body}"] = f" <hashtag> {words} </hashtag> "
        return known

    def _split_words(self, text: str) -> str:
        words = text.split()
        if "allcaps>" in text:
            words = _without_allcaps_in_hashtags(words)
        if "&" in text:
            text = html.unescape(" ".join(words))
            words = text.split(" ")
        else:
            text = " ".join(words)
        if _may_hold_spaced_token(text):
            return self._finish(text)
        return " ".join(filter(None, map(self._finished.__getitem__, words)))

    def _finish(self, text: str) -> str:
        tokens = [emoticons.get(token, token) for token in map(str.lower, self._tokenize(text))]
        text = " ".join(_DELETED.sub(" ", " ".join(tokens)).split())
        return _TRIPLED.sub(r"\1\1", text) if _TRIPLED.search(text) else text


def _by_kind(rewrite_others: Rewrite, words: pa.Array) -> pa.Array:
    def plain(words: pa.Array) -> pa.Array:
        return pa.array(rewrite_plain(words.to_pylist()), TEXT)

    def changing(words: pa.Array) -> pa.Array:
        return either(pc.match_substring_regex(words, NOT_PLAIN), rewrite_others, plain, words)

    return either(pc.match_substring_regex(words, _MAY_CHANGE), changing, lambda same: same, words)


def _each(rewrite: Callable[[str], str]) -> Rewrite:
    return lambda texts: pa.array(list(map(rewrite, texts.to_pylist())), TEXT)


def _unless_full(known: dict[str, str]) -> dict[str, str]:
    """A full one is replaced and not cleared, since another thread may still be reading it."""
    return known if len(known) <= REMEMBERED_WORDS else {}


def _replace_addresses(text: str) -> str:
    text = text.lower()
    if "  " in text:
        text = _SPACES.sub(" ", text)
    if "http" in text or "www." in text:
        text = _ENTITY["url"].sub(" <url> ", text)
    if "@" in text:
        if _EMAIL_GUARD(text):
            text = _ENTITY["email"].sub(" <email> ", text)
        text = _ENTITY["user"].sub(" <user> ", text)
    return text


def _replace_numbers(text: str) -> str:
    if _DIGIT(text):
        for name, guard in _NUMERIC_GUARDS.items():
            if guard(text):
                text = _ENTITY[name].sub(f" <{name}> ", text)
        text = _ENTITY["number"].sub(" <number> ", text)
    return text


def _may_hold_spaced_token(text: str) -> bool:
    if ("(" in text or "^" in text or ";" in text) and _SPACED_FACE.search(text):
        return True
    if not _DIGIT(text):
        return False
    return any(_NUMERIC_GUARDS[name](text) for name in _SPACED_NUMBERS)


def _without_allcaps_in_hashtags(words: list[str]) -> list[str]:
    kept, inside = [], False
    for word in words:
        inside = word == "<hashtag>" or (inside and word != "</hashtag>")
        if not (inside and word in ("<allcaps>", "</allcaps>")):
            kept.append(word)
    return kept
