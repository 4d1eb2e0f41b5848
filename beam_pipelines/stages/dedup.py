"""Finds copies, by shuffling fingerprints between the steps of core/dedup/partitions.py."""

from collections.abc import Iterator
from dataclasses import dataclass

import apache_beam as beam

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.commits import Shard
from beam_pipelines.core.dedup.partitions import DedupSteps, read_deduplicated
from beam_pipelines.core.dedup.rule import rank_stored
from beam_pipelines.core.settings import Dedup, Settings
from beam_pipelines.stages.clean import BlockSummary
from beam_pipelines.stages.shuffle import Scratch, Shuffle, map_tuple


class FindDuplicates(beam.PTransform):
    """Block index -> the same index, once `read_deduplicated` can give that block.

    Posts to exclude are matched exactly and nearly, whatever `dedup` is.
    """

    def __init__(self, scratch: Scratch, dedup: Dedup, excluding: bool, posts: int) -> None:
        super().__init__()
        self._scratch, self._steps = scratch, DedupSteps(scratch.store, dedup, posts)
        self._near = dedup == "near" or excluding

    def expand(self, indices: beam.PCollection) -> beam.PCollection:
        scratch, steps = self._scratch, self._steps
        exact_done = (
            indices
            | beam.Map(steps.by_key)
            | "ByKey" >> Shuffle(scratch)
            | map_tuple(steps.exact_copies)
            | "CopiesByBlock" >> Shuffle(scratch, always=indices)
            | map_tuple(steps.save_exact)
        )
        if not self._near:
            return exact_done
        return (
            exact_done
            | beam.Map(steps.by_band)
            | "ByBand" >> Shuffle(scratch)
            | map_tuple(steps.candidates)
            | "BySource" >> Shuffle(scratch)
            | map_tuple(steps.attach_sources)
            | "BySuspect" >> Shuffle(scratch, always=exact_done)
            | map_tuple(steps.save_near)
        )


@dataclass(eq=False)
class CompareBlocks(beam.PTransform):
    """Finds the duplicates in the new blocks, and gives the `BlockSummary` of what is left of each.

    Its input is pairs of a block index and a Shard. For a block of this run, whose fingerprints are
    among the working files already, that is None. Otherwise it is a dataset's fingerprint file.
    """

    scratch: Scratch
    dataset: Folder
    settings: Settings
    excluding: bool  # True if any of the blocks is a test set's.
    new_blocks: int  # The number of blocks of new posts. They have the lowest indices.
    posts: int  # The number in all blocks, new and stored.

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        store = self.scratch.store
        return (
            tasks
            | map_tuple(_copy_stored_fingerprints, self.dataset, store)
            | FindDuplicates(self.scratch, self.settings.dedup, self.excluding, self.posts)
            | beam.FlatMap(_measure_new_block, self.new_blocks, store, self.settings)
        )


def _copy_stored_fingerprints(
    index: int, stored: Shard | None, dataset: Folder, store: Folder
) -> int:
    """Ranks a dataset's file of fingerprints, and writes it among the working files as a block."""
    if stored:
        table = post_files.read_parquet(dataset, stored)
        table = rank_stored(table, excluded=post_files.is_exclusion(stored))
        blocks.write_table(store, blocks.block_name("fingerprints", index), table)
    return index


def _measure_new_block(
    index: int, new_blocks: int, store: Folder, settings: Settings
) -> Iterator[BlockSummary]:
    if index < new_blocks:
        fingerprints = blocks.read_table(store, blocks.block_name("fingerprints", index))
        yield BlockSummary.of(index, read_deduplicated(store, index), fingerprints, settings)
