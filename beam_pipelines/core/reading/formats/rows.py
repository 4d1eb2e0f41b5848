"""Makes a post from the cells of a table's row, or from the values of a plain JSON object."""

import re
from collections.abc import Sequence
from typing import Any

from beam_pipelines.core.reading.cells import (
    MISSING_TEXTS,
    as_account,
    as_id,
    as_language,
    as_reference,
    as_text,
    from_takeout_segments,
    is_filled,
    is_true,
    may_have_escapes,
    undo_escapes,
)
from beam_pipelines.core.reading.columns import Columns, MetadataColumns
from beam_pipelines.core.reading.platforms import discord, reddit
from beam_pipelines.core.reading.platforms.common import edit_time, html_to_text
from beam_pipelines.core.reading.platforms.twitter import with_edit_history
from beam_pipelines.core.reading.posts import (
    Post,
    Reject,
    bare_post,
    not_public,
    post_from_tuple,
)
from beam_pipelines.core.reading.times import TimeReader

# These values of `visibility` or `subreddit_type` say that not everyone may read the post.
_PRIVATE_AUDIENCES = frozenset(
    {"private", "direct", "limited", "list", "mutual", "mutuals_only"}  # Mastodon and its forks
    | {"followers", "followers_only", "specified", "friends"}  # Misskey and others
    | {"employees_only", "gold_only"}  # Reddit
)
# The fields of MetadataColumns from `time` to `locked`. A slice is the quickest way to them.
_OPTIONAL_COLUMNS = slice(
    MetadataColumns._fields.index("time"), MetadataColumns._fields.index("locked") + 1
)


def row_to_post(
    position: int, values: Sequence[Any], columns: Columns, clock: TimeReader
) -> Post | Reject:
    """Returns a row's post. Its text cells must be strings, and the rest may be anything."""
    text_at, short_text_at, id_at, language_at, metadata, is_repaired = columns
    text, repair = values[text_at], None
    if not text and short_text_at is not None:
        text, is_repaired = values[short_text_at], False
    if not is_repaired:
        if text in MISSING_TEXTS:
            text, repair = "", "missing_text"
        elif may_have_escapes(text):
            text, repair = undo_escapes(text)
    id = None if id_at is None else as_id(values[id_at])
    language = None if language_at is None else as_language(values[language_at])
    post = bare_post(position, id, text, language, repair)
    return post if metadata is None else _with_metadata(post, values, metadata, clock)


def _with_metadata(
    post: Post, values: Sequence[Any], metadata: MetadataColumns, clock: TimeReader
) -> Post | Reject:
    """Adds the time, the author and the kept cells, or rejects a private or removed post."""
    indexes: Any = metadata[_OPTIONAL_COLUMNS]
    time, author, handle, repost_of, time_of_day, audience, locked = [
        None if index is None else values[index] for index in indexes
    ]
    account = as_account(author, handle)
    if (
        account.is_private
        or metadata.is_private
        or (audience and as_text(audience).strip().lower() in _PRIVATE_AUDIENCES)
        or (locked and is_true(locked))
    ):
        return not_public(post.position)
    text, repair = post.text, post.repair
    if metadata.is_discord and text in discord.NOTICES:
        return Reject(post.position, "not_a_post", "")
    if metadata.is_twarc and "\\n" in text and "\n" not in text:
        text, repair = text.replace("\\n", "\n"), "twarc_newlines"
    if metadata.is_takeout and (joined := from_takeout_segments(text)) is not None:
        text, repair = joined, "takeout_segments"
    if audience and text.startswith(("<p>", "<p ")):  # These are Mastodon's statuses.
        text = html_to_text(text)
    if metadata.other_times and not is_filled(time):
        time = next(filter(is_filled, (values[index] for index in metadata.other_times)), None)
    if (
        time_of_day
        and ":" in as_text(time_of_day)
        and (date := as_text(time).removesuffix(" 00:00:00"))
    ):
        time = time if ":" in date else f"{date} {time_of_day}"
    language, language_hint = post.language, None
    if metadata.has_language_hint:
        language, language_hint = None, language
    post = post_from_tuple(
        (
            post.position,
            post.id,
            text,
            language,
            None if time is None else clock.read(time, metadata.time_name),
            account.author,
            account.handle,
            as_reference(repost_of) if repost_of else None,
            tuple(as_text(values[index]) for index in metadata.keep) if metadata.keep else None,
            repair,
            None,
            None,
            None,
            language_hint,
        )
    )
    if metadata.reddit:
        return reddit.from_row(post, values, metadata.reddit)
    if metadata.edited is not None and is_filled(edited := values[metadata.edited]):
        # A spreadsheet writes both times alike, so the clock knows the order of day and month.
        edited_at = clock.read(edited, "") if post.created_at else None
        return post._replace(edited_at=edited_at or edit_time(edited, post.created_at))
    if metadata.edit_history is not None:
        return with_edit_history(post, re.findall(r"\d+", as_text(values[metadata.edit_history])))
    return post
