"""Reads X's account archive, whose files each hold a part: tweets, long posts, messages."""

import html
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count

from beam_pipelines.core.reading.cells import Account, as_account
from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Extracted,
    Payload,
    PlatformReader,
    child,
    children,
    first_string,
    make_post,
    not_a_post,
)
from beam_pipelines.core.reading.posts import Post, Reject

# Given a name, this returns the posts of that file in the same folder, or None if there is none.
SiblingPosts = Callable[[str], list[Post] | None]

_TWEET_PARTS = ("tweets", "tweet", "community_tweet", "deleted_tweets", "deleted_tweet")
_MENTIONS = re.compile(r"(?:@\w+\s+)*")
_CUT_ENDING = re.compile(r"(?:…|\.\.\.)(?:\s*https://t\.co/\w+)*\s*$")
_SAME_TIME_MICROSECONDS = 5_000_000


def reader_for(part: str) -> PlatformReader | None:
    """Returns the reader for a part of the archive, or None if it holds ordinary tweets."""
    if part in _TWEET_PARTS:
        return None
    if part == "note_tweet":
        return _note
    if part.startswith("direct_message") or part == "twitter_circle_tweet":
        return lambda item: (
            [PRIVATE] * (len(children(child(item, "dmConversation"), "messages")) or 1)
        )
    return lambda _: [not_a_post()]


def holds_posts(part: str) -> bool:
    return part in _TWEET_PARTS or part == "note_tweet"


def account_in(items: Iterable[object]) -> Account:
    """Returns the archive's owner, from the items of account.js."""
    account = next((child(item, "account") for item in items if isinstance(item, dict)), {})
    return as_account(account.get("accountId"), account.get("username"))


def with_long_posts(
    records: Iterable[Post | Reject], part: str, account: Account, sibling_posts: SiblingPosts
) -> Iterator[Post | Reject]:
    """Gives each post its author, and each long post its whole text, once.

    A long post is cut short among the tweets, and is whole among the notes, under another id.
    """
    notes = _Notes(_all_parts("note-tweet", sibling_posts))
    joined_note_ids = set()
    if part == "note_tweet":
        names = ("tweets", "tweet", "community-tweet")
        tweets = chain.from_iterable(_all_parts(name, sibling_posts) for name in names)
        joined_note_ids = {note.id for note in map(notes.note_of, tweets) if note}
    for record in records:
        if isinstance(record, Post) and record.id in joined_note_ids:
            record = Reject(record.position, "not_a_post", "", "a long post, read with its tweet")
        if isinstance(record, Post):
            if part != "note_tweet" and (note := notes.note_of(record)):
                record = _with_text(record, note.text)
            if record.author is None:
                record = record._replace(author=account.author, handle=account.handle)
        yield record


def _note(item: Payload) -> list[Extracted]:
    note = child(item, "noteTweet")
    text = first_string(child(note, "core"), "text") or first_string(note, "text")
    return [make_post(note, note.get("noteTweetId"), text, note.get("createdAt"), Account(None))]


def _all_parts(name: str, sibling_posts: SiblingPosts) -> list[Post]:
    """Returns the posts of NAME.js, NAME-part1.js and so on, up to the first that is missing."""
    posts = []
    for number in count():
        part = sibling_posts(f"{name}-part{number}.js" if number else f"{name}.js")
        if part is None:
            break
        posts += part
    return posts


def _with_text(tweet: Post, whole: str) -> Post:
    mentions = _MENTIONS.match(tweet.text)  # A reply starts with these, and its note may not.
    text = whole if not mentions or whole.startswith("@") else mentions[0] + whole
    kept = tweet.fields and tuple(text if value == tweet.text else value for value in tweet.fields)
    return tweet._replace(text=text, fields=kept)


class _Notes:
    """The archive's long posts, sorted so that they can be found by how they begin."""

    def __init__(self, notes: list[Post]) -> None:
        self._sorted = sorted(
            ((_comparable(note.text), note) for note in notes), key=lambda n: n[0]
        )

    def note_of(self, tweet: Post) -> Post | None:
        """Returns the note that begins as the tweet does and is nearest in time, or None."""
        start = _comparable(_CUT_ENDING.sub("", tweet.text)) if self._sorted else ""
        if not start:
            return None
        low = bisect_left(self._sorted, start, key=lambda note: note[0])
        high = bisect_left(self._sorted, start + "\U0010ffff", key=lambda note: note[0])

        def distance(note: Post) -> int:
            return abs((note.created_at or 0) - (tweet.created_at or 0))

        note = min((note for _, note in self._sorted[low:high]), key=distance, default=None)
        return (
            note
            if note
            and (_CUT_ENDING.search(tweet.text) or distance(note) <= _SAME_TIME_MICROSECONDS)
            else None
        )


def _comparable(text: str) -> str:
    """Returns what a tweet and its note share. The tweet has HTML's escapes, and other links."""
    text = _MENTIONS.sub("", html.unescape(text), count=1)
    return re.sub(r"https?://\S+|\s", "", text)
