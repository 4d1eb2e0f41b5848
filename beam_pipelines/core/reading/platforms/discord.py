"""Tells Discord's private channels from a server's, in its data package and in exporters' files.

A server's messages are plain records, which are read by the names of their keys.
"""

import json
import re
from collections.abc import Callable

from beam_pipelines.core.reading.columns import plain_name
from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Extracted,
    Payload,
    PlatformReader,
    child,
    children,
    first_string,
    not_a_post,
)
from beam_pipelines.core.reading.posts import SHAPE_ERRORS

KEYS = {"guild"}

# DiscordChatExporter writes a sentence of its own for these types of message, which are Discord's
# numbers 1 to 18. Its CSV has no types, so only the sentences that never vary can be known there.
_NOTICE_TYPE = re.compile(
    r"Recipient\w+|Call|Channel\w+|GuildMemberJoin|ThreadCreated|[1-9]|1[0-8]"
)
NOTICES = frozenset(
    {"Joined the server.", "Pinned a message.", "Started a thread.", "Changed the channel icon."}
)

_PACKAGE_MESSAGES = re.compile(r"messages[^/]*$", re.IGNORECASE)  # It may be a renamed copy.
_PACKAGE_COLUMNS = {"id", "timestamp", "contents", "attachments"}
_PACKAGE_LISTS = re.compile(r"(?:^|/)(?:c?\d+/channel|[Mm]essages/index)\.json$")
# Direct messages, group chats and private threads, as older and newer packages name them.
_PRIVATE_TYPES = (1, 3, 12, "DM", "GROUP_DM", "PRIVATE_THREAD", "GUILD_PRIVATE_THREAD")
# DiscordChatExporter gives a chat this name, in any format.
_EXPORTED_CHAT = re.compile(r"(?:^|/)Direct Messages - [^/]*\[\d+\][^/]*$")


def read(payload: Payload) -> list[Extracted]:
    """Rejects a private channel in DiscordChatExporter's JSON, and the notices in any other."""
    kind = first_string(child(payload, "channel"), "type")
    is_private = kind.startswith("Direct") or "Private" in kind
    messages = children(payload, "messages")
    if is_private:
        return [PRIVATE] * len(messages)
    return [
        not_a_post() if _NOTICE_TYPE.fullmatch(str(each.get("type"))) else (None, each)
        for each in messages
    ]


def reader_for(path: str) -> PlatformReader | None:
    """Returns the reader for the package's files that describe channels, else None.

    They hold no posts, and they name the people whom the account has written to.
    """
    return _read_channel_list if _PACKAGE_LISTS.search(path) else None


def is_private_chat(
    path: str,
    read_columns: Callable[[], tuple[str, ...]],
    read_sibling: Callable[[str], bytes | None] | None,
) -> bool:
    """True if the file holds a private channel's messages, which do not say so themselves.

    In the data package, only the channel.json beside them can show that they are a server's.
    """
    if _EXPORTED_CHAT.search(path):
        return True
    if not _PACKAGE_MESSAGES.search(path):
        return False
    if not _PACKAGE_COLUMNS.issubset(map(plain_name, read_columns())):
        return False
    description = read_sibling("channel.json") if read_sibling else None
    try:
        channel = json.loads(description or "{}")
        return "recipients" in channel or channel["type"] in _PRIVATE_TYPES
    except SHAPE_ERRORS:
        return True


def _read_channel_list(payload: Payload) -> list[Extracted]:
    is_channel = {"id", "type"} <= payload.keys() or "recipients" in payload
    return [not_a_post()] if is_channel or all(map(str.isdecimal, payload)) else []
