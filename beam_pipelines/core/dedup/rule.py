"""The copy rule: what a copy is, which of two stays, and the reason that the other is given.

Every post has a rank, and goes when it matches a post of lower rank. So what is kept depends on
neither the order of the input nor the way in which candidates are found.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.dedup import fingerprint
from beam_pipelines.core.settings import Dedup

# Standings. Posts to exclude and posts that the dataset holds are never dropped themselves.
EXCLUDED, HELD, ORIGINAL, HAND_TYPED, RETWEET = range(5)
ORDER = ("rank", "hash", "tie")  # The columns that order posts. The lowest stays.

SIMILARITY = 0.7  # Jaccard, on word pairs.
_LOST_AT_A_CUT = 2  # Word pairs: half a word, hashtag or link is left there.
_SHARED_BEFORE_A_CUT = 6
_PAIRS_AT_ONCE = 1 << 21  # In shingles.


class Verdict(NamedTuple):
    reason: str
    duplicate_of: str | None


def ranked(
    fingerprints: pa.Table,
    standings: np.ndarray | int,
    hashes: np.ndarray,
    created_at: pa.ChunkedArray | None = None,
    ties: pa.ChunkedArray | None = None,
) -> pa.Table:
    """Adds ORDER: by standing, whole before cut, earliest first, and by the hash of the text.

    `ties` decide between equal texts. A rank's bits are 3 of standing, 1 for a cut, 1 for having
    no time, and 59 of the time or else the hash.
    """
    order = hashes >> 5 | 1 << 59
    if created_at is not None:
        times = created_at.cast(pa.int64()).fill_null(0).to_numpy() + (1 << 58)
        order = np.where(created_at.is_valid(), times.clip(0, (1 << 59) - 1).view("u8"), order)
    is_cut = fingerprints["is_cut"].to_numpy().astype(np.uint64)
    ranks = np.asarray(standings, np.uint64) << 61 | is_cut << 60 | order
    ties = pa.repeat("", len(hashes)) if ties is None else ties
    columns = pa.array(ranks), pa.array((hashes >> 32).astype(np.uint32)), ties
    for name, values in zip(ORDER, columns, strict=True):
        fingerprints = fingerprints.append_column(name, values)
    return fingerprints


def ranked_as_stored(stored: pa.Table, excluded: np.ndarray | bool) -> pa.Table:
    """Stored fingerprints, which come before any new post."""
    standings = np.where(excluded, EXCLUDED, HELD)
    return ranked(fingerprint.from_store(stored), standings, stored["key"].to_numpy())


def in_order(posts: pa.Table) -> np.ndarray:
    return pc.sort_indices(posts, [(name, "ascending") for name in ORDER]).to_numpy().view("i8")


def exact_copies(posts: pa.Table, dedup: Dedup) -> tuple[np.ndarray, np.ndarray]:
    """The places of the posts that go as exact copies, and of the post that each repeats.

    `posts` need only `key`, `signs` and ORDER. A test post is matched whatever its signs.
    """
    keys, ranks = posts["key"].to_numpy(), posts["rank"].to_numpy()
    shared = _repeated(keys)
    places = shared[in_order(posts.select(ORDER).take(shared))]
    is_excluded = np.isin(keys[places], keys[are_excluded(ranks)])
    kinds = keys[places] + np.where(is_excluded, 0, posts["signs"].to_numpy()[places])
    by_kind = np.argsort(kinds, kind="stable")
    places = places[by_kind]
    sources = places[blocks.run_starts(kinds[by_kind])]
    goes = (places != sources) & _may_drop(ranks[places], ranks[sources], dedup != "none")
    return places[goes], sources[goes]


def candidates(
    bands: np.ndarray, ranks: np.ndarray, hashes: np.ndarray, dedup: Dedup
) -> tuple[np.ndarray, np.ndarray]:
    """Suspects and their sources, as places in these arrays, which have a row for a post's band.

    A post is paired with its band's first and with the post before it: never all with all.
    """
    shared = _repeated(bands)
    order = shared[np.lexsort((hashes[shared], ranks[shared], bands[shared]))]
    firsts = blocks.run_starts(bands[order])
    later = np.flatnonzero(firsts != np.arange(len(order)))
    suspects, sources = order[np.tile(later, 2)], order[np.concatenate([firsts[later], later - 1])]
    has_a_cut = (ranks[suspects] | ranks[sources]) >> 60 & 1 == 1
    allowed = _may_drop(ranks[suspects], ranks[sources], dedup == "near")
    allowed &= has_a_cut | (bands[suspects] & 1 == 0)  # Only then does an opening say enough.
    return suspects[allowed], sources[allowed]


def are_near(
    posts: pa.Table, ones: np.ndarray, sources: pa.Table, others: np.ndarray
) -> np.ndarray:
    """For each i: is `posts[ones[i]]` a near copy of `sources[others[i]]`, which have a rank?"""

    def values(name: str) -> tuple[np.ndarray, np.ndarray]:
        return posts[name].to_numpy()[ones], sources[name].to_numpy()[others]

    shared, own, theirs = _overlap(posts["shingles"], ones, sources["shingles"], others)
    is_similar = shared / np.maximum(shared + own + theirs, 1) >= SIMILARITY
    is_cut, source_is_cut = values("is_cut")
    is_a_part = is_cut & (own <= _LOST_AT_A_CUT) | source_is_cut & (theirs <= _LOST_AT_A_CUT)
    is_a_part &= shared >= _SHARED_BEFORE_A_CUT

    # One more emoji is ornament. Another in its place, or a sign as the only change, is meaning.
    _, own, theirs = _overlap(posts["marks"], ones, sources["marks"], others)
    differs = (own > 0) & (theirs > 0) | np.equal(*values("key")) & np.not_equal(*values("signs"))
    differs &= ~(is_a_part & (is_cut != source_is_cut))  # A cut may leave half a number or face.
    is_test_post = are_excluded(sources["rank"].to_numpy()[others])
    return (is_similar | is_a_part) & (is_test_post | ~differs)


def near_copies(
    posts: pa.Table, suspects: np.ndarray, sources: pa.Table, others: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The suspects that go, each with its match of lowest rank, the likeliest to be kept."""
    matches = are_near(posts, suspects, sources, others)
    suspects, others = suspects[matches], others[matches]
    order = np.argsort(np.argsort(in_order(sources))[others], kind="stable")
    places, firsts = np.unique(suspects[order], return_index=True)
    return places, others[order[firsts]]


