"""YouTube's comments, from its Data API or from yt-dlp."""

from beam_pipelines.core.reading.cells import as_account
from beam_pipelines.core.reading.platforms.common import (
    Found,
    Payload,
    child,
    children,
    html_to_text,
    no_post,
    post,
    string,
)

KEYS = {"snippet", "extractor"}


def read(payload: Payload) -> list[Found]:
    if "extractor" in payload and "webpage_url" in payload:
        return [(None, comment) for comment in children(payload, "comments")] or [no_post()]
    if top := child(payload, "snippet", "topLevelComment"):
        return [_comment(each) for each in (top, *children(child(payload, "replies"), "comments"))]
    is_comment = {"textOriginal", "textDisplay"} & child(payload, "snippet").keys()
    return [_comment(payload)] if is_comment else []


def _comment(comment: Payload) -> Found:
    snippet = child(comment, "snippet")
    text = string(snippet, "textOriginal") or html_to_text(string(snippet, "textDisplay"))
    channel = child(snippet, "authorChannelId").get("value")
    account = as_account(channel, snippet.get("authorDisplayName"))
    return post(
        {**snippet, **comment}, comment.get("id"), text, snippet.get("publishedAt"), account
    )
