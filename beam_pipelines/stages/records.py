"""The stage that writes the corpus, the labels, the rejects and the TFRecords."""

import math

import apache_beam as beam
import msgspec
import orjson
import pyarrow as pa

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.increment_files import IncrementWriter, WriteResult
from beam_pipelines.core.dataset.post_files import with_labels
from beam_pipelines.core.dataset.report.statistics import decode_histogram
from beam_pipelines.core.dedup.partitions import read_deduplicated
from beam_pipelines.stages.shuffle import Scratch, Shuffle, map_tuple

_SUMMED_AT_ONCE = 128


class WriteRecords(beam.PTransform):
    """Writes the files for each (block index, its characters that are for training).

    It outputs one `WriteResult`, which is the sum of them all.
    """

    def __init__(self, writer: IncrementWriter, scratch: Scratch, block_count: int) -> None:
        super().__init__()
        self._writer, self._scratch, self._block_count = writer, scratch, block_count

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        writer, store = self._writer, self._scratch.store
        # These are pairs and not tagged outputs, since DaskRunner merges those.
        block_outputs = tasks | map_tuple(_write_block, writer, store)
        shards = (
            block_outputs | beam.Values() | Shuffle(self._scratch) | map_tuple(writer.write_shard)
        )
        # A sum forgets its rarest hashtags, so the runner must not choose how blocks are grouped.
        sums, count = block_outputs | beam.Keys(), self._block_count
        while count > 1:
            sums |= f"Sum{count}" >> (
                map_tuple(_as_row) | Shuffle(self._scratch) | map_tuple(_sum_in_order)
            )
            count = math.ceil(count / _SUMMED_AT_ONCE)
        result = (sums | "Sums" >> beam.Values(), shards) | beam.Flatten()
        return result | beam.CombineGlobally(WriteResult.total).without_defaults()


def parse_result(content: object) -> WriteResult:
    """Returns the `WriteResult` that has travelled as this JSON."""
    return msgspec.convert(content, WriteResult, dec_hook=decode_histogram)


def _write_block(
    index: int, train_characters: int, writer: IncrementWriter, store: Folder
) -> tuple[tuple[int, WriteResult], pa.Table]:
    name, block = blocks.block_name("fingerprints", index), read_deduplicated(store, index)
    fingerprints = blocks.read_table(store, name) if store.exists(name) else None
    if (settings := writer.cleaner.settings).classifier:
        labels = blocks.read_table(store, blocks.block_name("labels", index))
        block = with_labels(block, labels, settings)
    result, segments = writer.write_block(index, block, fingerprints, train_characters)
    return (index, result), segments


def _as_row(index: int, result: WriteResult) -> pa.Table:
    content = orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY)
    partition = index // _SUMMED_AT_ONCE
    return pa.table({"index": [index], "written": [content], "partition": [partition]})


def _sum_in_order(partition: int, rows: pa.Table) -> tuple[int, WriteResult]:
    contents = rows.sort_by("index")["written"].to_pylist()
    return partition, WriteResult.total(parse_result(orjson.loads(content)) for content in contents)
