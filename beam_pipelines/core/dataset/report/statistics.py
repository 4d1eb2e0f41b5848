"""The numbers and examples that the report shows.

They are gathered block by block, stored with each increment, and summed when the report is made.
"""

import gzip
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Self

import msgspec
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.dataset.post_files import Reject
from beam_pipelines.core.normalizers.identifiers import mask_identifiers

MAX_LENGTH = 1024  # In tokens. Longer posts share the last bin.
QUOTED_CHARACTERS = 400
FEW_VALUES = 12  # A kept column with more values than this is not counted.

_SAMPLE_COUNT = 12
_MAX_ENTRIES = 20_000  # Beyond this many authors, clusters or the like, the rarest are left out.

# The names of the fields that are summed in the same way.
_HISTOGRAMS = ("lengths", "fills", "uses")
_COUNTERS = ("days", "days_by_value", "languages", "authors", "repairs")

# A post to quote: a hash that picks it, its masked raw text, its normalized text, and its id.
Sample = tuple[int, str, str, str]
# By the id of a post: how many duplicates of it were dropped, and the text of one of them.
Clusters = dict[str, tuple[int, str]]


def _empty_histogram() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Statistics:
    """The statistics of any part of a dataset. The fields' names are keys of the stored JSON."""

    lengths: np.ndarray = field(default_factory=_empty_histogram)  # Posts, by number of tokens.
    fills: np.ndarray = field(default_factory=_empty_histogram)  # Rows, by number of tokens.
    uses: np.ndarray = field(default_factory=_empty_histogram)  # Occurrences, by token id.
    days: dict[str, int] = field(default_factory=dict)
    # The keys are a kept column, a hash of its value, and a day or nothing, joined by tabs.
    days_by_value: dict[str, int] = field(default_factory=dict)
    languages: dict[str, int] = field(default_factory=dict)
    authors: dict[str, int] = field(default_factory=dict)
    repairs: dict[str, int] = field(default_factory=dict)  # By the tool whose escapes were undone.
    clusters: Clusters = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)

    @classmethod
    def of_corpus(cls, corpus: pa.Table, token_ids: Sequences, kept: Sequence[str]) -> Self:
        """`kept` names the columns of --keep_fields."""
        days = corpus["created_at"].cast(pa.date32()).cast(pa.string())
        return cls(
            lengths=np.bincount(token_ids.lengths.clip(max=MAX_LENGTH)),
            uses=np.bincount(token_ids.values),
            days=_value_counts(days),
            days_by_value=_count_by_value(corpus.select(kept), days),
            languages=_value_counts(corpus["language"]),
            authors=_value_counts(corpus["author"]),
        )

    @classmethod
    def of_raw_posts(cls, posts: pa.Table) -> Self:
        """Gathers the repairs and the samples, which need the raw text that the corpus lacks."""
        hashes = text_hashes(posts["text"], seed=1)
        samples = []
        for row in np.argsort(hashes)[:_SAMPLE_COUNT]:
            # It is masked before its last cut, which could leave half an identifier unrecognized.
            raw = mask_identifiers(posts["raw"][row].as_py()[: 2 * QUOTED_CHARACTERS])
            raw = raw[:QUOTED_CHARACTERS]
            text = mask_identifiers(posts["text"][row].as_py()[:QUOTED_CHARACTERS])
            samples.append((int(hashes[row]), raw, text, posts["id"][row].as_py()))
        return cls(repairs=_value_counts(posts["detail"]), samples=samples)

    @classmethod
    def of_rejects(cls, rejects: Sequence[Reject]) -> Self:
        clusters: Clusters = {}
        for reject in rejects:
            if source := reject.get("duplicate_of"):
                _add_to_cluster(clusters, source, 1, reject["text"][:QUOTED_CHARACTERS])
        return cls(clusters=clusters)

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        """Sums the parts. Of the samples, those with the lowest hashes stay."""
        histograms: dict[str, Any] = {name: _empty_histogram() for name in _HISTOGRAMS}
        counters: dict[str, Counter[str]] = {name: Counter() for name in _COUNTERS}
        clusters: Clusters = {}
        samples: list[Sample] = []
        for part in parts:
            for name in _HISTOGRAMS:
                histograms[name] = _add_histograms(histograms[name], getattr(part, name))
            for name in _COUNTERS:
                counters[name].update(getattr(part, name))
            for source, (copies, text) in part.clusters.items():
                _add_to_cluster(clusters, source, copies, text)
            samples = sorted([*samples, *part.samples])[:_SAMPLE_COUNT]
        counts: dict[str, Any] = {name: _without_rarest(counters[name]) for name in _COUNTERS}
        return cls(**histograms, **counts, clusters=_without_rarest(clusters), samples=samples)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return msgspec.json.decode(gzip.decompress(content), type=cls, dec_hook=decode_histogram)

    def to_bytes(self) -> bytes:
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_SORT_KEYS
        return gzip.compress(orjson.dumps(self, option=options), compresslevel=1, mtime=0)


def decode_histogram(_type: type, counts: list[int]) -> np.ndarray:
    """Makes an array of a JSON list. It is msgspec's `dec_hook` for whatever holds Statistics."""
    return np.array(counts, np.int64)


def value_keys(values: pa.Array | pa.ChunkedArray) -> list[str]:
    """Returns what stands for a kept column's values in the statistics, since they may be names."""
    return [f"{key:x}" for key in (text_hashes(values, seed=2) >> 32).tolist()]


def _count_by_value(columns: pa.Table, days: pa.ChunkedArray) -> dict[str, int]:
    counts: dict[str, int] = {}
    for name, column in zip(columns.column_names, columns.columns, strict=True):
        column = column.fill_null("")
        values = column.unique()
        if len(values) <= FEW_VALUES:
            keys = pa.array(value_keys(values), pa.string()).take(pc.index_in(column, values))
            counts |= _value_counts(
                pc.binary_join_element_wise(name, keys, days.fill_null(""), "\t")
            )
    return counts


def _value_counts(values: pa.ChunkedArray) -> dict[str, int]:
    return {row["values"]: row["counts"] for row in values.drop_null().value_counts().tolist()}


def _add_to_cluster(clusters: Clusters, source: str, copies: int, text: str) -> None:
    """Keeps the text that sorts first, so that the order of adding makes no difference."""
    earlier_copies, earlier_text = clusters.get(source, (0, text))
    clusters[source] = earlier_copies + copies, min(text, earlier_text)


def _add_histograms(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Adds two histograms that may differ in length."""
    total = np.pad(left, (0, max(0, len(right) - len(left))))
    total[: len(right)] += right
    return total


def _without_rarest(counts: dict[str, Any]) -> dict[str, Any]:
    """Keeps the largest counts or clusters, if there are too many to store."""
    if len(counts) <= _MAX_ENTRIES:
        return dict(counts)
    return dict(sorted(counts.items(), key=itemgetter(1), reverse=True)[:_MAX_ENTRIES])
