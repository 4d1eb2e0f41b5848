"""Counts terms across the corpus, from counts already summed for each block."""

import apache_beam as beam
import numpy as np
import pyarrow as pa

from beam_pipelines.core.hashing import mix, text_hashes
from beam_pipelines.core.text.term_counts import commonest
from beam_pipelines.stages.shuffle import Scratch, Shuffle
from beam_pipelines.stages.wiring import map_tuple

PARTITIONS = 16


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
