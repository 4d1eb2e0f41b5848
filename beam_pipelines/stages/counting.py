"""Samples and counts what is learnt from a corpus: its language, lexicon and vocabulary."""

from collections.abc import Iterator
from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import splitmix64, text_hashes
from beam_pipelines.core.dedup.partitions import read_deduplicated
from beam_pipelines.core.tokenizers.term_counts import (
    count_characters,
    count_lexicon_terms,
    count_words,
    most_common_terms,
)
from beam_pipelines.stages.ranking import MAX_TERMS
from beam_pipelines.stages.read import RawBlock
from beam_pipelines.stages.shuffle import Scratch, Shuffle, map_tuple

# The lexicon and the vocabulary are learnt from at most about so many posts.
LEXICON_SAMPLE_POSTS = 1_000_000
VOCABULARY_SAMPLE_POSTS = 10_000_000

_MAX_SAMPLED_CHARACTERS = 1000  # A post's start is enough to tell its language.
_MAX_VOCABULARY_WORDS = 2_000_000
_PARTITIONS = 16


@dataclass(eq=False)
class SamplePosts(beam.PTransform):
    """Gives (start of the raw text, language tags) for about `share` of RawBlocks' posts."""

    store: Folder
    share: float

    def expand(self, raw_blocks: beam.PCollection) -> beam.PCollection:
        return raw_blocks | beam.FlatMap(_sample_posts, self.store, self.share)


@dataclass(eq=False)
class CountLexicon(beam.PTransform):
    """Counts the lexicon's terms in about `share` of the posts of RawBlocks.

    It gives a list of (term, count) for each partition, of the terms that several posts have.
    """

    scratch: Scratch
    share: float
    seed: int
    language: str

    def expand(self, raw_blocks: beam.PCollection) -> beam.PCollection:
        store = self.scratch.store
        top_k = round(1.1 * MAX_TERMS / _PARTITIONS)  # The partitions are not quite even.
        return (
            raw_blocks
            | beam.FlatMap(_count_lexicon_terms, store, self.share, self.seed, self.language)
            | _SumCounts(self.scratch, top_k, shared_only=True)
        )


@dataclass(eq=False)
class CountWords(beam.PTransform):
    """Counts the words in about `share` of the kept posts of the blocks whose indices it is given.

    It gives a list of the rows of `WordCounts` for each partition.
    """

    scratch: Scratch
    share: float
    seed: int
    characters: bool  # If true, it counts the characters of all posts in place of words.

    def expand(self, indices: beam.PCollection) -> beam.PCollection:
        store = self.scratch.store
        return (
            indices
            | beam.Map(_count_words, store, self.share, self.seed, self.characters)
            | _SumCounts(self.scratch, _MAX_VOCABULARY_WORDS // _PARTITIONS, shared_only=False)
        )


@dataclass(eq=False)
class _SumCounts(beam.PTransform):
    """Sums the blocks' tables of counts, and gives a list of each partition's `top_k` terms."""

    scratch: Scratch
    top_k: int
    shared_only: bool  # If true, a term is left out unless several distinct posts have it.

    def expand(self, tables: beam.PCollection) -> beam.PCollection:
        return (
            tables
            | beam.Map(_with_partition)
            | Shuffle(self.scratch)
            | map_tuple(_sum_partition, self.top_k, self.shared_only)
        )


def _sample_texts(texts: pa.ChunkedArray, share: float, seed: int) -> pa.Array:
    """Picks about `share` of the texts by their hashes, so the input's order does not matter."""
    if share < 1:
        texts = texts.filter(splitmix64(text_hashes(texts, seed) + np.uint64(1)) < share * 2.0**64)
    return texts.combine_chunks()


def _sample_posts(block: RawBlock, store: Folder, share: float) -> set[tuple[str, str | None]]:
    posts = blocks.kept_records(blocks.read_table(store, block.name))
    posts = posts.filter(pc.is_in(posts["raw"], _sample_texts(posts["raw"], share, seed=0)))
    starts = pc.utf8_slice_codeunits(posts["raw"], 0, _MAX_SAMPLED_CHARACTERS)
    return set(zip(starts.to_pylist(), posts["language"].to_pylist(), strict=True))


def _count_lexicon_terms(
    block: RawBlock, store: Folder, share: float, seed: int, language: str
) -> Iterator[pa.Table]:
    posts = blocks.kept_records(blocks.read_table(store, block.name))
    return count_lexicon_terms(_sample_texts(posts["raw"], share, seed), language)


def _count_words(index: int, store: Folder, share: float, seed: int, characters: bool) -> pa.Table:
    texts = blocks.kept_records(read_deduplicated(store, index))["text"]
    if characters:  # They are never sampled, because an alphabet must be complete.
        return count_characters(texts.combine_chunks())
    return count_words(_sample_texts(texts, share, seed))


def _with_partition(counts: pa.Table) -> pa.Table:
    partitions = (splitmix64(counts["hash"].to_numpy()) % _PARTITIONS).astype(np.int32)
    return counts.append_column("partition", pa.array(partitions))


def _sum_partition(_partition: int, counts: pa.Table, top_k: int, shared_only: bool) -> list[tuple]:
    return most_common_terms(counts, top_k, shared_only)
