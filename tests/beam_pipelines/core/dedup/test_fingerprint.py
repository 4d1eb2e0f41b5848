from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.dedup import rule
from beam_pipelines.core.dedup.fingerprint import fingerprint, lsh_bands
from beam_pipelines.core.dedup.terms import terms_of
from tests.posts import made_up


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("ciao a tutti", "RT @ada: Ciao a tutti!", True),
        ("@ada ciao https://example.org/1", "@bea @cla ciao https://example.org/2", True),
        ("@ada https://example.org/1", "https://example.org/2", True),
        ("مساء النور يا جيران", "مســاء النـــور ــ يا جيــران", True),
        ("ciao a tutti", "a tutti ciao", False),
        ("ciao 😂", "ciao 😡", False),
        ("ciao :)", "ciao :(", False),
        ("!!!", "???", False),
    ],
)
def test_exact_duplicates(social, one, other, same):
    keys = fingerprint([social(one), social(other)])["key"].to_pylist()
    assert (keys[0] == keys[1]) == same


def test_stored_hashes_never_change():
    stored = fingerprint(["uno due tre quattro cinque sei sette otto 😂"])
    assert (stored["key"].to_pylist(), stored["shingles"][0].as_py()) == (
        [15768861706388707914],
        [2104436, 44866532, 922322054, 1189549641, 2443739443, 3660745522, 3923967867],
    )


def test_short_posts_get_no_shingles():
    texts = ["rt <user> : a b c d e f g 😂 <url>", "a b c d e f g h", ""]
    assert terms_of(texts).word_counts.tolist() == [7, 8, 0]
    assert list(map(len, fingerprint(texts)["shingles"])) == [0, 7, 0]


words = st.lists(st.sampled_from("abc"), min_size=8, max_size=14)


@given(words, words)
def test_similarity_is_jaccard_on_word_bigrams(one, other):
    posts = fingerprint([" ".join(one), " ".join(other)])
    posts = rule.with_ranks(posts, rule.Priority.ORIGINAL, np.zeros(2, np.uint64))
    ours, theirs = set(pairwise(one)), set(pairwise(other))
    expected = len(ours & theirs) / len(ours | theirs) >= 0.7
    pair = rule.Pairs(np.array([0]), np.array([1]))
    assert rule.is_near_duplicate(posts, posts, pair).tolist() == [expected]


def test_similar_posts_share_a_band_and_others_do_not():
    posts = made_up(1000, shortest=16, longest=16)
    edited = [f"{post} proprio così davvero" for post in posts]  # 15 of 18 bigrams: 0.83.
    ours, theirs = (lsh_bands(fingerprint(texts))[1][:, 2:] for texts in (posts, edited))
    assert (ours == theirs).any(axis=1).mean() > 0.998
    assert (ours == np.roll(theirs, 1, axis=0)).any(axis=1).mean() < 0.002
