"""Rewrites thousands of texts at once, so that only their distinct words reach Python.

`light` and `social` are here, and `alberto_batches.py` builds on the same steps. The results are
those of `normalizers/`. This needs Arrow, and so stays out of that folder, which exports carry. All
patterns here are in the syntax of RE2, which Arrow uses.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_lowercase
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.blocks import split_words
from beam_pipelines.core.normalizers.identifiers import MANY_DIGITS, MASKING_RULES, apply_rules
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.light import LightNormalizer
from beam_pipelines.core.normalizers.normalizer import NormalizeBatch, NormalizerSettings

Rewrite = Callable[[pa.Array], pa.Array]  # It returns one string for each that it is given.
Texts = TypeVar("Texts", bound=Sequence[str])

TEXT = pa.large_string()
_SMALLEST_BATCH = 100  # Arrow takes milliseconds to compile the patterns.

# Only a long number spans words. This finds every text that `MANY_DIGITS` does, and a few more.
_MAY_HAVE_MANY_DIGITS = r"[0-9](?:[^0-9]{0,4}[0-9]){6}|[^\P{Nd}0-9]"
# A word in which this finds nothing is no link, address or handle.
_MAY_BE_MASKED = r"[@＠/…>\\\x{ffff}]|\.[^.]"
_RULES_WITHIN_WORDS = tuple(rule for rule in MASKING_RULES if rule.guard != MANY_DIGITS)
# `social` leaves a word of small ASCII letters as it is, unless one comes four times in a row.
_SOCIAL_MAY_CHANGE = "|".join(["[^a-z]", *(4 * letter for letter in ascii_lowercase)])


class BatchLightNormalizer(LightNormalizer):
    """Masks each distinct word of a large batch once."""

    def _masked(self, texts: Sequence[str]) -> list[str]:
        return in_arrow(self._mask_by_word, super()._masked, texts)

    def _mask_by_word(self, texts: pa.Array) -> pa.Array:
        masked = rewrite_by_word(one_by_one(_mask_word), _MAY_BE_MASKED, texts)
        # The digits of links and handles are gone by now, so few texts are done again whole.
        has_digits = pc.match_substring_regex(masked, _MAY_HAVE_MANY_DIGITS)
        again = super()._masked(texts.filter(has_digits).to_pylist())
        return pc.replace_with_mask(masked, has_digits, pa.array(again, TEXT))


def _mask_word(word: str) -> str:
    return " ".join(apply_rules(_RULES_WITHIN_WORDS, word).split())


def social_in_batches(settings: NormalizerSettings, lexicon: Lexicon) -> NormalizeBatch:
    """Returns the `social` normalizer, which takes each distinct word of a large batch once."""
    # This compiles large patterns as it is imported.
    from beam_pipelines.core.normalizers.social import SocialNormalizer

    social = SocialNormalizer(lexicon, settings.lowercase, settings.language)

    def rewrite(texts: pa.Array) -> pa.Array:
        return rewrite_where(
            pc.match_substring_regex(texts, _MAY_HAVE_MANY_DIGITS),
            texts,
            then=lambda whole: pa.array(social(whole.to_pylist()), TEXT),
            otherwise=partial(
                rewrite_by_word, one_by_one(social.words.__getitem__), _SOCIAL_MAY_CHANGE
            ),
        )

    return partial(in_arrow, rewrite, social)


def in_arrow(rewrite: Rewrite, plainly: Callable[[Texts], list[str]], texts: Texts) -> list[str]:
    """Rewrites the texts as an Arrow array, or `plainly` if they are few or do not fit one."""
    if len(texts) >= _SMALLEST_BATCH:
        with contextlib.suppress(UnicodeEncodeError):  # Arrow cannot hold half an emoji.
            return rewrite(pa.array(texts, TEXT)).to_pylist()
    return plainly(texts)


def rewrite_by_word(rewrite: Rewrite, may_change: str, texts: pa.Array) -> pa.Array:
    """Gives `rewrite` each distinct word in which `may_change` is found, and joins the words again.

    A word that ends up empty is left out.
    """
    split = split_words(texts)
    words = split.flatten().dictionary_encode()
    distinct, word_ids = words.dictionary, words.indices.to_numpy()
    is_candidate = pc.match_substring_regex(distinct, may_change)
    rewritten = rewrite_where(is_candidate, distinct, then=rewrite, otherwise=lambda same: same)
    kept = np.flatnonzero((pc.binary_length(rewritten).to_numpy() > 0)[word_ids])
    offsets = np.searchsorted(kept, split.offsets.to_numpy())
    lists = pa.LargeListArray.from_arrays(offsets, rewritten.take(word_ids[kept]))
    return pc.binary_join(lists, pa.scalar(" ", TEXT))


def rewrite_where(
    condition: pa.Array, texts: pa.Array, *, then: Rewrite, otherwise: Rewrite
) -> pa.Array:
    """Rewrites the texts for which `condition` holds in one way, and the rest in another."""
    is_chosen = np.asarray(condition)
    chosen, others = np.flatnonzero(is_chosen), np.flatnonzero(~is_chosen)
    order = np.empty(len(texts), np.int64)
    order[np.concatenate([chosen, others])] = np.arange(len(texts))
    return pa.concat_arrays([then(texts.take(chosen)), otherwise(texts.take(others))]).take(order)


def one_by_one(rewrite: Callable[[str], str]) -> Rewrite:
    return lambda texts: pa.array(list(map(rewrite, texts.to_pylist())), TEXT)
