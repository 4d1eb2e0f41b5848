"""Normalizes and filters raw blocks, and fingerprints what is left."""

from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset.post_files import has_authors
from beam_pipelines.core.dataset.record_files import (
    fingerprints_of_kept,
    is_after_eval_date,
    split_hashes,
)
from beam_pipelines.core.settings import Settings
from beam_pipelines.stages.read import RawBlock
from beam_pipelines.stages.wiring import map_tuple


@dataclass(frozen=True)
class Extent:
    """What later stages must know of a block's kept posts before they start."""

    index: int
    posts: int
    characters: int
    has_authors: bool
    has_dates: bool
    late_characters: int  # In posts from --eval_after on.
    lowest_hash: int  # These decide the split.
    highest_hash: int

    @classmethod
    def of(
        cls, index: int, block: pa.Table, fingerprints: pa.Table | None, settings: Settings
    ) -> "Extent":
        posts = blocks.kept(block.select(["reason", "text", "created_at"]))
        hashes = np.zeros(0, np.uint64)
        lengths = pc.utf8_length(posts["text"]).to_numpy().astype(np.int64)
        if fingerprints is not None:
            hashes = split_hashes(fingerprints_of_kept(block, fingerprints), settings)
        return cls(
            index,
            len(posts),
            int(lengths.sum()),
            has_authors(block),
            posts["created_at"].null_count < len(posts),
            int(lengths[is_after_eval_date(posts, settings)].sum()),
            int(hashes.min(initial=2**64 - 1)),
            int(hashes.max(initial=0)),
        )


class CleanBlocks(beam.PTransform):
    """(index, RawBlock, is it to exclude?) -> Extent, having written block and fingerprints."""

    def __init__(self, cleaner: Cleaner, store: Folder, is_compared: bool) -> None:
        super().__init__()
        self._arguments = cleaner, store, is_compared

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        return tasks | map_tuple(_clean, *self._arguments)


def _clean(
    index: int,
    raw: RawBlock,
    is_exclusion: bool,
    cleaner: Cleaner,
    store: Folder,
    is_compared: bool,
) -> Extent:
    block = cleaner.clean(blocks.read_table(store, raw.name), raw.lines_before, is_exclusion)
    blocks.write_table(store, blocks.block_name("clean", index), block)
    table = None
    if is_compared:
        table = cleaner.fingerprints(block, is_exclusion)
    elif cleaner.settings.records.layout != "continuous":  # Other splits follow from the keys.
        table = cleaner.keys(block)
    if table is not None:
        blocks.write_table(store, blocks.block_name("fingerprints", index), table)
    return Extent.of(index, block, table, cleaner.settings)
