"""A default prepare of 2 and of 20 million posts, and a trainer's first step on the larger dataset.

It needs about 30 GB of disk. Any flag that it does not know goes to rondine-prepare.
"""

import functools
import json
import math
import re
import tempfile
from pathlib import Path

import orjson
from backports import zstd

from benchmarks import harness

_LINK_OR_ENTITY = re.compile(r"(https?://\S*|&\w+;|\bRT\b)")
_ALPHABETS = [(ord("a"), 26), (ord("A"), 26), (0x621, 26), (0x1200, 72)]  # Latin, Arabic, Ge'ez
_STRIDES = (1, 5, 7, 11, 17, 19, 23, 25)  # None shares a factor with an alphabet's size.


@functools.cache
def _cipher(copy: int) -> list[int]:
    """Returns a table for `str.translate` that gives each letter another place in its alphabet."""
    table, stride = list(range(0x2100)), _STRIDES[copy // 26]
    for first, size in _ALPHABETS:
        table[first : first + size] = (first + (stride * n + copy) % size for n in range(size))
    return table


def varied(text: str, copy: int) -> str:
    """Each copy is a language of its own: new words and hashtags, and the same inner duplicates."""
    parts, table = _LINK_OR_ENTITY.split(text), _cipher(copy)
    parts[::2] = [part.translate(table) for part in parts[::2]]
    return "".join(parts)


def write_copy(path: Path, posts: list[dict[str, str]], copy: int) -> None:
    records = ({"id": f"{copy}-{x['id']}", "text": varied(x["text"], copy)} for x in posts)
    path.write_bytes(zstd.compress(b"\n".join([*map(orjson.dumps, records), b""]), 1))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--folder", type=Path, help="to keep the files in")
    arguments, more = parser.parse_known_args()
    posts = harness.read_posts(arguments.input, arguments.every)
    print(harness.machine())
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        inputs, log, written, costs = folder / "posts", folder / "log", 0, []
        inputs.mkdir(parents=True)
        for size in sorted(arguments.sizes):
            for copy in range(written, written := math.ceil(size / len(posts))):
                write_copy(inputs / f"{copy:03}.jsonl.zst", posts, copy)
            data = folder / f"dataset-{size}"
            flags = [f"--input={inputs}", f"--output={data}", "--language=en", *more]
            cost = harness.measure(harness.python("beam_pipelines.prepare", *flags), log=log)
            counts = json.loads((data / "manifest.json").read_text())["counts"]
            costs.append(cost.cpu_seconds / counts["read"])
            stored = sum(path.stat().st_size for path in data.rglob("*"))
            print(
                f"{counts['read']:,} read, {counts['kept']:,} kept: {cost}, "
                f"{costs[-1] * 1e6:.1f} CPU µs a post, {stored / 1e9:.1f} GB stored",
                flush=True,
            )
        print(f"CPU time a post, the largest against the smallest: {costs[-1] / costs[0]:.2f}")
        metrics = folder / "model" / "metrics.jsonl"
        flags = [f"--data={data}", f"--model_dir={metrics.parent}", "--log_steps=1"]
        cost = harness.measure(
            harness.python("trainer.train", *flags),
            log=log,
            until=lambda: metrics.exists() and metrics.stat().st_size > 0,
        )
        print(f"To the trainer's first step: {cost}\n\n{log.read_text()}")


if __name__ == "__main__":
    main()
