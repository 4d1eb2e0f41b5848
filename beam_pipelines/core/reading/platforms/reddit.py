"""Reddit's API listings. What they hold, like a dump's lines, is read by its keys' names."""

from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Found,
    Payload,
    child,
    children,
    no_post,
)

KEYS = {"kind"}


def read(payload: Payload) -> list[Found]:
    if payload["kind"] not in ("Listing", "t1", "t3", "t4") or not child(payload, "data"):
        return []
    found: list[Found] = []
    waiting = [payload]
    while waiting:
        thing = waiting.pop()
        kind, data = thing.get("kind"), child(thing, "data")
        if kind == "Listing":
            waiting += reversed(children(data, "children"))
        elif kind in ("t1", "t3"):
            found.append((None, data))
            waiting += filter(None, [child(data, "replies")])
        else:
            found.append(PRIVATE if kind == "t4" else no_post(thing))
    return found or [no_post(payload)]
