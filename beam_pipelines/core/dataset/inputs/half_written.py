"""Takes a post out of a dataset when it proves to have been half written."""

import numpy as np

from beam_pipelines.core.dataset import admission, post_files
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.inputs.progress import Progress, Reading
from beam_pipelines.core.dataset.rebuilding import Drops, replace_increments
from beam_pipelines.core.dataset.writer import Writer
from beam_pipelines.core.dedup.verdicts import Verdict


def take_back(writer: Writer, reading: Reading, planned_on: Dataset) -> None:
    """It goes first, or the whole post would be dropped as its copy. It may be done twice."""
    log = writer.log
    while half := reading.half_written:
        with log.unless_overtaken():
            # Another writer may have added the whole post, under the same id.
            admission.check_sources([half.to_entry()], planned_on, log.refresh())
            _drop(writer, half)
            return


def _drop(writer: Writer, half: Progress) -> None:
    by_place = post_files.id_keys([f"{half.path}:{half.position}"])[0]
    key = np.uint64(int(half.last_id, 16)) if half.last_id else by_place
    for increment in sorted(writer.dataset.increments, key=lambda each: -each.arrived):
        if increment.arrived < half.after_commit:
            return
        for shard in reversed(increment.of_kind("corpus")):
            corpus = post_files.read_parquet(writer.log.folder, shard)
            if len(rows := np.flatnonzero(post_files.id_keys(corpus["id"].to_pylist()) == key)):
                drops = Drops()
                drops.add(shard, corpus, {int(rows[-1]): Verdict("half_written", None)})
                replace_increments(writer.log, writer.cleaner, [increment], drops)
                return
