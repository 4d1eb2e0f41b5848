"""Applies the copy rule to one block, in memory: its posts against each other and an index."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base import blocks
from beam_pipelines.core.dedup import fingerprint, rule
from beam_pipelines.core.dedup import index as signatures
from beam_pipelines.core.dedup.index import Index
from beam_pipelines.core.dedup.rule import Verdict
from beam_pipelines.core.settings import Dedup


def judge(fingerprints: pa.Table, index: Index, dedup: Dedup) -> dict[int, Verdict]:
    """By place in `fingerprints`. `dedup` says how they are compared with each other."""
    new = fingerprints.drop_columns("row")
    posts = _joined(new, index.with_keys(new))
    copies, sources = rule.exact_copies(posts, "exact")
    counts = (sources >= len(new)) | (dedup != "none")
    found = _by_place(copies[counts], posts.take(sources[counts]), "duplicate")

    places, bands = fingerprint.bands(new, ~np.isin(np.arange(len(new)), copies[counts]))
    if not len(places):
        return found
    rows, sources, held = index.resembling(bands)
    suspects, sources, posts = places[rows], sources + len(new), _joined(new, held)
    if dedup == "near":
        later, earlier = _candidates(new, places, bands)
        suspects, sources = np.append(suspects, later), np.append(sources, earlier)
    copies, sources = rule.near_copies(new, suspects, posts, sources)
    return found | _by_place(copies, posts.take(sources), "near_duplicate")


def near_pairs(fingerprints: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The places of texts that are so alike that one may not be learnt and the other tested."""
    keys = fingerprints["key"].to_numpy()
    posts, tests = (
        rule.ranked(fingerprints, each, keys) for each in (rule.ORIGINAL, rule.EXCLUDED)
    )
    ones, others = _candidates(posts, *fingerprint.bands(posts))
    near = rule.are_near(posts, ones, tests, others)
    return ones[near], others[near]


def apply(block: pa.Table, fingerprints: pa.Table, verdicts: Mapping[int, Verdict]) -> pa.Table:
    rows = fingerprints["row"].to_pylist()
    for column in Verdict._fields:
        values = block[column].to_pylist()
        for place, verdict in verdicts.items():
            values[rows[place]] = getattr(verdict, column)
        block = blocks.with_column(block, column, pa.array(values, pa.string()))
    return block


def _candidates(
    posts: pa.Table, places: np.ndarray, bands: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Suspects and their sources among ranked posts, from what `fingerprint.bands` gave."""
    owners = places.repeat(fingerprint.BANDS)
    ranks, hashes = (posts[name].to_numpy()[owners] for name in ("rank", "hash"))
    suspects, sources = rule.candidates(bands.ravel(), ranks, hashes, "near")
    return signatures.distinct(owners[suspects], owners[sources])


def _joined(new: pa.Table, held: pa.Table) -> pa.Table:
    return pa.concat_tables([new, held.select(new.column_names)])


def _by_place(places: np.ndarray, sources: pa.Table, reason: str) -> dict[int, Verdict]:
    columns = rule.verdicts(sources, reason).to_pydict().values()
    return dict(zip(places.tolist(), map(Verdict, *columns), strict=True))