def verdicts(sources: pa.Table, reason: str) -> pa.Table:
    """The columns of a Verdict, for the copies of these posts."""
    reasons = pc.if_else(are_excluded(sources["rank"].to_numpy()), "excluded", reason)
    return pa.table([reasons, sources["id"]], Verdict._fields)


def are_excluded(ranks: np.ndarray) -> np.ndarray:
    return ranks >> 61 == EXCLUDED


def _may_drop(suspects: np.ndarray, sources: np.ndarray, deduplicating: bool) -> np.ndarray:
    return (suspects >> 61 >= ORIGINAL) & (deduplicating | are_excluded(sources))


def _repeated(values: np.ndarray) -> np.ndarray:
    """The places of the values that are not alone, which most are."""
    order = np.argsort(values)
    repeats = np.flatnonzero(np.diff(values[order]) == 0)
    is_repeated = np.zeros(len(values), bool)
    is_repeated[order[repeats]] = is_repeated[order[repeats + 1]] = True
    return np.flatnonzero(is_repeated)


def _overlap(
    one_column: pa.ChunkedArray, ones: np.ndarray, other_column: pa.ChunkedArray, others: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each pair of sets: how many members are in both, only in the one, only in the other."""
    one, other = blocks.to_sequences(one_column), blocks.to_sequences(other_column)
    own, theirs = one.lengths[ones], other.lengths[others]
    batches = np.flatnonzero(np.diff(np.cumsum(own + theirs) // _PAIRS_AT_ONCE)) + 1
    counts = []
    for left, right in zip(np.split(ones, batches), np.split(others, batches), strict=True):
        both = np.sort(np.concatenate([_tagged(one.take(left)), _tagged(other.take(right))]))
        counts.append(np.bincount(both[1:][both[1:] == both[:-1]] >> 32, minlength=len(left)))
    shared = np.concatenate(counts)
    return shared, own - shared, theirs - shared


def _tagged(sets: Sequences) -> np.ndarray:
    return sets.owners << 32 | sets.values
