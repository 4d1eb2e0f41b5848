"""Turns posts and rejects into raw blocks, the Arrow tables that the pipelines work on."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.reading.posts import Post, Reject

# A record stays in its block from reading to writing. Dropping it only gives it a reason.
# The columns are those of a Post. A `delete_notice` has the `id` or `author` that it deletes.
RAW = pa.schema(
    {
        "id": pa.string(),
        "file": pa.string(),
        "position": pa.int64(),
        "raw": pa.string(),
        "language": pa.string(),
        "reason": pa.string(),
        "detail": pa.string(),  # Why a reject is one, or the repair that a post's text had.
        "created_at": pa.timestamp("us", "UTC"),
        "author": pa.string(),
        "handle": pa.string(),
        "repost_of": pa.string(),
        "fields": pa.list_(pa.string()),
    }
)
POSTS_IN_A_BLOCK = 8192
CHARACTERS_IN_A_BLOCK = 4 << 20


def to_blocks(records: Iterable[tuple[str, Post | Reject]]) -> Iterator[pa.Table]:
    """Raw blocks from records, each with the name of its file."""
    files: list[str] = []
    held: list[Post | Reject] = []
    characters = 0
    for file, record in records:
        files.append(file)
        held.append(record)
        characters += len(record.text)
        if len(held) == POSTS_IN_A_BLOCK or characters > CHARACTERS_IN_A_BLOCK:
            yield _raw_block(files, held)
            files, held, characters = [], [], 0
    if held:
        yield _raw_block(files, held)


def position_ids(block: pa.Table) -> pa.ChunkedArray:
    """Returns the `position_id` of each record of a block."""
    return pc.binary_join_element_wise(block["file"], block["position"].cast(pa.string()), ":")


def post_ids(block: pa.Table) -> pa.ChunkedArray:
    """Returns the `post_id` of each record, except that a `delete_notice` keeps what it names."""
    is_notice = pc.equal(block["reason"], "delete_notice").fill_null(False)
    return pc.if_else(is_notice, block["id"], pc.coalesce(block["id"], position_ids(block)))


def _raw_block(files: list[str], records: list[Post | Reject]) -> pa.Table:
    posts: list[Any] = records
    reasons: list[str | None] = [None] * len(records)
    for row in [row for row, record in enumerate(records) if type(record) is Reject]:
        position, reasons[row], text, detail, id, author, _ = posts[row]
        posts[row] = Post(position, id, text, author=author, repair=detail)
    columns: dict[str, Any] = dict(zip(Post._fields, zip(*posts, strict=True), strict=True))
    columns |= {"file": files, "raw": columns["text"], "detail": columns["repair"]}
    columns["reason"] = reasons
    arrays = [
        pa.nulls(len(files), field.type)  # Far quicker, and most inputs lack most columns.
        if columns[field.name][0] is None and columns[field.name].count(None) == len(files)
        else columns[field.name]
        for field in RAW
    ]
    return pa.table(arrays, schema=RAW)
