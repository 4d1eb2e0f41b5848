"""Kept posts become TFRecords, and every record gets its line in the corpus or the rejects."""

import apache_beam as beam
import orjson
import pyarrow as pa

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.record_files import RecordWriter, Written
from beam_pipelines.core.dedup.partitions import read_judged
from beam_pipelines.stages.shuffle import Scratch, Shuffle
from beam_pipelines.stages.wiring import map_tuple

_SUMMED_AT_ONCE = 128


class WriteRecords(beam.PTransform):
    """(block index, how many of its characters are for training) -> one Written, their sum."""

    def __init__(self, writer: RecordWriter, scratch: Scratch, block_count: int) -> None:
        super().__init__()
        self._writer, self._scratch, self._block_count = writer, scratch, block_count

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        writer, store = self._writer, self._scratch.store
        # Pairs and not tagged outputs, which DaskRunner merges.
        both = tasks | map_tuple(_write_block, writer, store)
        shards = both | beam.Values() | Shuffle(self._scratch) | map_tuple(writer.write_shard)
        # A sum forgets its rarest hashtags, so the runner must not choose how blocks are grouped.
        sums, count = both | beam.Keys(), self._block_count
        while count > 1:
            sums |= f"Sum{count}" >> (
                map_tuple(_as_row) | Shuffle(self._scratch) | map_tuple(_sum_in_order)
            )
            count = -(-count // _SUMMED_AT_ONCE)
        written = (sums | "Sums" >> beam.Values(), shards) | beam.Flatten()
        return written | beam.CombineGlobally(Written.total).without_defaults()


def _write_block(
    index: int, train_characters: int, writer: RecordWriter, store: Folder
) -> tuple[tuple[int, Written], pa.Table]:
    name, block = blocks.block_name("fingerprints", index), read_judged(store, index)
    fingerprints = blocks.read_table(store, name) if store.exists(name) else None
    written, parts = writer.write_block(index, block, fingerprints, train_characters)
    return (index, written), parts


def _as_row(index: int, written: Written) -> pa.Table:
    content = orjson.dumps(written, option=orjson.OPT_SERIALIZE_NUMPY)
    partition = index // _SUMMED_AT_ONCE
    return pa.table({"index": [index], "written": [content], "partition": [partition]})


def _sum_in_order(partition: int, rows: pa.Table) -> tuple[int, Written]:
    contents = rows.sort_by("index")["written"].to_pylist()
    return partition, Written.total(Written.from_json(orjson.loads(each)) for each in contents)
