"""Counts the words, bigrams and hashtag spellings that hashtags are split with."""

from collections.abc import Iterator

import apache_beam as beam
import pyarrow as pa

from beam_pipelines.core import blocks
from beam_pipelines.core.blocks import kept
from beam_pipelines.core.files import Folder
from beam_pipelines.core.text.term_counts import count_lexicon_terms
from beam_pipelines.stages import counting
from beam_pipelines.stages.ranking import MOST_TERMS
from beam_pipelines.stages.read import RawBlock
from beam_pipelines.stages.shuffle import Scratch

SAMPLE_POSTS = 1_000_000


class CountLexicon(beam.PTransform):
    """RawBlock -> lists of [term, count], for what several of `share` of the posts have."""

    def __init__(self, scratch: Scratch, share: float, seed: int, language: str) -> None:
        super().__init__()
        self._scratch, self._arguments = scratch, (scratch.store, share, seed, language)

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        most = round(1.1 * MOST_TERMS / counting.PARTITIONS)  # Partitions are not quite even.
        return (
            blocks
            | beam.FlatMap(_count_block, *self._arguments)
            | counting.CountTerms(self._scratch, most, shared_only=True)
        )


def _count_block(
    block: RawBlock, store: Folder, share: float, seed: int, language: str
) -> Iterator[pa.Table]:
    raws = counting.sample(kept(blocks.read_table(store, block.name))["raw"], share, seed)
    return count_lexicon_terms(raws.combine_chunks(), language)
