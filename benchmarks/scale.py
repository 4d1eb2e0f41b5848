"""Default prepare on the posts and on ten times as many: time and peak memory."""

import functools
import gzip
import json
import re
import tempfile
from pathlib import Path

from benchmarks import harness

_LINK_OR_ENTITY = re.compile(r"(https?://\S*|&\w+;|\bRT\b)")


@functools.cache
def _rotation(copy: int) -> dict[int, int]:
    """Moves the letters of the Latin, Arabic and Ge'ez alphabets `copy` places along."""
    return {
        first + place: first + (place + copy) % size
        for first, size in [(ord("a"), 26), (ord("A"), 26), (0x621, 26), (0x1200, 72)]
        for place in range(size)
    }


def varied(text: str, copy: int) -> str:
    """Each copy is a language of its own: new words and hashtags, and the same inner duplicates."""
    parts = _LINK_OR_ENTITY.split(text)
    parts[::2] = [part.translate(_rotation(copy)) for part in parts[::2]]
    return "".join(parts)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--copies", type=int, default=10, choices=range(2, 27), metavar="2..26")
    arguments = parser.parse_args()
    posts = harness.read_posts(arguments.input, arguments.every)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for copy in range(arguments.copies):
            for part in range(4):
                with gzip.open(folder / f"{copy}-{part}.jsonl.gz", "wt", compresslevel=1) as file:
                    for post in posts[part::4]:
                        line = {"id": f"{copy}-{post['id']}", "text": varied(post["text"], copy)}
                        file.write(f"{json.dumps(line)}\n")
        print(harness.machine())
        costs = []
        for pattern in ("0-*", "*"):
            output = folder / f"dataset-{len(costs)}"
            flags = [f"--input={folder}/{pattern}.jsonl.gz", f"--output={output}", "--language=en"]
            cost = harness.measure(
                harness.python("beam_pipelines.prepare", *flags), log=folder / "log"
            )
            manifest = json.loads((output / "manifest.json").read_text())
            counts, tokens = manifest["counts"], sum(each["tokens"] for each in manifest["shards"])
            print(f"{counts['read']:,} read, {counts['kept']:,} kept, {tokens:,} tokens: {cost}")
            costs.append(cost)
        print(f"Time ratio: {costs[1].wall_seconds / costs[0].wall_seconds:.1f}\n")
        print((folder / "log").read_text())


if __name__ == "__main__":
    main()
