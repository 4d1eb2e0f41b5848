"""Finds copies, by shuffling fingerprints between the steps of core/dedup/partitions.py."""

import apache_beam as beam

from beam_pipelines.core.dedup.partitions import DedupSteps
from beam_pipelines.core.settings import Dedup
from beam_pipelines.stages.shuffle import Scratch, Shuffle
from beam_pipelines.stages.wiring import map_tuple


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
