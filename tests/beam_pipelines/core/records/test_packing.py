from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.records.packing import cuts_to_fit, masked_rows, pack
from beam_pipelines.core.records.schema import RecordSettings, SpecialIds

PAD, START, END, MASK, STOP = 0, 2, 3, 4, 6
IDS = np.arange(1000)
# Even ids start a word, and STOP ends a sentence.
VOCABULARY = SimpleNamespace(
    special=SpecialIds(PAD, START, END, MASK, unknown=1),
    ordinary_ids=IDS[5:],
    word_starts=IDS % 2 == 0,
    sentence_ends=IDS == STOP,
)
SMALL = RecordSettings(max_seq_length=16, max_predictions_per_seq=3)

some_posts = st.lists(
    st.lists(st.integers(5, 999), min_size=1, max_size=13), min_size=1, max_size=30
)


def lay_out(posts, settings):
    """The features of all rows, and "clean": the ids with the masked ones written back."""
    batches = list(
        masked_rows(Sequences.from_lists(posts), settings, VOCABULARY, np.random.default_rng(0))
    )
    rows = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    row, slot = np.nonzero(rows["masked_lm_weights"])
    rows["clean"] = rows["input_ids"].copy()
    rows["clean"][row, rows["masked_lm_positions"][row, slot]] = rows["masked_lm_ids"][row, slot]
    return rows


def is_made_of(ids, posts):
    openers = {len(post) for post in posts if ids[: len(post)] == post}
    return not ids or any(is_made_of(ids[length:], posts) for length in openers)


def random_posts(count):
    rng = np.random.default_rng(1)
    return [rng.integers(7, 1000, rng.integers(5, 70)).tolist() for _ in range(count)]


@given(some_posts, st.booleans())
def test_packed_rows_hold_every_post_whole_and_have_targets(posts, whole_words):
    rows = lay_out(posts, replace(SMALL, whole_word_mask=whole_words))
    found = [
        ids[numbers == number].tolist()
        for ids, numbers in zip(rows["clean"], rows["sequence_ids"], strict=True)
        for number in range(1, numbers.max() + 1)
    ]
    assert sorted(found) == sorted([START, *post, END] for post in posts)
    assert ((rows["clean"] != PAD) == rows["input_mask"]).all()
    assert (rows["masked_lm_weights"].sum(axis=1) >= 1).all()
    assert (rows["masked_lm_ids"][rows["masked_lm_weights"] > 0] > MASK).all()


@given(some_posts)
def test_pairs_lose_nothing_and_a_true_pair_is_whole_posts(posts):
    rows = lay_out(posts, replace(SMALL, layout="pairs"))
    assert Counter(rows["clean"][rows["clean"] > MASK].tolist()) == Counter(
        np.concatenate(posts).tolist()
    )
    for ids, segments, foreign in zip(
        rows["clean"], rows["segment_ids"], rows["next_sentence_labels"], strict=True
    ):
        first_end, last_end = np.flatnonzero(ids == END)
        assert np.flatnonzero(segments).tolist() == list(range(first_end + 1, last_end + 1))
        assert foreign[0] or is_made_of(ids[ids > MASK].tolist(), posts)


def test_pairs_are_full_half_foreign_and_cut_inside_a_post():
    posts = [[*post[1:], 8] for post in random_posts(8000) if 8 not in post]  # 8 ends a post.
    rows = lay_out(posts, RecordSettings(layout="pairs"))
    assert rows["input_mask"].mean() > 0.97
    assert rows["next_sentence_labels"].mean() == pytest.approx(0.5, abs=0.04)
    a_ends = (rows["clean"] == END).argmax(axis=1) - 1
    assert (rows["clean"][np.arange(len(a_ends)), a_ends] != 8).all()


def test_a_pair_is_cut_between_sentences():
    rows = lay_out([[10, 12, 13, STOP, 14, 16]], replace(SMALL, layout="pairs"))
    assert rows["clean"][0, :9].tolist() == [START, 10, 12, 13, STOP, END, 14, 16, END]


@pytest.mark.parametrize("whole_words", [False, True])
def test_masks_are_15_percent_and_80_10_10(whole_words):
    rows = lay_out(random_posts(8000), RecordSettings(whole_word_mask=whole_words))
    row, slot = np.nonzero(rows["masked_lm_weights"])
    shown = rows["input_ids"][row, rows["masked_lm_positions"][row, slot]]
    assert len(row) / (rows["clean"] > MASK).sum() == pytest.approx(0.15, abs=0.004)
    assert (shown == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == rows["masked_lm_ids"][row, slot]).mean() == pytest.approx(0.1, abs=0.01)
    assert rows["input_mask"].mean() > 0.97


def test_whole_words_are_masked_together():
    rows = lay_out(random_posts(300), RecordSettings(whole_word_mask=True))
    row, slot = np.nonzero(rows["masked_lm_weights"])
    chosen = np.zeros(rows["clean"].shape, bool)
    chosen[row, rows["masked_lm_positions"][row, slot]] = True
    ids = rows["clean"]
    continues = (ids[:, 1:] % 2 == 1) & (ids[:, 1:] > MASK) & (ids[:, :-1] > MASK)
    assert (chosen[:, 1:] == chosen[:, :-1])[continues].all()


def test_a_one_word_post_has_a_target():
    assert lay_out([[8]], SMALL)["masked_lm_ids"].tolist() == [[8, 0, 0]]


@given(st.lists(st.integers(1, 20), min_size=1))
def test_no_row_overflows(lengths):
    assert np.bincount(pack(np.array(lengths), 20), lengths).max() <= 20


@given(st.lists(st.sampled_from([STOP, 8, 9]), max_size=80), st.integers(5, 12))
def test_every_part_of_a_long_text_fits(ids, room):
    parts = np.split(np.array(ids, int), cuts_to_fit(np.array(ids, int), room, VOCABULARY))
    assert all(min(1, len(ids)) <= len(part) <= room for part in parts)


def test_a_long_text_is_cut_at_a_sentence_or_else_a_word():
    ids = np.array([8, 8, 8, 8, STOP, 8, 8, 9, 8, 8, 9, 9, 9, 8])
    assert cuts_to_fit(ids, 7, VOCABULARY).tolist() == [5, 9]
