"""Counts the terms that a lexicon or a vocabulary is learnt from, a block at a time.

Only a term that several distinct posts share may be stored whole in a preprocessing.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.blocks import split_words
from beam_pipelines.core.base.hashing import mix, text_hashes
from beam_pipelines.core.normalizers.hashtags import has_inner_capitals
from beam_pipelines.core.normalizers.scripts import lower

FEWEST_POSTS = 3
LONG_NUMBER = r"\p{Nd}{5}"  # Never stored, however many posts share it. In RE2's syntax.

# A text longer than any platform's posts is a document, whose passages count as posts.
_LONGEST_POST, _WORDS_IN_A_PASSAGE = 40_000, 100
_HANDLE = r"^[@＠]|^<user>$"
_VARIES_IN_COPIES = r"^\PL*$|[@＠/]|^<\w+>$|^http\W*$"
_AROUND_WORDS = "!\"$%&'()*+,-./:;<=>?[\\]^_`{|}~…“”‘’«»"


_LONGEST_TERM = 60
_HASHTAG = re.compile(r"#([^\W_]+)")


# Which terms several distinct posts share. Only those may be stored whole in a preprocessing.
#
# Each post has a key that its retweets and copies have too. A term's `posts` are the highest few of
# the keys that it is found under, padded with zeros: enough to tell, and they merge across blocks.


@dataclass(frozen=True)
class Tokens:
    """The texts of a block, cut at white space."""

    spellings: pa.Array  # The distinct tokens.
    bare: pa.Array  # The same, in lower case and without the punctuation around them.
    uses: np.ndarray  # [tokens], indices into `spellings`.
    posts: np.ndarray  # [tokens], ascending.

    @classmethod
    def of(cls, texts: pa.Array, split: pa.ListArray) -> Self:
        tokens = pc.list_flatten(split).dictionary_encode()
        posts = pc.list_parent_indices(split).to_numpy()
        is_document = pc.utf8_length(texts).to_numpy() > _LONGEST_POST
        if is_document.any():
            places = np.arange(len(posts)) - split.offsets.to_numpy()[posts]
            starts = (places == 0) | (is_document[posts] & (places % _WORDS_IN_A_PASSAGE == 0))
            posts = np.cumsum(starts) - 1
        return cls(tokens.dictionary, bare(tokens.dictionary), tokens.indices.to_numpy(), posts)

    def keys(self) -> np.ndarray:
        """[tokens] uint32: the key of each token's post, or 0 in a retweet that was cut off.

        It is the lowest hash of the post's word pairs, so most near copies have it too. Of a
        retweet, only what follows `RT @name` counts.
        """
        posts, uses = self.posts, self.uses
        if not len(posts):
            return np.zeros(0, np.uint32)
        is_last = np.append(posts[1:] != posts[:-1], True)
        marks = np.flatnonzero(np.asarray(pc.equal(self.bare, "rt"))[uses] & ~is_last)
        marks = marks[self._holds(_HANDLE, uses[marks + 1])]
        last_mark = np.full(posts[-1] + 1, -1)
        np.maximum.at(last_mark, posts[marks], marks)

        is_word = ~np.asarray(pc.match_substring_regex(self.spellings, _VARIES_IN_COPIES))
        counted = is_word[uses] & (np.arange(len(uses)) > last_mark[posts])
        words, owners = _rough_hashes(self.bare)[uses[counted]], posts[counted]
        before = np.roll(words, 1) * (np.diff(owners, prepend=-1) == 0)
        lowest = np.full(len(last_mark), 2**64 - 1, np.uint64)
        np.minimum.at(lowest, owners, mix(words + before * np.uint64(3)))
        keys = lowest.astype(np.uint32) | 1

        ends = np.flatnonzero(is_last & (last_mark[posts] >= 0))
        keys[posts[ends[self._holds(r"(…|\.\.\.)$", uses[ends])]]] = 0
        return keys[posts]

    def _holds(self, pattern: str, indices: np.ndarray) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(self.spellings.take(indices), pattern))


def bare(tokens: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.utf8_trim(tokens, _AROUND_WORDS))


def _rough_hashes(words: pa.Array) -> np.ndarray:
    """From each word's length and its first and last eight bytes, with no loop in Python."""
    words = words.cast(pa.string())
    _, offsets, data = words.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(words) + 1, 4 * words.offset)
    padded = data.to_pybytes() + bytes(8)
    eights = np.ndarray(len(padded) - 7, "<u8", padded, strides=1)  # One starts at every byte.
    starts, lengths = bounds[:-1], np.diff(bounds)
    beyond = (8 * np.maximum(8 - lengths, 0)).astype(np.uint64)  # Bits that are the next word's.
    first, last = eights[starts] << beyond, eights[np.maximum(bounds[1:] - 8, starts)] << beyond
    return mix(mix(first + lengths.astype(np.uint64)) + last)


