"""The `social` profile: placeholders for what is noise to a model, and everything else kept."""

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice

import regex

from .hashtags import HashtagSplitter
from .identifiers import (
    DIGIT_GROUPS,
    DIGIT_RUN,
    IBAN,
    MANY_DIGITS,
    PHONE,
    Rule,
    apply_rules,
    link_and_name_rules,
)
from .lexicon import Lexicon
from .patterns import EMOTICONS, PATTERNS, PLACEHOLDERS
from .scripts import HAN, STYLED, lower
from .words import BatchCache

_LINK_AND_NAME_RULES = link_and_name_rules("<url>", "<email>", "<user>")
_may_have_link_or_name = re.compile("|".join(rule.guard for rule in _LINK_AND_NAME_RULES)).search
# This is nearly every character but digits, ASCII signs and €.
_IN_A_WORD = "[A-Za-z_'\u00aa-\u20ab\u20ad-\U0010ffff]"
_LONG_NUMBER = rf"(?=\d\d\d)(?:{DIGIT_GROUPS}|{DIGIT_RUN})"
# Numbers may span words. One that stands alone is left for the finer placeholders below.
_NUMBER_RULES = (
    Rule(IBAN, " <number> "),
    Rule(PHONE, " <phone> "),
    Rule(
        rf"(?<={_IN_A_WORD}){_LONG_NUMBER}|{_LONG_NUMBER}(?<=\d\d\d)(?={_IN_A_WORD})", " <number> "
    ),
)
_has_many_digits = re.compile(MANY_DIGITS).search

_LETTERS = r"[\p{L}\p{N}_][[\p{L}\p{M}\p{N}_\u200c\u200d]--[\ufe0e\ufe0f]]*"
# The signs that Catalan, Hebrew, Tibetan and Japanese write inside a word do not end a hashtag.
_HASHTAG_BODY = rf"{_LETTERS}(?:[\u00b7\u05be\u05f3\u05f4\u0f0b\u30fb]{_LETTERS})*"
_TOPIC = re.compile(r"#([\w《][^#<>]{0,39}(?<=[\w！？》]))#")
_has_han, _has_kana = re.compile(f"[{HAN}]").search, re.compile("[\u3041-\u30fa]").search


def _any_of(kinds: dict[str, str]) -> str:
    return "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in kinds.items())


def _emoticon_pattern() -> str:
    faces = sorted(EMOTICONS, key=lambda face: (-len(face), face))
    upright = "|".join(regex.escape(face) for face in faces if face.startswith(tuple(":;=<^")))
    others = "|".join(regex.escape(face) for face in faces)
    # `:)` may cling to a word. `):` and `8)` may not, and the `:3` of 6:3 is no face.
    face = rf"(?=[:;=<^])(?!(?<=\d).\d)(?:{upright})|^(?![\w#]\w\w|[^\x00-\xff])(?:{others})"
    return rf"(?:{face})(?:(?<=\))\)*|(?<=\()\(*|(?!\w))"


_NUMBER_KINDS = {
    **{
        name: rf"(?:{PATTERNS[name]})(?![\p{{L}}\d])"
        for name in ("percent", "money", "time", "date")
    },
    "number": PATTERNS["number"] + r"(?:[.,]\d+\b)*",
}
_MARKED_KINDS = {
    # This takes what the rule for handles leaves, such as a name in a rare script.
    "user": PATTERNS["user"],
    "verbatim": "|".join([*PLACEHOLDERS, r"[#*\d]\ufe0f?\u20e3", _emoticon_pattern()]),
    "hashtag": rf"[#＃](?!\d+(?!\w))(?=_*[^\W_]){_HASHTAG_BODY}",
}
_PLAIN_KINDS = {
    # A closing apostrophe belongs to its word (po', perche') unless one opened the word too.
    "word": rf"(?<!')\$?{_LETTERS}(?:'{_LETTERS})*'?|{_LETTERS}(?:'{_LETTERS})*",
    "sign": r"[!?]+|\.+|[!-~]|(?![\p{M}\u200c\u200d])\X",  # \X takes an emoji whole.
}
# The look-aheads keep the slower patterns away from ordinary letters.
_TOKEN = regex.compile(
    rf"(?!\p{{L}}{{3}})(?:{_any_of(_MARKED_KINDS)}|(?=[\d$€£¢(+])(?:{_any_of(_NUMBER_KINDS)}))"
    f"|{_any_of(_PLAIN_KINDS)}",
    regex.VERSION1,
)

