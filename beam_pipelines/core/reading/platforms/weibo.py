"""Weibo's statuses and comments, whose `text` is HTML."""

import re

from beam_pipelines.core.reading.cells import as_account
from beam_pipelines.core.reading.platforms.common import (
    Found,
    Payload,
    child,
    first,
    html_to_text,
    post,
    string,
)

KEYS = {"mblogid", "attitudes_count", "rootid"}


def read(status: Payload) -> list[Found]:
    if not child(status, "user"):
        return []
    # An emoticon is an image. A repost has its author's own words, so it is no copy.
    markup = re.sub(r"""<img alt=["']?(\[[^\]<>]{1,20}\])[^<>]*>""", r"\1", string(status, "text"))
    text = string(status, "text_raw", "raw_text") or html_to_text(markup)
    id, time = first(status, "idstr", "id"), status.get("created_at")
    return [post(status, id, text, time, as_account(status["user"]))]
