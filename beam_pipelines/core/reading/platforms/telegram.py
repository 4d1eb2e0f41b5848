"""Reads Telegram Desktop's exports, of one chat or of a whole account."""

import re

from beam_pipelines.core.reading.cells import as_account, as_id
from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Extracted,
    Payload,
    child,
    children,
    first_string,
    first_value,
    make_post,
    not_a_post,
)

KEYS = {"messages", "chats", "left_chats", "personal_information", "text_entities"}

# An export is one object, which may be too large to hold. It starts like this, and these keys
# lead from it to the messages.
EXPORT_START = re.compile(
    r'\s*\{\s*(?:"about":\s*"[^"]{0,200}Telegram|(?:"name":\s*(?:null|"(?:[^"\\]|\\.)*+"),\s*)?'
    r'"type":\s*"\w+_(?:channel|supergroup|group|chat)",\s*"id":\s*-?\d+,\s*"messages":\s*\[)'
)
EXPORT_PATH = ("chats", "left_chats", "list", "messages")

_PUBLIC_CHATS = ("public_channel", "public_supergroup")
_PRIVATE_CHATS = (
    *("personal_chat", "bot_chat", "saved_messages", "replies", "verification_codes"),
    *("private_group", "private_supergroup", "private_channel"),
)


def read(payload: Payload) -> list[Extracted]:
    if payload.get("type") in _PUBLIC_CHATS + _PRIVATE_CHATS and "messages" in payload:
        return _chat(payload, "") or [not_a_post()]
    if "text_entities" in payload:
        return [_message(payload, "")]
    chats = [
        chat for key in ("chats", "left_chats") for chat in children(child(payload, key), "list")
    ]
    if chats or ("about" in payload and {"messages", "text"}.isdisjoint(payload)):
        # Each chat numbers its messages from 1.
        records = [item for chat in chats for item in _chat(chat, f"{as_id(chat.get('id'))}/")]
        return records or [not_a_post()]
    return []


def _chat(chat: Payload, id_prefix: str) -> list[Extracted]:
    is_public = chat.get("type") in _PUBLIC_CHATS
    return [
        _message(item, id_prefix) if is_public else PRIVATE for item in children(chat, "messages")
    ]


def _message(message: Payload, id_prefix: str) -> Extracted:
    if message.get("type") == "service":
        return not_a_post()
    parts = (
        message["text"]
        if isinstance(message.get("text"), list)
        else [first_string(message, "text")]
    )
    id = as_id(message.get("id"))
    account = as_account(message.get("from_id"), message.get("from"))
    time = first_value(message, "date_unixtime", "date")  # `date` is in the exporter's own zone.
    # An edit replaces every post with its id, and other chats use the same bare numbers.
    edited = first_value(message, "edited_unixtime", "edited") if id_prefix else None
    text = "".join(map(_text, parts))
    return make_post(message, id and id_prefix + id, text, time, account, edited=edited)


def _text(part: object) -> str:
    """Returns one part of a message's text, which is a string or a formatted entity."""
    if not isinstance(part, dict):
        return part if isinstance(part, str) else ""
    # An account with no handle is mentioned by its owner's name.
    return "@user" if part.get("type") == "mention_name" else first_string(part, "text")
