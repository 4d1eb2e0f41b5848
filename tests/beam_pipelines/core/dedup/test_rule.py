"""What a copy is and which one stays, in prepare and in the stream. The posts are model-written."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dedup import fingerprint, rule
from beam_pipelines.core.reading.posts import Post
from tests.beam_pipelines.core.dataset import support
from tests.beam_pipelines.core.dedup.support import (
    by_prepare,
    by_stream,
    cleaner,
    drops,
    raw_block,
    stored,
)
from tests.posts import made_up

LONG = "ieri sera la banda del paese ha suonato per tre ore sotto i portici del municipio"
LONGER = (
    f"{LONG} e nessuno voleva tornare a casa, nemmeno quando ha cominciato a piovere forte e il "
    "sindaco ha fatto portare gli ombrelloni del bar per riparare almeno gli ottoni e la grancassa"
)
CHINESE = "周末和朋友去山上看日出虽然早上很冷但是风景真的非常漂亮下次还想再去一次"
JAPANESE = "昨日の夜は友達と川沿いを散歩してから小さな屋台でラーメンを食べました"
THAI = "เมื่อเช้าฝนตกหนักมากจนรถติดทั้งเมืองฉันเลยไปถึงที่ทำงานสายเกือบสองชั่วโมง"


def cut(text, end="…", at=140):
    return f"RT @banda_prova: {text}"[: at - len(end)] + end


@pytest.fixture(params=[by_prepare, by_stream])
def deduplicate(request):
    return request.param


@pytest.mark.parametrize(
    ("one", "other", "reason"),
    [
        ("evviva il mare ❤", "evviva il mare ❤\ufe0f", "duplicate"),
        ("oggi piove", "𝗼𝗴𝗴𝗶 ｐｉｏｖｅ", "duplicate"),
        ("che luna pic.x.com/aaa111", "che lunahttps://example.org/b", "duplicate"),
        ("sono le 5", "sono le 6", "duplicate"),
        ("leggi qui --> https://example.org", "Leggi qui: https://example.org", "duplicate"),
        (CHINESE, f"{CHINESE}呀", "near_duplicate"),
        (JAPANESE, f"{JAPANESE}ね", "near_duplicate"),
        (THAI, f"โอ๊ย{THAI}", "near_duplicate"),
        (f"{LONG} 😍", f"{LONG} 😍😍🎺", "near_duplicate"),
        (LONG, f"{LONG} 😍", "near_duplicate"),
        ("@ada今天天气真的很好", "@ada今天天气真的不好", None),
        (CHINESE, JAPANESE, None),
        ("$ENI +3%", "$ENI -3%", None),
        (f"{LONG} +3%", f"{LONG} -3%", None),
        (f"{LONG} 3%", f"{LONG} -3%", None),
        (f"{LONG} +3% oggi", f"{LONG} -3%", None),
        ("+++ Strada chiusa +++", "strada chiusa", "duplicate"),
        ("amo il C++", "amo il C", None),
        ("x = y", "x ≠ y", None),
        ("pizza > sushi", "pizza < sushi", None),
        (f"{LONG} 😍", f"{LONG} 🤮", None),
        (f"{LONG} :)", f"{LONG} :(", None),
        (LONG, LONGER, None),  # Only a cut makes a part a copy.
        (f"{LONG}...", LONGER, None),
    ],
)
def test_what_is_a_copy(deduplicate, one, other, reason):
    found = drops(deduplicate(cleaner(), [one, other])).values()
    assert [each for each, _ in found] == [reason] * bool(reason)
    later = drops(deduplicate(cleaner(), ["altro", other], stored(cleaner(), [one])))
    assert later == ({"1": (reason, "0")} if reason else {})


@pytest.mark.parametrize("profile", ["light", "none"])
def test_numbers_count_where_they_stay_in_the_text(deduplicate, profile):
    posts = ["Finita 2 a 1", "Finita 1 a 2", f"{LONG} nel 1998", f"{LONG} nel 2004"]
    posts += ["RT @ada77: finita 2 a 1 https://example.org/99", f"{LONG} nel 1998, 2 volte"]
    found = drops(deduplicate(cleaner(profile), posts))
    assert found.pop("4") == ("duplicate", "0")
    assert found in ({"5": ("near_duplicate", "2")}, {"2": ("near_duplicate", "5")})


def test_turkish_capitals(deduplicate):
    posts = ["IŞIKLAR İÇİN", "ışıklar için"]
    assert drops(deduplicate(cleaner(language="tr"), posts)) == {"1": ("duplicate", "0")}


def test_long_thai_texts_do_not_resemble_each_other_by_their_letters(deduplicate):
    chance = random.Random(0)
    words = ["".join(chance.choices(THAI, k=4)) for _ in range(2000)]
    assert not drops(deduplicate(cleaner(), ["".join(chance.choices(words, k=2000)) for _ in "ab"]))


@pytest.mark.parametrize(
    "copy",
    [
        "RT @ada: {}",
        "rt@ada {}",
        "MT @ada: {}",
        "RT ada: {}",
        "“@ada: {}”",
        "Vero! RT @ada {}",
        "{} via @ada",
        cut(LONGER),
        cut(LONGER, " ..."),
        cut(LONGER, "… https://example.org/1"),
        LONGER[:120] + "…",
    ],
)
def test_the_original_stays_even_if_it_is_dated_later(deduplicate, copy):
    posts = [Post(1, "1", copy.format(LONGER), created_at=5), Post(2, "2", LONGER, created_at=9)]
    assert [(id, of) for id, (_, of) in drops(deduplicate(cleaner(), posts)).items()] == [
        ("1", "2")
    ]


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ({"text": f"{LONG} via @ada"}, {"text": f"RT @bea: {LONG} via @ada", "created_at": 1}),
        ({"text": f"RT @ada: {LONGER}"}, {"text": cut(LONGER), "created_at": 1}),
        ({"text": CHINESE * 2 + JAPANESE * 3}, {"text": cut(CHINESE * 2 + JAPANESE * 3, at=80)}),
        ({}, {"repost_of": "7", "created_at": 1}),
        ({"created_at": -1}, {"created_at": 1}),
        ({"created_at": 1, "text": f"{LONG} eh"}, {"created_at": 2}),
        ({"created_at": 1}, {"created_at": 2, "text": f"{LONG} eh"}),
        ({"created_at": 2**57}, {}),
        ({"id": "9"}, {"id": "10"}),
        ({"id": None, "author": "ada"}, {"id": None, "author": "bea"}),
    ],
)
def test_which_copy_stays_in_either_order(deduplicate, better, worse):
    posts = [{"id": "b", "text": LONG, "author": "ada"} | better]
    posts += [{"id": "a", "text": LONG, "author": "bea"} | worse]
    for order in (posts, posts[::-1]):
        block = deduplicate(cleaner(), [Post(n, **post) for n, post in enumerate(order)])
        assert blocks.kept_records(block)["author"].to_pylist() == ["ada"]


def test_a_rank_has_the_documented_bits():
    posts = fingerprint.fingerprint(["uno", "rt <user> : due …"])
    priorities = np.array([rule.Priority.ORIGINAL, rule.Priority.RETWEET])
    hashes = np.array([0, 2**64 - 1], np.uint64)
    created_at = pa.chunked_array([[5, None]], pa.int64())
    dated, undated = rule.with_ranks(posts, priorities, hashes, created_at)["rank"].to_pylist()
    assert f"{dated:064b}" == "010" + "0" + "0" + f"{2**58 + 5:059b}"
    assert f"{undated:064b}" == "100" + "1" + "1" + "1" * 59


def test_what_the_dataset_holds_comes_first(deduplicate):
    held = stored(cleaner(), [cut(LONGER), "RT @ada: evviva"])
    found = drops(deduplicate(cleaner(), ["evviva", LONGER], held))
    assert found == {"0": ("duplicate", "1"), "1": ("near_duplicate", "0")}


@pytest.mark.parametrize("dedup", ["near", "exact", "none"])
def test_nothing_lets_a_test_post_slip_by(deduplicate, dedup):
    tests = [LONGER, "$ENI +3%", f"{CHINESE} 😍", "RT @ada: so what", cut(made_up(1, 0, 60, 60)[0])]
    strict = cleaner(dedup=dedup, min_words=99, keep_languages=("fi",), drop_retweets=True)
    posts = [cut(LONGER), "$ENI -3%", f"{CHINESE} 🤮", "so what", made_up(1, 0, 60, 60)[0], "altro"]
    found = drops(
        deduplicate(cleaner(dedup=dedup), posts, stored(strict, tests, True), excluded=True)
    )
    assert found == {str(n): ("excluded", str(n)) for n in range(5)}


def test_a_test_set_of_the_first_release_still_excludes(deduplicate):
    old = {  # As that release stored "uno due tre quattro cinque sei sette otto 😂".
        "id": ["test:1"],
        "key": pa.array([15768861706388707914], pa.uint64()),
        "shingles": pa.array(
            [[2104436, 44866532, 922322054, 1189549641, 2443739443, 3660745522, 3923967867]],
            pa.large_list(pa.uint32()),
        ),
    }
    posts = [f"uno due tre quattro cinque sei sette otto {end}" for end in ("😂 +", "nove")]
    found = drops(deduplicate(cleaner(), [*posts, LONG], pa.table(old), excluded=True))
    assert found == dict.fromkeys("01", ("excluded", "test:1"))


def test_fingerprints_of_an_older_rule_are_made_again(tmp_path, monkeypatch):
    folder, original = Folder(str(tmp_path)), support.text(1, words=60)
    with monkeypatch.context() as older:
        older.setattr(fingerprint, "RULE_VERSION", 1)
        older.setattr(
            fingerprint, "to_store", lambda table: table.select(["id", "key", "shingles"])
        )
        support.start(folder, [support.post(1, text=original), *range(2, 9)])
    (before,) = Dataset.read(folder).shards("fingerprints")
    assert "opening" not in pq.read_schema(tmp_path / before.path).names

    (counts,) = support.stream(support.opened(folder), [support.post(9, text=cut(original))])
    assert counts.dropped == {"near_duplicate": 1}
    assert not (tmp_path / before.path).exists()


def test_drop_retweets():
    posts = ["RT @ada: ciao", "“@ada: ciao”", Post(3, "2", "ciao", repost_of="7")]
    posts += ["RT se ti piace", "Vero! RT @ada: ciao", "@ada ciao", "好 rt @ada"]
    for profile in ("social", "light", "none"):
        found = drops(cleaner(profile, drop_retweets=True).clean(raw_block(posts)))
        assert found == dict.fromkeys("012", ("retweet", None))
    assert not drops(cleaner().clean(raw_block(posts)))


def test_words_are_counted_in_scripts_without_spaces():
    block = raw_block([CHINESE, THAI, "你好", "@ada ok 😂"])
    assert list(drops(cleaner(min_words=3).clean(block))) == ["2", "3"]


_FORMS = ["{}", "{}!", "{} eh", "eh {} 😂", "{} 🤮", "RT @ada: {}", "{} +1", "{} via @ada"]


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from(["near", "exact", "none"]))
def test_prepare_and_stream_agree_whatever_the_order(seed, dedup):
    chance, texts, posts = random.Random(seed), made_up(6, seed, 5, 40), []
    for number in range(40):
        text = chance.choice(_FORMS).format(chance.choice(texts))
        text, time = chance.choice([text, text, cut(text)]), chance.choice([None, 1, 2])
        posts.append(Post(number, str(number), text, created_at=time))
    chosen = cleaner(dedup=dedup)
    expected = drops(by_stream(chosen, posts))
    assert bool(expected) == (dedup != "none")
    chance.shuffle(posts)
    assert drops(by_stream(chosen, posts)) == drops(by_prepare(chosen, posts)) == expected
