"""Reads Twitter and X: API v1.1 and v2, the web page's objects, snscrape and compliance events."""

import re
from collections.abc import Mapping, Sequence

from beam_pipelines.core.reading.cells import as_account, as_id
from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Extracted,
    Payload,
    child,
    children,
    delete_notice,
    edit_time,
    first_string,
    first_value,
    make_post,
    not_a_post,
)
from beam_pipelines.core.reading.posts import Post, Reject

_TWEET_KEYS = (
    {"id_str", "extended_tweet", "retweeted_status"}  # API v1.1 and the account archive
    | {"note_tweet", "referenced_tweets", "edit_history_tweet_ids"}  # API v2
    | {"note_post", "referenced_posts", "edit_history_post_ids"}  # Its newer names
    | {"retweetedTweet", "rawContent", "renderedContent"}  # snscrape
)
_MESSAGE_KEYS = {"direct_message", "message_create", "dm_conversation_id", "sender_screen_name"}
_WITHHELD_KEYS = {"status_withheld", "withheld"}  # In some countries only, so nothing is removed.
# After these events the post, or all the posts of the account, are no longer public.
_POST_EVENTS = ("delete", "drop")
_ACCOUNT_EVENTS = ("user_delete", "user_protect", "user_suspend")
_NOTICE_KEYS = (
    {"limit", "scrub_geo", "disconnect", "warning", "errors", "meta", "undrop"}
    | {"user_withheld", "user_undelete", "user_unprotect"}
    | {"user_unsuspend", "user_profile_modification"}
)
# These keys hold the list of a tweet's versions, or an object on the way to it.
_VERSION_KEYS = (
    *("edit_history_tweet_ids", "edit_history_post_ids"),  # API v2
    *("edit_history", "ext_edit_control", "edit_control"),  # API v1.1 and the web page
    *("initial", "edit", "edit_control_initial", "edit_tweet_ids"),
    *("edit_info", "editControlInitial", "editTweetIds"),  # The account archive
)
KEYS = {
    *_TWEET_KEYS,
    *_MESSAGE_KEYS,
    *(_WITHHELD_KEYS | _NOTICE_KEYS),
    *(_POST_EVENTS + _ACCOUNT_EVENTS),
    *("tweet_edit", "action", "tweet_count", "includes", "legacy"),
}


def read(payload: Payload) -> list[Extracted]:
    if includes := child(payload, "includes"):
        tweets = _by_id(children(includes, "tweets", "posts"))
        users = _by_id(children(includes, "users"))
        data = children(payload, "data") or [child(payload, "data")]
        if any(data):
            return [_tweet(tweet, tweets, users) or (None, tweet) for tweet in data]
    if any(map(payload.get, _MESSAGE_KEYS)):
        return [PRIVATE]
    if edit := child(payload, "tweet_edit"):  # This compliance event has ids, and no text.
        return [delete_notice(id) for id in _version_ids(edit)[:-1]] or [not_a_post(payload)]
    if "full_text" in child(payload, "legacy"):
        extracted = _tweet(_from_web_page(payload), {}, {})
    else:
        extracted = None if _TWEET_KEYS.isdisjoint(payload) else _tweet(payload, {}, {})
    extracted = extracted or _notice(payload)
    return [extracted] if extracted else []


def with_edit_history(post: Post, version_ids: Sequence[str]) -> Post | Reject:
    """Marks the last version of an edited tweet, and turns an earlier one into a deletion notice.

    Each version has an id of its own. `version_ids` lists them, oldest first.
    """
    if len(version_ids) < 2 or post.id not in version_ids:
        return post
    if post.id != version_ids[-1]:
        return Reject(post.position, "delete_notice", "", id=post.id)
    earlier = tuple(id for id in version_ids if id != post.id)
    return post._replace(edited_at=edit_time(None, post.created_at), replaces=earlier)


def _version_ids(holder: Payload) -> list[str]:
    """Returns the ids of a tweet's versions, oldest first, wherever its API puts them."""
    for value in filter(None, map(holder.get, _VERSION_KEYS)):
        if isinstance(value, list):
            return [id for id in map(as_id, value) if id]
        if isinstance(value, dict) and (ids := _version_ids(value)):
            return ids
    return []


