"""Each filter says which posts of a block go. The first that names a post gives it its reason."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.dedup import retweets
from beam_pipelines.core.dedup.terms import terms_of
from beam_pipelines.core.records.packing import room_for_text
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer


@dataclass
class Posts:
    """What filters look at. Texts are made when first asked for, of the posts then left."""

    block: pa.Table
    normalize: Callable[[list[str]], list[str]]
    make_comparable: Callable[[list[str]], list[str]]
    tokenizer: Callable[[], Tokenizer | None]  # None while it is yet to be learnt.

    @cached_property
    def texts(self) -> list[str]:
        return self.normalize(
            pc.if_else(blocks.is_kept(self.block), self.block["raw"], "").to_pylist()
        )

    @cached_property
    def comparable(self) -> list[str]:
        """With the placeholders of `social`, whatever the profile."""
        return self.make_comparable(self.texts)


Filter = Callable[[Posts, Settings], np.ndarray | None]  # None when it is not in use.


def is_empty(posts: Posts, settings: Settings) -> np.ndarray:
    keep_blank = settings.keep_line_breaks  # Blank lines are part of a running text.
    return np.array([not text or (text.isspace() and not keep_blank) for text in posts.texts], bool)


def is_foreign(posts: Posts, settings: Settings) -> np.ndarray | None:
    if not settings.keep_languages:
        return None
    allowed = pa.array([*settings.languages, None], pa.string())
    return ~pc.is_in(posts.block["language"], allowed).to_numpy()


def is_retweet(posts: Posts, settings: Settings) -> np.ndarray | None:
    if not settings.drop_retweets:
        return None
    is_repost = posts.block["repost_of"].is_valid().to_numpy()
    return is_repost | retweets.are_retweets(posts.comparable)


def is_too_short(posts: Posts, settings: Settings) -> np.ndarray | None:
    if not settings.min_words:
        return None
    return terms_of(posts.comparable).word_counts < settings.min_words


def is_too_long(posts: Posts, settings: Settings) -> np.ndarray | None:
    records = settings.records
    is_in_use = records.long_text == "drop" and records.layout != "continuous"
    if not (is_in_use and (tokenizer := posts.tokenizer())):
        return None
    return tokenizer.encode(posts.texts).lengths > room_for_text(records)


FOR_POSTS: dict[str, Filter] = {
    "language": is_foreign,  # First, so that what may be most of a stream is never normalized.
    "empty": is_empty,
    "retweet": is_retweet,
    "too_short": is_too_short,
    "too_long": is_too_long,
}
FOR_TEST_SETS: dict[str, Filter] = {"empty": is_empty}  # Any other would let a test post slip by.
