"""Languages: a tag's ISO 639 code, the language of an untagged post, and that of a corpus."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import langcodes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from langcodes.registry_parser import parse_registry

from beam_pipelines.core.base.processes import cached_until_release

# What platforms and tables write for no language. Twitter's qme, qht and the like are private use.
_NO_LANGUAGE = re.compile("und|mis|mul|zxx|art|q[a-t][a-z]|nan?|nil|unk")
_USUAL_CODES = {"fil": "tl", "nb": "no"}
_OTHER_NAMES = {"greek": "el", "farsi": "fa", "filipino": "tl", "mandarin": "zh"}

# An expected language wins unless another is e^MARGIN times as likely. See docs/dedup.md.
MARGIN = 1.0
FEWEST_BYTES = 16  # About three words. Below that the model's first choice is a guess.

_MOST_CHARACTERS = 300
_NO_WORDS = r"https?:\S*|\bhttp\b|www\.\S+|\S*@\S+|\brt\b|&\w+;|\$[a-z]+"
_BETWEEN_WORDS = r"(?:[^\pL\pM'’]|\x{fe0f})+"
# The model tells these apart, and the platforms do not.
_VARIETIES = {"ary": "ar", "arz": "ar", "wuu": "zh", "yue": "zh", "uzs": "uz"}
_VARIETIES |= {"grc": "el", "hbo": "he"}


SAMPLE_POSTS = 4000  # Enough to tell the language of a corpus.


@functools.lru_cache(maxsize=4096)
def codes_in(tags: str) -> tuple[str, ...]:
    """For one tag or a list, such as `it-IT`, `ita`, `Italian`, `en,it` or `['en', 'it']`."""
    found = (code_of(tag.strip(" []'\"")) for tag in re.split("[,;|]", tags[:1000]))
    return tuple(dict.fromkeys(filter(None, found)))


def code_of(tag: str) -> str | None:
    """Two letters where the language has them. None for what names no language."""
    name = _without_remark(tag)
    language = re.sub(r"[-_]\S*$", "", name)
    if not (re.fullmatch("[a-z]{2,3}", language) and langcodes.tag_is_valid(language)):
        return _names().get(name)
    if _NO_LANGUAGE.fullmatch(language):
        return None
    code = langcodes.standardize_tag(language, macro=True).partition("-")[0]
    return _USUAL_CODES.get(code, code)


@functools.cache
def _names() -> dict[str, str | None]:
    entries = (each for each in parse_registry() if each["Type"] == "language")
    names = {
        _without_remark(name): code_of(entry["Subtag"])
        for entry in entries
        if len(entry["Subtag"]) == 2
        for name in entry["Description"]
    }
    return names | _OTHER_NAMES


def _without_remark(name: str) -> str:
    return name.partition("(")[0].strip().lower()


class _Model(NamedTuple):
    """Naive Bayes on byte n-grams, which an automaton finds."""

    codes: list[str | None]  # [classes]
    priors: np.ndarray  # [classes]
    weights: np.ndarray  # [features, classes]
    moves: np.ndarray  # The next state, at a state's row plus a byte.
    rows: np.ndarray  # [states]
    features: np.ndarray  # [states]; -1 where no n-gram ends.


def identify(raws: pa.Array, expected: Collection[str]) -> list[str | None]:
    """Each raw post's language. None if it is too short to tell, and may be an expected one."""
    words, model = words_of(raws), _model()
    sizes = pc.binary_length(words).to_numpy()
    likelihoods = scores(words) / np.sqrt(np.maximum(sizes, 1))[:, None]  # As py3langid calibrates.
    codes = [each if each in expected else _VARIETIES.get(each or "", each) for each in model.codes]
    is_expected = np.array([code in expected for code in codes])
    best = (likelihoods + MARGIN * is_expected).argmax(axis=1)
    is_unknown = (sizes == 0) | (sizes < FEWEST_BYTES) & is_expected[best]
    found = np.array(codes, object)[best]
    found[is_unknown] = None
    return found.tolist()


