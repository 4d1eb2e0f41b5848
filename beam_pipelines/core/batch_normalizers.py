"""The profiles for thousands of posts at once: only their unusual distinct words reach Python.

The results are those of `normalizers/`. This needs Arrow, and so stays out of that folder, which
exports carry. All patterns here are in the syntax of RE2.
"""

from collections.abc import Callable, Sequence
from string import ascii_lowercase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.normalizers.identifiers import (
    MANY_DIGITS,
    MASKING_RULES,
    apply_rules,
    mask_identifiers,
)
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.light import LightNormalizer, mask_and_tidy
from beam_pipelines.core.normalizers.normalizer import NormalizeBatch, NormalizerSettings
from beam_pipelines.core.normalizers.scripts import capital_rules
from beam_pipelines.core.normalizers.word_search import WORD_END, from_code_points, to_code_points
from beam_pipelines.core.normalizers.words import BatchCache
from beam_pipelines.core.word_batches import (
    TEXT,
    Rewrite,
    all_alike,
    between_spaces,
    by_pattern,
    by_word,
    in_arrow,
    in_python,
    one_by_one,
    unchanged,
)

# Only a long number spans words. This finds every text that `MANY_DIGITS` does, and a few more.
_MAY_HAVE_MANY_DIGITS = r"[0-9](?:[^0-9]{0,4}[0-9]){6}|[^\P{Nd}0-9]"
# A word in which this finds nothing is no link, address or handle.
_MAY_BE_MASKED = r"[@＠/…>\\\x{ffff}]|\.[^.]"
_RULES_WITHIN_WORDS = tuple(rule for rule in MASKING_RULES if rule.guard != MANY_DIGITS)
# All the words that one of these matches are masked alike. Few of them come twice.
_USUAL_IDENTIFIERS = (r"^https?://t\.co/[A-Za-z0-9]+$", r"^@[A-Za-z]\w*$", r"^@[A-Za-z]\w*:$")

# `social` does nothing to these words but lower them, and part them from their punctuation.
_PLAIN_WORD = r"^\$?[A-Za-z]{3,}$"
_PUNCTUATED_WORD = r"^[A-Za-z]{3,}[.,:!?]$"
_DRAWN_OUT = "(?i)" + "|".join(4 * letter for letter in ascii_lowercase)

# This finds the texts in which `alberto` may treat a word otherwise among its neighbours than
# alone. It reads texts whose white space is as it came.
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

# `alberto` leaves a word as it is if this finds nothing in it.
_ALBERTO_MAY_CHANGE = "|".join(["[^a-z]", "^.?x.?$", *(3 * letter for letter in ascii_lowercase)])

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


def in_batches(settings: NormalizerSettings, lexicon: Lexicon) -> NormalizeBatch | None:
    """Returns the quicker stand-in for a profile's own code, or None if it needs none."""
    make = {"light": _light, "social": _social, "alberto": _alberto}.get(settings.profile)
    return make(settings, lexicon) if make else None


def mask_many(raws: Sequence[str]) -> list[str]:
    """Returns what `mask_identifiers` does for each text."""
    whole = {_MAY_HAVE_MANY_DIGITS: one_by_one(mask_identifiers)}
    rewrite = by_pattern(whole, otherwise=between_spaces(_masking_words(mask_identifiers)))
    return in_arrow(rewrite, lambda few: list(map(mask_identifiers, few)))(raws)


def _masking_words(mask: Callable[[str], str]) -> Rewrite:
    return by_pattern({_MAY_BE_MASKED: _sparing_identifiers(one_by_one(mask))})


def _sparing_identifiers(rewrite: Rewrite) -> Rewrite:
    return by_pattern(dict.fromkeys(_USUAL_IDENTIFIERS, all_alike(rewrite)), otherwise=rewrite)


def _light(settings: NormalizerSettings, _: Lexicon) -> NormalizeBatch:
    mask_words = by_word(
        _masking_words(lambda word: " ".join(apply_rules(_RULES_WITHIN_WORDS, word).split()))
    )

    def mask(texts: pa.Array) -> pa.Array:
        masked = mask_words(texts)
        # The digits of links and handles are gone by now, so few texts are done again whole.
        has_digits = pc.match_substring_regex(masked, _MAY_HAVE_MANY_DIGITS)
        again = in_python(mask_and_tidy)(texts.filter(has_digits))
        return pc.replace_with_mask(masked, has_digits, again)

    return LightNormalizer(settings.lowercase, settings.language, in_arrow(mask, mask_and_tidy))


def _social(settings: NormalizerSettings, lexicon: Lexicon) -> NormalizeBatch:
    # This compiles large patterns as it is imported.
    from beam_pipelines.core.normalizers.social import SocialNormalizer, replace_long_numbers

    social = SocialNormalizer(lexicon, settings.lowercase, settings.language)

    def lower(words: pa.Array) -> pa.Array:
        for capital, small in capital_rules(settings.language):
            words = pc.replace_substring(words, capital, small)
        return pc.ascii_lower(words)

    in_case, rewrite = lower if settings.lowercase else unchanged, in_python(social.rewrite_words)
    cases = {
        _DRAWN_OUT: rewrite,
        _PLAIN_WORD: in_case,
        _PUNCTUATED_WORD: lambda words: pc.binary_replace_slice(in_case(words), -1, -1, " "),
    }
    words = by_word(by_pattern(cases, otherwise=_sparing_identifiers(rewrite)))
    numbers = by_pattern({_MAY_HAVE_MANY_DIGITS: one_by_one(replace_long_numbers)})
    return in_arrow(lambda texts: words(numbers(texts)), social)


def _alberto(_: NormalizerSettings, lexicon: Lexicon) -> NormalizeBatch:
    # This compiles large patterns as it is imported.
    from beam_pipelines.core.normalizers.alberto import AlbertoNormalizer, replace_addresses

    alberto = AlbertoNormalizer(lexicon)

    def tokenize_words(rewrite: Rewrite) -> Rewrite:
        changing = by_pattern({_NEEDS_TOKENIZER: rewrite}, otherwise=_rewrite_plain_words)
        return by_word(by_pattern({_ALBERTO_MAY_CHANGE: changing}))

    tokenize = by_pattern(
        {f"&|{_NEEDS_CONTEXT}": one_by_one(alberto.tokenize)},
        otherwise=tokenize_words(one_by_one(alberto.tokenized_words.__getitem__)),
    )

    def rewrite(texts: list[str]) -> list[str]:
        return tokenize(pa.array(alberto.replace_numbers_and_hashtags(texts), TEXT)).to_pylist()

    posts = by_pattern(
        {_NEEDS_CONTEXT: in_python(rewrite)},
        otherwise=tokenize_words(in_python(BatchCache(rewrite))),
        as_seen=lambda texts: pc.replace_substring_regex(texts, _HARMLESS_ENTITY, "~"),
    )
    after_addresses = in_arrow(posts, alberto.after_addresses)
    return lambda texts: after_addresses(list(map(replace_addresses, texts)))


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
