"""Facebook, Instagram and Threads: the download of one's own data, and the web pages' objects."""

import re

from beam_pipelines.core.reading.cells import as_account
from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Found,
    Payload,
    Platform,
    child,
    children,
    first,
    no_post,
    post,
    string,
)
from beam_pipelines.core.reading.repairs import from_byte_escapes

_SETTING_KEYS = {"string_map_data", "string_list_data", "label_values"}
_CHAT_KEYS = {"thread_path", "thread_type", "is_still_participant"}
_FACEBOOK_POST_KEYS = {"timestamp", "data", "attachments", "title", "tags"}
KEYS = {
    *_SETTING_KEYS,
    *("participants", "data", "attachments", "media", "creation_timestamp"),
    *("taken_at", "edge_media_to_caption"),
}

_CHAT = re.compile(
    r"(?:^|/)(?:inbox|archived_threads|filtered_threads|message_requests|e2ee_cutover)/"
    r"[^/]+/(?:.+/)?[^/]+$"
)
_DOWNLOAD = re.compile(
    r"(?:^|/)(?:(?:facebook|instagram)-[^/]+-\d{4}-\d\d-\d\d-\w{6,}(?:\.zip)?"
    r"|your_(?:facebook|instagram|threads)_activity|your_activity_across_facebook"
    r"|(?:ads|logged|personal|security_and_login)_information|apps_and_websites_off_of_\w+)/"
)
_SECTION = re.compile(r"(?!(?:posts|tweets|data|messages)_v)\w+_v\d")
_UNPUBLISHED = re.compile(r"archived|deleted|trash|draft|edits")


def reader_for(path: str) -> Platform | None:
    """For a file of a download. Most hold no posts, and their texts are searches and the like."""
    if "messages/" in path and _CHAT.search(path) and re.search(r"message_\d+\.json", path):
        return lambda chat: [PRIVATE] * max(1, len(children(chat, "messages")))
    if not _DOWNLOAD.search(path):
        return None
    if _UNPUBLISHED.search(path.rpartition("/")[2]):
        return lambda _: [PRIVATE]
    return _part_of_download


def read(payload: Payload) -> list[Found]:
    messages = children(payload, "messages")
    if "participants" in payload and any("sender_name" in message for message in messages):
        if not _CHAT_KEYS.isdisjoint(payload):
            return [PRIVATE] * len(messages)
        return [_message(message) for message in messages]
    found = _web_post(payload) or _downloaded_post(payload)
    return [found] if found else []


def read_section(payload: Payload) -> list[Found]:
    """A file of a Facebook download has one key, such as `friends_v2`, wherever it has been put."""
    if not all(map(_SECTION.fullmatch, payload)):
        return []
    has_ids = any("id" in item for item in children(payload, *payload))
    return [] if has_ids else _part_of_download(payload)


def _part_of_download(payload: Payload) -> list[Found]:
    if "participants" in payload:
        return [PRIVATE] * max(1, len(children(payload, "messages")))
    items = children(payload, *payload) if len(payload) == 1 and "media" not in payload else []
    found = [each for item in items or [payload] if (each := _downloaded_post(item))]
    return found or [no_post()]


def _message(message: Payload) -> Found:
    text, time = string(message, "content"), message.get("timestamp_ms")
    return _post(message, text, time, string(message, "sender_name"))


def _downloaded_post(item: Payload) -> Found | None:
    if "id" in item or "text" in item:
        return None
    if not _SETTING_KEYS.isdisjoint(item):
        cells = child(item, "string_map_data")  # Its keys are in the account's language.
        times = (time for key in cells if (time := child(cells, key).get("timestamp")))
        texts = (child(cells, key) for key in cells if re.fullmatch(r"(?i)[ck]omm?ent\S*", key))
        text = string(next(texts, {}), "value")
        return _post(item, text, next(times, None)) if text else no_post()
    if "timestamp" in item and any(isinstance(item.get(k), list) for k in ("data", "attachments")):
        for part in children(item, "data"):
            comment = child(part, "comment")
            if text := string(part, "post") or string(comment, "comment"):
                return _post(item, text, item["timestamp"], string(comment, "author"))
        is_page = any("text" in part or "id" in part for part in children(item, "data"))
        return None if is_page or item.keys() - _FACEBOOK_POST_KEYS else no_post()
    media = [each for each in children(item, "media") if "creation_timestamp" in each]
    if media:  # A post of one picture has its caption there.
        time = item.get("creation_timestamp") or media[0]["creation_timestamp"]
        return _post(item, string(item, "title") or string(media[0], "title"), time)
    return no_post() if "uri" in item and "creation_timestamp" in item else None


def _post(source: Payload, text: str, time: object, name: str = "") -> Found:
    """A download spells each byte of UTF-8 as a JSON escape of its own."""
    plain, account = from_byte_escapes(text) or text, as_account(from_byte_escapes(name) or name)
    return post(source, None, plain, time, account, repair="meta_bytes" if plain != text else None)


def _web_post(item: Payload) -> Found | None:
    edges = children(child(item, "edge_media_to_caption"), "edges")
    caption = child(edges[0], "node") if edges else child(item, "caption")
    has_no_caption = "edge_media_to_caption" in item or item.get("caption", "") is None
    time = first(item, "taken_at", "taken_at_timestamp")
    if time is None or not (caption or has_no_caption):
        return None
    account = as_account(child(item, "user") or child(item, "owner"))
    return post(item, first(item, "pk", "id"), string(caption, "text"), time, account)
