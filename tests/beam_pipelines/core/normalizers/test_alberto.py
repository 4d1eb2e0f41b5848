"""The alberto profile against real ekphrasis."""

from random import Random

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_pipelines.core.base.blocks import split_words
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.normalizers.words import BatchCache, limiting_word_caches
from beam_pipelines.core.preprocessing import make_normalizer
from benchmarks.harness import read_posts
from benchmarks.recipe import ekphrasis_normalizer
from tests.posts import SAMPLE

# Bits of everything that the recipe's patterns, and our guards before them, care about.
FRAGMENTS = [
    *"#@.,:;-_/()<>^'*$€%&+=|\\!? \n\u00a0",
    *["  ", "1", "12", "333", "2026", "٣", "am", "p.m.", "jan", "may", "september", "th"],
    *["http://", "www.", "a.it", "&amp;", "&lt;", "&#32;", "&#77;ay", "&#49;", "&nbsp;"],
    *["la", "buona", "scuola", "a", "roma", "x", "o", "d", "m", "v", "ooo", "È", "İ", "ü"],
    *["<hashtag>", "<allcaps>", "😂", "❤", "♥", "سلام", "你", "𝐀"],
]
TAG_PARTS = [*"aqé1_", "la", "buona", "scuola", "buongiorno", "roma", "precipitevolissimevolmente"]


@pytest.fixture(scope="module")
def both(lexicon, tmp_path_factory):
    folder = tmp_path_factory.mktemp("counts")
    for name, content in lexicon.files.items():
        (folder / name).write_bytes(content)
    return make_normalizer(NormalizerSettings("alberto"), lexicon), ekphrasis_normalizer(folder)


def in_a_batch(normalizer, texts):
    """A few texts would be taken one by one."""
    return normalizer.many(texts + [""] * 100)[: len(texts)]


def test_equals_ekphrasis_on_the_sample(both):
    ours, ekphrasis = both
    assert ours.many(SAMPLE) == list(map(ekphrasis, SAMPLE))


@settings(max_examples=600)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join))
def test_equals_ekphrasis_on_odd_text(both, text):
    ours, ekphrasis = both
    assert [ours(text)] == in_a_batch(ours, [text]) == [ekphrasis(text)]


@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), max_size=20))
def test_posts_rewritten_together_come_out_as_each_alone(both, texts):
    ours, ekphrasis = both
    assert in_a_batch(ours, texts) == list(map(ekphrasis, texts))


@pytest.mark.parametrize(
    "space", [*filter(str.isspace, map(chr, range(0x3001))), "\ud83d", "\u200b"]
)
def test_tokens_that_span_white_space(both, space):
    ours, ekphrasis = both
    texts = ["at 10:30 pm ok", "5 jan", "jan ٣", "a 333 333 ٣٣٣٣", "ciao (o o)", "^ ^", "x x"]
    texts = [text.replace(" ", space * count) for text in texts for count in (1, 2)]
    assert in_a_batch(ours, texts) == list(map(ekphrasis, texts))


@given(st.lists(st.lists(st.sampled_from(TAG_PARTS), min_size=1, max_size=15).map("".join)))
def test_hashtags_split_together_are_split_as_ekphrasis_splits_each(both, tags):
    ours, ekphrasis = both
    texts = [f"#{tag}" for tag in tags]
    assert ours.many(texts) == list(map(ekphrasis, texts))


# What decides whether a word needs the tokenizer, and whether a post can be cut into words.
NEAR_FACES = [*":=|%$;()[]/-‑'\",.!?osxpbcdvm_é×♥😂ℹ²", "ab", "abc", "www", "ooo", "ééé", "سلام"]
NEAR_TANGLES = [
    *"  \n\x1c\u2003(),'o;^&#",
    *[
        "&amp;",
        "&lt;",
        "&quot;",
        "amp;",
        "5",
        "333",
        "4444",
        ":30",
        "pm",
        "a.m.",
        "mar",
        "ket",
        "%",
    ],
]


@pytest.mark.parametrize(("parts", "most"), [(NEAR_FACES, 6), (NEAR_TANGLES, 9)])
def test_short_cuts_are_taken_only_where_they_change_nothing(both, parts, most):
    ours, ekphrasis = both
    random = Random(0)
    texts = ["".join(random.choices(parts, k=random.randint(1, most))) for _ in range(3000)]
    assert [t for t, own in zip(texts, ours.many(texts), strict=True) if own != ekphrasis(t)] == []


def test_the_last_word_does_not_depend_on_the_bytes_after_it():
    buffers = [None, pa.array([0, 5], pa.int32()).buffers()[1], pa.py_buffer(b"anni \x80")]
    texts = pa.Array.from_buffers(pa.string(), 1, buffers)
    assert split_words(texts).to_pylist() == [["anni"]]


def test_a_batch_survives_another_thread_forgetting_its_words():
    def rewrite(words):
        if "new" in words:
            with limiting_word_caches(0):
                cache(["other"])
        return map(str.upper, words)

    cache = BatchCache(rewrite)
    assert cache(["old"]) == ["OLD"]
    assert cache(["old", "new"]) == ["OLD", "NEW"]


@pytest.mark.extended
def test_equals_ekphrasis_on_real_posts(both, shared_data):
    ours, ekphrasis = both
    texts = [post["text"] for post in read_posts(shared_data / "tweets", every=50)]
    assert ours.many(texts) == list(map(ekphrasis, texts))
