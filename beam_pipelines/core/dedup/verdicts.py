"""Deduplicates one block in memory, against itself and against the stored posts in an index.

The stream does this for each batch, and a commit for the posts that another writer added meanwhile.
As in partitions.py, exact duplicates are found first, and near duplicates among what is left.
Fine-tuning finds the near duplicates among labelled texts here too.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base import blocks
from beam_pipelines.core.dedup import fingerprint, rule
from beam_pipelines.core.dedup.index import FingerprintIndex, distinct_pairs
from beam_pipelines.core.dedup.rule import Pairs, Priority, Verdict
from beam_pipelines.core.settings import Dedup


def find_duplicates(
    fingerprints: pa.Table, index: FingerprintIndex, dedup: Dedup
) -> dict[int, Verdict]:
    """Returns the verdict of each duplicate, by its position in the ranked `fingerprints`.

    `dedup` says how the new posts are compared with each other. They are compared with the posts
    in the index whatever it is.
    """
    new = fingerprints.drop_columns("row")
    exact = _exact_verdicts(new, index, dedup)
    is_left = np.ones(len(new), bool)
    is_left[list(exact)] = False
    return exact | _near_verdicts(new, is_left, index, dedup)


def apply(block: pa.Table, fingerprints: pa.Table, verdicts: Mapping[int, Verdict]) -> pa.Table:
    """Returns the block with these verdicts, which are keyed by position in its `fingerprints`."""
    rows = fingerprints["row"].to_pylist()
    for column in Verdict._fields:
        values = block[column].to_pylist()
        for position, verdict in verdicts.items():
            values[rows[position]] = getattr(verdict, column)
        block = blocks.with_column(block, column, pa.array(values, pa.string()))
    return block


def near_duplicate_pairs(fingerprints: pa.Table) -> Pairs:
    """Returns the pairs of texts that are too alike to train on one and test on the other.

    Each is matched as a test post would be, so other emoji or signs do not tell two texts apart.
    """
    keys = fingerprints["key"].to_numpy()
    as_new_posts = rule.with_ranks(fingerprints, Priority.ORIGINAL, keys)
    as_test_posts = rule.with_ranks(fingerprints, Priority.EXCLUDED, keys)
    candidates = _candidates_within(as_new_posts, *fingerprint.lsh_bands(as_new_posts))
    return candidates.select(rule.is_near_duplicate(as_new_posts, as_test_posts, candidates))


def _exact_verdicts(new: pa.Table, index: FingerprintIndex, dedup: Dedup) -> dict[int, Verdict]:
    posts = _concatenate(new, index.exact_matches(new))
    duplicates = rule.exact_duplicates(posts, "exact")
    if dedup == "none":
        source_is_stored = duplicates.sources >= len(new)
        duplicates = duplicates.select(source_is_stored)
    return _verdicts(duplicates, posts, "duplicate")


def _near_verdicts(
    new: pa.Table, is_left: np.ndarray, index: FingerprintIndex, dedup: Dedup
) -> dict[int, Verdict]:
    positions, bands = fingerprint.lsh_bands(new, is_left)
    if not len(positions):
        return {}
    with_stored, stored = index.candidate_pairs(bands)
    posts = _concatenate(new, stored)
    suspects, sources = positions[with_stored.suspects], len(new) + with_stored.sources
    if dedup == "near":
        within_block = _candidates_within(new, positions, bands)
        suspects = np.append(suspects, within_block.suspects)
        sources = np.append(sources, within_block.sources)
    duplicates = rule.near_duplicates(new, posts, Pairs(suspects, sources))
    return _verdicts(duplicates, posts, "near_duplicate")


def _candidates_within(posts: pa.Table, positions: np.ndarray, bands: np.ndarray) -> Pairs:
    """Returns the candidate pairs among ranked posts, given the result of `lsh_bands` for them."""
    post_of_band = positions.repeat(fingerprint.BANDS)
    ranks = posts["rank"].to_numpy()[post_of_band]
    hashes = posts["hash"].to_numpy()[post_of_band]
    pairs = rule.candidate_pairs(bands.ravel(), ranks, hashes, "near")
    return distinct_pairs(post_of_band[pairs.suspects], post_of_band[pairs.sources])


def _concatenate(new: pa.Table, stored: pa.Table) -> pa.Table:
    return pa.concat_tables([new, stored.select(new.column_names)])


def _verdicts(duplicates: Pairs, posts: pa.Table, reason: str) -> dict[int, Verdict]:
    table = rule.verdict_table(posts.take(duplicates.sources), reason)
    verdicts = map(Verdict, table["reason"].to_pylist(), table["duplicate_of"].to_pylist())
    return dict(zip(duplicates.suspects.tolist(), verdicts, strict=True))
