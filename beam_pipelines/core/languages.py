"""Tells languages: a tag's ISO 639 code, the language of an untagged post, and that of a corpus.

A post's own tag is believed. A post with no tag is identified by py3langid's naive Bayes model,
which runs here on a whole block at once. So is a post with only a hint, which is a tag that comes
from a setting of its author's app.
"""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import langcodes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from langcodes.registry_parser import parse_registry

from beam_pipelines.core.base.processes import cached_until_release

SAMPLE_POSTS = 4000  # So many are enough to tell the language of a corpus.

# Platforms and tables write these for no language. Twitter's qme, qht and the like are private use.
_NO_LANGUAGE = re.compile("und|mis|mul|zxx|art|q[a-t][a-z]|nan?|nil|unk")
_USUAL_CODES = {"fil": "tl", "nb": "no"}
_OTHER_NAMES = {"greek": "el", "farsi": "fa", "filipino": "tl", "mandarin": "zh"}
_MAX_TAG_CHARACTERS = 1000

# An expected language wins unless another is e^_MARGIN times as likely. See docs/dedup.md.
_MARGIN = 1.0
_HINT_MARGIN = 3.0  # The same, for a language that a post's hint names.
_MIN_BYTES = 16  # This is about three words. Below that, the model's first choice is a guess.
_MAX_CHARACTERS = 300
_NOT_WORDS = r"https?:\S*|\bhttp\b|www\.\S+|\S*@\S+|\brt\b|&\w+;|\$[a-z]+"
_BETWEEN_WORDS = r"(?:[^\pL\pM'’]|\x{fe0f})+"
# The model tells these varieties from their languages, and the platforms do not.
_VARIETIES = {
    "ary": "ar",
    "arz": "ar",
    "grc": "el",
    "hbo": "he",
    "uzs": "uz",
    "wuu": "zh",
    "yue": "zh",
}


def languages_of(block: pa.Table, wanted: Collection[str]) -> pa.Array:
    """Returns the language code of each record of a raw block, or null where it is not known.

    `wanted` are the codes of --keep_languages. Untagged posts are identified only if there are any.
    Otherwise a hint is all that is known, and stands in for a tag.
    """
    languages = _tagged_codes(block["language"], wanted)
    hinted = _tagged_codes(block["language_hint"], wanted)
    is_untagged = pc.and_(block["reason"].is_null(), languages.is_null()).combine_chunks()
    if not wanted or is_untagged.true_count == 0:
        return pc.coalesce(languages, hinted)
    raw_texts = block["raw"].filter(is_untagged).combine_chunks()
    hints = block["language_hint"].filter(is_untagged).to_pylist()
    identified = _identify(raw_texts, wanted, hints)
    return pc.replace_with_mask(languages, is_untagged, pa.array(identified, pa.string()))


def _tagged_codes(tags: pa.ChunkedArray, wanted: Collection[str]) -> pa.Array:
    """Returns the code that each record's tags give, or null."""
    distinct = tags.unique().drop_null()
    codes = pa.array([_choose_code(tag, wanted) for tag in distinct.to_pylist()], pa.string())
    return codes.take(pc.index_in(tags, distinct)).combine_chunks()


def main_language(posts: Sequence[Sequence[str | None]], wanted: Collection[str] = ()) -> str:
    """Returns the value for --language that fits a sample of (raw text, tags).

    It is the commonest language, or `none` if that has no word list. If any languages are
    `wanted`, only those count.
    """
    import wordfreq  # It is slow to import, and only this needs it.

    word_lists = {code: name for name in wordfreq.available_languages() for code in codes_in(name)}
    if len(wanted) == 1:
        (only_wanted,) = wanted
        return word_lists.get(only_wanted, "none")
    codes = [_choose_code(tags or "", wanted) for _, tags in posts]
    untagged = [raw for (raw, _), code in zip(posts, codes, strict=True) if code is None]
    if untagged:
        codes += _identify(pa.array(untagged, pa.string()), wanted or word_lists)
    votes = Counter(code for code in codes if code and (code in wanted or not wanted))
    # The sorting settles a tie in the same way, whatever the order of the posts.
    commonest = max(sorted(votes), key=votes.__getitem__, default="")
    return word_lists.get(commonest, "none")


@functools.lru_cache(maxsize=4096)
def codes_in(tags: str) -> tuple[str, ...]:
    """Returns the distinct codes in a tag or a list of them, such as `it-IT` or `['en', 'ita']`."""
    parts = re.split("[,;|]", tags[:_MAX_TAG_CHARACTERS])
    codes = (code_of(part.strip(" []'\"")) for part in parts)
    return tuple(dict.fromkeys(filter(None, codes)))


def code_of(tag: str) -> str | None:
    """Returns the ISO 639 code for a tag or an English name, or None if it names no language.

    The code has two letters where the language has such a code.
    """
    name = _plain_name(tag)
    language = re.sub(r"[-_]\S*$", "", name)
    if not (re.fullmatch("[a-z]{2,3}", language) and langcodes.tag_is_valid(language)):
        return _codes_by_name().get(name)
    if _NO_LANGUAGE.fullmatch(language):
        return None
    code = langcodes.standardize_tag(language, macro=True).partition("-")[0]
    return _USUAL_CODES.get(code, code)


def _choose_code(tags: str, wanted: Collection[str]) -> str | None:
    """Returns the first wanted code in a post's tags, or else the first of any."""
    codes = codes_in(tags)
    for code in codes:
        if code in wanted:
            return code
    return codes[0] if codes else None


