"""Samples and counts what is learnt from a corpus: its language, lexicon and vocabulary."""

from collections.abc import Iterator

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.blocks import kept
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import mix, text_hashes
from beam_pipelines.core.dedup.partitions import read_judged
from beam_pipelines.core.tokenizers.term_counts import (
    commonest,
    count_characters,
    count_lexicon_terms,
    count_words,
)
from beam_pipelines.stages.ranking import MOST_TERMS
from beam_pipelines.stages.read import RawBlock
from beam_pipelines.stages.shuffle import Scratch, Shuffle
from beam_pipelines.stages.wiring import map_tuple

PARTITIONS = 16

_MOST_CHARACTERS = 1000

LEXICON_SAMPLE_POSTS = 1_000_000
VOCABULARY_SAMPLE_POSTS = 10_000_000

_MOST_WORDS = 2_000_000


class CountTerms(beam.PTransform):
    """The tables of term_counts.py -> lists of its `commonest` rows, one for each partition.

    Each of the partitions gives up to `most` terms.
    """

    def __init__(self, scratch: Scratch, most: int, shared_only: bool = False) -> None:
        super().__init__()
        self._scratch, self._arguments = scratch, (most, shared_only)

    def expand(self, tables: beam.PCollection) -> beam.PCollection:
        partitions = tables | beam.Map(_with_partition) | Shuffle(self._scratch)
        return partitions | map_tuple(_sum, *self._arguments)


def sample(texts: pa.ChunkedArray, share: float, seed: int) -> pa.ChunkedArray:
    """About `share` of the texts, the same ones wherever in the input they stand."""
    if share >= 1:
        return texts
    return texts.filter(mix(text_hashes(texts, seed) + np.uint64(1)) < share * 2.0**64)


def _with_partition(table: pa.Table) -> pa.Table:
    partitions = (mix(table["hash"].to_numpy()) % PARTITIONS).astype(np.int32)
    return table.append_column("partition", pa.array(partitions))


def _sum(_: int, table: pa.Table, most: int, shared_only: bool) -> list[tuple]:
    return commonest(table, most, shared_only)


class SamplePosts(beam.PTransform):
    """RawBlock -> (the start of a raw text, its tags), for about `share` of the posts."""

    def __init__(self, store: Folder, share: float) -> None:
        super().__init__()
        self._arguments = store, share

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        return blocks | beam.FlatMap(_sample, *self._arguments)


def _sample(block: RawBlock, store: Folder, share: float) -> set[tuple[str, str | None]]:
    posts = blocks.kept(blocks.read_table(store, block.name))
    chosen = sample(posts["raw"], share, seed=0).combine_chunks()
    posts = posts.filter(pc.is_in(posts["raw"], chosen))
    raws = pc.utf8_slice_codeunits(posts["raw"], 0, _MOST_CHARACTERS)
    return set(zip(raws.to_pylist(), posts["language"].to_pylist(), strict=True))


class CountLexicon(beam.PTransform):
    """RawBlock -> lists of [term, count], for what several of `share` of the posts have."""

    def __init__(self, scratch: Scratch, share: float, seed: int, language: str) -> None:
        super().__init__()
        self._scratch, self._arguments = scratch, (scratch.store, share, seed, language)

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        most = round(1.1 * MOST_TERMS / PARTITIONS)  # Partitions are not quite even.
        return (
            blocks
            | beam.FlatMap(_count_lexicon_terms, *self._arguments)
            | CountTerms(self._scratch, most, shared_only=True)
        )


def _count_lexicon_terms(
    block: RawBlock, store: Folder, share: float, seed: int, language: str
) -> Iterator[pa.Table]:
    raws = sample(kept(blocks.read_table(store, block.name))["raw"], share, seed)
    return count_lexicon_terms(raws.combine_chunks(), language)


class CountWords(beam.PTransform):
    """Block index -> lists of the rows of WordCounts, over `share` of the kept posts."""

    def __init__(self, scratch: Scratch, share: float, seed: int, characters: bool) -> None:
        super().__init__()
        self._scratch, self._arguments = scratch, (scratch.store, share, seed, characters)

    def expand(self, indices: beam.PCollection) -> beam.PCollection:
        return (
            indices
            | beam.Map(_count_words, *self._arguments)
            | CountTerms(self._scratch, _MOST_WORDS // PARTITIONS)
        )


def _count_words(index: int, store: Folder, share: float, seed: int, characters: bool) -> pa.Table:
    texts = blocks.kept(read_judged(store, index))["text"]
    if characters:  # Never sampled: an alphabet must be whole.
        return count_characters(texts.combine_chunks())
    return count_words(sample(texts, share, seed).combine_chunks())
