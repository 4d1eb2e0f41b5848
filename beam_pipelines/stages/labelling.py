"""The stage that labels the posts and copies of deduplicated blocks.

It is no RunInference. A block is a batch already, and in Beam 2.78 that transform imports PyTorch
wherever it is installed, and prints false warnings wherever it is not.
"""

from dataclasses import dataclass

import apache_beam as beam

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset.labelling import labels_of
from beam_pipelines.core.dedup.partitions import read_deduplicated


@dataclass(eq=False)
class LabelBlocks(beam.PTransform):
    """Writes the labels of each block, given its index. Each worker uses so many `threads`."""

    cleaner: Cleaner
    store: Folder
    threads: int

    def expand(self, indices: beam.PCollection) -> beam.PCollection:
        return indices | beam.Map(_label, self.cleaner, self.store, self.threads)


def _label(index: int, cleaner: Cleaner, store: Folder, threads: int) -> int:
    labels = labels_of(read_deduplicated(store, index), cleaner, threads)
    blocks.write_table(store, blocks.block_name("labels", index), labels)
    return index
