"""The stage that normalizes and filters raw blocks, and fingerprints the posts that are left."""

from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pyarrow as pa

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.encoding import (
    HASH_RANGE,
    fingerprints_of_kept,
    is_after_eval_date,
    split_hashes,
    text_lengths,
)
from beam_pipelines.core.settings import Settings
from beam_pipelines.stages.read import RawBlock
from beam_pipelines.stages.shuffle import map_tuple


@dataclass(frozen=True)
class BlockSummary:
    """What later stages must know about a block's kept posts before they start."""

    index: int
    posts: int
    characters: int
    has_dates: bool
    late_characters: int  # The characters in the posts from --eval_after on.
    lowest_hash: int  # The range of the hashes that decide the split.
    highest_hash: int

    @classmethod
    def of(
        cls, index: int, block: pa.Table, fingerprints: pa.Table | None, settings: Settings
    ) -> "BlockSummary":
        posts = blocks.kept_records(block.select(["reason", "text", "created_at"]))
        hashes = np.zeros(0, np.uint64)
        lengths = text_lengths(posts)
        if fingerprints is not None:
            hashes = split_hashes(fingerprints_of_kept(block, fingerprints), settings)
        return cls(
            index=index,
            posts=len(posts),
            characters=int(lengths.sum()),
            has_dates=posts["created_at"].null_count < len(posts),
            late_characters=int(lengths[is_after_eval_date(posts, settings)].sum()),
            lowest_hash=int(hashes.min(initial=HASH_RANGE - 1)),
            highest_hash=int(hashes.max(initial=0)),
        )


class CleanBlocks(beam.PTransform):
    """Writes the clean block and the fingerprints for each (index, `RawBlock`, is a test set).

    It outputs each block's `BlockSummary`.
    """

    def __init__(self, cleaner: Cleaner, store: Folder, is_compared: bool) -> None:
        super().__init__()
        self._arguments = cleaner, store, is_compared

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        return tasks | map_tuple(_clean, *self._arguments)


def _clean(
    index: int,
    raw: RawBlock,
    is_test_set: bool,
    cleaner: Cleaner,
    store: Folder,
    is_compared: bool,
) -> BlockSummary:
    block = cleaner.clean(blocks.read_table(store, raw.name), raw.lines_before, is_test_set)
    blocks.write_table(store, blocks.block_name("clean", index), block)
    fingerprints = None
    if is_compared:
        fingerprints = cleaner.fingerprints(block, is_test_set)
    elif cleaner.settings.records.layout != "continuous":  # The split needs the keys.
        fingerprints = cleaner.copy_keys(block)
    if fingerprints is not None:
        blocks.write_table(store, blocks.block_name("fingerprints", index), fingerprints)
    return BlockSummary.of(index, block, fingerprints, cleaner.settings)
