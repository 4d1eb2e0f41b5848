"""A faster `alberto` for thousands of posts at once: only their distinct words reach Python.

The results are those of `normalizers/alberto.py`. This needs Arrow, and so stays out of that
folder, which exports carry. All patterns here are in the syntax of RE2, which Arrow uses.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from string import ascii_lowercase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.blocks import split_words
from beam_pipelines.core.normalizers.alberto import AlbertoNormalizer, renewed_if_full
from beam_pipelines.core.normalizers.alberto_hashtags import (
    WORD_END,
    from_code_points,
    to_code_points,
)
from beam_pipelines.core.normalizers.lexicon import Lexicon

_Rewrite = Callable[[pa.Array], pa.Array]  # It returns one string for each that it is given.

_TEXT = pa.large_string()
_SMALLEST_BATCH = 100  # Arrow takes milliseconds to compile the patterns.

# This finds the texts in which a word may come out differently among its neighbours than alone.
# It reads texts whose white space is as it came.
_SPACE = r"[\s\v\x1c-\x1f\x{85}\p{Z}]"
_MONTH_NAME = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|june?|july?|aug(?:ust)?|sept?(?:ember)?"
    "|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_NEEDS_CONTEXT = "|".join(
    [
        r"&[^ ]{2}|allcaps>",  # An HTML entity may spell a space, a digit or a part of a face.
        rf"[\^;]{_SPACE}+[\^;]|\((?:{_SPACE}+|[\W_o]){{2,7}}\)",
        rf"\d\d\d(?:{_SPACE}+|[.-])?\d{{4}}",
        rf":\d\d{_SPACE}+[ap]\.?m",
        rf"\d,?{_SPACE}*{_MONTH_NAME}(?:[^a-z]|$)|{_MONTH_NAME},?{_SPACE}*'?\d",
    ]
).replace(r"\d", r"\p{Nd}")
_HARMLESS_ENTITY = "&(?:amp|lt|gt|quot);"

# A word in which this finds nothing comes out as it is.
_MAY_CHANGE = "|".join(["[^a-z]", "^.?x.?$", *(3 * letter for letter in ascii_lowercase)])

# This finds something in each lower-case word that may hold a face, number, tag or address. Any
# other word is plain, and needs no tokenizer.
_EMOJI = range(0x1F1E6, 0x1FB00)  # Beyond 16 bits the recipe keeps all, but some are letters.
_EYES = "[:=|%$;]"
_NEEDS_TOKENIZER = "|".join(
    [
        r"[\p{Nd}<>@#&*_^\\]|www\.",
        rf"[\x{{10000}}-\x{{{_EMOJI.start - 1:x}}}\x{{{_EMOJI.stop:x}}}-\x{{10ffff}}]",
        rf"{_EYES}(?:[^a-z]|[a-z](?:[^a-z]|$))",  # A mouth may follow the eyes, as in `:p`,
        rf"""(?:[(){{}}\[\]/$]|(?:^|[^a-z])[osx])[-‑]?['",]?{_EYES}$""",  # or come before them.
        r"(?:^|[^a-z])(?:[a-z]?x|x[a-z])(?:[^a-z]|$)",  # `x` is a pair of eyes too.
        r"\([^a-np-z]*\)|[-/][o.][-v/]",  # These are the upright faces.
    ]
)

# What each code point is in a plain word. The kinds from _LETTER on are parts of tokens.
_DELETED, _END_OF_WORD, _LETTER, _SIGN = range(4)
_KINDS = np.full(_EMOJI.stop, _DELETED, np.uint8)
_KINDS[ord("a") : ord("z") + 1] = _KINDS[ord("À") : ord("ú") + 1] = _LETTER
_KINDS[list(map(ord, "/!?♥♡×÷"))] = _KINDS[_EMOJI.start :] = _SIGN
_KINDS[WORD_END] = _END_OF_WORD


