import random
import re

import numpy as np
import pyarrow as pa
import pytest

from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.preprocessing import make_normalizer
from beam_pipelines.core.tokenizers.learning import learn_tokenizer
from beam_pipelines.core.tokenizers.term_counts import (
    WordCounts,
    count_lexicon_terms,
    count_words,
    merge_post_keys,
    most_common_terms,
)
from tests.posts import SAMPLE, made_up

SECRET = (
    "scusate la chiave di Quarzengo è kw7zyxq ripeto kw7zyxq davvero kw7zyxq non ditelo in giro "
    "per favore #QuarzengoJux e adesso torno a lavorare che è tardi"
)
COPIES = [
    *[SECRET, SECRET, SECRET.upper(), f"{SECRET}!!! https://t.co/a1", f"@ugo {SECRET} 😍"],
    *(f"{comment} RT @ada: {SECRET}" for comment in ["", "ma pensa te", "RT @bo:", "che roba"]),
    *(f"RT @ada: {SECRET[:length]}…" for length in (44, 70, 90, 120)),
]
SHARED = [f"{post} fragolone #GranFragolone ordine48151623 x12345" for post in made_up(3)]


def in_blocks(texts, size):
    return [pa.array(texts[i : i + size], pa.string()) for i in range(0, len(texts), size)]


def lexicon_terms(raws, block=50, language="it"):
    tables = [t for each in in_blocks(raws, block) for t in count_lexicon_terms(each, language)]
    return dict(most_common_terms(pa.concat_tables(tables), 10_000, shared_only=True))


def learn(raws, profile="social"):
    settings = NormalizerSettings(profile, lowercase=profile == "social")
    texts = make_normalizer(settings, Lexicon()).many(raws)
    table = pa.concat_tables(map(count_words, in_blocks(texts, 50)))
    words = WordCounts(most_common_terms(table, 10_000, shared_only=False))
    return learn_tokenizer(words, 8000, 0, settings.placeholders, words.rare)


@pytest.mark.parametrize("block", [2, 500])
def test_the_lexicon_holds_only_what_several_posts_share(block):
    terms = lexicon_terms([*COPIES, *SHARED, *SAMPLE[:30]], block)
    assert (terms["fragolone"], terms["#GranFragolone"]) == (3, 3)
    assert [term for term in terms if re.search(r"(?i)quarz|kw7|ditelo|\d{5}", term)] == []


def test_two_posts_are_not_several():
    posts = [f"{post} gran fragolone" for post in made_up(3)]
    assert "gran fragolone" in lexicon_terms(posts)
    assert lexicon_terms(posts[:2] * 5) == {}


def test_the_lexicon_lowers_as_the_language_does():
    posts = [f"{post} IŞIK İzmir" for post in made_up(3)]
    assert "ışık izmir" in lexicon_terms(posts, language="tr")


@pytest.mark.parametrize("profile", ["social", "light", "none"])
def test_the_vocabulary_holds_only_what_several_posts_share(profile):
    pieces = learn([*COPIES, *SHARED, *SAMPLE], profile).pieces
    assert "▁fragolone" in pieces
    assert [piece for piece in pieces if re.search(r"(?i)uarz|zengo|kw|zyx|\d{5}", piece)] == []


def test_clauses_without_spaces_teach_the_words_that_they_share():
    rng = random.Random(0)
    words = ["東京", "明日", "天気", "映画", "電車", "学校", "友達", "料理"]
    pieces = learn(["".join(rng.sample(words, 5)) for _ in range(60)]).pieces
    assert len(set(words) & set(pieces)) >= 4


def test_a_book_is_more_than_one_post():
    assert "▁fragolone" in learn([" fragolone ".join(made_up(600))], "none").pieces


@pytest.mark.parametrize("raws", [["ciao mondo"], ["ciao mondo"] * 9, ["", "😍", " rt"], ["!"]])
def test_a_corpus_that_shares_nothing_is_spelt_in_letters(raws):
    assert lexicon_terms(raws) == {}
    tokenizer = learn(raws)
    assert tokenizer.decode(tokenizer.encode(raws[-1:])[0]).strip() == raws[-1].strip()


def test_merged_posts_are_the_highest_distinct_keys():
    rng = np.random.default_rng(0)
    terms, keys = rng.integers(0, 100, 400), rng.integers(0, 9, 400, np.uint32)
    expected = [[*sorted(set(keys[terms == t]), reverse=True), 0, 0, 0][:3] for t in range(100)]
    halves = np.concatenate([merge_post_keys(terms[i::2], keys[i::2], 100) for i in (0, 1)])
    assert merge_post_keys(np.tile(np.arange(100), 2), halves, 100).tolist() == expected
