"""Raw posts to records: rondine-prepare beside ekphrasis and Google's create_pretraining_data.

Both sides do the same work on the same posts: the AlBERTo normalization, sentence pairs, dupe
factor 5, a given lexicon and vocabulary, and no dedup. Whole processes are timed, from cold caches.
The peers work in parts side by side, only to finish sooner. With --quick they are given a fifth of
the posts, and their time, less that of starting, is multiplied by five.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks import harness
from benchmarks.harness import measure, python

SETTINGS = [
    "--max_seq_length=128",
    "--masked_lm_prob=0.15",
    "--max_predictions_per_seq=20",
    "--dupe_factor=5",
    "--random_seed=34",
]
_QUICK_SHARE, _POSTS_IN_A_ROW = 5, 2000  # Neighbours share words, which ekphrasis remembers.
_NORMALIZE_ALONE = """
import orjson, sys
from beam_pipelines.normalize import NormalizeOptions
from beam_pipelines.normalize import normalize
posts = (orjson.loads(line)["text"] for path in sys.argv[2:] for line in open(path, "rb"))
with open(f"{sys.argv[2]}.ours", "w", encoding="utf-8") as output:
    texts = normalize(NormalizeOptions(preprocessing=sys.argv[1]), posts)
    output.writelines(f"{text}\\n" for text in texts)
"""


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--preprocessing", type=Path, help="an alberto dataset, or one is made")
    parser.add_argument("--quick", action="store_true", help="one worker, and a sample for peers")
    arguments = parser.parse_args()
    posts = harness.read_posts(arguments.input, arguments.every)
    with tempfile.TemporaryDirectory() as temporary:
        _compare(posts, arguments, Path(temporary))


def _compare(posts: list[dict[str, str]], arguments: argparse.Namespace, folder: Path) -> None:
    log, processes, given = folder / "log", arguments.processes, arguments.preprocessing
    parts = _write_parts(posts, processes, folder / "posts")
    prepare = python("beam_pipelines.prepare", f"--input={folder}/posts-*.jsonl", "--dedup=none")
    if given is None:
        given = folder / "given"
        measure([*prepare, f"--output={given}", "--profile=alberto", "--language=en"], log=log)

    prepare += [f"--preprocessing={given}", "--profile=alberto", "--layout=pairs", *SETTINGS]
    ours = {
        workers: measure(
            [*prepare, f"--output={folder}/ours-{workers}", f"--direct_num_workers={workers}"],
            log=log,
        )
        for workers in sorted({1, 1 if arguments.quick else processes})
    }
    alone = measure([sys.executable, "-c", _NORMALIZE_ALONE, *map(str, [given, *parts])], log=log)

    share = _QUICK_SHARE if arguments.quick else 1
    sample = [post for n, post in enumerate(posts) if n // _POSTS_IN_A_ROW % share == 0]
    parts = _write_parts(sample, processes, folder / "sample")
    seconds = _peers(parts, given, log)
    if arguments.quick:
        starting = _peers(_write_parts(posts[:100], processes, folder / "few"), given, log)
        seconds = starting + (seconds - starting) * len(posts) / len(sample)
    ekphrasis, both = seconds.cumsum()

    corpus = pq.read_table(folder / "ours-1" / "corpus").to_pydict()
    texts = dict(zip(corpus["id"], corpus["text"], strict=True))
    differing = sum(
        texts.get(post["id"], "") != line
        for number, part in enumerate(parts)
        for post, line in zip(
            sample[number::processes], Path(f"{part}.txt").read_text().split("\n")[:-1], strict=True
        )
    )
    print(f"{len(posts):,} posts; {harness.machine()}")
    for name, own, peer in [
        ("ekphrasis", ekphrasis, None),
        ("Rondine, normalizing alone", alone.cpu_seconds, ekphrasis),
        ("then create_pretraining_data", both, None),
        *((f"rondine-prepare, {n} worker(s)", cost.cpu_seconds, both) for n, cost in ours.items()),
    ]:
        ratio = f"   ratio {peer / own:.1f}" if peer else ""
        print(f"{name:<30}{own:7.1f} CPU s {len(posts) / own:8,.0f} posts a CPU s{ratio}")
    print(f"Normalized texts that differ: {differing} of {len(sample):,}.")


def _write_parts(posts: list[dict[str, str]], count: int, stem: Path) -> list[Path]:
    return [harness.write_posts(Path(f"{stem}-{n}.jsonl"), posts[n::count]) for n in range(count)]


def _peers(parts: list[Path], given: Path, log: Path) -> np.ndarray:
    """The CPU seconds of ekphrasis, and of Google's script."""
    counts = given / "preprocessing"
    ekphrasis = [python("benchmarks.recipe", counts, part, f"{part}.txt") for part in parts]
    google = [
        python(
            "bert.create_pretraining_data",
            f"--input_file={part}.txt",
            f"--output_file={part}.tfrecord",
            f"--vocab_file={counts}/vocab.txt",
            "--do_lower_case=false",
            *SETTINGS,
        )
        for part in parts
    ]
    return np.array([measure(*each, log=log).cpu_seconds for each in (ekphrasis, google)])


if __name__ == "__main__":
    main()
