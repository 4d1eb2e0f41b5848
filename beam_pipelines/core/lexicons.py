"""Builds a hashtag lexicon from a language's word list and a corpus's counts, and reads one back.

This needs wordfreq and the file layer, and so stays out of `normalizers/`, which exports carry.
"""

import json
import unicodedata
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.normalizers.lexicon import (
    BIGRAMS_FILE,
    LEXICON_FILES,
    MARGINS_FILE,
    PRIOR_TOTAL,
    SPELLINGS_FILE,
    WORDS_FILE,
    Lexicon,
    Margins,
)
from beam_pipelines.errors import UserError

_CORPUS_WEIGHT = 50  # With this, a corpus of two million words weighs as much as the prior.
_MARGINS = Margins(longest_tag=12, name=1.5, short_word=1.5, short_ending=1.0)


def read_lexicon(folder: Folder) -> Lexicon:
    """Returns the lexicon whose files are directly in `folder`. It is empty if there are none."""
    return Lexicon({name: folder.read(name) for name in LEXICON_FILES if folder.exists(name)})


def build_lexicon(language: str, ranked_terms: Iterable[tuple[str, int]]) -> Lexicon:
    """Adds the language's prior to a corpus's counts of `word`, `two words` and `#WithCapitals`.

    The terms come commonest first. They are not asked for until the prior has been loaded.
    """
    words = _prior_counts(language)
    corpus_counts = dict(ranked_terms)
    bigrams, spellings = [], {}
    for term, count in reversed(corpus_counts.items()):
        if term.startswith("#"):
            spellings[term.lower()] = term[1:]  # The commonest comes last, and stays.
        elif " " in term:
            if all(word in corpus_counts for word in term.split(" ")):
                bigrams.append(term.replace(" ", "\t") + f"\t{count * _CORPUS_WEIGHT}")
        else:
            words[term] = words.get(term, 0) + count * _CORPUS_WEIGHT
    lines_by_file = {
        WORDS_FILE: [f"{word}\t{count}" for word, count in words.items()],
        BIGRAMS_FILE: bigrams[::-1],
        SPELLINGS_FILE: sorted(spellings.values()),
    }
    files = {name: "\n".join([*lines, ""]).encode() for name, lines in lines_by_file.items()}
    return Lexicon(files | {MARGINS_FILE: json.dumps(asdict(_MARGINS)).encode()})


def check_language(language: str) -> None:
    """Refuses a --language for which wordfreq has no word list."""
    import wordfreq  # It is slow to import, and a stored lexicon does not need it.

    known = sorted(wordfreq.available_languages())
    if language not in ("none", *known):
        raise UserError(
            f"--language={language} has no word list. Use none, which learns from your posts "
            f"alone, or one of: {' '.join(known)}."
        )


def _prior_counts(language: str) -> dict[str, int]:
    """Returns wordfreq's frequencies as counts in a corpus of PRIOR_TOTAL words."""
    import wordfreq

    check_language(language)
    counts: dict[str, int] = {}
    if language == "none":
        return counts
    for rank, words in enumerate(wordfreq.get_frequency_list(language)):
        count = max(1, round(wordfreq.cB_to_freq(-rank) * PRIOR_TOTAL))
        for form in chain.from_iterable(map(_forms, words)):
            counts[form] = counts.get(form, 0) + count
    return counts


def _forms(word: str) -> Iterable[str]:
    """Returns how hashtags spell a word. They hold no apostrophe, and often no accents."""
    if word.isascii() and word.isalpha():
        return (word,)
    bare = "".join(c for c in unicodedata.normalize("NFD", word) if not "\u0300" <= c <= "\u036f")
    forms = dict.fromkeys([word, bare.replace("'", "")])
    return [form for form in forms if form.isalpha() or (form.isalnum() and not form.isdigit())]