@functools.cache
def _codes_by_name() -> dict[str, str | None]:
    """Maps the English names of the languages that have a two-letter code."""
    codes = {
        _plain_name(name): code_of(entry["Subtag"])
        for entry in parse_registry()
        if entry["Type"] == "language" and len(entry["Subtag"]) == 2
        for name in entry["Description"]
    }
    return codes | _OTHER_NAMES


def _plain_name(name: str) -> str:
    """Returns the name in lower case, without a remark in brackets."""
    return name.partition("(")[0].strip().lower()


class _NaiveBayes(NamedTuple):
    """py3langid's classifier. Its features are byte n-grams, which a finite automaton finds."""

    codes: list[str | None]  # [classes]
    priors: np.ndarray  # [classes]
    weights: np.ndarray  # [features, classes]
    transitions: np.ndarray  # The next state is at `row_starts[state] + byte`.
    row_starts: np.ndarray  # [states]
    features: np.ndarray  # [states]: the n-gram that ends in each, or -1 where none does.


def _identify(
    raw_texts: pa.Array, expected: Collection[str], hints: Sequence[str | None] = ()
) -> list[str | None]:
    """Returns each post's language, giving the `expected` ones the benefit of the doubt.

    It is None for a post with no words, and for a very short one that may be in an expected one.
    For a post with a hint, the languages that the hint names get that benefit instead.
    """
    words = words_of(raw_texts)
    sizes = pc.binary_length(words).to_numpy()
    # py3langid calibrates its scores in this way.
    scores = log_likelihoods(words) / np.sqrt(np.maximum(sizes, 1))[:, None]
    codes = [
        code if code in expected else _VARIETIES.get(code or "", code) for code in _model().codes
    ]
    is_expected = np.array([code in expected for code in codes])
    best = (scores + _MARGIN * is_expected).argmax(axis=1)
    is_unknown = (sizes == 0) | ((sizes < _MIN_BYTES) & is_expected[best])
    languages = np.array(codes, object)[best]
    languages[is_unknown] = None

    rows_by_hint = defaultdict(list)
    for row, hint in enumerate(hints):
        if hint and codes_in(hint):
            rows_by_hint[hint].append(row)
    for hint, rows in rows_by_hint.items():
        hinted = codes_in(hint)
        is_hinted = np.array([code in hinted for code in codes])
        best = (scores[rows] + _HINT_MARGIN * is_hinted).argmax(axis=1)
        # The model cannot judge a post with no words, or a language that it has never seen.
        is_believed = (sizes[rows] == 0) | any(code not in codes for code in hinted)
        identified = np.array(codes, object)[best]
        identified[is_believed] = _choose_code(hint, expected)
        languages[rows] = identified
    return languages.tolist()


def words_of(raw_texts: pa.Array) -> pa.Array:
    """Returns the start of each post, in lower case, with no link, handle, number or emoji."""
    starts = pc.utf8_slice_codeunits(raw_texts, 0, 4 * _MAX_CHARACTERS).to_pylist()
    # Arrow's own NFKC leaves accents apart from their letters.
    texts = pa.array([unicodedata.normalize("NFKC", text) for text in starts], pa.string())
    for pattern in (_NOT_WORDS, _BETWEEN_WORDS):
        texts = pc.replace_substring_regex(pc.utf8_lower(texts), pattern, " ")
    return pc.utf8_slice_codeunits(pc.utf8_trim(texts, " '’"), 0, _MAX_CHARACTERS)


def log_likelihoods(texts: pa.Array) -> np.ndarray:
    """Returns the model's [texts, classes] scores."""
    from scipy.sparse import csr_array  # It is slow to import, and most runs identify nothing.

    model, sizes = _model(), pc.binary_length(texts).to_numpy()
    content = np.frombuffer("".join(texts.to_pylist()).encode(), np.uint8)
    offsets = np.append(0, sizes.cumsum())

    # All texts take each step of the automaton together. The longest come first, so those that
    # have not yet ended are always at the front.
    starts = offsets[np.argsort(-sizes)]
    unfinished_by_step = len(texts) - np.bincount(sizes).cumsum()[:-1]
    states = np.zeros(len(texts), np.int64)
    features = np.empty(len(content), np.int32)  # The n-gram that ends at each byte.
    for step, unfinished in enumerate(unfinished_by_step):
        positions = starts[:unfinished] + step
        states = model.transitions[model.row_starts[states[:unfinished]] + content[positions]]
        features[positions] = model.features[states]

    ends = np.flatnonzero(features >= 0)
    counts = csr_array(
        (np.ones(len(ends), np.float32), features[ends], np.searchsorted(ends, offsets)),
        shape=(len(texts), len(model.weights)),
    )
    counts.sum_duplicates()
    return counts.log1p() @ model.weights + model.priors


@cached_until_release
def _model() -> _NaiveBayes:
    from py3langid.langid import MODEL_DIR, MODEL_FILE  # The trainer runs without py3langid.
    from py3langid.modelio import load_model

    weights, priors, classes, transitions, rows, features = load_model(MODEL_DIR / MODEL_FILE)
    return _NaiveBayes(
        codes=[code_of(name) for name in classes],
        priors=priors,
        weights=weights.astype(np.float32),
        transitions=np.asarray(transitions),
        row_starts=np.asarray(rows).astype(np.int64) * 256,  # A row has an entry for each byte.
        features=np.array(features, np.int32),
    )
