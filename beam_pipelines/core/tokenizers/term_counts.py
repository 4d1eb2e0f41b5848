"""Counts the terms that a lexicon or a vocabulary is learnt from, a block at a time.

Only a term that MIN_POSTS distinct posts share may be stored whole in a preprocessing. To tell,
each post has a key, which its retweets and copies have too. A term keeps the highest MIN_POSTS of
the keys that it is found under, padded with zeros. Those are enough, and they merge across blocks.

Where authors are known, the term must have MIN_POSTS of those too, which are counted in the same
way. A post with no author has its own key for one.

A count table has the columns `term`, `hash`, `count` and `posts`, which holds those post keys.
If authors are counted, their keys are in the column `authors`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.blocks import split_words, with_column
from beam_pipelines.core.base.hashing import splitmix64, text_hashes
from beam_pipelines.core.normalizers.hashtags import has_inner_capitals
from beam_pipelines.core.normalizers.patterns import RETWEET_WORD
from beam_pipelines.core.normalizers.scripts import lower

MIN_POSTS = 3
LONG_NUMBER = r"\p{Nd}{5}"  # This RE2 pattern is never stored, however many posts share it.

# A text longer than any platform's posts is a document, whose passages count as posts.
_LONGEST_POST, _WORDS_PER_PASSAGE = 40_000, 100
_LONGEST_TERM = 60

_HANDLE = r"^[@＠]|^<user>$"
_VARIES_IN_COPIES = r"^\PL*$|[@＠/]|^<\w+>$|^http\W*$"
_PUNCTUATION_AROUND_WORDS = "!\"$%&'()*+,-./:;<=>?[\\]^_`{|}~…“”‘’«»"
_HASHTAG = re.compile(r"#([^\W_]+)")

_BITS_PER_WORD_ID = 32  # A bigram is two word ids in one int64.


class WordCounts(dict[str, int]):
    """The count of each word, from the rows that `most_common_terms` returns.

    `rare` has the post keys of each word that too few posts share, or its authors' keys if those
    are too few.
    """

    def __init__(self, rows: Iterable[Sequence[Any]]) -> None:
        self.rare: dict[str, Sequence[int]] = {}
        for row in rows:
            word = row[0]
            self[word] = row[1]
            if not row[-1]:  # The post keys end the row, and are padded with zeros.
                self.rare[word] = row[2:]


def count_words(texts: pa.Array, authors: pa.Array | None = None) -> pa.Table:
    """Returns a count table of the words of normalized texts. `authors` has each one's, or null."""
    tokens = _Tokens.from_split(texts, pc.ascii_split_whitespace(texts))
    table = _count_table(tokens.spellings, tokens.ids, tokens.keys(authors))
    return table.filter(pc.not_equal(table["term"], ""))


def count_characters(texts: pa.Array) -> pa.Table:
    """Returns a count table of characters. It has no post keys, since any one may be stored."""
    counts = Counter("".join(texts.to_pylist()))
    table = _count_table(
        pa.array(counts, pa.string()), np.zeros(0, int), np.zeros((0, 1), np.uint32)
    )
    return with_column(table, "count", pa.array(counts.values(), pa.int64()))


def count_lexicon_terms(
    raws: pa.Array, language: str, authors: pa.Array | None = None
) -> Iterator[pa.Table]:
    """Yields three count tables of raw posts: of `word`, `two words` and `#SpeltWithCapitals`."""
    tokens = _Tokens.from_split(raws, split_words(raws))
    keys, words = tokens.keys(authors), tokens.bare
    small_i = lower("I", language)
    if small_i != "i":
        words = _bare(pc.replace_substring(tokens.spellings, "I", small_i))
    words = pc.if_else(pc.and_not(pc.utf8_is_alnum(words), pc.utf8_is_digit(words)), words, None)
    words = pc.if_else(_may_be_stored(words), words, None).dictionary_encode()
    ids = words.indices.fill_null(-1).to_numpy().astype(np.int64)[tokens.ids]  # -1 is no word.
    unigrams = _count_table(words.dictionary, ids[ids >= 0], keys[ids >= 0])
    yield unigrams

    adjacent = (tokens.posts[1:] == tokens.posts[:-1]) & (ids[1:] >= 0) & (ids[:-1] >= 0)
    pairs = pa.array((ids[:-1] << _BITS_PER_WORD_ID | ids[1:])[adjacent]).dictionary_encode()
    first, second = np.divmod(pairs.dictionary.to_numpy(), 1 << _BITS_PER_WORD_ID)
    bigrams = pc.binary_join_element_wise(*map(words.dictionary.take, (first, second)), " ")
    word_hashes = unigrams["hash"].to_numpy()
    hashes = splitmix64(word_hashes[first]) + word_hashes[second]
    yield _count_table(bigrams, pairs.indices.to_numpy(), keys[1:][adjacent], hashes)

    yield _count_hashtag_spellings(tokens, keys)


