"""Regroups the rows of Arrow tables by their `partition` column."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.transforms.window import GlobalWindows

from beam_pipelines.core.base.blocks import from_arrow, to_arrow
from beam_pipelines.core.base.files import Folder, open_file
from beam_pipelines.stages.wiring import map_tuple

_BUFFER_BYTES = 16 << 20  # Few large pieces instead of one for every block and partition.

Piece = bytes | tuple[str, int, int]  # Rows, or where they lie: path, offset and size.


@dataclass(frozen=True)
class Scratch:
    """Where a job keeps its working files."""

    store: Folder
    # Dataflow has a shuffle service. Other runners group in memory, so they get only addresses.
    spill: bool = True


class Shuffle(beam.PTransform):
    """pa.Table -> (partition, pa.Table), one for each partition that has rows.

    Each number in `always` comes out too, with None if it has none.
    """

    def __init__(self, scratch: Scratch, always: beam.PCollection | None = None) -> None:
        super().__init__()
        self._scratch, self._always = scratch, always

    def expand(self, tables: beam.PCollection) -> beam.PCollection:
        pieces = tables | beam.ParDo(_Scatter(self._scratch))
        if self._always is not None:
            pieces = (pieces, self._always | beam.Map(_nothing)) | beam.Flatten()
        return pieces | beam.GroupByKey() | map_tuple(_gather)


@beam.typehints.with_output_types(tuple[int, object])
class _Scatter(beam.DoFn):
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch

    def start_bundle(self) -> None:
        self._tables: list[pa.Table] = []
        self._bytes = 0

    def process(self, table: pa.Table) -> Iterator[tuple[int, object]]:
        if len(table):
            self._tables.append(table)
            self._bytes += table.nbytes
        if self._bytes > _BUFFER_BYTES:
            yield from self._flush()

    def finish_bundle(self) -> Iterator[object]:
        yield from map(GlobalWindows.windowed_value, self._flush())

    def _flush(self) -> list[tuple[int, Piece]]:
        if not self._tables:
            return []
        table = pa.concat_tables(self._tables).combine_chunks()
        self.start_bundle()
        order = pa.compute.sort_indices(table["partition"])
        partitions = table["partition"].take(order).to_numpy()
        table = table.drop_columns("partition").take(order)
        bounds = [0, *(np.flatnonzero(np.diff(partitions)) + 1), len(table)]
        pieces = ((int(partitions[a]), to_arrow(table[a:b])) for a, b in pairwise(bounds))
        if not self._scratch.spill:
            return list(pieces)
        store, name = self._scratch.store, f"shuffle/{uuid.uuid4().hex}"
        addresses: list[tuple[int, Piece]] = []
        offset = 0
        with store.create(name) as file:
            for partition, piece in pieces:
                file.write(piece)
                addresses.append((partition, (f"{store.path}/{name}", offset, len(piece))))
                offset += len(piece)
        return addresses


def _nothing(partition: int) -> tuple[int, object]:
    return partition, None


def _gather(partition: int, pieces: Iterable[Piece | None]) -> tuple[int, pa.Table | None]:
    tables = [from_arrow(_load(piece)) for piece in pieces if piece is not None]
    return partition, pa.concat_tables(tables).combine_chunks() if tables else None


def _load(piece: Piece) -> bytes:
    if isinstance(piece, bytes):
        return piece
    path, offset, size = piece
    with open_file(path) as file:
        file.seek(offset)
        return file.read(size)
