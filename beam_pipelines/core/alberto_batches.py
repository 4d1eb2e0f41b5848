"""A faster `alberto` for thousands of posts at once: only their distinct words reach Python.

The results are those of `normalizers/alberto.py`. All patterns here are in the syntax of RE2, which
Arrow uses.
"""

from functools import partial
from string import ascii_lowercase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.normalizers.alberto import AlbertoNormalizer, renewed_if_full
from beam_pipelines.core.normalizers.alberto_hashtags import (
    WORD_END,
    from_code_points,
    to_code_points,
)
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.word_batches import (
    TEXT,
    Rewrite,
    in_arrow,
    one_by_one,
    rewrite_by_word,
    rewrite_where,
)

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
        return in_arrow(self._rewrite_posts, super()._after_addresses, texts)

    def _rewrite_posts(self, posts: pa.Array) -> pa.Array:
        without_entities = pc.replace_substring_regex(posts, _HARMLESS_ENTITY, "~")
        return rewrite_where(
            pc.match_substring_regex(without_entities, _NEEDS_CONTEXT),
            posts,
            then=self._rewrite,
            otherwise=partial(_tokenize_by_word, self._rewrite_cached),
        )

    def _rewrite_cached(self, words: pa.Array) -> pa.Array:
        cache = self._rewritten_words = renewed_if_full(self._rewritten_words)
        cached = pa.array(list(map(cache.get, words.to_pylist())), TEXT)
        new = words.filter(cached.is_null())
        rewritten = self._rewrite(new)
        cache.update(zip(new.to_pylist(), rewritten.to_pylist(), strict=True))
        return pc.replace_with_mask(cached, cached.is_null(), rewritten)

    def _rewrite(self, posts_or_words: pa.Array) -> pa.Array:
        """Does all of the recipe that comes after the addresses."""
        texts = pa.array(self._replace_numbers_and_hashtags(posts_or_words.to_pylist()), TEXT)
        return rewrite_where(
            pc.match_substring_regex(texts, f"&|{_NEEDS_CONTEXT}"),
            texts,
            then=one_by_one(self._tokenize),
            otherwise=partial(_tokenize_by_word, one_by_one(self._tokenized_words.__getitem__)),
        )


def _tokenize_by_word(rewrite: Rewrite, texts: pa.Array) -> pa.Array:
    """`rewrite` gets the distinct words that need the tokenizer."""

    def rewrite_changing(words: pa.Array) -> pa.Array:
        needs_tokenizer = pc.match_substring_regex(words, _NEEDS_TOKENIZER)
        return rewrite_where(needs_tokenizer, words, then=rewrite, otherwise=_rewrite_plain_words)

    return rewrite_by_word(rewrite_changing, _MAY_CHANGE, texts)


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
    return pa.array(from_code_points(np.insert(characters, cuts, ord(" "))), TEXT)
