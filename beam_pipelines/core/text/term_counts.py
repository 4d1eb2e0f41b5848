"""Counts the terms that a lexicon or a vocabulary is learnt from, a block at a time.

A table of counts has `term`, `hash`, `count`, and the `posts` that sharing.py describes.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.hashing import mix, text_hashes
from beam_pipelines.core.text.distinct_words import split_words
from beam_pipelines.core.text.hashtags import has_inner_capitals
from beam_pipelines.core.text.letter_case import lower
from beam_pipelines.core.text.sharing import (
    FEWEST_POSTS,
    LONG_NUMBER,
    Tokens,
    bare,
    is_shared,
    merge_posts,
)

_LONGEST_TERM = 60
_HASHTAG = re.compile(r"#([^\W_]+)")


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