def most_common_terms(table: pa.Table, limit: int, shared_only: bool) -> list[tuple[Any, ...]]:
    """Sums count tables that have been concatenated, and returns the `limit` commonest terms.

    A row has the term and its count. Unless `shared_only`, its MIN_POSTS post keys follow.
    """
    distinct = table["hash"].combine_chunks().dictionary_encode()
    term_ids, hashes = distinct.indices.to_numpy(), distinct.dictionary.to_numpy()
    counts = np.bincount(term_ids, table["count"].to_numpy()).astype(np.int64)
    post_keys = merge_post_keys(term_ids, _key_matrix(table["posts"]), len(hashes))
    if "authors" in table.column_names:
        author_keys = merge_post_keys(term_ids, _key_matrix(table["authors"]), len(hashes))
        post_keys = np.where(is_shared(author_keys)[:, None], post_keys, author_keys)
    top = np.flatnonzero(is_shared(post_keys)) if shared_only else np.arange(len(hashes))
    top = top[np.lexsort((hashes[top], -counts[top]))[:limit]]
    row_of_term = np.zeros(len(hashes), np.int64)
    row_of_term[term_ids] = np.arange(len(term_ids))
    columns = [table["term"].take(row_of_term[top]).to_pylist(), counts[top].tolist()]
    if not shared_only:
        columns += post_keys[top].T.tolist()
    return list(zip(*columns, strict=True))


