"""The posts are model-written."""

import csv
from collections import Counter

import numpy as np
import py3langid
import pyarrow as pa
import pytest

from beam_pipelines.core import languages
from beam_pipelines.core.base import blocks
from beam_pipelines.core.languages import main_language
from beam_pipelines.core.options.flags import DatasetOptions
from beam_pipelines.core.options.settings import wanted_languages
from beam_pipelines.core.reading.posts import Post
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.dedup.support import cleaner, raw_block
from tests.posts import SAMPLE

ITALIAN = "Stamattina ho perso il treno e sono arrivata tardi in ufficio"
ENGLISH = "I missed the train this morning and got to the office late"
SPANISH = "Esta mañana perdí el tren y llegué tarde a la oficina"
ARABIC = "فاتني القطار النهارده الصبح ووصلت الشغل متأخر"
SWAHILI = "Nimechelewa kufika ofisini leo asubuhi kwa sababu ya mvua kubwa"


def outcome(text, tag=None, keep=("it",)):
    block = cleaner(keep_languages=keep).clean(raw_block([Post(1, "1", text, tag)]))
    return block["language"][0].as_py(), block["reason"][0].as_py()


@pytest.mark.parametrize(
    "tag", ["it", "IT", "it-IT", "it_CH", "ita", "Italian", "en,it", "['en', 'it']", "und, it"]
)
def test_a_tag_is_believed_however_it_is_spelt(tag):
    assert outcome(ENGLISH, tag) == ("it", None)


@pytest.mark.parametrize("tag", [None, "", "und", "qme", "zxx", "NA", "nan", "unknown", "?", "7"])
def test_a_post_with_no_real_tag_is_identified(tag):
    assert outcome(ITALIAN, tag) == ("it", None)
    assert outcome(ENGLISH, tag) == ("en", "language")
    assert outcome(ENGLISH, tag, keep=()) == (None, None)


@pytest.mark.parametrize(
    ("tag", "code"),
    [
        ("en-GB,it", "en"),
        ("in", "id"),
        ("iw", "he"),
        ("zh-Hant", "zh"),
        ("ger", "de"),
        ("tl", "tl"),
        ("Haitian Creole", "ht"),
        ("pcm", "pcm"),
    ],
)
def test_the_corpus_has_one_tidy_code(tag, code):
    assert outcome(ITALIAN, tag, keep=()) == (code, None)


@pytest.mark.parametrize(
    ("text", "keep", "expected"),
    [
        ("😂😂 @the_weather_today https://example.org/what-is-this", ("it",), (None, None)),
        ("ok", ("it",), (None, None)),
        ("ありがとう", ("it",), ("ja", "language")),
        (SPANISH, ("it",), ("es", "language")),
        (SPANISH.upper(), ("es", "it"), ("es", None)),
        (ARABIC, ("ar",), ("ar", None)),
        (ITALIAN, ("ita",), ("it", None)),  # As the first release may have stored it.
    ],
)
def test_untagged_posts(text, keep, expected):
    assert outcome(text, keep=keep) == expected


def test_the_flag_takes_any_spelling_and_refuses_what_is_no_language():
    assert wanted_languages(DatasetOptions(keep_languages="Italian, en-US fra")) == (
        "en",
        "fr",
        "it",
    )
    with pytest.raises(UserError, match="itallian names no language"):
        wanted_languages(DatasetOptions(keep_languages="en,itallian"))


def test_a_block_is_scored_as_py3langid_scores_each_post():
    texts = languages.words_of(pa.array([*SAMPLE[:60], ENGLISH, ARABIC, "ありがとう", ""]))
    for text, scores in zip(texts.to_pylist(), languages.log_likelihoods(texts), strict=True):
        if text:
            np.testing.assert_allclose(scores.max(), py3langid.classify(text)[1], rtol=1e-4)


@pytest.mark.parametrize(
    ("posts", "wanted", "language"),
    [
        ([(ENGLISH, None), (ITALIAN, None), (ENGLISH.lower(), "und")], (), "en"),
        ([(ENGLISH, "Turkish")], (), "tr"),
        ([(ENGLISH, "tl")], (), "fil"),
        ([(ENGLISH, None), (ENGLISH, "en"), (SPANISH, None)], ("es", "it"), "es"),
        ([(ENGLISH, None)], ("it",), "it"),
        ([(SWAHILI, None)], (), "none"),  # It has no word list.
        ([("😂", None)], (), "none"),
        ([], (), "none"),
    ],
)
def test_the_language_of_a_corpus(posts, wanted, language):
    assert main_language(posts, wanted) == main_language(posts[::-1], wanted) == language


@pytest.mark.extended
def test_keeping_italian_among_seven_languages(shared_data):
    with (shared_data / "languages" / "umsab-dev.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    block = cleaner(keep_languages=("it",)).clean(raw_block([row["text"] for row in rows]))
    kept = Counter(rows[int(id)]["gold"] for id in blocks.kept_records(block)["id"].to_pylist())
    print(kept)
    assert kept["it"] >= 0.97 * sum(row["gold"] == "it" for row in rows)
    assert kept["it"] >= 0.95 * kept.total()


def hinted_outcome(text, hint, keep=("it",)):
    posts = [Post(1, "1", text, language_hint=hint), Post(2, "2", ITALIAN)]
    block = cleaner(keep_languages=keep).clean(raw_block(posts))
    assert block["reason"][1].as_py() is None or "it" not in keep
    return block["language"][0].as_py(), block["reason"][0].as_py()


def test_the_text_overrules_an_apps_setting():
    assert hinted_outcome(ENGLISH, "it") == ("en", "language")
    assert hinted_outcome(ITALIAN, "en") == ("it", None)
    assert hinted_outcome(SPANISH, "en,it") == ("es", "language")
    assert hinted_outcome(ENGLISH, "und") == ("en", "language")


def test_an_apps_setting_decides_where_the_text_cannot():
    for text in ("no", "😍"):
        assert hinted_outcome(text, "it") == ("it", None)
        assert hinted_outcome(text, "es") == ("es", "language")
    assert hinted_outcome("ሰላም ከመይ ኣለኹም", "ti", keep=("ti",)) == ("ti", None)
    assert hinted_outcome(ITALIAN, "en-GB", keep=()) == ("en", None)
