"""What a platform's reader gives, and ways into JSON of any shape."""

import html
import re
from collections.abc import Callable, Mapping
from typing import Any

from beam_pipelines.core.reading.cells import Account, as_id, as_language, as_reference
from beam_pipelines.core.reading.posts import Post, Reject, not_public
from beam_pipelines.core.reading.times import instant

Payload = Mapping[str, Any]
# A record and the object that it came from, which a reject shows. None: the object is yet to read.
Found = tuple[Post | Reject | None, Payload]
Platform = Callable[[Payload], list[Found]]

PRIVATE: Found = not_public(), {}


def post(
    source: Payload,
    id: object,
    text: str,
    time: object,
    account: Account,
    language: object = None,
    repost_of: object = None,
    repair: str | None = None,
) -> Found:
    if account.is_private:
        return PRIVATE
    tags, original = as_language(language), as_reference(repost_of)
    return Post(
        0, as_id(id), text, tags, instant(time), *account[:2], original, None, repair
    ), source


def no_post(shown: Payload | None = None) -> Found:
    return Reject(0, "not_a_post", ""), shown or {}


def deleted(id: object = None, author: object = None) -> Found:
    return Reject(0, "delete_notice", "", "", as_id(id), as_reference(author)), {}


def child(payload: Payload, *path: str) -> Payload:
    for key in path:
        value = payload.get(key)
        payload = value if isinstance(value, dict) else {}
    return payload


def children(payload: Payload, *keys: str) -> list[Payload]:
    lists = (value for key in keys if isinstance(value := payload.get(key), list))
    return [item for items in lists for item in items if isinstance(item, dict)]


def first(payload: Payload, *keys: str) -> Any:
    return next((value for key in keys if (value := payload.get(key)) not in (None, "")), None)


def string(payload: Payload, *keys: str) -> str:
    return next((value for key in keys if isinstance(value := payload.get(key), str) and value), "")


def html_to_text(markup: str) -> str:
    # Servers sanitize posts to a few plain tags, so there is no script or comment to parse.
    markup = re.sub(r"<br\s*/?>|</li>", "\n", markup)
    markup = re.sub(r"</(?:p|blockquote|pre|h\d)>\s*", "\n\n", markup)
    markup = re.sub(r"&#(?=\d{20})", "&amp;#", markup)  # No character, and too long for `int`.
    return html.unescape(re.sub(r"</?[a-zA-Z][^<>]*>", "", markup)).strip()
