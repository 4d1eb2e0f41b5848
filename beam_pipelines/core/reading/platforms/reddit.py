"""Reads Reddit: its API's listings, and the submissions and comments in those or in a table."""

import re
from collections.abc import Sequence
from typing import Any

from beam_pipelines.core.reading.cells import as_id, as_text, is_filled, is_true
from beam_pipelines.core.reading.columns import RedditColumns
from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Extracted,
    Payload,
    child,
    children,
    edit_time,
    not_a_post,
)
from beam_pipelines.core.reading.posts import Post, Reject

KEYS = {"kind"}

# Reddit puts one of these in the place of a title or a body that is gone.
_PLACEHOLDER = re.compile(
    r"\s*\[ ?(?:removed|deleted)(?: by (?:[^\[\]]|\[content policy\]){1,200})? ?\]\s*",
    re.IGNORECASE,
)
# Comments and submissions are numbered apart. The oldest comments have short ids that start with
# c, which submissions later reached. An id of digits alone may be that of another platform's post.
_UNIQUE_ID = re.compile(r"t[13]_\w+|(?!c\w{5}$|\d+$)[0-9a-z]{6,}")


def read(payload: Payload) -> list[Extracted]:
    """Unpacks a listing of Reddit's API.

    What it holds are plain records, as the lines of a dump are.
    """
    # The kinds t1, t3 and t4 are a comment, a submission and a private message.
    if payload["kind"] not in ("Listing", "t1", "t3", "t4") or not child(payload, "data"):
        return []
    records: list[Extracted] = []
    waiting = [payload]
    while waiting:
        thing = waiting.pop()
        kind, data = thing.get("kind"), child(thing, "data")
        if kind == "Listing":
            waiting += reversed(children(data, "children"))
        elif kind in ("t1", "t3"):
            records.append((None, data))
            if replies := child(data, "replies"):
                waiting.append(replies)
        else:
            records.append(PRIVATE if kind == "t4" else not_a_post(thing))
    return records or [not_a_post(payload)]


def from_row(post: Post, values: Sequence[Any], columns: RedditColumns) -> Post | Reject:
    """Joins a submission's title to its body, and turns a post that is gone into a notice."""
    title, own_id, edited, removed_by, meta, was_deleted_later, was_restored = [
        None if index is None else values[index] for index in columns
    ]
    parts = [part for part in (as_text(title), post.text) if part.strip()]
    if (
        any(map(_PLACEHOLDER.fullmatch, parts))
        or _has_flag(meta, "was_deleted_later", was_deleted_later)
        or (is_filled(removed_by) and not _has_flag(meta, "was_initially_deleted", was_restored))
    ):
        return Reject(post.position, "delete_notice", "", id=_unique_id(own_id))
    if is_filled(edited) and _unique_id(own_id):
        post = post._replace(edited_at=edit_time(edited, post.created_at))
    text = "\n\n".join(parts)
    return post if text == post.text else post._replace(text=text)


def _unique_id(cell: object) -> str | None:
    """Returns the id only if no other post can have it, since a notice or an edit acts on all."""
    id = as_id(cell)
    return id if id and _UNIQUE_ID.fullmatch(id) else None


def _has_flag(meta: object, key: str, flattened: object) -> bool:
    """True if a flag of Arctic Shift's is set, in its `_meta` or in a column of its own."""
    if isinstance(meta, dict):
        return meta.get(key) is True
    if isinstance(meta, str):  # A table holds the object as JSON, or as Python prints it.
        return bool(re.search(rf"""{key}["']: ?[Tt]rue""", meta))
    return bool(flattened) and is_true(flattened)
