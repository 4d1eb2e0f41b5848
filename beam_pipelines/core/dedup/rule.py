"""The rule: which posts are duplicates, which of two stays, and the reason given to the other.

Exact duplicates have the same key and the same signs. Near duplicates have a Jaccard similarity of
at least 0.7 on their shingles, or else one is a cut-off part of the other. Only candidate pairs,
which share an LSH band, are tested for that. In a pair, the *suspect* is the post that may be
dropped, and the *source* is the post that it may repeat.

Every post has a rank, and is dropped when it matches a post of lower rank. So what is kept depends
neither on the order of the input nor on the way in which candidates are brought together.

A rank is one uint64, so that comparing two numbers compares these fields in turn:

    3 bits    the post's Priority
    1 bit     set if the post was cut off
    1 bit     set if the post has no time
    59 bits   the post's time, or else the upper bits of its text's hash

The functions take tables of fingerprints, and name a post by its *position* in such a table.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.dedup import fingerprint
from beam_pipelines.core.settings import Dedup

RANK_COLUMNS = ("rank", "hash", "tie")  # Posts are sorted by these in turn, and the first stays.

_TIME_BITS = 59
_MAX_TIME = (1 << _TIME_BITS) - 1
_TIME_OFFSET = 1 << (_TIME_BITS - 1)  # It makes the times before 1970 positive too.
_NO_TIME_BIT = np.uint64(1 << _TIME_BITS)
_CUT_BIT = np.uint64(1 << (_TIME_BITS + 1))
_PRIORITY_SHIFT = _TIME_BITS + 2

_MIN_JACCARD = 0.7
_MAX_SHINGLES_LOST_AT_A_CUT = 2  # Half a word, hashtag or link is left there.
_MIN_SHINGLES_BEFORE_A_CUT = 6
_SET_MEMBERS_AT_ONCE = 1 << 21  # This bounds the memory that comparing many pairs takes.


class Priority(IntEnum):
    """What kind of post it is. Of two duplicates, the one with the lower value stays."""

    EXCLUDED = 0  # A post of a test set. It is never dropped itself.
    STORED = 1  # A post that the dataset already holds. It is never dropped either.
    ORIGINAL = 2
    MANUAL_RETWEET = 3  # A post that credits another, as in `So true RT @ada …` or `… via @ada`.
    RETWEET = 4


class Verdict(NamedTuple):
    """Why a post is dropped and, for a duplicate, the id of the post that it repeats."""

    reason: str
    duplicate_of: str | None


class Pairs(NamedTuple):
    """Pairs of posts, as two arrays of positions: `suspects[i]` may repeat `sources[i]`."""

    suspects: np.ndarray
    sources: np.ndarray

    def select(self, mask: np.ndarray) -> "Pairs":
        return Pairs(self.suspects[mask], self.sources[mask])


def with_ranks(
    fingerprints: pa.Table,
    priorities: np.ndarray | Priority,
    hashes: np.ndarray,
    created_at: pa.ChunkedArray | None = None,
    ties: pa.ChunkedArray | None = None,
) -> pa.Table:
    """Appends RANK_COLUMNS to the fingerprints.

    `hashes` are those of the texts. `ties` are strings that decide between equal texts.
    """
    time_fields = _NO_TIME_BIT | (hashes >> (64 - _TIME_BITS))
    if created_at is not None:
        times = created_at.cast(pa.int64()).fill_null(0).to_numpy() + _TIME_OFFSET
        times = times.clip(0, _MAX_TIME).view(np.uint64)
        time_fields = np.where(created_at.is_valid(), times, time_fields)
    cut_bits = np.where(fingerprints["is_cut"].to_numpy(), _CUT_BIT, np.uint64(0))
    ranks = (np.asarray(priorities, np.uint64) << _PRIORITY_SHIFT) | cut_bits | time_fields
    return (
        fingerprints.append_column("rank", pa.array(ranks))
        .append_column("hash", pa.array((hashes >> 32).astype(np.uint32)))
        .append_column("tie", pa.repeat("", len(hashes)) if ties is None else ties)
    )


def rank_stored(stored: pa.Table, excluded: np.ndarray | bool) -> pa.Table:
    """Ranks a dataset's fingerprints before any new post. `excluded` marks those of test sets."""
    priorities = np.where(excluded, Priority.EXCLUDED, Priority.STORED)
    return with_ranks(fingerprint.from_store(stored), priorities, stored["key"].to_numpy())


