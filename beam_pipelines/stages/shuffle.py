"""Moves data between workers: shuffles the rows of Arrow tables, and gathers a stage's results."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import apache_beam as beam
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from apache_beam.transforms.window import GlobalWindows

from beam_pipelines.core.base.blocks import deserialize_table, serialize_table
from beam_pipelines.core.base.files import Folder, open_file

_BUFFER_BYTES = 16 << 20  # This makes a few large pieces, not one for each block and partition.

# A piece is some rows of one partition: their Arrow bytes, or the path, offset and size of those.
_Piece = bytes | tuple[str, int, int]


@dataclass(frozen=True)
class Scratch:
    """Says where a run keeps its working files, and whether shuffled rows go through files too."""

    store: Folder
    # Dataflow has a shuffle service. Other runners group in memory, so they are given only
    # the addresses of rows that were spilled to files.
    spill: bool = True


class Shuffle(beam.PTransform):
    """Regroups the rows of Arrow tables by their `partition` column, which it removes.

    It gives a pair of (partition, table) for each partition that has rows. The partitions in
    `always` come out even if they have none, and then with None for the table.
    """

    def __init__(self, scratch: Scratch, always: beam.PCollection | None = None) -> None:
        super().__init__()
        self._scratch, self._always = scratch, always

    def expand(self, tables: beam.PCollection) -> beam.PCollection:
        pieces = tables | beam.ParDo(_Scatter(self._scratch))
        if self._always is not None:
            pieces = (pieces, self._always | beam.Map(_empty_partition)) | beam.Flatten()
        return pieces | beam.GroupByKey() | map_tuple(_gather)


@beam.typehints.with_output_types(tuple[int, object])
class _Scatter(beam.DoFn):
    """Buffers tables, and cuts them into a (partition, piece) for each of their partitions."""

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

    def _flush(self) -> list[tuple[int, _Piece]]:
        if not self._tables:
            return []
        table = pa.concat_tables(self._tables).combine_chunks()
        self._tables, self._bytes = [], 0
        order = pc.sort_indices(table["partition"])
        partitions = table["partition"].take(order).to_numpy()
        table = table.drop_columns("partition").take(order)
        bounds = [0, *(np.flatnonzero(np.diff(partitions)) + 1), len(table)]
        pieces = (
            (int(partitions[start]), serialize_table(table[start:end]))
            for start, end in pairwise(bounds)
        )
        return self._spill(pieces) if self._scratch.spill else list(pieces)

    def _spill(self, pieces: Iterable[tuple[int, bytes]]) -> list[tuple[int, _Piece]]:
        """Writes the pieces to one new file, and returns their addresses."""
        store, name = self._scratch.store, f"shuffle/{uuid.uuid4().hex}"
        addresses: list[tuple[int, _Piece]] = []
        offset = 0
        with store.create(name) as file:
            for partition, piece in pieces:
                file.write(piece)
                addresses.append((partition, (f"{store.path}/{name}", offset, len(piece))))
                offset += len(piece)
        return addresses


def _empty_partition(partition: int) -> tuple[int, object]:
    return partition, None


def _gather(partition: int, pieces: Iterable[_Piece | None]) -> tuple[int, pa.Table | None]:
    tables = [deserialize_table(_read_piece(piece)) for piece in pieces if piece is not None]
    if not tables:
        return partition, None
    return partition, pa.concat_tables(tables).combine_chunks()


def _read_piece(piece: _Piece) -> bytes:
    if isinstance(piece, bytes):
        return piece
    path, offset, size = piece
    with open_file(path) as file:
        file.seek(offset)
        return file.read(size)


def map_tuple(function: Callable[..., Any], *arguments: object) -> beam.PTransform:
    """Returns a step, named after `function`, that calls `function(*element, *arguments)`."""
    return function.__name__ >> beam.Map(_call, function, arguments)


def _call(element: Any, function: Any, arguments: Any) -> Any:
    return function(*element, *arguments)


class SaveResults(beam.PTransform):
    """Writes all elements to one file as a JSON array, for the launching process to read.

    If there is no element, it writes no file.
    """

    def __init__(self, store: Folder, name: str) -> None:
        super().__init__()
        self._store, self._name = store, name

    def expand(self, results: beam.PCollection) -> beam.PCollection:
        return (
            results
            | beam.Map(_as_json)
            | beam.GroupByKey()
            | map_tuple(_save_results, self._store, self._name)
        )


def _as_json(result: object) -> tuple[int, bytes]:
    """Gives every result the same key, so that one worker gets them all."""
    return 0, orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY)


def _save_results(_key: int, results: Iterable[bytes], store: Folder, name: str) -> None:
    store.write(name, b"[" + b",".join(results) + b"]")
