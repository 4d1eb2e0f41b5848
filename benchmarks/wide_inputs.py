"""Writes the same posts in several shapes, most of which nothing was tuned to."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from backports import zstd
from more_itertools import chunked

Posts = list[dict[str, str]]

_WORD = re.compile(r"(?<!\S)([^\W\d_]+) ?")


def _lines(records: Iterable[dict]) -> bytes:
    return b"\n".join([*map(orjson.dumps, records), b""])


def _table(posts: Posts) -> pa.Table:
    """Returns the posts with a time, an author and a label, as exports have them."""
    return pa.Table.from_pylist(
        [
            post
            | {
                "created_at": f"2024-{n % 12 + 1:02}-15T08:{n % 60:02}:00Z",
                "author": f"u{n % 9973}",
            }
            | {"label": "long" if len(post["text"]) > 100 else "short"}
            for n, post in enumerate(posts)
        ]
    )


def _comments(posts: Posts) -> Iterable[dict]:
    """Yields Reddit's comments, each of which has twelve of the posts as its paragraphs."""
    for n, group in enumerate(chunked(posts, 12)):
        body = "\n\n".join(post["text"] for post in group)
        yield {
            "id": f"c{n}",
            "link_id": f"t3_{n // 50}",
            "parent_id": f"t3_{n // 50}",
            "author": f"u{n % 997}",
            "created_utc": 1_700_000_000 + n,
            "subreddit": "test",
            "body": f"> {body}",
            "score": n % 7,
            "edited": False,
        }


def _unspaced(post: dict[str, str]) -> dict[str, str]:
    """Spells each word as two Chinese characters, with no space after them."""

    def spell(word: re.Match[str]) -> str:
        code = zlib.crc32(word[1].lower().encode())
        return chr(0x4E00 + code % 3000) + chr(0x4E00 + code // 3000 % 3000)

    return post | {"text": _WORD.sub(spell, post["text"])}


def _files(size: int, path: Path, posts: Posts) -> None:
    path.mkdir()
    for number, group in enumerate(chunked(posts, size)):
        (path / f"{number:06}.jsonl").write_bytes(_lines(group))


# These are inputs of prepare.
SHAPES: dict[str, Callable[[Path, Posts], object]] = {
    "posts.jsonl.gz": lambda path, posts: path.write_bytes(gzip.compress(_lines(posts), 1)),
    "posts.jsonl.zst": lambda path, posts: path.write_bytes(zstd.compress(_lines(posts))),
    "posts.csv": lambda path, posts: pyarrow.csv.write_csv(_table(posts), path),
    "posts.parquet": lambda path, posts: pyarrow.parquet.write_table(_table(posts), path),
    "reddit.jsonl": lambda path, posts: path.write_bytes(_lines(_comments(posts))),
    "unspaced.jsonl": lambda path, posts: path.write_bytes(_lines(map(_unspaced, posts))),
    "small-files": partial(_files, 20),
}
WRITERS = SHAPES | {
    "posts.jsonl": lambda path, posts: path.write_bytes(_lines(posts)),
    "inbox": partial(_files, 5000),
    "train.csv": lambda path, posts: pyarrow.csv.write_csv(
        _table(posts[:200] + posts[200::50]), path
    ),
}