def exact_duplicates(posts: pa.Table, dedup: Dedup) -> Pairs:
    """Returns each post that is dropped as an exact duplicate, with the first post of its group.

    `posts` need only `key`, `signs` and RANK_COLUMNS. A test post is matched whatever its signs.
    """
    keys, ranks = posts["key"].to_numpy(), posts["rank"].to_numpy()
    positions = _positions_of_repeats(keys)
    positions = positions[_argsort_by_rank(posts.select(RANK_COLUMNS).take(positions))]

    matches_test_post = np.isin(keys[positions], keys[_is_excluded(ranks)])
    groups = keys[positions] + np.where(matches_test_post, 0, posts["signs"].to_numpy()[positions])
    by_group = np.argsort(groups, kind="stable")  # Within a group, they stay in order of rank.
    suspects = positions[by_group]
    sources = suspects[blocks.run_starts(groups[by_group])]

    may_drop = _may_drop(ranks[suspects], ranks[sources], deduplicating=dedup != "none")
    return Pairs(suspects, sources).select(may_drop & (suspects != sources))


def candidate_pairs(
    bands: np.ndarray, ranks: np.ndarray, hashes: np.ndarray, dedup: Dedup
) -> Pairs:
    """Pairs posts that share a band. The arrays have an entry for each band of each post.

    The posts that share a band are a bucket. Each is paired only with the bucket's first post and
    with the one before it, so the work is linear in a bucket's size. The pairs are indices into
    the arrays.
    """
    shared = _positions_of_repeats(bands)
    order = shared[np.lexsort((hashes[shared], ranks[shared], bands[shared]))]
    bucket_starts = blocks.run_starts(bands[order])
    followers = np.flatnonzero(bucket_starts != np.arange(len(order)))
    suspects = order[np.tile(followers, 2)]
    sources = order[np.concatenate([bucket_starts[followers], followers - 1])]

    suspect_ranks, source_ranks = ranks[suspects], ranks[sources]
    may_drop = _may_drop(suspect_ranks, source_ranks, deduplicating=dedup == "near")
    # A shared opening is evidence enough only where one of the two posts was cut off.
    either_is_cut = _is_cut(suspect_ranks) | _is_cut(source_ranks)
    is_likely = either_is_cut | fingerprint.is_minhash_band(bands[suspects])
    return Pairs(suspects, sources).select(may_drop & is_likely)


def is_near_duplicate(suspects: pa.Table, sources: pa.Table, pairs: Pairs) -> np.ndarray:
    """Checks each candidate pair exactly. `pairs` are positions in the two tables.

    The sources must be ranked, since a test post is matched whatever its emoji and signs.
    """

    def column(name: str) -> tuple[np.ndarray, np.ndarray]:
        return suspects[name].to_numpy()[pairs.suspects], sources[name].to_numpy()[pairs.sources]

    shingles = _overlap(suspects["shingles"], sources["shingles"], pairs)
    is_similar = shingles.jaccard >= _MIN_JACCARD
    suspect_is_cut, source_is_cut = column("is_cut")
    is_cut_off_part = (shingles.shared >= _MIN_SHINGLES_BEFORE_A_CUT) & (
        (suspect_is_cut & (shingles.only_in_suspect <= _MAX_SHINGLES_LOST_AT_A_CUT))
        | (source_is_cut & (shingles.only_in_source <= _MAX_SHINGLES_LOST_AT_A_CUT))
    )

    # One more emoji is decoration. Another in its place, or a sign as the only change, is meaning.
    marks = _overlap(suspects["marks"], sources["marks"], pairs)
    has_other_marks = (marks.only_in_suspect > 0) & (marks.only_in_source > 0)
    only_signs_differ = np.equal(*column("key")) & np.not_equal(*column("signs"))
    # A cut may leave half a number or half an emoticon, which says nothing of the meaning.
    is_part_of_whole = is_cut_off_part & (suspect_is_cut != source_is_cut)
    meaning_differs = (has_other_marks | only_signs_differ) & ~is_part_of_whole

    source_is_test_post = _is_excluded(sources["rank"].to_numpy()[pairs.sources])
    return (is_similar | is_cut_off_part) & (source_is_test_post | ~meaning_differs)


def near_duplicates(suspects: pa.Table, sources: pa.Table, candidates: Pairs) -> Pairs:
    """Returns each suspect that is dropped as a near duplicate, with one source that it matches.

    That is the source of lowest rank, which is the likeliest to be kept itself.
    """
    matches = candidates.select(is_near_duplicate(suspects, sources, candidates))
    sorted_position_of_source = np.argsort(_argsort_by_rank(sources))
    best_first = np.argsort(sorted_position_of_source[matches.sources], kind="stable")
    dropped, first_matches = np.unique(matches.suspects[best_first], return_index=True)
    return Pairs(dropped, matches.sources[best_first[first_matches]])


