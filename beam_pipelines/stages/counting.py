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
from beam_pipelines.core.dedup.retweets import retweeted_authors
from beam_pipelines.core.tokenizers.term_counts import (
    count_characters,
    count_lexicon_terms,
    count_words,
    most_common_terms,
)
from beam_pipelines.stages.ranking import MAX_CANDIDATES
from beam_pipelines.stages.read import RawBlock
from beam_pipelines.stages.screening import removed_rows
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
    """Counts the lexicon's terms in about `share` of the posts of each (index, `RawBlock`).

    It gives a list of (term, count) for each partition, of the terms that several posts have.
    """

    scratch: Scratch
    share: float
    seed: int
    language: str
    by_author: bool  # If true, a term is shared only if several authors have it.

    def expand(self, raw_blocks: beam.PCollection) -> beam.PCollection:
        store = self.scratch.store
        return (
            raw_blocks
            | beam.FlatMap(
                _count_lexicon_terms, store, self.share, self.seed, self.language, self.by_author
            )
            | _SumCounts(self.scratch, MAX_CANDIDATES // _PARTITIONS, shared_only=True)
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
    by_author: bool

    def expand(self, indices: beam.PCollection) -> beam.PCollection:
        store = self.scratch.store
        return (
            indices
            | beam.Map(_count_words, store, self.share, self.seed, self.characters, self.by_author)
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


def _sample(posts: pa.Table, column: str, share: float, seed: int) -> pa.Table:
    """Picks about `share` of the posts by a hash of a text, so their order does not matter."""
    if share >= 1:
        return posts
    return posts.filter(
        splitmix64(text_hashes(posts[column], seed) + np.uint64(1)) < share * 2.0**64
    )


def _sample_posts(block: RawBlock, store: Folder, share: float) -> set[tuple[str, str | None]]:
    posts = _sample(blocks.kept_records(blocks.read_table(store, block.name)), "raw", share, seed=0)
    starts = pc.utf8_slice_codeunits(posts["raw"], 0, _MAX_SAMPLED_CHARACTERS)
    return set(zip(starts.to_pylist(), posts["language"].to_pylist(), strict=True))


def _count_lexicon_terms(
    task: tuple[int, RawBlock],
    store: Folder,
    share: float,
    seed: int,
    language: str,
    by_author: bool,
) -> Iterator[pa.Table]:
    index, raw = task
    posts = _sample(
        _to_learn_from(blocks.read_table(store, raw.name), store, index), "raw", share, seed
    )
    authors = _writers(posts) if by_author else None
    return count_lexicon_terms(posts["raw"].combine_chunks(), language, authors)


def _count_words(
    index: int, store: Folder, share: float, seed: int, characters: bool, by_author: bool
) -> pa.Table:
    posts = _to_learn_from(read_deduplicated(store, index), store, index)
    if characters:  # They are never sampled, because an alphabet must be complete.
        return count_characters(posts["text"].combine_chunks())
    posts = _sample(posts, "text", share, seed)
    return count_words(posts["text"].combine_chunks(), _writers(posts) if by_author else None)


def _to_learn_from(block: pa.Table, store: Folder, index: int) -> pa.Table:
    """Returns the posts of a block that are neither dropped nor removed."""
    is_removed = np.isin(np.arange(len(block)), removed_rows(store, index))
    return block.filter(blocks.is_kept(block) & ~is_removed)


def _writers(posts: pa.Table) -> pa.Array:
    """Returns who wrote each post's words, or null. A retweet's are those of whom it retweets."""
    own = pc.coalesce(posts["handle"], posts["author"])
    names = pc.if_else(own.is_valid(), pc.coalesce(retweeted_authors(posts["raw"]), own), own)
    return pc.utf8_lower(pc.utf8_ltrim(names, "@")).combine_chunks()


def _with_partition(counts: pa.Table) -> pa.Table:
    partitions = (splitmix64(counts["hash"].to_numpy()) % _PARTITIONS).astype(np.int32)
    return counts.append_column("partition", pa.array(partitions))


def _sum_partition(_partition: int, counts: pa.Table, top_k: int, shared_only: bool) -> list[tuple]:
    return most_common_terms(counts, top_k, shared_only)
