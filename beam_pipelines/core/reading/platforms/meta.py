"""Reads Facebook, Instagram and Threads: the download of one's own data, and web pages' objects."""

import re

from beam_pipelines.core.reading.cells import as_account, from_byte_escapes
from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Extracted,
    Payload,
    PlatformReader,
    child,
    children,
    first_string,
    first_value,
    make_post,
    not_a_post,
)

_SETTING_KEYS = {"string_map_data", "string_list_data", "label_values"}
_FACEBOOK_POST_KEYS = {"timestamp", "data", "attachments", "title", "tags"}
KEYS = {
    *_SETTING_KEYS,
    *("participants", "data", "attachments", "media", "creation_timestamp"),
    *("taken_at", "edge_media_to_caption", "pk", "media_type", "_zs_partial"),
}

_CHAT_PATH = re.compile(
    r"(?:^|/)(?:inbox|archived_threads|filtered_threads|message_requests|e2ee_cutover)/"
    r"[^/]+/(?:.+/)?[^/]+$"
)
_DOWNLOAD_PATH = re.compile(
    r"(?:^|/)(?:(?:facebook|instagram)-[^/]+-\d{4}-\d\d-\d\d-\w{6,}(?:\.zip)?"
    r"|your_(?:facebook|instagram|threads)_activity|your_activity_across_facebook"
    r"|(?:ads|logged|personal|security_and_login)_information|apps_and_websites_off_of_\w+)/"
)
_SECTION_KEY = re.compile(r"(?!(?:posts|tweets|data|messages)_v)\w+_v\d")
_UNPUBLISHED_NAME = re.compile(r"archived|deleted|trash|draft|edits")


def reader_for(path: str) -> PlatformReader | None:
    """Returns the reader for a file of a download, or None if the path is not in one.

    Most of its files hold no posts, and their texts are searches and the like.
    """
    if "messages/" in path and _CHAT_PATH.search(path) and re.search(r"message_\d+\.json", path):
        return lambda chat: [PRIVATE] * max(1, len(children(chat, "messages")))
    if not _DOWNLOAD_PATH.search(path):
        return None
    if _UNPUBLISHED_NAME.search(path.rpartition("/")[2]):
        return lambda _: [PRIVATE]
    return _part_of_download


def read(payload: Payload) -> list[Extracted]:
    messages = children(payload, "messages")
    has_senders = any("sender_name" in each or "senderName" in each for each in messages)
    # The export of encrypted chats has `threadName`, and is in no folder that would tell.
    if "participants" in payload and (has_senders or "threadName" in payload):
        return [PRIVATE] * max(1, len(messages))
    extracted = _web_post(payload) or _downloaded_post(payload)
    return [extracted] if extracted else []


def read_section(payload: Payload) -> list[Extracted]:
    """Reads a file of a Facebook download that has been moved out of its folders.

    It is known by its only key, such as `friends_v2`.
    """
    if not all(map(_SECTION_KEY.fullmatch, payload)):
        return []
    has_ids = any("id" in item for item in children(payload, *payload))
    return [] if has_ids else _part_of_download(payload)


def _part_of_download(payload: Payload) -> list[Extracted]:
    if "participants" in payload:
        return [PRIVATE] * max(1, len(children(payload, "messages")))
    items = children(payload, *payload) if len(payload) == 1 and "media" not in payload else []
    records = list(filter(None, map(_downloaded_post, items or [payload])))
    return records or [not_a_post()]


def _downloaded_post(item: Payload) -> Extracted | None:
    """Returns the record of an item of a download, or None if it is not one."""
    if "id" in item or "text" in item:
        return None
    if not _SETTING_KEYS.isdisjoint(item):
        cells = child(item, "string_map_data")  # Its keys are in the account's language.
        times = (time for key in cells if (time := child(cells, key).get("timestamp")))
        texts = (child(cells, key) for key in cells if re.fullmatch(r"(?i)[ck]omm?ent\S*", key))
        text = first_string(next(texts, {}), "value")
        return _repaired_post(item, text, next(times, None)) if text else not_a_post()
    if "timestamp" in item and any(isinstance(item.get(k), list) for k in ("data", "attachments")):
        for part in children(item, "data"):
            comment = child(part, "comment")
            if text := first_string(part, "post") or first_string(comment, "comment"):
                return _repaired_post(
                    item, text, item["timestamp"], first_string(comment, "author")
                )
        is_page = any("text" in part or "id" in part for part in children(item, "data"))
        return None if is_page or item.keys() - _FACEBOOK_POST_KEYS else not_a_post()
    media = [each for each in children(item, "media") if "creation_timestamp" in each]
    if media:  # A post of one picture has its caption there.
        time = item.get("creation_timestamp") or media[0]["creation_timestamp"]
        return _repaired_post(
            item, first_string(item, "title") or first_string(media[0], "title"), time
        )
    return not_a_post() if "uri" in item and "creation_timestamp" in item else None


def _repaired_post(source: Payload, text: str, time: object, name: str = "") -> Extracted:
    """Returns a post from a download, which spells each byte of UTF-8 as a JSON escape."""
    plain = from_byte_escapes(text) or text
    account = as_account(from_byte_escapes(name) or name)
    return make_post(
        source, None, plain, time, account, repair="meta_bytes" if plain != text else None
    )


def _web_post(item: Payload) -> Extracted | None:
    """Returns the record of an Instagram post as its web page has it, else None."""
    edges = children(child(item, "edge_media_to_caption"), "edges")
    caption = child(edges[0], "node") if edges else child(item, "caption")
    has_no_caption = "edge_media_to_caption" in item or item.get("caption", "") is None
    time = first_value(item, "taken_at", "taken_at_timestamp")
    # A page of many posts gives only a part of each, which may lack the time or the caption.
    is_partial = "code" in item and ("media_type" in item or "_zs_partial" in item)
    is_partial = is_partial and not first_string(item, "caption", "text")
    if not (is_partial or "text" in caption or (time is not None and (caption or has_no_caption))):
        return None
    account = as_account(child(item, "user") or child(item, "owner"))
    return make_post(
        item, first_value(item, "pk", "id"), first_string(caption, "text"), time, account
    )
