"""Reads Mastodon and its kin: statuses, streaming events, and the ActivityPub of an archive."""

import json
import re

from beam_pipelines.core.reading.cells import Account, as_account
from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Extracted,
    Payload,
    child,
    children,
    delete_notice,
    first_string,
    first_value,
    html_to_text,
    make_post,
    not_a_post,
)

_STATUS_KEYS = {"spoiler_text", "reblog"}
KEYS = {*_STATUS_KEYS, "account", "event", "attributedTo", "actor", "object", "@context"}

_PUBLIC_AUDIENCES = ("https://www.w3.org/ns/activitystreams#Public", "as:Public", "Public")
_ACTORS = ("Person", "Service", "Application", "Group", "Organization")
_OTHER_ACTIVITIES = ("Announce", "Like", "Follow", "Undo", "Accept", "Block", "Add", "Remove")


def read(payload: Payload) -> list[Extracted]:
    if payload.keys() - {"stream"} == {"event", "payload"}:
        return [_event(payload)]
    if not isinstance(payload.get("content"), str):
        return _activity(payload)
    if "attributedTo" in payload:
        return [_note(payload, {})]
    is_status = not _STATUS_KEYS.isdisjoint(payload) or child(payload, "account")
    return [_status(payload)] if is_status else []


def _event(event: Payload) -> Extracted:
    body = event["payload"]
    if event["event"] == "delete":
        return delete_notice(body)
    if event["event"] in ("update", "status.update"):
        status = json.loads(body, strict=False) if isinstance(body, str) else body
        # Despite its name, an `update` is a new post.
        if event["event"] == "status.update" and not status.get("edited_at"):
            return None, {**status, "edited_at": True}
        return None, status
    return PRIVATE if event["event"] == "conversation" else not_a_post()


def _status(status: Payload) -> Extracted:
    boosted, user = child(status, "reblog"), child(status, "account")
    if any(
        each.get("visibility") not in (None, "public", "unlisted") for each in (status, boosted)
    ):
        return PRIVATE
    text = html_to_text(first_string(boosted or status, "content"))
    if boosted:
        name = first_string(child(boosted, "account"), "username", "acct").partition("@")[0]
        text = f"RT @{name or 'user'}: {text}"
    account = as_account(user.get("id"), first_value(user, "acct", "username"))
    id, time = status.get("id"), status.get("created_at")
    language = (boosted or status).get("language")
    return make_post(
        status,
        id,
        text,
        time,
        account,
        language_hint=language,
        repost_of=boosted.get("id"),
        edited=None if boosted else status.get("edited_at"),
    )


def _activity(activity: Payload) -> list[Extracted]:
    """Returns the record of an ActivityPub activity, or none if the object is not one."""
    kind, inner = first_string(activity, "type"), child(activity, "object")
    if kind == "Delete" and "object" in activity:
        target = _address(activity.get("object"))
        is_account = target == _address(activity.get("actor")) or inner.get("type") in _ACTORS
        return [delete_notice(author=target) if is_account else delete_notice(target)]
    if kind in ("Create", "Update") and inner:
        return [_note(inner, activity) if "content" in inner else not_a_post()]
    if kind in _OTHER_ACTIVITIES and "object" in activity:
        return [not_a_post(activity)]
    # An archive also holds a profile, and lists of the addresses of likes and bookmarks.
    is_list = "Collection" in kind and not children(activity, "orderedItems", "items")
    return [not_a_post()] if "@context" in activity and (kind in _ACTORS or is_list) else []


def _note(note: Payload, activity: Payload) -> Extracted:
    """Returns the record of an ActivityPub post. `activity` is the one that wraps it, if any."""
    addressed = note if "to" in note or "cc" in note else activity
    audiences = [addressed[key] for key in ("to", "cc") if key in addressed]
    readers = [to for each in audiences for to in (each if isinstance(each, list) else [each])]
    if audiences and not any(reader in _PUBLIC_AUDIENCES for reader in readers):
        return PRIVATE
    actor = _address(note.get("attributedTo") or activity.get("actor"))
    address = re.fullmatch(r"https?://([^/]+)/(?:users/|@)([^/]+)", actor)
    account = Account(actor or None, address and f"{address[2]}@{address[1]}")
    time = note.get("published") or activity.get("published")
    text, languages = html_to_text(first_string(note, "content")), list(child(note, "contentMap"))
    edited = note.get("updated")
    if activity.get("type") == "Update":
        edited = edited or activity.get("published") or True
    return make_post(
        note, note.get("id"), text, time, account, language_hint=languages, edited=edited
    )


def _address(value: object) -> str:
    """Returns the URL of an ActivityPub object, which is given whole or as that URL."""
    if isinstance(value, dict):
        return first_string(value, "id")
    return value if isinstance(value, str) else ""
