"""What a platform's reader returns, and helpers that look safely into JSON of any shape."""

import html
import re
from collections.abc import Callable, Mapping
from typing import Any

from beam_pipelines.core.reading.cells import Account, as_id, as_language, as_reference
from beam_pipelines.core.reading.posts import Post, Reject, not_public
from beam_pipelines.core.reading.times import parse_platform_time

Payload = Mapping[str, Any]
# A record, and the object that it came from, which a reject shows. With None for the record, the
# object is still to be read, as any other JSON value is.
Extracted = tuple[Post | Reject | None, Payload]
PlatformReader = Callable[[Payload], list[Extracted]]

# A server adds this "RE: link" to a post that quotes another, for apps that cannot show quotes.
_QUOTE_LINK = re.compile(
    r'<(p|span) class="quote-inline">(?:[^<]|<(?!a )[^<>]*>){0,200}?(?:<a .{0,2000}?</a>\s*)?</\1>'
)

# It stands for a post that is not public, and keeps nothing of it.
PRIVATE: Extracted = not_public(), {}


def make_post(
    source: Payload,
    id: object,
    text: str,
    time: object,
    account: Account,
    *,
    language: object = None,
    language_hint: object = None,
    repost_of: object = None,
    repair: str | None = None,
    edited: object = None,
) -> Extracted:
    """Returns a post made from a payload's raw values, or `PRIVATE` if its account is private.

    `edited` is the time of the last edit, or True for an edit at an unknown time.
    """
    if account.is_private:
        return PRIVATE
    created_at = parse_platform_time(time)
    post = Post(
        position=0,  # The caller knows it.
        id=as_id(id),
        text=text,
        language=as_language(language),
        language_hint=as_language(language_hint),
        created_at=created_at,
        author=account.author,
        handle=account.handle,
        repost_of=as_reference(repost_of),
        repair=repair,
        edited_at=edit_time(edited, created_at) if edited else None,
    )
    return post, source


def edit_time(edited: object, created_at: int | None) -> int:
    """Returns an edited post's `edited_at`. An edit with no time comes just after the post."""
    return parse_platform_time(edited) or (created_at or 0) + 1


def not_a_post(source: Payload | None = None) -> Extracted:
    """Returns a reject, which shows `source` if that is given."""
    return Reject(0, "not_a_post", ""), source or {}


def delete_notice(id: object = None, author: object = None) -> Extracted:
    """Returns the notice that the post `id`, or the account `author`, has been deleted."""
    return Reject(0, "delete_notice", "", id=as_id(id), author=as_reference(author)), {}


def child(payload: Payload, *path: str) -> Payload:
    """Returns the object at a path of keys, or an empty one."""
    for key in path:
        value = payload.get(key)
        payload = value if isinstance(value, dict) else {}
    return payload


def children(payload: Payload, *keys: str) -> list[Payload]:
    """Returns the objects in the lists under these keys."""
    lists = (value for key in keys if isinstance(value := payload.get(key), list))
    return [item for items in lists for item in items if isinstance(item, dict)]


def first_value(payload: Payload, *keys: str) -> Any:
    """Returns the first value under these keys that is neither null nor "", else None."""
    for key in keys:  # This runs several times for each post, and a generator is slower.
        if (value := payload.get(key)) not in (None, ""):
            return value
    return None


def first_string(payload: Payload, *keys: str) -> str:
    """Returns the first string under these keys that is not empty, else ""."""
    for key in keys:
        if isinstance(value := payload.get(key), str) and value:
            return value
    return ""


def html_to_text(markup: str) -> str:
    """Returns the text of a post's HTML, with its line breaks and paragraphs."""
    # Servers sanitize posts to a few plain tags, so there is no script or comment to parse.
    markup = _QUOTE_LINK.sub("", markup)
    markup = re.sub(r"<br\s*/?>|</li>", "\n", markup)
    markup = re.sub(r"</(?:p|blockquote|pre|h\d)>\s*", "\n\n", markup)
    markup = re.sub(r"&#(?=\d{20})", "&amp;#", markup)  # It is too long for `int`.
    return html.unescape(re.sub(r"</?[a-zA-Z][^<>]*>", "", markup)).strip()