_AROUND_HASHTAG = "\0"  # It marks one that is yet to be split. The text has no such character left.
_HTML_ENTITY = re.compile(r"&(?:amp;)*(#?\w{2,8};)")  # Tweets are often escaped more than once.
_CONTROL = regex.compile(r"[\p{Cc}\p{Cs}\u200b▁]")  # SentencePiece reads ▁ as a space anyway.
_INVISIBLE = re.compile("[\u00ad\u061c\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_REPEATED = re.compile(r"(\D)\1\1\1+")
# This adds circled letters, and those that the mathematical alphabets borrow, such as ℎ and ℝ.
_STYLED = re.compile(
    f"[{STYLED}\u24b6-\u24c1\u24c3-\u24e9\u2102\u210a-\u210e\u2110-\u2112\u2115\u2119-\u211d"
    "\u2124\u2128\u212c\u212d\u212f-\u2131\u2133\u2134]+"
)


class SocialNormalizer:
    """Normalizes a word at a time, with a cache. Only long numbers are sought across words."""

    def __init__(self, lexicon: Lexicon, lowercase: bool, language: str) -> None:
        self._lexicon, self._lowercase, self._language = lexicon, lowercase, language
        self.rewrite_words = BatchCache(self._normalize_words)
        self._hashtags = BatchCache(self._split_hashtags)

    def __call__(self, texts: Sequence[str]) -> list[str]:
        splits = [replace_long_numbers(text).split() for text in texts]
        words = iter(self.rewrite_words(list(chain.from_iterable(splits))))
        return [" ".join(filter(None, islice(words, len(split)))) for split in splits]

    @cached_property
    def _splitter(self) -> HashtagSplitter:
        return HashtagSplitter(self._lexicon, self._language)

    def _split_hashtags(self, tags: list[str]) -> Iterator[str]:
        return map(self._finish_words, self._splitter(tags))

    def _normalize_words(self, words: list[str]) -> list[str]:
        """The hashtags of all the words are split in one batch, after all else has been done."""
        joined = "\n".join(map(self._normalize_word, words))
        parts = joined.split(_AROUND_HASHTAG)
        parts[1::2] = self._hashtags(parts[1::2])
        return "".join(parts).split("\n")

    def _normalize_word(self, word: str) -> str:
        if word.isalpha() and word not in EMOTICONS:
            return self._finish_words(_to_plain_letters(word))
        if word.startswith("#") and word.isascii() and word[1:].isalpha():
            return _hashtag(word)
        word = _replace_links_and_names(word)
        if word in PLACEHOLDERS:
            return word
        if "#" in word and _has_topics(word):
            word = _TOPIC.sub(r" <hashtag> \1 </hashtag> ", word)
        parts = word.split()
        return " ".join(
            [self._rewrite_token(token) for part in parts for token in _TOKEN.finditer(part)]
        )

    def _rewrite_token(self, token: regex.Match[str]) -> str:
        match token.lastgroup:
            case "word":
                return self._finish_words(token[0])
            case "verbatim" | "sign":
                return _shorten_repeats(token[0])
            case "hashtag":
                return _hashtag(token[0])
            case entity:
                return f"<{entity}>"

    def _finish_words(self, text: str) -> str:
        """Lower-cases words if asked to, composes their accents and shortens their repeats."""
        text = lower(text, self._language) if self._lowercase else text
        return _shorten_repeats(unicodedata.normalize("NFC", text))


def replace_long_numbers(text: str) -> str:
    """Does the one step that needs more than a word at a time."""
    if not _has_many_digits(text):
        return text
    return apply_rules(_NUMBER_RULES, " ".join(map(_replace_links_and_names, text.split())))


def _replace_links_and_names(word: str) -> str:
    word = _clean_characters(word)
    return apply_rules(_LINK_AND_NAME_RULES, word) if _may_have_link_or_name(word) else word


def _hashtag(tag: str) -> str:
    return f"<hashtag> {_AROUND_HASHTAG}{tag[1:]}{_AROUND_HASHTAG} </hashtag>"


def _has_topics(word: str) -> bool:
    """True if the word holds a `#topic#`, as Chinese platforms write it.

    Elsewhere each # of a chain opens a hashtag.
    """
    return word.count("#") % 2 == 0 and bool(_has_han(word)) and not _has_kana(word)


def _to_plain_letters(text: str) -> str:
    if text.isascii():
        return text
    return _STYLED.sub(lambda letters: unicodedata.normalize("NFKC", letters[0]), text)


def _shorten_repeats(text: str) -> str:
    """Cuts a run of one letter or sign down to three, which are enough to show emphasis."""
    return _REPEATED.sub(r"\1\1\1", text) if len(text) > 3 and _REPEATED.search(text) else text


def _clean_characters(word: str) -> str:
    """Undoes HTML escapes and styled letters, and removes control and invisible characters."""
    if "&" in word:
        word = _HTML_ENTITY.sub(lambda entity: html.unescape(f"&{entity[1]}"), word)
    if word.isascii() and word.isprintable():
        return word
    word = _CONTROL.sub(" ", _INVISIBLE.sub("", _to_plain_letters(word)))
    return unicodedata.normalize("NFC", word.replace("’", "'"))