def _notice(payload: Payload) -> Extracted | None:
    """Returns the reject for a deletion or another of the API's notices, else None."""
    keys = {key for key in payload if not key.startswith("__")}  # Collectors add their own.
    if notice := _first_child(payload, _POST_EVENTS):
        status = _first_child(notice, ("status", "tweet", "post"))
        return delete_notice(first_value(status, "id_str", "id"))  # A deleted like gives None.
    if notice := _first_child(payload, _ACCOUNT_EVENTS):
        return delete_notice(author=first_value(child(notice, "user") or notice, "id_str", "id"))
    if payload.get("action") == "delete" and "reason" in payload and not _full_text(payload):
        # This is a line of the results of a batch compliance job. Whether the tweet was deleted or
        # its account is protected, suspended or deactivated, X asks that it be removed.
        return delete_notice(None if payload["reason"] == "scrub_geo" else payload.get("id"))
    if keys and keys <= _WITHHELD_KEYS:
        return delete_notice()
    is_count = "tweet_count" in keys and keys <= {"tweet_count", "start", "end"}
    return not_a_post(payload) if is_count or (keys and keys <= _NOTICE_KEYS) else None


def _tweet(
    tweet: Payload, tweets: Mapping[str, Payload], users: Mapping[str, Payload]
) -> Extracted | None:
    """Returns a tweet's record, or None if it has no text. A retweet gets its original in full.

    `tweets` and `users` are those that a page of API v2 includes, by id.
    """
    if not (text := _full_text(tweet)):
        return None
    id = first_value(tweet, "id_str", "id")
    if tweet.get("deleted_at"):
        return delete_notice(id)
    original = child(tweet, "retweeted_status") or child(tweet, "retweetedTweet")
    for reference in children(tweet, "referenced_tweets", "referenced_posts"):
        if reference.get("type") in ("retweeted", "reposted"):
            original = tweets.get(as_id(reference.get("id")) or "", reference)
    if original_text := _full_text(original):
        if _user(original, users).get("protected") is True:
            return PRIVATE
        prefix = re.match(r"RT @(\w+):", text)
        name = first_string(_user(original, users), "screen_name", "username")
        text = f"RT @{name or (prefix[1] if prefix else 'user')}: {original_text}"
    account = as_account(
        first_value(tweet, "author_id", "user_id_str", "user_id"),
        _user(tweet, users)
        or first_value(tweet, "screen_name", "user_screen_name", "username", "user"),
    )
    time = first_value(tweet, "created_at", "date", "timestamp_ms")
    repost_of = first_value(original, "id_str", "id")
    record, source = make_post(
        tweet, id, text, time, account, language=tweet.get("lang"), repost_of=repost_of
    )
    if isinstance(record, Post):
        record = with_edit_history(record, _version_ids(tweet))
    return record, source if isinstance(record, Post) else {}


def _user(tweet: Payload, users: Mapping[str, Payload]) -> Payload:
    included = users.get(as_id(tweet.get("author_id")) or "", {})
    return child(tweet, "user") or child(tweet, "author") or included


def _full_text(tweet: Payload) -> str:
    return (
        first_string(child(tweet, "note_tweet") or child(tweet, "note_post"), "text")
        or first_string(child(tweet, "extended_tweet"), "full_text")
        or first_string(tweet, "full_text", "rawContent", "text", "content")
    )


def _from_web_page(result: Payload) -> Payload:
    """Returns a tweet of the page's GraphQL, as Zeeschuimer saves it, in API v1.1's shape."""
    result = child(result, "tweet") or result
    tweet, user = child(result, "legacy"), child(result, "core", "user_results", "result")
    original = child(tweet, "retweeted_status_result", "result")
    parts = {**child(user, "legacy"), **child(user, "core"), **child(user, "privacy")}
    return {
        "id_str": result.get("rest_id"),
        **tweet,
        "user": user and {**parts, "id_str": user.get("rest_id")},
        "note_tweet": child(result, "note_tweet", "note_tweet_results", "result"),
        "edit_control": result.get("edit_control"),
        "retweeted_status": original and _from_web_page(original),
    }


def _first_child(payload: Payload, keys: Sequence[str]) -> Payload:
    return next(filter(None, (child(payload, key) for key in keys)), {})


def _by_id(items: list[Payload]) -> dict[str, Payload]:
    return {id: item for item in items if (id := as_id(item.get("id")))}
