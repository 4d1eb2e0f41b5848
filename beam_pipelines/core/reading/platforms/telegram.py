"""Telegram Desktop's exports, of one chat or of a whole account."""

from beam_pipelines.core.reading.cells import as_account, as_id
from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Found,
    Payload,
    child,
    children,
    first,
    no_post,
    post,
    string,
)

KEYS = {"messages", "chats", "left_chats", "personal_information", "text_entities"}

_PUBLIC = ("public_channel", "public_supergroup")
_PRIVATE = (
    *("personal_chat", "bot_chat", "saved_messages", "replies", "verification_codes"),
    *("private_group", "private_supergroup", "private_channel"),
)


def read(payload: Payload) -> list[Found]:
    if payload.get("type") in _PUBLIC + _PRIVATE and "messages" in payload:
        return _chat(payload, "") or [no_post()]
    if "text_entities" in payload:
        return [_message(payload, "")]
    chats = [
        chat for key in ("chats", "left_chats") for chat in children(child(payload, key), "list")
    ]
    if chats or ("about" in payload and {"messages", "text"}.isdisjoint(payload)):
        # Each chat numbers its messages from 1.
        found = [each for chat in chats for each in _chat(chat, f"{as_id(chat.get('id'))}/")]
        return found or [no_post()]
    return []


def _chat(chat: Payload, prefix: str) -> list[Found]:
    is_public = chat.get("type") in _PUBLIC
    return [_message(each, prefix) if is_public else PRIVATE for each in children(chat, "messages")]


def _message(message: Payload, prefix: str) -> Found:
    if message.get("type") == "service":
        return no_post()
    parts = message["text"] if isinstance(message.get("text"), list) else [string(message, "text")]
    id = as_id(message.get("id"))
    account = as_account(message.get("from_id"), message.get("from"))
    time = first(message, "date_unixtime", "date")  # `date` is in the exporter's own zone.
    return post(message, id and prefix + id, "".join(map(_text, parts)), time, account)


def _text(part: object) -> str:
    if not isinstance(part, dict):
        return part if isinstance(part, str) else ""
    # An account with no handle is mentioned by its owner's name.
    return "@user" if part.get("type") == "mention_name" else string(part, "text")
