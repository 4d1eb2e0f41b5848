"""The dedup stage beside rensa's MinHash, on the same normalized posts, in one process each.

Both are timed from posts in memory to verdicts, without their imports. Ours includes
fingerprinting, exact duplicates, Beam's shuffles and the exact check of every candidate. rensa
only flags the posts that have a candidate.
"""

import tempfile
import time
from pathlib import Path

import apache_beam as beam

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dedup.partitions import read_deduplicated
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.reading.posts import Post
from beam_pipelines.core.reading.raw_blocks import to_blocks
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.settings import Settings
from beam_pipelines.runners.launcher import Launcher
from beam_pipelines.stages import dedup
from beam_pipelines.stages.shuffle import Scratch
from benchmarks import harness


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    posts = harness.read_posts(arguments.input, arguments.every)
    with tempfile.TemporaryDirectory() as temporary:
        store = Folder(temporary)
        cleaner = Cleaner(NormalizerSettings(), store, Settings(RecordSettings(), "near", 0))
        records = (("", Post(n, post["id"], post["text"])) for n, post in enumerate(posts))
        clean = [blocks.kept_records(cleaner.clean(block)) for block in to_blocks(records)]
        for index, block in enumerate(clean):
            blocks.write_table(store, blocks.block_name("clean", index), block)
        count = sum(map(len, clean))

        started = time.process_time()
        for index, block in enumerate(clean):
            blocks.write_table(
                store, blocks.block_name("fingerprints", index), cleaner.fingerprints(block)
            )
        find = dedup.FindDuplicates(Scratch(store), "near", excluding=False, posts=count)
        Launcher([]).run("dedup", lambda pipeline: pipeline | beam.Create(range(len(clean))) | find)
        kept = sum(
            len(blocks.kept_records(read_deduplicated(store, index))) for index in range(len(clean))
        )
        ours = {"cpu_seconds": time.process_time() - started, "kept": kept}

        rows = (row for block in clean for row in block.select(["id", "text"]).to_pylist())
        normalized = harness.write_posts(Path(temporary, "posts.jsonl"), rows)
        peer = harness.peer("rensa_minhash", normalized)

    print(f"{count:,} posts; {harness.machine()}")
    for name, side in {"Rondine": ours, "rensa": peer}.items():
        print(
            f"{name:<28}{count / side['cpu_seconds']:8,.0f} posts a CPU second "
            f"{side['kept']:9,} kept   ratio {side['cpu_seconds'] / ours['cpu_seconds']:.2f}"
        )


if __name__ == "__main__":
    main()
