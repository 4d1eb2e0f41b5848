"""What is kept of a post for comparing it: hashes, and no text.

Test sets and bans are stored with no text to make them again from, so the key and the shingles of
an ordinary text must never change. MinHash bands are derived when needed, and may.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.hashing import mix
from beam_pipelines.core.base.sequences import Sequences, ranges
from beam_pipelines.core.dedup import retweets
from beam_pipelines.core.dedup.terms import only, signs_of, terms_of, whole_terms_of

RULE_VERSION = 2  # Raised when fingerprints change, so that stored ones are made again.
FEWEST_WORDS = 8  # Shorter posts resemble each other by chance.

SCHEMA = pa.schema(
    {
        "key": pa.uint64(),  # Of its words and emoji, in order.
        "shingles": pa.large_list(pa.uint32()),  # Its word pairs. A short post has none.
        "signs": pa.uint64(),  # Of its signs, in order. 0 if it has none.
        "marks": pa.large_list(pa.uint32()),  # Each of its signs and emoji.
        "opening": pa.uint64(),  # Two hashes of its first words, which survive a cut.
        "is_cut": pa.bool_(),
    }
)

_OPENING_WORDS = (6, 13)
# A pair at 0.7 shares a MinHash band with probability 0.996, and one at 0.3 with 0.15.
_MINHASH_BANDS, _HASHES_IN_A_BAND = 20, 4
BANDS = len(_OPENING_WORDS) + _MINHASH_BANDS

_RETWEET_PARTS = frozenset({"rt", ":", "<user>", "<url>"})
_HASHES_AT_ONCE = 1 << 16  # They then stay in the processor's cache.


def fingerprint(texts: Sequence[str], with_digits: Sequence[str] | None = None) -> pa.Table:
    """For normalized texts. Given the same posts `with_digits`, their numbers count as signs."""
    column = pa.array(texts, pa.string())
    terms, signs = terms_of(column), signs_of(column, with_digits)
    words, owners = terms.words.values, terms.words.owners
    inside = (owners[1:] == owners[:-1]) & (terms.word_counts >= FEWEST_WORDS)[owners[1:]]
    shingles = _sets(mix(mix(words[:-1]) + words[1:])[inside], owners[1:][inside], len(texts))
    emoji = only(terms.whole, terms.whole.values & 1 == 0)
    marks = _sets(np.r_[emoji.values, signs.values], np.r_[emoji.owners, signs.owners], len(texts))
    short, long = _in_order(terms.words, _OPENING_WORDS)
    columns = [
        _keys(column, terms.whole),
        shingles,
        _in_order(signs)[0],
        marks,
        short << 32 | long >> 32,
    ]
    return pa.table([*columns, retweets.are_cut(column)], schema=SCHEMA)


def keys_of(texts: Sequence[str]) -> np.ndarray:
    """The `key` column alone."""
    column = pa.array(texts, pa.string())
    return _keys(column, whole_terms_of(column))


def _keys(texts: pa.Array, terms: Sequences) -> np.ndarray:
    keys = _in_order(terms)[0]
    for row in np.flatnonzero(terms.lengths == 0).tolist():  # Only signs and placeholders.
        rest = (word for word in texts[row].as_py().split() if word.lower() not in _RETWEET_PARTS)
        keys[row] = xxh3_64_intdigest(" ".join(rest).encode())
    return keys


def keys_of_beginnings(texts: Sequence[str]) -> Sequences:
    """For each text, the keys that it would have if it ended sooner, but not as a short post."""
    terms = whole_terms_of(texts)
    counts = np.maximum(terms.lengths - FEWEST_WORDS, 0)
    sums, starts = _running_sums(terms), terms.offsets[:-1]
    keys = sums[ranges(starts + FEWEST_WORDS, counts)] - np.repeat(sums[starts], counts)
    return Sequences.from_lengths(keys, counts)


def to_store(fingerprints: pa.Table) -> pa.Table:
    return fingerprints.select(["id", *SCHEMA.names])


def from_store(stored: pa.Table) -> pa.Table:
    """A test set that was stored under the first rule has only keys and shingles."""
    if "opening" not in stored.column_names:
        blank = fingerprint([""]).take(np.zeros(len(stored), np.int64))
        for name in ("signs", "marks", "is_cut"):
            stored = stored.append_column(name, blank[name])
        stored = stored.append_column("opening", stored["key"])
    return to_store(stored).cast(SCHEMA.insert(0, pa.field("id", pa.string())))


def bands(
    fingerprints: pa.Table, wanted: np.ndarray | bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """The wanted places that have shingles, and [places, BANDS] uint64. Near copies share a band.

    The first two bands, which are odd, come from a post's opening. The even ones are MinHash's.
    """
    shingles = blocks.to_sequences(fingerprints["shingles"])
    places = np.flatnonzero((shingles.lengths > 0) & wanted)
    opening = fingerprints["opening"].to_numpy()[places]
    of_opening = mix(np.array([opening >> 32, opening << 32])) | 1
    return places, np.concatenate([of_opening, _minhash(shingles.take(places)) >> 1 << 1]).T


def _minhash(shingles: Sequences) -> np.ndarray:
    """[bands, posts]"""
    count = _MINHASH_BANDS
    seeds = mix(np.arange(1, count * _HASHES_IN_A_BAND + 1, dtype=np.uint64)).astype(np.uint32) | 1
    lowest = np.empty((len(seeds), len(shingles)), np.uint32)
    for length, posts in _by_length(shingles.lengths):
        # [length, posts], so that the minimum runs along whole rows of memory.
        values = shingles.values[shingles.offsets[posts] + np.arange(length)[:, None]]
        step = max(1, _HASHES_AT_ONCE // values.size)
        for first in range(0, len(seeds), step):
            permuted = values * seeds[first : first + step, None, None]
            lowest[first : first + step, posts] = permuted.min(axis=1)
    found: np.ndarray = np.repeat(np.arange(count, dtype=np.uint64)[:, None], len(shingles), axis=1)
    for hashes in lowest.reshape(_HASHES_IN_A_BAND, count, len(shingles)):
        found = (found << 29 | found >> 35) * np.uint64(0x9E3779B97F4A7C15) + hashes
    return mix(found)


def _by_length(lengths: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((length, np.flatnonzero(lengths == length)) for length in np.unique(lengths))


def _in_order(terms: Sequences, limits: Sequence[int] = (1 << 40,)) -> list[np.ndarray]:
    """For each limit, a hash of each list's first so many terms."""
    sums, starts = _running_sums(terms), terms.offsets[:-1]
    return [sums[starts + np.minimum(terms.lengths, limit)] - sums[starts] for limit in limits]


def _running_sums(terms: Sequences) -> np.ndarray:
    places = ranges(np.zeros(len(terms), np.int64), terms.lengths).astype(np.uint64)
    return np.concatenate([np.zeros(1, np.uint64), np.cumsum(mix(terms.values + places))])


def _sets(hashes: np.ndarray, owners: np.ndarray, count: int) -> pa.Array:
    """For each owner, the distinct upper halves of its hashes, sorted."""
    tagged = np.sort(owners << 32 | (hashes >> 32).astype(np.int64))
    distinct = tagged[np.diff(tagged, prepend=-1) != 0]
    lengths = np.bincount(distinct >> 32, minlength=count)
    return blocks.to_list_array(Sequences.from_lengths(distinct.astype(np.uint32), lengths))
