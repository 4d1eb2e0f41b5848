"""What the report shows, gathered block by block, stored with each increment, and summed."""

import gzip
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any, Self

import numpy as np
import orjson
import pyarrow as pa

from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.dataset.post_files import Reject
from beam_pipelines.core.normalizers.identifiers import mask_identifiers

LONGEST_LENGTH = 1024  # Longer posts share the last bin.
SHOWN_CHARACTERS = 400

_SAMPLES = 12
_REMEMBERED = 20_000  # Hashtags, authors and clusters: beyond this many, the rarest are forgotten.
_LONGEST_HASHTAG = 100
_HASHTAG = re.compile(rb"<hashtag> ([^<]+) </hashtag>")
_HISTOGRAMS = ("lengths", "fills", "uses")
_TALLIES = ("hashtags", "days", "languages", "authors", "repairs")

_no_counts = partial(np.zeros, 0, np.int64)

Sample = tuple[int, str, str, str]  # A hash, the masked raw text, the normalized one, and the id.


@dataclass(frozen=True)
class Statistics:
    lengths: np.ndarray = field(default_factory=_no_counts)  # Posts, by their number of tokens.
    fills: np.ndarray = field(default_factory=_no_counts)  # Rows, by their number of tokens.
    uses: np.ndarray = field(default_factory=_no_counts)  # By token id.
    hashtags: dict[str, int] = field(default_factory=dict)  # By their words.
    days: dict[str, int] = field(default_factory=dict)
    languages: dict[str, int] = field(default_factory=dict)
    authors: dict[str, int] = field(default_factory=dict)
    repairs: dict[str, int] = field(default_factory=dict)  # By the tool whose escapes were undone.
    clusters: dict[str, tuple[int, str]] = field(default_factory=dict)  # Id: copies, and one text.
    samples: list[Sample] = field(default_factory=list)

    @classmethod
    def of_corpus(cls, corpus: pa.Table, posts: Sequences) -> Self:
        return cls(
            lengths=np.bincount(posts.lengths.clip(max=LONGEST_LENGTH)),
            uses=np.bincount(posts.values),
            hashtags=_hashtags(corpus["text"]),
            days=_tally(corpus["created_at"].cast(pa.date32()).cast(pa.string())),
            languages=_tally(corpus["language"]),
            authors=_tally(corpus["author"]),
        )

    @classmethod
    def of_raw_posts(cls, posts: pa.Table) -> Self:
        """What the corpus cannot tell later."""
        texts, samples = posts["text"], []
        hashes = text_hashes(texts, seed=1)
        for row in np.argsort(hashes)[:_SAMPLES]:
            raw = mask_identifiers(posts["raw"][row].as_py()[: 2 * SHOWN_CHARACTERS])
            shown = raw[:SHOWN_CHARACTERS], mask_identifiers(texts[row].as_py()[:SHOWN_CHARACTERS])
            samples.append((int(hashes[row]), *shown, posts["id"][row].as_py()))
        return cls(repairs=_tally(posts["detail"]), samples=samples)

    @classmethod
    def of_rejects(cls, rejects: Sequence[Reject]) -> Self:
        clusters: dict[str, tuple[int, str]] = {}
        for reject in rejects:
            if source := reject.get("duplicate_of"):
                _add_copies(clusters, source, 1, reject["text"][:SHOWN_CHARACTERS])
        return cls(clusters=clusters)

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        histograms: dict[str, Any] = {name: _no_counts() for name in _HISTOGRAMS}
        tallies: dict[str, Counter[str]] = {name: Counter() for name in _TALLIES}
        clusters: dict[str, tuple[int, str]] = {}
        samples: list[Sample] = []
        for part in parts:
            for name in _HISTOGRAMS:
                histograms[name] = _sum(histograms[name], getattr(part, name))
            for name in _TALLIES:
                tallies[name].update(getattr(part, name))
            for source, (copies, text) in part.clusters.items():
                _add_copies(clusters, source, copies, text)
            samples = sorted([*samples, *part.samples])[:_SAMPLES]
        summed: dict[str, Any] = {
            name: dict(tally.most_common()[:_REMEMBERED] if len(tally) > _REMEMBERED else tally)
            for name, tally in tallies.items()
        }
        if len(clusters) > _REMEMBERED:
            clusters = dict(sorted(clusters.items(), key=itemgetter(1), reverse=True)[:_REMEMBERED])
        return cls(**histograms | summed, clusters=clusters, samples=samples)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        parsed: dict[str, Any] = {name: np.array(content[name], np.int64) for name in _HISTOGRAMS}
        parsed["samples"] = list(map(tuple, content["samples"]))
        return cls(**content | parsed)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls.from_json(orjson.loads(gzip.decompress(content)))

    def to_bytes(self) -> bytes:
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_SORT_KEYS
        return gzip.compress(orjson.dumps(self, option=options), compresslevel=1, mtime=0)


def _hashtags(texts: pa.ChunkedArray) -> dict[str, int]:
    counts = Counter(_HASHTAG.findall(b"\n".join(texts.cast(pa.large_binary()).to_pylist())))
    tags = zip(map(bytes.decode, counts), counts.values(), strict=True)
    return {tag: count for tag, count in tags if len(tag) <= _LONGEST_HASHTAG}


def _tally(values: pa.ChunkedArray) -> dict[str, int]:
    return {each["values"]: each["counts"] for each in values.drop_null().value_counts().tolist()}


def _add_copies(clusters: dict[str, tuple[int, str]], source: str, copies: int, text: str) -> None:
    so_far, other = clusters.get(source, (0, text))
    clusters[source] = so_far + copies, min(text, other)


def _sum(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    summed = np.pad(one, (0, max(0, len(other) - len(one))))
    summed[: len(other)] += other
    return summed
