"""Reads Bluesky: both versions of Jetstream, post views, threads and a repository's records."""

import re
from urllib.parse import quote

from beam_pipelines.core.reading.cells import as_account
from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Extracted,
    Payload,
    child,
    children,
    delete_notice,
    first_string,
    first_value,
    make_post,
    not_a_post,
)

KEYS = {"$type", "did", "record", "value", "thread", "replies", "parent", "error", "rev"}

_POST_TYPE = "app.bsky.feed.post"
_PROFILE_TYPE = "app.bsky.actor.profile"
# A notice bans an account for good, so the states that pass by design are not among these: an
# account is `deactivated` during a move to another server, and `suspended` for a set time.
_CLOSED_STATES = ("deleted", "takendown")
# The first is an author's request not to be shown to the public. The others are moderators'.
_HIDING_LABELS = ("!no-unauthenticated", "!takedown", "!hide")
_EVENT_PREFIX = "network.bsky.jetstream."
_WORD_START = re.compile(rb"[\w\xe3-\xed]")  # The high bytes start Chinese, Japanese and Korean.


def read(payload: Payload) -> list[Extracted]:
    kind, frame = first_string(payload, "$type"), child(payload, "payload")
    if first_string(frame, "$type").startswith(_EVENT_PREFIX):
        return [_event(frame, frame)]
    if kind.startswith(_EVENT_PREFIX):
        return [_event(payload, payload)]
    is_event = "did" in payload and not {"kind", "time_us", "commit"}.isdisjoint(payload)
    if is_event and "text" not in payload and not _post_record(payload):
        return [_event(payload, child(payload, "commit"))]
    if kind == "error" or payload.keys() == {"error", "message"}:
        return [not_a_post(payload)]
    if kind.startswith("chat.bsky.") or ("rev" in payload and "did" in child(payload, "sender")):
        return [PRIVATE]
    thread = child(payload, "thread") or payload
    if _post_record(child(thread, "post")) or _is_missing(thread):
        return _thread(thread)
    if _post_record(payload):
        return [_view(payload)]
    is_hidden_profile = "did" in payload and _is_hidden(payload)
    return [delete_notice(author=payload["did"])] if is_hidden_profile else []


def _event(event: Payload, commit: Payload) -> Extracted:
    did, account = event.get("did"), child(event, "account")
    if account.get("active") is False and account.get("status") in _CLOSED_STATES:
        return delete_notice(author=did or account.get("did"))
    if commit.get("collection") == _PROFILE_TYPE and _is_hidden(child(commit, "record")):
        return delete_notice(author=did)
    if commit.get("collection") == _POST_TYPE:
        uri = f"at://{did}/{_POST_TYPE}/{commit.get('rkey')}"
        record = child(commit, "record")
        if commit.get("operation") == "delete" or _is_hidden(record):
            return delete_notice(uri)
        if record:
            event_time = first_value(event, "time_us", "time")
            return make_post(
                {**record, **event},
                uri,
                _text(record),
                first_value(record, "createdAt") or event_time,
                as_account(did),
                language_hint=record.get("langs"),
                edited=commit.get("operation") == "update" and (event_time or True),
            )
    return not_a_post(event)


def _thread(root: Payload) -> list[Extracted]:
    records, waiting = [], [root]
    while waiting:
        node = waiting.pop()
        view = child(node, "post")
        records.append(_view(view) if _post_record(view) else not_a_post(node))
        waiting += reversed(children(node, "replies"))
        if parent := child(node, "parent"):
            waiting.append(parent)
    return records


def _is_missing(node: Payload) -> bool:
    return first_string(node, "$type").endswith(("#notFoundPost", "#blockedPost"))


def _is_hidden(item: Payload) -> bool:
    """True if a post or a profile has a label that keeps it from the public."""
    if not item.get("labels"):
        return False
    # A view lists its labels, and a record holds its author's own under `values`.
    labels = children(item, "labels") or children(child(item, "labels"), "values")
    return any(label.get("val") in _HIDING_LABELS and not label.get("neg") for label in labels)


def _post_record(view: Payload) -> Payload:
    """Returns the post's own record inside a view of it, or an empty object."""
    records = (child(view, "record"), child(view, "value"), view)
    if f"/{_POST_TYPE}/" in first_string(view, "uri") and "text" in records[0]:
        return records[0]
    return next(
        (each for each in records if first_string(each, "$type", "py_type") == _POST_TYPE), {}
    )


def _view(view: Payload) -> Extracted:
    record, uri = _post_record(view), first_string(view, "uri")
    did = re.match(r"at://(did:[^/]+)", uri)
    account = as_account(did and did[1], child(view, "author"))
    if _is_hidden(child(view, "author")):
        return delete_notice(uri, account.author)
    if _is_hidden(view) or _is_hidden(record):
        return delete_notice(uri)
    time = first_value(record, "createdAt", "created_at")
    return make_post(
        {**record, **view}, uri, _text(record), time, account, language_hint=record.get("langs")
    )


def _text(record: Payload) -> str:
    """Returns a post's text, with its links in full and its handles without their domains.

    Facets say exactly where a shortened link or a handle ends. They count UTF-8 bytes.
    """
    data = first_string(record, "text").encode(errors="surrogatepass")
    spans = []
    for facet in children(record, "facets"):
        index = child(facet, "index")
        start, end = (
            first_value(index, "byteStart", "byte_start"),
            first_value(index, "byteEnd", "byte_end"),
        )
        if type(start) is int and type(end) is int and 0 <= start < end <= len(data):
            spans += [(start, end, feature) for feature in children(facet, "features")[:1]]
    pieces, done = [], 0
    try:
        for start, end, feature in sorted(spans, key=lambda span: span[0]):
            if start >= done:
                written = data[start:end].decode()
                replacement = _facet_text(written, feature)
                needs_gap = replacement != written and _WORD_START.match(data, end)
                gap = " " if needs_gap else ""
                pieces += [data[done:start].decode(), replacement, gap]
                done = end
        return "".join([*pieces, data[done:].decode()])
    except UnicodeError:  # The client counted characters, so no facet can be trusted.
        return first_string(record, "text")


def _facet_text(written: str, feature: Payload) -> str:
    """Returns what stands in the text for a mention or a link. Other facets stay as written."""
    if "did" in feature and re.fullmatch(r"@[\w.-]+", written):
        return written.partition(".")[0].replace("-", "_")[:16]
    if not (uri := first_string(feature, "uri")).startswith("http"):
        return written
    link = quote(uri, safe="%/:=&?~#+!$,;'@()*[]")
    return link if re.fullmatch(r"[^\s.]+\.\S+", written) else f"{written} {link}"