def words_of(raws: pa.Array) -> pa.Array:
    """The start of each post, in lower case, with no link, handle, number or emoji."""
    starts = pc.utf8_slice_codeunits(raws, 0, 4 * _MOST_CHARACTERS).to_pylist()
    # Arrow's own NFKC leaves accents apart from their letters.
    texts = pa.array([unicodedata.normalize("NFKC", text) for text in starts], pa.string())
    for pattern in (_NO_WORDS, _BETWEEN_WORDS):
        texts = pc.replace_substring_regex(pc.utf8_lower(texts), pattern, " ")
    return pc.utf8_slice_codeunits(pc.utf8_trim(texts, " '’"), 0, _MOST_CHARACTERS)


def scores(texts: pa.Array) -> np.ndarray:
    """[texts, classes]: log-likelihoods. All texts take each step of the automaton together."""
    from scipy.sparse import csr_array  # It is slow to import, and most runs identify nothing.

    model, sizes = _model(), pc.binary_length(texts).to_numpy()
    content = np.frombuffer("".join(texts.to_pylist()).encode(), np.uint8)
    offsets = np.append(0, sizes.cumsum())
    longest_first = np.argsort(-sizes)
    starts, states = offsets[longest_first], np.zeros(len(texts), np.int64)
    features = np.empty(len(content), np.int32)
    for step, unfinished in enumerate(len(texts) - np.bincount(sizes).cumsum()[:-1]):
        places = starts[:unfinished] + step
        states = model.moves[model.rows[states[:unfinished]] + content[places]]
        features[places] = model.features[states]
    found = np.flatnonzero(features >= 0)
    counts = csr_array(
        (np.ones(len(found), np.float32), features[found], np.searchsorted(found, offsets)),
        shape=(len(texts), len(model.weights)),
    )
    counts.sum_duplicates()
    return counts.log1p() @ model.weights + model.priors


@cached_until_release
def _model() -> _Model:
    from py3langid.langid import MODEL_DIR, MODEL_FILE  # The trainer runs without it.
    from py3langid.modelio import load_model

    weights, priors, classes, moves, rows, features = load_model(MODEL_DIR / MODEL_FILE)
    return _Model(
        [code_of(name) for name in classes],
        priors,
        weights.astype(np.float32),
        np.asarray(moves),
        np.asarray(rows).astype(np.int64) << 8,
        np.array(features, np.int32),
    )


def languages_of(block: pa.Table, wanted: Collection[str]) -> pa.Array:
    """A code for each record of a raw block. If some are `wanted`, the untagged are identified."""
    tags = block["language"].unique().drop_null()
    codes = pa.array([_one_of(each, wanted) for each in tags.to_pylist()], pa.string())
    languages = codes.take(pc.index_in(block["language"], tags)).combine_chunks()
    untagged = pc.and_(block["reason"].is_null(), languages.is_null()).combine_chunks()
    if not (wanted and untagged.true_count):
        return languages
    found = identify(block["raw"].filter(untagged).combine_chunks(), wanted)
    return pc.replace_with_mask(languages, untagged, pa.array(found, pa.string()))


def main_language(posts: Sequence[Sequence[str | None]], wanted: Collection[str] = ()) -> str:
    """What --language should be for a sample of (raw text, tags), and for --keep_languages.

    It is the commonest language, or `none` if that has no word list.
    """
    import wordfreq

    listed = {code: name for name in wordfreq.available_languages() for code in codes_in(name)}
    if len(wanted) == 1:
        return listed.get(min(wanted), "none")
    codes = [_one_of(tags or "", wanted) for _, tags in posts]
    if len(untagged := np.flatnonzero([code is None for code in codes])):
        raws = pa.array([raw for raw, _ in posts], pa.string()).take(untagged)
        codes += identify(raws, wanted or listed)
    votes = Counter(code for code in codes if code and (code in wanted or not wanted))
    return listed.get(max(sorted(votes), key=votes.__getitem__, default=""), "none")


def _one_of(tags: str, wanted: Collection[str]) -> str | None:
    codes = codes_in(tags)
    return next((code for code in codes if code in wanted), codes[0] if codes else None)
