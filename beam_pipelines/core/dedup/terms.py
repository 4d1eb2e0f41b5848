"""Cuts normalized texts into the parts that deduplication compares, and hashes them.

A *term* is a word, an emoji or an emoticon. Letter case, decoration such as styled letters, `rt`,
placeholders and punctuation are ignored. A *sign* is a symbol that changes the meaning, such as
`+`, `≠`, `€` or the minus before a number.

The lowest bit of a term's hash tells its kind: it is set for a word, and clear for an emoji or
emoticon. A token that is no term has the hash 0.
"""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from xxhash import xxh3_64_intdigest

from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.normalizers.patterns import EMOTICONS, PLACEHOLDERS
from beam_pipelines.core.normalizers.scripts import HAN, STYLED
from beam_pipelines.core.normalizers.words import WordCache

_WORD_BIT = 1
_NOT_A_TERM = 0

# The fillers are the variation selectors, and the tatweel with which Arabic words are drawn out.
_DECORATION = regex.compile(f"[{STYLED}]+|(?P<filler>[\ufe0e\ufe0f\u0640])")
_EMOJI_CATEGORIES = ("So", "Cn")  # Emoji that are newer than Python's tables are unassigned.

# Scripts without spaces are cut where the text itself says, so that an edit moves no other cut:
# Chinese and Japanese at each character, Thai and its like after each vowel or tone mark.
_CUT_BY_CHARACTER = f"{HAN}\u3041-\u30fa\u30fc-\u30ff\uff66-\uff9f"
_CUT_BY_SYLLABLE = "\u0e01-\u0eff\u0f40-\u0fbc\u1000-\u1049\u1780-\u17d3"
_UNSPACED = _CUT_BY_CHARACTER + _CUT_BY_SYLLABLE
_SEGMENT = regex.compile(
    rf"(?P<character>[{_CUT_BY_CHARACTER}])"
    rf"|[[{_CUT_BY_SYLLABLE}]--\p{{M}}]+\p{{M}}*"
    rf"|[^{_UNSPACED}]+",
    regex.VERSION1,
)

# This quick test, which Arrow runs, spares most texts the slower `_SIGN`.
_MAY_HAVE_A_SIGN = r"(?:^| )(?:[\p{Sm}\p{Sc}%](?: |$)|[-–] <(?:number|percent|money)>)"
_SIGN = regex.compile(
    r"(?<!\S)(?:[-–−](?= <(?:number|percent|money)>)"
    # Arrows that open a text, or point at a link, a handle or nothing, are decoration.
    r"|(?<=\w>? (?:[!<>=] )?)[<>=←→⇒](?!(?: [^\w\s]){0,9}(?: <url>| <user>|$))"
    r"|(?<!\+ )\+(?! \+)|(?<=\b[cC] )\+"  # So are the signs around ++ NEWS ++, but not in C++.
    r"|[[\p{Sm}\p{Sc}%]--[+<>=←→⇒|~｜～]])(?!\S)",
    regex.VERSION1,
)
_TO_ASCII_MINUS = str.maketrans("–−", "--")
_NUMBER = regex.compile(r"\d+(?:[.,]\d+)*")


class Terms(NamedTuple):
    """The hashed terms of some texts, with one list for each text."""

    words_and_emoji: Sequences
    words: Sequences  # In a script without spaces, these are characters or syllables.
    word_counts: np.ndarray  # [texts]. Two Chinese or Japanese characters count as one word.

    @property
    def emoji(self) -> Sequences:
        """The emoji and emoticons."""
        return _select(self.words_and_emoji, ~_is_word(self.words_and_emoji.values))


class _Tokens(NamedTuple):
    """Texts that are split at white space. Each distinct token, or type, is hashed once."""

    types: pa.Array  # [types]
    type_hashes: np.ndarray  # [types]
    type_ids: np.ndarray  # [tokens], indices into `types`.
    hashes: Sequences  # The hash of every token, with one list for each text.


def terms_of(texts: Sequence[str]) -> Terms:
    tokens = _tokenize(texts)
    is_word = _is_word(tokens.hashes.values)
    words_and_emoji = _select(tokens.hashes, tokens.hashes.values != _NOT_A_TERM)
    words = _select(tokens.hashes, is_word)

    is_unspaced = matches_pattern(tokens.types, f"[{_UNSPACED}]") & _is_word(tokens.type_hashes)
    if not is_unspaced.any():
        return Terms(words_and_emoji, words, words.lengths)
    word_types = Sequences(tokens.type_ids[is_word], words.offsets)
    segments, word_counts = _segment_words(tokens, word_types, np.flatnonzero(is_unspaced))
    return Terms(words_and_emoji, segments, word_counts)


def words_and_emoji_of(texts: Sequence[str]) -> Sequences:
    """Returns `terms_of(texts).words_and_emoji`, without the work for the other fields."""
    hashes = _tokenize(texts).hashes
    return _select(hashes, hashes.values != _NOT_A_TERM)


