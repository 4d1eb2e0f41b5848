"""Bluesky: Jetstream's events of both versions, post views, threads and a repository's records."""

import re
from urllib.parse import quote

from beam_pipelines.core.reading.cells import as_account
from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Found,
    Payload,
    child,
    children,
    deleted,
    first,
    no_post,
    post,
    string,
)

KEYS = {"$type", "did", "record", "value", "thread", "replies", "parent", "error", "rev"}

_POST = "app.bsky.feed.post"
_EVENT = "network.bsky.jetstream."


def read(payload: Payload) -> list[Found]:
    kind, frame = string(payload, "$type"), child(payload, "payload")
    if string(frame, "$type").startswith(_EVENT):
        return [_event(frame, frame)]
    if kind.startswith(_EVENT):
        return [_event(payload, payload)]
    is_event = "did" in payload and not {"kind", "time_us", "commit"}.isdisjoint(payload)
    if is_event and "text" not in payload and not _record(payload):
        return [_event(payload, child(payload, "commit"))]
    if kind == "error" or payload.keys() == {"error", "message"}:
        return [no_post(payload)]
    if kind.startswith("chat.bsky.") or ("rev" in payload and "did" in child(payload, "sender")):
        return [PRIVATE]
    thread = child(payload, "thread") or payload
    if _record(child(thread, "post")) or _is_missing(thread):
        return _thread(thread)
    return [_view(payload)] if _record(payload) else []


def _event(event: Payload, commit: Payload) -> Found:
    did, account = event.get("did"), child(event, "account")
    if account.get("active") is False and account.get("status") == "deleted":
        return deleted(author=did or account.get("did"))
    if commit.get("collection") == _POST:
        uri = f"at://{did}/{_POST}/{commit.get('rkey')}"
        if commit.get("operation") == "delete":
            return deleted(uri)
        if record := child(commit, "record"):
            time = first(record, "createdAt") or first(event, "time_us", "time")
            source = {**record, **event}
            return post(source, uri, _text(record), time, as_account(did), record.get("langs"))
    return no_post(event)


def _thread(root: Payload) -> list[Found]:
    found, waiting = [], [root]
    while waiting:
        node = waiting.pop()
        found.append(_view(view) if _record(view := child(node, "post")) else no_post(node))
        waiting += reversed(children(node, "replies"))
        waiting += filter(None, [child(node, "parent")])
    return found


def _is_missing(node: Payload) -> bool:
    return string(node, "$type").endswith(("#notFoundPost", "#blockedPost"))


def _record(view: Payload) -> Payload:
    records = (child(view, "record"), child(view, "value"), view)
    if f"/{_POST}/" in string(view, "uri") and "text" in records[0]:
        return records[0]
    return next((each for each in records if string(each, "$type", "py_type") == _POST), {})


def _view(view: Payload) -> Found:
    record, uri = _record(view), string(view, "uri")
    did = re.match(r"at://(did:[^/]+)", uri)
    account = as_account(did and did[1], child(view, "author"))
    time = first(record, "createdAt", "created_at")
    return post({**record, **view}, uri, _text(record), time, account, record.get("langs"))


def _text(record: Payload) -> str:
    """Facets say exactly where a shortened link or a handle ends. They count UTF-8 bytes."""
    data = string(record, "text").encode(errors="surrogatepass")
    spans = []
    for facet in children(record, "facets"):
        index = child(facet, "index")
        start, end = first(index, "byteStart", "byte_start"), first(index, "byteEnd", "byte_end")
        if type(start) is int and type(end) is int and 0 <= start < end <= len(data):
            spans += [(start, end, feature) for feature in children(facet, "features")[:1]]
    pieces, done = [], 0
    try:
        for start, end, feature in sorted(spans, key=lambda span: span[0]):
            if start >= done:
                shown = data[start:end].decode()
                marked = _marked(shown, feature)
                gap = " " * (
                    marked != shown and bool(re.match(rb"[\w\xe3-\xed]", data[end : end + 1]))
                )
                pieces += [data[done:start].decode(), marked, gap]
                done = end
        return "".join([*pieces, data[done:].decode()])
    except UnicodeError:  # The client counted characters, so no facet can be trusted.
        return string(record, "text")


def _marked(shown: str, feature: Payload) -> str:
    if "did" in feature and re.fullmatch(r"@[\w.-]+", shown):
        return shown.partition(".")[0].replace("-", "_")[:16]
    if not (uri := string(feature, "uri")).startswith("http"):
        return shown
    link = quote(uri, safe="%/:=&?~#+!$,;'@()*[]")
    return link if re.fullmatch(r"[^\s.]+\.\S+", shown) else f"{shown} {link}"
