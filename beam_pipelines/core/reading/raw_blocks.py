"""Turns posts and rejects into raw blocks, the Arrow tables that the pipelines work on."""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import iadd
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.reading.posts import Post, Reject

# A record stays in its block from reading to writing. Dropping it only gives it a reason.
# The columns are those of a Post. A `delete_notice` has the `id` or `author` that it deletes.
RAW_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "file": pa.string(),
        "position": pa.int64(),
        "raw": pa.string(),
        "language": pa.string(),
        "reason": pa.string(),
        "detail": pa.string(),  # A reject's likely cause, or the repair that a post's text had.
        "created_at": pa.timestamp("us", "UTC"),
        "author": pa.string(),
        "handle": pa.string(),
        "repost_of": pa.string(),
        "fields": pa.list_(pa.string()),
        "edited_at": pa.timestamp("us", "UTC"),
        "replaces": pa.list_(pa.string()),
        "language_hint": pa.string(),
    }
)
MAX_BLOCK_RECORDS = 8192
_MAX_BLOCK_CHARACTERS = 4 << 20


def to_blocks(records: Iterable[tuple[str, Post | Reject]]) -> Iterator[pa.Table]:
    """Packs records into raw blocks. Each record comes with its file's name below the input."""
    files: list[str] = []
    pending: list[Post | Reject] = []
    characters = 0
    for file, record in records:
        files.append(file)
        pending.append(record)
        characters += len(record.text)
        if len(pending) == MAX_BLOCK_RECORDS or characters > _MAX_BLOCK_CHARACTERS:
            yield _raw_block(files, pending)
            files, pending, characters = [], [], 0
    if pending:
        yield _raw_block(files, pending)


def position_ids(block: pa.Table) -> pa.ChunkedArray:
    """Returns the `position_id` of each record of a block."""
    return pc.binary_join_element_wise(block["file"], block["position"].cast(pa.string()), ":")


def post_ids(block: pa.Table) -> pa.ChunkedArray:
    """Returns the `post_id` of each record, except that a `delete_notice` keeps what it names."""
    is_notice = pc.equal(block["reason"], "delete_notice").fill_null(False)
    return pc.if_else(is_notice, block["id"], pc.coalesce(block["id"], position_ids(block)))


def _raw_block(files: list[str], records: list[Post | Reject]) -> pa.Table:
    # Rejects take the shape of posts, so that all the records become columns at once.
    posts: list[Any] = records
    reasons: list[str | None] = [None] * len(records)
    for row in [row for row, record in enumerate(records) if type(record) is Reject]:
        reject = posts[row]
        reasons[row] = reject.reason
        posts[row] = Post(
            reject.position, reject.id, reject.text, author=reject.author, repair=reject.detail
        )
    # Slicing one flat list is far quicker than `zip(*posts)`.
    cells: list[Any] = reduce(iadd, posts, [])
    width = len(Post._fields)
    columns = {name: cells[index::width] for index, name in enumerate(Post._fields)}
    columns.update(file=files, raw=columns["text"], detail=columns["repair"], reason=reasons)
    arrays = []
    for field in RAW_SCHEMA:
        values = columns[field.name]
        is_all_null = values[0] is None and values.count(None) == len(values)
        # `pa.nulls` is far quicker than converting, and most inputs lack most columns.
        arrays.append(pa.nulls(len(values), field.type) if is_all_null else values)
    return pa.table(arrays, schema=RAW_SCHEMA)
