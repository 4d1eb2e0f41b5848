"""Rewrites thousands of posts at once, so that only their distinct words pass through Python."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TEXT = pa.large_string()

Rewrite = Callable[[pa.Array], pa.Array]


def split_words(texts: pa.Array) -> pa.ListArray:
    # Arrow reads past a text that ends in white space, and what lies there can change the split.
    return pc.utf8_split_whitespace(pc.utf8_rtrim_whitespace(texts))


def by_word(rewrite: Rewrite, posts: pa.Array) -> pa.Array:
    """`rewrite` is given the distinct words. A word that it leaves empty goes."""
    split = split_words(posts)
    words = split.flatten().dictionary_encode()
    new, uses = rewrite(words.dictionary), words.indices.to_numpy()
    staying = np.flatnonzero((pc.binary_length(new).to_numpy() > 0)[uses])
    offsets = np.searchsorted(staying, split.offsets.to_numpy())
    lists = pa.LargeListArray.from_arrays(offsets, new.take(uses[staying]))
    return pc.binary_join(lists, pa.scalar(" ", TEXT))


def either(chosen: pa.Array, one: Rewrite, other: Rewrite, texts: pa.Array) -> pa.Array:
    """The `chosen` texts as `one` rewrites them, and the rest as `other` does."""
    is_chosen = np.asarray(chosen)
    ones, others = np.flatnonzero(is_chosen), np.flatnonzero(~is_chosen)
    places = np.empty(len(texts), np.int64)
    places[np.concatenate([ones, others])] = np.arange(len(texts))
    return pa.concat_arrays([one(texts.take(ones)), other(texts.take(others))]).take(places)
