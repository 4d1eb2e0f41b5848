"""A post's fingerprint, which has hashes and no text, and the LSH bands that follow from it.

Exact duplicates have the same `key`. Near duplicates have most of their shingles (hashed word
pairs) in common. To find those without comparing all pairs, each post gets a MinHash signature of
80 values, which is cut into 20 LSH bands of four. Two posts that share a band are a candidate pair.
A post that was cut off may share too few shingles with the whole one, so two more bands are hashes
of a post's first words.

Test sets and bans are stored with no text to make them again from, so the key and the shingles of
an ordinary text must never change. The bands are derived when they are needed, and may change.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.hashing import splitmix64
from beam_pipelines.core.base.sequences import Sequences, ranges
from beam_pipelines.core.dedup import retweets
from beam_pipelines.core.dedup.terms import Terms, signs_of, terms_of, words_and_emoji_of

RULE_VERSION = 2  # Raise this when fingerprints change, so that stored ones are made again.

SCHEMA = pa.schema(
    {
        "key": pa.uint64(),  # A hash of the words and emoji, in order.
        "shingles": pa.large_list(pa.uint32()),  # The set of word pairs. A short post has none.
        "signs": pa.uint64(),  # A hash of the signs, in order. It is 0 if there are none.
        "marks": pa.large_list(pa.uint32()),  # The set of signs and emoji.
        "opening": pa.uint64(),  # Two 32-bit hashes of the first words, which survive a cut.
        "is_cut": pa.bool_(),  # True if the post was cut off, as long retweets are.
    }
)

_MIN_WORDS = 8  # Shorter posts resemble each other by chance, so they get no shingles.
_OPENING_LENGTHS = (6, 13)  # In words.
# A pair with a Jaccard similarity of 0.7 shares a MinHash band with probability 0.996, and a pair
# at 0.3 with probability 0.15.
_MINHASH_BANDS = 20
_HASHES_PER_BAND = 4
BANDS = len(_OPENING_LENGTHS) + _MINHASH_BANDS

_OPENING_BIT = np.uint64(1)  # It is set in a band of the opening, and clear in a MinHash band.
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # The multiplier of Fibonacci hashing.
_HASHES_AT_ONCE = 1 << 16  # So many stay in the processor's cache.
_RETWEET_TOKENS = frozenset({"rt", ":", "<user>", "<url>"})


def fingerprint(texts: Sequence[str], with_digits: Sequence[str] | None = None) -> pa.Table:
    """Returns a row of SCHEMA for each normalized text.

    `with_digits` are the same posts with their numbers left in, which then count as signs.
    """
    column = pa.array(texts, pa.string())
    terms, signs = terms_of(column), signs_of(column, with_digits)
    columns = {
        "key": _keys(column, terms.words_and_emoji),
        "shingles": _shingles(terms),
        "signs": _list_hashes(signs),
        "marks": _marks(terms.emoji, signs),
        "opening": _openings(terms.words),
        "is_cut": retweets.are_cut(column),
    }
    return pa.table(columns, schema=SCHEMA)


def keys_of(texts: Sequence[str]) -> np.ndarray:
    """Returns the `key` column alone, which is less work than the whole fingerprint."""
    column = pa.array(texts, pa.string())
    return _keys(column, words_and_emoji_of(column))


def keys_and_openings(texts: Sequence[str]) -> pa.Table:
    """Returns those two columns alone."""
    column = pa.array(texts, pa.string())
    terms = terms_of(column)
    return pa.table(
        {"key": _keys(column, terms.words_and_emoji), "opening": _openings(terms.words)}
    )


def openings_of(texts: Sequence[str]) -> np.ndarray:
    """Returns the `opening` column alone."""
    return _openings(terms_of(texts).words)


def prefix_keys(texts: Sequence[str]) -> Sequences:
    """Returns, for each text, the keys of its proper prefixes of at least 8 terms."""
    terms = words_and_emoji_of(texts)
    counts = np.maximum(terms.lengths - _MIN_WORDS, 0)
    sums, starts = _running_sums(terms), terms.offsets[:-1]
    keys = sums[ranges(starts + _MIN_WORDS, counts)] - np.repeat(sums[starts], counts)
    return Sequences.from_lengths(keys, counts)


def to_store(fingerprints: pa.Table) -> pa.Table:
    """Returns the columns that a dataset stores: `id`, and those of SCHEMA."""
    return fingerprints.select(["id", *SCHEMA.names])


def from_store(stored: pa.Table) -> pa.Table:
    """Returns stored fingerprints with `id` and all of SCHEMA, whichever version wrote them.

    A test set that was stored under version 1 of the rule has only keys and shingles.
    """
    if "opening" not in stored.column_names:
        blank = fingerprint([""]).take(np.zeros(len(stored), np.int64))
        for name in ("signs", "marks", "is_cut"):
            stored = stored.append_column(name, blank[name])
        stored = stored.append_column("opening", stored["key"])
    return to_store(stored).cast(SCHEMA.insert(0, pa.field("id", pa.string())))


def lsh_bands(
    fingerprints: pa.Table, wanted: np.ndarray | bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of the wanted posts that have shingles, and the bands of those posts.

    The bands are [positions, BANDS] uint64. The first two come from the post's opening, and the
    others from its MinHash signature.
    """
    shingles = blocks.to_sequences(fingerprints["shingles"])
    positions = np.flatnonzero((shingles.lengths > 0) & wanted)
    openings = fingerprints["opening"].to_numpy()[positions]
    halves = np.array([openings >> 32, openings << 32])
    opening_bands = splitmix64(halves) | _OPENING_BIT
    minhash_bands = _band_hashes(_minhash_signatures(shingles.take(positions))) & ~_OPENING_BIT
    return positions, np.concatenate([opening_bands, minhash_bands]).T