class PossibleMatches:
    """A quick test that rules out most posts as duplicates of any among a few given ones."""

    def __init__(self, fingerprints: pa.Table) -> None:
        self._keys = fingerprints["key"].to_numpy()
        self._openings = fingerprints["opening"].to_numpy() >> 32
        self._has_shingle = np.zeros(1 << 24, bool)  # By a shingle's upper 24 bits.
        self._has_shingle[pc.list_flatten(fingerprints["shingles"]).to_numpy() >> 8] = True

    def among(self, others: pa.Table) -> np.ndarray:
        """True for each of the other fingerprints that may match, or may begin in the same way."""
        shingles = blocks.to_sequences(others["shingles"])
        sums = np.append(0, np.cumsum(self._has_shingle[shingles.values >> 8]))
        shared = np.diff(sums[shingles.offsets])
        is_possible = (shared > 0) & (shared >= _MIN_JACCARD * shingles.lengths)
        is_possible |= np.isin(others["key"].to_numpy(), self._keys)
        return is_possible | np.isin(others["opening"].to_numpy() >> 32, self._openings)


def verdict_table(sources: pa.Table, reason: str) -> pa.Table:
    """Returns a Verdict's columns for the duplicate of each source.

    A duplicate of a test post gets the reason `excluded` in place of `reason`.
    """
    reasons = pc.if_else(_is_excluded(sources["rank"].to_numpy()), "excluded", reason)
    return pa.table([reasons, sources["id"]], Verdict._fields)


def _priorities(ranks: np.ndarray) -> np.ndarray:
    return ranks >> _PRIORITY_SHIFT


def _is_excluded(ranks: np.ndarray) -> np.ndarray:
    return _priorities(ranks) == Priority.EXCLUDED.value


def _is_new(ranks: np.ndarray) -> np.ndarray:
    return _priorities(ranks) > Priority.STORED.value


def _is_cut(ranks: np.ndarray) -> np.ndarray:
    return (ranks & _CUT_BIT) != 0


def _may_drop(
    suspect_ranks: np.ndarray, source_ranks: np.ndarray, *, deduplicating: bool
) -> np.ndarray:
    """Only new posts are dropped. Unless `deduplicating`, they must match a test post."""
    return _is_new(suspect_ranks) & (deduplicating | _is_excluded(source_ranks))


def _argsort_by_rank(posts: pa.Table) -> np.ndarray:
    order = pc.sort_indices(posts, [(name, "ascending") for name in RANK_COLUMNS])
    return order.to_numpy().view(np.int64)


def _positions_of_repeats(values: np.ndarray) -> np.ndarray:
    """Returns the positions of the values that occur more than once. Most do not."""
    order = np.argsort(values)
    equals_next = np.flatnonzero(np.diff(values[order]) == 0)
    is_repeated = np.zeros(len(values), bool)
    is_repeated[order[equals_next]] = True
    is_repeated[order[equals_next + 1]] = True
    return np.flatnonzero(is_repeated)


class _Overlap(NamedTuple):
    """How many members the two sets of each pair have in common, and how many apart."""

    shared: np.ndarray
    only_in_suspect: np.ndarray
    only_in_source: np.ndarray

    @property
    def jaccard(self) -> np.ndarray:
        union = self.shared + self.only_in_suspect + self.only_in_source
        return self.shared / np.maximum(union, 1)


def _overlap(
    suspect_column: pa.ChunkedArray, source_column: pa.ChunkedArray, pairs: Pairs
) -> _Overlap:
    """Intersects the two sets of each pair. The columns hold a set of uint32 for each post."""
    suspect_sets = blocks.to_sequences(suspect_column)
    source_sets = blocks.to_sequences(source_column)
    suspect_sizes = suspect_sets.lengths[pairs.suspects]
    source_sizes = source_sets.lengths[pairs.sources]
    batch_of_pair = np.cumsum(suspect_sizes + source_sizes) // _SET_MEMBERS_AT_ONCE
    bounds = np.flatnonzero(np.diff(batch_of_pair)) + 1
    batches = zip(np.split(pairs.suspects, bounds), np.split(pairs.sources, bounds), strict=True)
    shared = np.concatenate(
        [
            _intersection_sizes(suspect_sets.take(suspects), source_sets.take(sources))
            for suspects, sources in batches
        ]
    )
    return _Overlap(shared, suspect_sizes - shared, source_sizes - shared)


def _intersection_sizes(left: Sequences, right: Sequences) -> np.ndarray:
    """Returns how many members `left[i]` and `right[i]` share, for each i."""
    # With its pair's number above it, a member that both sets have sorts next to itself.
    tagged = np.sort(np.concatenate([(sets.owners << 32) | sets.values for sets in (left, right)]))
    in_both = tagged[1:][tagged[1:] == tagged[:-1]]
    return np.bincount(in_both >> 32, minlength=len(left))
