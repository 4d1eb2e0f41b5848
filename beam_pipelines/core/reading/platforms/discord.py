"""DiscordChatExporter's files. A server's messages are read by their keys' names."""

from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Found,
    Payload,
    child,
    children,
    string,
)

KEYS = {"guild"}


def read(payload: Payload) -> list[Found]:
    kind = string(child(payload, "channel"), "type")
    is_private = kind.startswith("Direct") or "Private" in kind
    return [PRIVATE] * len(children(payload, "messages")) if is_private else []