def is_minhash_band(bands: np.ndarray) -> np.ndarray:
    """True for a band of the MinHash signature, and false for one of the opening."""
    return (bands & _OPENING_BIT) == 0


def _keys(texts: pa.Array, terms: Sequences) -> np.ndarray:
    """Hashes each text's terms. One with only signs and placeholders is hashed as it is written."""
    keys = _list_hashes(terms)
    for row in np.flatnonzero(terms.lengths == 0).tolist():
        tokens = texts[row].as_py().split()
        content = " ".join(token for token in tokens if token.lower() not in _RETWEET_TOKENS)
        keys[row] = xxh3_64_intdigest(content.encode())
    return keys


def _shingles(terms: Terms) -> pa.Array:
    words, posts = terms.words.values, terms.words.owners
    bigrams = splitmix64(splitmix64(words[:-1]) + words[1:])
    is_long_enough = terms.word_counts >= _MIN_WORDS
    is_shingle = (posts[:-1] == posts[1:]) & is_long_enough[posts[1:]]
    return _sets(bigrams[is_shingle], posts[1:][is_shingle], post_count=len(terms.words))


def _marks(emoji: Sequences, signs: Sequences) -> pa.Array:
    hashes = np.concatenate([emoji.values, signs.values])
    posts = np.concatenate([emoji.owners, signs.owners])
    return _sets(hashes, posts, post_count=len(signs))


def _openings(words: Sequences) -> np.ndarray:
    """Packs a hash of the short opening into the upper half, and of the long one into the lower."""
    sums, starts = _running_sums(words), words.offsets[:-1]
    short, long = (
        sums[starts + np.minimum(words.lengths, length)] - sums[starts]
        for length in _OPENING_LENGTHS
    )
    return (short << 32) | (long >> 32)


def _list_hashes(lists: Sequences) -> np.ndarray:
    """Returns a hash of each list that depends on its order. That of an empty list is 0."""
    return np.diff(_running_sums(lists)[lists.offsets])


def _running_sums(lists: Sequences) -> np.ndarray:
    """Returns [values + 1] sums of the values, each of which is hashed with its index in its list.

    So the hash of any prefix of a list is the sum at its end, less the sum at its start.
    """
    indices = ranges(np.zeros(len(lists), np.int64), lists.lengths).astype(np.uint64)
    return np.concatenate([np.zeros(1, np.uint64), np.cumsum(splitmix64(lists.values + indices))])


def _sets(hashes: np.ndarray, posts: np.ndarray, post_count: int) -> pa.Array:
    """Returns a sorted set for each post, of the upper 32 bits of the hashes that belong to it."""
    # With the post's number above each hash, one sort orders all the sets.
    tagged = np.sort((posts << 32) | (hashes >> 32).astype(np.int64))
    distinct = tagged[np.diff(tagged, prepend=-1) != 0]
    lengths = np.bincount(distinct >> 32, minlength=post_count)
    return blocks.to_list_array(Sequences.from_lengths(distinct.astype(np.uint32), lengths))


def _minhash_signatures(shingles: Sequences) -> np.ndarray:
    """Returns [permutations, posts] uint32: each post's lowest shingle under each permutation.

    A permutation multiplies by an odd number, modulo 2**32.
    """
    permutations = _MINHASH_BANDS * _HASHES_PER_BAND
    multipliers = splitmix64(np.arange(1, permutations + 1, dtype=np.uint64)).astype(np.uint32) | 1
    signatures = np.empty((permutations, len(shingles)), np.uint32)
    lengths = shingles.lengths
    for length in np.unique(lengths):
        posts = np.flatnonzero(lengths == length)
        # The shape is [length, posts], so that the minimum runs along whole rows of memory.
        values = shingles.values[shingles.offsets[posts] + np.arange(length)[:, None]]
        step = max(1, _HASHES_AT_ONCE // values.size)
        for first in range(0, permutations, step):
            permuted = values * multipliers[first : first + step, None, None]
            signatures[first : first + step, posts] = permuted.min(axis=1)
    return signatures


def _band_hashes(signatures: np.ndarray) -> np.ndarray:
    """Returns [MinHash bands, posts] uint64: a hash of each band's number and its four values."""
    post_count = signatures.shape[1]
    band_numbers = np.arange(_MINHASH_BANDS, dtype=np.uint64)
    bands: np.ndarray = np.repeat(band_numbers[:, None], post_count, axis=1)
    for values in signatures.reshape(_HASHES_PER_BAND, _MINHASH_BANDS, post_count):
        rotated = (bands << 29) | (bands >> 35)
        bands = rotated * _GOLDEN_RATIO + values
    return splitmix64(bands)
