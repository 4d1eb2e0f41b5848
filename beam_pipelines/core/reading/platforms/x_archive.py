"""X's account archive, whose files each hold a part: tweets, long posts, messages, the account."""

import html
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, takewhile

from beam_pipelines.core.reading.cells import Account, as_account
from beam_pipelines.core.reading.platforms.common import (
    PRIVATE,
    Found,
    Payload,
    Platform,
    child,
    children,
    no_post,
    post,
    string,
)
from beam_pipelines.core.reading.posts import Post, Reject

Sibling = Callable[[str], list[Post] | None]  # The posts of a file beside this one, if it is there.

_TWEETS = ("tweets", "tweet", "community_tweet", "deleted_tweets", "deleted_tweet")
_MENTIONS = re.compile(r"(?:@\w+\s+)*")
_CUT = re.compile(r"(?:…|\.\.\.)(?:\s*https://t\.co/\w+)*\s*$")
_SAME_TIME = 5_000_000  # In microseconds.


def reader_for(part: str) -> Platform | None:
    """None for the parts that hold ordinary tweets."""
    if part in _TWEETS:
        return None
    if part == "note_tweet":
        return _note
    if part.startswith("direct_message") or part == "twitter_circle_tweet":
        return lambda item: (
            [PRIVATE] * (len(children(child(item, "dmConversation"), "messages")) or 1)
        )
    return lambda _: [no_post()]


def holds_posts(part: str) -> bool:
    return part in _TWEETS or part == "note_tweet"


def account_in(items: Iterable[object]) -> Account:
    """From the items of account.js."""
    account = next((child(item, "account") for item in items if isinstance(item, dict)), {})
    return as_account(account.get("accountId"), account.get("username"))


def joined(
    records: Iterable[Post | Reject], part: str, account: Account, sibling: Sibling
) -> Iterator[Post | Reject]:
    """A long post is cut short among the tweets, and whole among the notes, under another id."""
    notes = _Notes(_all_parts("note-tweet", sibling))
    used = set()
    if part == "note_tweet":
        names = ("tweets", "tweet", "community-tweet")
        tweets = chain.from_iterable(_all_parts(name, sibling) for name in names)
        used = {note.id for note in map(notes.whole, tweets) if note}
    for record in records:
        if isinstance(record, Post) and record.id in used:
            record = Reject(record.position, "not_a_post", "", "a long post, read with its tweet")
        if isinstance(record, Post):
            if part != "note_tweet" and (note := notes.whole(record)):
                record = _with_text(record, note.text)
            if record.author is None:
                record = record._replace(author=account.author, handle=account.handle)
        yield record


def _note(item: Payload) -> list[Found]:
    note = child(item, "noteTweet")
    text = string(child(note, "core"), "text") or string(note, "text")
    return [post(note, note.get("noteTweetId"), text, note.get("createdAt"), Account(None))]


def _all_parts(name: str, sibling: Sibling) -> list[Post]:
    parts = (sibling(f"{name}-part{n}.js" if n else f"{name}.js") for n in count())
    return [each for posts in takewhile(lambda p: p is not None, parts) for each in posts or ()]


def _with_text(tweet: Post, whole: str) -> Post:
    mentions = _MENTIONS.match(tweet.text)  # A reply's, which its note may lack.
    text = whole if not mentions or whole.startswith("@") else mentions[0] + whole
    kept = tweet.fields and tuple(text if value == tweet.text else value for value in tweet.fields)
    return tweet._replace(text=text, fields=kept)


class _Notes:
    def __init__(self, notes: list[Post]) -> None:
        self._sorted = sorted(((_words(note.text), note) for note in notes), key=lambda n: n[0])

    def whole(self, tweet: Post) -> Post | None:
        """The note that begins as the tweet does, and is nearest to it in time."""
        if not self._sorted or not (start := _words(_CUT.sub("", tweet.text))):
            return None
        first = bisect_left(self._sorted, start, key=lambda note: note[0])
        last = bisect_left(self._sorted, start + "\U0010ffff", key=lambda note: note[0])

        def distance(note: Post) -> int:
            return abs((note.created_at or 0) - (tweet.created_at or 0))

        note = min((note for _, note in self._sorted[first:last]), key=distance, default=None)
        return note if note and (_CUT.search(tweet.text) or distance(note) <= _SAME_TIME) else None


def _words(text: str) -> str:
    """What both forms share: the tweet has HTML's escapes, and other links."""
    text = _MENTIONS.sub("", html.unescape(text), count=1)
    return re.sub(r"https?://\S+|\s", "", text)
