"""From the values of a row, or of a plain JSON object, to its post."""

from collections.abc import Sequence
from typing import Any

from beam_pipelines.core.reading.cells import as_account, as_id, as_language, as_reference, as_text
from beam_pipelines.core.reading.columns import Columns, Details
from beam_pipelines.core.reading.platforms.common import html_to_text
from beam_pipelines.core.reading.posts import (
    Post,
    Reject,
    not_public,
    post_from_tuple,
)
from beam_pipelines.core.reading.repairs import from_takeout_segments, repaired
from beam_pipelines.core.reading.times import Clock

_REDDIT_REMOVED = ("[removed]", "[deleted]", "[ Removed by Reddit ]", "[deleted by user]")


def post_of(position: int, values: Sequence[Any], columns: Columns, clock: Clock) -> Post | Reject:
    """The values of the text columns are strings, and the others of any type."""
    text_at, short_text_at, id_at, language_at, details = columns
    text, repair = values[text_at], None
    if not text and short_text_at is not None:
        text = values[short_text_at]
    if "<" in text or text[:1] == "b":  # Far quicker than the call.
        text, repair = repaired(text)
    id = None if id_at is None else as_id(values[id_at])
    language = None if language_at is None else as_language(values[language_at])
    post = post_from_tuple(
        (position, id, text, language, None, None, None, None, None, repair, None)
    )
    return post if details is None else _with_details(post, values, details, clock)


def _with_details(
    post: Post, values: Sequence[Any], details: Details, clock: Clock
) -> Post | Reject:
    time, author, handle, repost_of, time_of_day, title, audience, locked = [
        None if index is None else values[index] for index in details[1:9]
    ]
    account = as_account(author, handle)
    if (
        account.is_private
        or (audience and as_text(audience).strip().lower() in ("private", "direct"))
        or (locked and as_text(locked).strip().lower() in ("true", "1"))
    ):
        return not_public(post.position)
    text, repair = post.text, post.repair
    if details.is_twarc and "\\n" in text and "\n" not in text:
        text, repair = text.replace("\\n", "\n"), "twarc_newlines"
    if details.is_takeout and (joined := from_takeout_segments(text)) is not None:
        text, repair = joined, "takeout_segments"
    if audience and text.startswith("<p>"):  # Mastodon's statuses, saved as a table.
        text = html_to_text(text)
    if details.is_reddit:
        parts = [part for part in (as_text(title), text) if part.strip()]
        text = "\n\n".join(part for part in parts if part.strip() not in _REDDIT_REMOVED)
        if parts and not text:
            # With no id: Reddit numbers comments and submissions apart, so it could name either.
            return Reject(post.position, "delete_notice", parts[-1])
    if ":" in as_text(time_of_day) and (date := as_text(time).removesuffix(" 00:00:00")):
        time = time if ":" in date else f"{date} {time_of_day}"
    return Post(
        post.position,
        post.id,
        text,
        post.language,
        None if time is None else clock.read(time, details.time_name),
        account.author,
        account.handle,
        as_reference(repost_of) if repost_of else None,
        tuple(as_text(values[index]) for index in details.keep) if details.keep else None,
        repair,
    )
