"""The parts of a normalized text that comparisons go by, as hashes."""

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
from beam_pipelines.core.normalizers.words import Memo

_ORNAMENT = regex.compile(f"[{STYLED}]+|(\ufe0e|\ufe0f)")

# Scripts without spaces are cut where the text itself says, so that an edit moves no other cut:
# Chinese and Japanese at each character, Thai and its like after each vowel or tone mark.
_CHARACTERS = f"{HAN}\u3041-\u30fa\u30fc-\u30ff\uff66-\uff9f"
_SYLLABLES = "\u0e01-\u0eff\u0f40-\u0fbc\u1000-\u1049\u1780-\u17d3"
_UNSPACED = _CHARACTERS + _SYLLABLES
_PIECE = regex.compile(
    rf"([{_CHARACTERS}])|[[{_SYLLABLES}]--\p{{M}}]+\p{{M}}*|[^{_UNSPACED}]+", regex.VERSION1
)

_MAY_HAVE_A_SIGN = r"(?:^| )(?:[\p{Sm}\p{Sc}%](?: |$)|[-–] <(?:number|percent|money)>)"
_SIGN = regex.compile(
    r"(?<!\S)(?:[-–−](?= <(?:number|percent|money)>)"
    # Arrows that open a text, or point at a link, a handle or nothing, are ornament.
    r"|(?<=\w>? (?:[!<>=] )?)[<>=←→⇒](?!(?: [^\w\s]){0,9}(?: <url>| <user>|$))"
    r"|(?<!\+ )\+(?! \+)|(?<=\b[cC] )\+"  # So are the signs around ++ NEWS ++, but for C++.
    r"|[[\p{Sm}\p{Sc}%]--[+<>=←→⇒|~｜～]])(?!\S)",
    regex.VERSION1,
)
_MINUS = str.maketrans("–−", "--")
_NUMBER = regex.compile(r"\d+(?:[.,]\d+)*")


class Terms(NamedTuple):
    """Letter case, ornament, `rt`, placeholders and punctuation are set aside."""

    whole: Sequences  # An odd hash for each word, an even one for each emoji or emoticon.
    words: Sequences  # Words alone, and in pieces where the script has no spaces.
    word_counts: np.ndarray  # Two Chinese or Japanese characters count as one word.


def whole_terms_of(texts: Sequence[str]) -> Sequences:
    _, hashes, uses, offsets = _split(texts)
    terms = Sequences(hashes[uses], offsets)
    return only(terms, terms.values != 0)


def terms_of(texts: Sequence[str]) -> Terms:
    spellings, hashes, uses, offsets = _split(texts)
    terms = Sequences(hashes[uses], offsets)
    is_word = terms.values & 1 == 1
    whole, words = only(terms, terms.values != 0), only(terms, is_word)

    unspaced = np.flatnonzero(matching(spellings, f"[{_UNSPACED}]") & (hashes & 1 == 1))
    if not len(unspaced):
        return Terms(whole, words, words.lengths)
    # Each spelling has one list: its own hash, or else that of its pieces, which come after.
    cut, counts = zip(*map(_pieces, spellings.take(unspaced).to_pylist()), strict=True)
    ones = np.ones(len(hashes), np.int64)
    pieces = Sequences.from_lengths(np.concatenate([hashes, *cut]), np.r_[ones, [*map(len, cut)]])
    lists = np.arange(len(hashes))
    lists[unspaced] = len(hashes) + np.arange(len(unspaced))
    used = lists[uses[is_word]]
    expanded, counted = pieces.take(used), np.append(0, np.r_[ones, counts][used].cumsum())
    in_pieces = Sequences(expanded.values, expanded.offsets[words.offsets])
    return Terms(whole, in_pieces, np.diff(counted[words.offsets]))


def signs_of(texts: pa.Array, with_digits: Sequence[str] | None = None) -> Sequences:
    """The signs that bear on meaning, in order; then the numbers of the texts `with_digits`."""
    found: list[Sequence[str]] = [()] * len(texts)
    rows = np.flatnonzero(matching(texts, _MAY_HAVE_A_SIGN))
    for row, text in zip(rows.tolist(), texts.take(rows).to_pylist(), strict=True):
        found[row] = [sign.translate(_MINUS) for sign in _SIGN.findall(text)]
    for row, text in enumerate(with_digits or ()):
        found[row] = [*found[row], *map(_plain, _NUMBER.findall(text))]
    lengths = np.fromiter(map(len, found), np.int64, len(found))
    return Sequences.from_lengths(text_hashes([sign for each in found for sign in each]), lengths)


def matching(texts: Sequence[str], pattern: str) -> np.ndarray:
    found = pc.match_substring_regex(pa.array(texts, pa.string()), pattern)
    return found.to_numpy(zero_copy_only=False)


def only(terms: Sequences, wanted: np.ndarray) -> Sequences:
    places = np.flatnonzero(wanted)
    return Sequences(terms.values[places], np.searchsorted(places, terms.offsets))


def _split(texts: Sequence[str]) -> tuple[pa.Array, np.ndarray, np.ndarray, np.ndarray]:
    """The distinct tokens, their hashes, each token's index in those, and each text's offset."""
    split = pc.ascii_split_whitespace(pa.array(texts, pa.string()))
    encoded = split.flatten().dictionary_encode()
    spellings = encoded.dictionary
    # Most are words in small ASCII letters, which hash as they are. `rt` is too short to be one.
    is_plain = pc.and_(pc.ascii_is_alpha(spellings), pc.ascii_is_lower(spellings))
    is_plain = np.asarray(is_plain) & (pc.binary_length(spellings).to_numpy() > 2)
    hashes = np.empty(len(spellings), np.uint64)
    hashes[is_plain] = text_hashes(spellings.filter(is_plain)) | 1
    others = spellings.filter(~is_plain).to_pylist()
    hashes[~is_plain] = np.fromiter(map(_TERMS.__getitem__, others), np.uint64, len(others))
    return spellings, hashes, encoded.indices.to_numpy(), split.offsets.to_numpy().astype(np.int64)


def _plain(word: str) -> str:
    if word.isascii():
        return word
    return _ORNAMENT.sub(lambda it: "" if it[1] else unicodedata.normalize("NFKC", it[0]), word)


def _term(spelling: str) -> int:
    word = _plain(spelling)
    if word in PLACEHOLDERS or word.lower() in ("", "rt"):
        return 0
    is_word = word not in EMOTICONS and any(map(str.isalnum, word))
    if is_word or word in EMOTICONS or unicodedata.category(word[0]) in ("So", "Cn"):
        return xxh3_64_intdigest(word.lower().encode()) & ~1 | is_word
    return 0


_TERMS = Memo(_term)


def _pieces(word: str) -> tuple[np.ndarray, int]:
    """Their hashes, and how many words they count as."""
    found = list(_PIECE.finditer(_plain(word).lower()))
    characters = sum(piece.lastindex == 1 for piece in found)
    return text_hashes([piece[0] for piece in found]) | 1, len(found) - characters // 2
