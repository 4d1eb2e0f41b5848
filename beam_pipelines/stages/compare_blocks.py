"""Compares new blocks with each other, with posts to exclude, and with what a dataset holds."""

from collections.abc import Iterator
from dataclasses import dataclass

import apache_beam as beam

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.commits import Shard
from beam_pipelines.core.dedup.partitions import read_judged
from beam_pipelines.core.dedup.rule import rank_stored
from beam_pipelines.core.settings import Settings
from beam_pipelines.stages.clean import Extent
from beam_pipelines.stages.dedup import FindDuplicates
from beam_pipelines.stages.shuffle import Scratch
from beam_pipelines.stages.wiring import map_tuple


@dataclass(eq=False)
class CompareBlocks(beam.PTransform):
    """(block index, its fingerprint file if the dataset holds it) -> Extent of each new block."""

    scratch: Scratch
    dataset: Folder
    settings: Settings
    excluding: bool
    new_blocks: int  # They have the lowest indices.
    posts: int

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        store = self.scratch.store
        return (
            tasks
            | map_tuple(_fetch, self.dataset, store)
            | FindDuplicates(self.scratch, self.settings.dedup, self.excluding, self.posts)
            | beam.FlatMap(_measure, self.new_blocks, store, self.settings)
        )


def _fetch(index: int, stored: Shard | None, dataset: Folder, store: Folder) -> int:
    if stored:
        table = post_files.read_parquet(dataset, stored)
        table = rank_stored(table, post_files.is_exclusion(stored))
        blocks.write_table(store, blocks.block_name("fingerprints", index), table)
    return index


def _measure(index: int, new_blocks: int, store: Folder, settings: Settings) -> Iterator[Extent]:
    if index < new_blocks:
        fingerprints = blocks.read_table(store, blocks.block_name("fingerprints", index))
        yield Extent.of(index, read_judged(store, index), fingerprints, settings)