class BatchAlbertoNormalizer(AlbertoNormalizer):
    """Cuts a large batch into its distinct words, and rewrites each by the cheapest sure way."""

    def __init__(self, lexicon: Lexicon) -> None:
        super().__init__(lexicon)
        self._rewritten_words: dict[str, str] = {}

    def _after_addresses(self, texts: list[str]) -> list[str]:
        if len(texts) >= _SMALLEST_BATCH:
            with contextlib.suppress(UnicodeEncodeError):  # Arrow cannot hold half an emoji.
                return self._rewrite_posts(pa.array(texts, _TEXT)).to_pylist()
        return super()._after_addresses(texts)

    def _rewrite_posts(self, posts: pa.Array) -> pa.Array:
        without_entities = pc.replace_substring_regex(posts, _HARMLESS_ENTITY, "~")
        return _rewrite_where(
            pc.match_substring_regex(without_entities, _NEEDS_CONTEXT),
            posts,
            then=self._rewrite,
            otherwise=partial(_rewrite_by_word, self._rewrite_cached),
        )

    def _rewrite_cached(self, words: pa.Array) -> pa.Array:
        cache = self._rewritten_words = renewed_if_full(self._rewritten_words)
        cached = pa.array(list(map(cache.get, words.to_pylist())), _TEXT)
        new = words.filter(cached.is_null())
        rewritten = self._rewrite(new)
        cache.update(zip(new.to_pylist(), rewritten.to_pylist(), strict=True))
        return pc.replace_with_mask(cached, cached.is_null(), rewritten)

    def _rewrite(self, posts_or_words: pa.Array) -> pa.Array:
        """Does all of the recipe that comes after the addresses."""
        texts = pa.array(self._replace_numbers_and_hashtags(posts_or_words.to_pylist()), _TEXT)
        return _rewrite_where(
            pc.match_substring_regex(texts, f"&|{_NEEDS_CONTEXT}"),
            texts,
            then=_one_by_one(self._tokenize),
            otherwise=partial(_rewrite_by_word, _one_by_one(self._tokenized_words.__getitem__)),
        )


def _rewrite_by_word(rewrite: _Rewrite, texts: pa.Array) -> pa.Array:
    """`rewrite` gets the distinct words that need the tokenizer. A word that ends up empty goes."""

    def rewrite_changing(words: pa.Array) -> pa.Array:
        needs_tokenizer = pc.match_substring_regex(words, _NEEDS_TOKENIZER)
        return _rewrite_where(needs_tokenizer, words, then=rewrite, otherwise=_rewrite_plain_words)

    split = split_words(texts)
    words = split.flatten().dictionary_encode()
    distinct, word_ids = words.dictionary, words.indices.to_numpy()
    may_change = pc.match_substring_regex(distinct, _MAY_CHANGE)
    rewritten = _rewrite_where(may_change, distinct, then=rewrite_changing, otherwise=lambda x: x)
    kept = np.flatnonzero((pc.binary_length(rewritten).to_numpy() > 0)[word_ids])
    offsets = np.searchsorted(kept, split.offsets.to_numpy())
    lists = pa.LargeListArray.from_arrays(offsets, rewritten.take(word_ids[kept]))
    return pc.binary_join(lists, pa.scalar(" ", _TEXT))


def _rewrite_plain_words(words: pa.Array) -> pa.Array:
    """Does to plain words what the tokenizer would.

    Runs of Latin letters stay, with no letter more than twice in a row. A few signs and the emoji
    become tokens of their own. All else is deleted.
    """
    characters, _, _ = to_code_points(words.to_pylist())
    kinds = _KINDS.take(characters)
    is_letter, is_kept = kinds == _LETTER, kinds != _DELETED
    repeats = characters[1:] == characters[:-1]
    is_kept[2:] &= ~(is_letter[2:] & repeats[1:] & repeats[:-1])
    starts_token = kinds >= _LETTER
    starts_token[1:] &= ~(is_letter[1:] & is_letter[:-1])
    characters, starts_token = characters[is_kept], starts_token[is_kept]
    cuts = np.flatnonzero(starts_token[1:] & (characters[:-1] != WORD_END)) + 1
    return pa.array(from_code_points(np.insert(characters, cuts, ord(" "))), _TEXT)


def _rewrite_where(
    condition: pa.Array, texts: pa.Array, *, then: _Rewrite, otherwise: _Rewrite
) -> pa.Array:
    """Rewrites the texts for which `condition` holds in one way, and the rest in another."""
    is_chosen = np.asarray(condition)
    chosen, others = np.flatnonzero(is_chosen), np.flatnonzero(~is_chosen)
    order = np.empty(len(texts), np.int64)
    order[np.concatenate([chosen, others])] = np.arange(len(texts))
    return pa.concat_arrays([then(texts.take(chosen)), otherwise(texts.take(others))]).take(order)


def _one_by_one(rewrite: Callable[[str], str]) -> _Rewrite:
    return lambda texts: pa.array(list(map(rewrite, texts.to_pylist())), _TEXT)