def merge_posts(terms: np.ndarray, keys: np.ndarray, size: int) -> np.ndarray:
    """[size, FEWEST_POSTS], from each use's term index and its key, or its row of keys."""
    if keys.ndim == 2:
        found = np.flatnonzero(keys > 0)
        terms, keys = terms[found // FEWEST_POSTS], keys.ravel()[found]
    posts = np.zeros((FEWEST_POSTS, size), np.uint32)
    for highest in posts:
        np.maximum.at(highest, terms, keys)
        lower = np.flatnonzero(keys < highest[terms])
        terms, keys = terms[lower], keys[lower]
    return posts.T


def is_shared(posts: np.ndarray) -> np.ndarray:
    return posts[:, -1] > 0


# Counts the terms that a lexicon or a vocabulary is learnt from, a block at a time.
#
# A table of counts has `term`, `hash`, `count`, and the `posts` that sharing.py describes.


class WordCounts(dict[str, int]):
    """From the rows of `commonest`. `rare` has the keys of the posts of each word not shared."""

    def __init__(self, rows: Iterable[Sequence[Any]]) -> None:
        self.rare: dict[str, Sequence[int]] = {}
        for row in rows:
            self[row[0]] = row[1]
            if not row[-1]:
                self.rare[row[0]] = row[2:]


def count_words(texts: pa.Array) -> pa.Table:
    tokens = Tokens.of(texts, pc.ascii_split_whitespace(texts))
    table = _table(tokens.spellings, tokens.uses, tokens.keys())
    return table.filter(pc.not_equal(table["term"], ""))


def count_characters(texts: pa.Array) -> pa.Table:
    counts = Counter("".join(texts.to_pylist()))
    table = _table(pa.array(counts, pa.string()), np.zeros(0, int), np.zeros(0, np.uint32))
    return table.set_column(2, "count", pa.array(counts.values(), pa.int64()))


def count_lexicon_terms(raws: pa.Array, language: str) -> Iterator[pa.Table]:
    """Tables of `word`, of `two words` and of `#SpeltWithCapitals`."""
    tokens = Tokens.of(raws, split_words(raws))
    keys, words = tokens.keys(), tokens.bare
    if (dotless := lower("I", language)) != "i":
        words = bare(pc.replace_substring(tokens.spellings, "I", dotless))
    words = pc.if_else(pc.and_not(pc.utf8_is_alnum(words), pc.utf8_is_digit(words)), words, None)
    words = pc.if_else(_may_be_stored(words), words, None).dictionary_encode()
    ids = words.indices.fill_null(-1).to_numpy().astype(np.int64)[tokens.uses]
    singles = _table(words.dictionary, ids[ids >= 0], keys[ids >= 0])
    yield singles

    adjacent = (tokens.posts[1:] == tokens.posts[:-1]) & (ids[1:] >= 0) & (ids[:-1] >= 0)
    pairs = pa.array((ids[:-1] << 32 | ids[1:])[adjacent]).dictionary_encode()
    first, second = np.divmod(pairs.dictionary.to_numpy(), 1 << 32)
    bigrams = pc.binary_join_element_wise(*map(words.dictionary.take, (first, second)), " ")
    hashes = singles["hash"].to_numpy()
    yield _table(
        bigrams, pairs.indices.to_numpy(), keys[1:][adjacent], mix(hashes[first]) + hashes[second]
    )

    tagged = np.asarray(pc.match_substring_regex(tokens.spellings, r"#[^#]+\p{Lu}"))
    spelt: list[list[str]] = [
        [f"#{tag}" for tag in _HASHTAG.findall(spelling) if has_inner_capitals(tag)]
        for spelling in tokens.spellings.filter(tagged).to_pylist()
    ]
    places = np.flatnonzero(tagged[tokens.uses])
    by_use = pa.array(spelt, pa.list_(pa.string())).take(np.cumsum(tagged)[tokens.uses[places]] - 1)
    tags = by_use.flatten().dictionary_encode()
    owners = places[pc.list_parent_indices(by_use).to_numpy()]
    table = _table(tags.dictionary, tags.indices.to_numpy(), keys[owners])
    yield table.filter(_may_be_stored(tags.dictionary))


def commonest(table: pa.Table, most: int, shared_only: bool) -> list[tuple[Any, ...]]:
    """Sums the blocks' counts: rows of term, count and, unless `shared_only`, the posts' keys."""
    distinct = table["hash"].combine_chunks().dictionary_encode()
    terms, hashes = distinct.indices.to_numpy(), distinct.dictionary.to_numpy()
    counts = np.bincount(terms, table["count"].to_numpy()).astype(np.int64)
    keys = table["posts"].combine_chunks().flatten().to_numpy().reshape(-1, FEWEST_POSTS)
    posts = merge_posts(terms, keys, len(hashes))
    top = np.flatnonzero(is_shared(posts) | (not shared_only))
    top = top[np.lexsort((hashes[top], -counts[top]))[:most]]
    row_of = np.zeros(len(hashes), np.int64)
    row_of[terms] = np.arange(len(terms))
    columns = [table["term"].take(row_of[top]).to_pylist(), counts[top].tolist()]
    return list(zip(*columns, *([] if shared_only else posts[top].T.tolist()), strict=True))


def _may_be_stored(terms: pa.Array) -> pa.Array:
    is_short = pc.less_equal(pc.utf8_length(terms), _LONGEST_TERM)
    return pc.and_not(is_short, pc.match_substring_regex(terms, LONG_NUMBER))


def _table(
    terms: pa.Array, uses: np.ndarray, keys: np.ndarray, hashes: np.ndarray | None = None
) -> pa.Table:
    posts = merge_posts(uses, keys, len(terms))
    return pa.table(
        {
            "term": terms.cast(pa.string()),
            "hash": text_hashes(terms) if hashes is None else hashes,
            "count": np.bincount(uses, minlength=len(terms)),
            "posts": pa.FixedSizeListArray.from_arrays(posts.ravel(), FEWEST_POSTS),
        }
    )
