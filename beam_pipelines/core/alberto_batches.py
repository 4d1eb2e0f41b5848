"""The words of which `alberto` needs no tokenizer: they hold no face, number, tag or address.

In such a word, runs of Latin letters stay, with no letter more than twice; a few signs and the
emoji stand alone; and all else goes.
"""

from collections.abc import Sequence

import numpy as np

from beam_pipelines.core.normalizers.code_points import GAP, spell, unspell

_EMOJI = range(0x1F1E6, 0x1FB00)  # Beyond 16 bits the recipe keeps all, but some are letters.
_EYES = "[:=|%$;]"

# For RE2. It finds something in each word that is not plain, once that is in lower case.
NOT_PLAIN = "|".join(
    [
        r"[\p{Nd}<>@#&*_^\\]|www\.",
        rf"[\x{{10000}}-\x{{{_EMOJI.start - 1:x}}}\x{{{_EMOJI.stop:x}}}-\x{{10ffff}}]",
        rf"{_EYES}(?:[^a-z]|[a-z](?:[^a-z]|$))",  # A mouth may follow, as in `:p`,
        rf"""(?:[(){{}}\[\]/$]|(?:^|[^a-z])[osx])[-‑]?['",]?{_EYES}$""",  # or come before.
        r"(?:^|[^a-z])(?:[a-z]?x|x[a-z])(?:[^a-z]|$)",  # `x` is eyes too.
        r"\([^a-np-z]*\)|[-/][o.][-v/]",  # Upright faces.
    ]
)

_GOES, _GAP, _LETTER, _SIGN = range(4)
_KINDS = np.full(_EMOJI.stop, _GOES, np.uint8)
_KINDS[ord("a") : ord("z") + 1] = _KINDS[ord("À") : ord("ú") + 1] = _LETTER
_KINDS[list(map(ord, "/!?♥♡×÷"))] = _KINDS[_EMOJI.start :] = _SIGN
_KINDS[GAP] = _GAP


def rewrite_plain(words: Sequence[str]) -> list[str]:
    letters, _, _ = spell(words)
    kinds = _KINDS.take(letters)
    is_letter, stays = kinds == _LETTER, kinds != _GOES
    repeats = letters[1:] == letters[:-1]
    stays[2:] &= ~(is_letter[2:] & repeats[1:] & repeats[:-1])
    opens = kinds >= _LETTER
    opens[1:] &= ~(is_letter[1:] & is_letter[:-1])
    letters, opens = letters[stays], opens[stays]
    cuts = np.flatnonzero(opens[1:] & (letters[:-1] != GAP)) + 1
    return unspell(np.insert(letters, cuts, ord(" ")))
