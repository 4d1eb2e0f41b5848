"""The steps with which thousands of texts are rewritten at once, by their distinct words.

Each returns a `Rewrite`, so they combine. Patterns are in the syntax of RE2, which Arrow uses.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.blocks import split_words
from beam_pipelines.core.normalizers.normalizer import NormalizeBatch

Rewrite = Callable[[pa.Array], pa.Array]  # It returns one string for each that it is given.

TEXT = pa.large_string()
_SMALLEST_BATCH = 100  # Arrow takes milliseconds to compile the patterns.


def in_arrow(rewrite: Rewrite, plainly: NormalizeBatch) -> NormalizeBatch:
    """Rewrites texts as an Arrow array, or `plainly` if they are few or do not fit one."""

    def normalize(texts: Sequence[str]) -> list[str]:
        if len(texts) >= _SMALLEST_BATCH:
            with contextlib.suppress(UnicodeEncodeError):  # Arrow cannot hold half an emoji.
                return rewrite(pa.array(texts, TEXT)).to_pylist()
        return plainly(texts)

    return normalize


def by_word(rewrite: Rewrite) -> Rewrite:
    """Gives `rewrite` the distinct words, and joins each text again without its empty words."""

    def rewrite_texts(texts: pa.Array) -> pa.Array:
        split = split_words(texts)
        words = split.flatten().dictionary_encode()
        rewritten, word_ids = rewrite(words.dictionary), words.indices.to_numpy()
        kept = np.flatnonzero((pc.binary_length(rewritten).to_numpy() > 0)[word_ids])
        offsets = np.searchsorted(kept, split.offsets.to_numpy())
        lists = pa.LargeListArray.from_arrays(offsets, rewritten.take(word_ids[kept]))
        return pc.binary_join(lists, pa.scalar(" ", TEXT))

    return rewrite_texts


def between_spaces(rewrite: Rewrite) -> Rewrite:
    """Gives `rewrite` the distinct parts between spaces, and keeps all white space as it is."""

    def rewrite_texts(texts: pa.Array) -> pa.Array:
        split = pc.split_pattern(texts, " ")
        parts = split.flatten().dictionary_encode()
        lists = pa.ListArray.from_arrays(
            split.offsets, rewrite(parts.dictionary).take(parts.indices)
        )
        return pc.binary_join(lists, pa.scalar(" ", TEXT))

    return rewrite_texts


def unchanged(texts: pa.Array) -> pa.Array:
    return texts


def by_pattern(
    cases: Mapping[str, Rewrite], otherwise: Rewrite = unchanged, as_seen: Rewrite = unchanged
) -> Rewrite:
    """Rewrites each text in the way of the first pattern that is found in it, `as_seen`."""

    def rewrite_texts(texts: pa.Array) -> pa.Array:
        rows, chosen_rows, parts = np.arange(len(texts)), [], []
        for pattern, rewrite in cases.items():
            is_found = np.asarray(pc.match_substring_regex(as_seen(texts), pattern))
            if is_found.any():
                chosen, others = np.flatnonzero(is_found), np.flatnonzero(~is_found)
                parts.append(rewrite(texts.take(chosen)))
                chosen_rows.append(rows[chosen])
                texts, rows = texts.take(others), rows[others]
        rewritten = pa.concat_arrays([*parts, otherwise(texts)])
        order = np.empty(len(rewritten), np.int64)
        order[np.concatenate([*chosen_rows, rows])] = np.arange(len(order))
        return rewritten.take(order)

    return rewrite_texts


def all_alike(rewrite: Rewrite) -> Rewrite:
    """Rewrites only the first of some texts that are known to come out the same."""
    return lambda texts: rewrite(texts[:1]).take(np.zeros(len(texts), np.int64))


def in_python(rewrite: Callable[[list[str]], Sequence[str]]) -> Rewrite:
    return lambda texts: pa.array(rewrite(texts.to_pylist()), TEXT)


def one_by_one(rewrite: Callable[[str], str]) -> Rewrite:
    return in_python(lambda texts: list(map(rewrite, texts)))