def signs_of(texts: pa.Array, with_digits: Sequence[str] | None = None) -> Sequences:
    """Returns the hashes of each text's signs, in order.

    `with_digits` are the same posts with their numbers left in. Those then follow the signs.
    """
    signs: list[Sequence[str]] = [()] * len(texts)
    rows = np.flatnonzero(matches_pattern(texts, _MAY_HAVE_A_SIGN))
    for row, text in zip(rows.tolist(), texts.take(rows).to_pylist(), strict=True):
        signs[row] = [sign.translate(_TO_ASCII_MINUS) for sign in _SIGN.findall(text)]
    for row, text in enumerate(with_digits or ()):
        if numbers := _NUMBER.findall(text):
            signs[row] = [*signs[row], *map(_undecorated, numbers)]
    lengths = np.fromiter(map(len, signs), np.int64, len(signs))
    hashes = text_hashes([sign for text_signs in signs for sign in text_signs])
    return Sequences.from_lengths(hashes, lengths)


def matches_pattern(texts: Sequence[str], pattern: str) -> np.ndarray:
    """Returns a mask of the texts in which `pattern`, in RE2's syntax, is found."""
    matches = pc.match_substring_regex(pa.array(texts, pa.string()), pattern)
    return matches.to_numpy(zero_copy_only=False)


def _is_word(hashes: np.ndarray) -> np.ndarray:
    return (hashes & _WORD_BIT) != 0


def _select(lists: Sequences, mask: np.ndarray) -> Sequences:
    """Returns the same lists, with only the values for which `mask` is true."""
    selected = np.flatnonzero(mask)
    return Sequences(lists.values[selected], np.searchsorted(selected, lists.offsets))


def _tokenize(texts: Sequence[str]) -> _Tokens:
    split = pc.ascii_split_whitespace(pa.array(texts, pa.string()))
    encoded = split.flatten().dictionary_encode()
    types, type_ids = encoded.dictionary, encoded.indices.to_numpy()

    # Most types are words in lower-case ASCII, which hash as they are. The length leaves out `rt`.
    is_plain = np.asarray(pc.and_(pc.ascii_is_alpha(types), pc.ascii_is_lower(types)))
    is_plain = is_plain & (pc.binary_length(types).to_numpy() > len("rt"))
    hashes = np.empty(len(types), np.uint64)
    hashes[is_plain] = text_hashes(types.filter(is_plain)) | _WORD_BIT
    others = types.filter(~is_plain).to_pylist()
    hashes[~is_plain] = np.fromiter(map(_TOKEN_HASHES.__getitem__, others), np.uint64, len(others))

    offsets = split.offsets.to_numpy().astype(np.int64)
    return _Tokens(types, hashes, type_ids, Sequences(hashes[type_ids], offsets))


def _hash_token(token: str) -> int:
    term = _undecorated(token)
    if term in PLACEHOLDERS or term.lower() in ("", "rt"):
        return _NOT_A_TERM
    if term not in EMOTICONS and any(map(str.isalnum, term)):
        return xxh3_64_intdigest(term.lower().encode()) | _WORD_BIT
    if term in EMOTICONS or unicodedata.category(term[0]) in _EMOJI_CATEGORIES:
        return xxh3_64_intdigest(term.lower().encode()) & ~_WORD_BIT
    return _NOT_A_TERM


_TOKEN_HASHES = WordCache(_hash_token)


def _undecorated(token: str) -> str:
    """Returns the token with plain letters for styled ones, and no fillers."""
    if token.isascii():
        return token
    return _DECORATION.sub(_plain_form, token)


def _plain_form(decoration: regex.Match[str]) -> str:
    if decoration["filler"]:
        return ""
    return unicodedata.normalize("NFKC", decoration[0])


def _segment_words(
    tokens: _Tokens, word_types: Sequences, unspaced_types: np.ndarray
) -> tuple[Sequences, np.ndarray]:
    """Returns each text's word hashes, with unspaced words in segments, and its count of words.

    `word_types` has the type ids of each text's words. `unspaced_types` are the ids to segment.
    """
    words = tokens.types.take(unspaced_types).to_pylist()
    segments, counts = zip(*map(_segment, words), strict=True)

    # An entry is a list of hashes. Every type has an entry of one, and the segmented words follow.
    type_count = len(tokens.types)
    ones = np.ones(type_count, np.int64)
    entries = Sequences.from_lengths(
        np.concatenate([tokens.type_hashes, *segments]),
        np.concatenate([ones, [len(hashes) for hashes in segments]]),
    )
    words_in_entry = np.concatenate([ones, counts])
    entry_of_type = np.arange(type_count)
    entry_of_type[unspaced_types] = type_count + np.arange(len(unspaced_types))

    entry_of_word = entry_of_type[word_types.values]
    expanded = entries.take(entry_of_word)
    words_before = np.append(0, words_in_entry[entry_of_word].cumsum())
    hashes = Sequences(expanded.values, expanded.offsets[word_types.offsets])
    return hashes, np.diff(words_before[word_types.offsets])


def _segment(word: str) -> tuple[np.ndarray, int]:
    """Returns the hashes of an unspaced word's segments, and how many words they count as."""
    segments = list(_SEGMENT.finditer(_undecorated(word).lower()))
    characters = sum(segment.lastgroup == "character" for segment in segments)
    hashes = text_hashes([segment[0] for segment in segments]) | _WORD_BIT
    return hashes, len(segments) - characters // 2
