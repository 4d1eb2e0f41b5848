"""The filters, each of which returns a mask of the posts in a block that should be dropped.

A filter returns None when the settings turn it off. A post that several filters drop gets the
reason of the first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.dedup import retweets
from beam_pipelines.core.dedup.terms import terms_of
from beam_pipelines.core.records.packing import room_for_text
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer


@dataclass
class NormalizedPosts:
    """A block with its normalized texts, which is what the text filters look at."""

    block: pa.Table
    texts: list[str]  # One for each record. It is empty for a record that was dropped earlier.
    make_comparable: Callable[[list[str]], list[str]]
    tokenizer: Tokenizer | None  # None if no filter needs it, or if it is yet to be learnt.

    @cached_property
    def comparable(self) -> list[str]:
        """The texts with the placeholders of the `social` profile, whichever profile is in use."""
        return self.make_comparable(self.texts)


TextFilter = Callable[[NormalizedPosts, Settings], np.ndarray | None]


def is_foreign(block: pa.Table, settings: Settings) -> np.ndarray | None:
    """Finds the posts in a language that is not wanted. Posts of unknown language stay."""
    if not settings.keep_languages:
        return None
    allowed = pa.array([*settings.languages, None], pa.string())
    return ~pc.is_in(block["language"], allowed).to_numpy()


def is_empty(posts: NormalizedPosts, settings: Settings) -> np.ndarray:
    keep_blank = settings.keep_line_breaks  # Blank lines are part of a running text.
    return np.array([not text or (text.isspace() and not keep_blank) for text in posts.texts], bool)


def is_retweet(posts: NormalizedPosts, settings: Settings) -> np.ndarray | None:
    if not settings.drop_retweets:
        return None
    is_repost = posts.block["repost_of"].is_valid().to_numpy()
    return is_repost | retweets.are_retweets(posts.comparable)


def is_too_short(posts: NormalizedPosts, settings: Settings) -> np.ndarray | None:
    if not settings.min_words:
        return None
    return terms_of(posts.comparable).word_counts < settings.min_words


def is_too_long(posts: NormalizedPosts, settings: Settings) -> np.ndarray | None:
    if not (drops_long_texts(settings) and posts.tokenizer):
        return None
    return posts.tokenizer.encode(posts.texts).lengths > room_for_text(settings.records)


def drops_long_texts(settings: Settings) -> bool:
    """True if posts that do not fit in a row are dropped. Running text has no such limit."""
    return settings.records.long_text == "drop" and settings.records.layout != "continuous"


# The text filters by the reason that each gives, in the order in which they run.
FOR_POSTS: dict[str, TextFilter] = {
    "empty": is_empty,
    "retweet": is_retweet,
    "too_short": is_too_short,
    "too_long": is_too_long,
}
# Any other filter would drop a test post, and so let its copies into the training data.
FOR_TEST_SETS: dict[str, TextFilter] = {"empty": is_empty}
