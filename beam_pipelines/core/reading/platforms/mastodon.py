"""Mastodon and its kin: statuses, streaming events, and the ActivityPub of an archive."""

import json
import re

from beam_pipelines.core.reading.cells import Account, as_account
from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Found,
    Payload,
    child,
    children,
    deleted,
    first,
    html_to_text,
    no_post,
    post,
    string,
)

_STATUS_KEYS = {"spoiler_text", "reblog"}
KEYS = {*_STATUS_KEYS, "account", "event", "attributedTo", "actor", "object", "@context"}

_PUBLIC = ("https://www.w3.org/ns/activitystreams#Public", "as:Public", "Public")
_ACTORS = ("Person", "Service", "Application", "Group", "Organization")
_OTHER_ACTIVITIES = ("Announce", "Like", "Follow", "Undo", "Accept", "Block", "Add", "Remove")


def read(payload: Payload) -> list[Found]:
    if payload.keys() - {"stream"} == {"event", "payload"}:
        return [_event(payload)]
    if not isinstance(payload.get("content"), str):
        return _activity(payload)
    if "attributedTo" in payload:
        return [_note(payload, {})]
    is_status = not _STATUS_KEYS.isdisjoint(payload) or child(payload, "account")
    return [_status(payload)] if is_status else []


def _event(event: Payload) -> Found:
    body = event["payload"]
    if event["event"] == "delete":
        return deleted(body)
    if event["event"] in ("update", "status.update"):
        return None, json.loads(body, strict=False) if isinstance(body, str) else body
    return PRIVATE if event["event"] == "conversation" else no_post()


def _status(status: Payload) -> Found:
    boosted, user = child(status, "reblog"), child(status, "account")
    if any(
        each.get("visibility") not in (None, "public", "unlisted") for each in (status, boosted)
    ):
        return PRIVATE
    text = html_to_text(string(boosted or status, "content"))
    if boosted:
        name = string(child(boosted, "account"), "username", "acct").partition("@")[0]
        text = f"RT @{name or 'user'}: {text}"
    account = as_account(user.get("id"), first(user, "acct", "username"))
    id, time = status.get("id"), status.get("created_at")
    return post(
        status, id, text, time, account, (boosted or status).get("language"), boosted.get("id")
    )


def _activity(activity: Payload) -> list[Found]:
    kind, inner = string(activity, "type"), child(activity, "object")
    if kind == "Delete" and "object" in activity:
        target = _address(activity.get("object"))
        is_account = target == _address(activity.get("actor")) or inner.get("type") in _ACTORS
        return [deleted(author=target) if is_account else deleted(target)]
    if kind in ("Create", "Update") and inner:
        return [_note(inner, activity) if "content" in inner else no_post()]
    if kind in _OTHER_ACTIVITIES and "object" in activity:
        return [no_post(activity)]
    # An archive's profile, and its lists of the addresses of likes and bookmarks.
    is_list = "Collection" in kind and not children(activity, "orderedItems", "items")
    return [no_post()] if "@context" in activity and (kind in _ACTORS or is_list) else []


def _note(note: Payload, activity: Payload) -> Found:
    addressed = note if "to" in note or "cc" in note else activity
    audiences = [addressed[key] for key in ("to", "cc") if key in addressed]
    readers = [to for each in audiences for to in (each if isinstance(each, list) else [each])]
    if audiences and not any(reader in _PUBLIC for reader in readers):
        return PRIVATE
    actor = _address(note.get("attributedTo") or activity.get("actor"))
    address = re.fullmatch(r"https?://([^/]+)/(?:users/|@)([^/]+)", actor)
    account = Account(actor or None, address and f"{address[2]}@{address[1]}")
    time = note.get("published") or activity.get("published")
    text, languages = html_to_text(string(note, "content")), list(child(note, "contentMap"))
    return post(note, note.get("id"), text, time, account, languages)


def _address(value: object) -> str:
    if isinstance(value, dict):
        return string(value, "id")
    return value if isinstance(value, str) else ""