def merge_post_keys(term_ids: np.ndarray, keys: np.ndarray, term_count: int) -> np.ndarray:
    """Returns [term_count, MIN_POSTS]: each term's highest distinct keys, padded with zeros.

    Each occurrence of a term has its id in `term_ids`, and one key or a row of them in `keys`.
    """
    if keys.ndim == 2:
        nonzero = np.flatnonzero(keys > 0)
        term_ids, keys = term_ids[nonzero // MIN_POSTS], keys.ravel()[nonzero]
    post_keys = np.zeros((MIN_POSTS, term_count), np.uint32)
    for highest in post_keys:
        np.maximum.at(highest, term_ids, keys)
        remaining = np.flatnonzero(keys < highest[term_ids])
        term_ids, keys = term_ids[remaining], keys[remaining]
    return post_keys.T


def is_shared(post_keys: np.ndarray) -> np.ndarray:
    """Returns [terms] bool: True for the terms that MIN_POSTS distinct posts hold."""
    return post_keys[:, -1] > 0


def _key_matrix(column: pa.ChunkedArray) -> np.ndarray:
    return column.combine_chunks().flatten().to_numpy().reshape(-1, MIN_POSTS)


@dataclass(frozen=True)
class _Tokens:
    """The texts of a block, cut at white space."""

    spellings: pa.Array  # These are the distinct tokens.
    bare: pa.Array  # These are the same, in lower case and without the punctuation around them.
    ids: np.ndarray  # [tokens]: indices into `spellings`.
    posts: np.ndarray  # [tokens]: the number of each token's post or passage, ascending.
    texts: np.ndarray  # [tokens]: the index of each token's text.

    @classmethod
    def from_split(cls, texts: pa.Array, split: pa.ListArray) -> Self:
        tokens = pc.list_flatten(split).dictionary_encode()
        posts = owners = pc.list_parent_indices(split).to_numpy()
        is_document = pc.utf8_length(texts).to_numpy() > _LONGEST_POST
        if is_document.any():
            positions = np.arange(len(posts)) - split.offsets.to_numpy()[posts]
            starts_passage = is_document[posts] & (positions % _WORDS_PER_PASSAGE == 0)
            posts = np.cumsum((positions == 0) | starts_passage) - 1
        return cls(
            tokens.dictionary, _bare(tokens.dictionary), tokens.indices.to_numpy(), posts, owners
        )

    def keys(self, authors: pa.Array | None) -> np.ndarray:
        """Returns [tokens, 1 or 2] uint32: each token's post key and, if wanted, its author's."""
        post_keys = self.post_keys()
        if authors is None:
            return post_keys[:, None]
        hashes = text_hashes(authors.fill_null("")).astype(np.uint32) | 1
        is_known = np.asarray(authors.is_valid())[self.texts] & (post_keys > 0)
        return np.column_stack([post_keys, np.where(is_known, hashes[self.texts], post_keys)])

    def post_keys(self) -> np.ndarray:
        """Returns [tokens] uint32: the key of each token's post, or 0 in a retweet that was cut.

        The key is the lowest hash of the post's bigrams, so most near copies have it too. Of a
        retweet, only what follows `RT @name` counts.
        """
        posts, ids = self.posts, self.ids
        if not len(posts):
            return np.zeros(0, np.uint32)
        is_last = np.append(posts[1:] != posts[:-1], True)
        markers = np.flatnonzero(np.asarray(pc.equal(self.bare, RETWEET_WORD))[ids] & ~is_last)
        markers = markers[self._matches(_HANDLE, ids[markers + 1])]
        last_marker = np.full(posts[-1] + 1, -1)  # [posts]; it stays -1 but in retweets.
        np.maximum.at(last_marker, posts[markers], markers)

        is_word = ~np.asarray(pc.match_substring_regex(self.spellings, _VARIES_IN_COPIES))
        counted = is_word[ids] & (np.arange(len(ids)) > last_marker[posts])
        hashes, post_of_word = _rough_hashes(self.bare)[ids[counted]], posts[counted]
        follows_a_word = np.diff(post_of_word, prepend=-1) == 0
        previous = np.where(follows_a_word, np.roll(hashes, 1), np.uint64(0))
        lowest = np.full(len(last_marker), np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(lowest, post_of_word, splitmix64(hashes + previous * np.uint64(3)))
        keys = lowest.astype(np.uint32) | 1  # Zero is kept for no post.

        retweet_ends = np.flatnonzero(is_last & (last_marker[posts] >= 0))
        is_cut = self._matches(r"(…|\.\.\.)$", ids[retweet_ends])
        keys[posts[retweet_ends[is_cut]]] = 0
        return keys[posts]

    def _matches(self, pattern: str, ids: np.ndarray) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(self.spellings.take(ids), pattern))


def _count_hashtag_spellings(tokens: _Tokens, keys: np.ndarray) -> pa.Table:
    """Returns a count table of the hashtags whose capitals mark their words."""
    is_candidate = np.asarray(pc.match_substring_regex(tokens.spellings, r"#[^#]+\p{Lu}"))
    tags_by_candidate: list[list[str]] = [
        [f"#{tag}" for tag in _HASHTAG.findall(spelling) if has_inner_capitals(tag)]
        for spelling in tokens.spellings.filter(is_candidate).to_pylist()
    ]
    positions = np.flatnonzero(is_candidate[tokens.ids])
    candidates = np.cumsum(is_candidate)[tokens.ids[positions]] - 1
    tags_by_position = pa.array(tags_by_candidate, pa.list_(pa.string())).take(candidates)
    tags = tags_by_position.flatten().dictionary_encode()
    position_of_tag = positions[pc.list_parent_indices(tags_by_position).to_numpy()]
    table = _count_table(tags.dictionary, tags.indices.to_numpy(), keys[position_of_tag])
    return table.filter(_may_be_stored(tags.dictionary))


def _count_table(
    terms: pa.Array, term_ids: np.ndarray, keys: np.ndarray, hashes: np.ndarray | None = None
) -> pa.Table:
    """Counts the distinct `terms`, from the term id and the `_Tokens.keys` of each occurrence."""
    columns = {
        "term": terms.cast(pa.string()),
        "hash": text_hashes(terms) if hashes is None else hashes,
        "count": np.bincount(term_ids, minlength=len(terms)),
    }
    for name, column in zip(("posts", "authors"), keys.T, strict=False):
        highest = merge_post_keys(term_ids, np.ascontiguousarray(column), len(terms))
        columns[name] = pa.FixedSizeListArray.from_arrays(highest.ravel(), MIN_POSTS)
    return pa.table(columns)


def _may_be_stored(terms: pa.Array) -> pa.Array:
    is_short = pc.less_equal(pc.utf8_length(terms), _LONGEST_TERM)
    return pc.and_not(is_short, pc.match_substring_regex(terms, LONG_NUMBER))


def _bare(tokens: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.utf8_trim(tokens, _PUNCTUATION_AROUND_WORDS))


def _rough_hashes(words: pa.Array) -> np.ndarray:
    """Hashes each word's length and its first and last eight bytes, with no loop in Python."""
    words = words.cast(pa.string())
    _, offsets, data = words.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(words) + 1, 4 * words.offset)
    padded = data.to_pybytes() + bytes(8)
    windows = np.ndarray(len(padded) - 7, "<u8", padded, strides=1)  # One starts at every byte.
    starts, lengths = bounds[:-1], np.diff(bounds)
    # The window of a short word also holds bits of the next one, which are shifted out.
    extra_bits = (8 * np.maximum(8 - lengths, 0)).astype(np.uint64)
    first = windows[starts] << extra_bits
    last = windows[np.maximum(bounds[1:] - 8, starts)] << extra_bits
    return splitmix64(splitmix64(first + lengths.astype(np.uint64)) + last)
