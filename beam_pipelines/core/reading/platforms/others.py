"""Reads the platforms that need only a few lines each: Weibo and YouTube."""

import re

from beam_pipelines.core.reading.cells import as_account
from beam_pipelines.core.reading.platforms.common import (
    Extracted,
    Payload,
    child,
    children,
    first_string,
    first_value,
    html_to_text,
    make_post,
    not_a_post,
)

WEIBO_KEYS = {"mblogid", "attitudes_count", "rootid"}
YOUTUBE_KEYS = {"snippet", "extractor"}

_EMOTICON = re.compile(r"""<img alt=["']?(\[[^\]<>]{1,20}\])[^<>]*>""")  # Weibo's are images.


def read_weibo(status: Payload) -> list[Extracted]:
    """Reads a Weibo status or comment, whose `text` is HTML."""
    if not child(status, "user"):
        return []
    # A long post's `text` and `text_raw` are cut off.
    whole = first_string(child(status, "longText"), "longTextContent", "content")
    whole = whole or first_string(status, "longTextContent", "longText")
    raw = "" if whole else first_string(status, "text_raw", "raw_text")
    # A repost has its author's own words, so it is no copy.
    text = raw or html_to_text(_EMOTICON.sub(r"\1", whole or first_string(status, "text")))
    id, time = first_value(status, "idstr", "id"), status.get("created_at")
    return [make_post(status, id, text, time, as_account(status["user"]))]


def read_youtube(payload: Payload) -> list[Extracted]:
    """Reads YouTube's comments, from its Data API or from yt-dlp."""
    if "extractor" in payload and "webpage_url" in payload:
        return [(None, comment) for comment in children(payload, "comments")] or [not_a_post()]
    if top := child(payload, "snippet", "topLevelComment"):
        return [
            _youtube_comment(each)
            for each in (top, *children(child(payload, "replies"), "comments"))
        ]
    is_comment = {"textOriginal", "textDisplay"} & child(payload, "snippet").keys()
    return [_youtube_comment(payload)] if is_comment else []


def _youtube_comment(comment: Payload) -> Extracted:
    snippet = child(comment, "snippet")
    text = first_string(snippet, "textOriginal") or html_to_text(
        first_string(snippet, "textDisplay")
    )
    channel = child(snippet, "authorChannelId").get("value")
    account = as_account(channel, snippet.get("authorDisplayName"))
    time, updated = snippet.get("publishedAt"), snippet.get("updatedAt")
    edited = updated if updated != time else None
    return make_post({**snippet, **comment}, comment.get("id"), text, time, account, edited=edited)
