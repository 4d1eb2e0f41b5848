"""Verifying and removing, beside reading and preparing; and the cost of identifying languages.

Removing one post is measured again in a dataset that is --copies times as large.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet as pq

from beam_pipelines.dataset import VerifyOptions, verify
from benchmarks import harness
from benchmarks.scale import varied

PARTS = ("verify", "remove", "languages")
SINGLE_REMOVALS = 3


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--copies", type=int, default=10, choices=range(1, 27), metavar="1..26")
    arguments = parser.parse_args()
    parts = [arguments.only] if arguments.only else PARTS
    posts = harness.read_posts(arguments.input, arguments.every)
    print(f"{len(posts):,} posts; {harness.machine()}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        data = folder / "data"
        prepared = _prepare(data, posts, 1)
        print(f"Default prepare: {prepared}", flush=True)
        if "verify" in parts:
            _time_verifying(data)
        if "remove" in parts:
            one = _removing_one_post(data)
            print(f"Against prepare: {one / prepared.cpu_seconds:.3f}")
            hundred = _remove(data, random.Random(1).sample(_ids(data), 100))
            ratio = hundred.wall_seconds / prepared.wall_seconds
            print(f"Removing 100 posts: {hundred}, ratio to prepare {ratio:.2f}", flush=True)
            if arguments.copies > 1:
                _prepare(folder / "large", posts, arguments.copies, "--language=en")
                print(f"Against the smaller one: {_removing_one_post(folder / 'large') / one:.2f}")
        if "languages" in parts:
            # Most posts stay, so that identifying them is not paid for by dropping them.
            filtered = _prepare(folder / "two", posts, 1, "--keep_languages=en,it")
            ratio = filtered.wall_seconds / prepared.wall_seconds
            print(f"With --keep_languages=en,it: {filtered}, ratio {ratio:.2f}")
        print(f"\n{(folder / 'log').read_text()}")


def _prepare(data: Path, posts: list[dict[str, str]], copies: int, *flags: str) -> harness.Cost:
    numbered = (
        {"id": f"post-{copy}-{number}", "text": varied(post["text"], copy)}
        for copy in range(copies)
        for number, post in enumerate(posts)
    )
    path = harness.write_posts(data.with_suffix(".jsonl"), numbered)
    command = harness.python(
        "beam_pipelines.prepare", f"--input={path}", f"--output={data}", *flags
    )
    return harness.measure(command, log=data.with_name("log"))


def _time_verifying(data: Path) -> None:
    files = [each for each in data.rglob("*") if each.is_file()]
    reading = _best_of_five(lambda: [len(each.read_bytes()) for each in files])
    checking = _best_of_five(lambda: verify(VerifyOptions(data=str(data))))
    size = sum(each.stat().st_size for each in files) / 1e6
    print(f"Reading {size:.0f} MB from the page cache: {reading:.3f} s")
    print(f"Verifying: {checking:.3f} s, ratio {checking / reading:.1f}")


def _best_of_five(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        started = time.monotonic()
        work()
        times.append(time.monotonic() - started)
    return min(times)


def _removing_one_post(data: Path) -> float:
    """Returns the median CPU seconds of the whole command, over a few random posts."""
    ids = _ids(data)
    chosen = random.Random(0).sample(ids, SINGLE_REMOVALS)
    seconds = [_remove(data, [each]).cpu_seconds for each in chosen]
    print(f"Removing one post of {len(ids):,}: {', '.join(f'{x:.1f}' for x in seconds)} CPU s")
    return statistics.median(seconds)


def _ids(data: Path) -> list[str]:
    """Returns the corpus' ids, sorted, since the files' names differ from run to run."""
    return sorted(pq.read_table(data / "corpus", columns=["id"])["id"].to_pylist())


def _remove(data: Path, ids: list[str]) -> harness.Cost:
    listed = data.with_name("ids.txt")
    listed.write_text("\n".join(ids))
    command = harness.python(
        "beam_pipelines.dataset", "remove", f"--data={data}", f"--ids={listed}"
    )
    return harness.measure(command, log=data.with_name("log"))


if __name__ == "__main__":
    main()
