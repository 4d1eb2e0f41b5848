import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.records import masking as numpy_masking
from beam_pipelines.core.records.schema import RecordSettings
from tests.trainer.toys import PIECES, TOKENIZER
from trainer.tasks.masking import mask, unmask
from trainer.training.objective import RowNoise

PADDING, START, END, MASK = 0, 2, 3, 4
LENGTH = 48


def as_rows(posts):
    ids = np.zeros((len(posts), LENGTH), np.int32)
    for row, post in zip(ids, posts, strict=True):
        row[: len(post) + 2] = [START, *post, END]
    return ids


def fresh(ids, settings, first_row=0, seed=1):
    noise = RowNoise(seed, tf.constant(first_row, tf.int64), len(ids))
    masked = mask(tf.constant(ids), settings, TOKENIZER, noise)
    return {name: tensor.numpy() for name, tensor in masked.items()}


def targets(masked):
    chosen = np.zeros(masked["input_ids"].shape, bool)
    row, slot = np.nonzero(masked["masked_lm_weights"])
    chosen[row, masked["masked_lm_positions"][row, slot]] = True
    return chosen


def statistics(masked, ids):
    chosen = targets(masked)
    shown, original = masked["input_ids"][chosen], ids[chosen]
    replaced = shown[(shown != MASK) & (shown != original)]
    assert set(replaced) == set(TOKENIZER.ordinary_ids)
    return {
        "share": chosen.sum() / (ids > END).sum(),
        "masked": (shown == MASK).mean(),
        "left": (shown == original).mean(),
        "continuations": (~TOKENIZER.word_starts[original]).mean(),
        "place": np.nonzero(chosen)[1].mean() / LENGTH,
    }


@pytest.mark.parametrize("whole_words", [False, True])
def test_both_maskings_have_the_same_statistics(whole_words):
    random = np.random.default_rng(0)
    pieces = [*TOKENIZER.ordinary_ids, *[len(PIECES) - 1] * 8]
    ids = as_rows([random.choice(pieces, size) for size in random.integers(1, 47, 10_000)])
    settings = RecordSettings(max_predictions_per_seq=6, whole_word_mask=whole_words)
    ours, theirs = fresh(ids, settings), numpy_masking.mask(ids, settings, TOKENIZER, random)
    assert statistics(ours, ids) == pytest.approx(statistics(theirs, ids), abs=0.008)
    assert statistics(ours, ids)["masked"] == pytest.approx(0.8, abs=0.008)
    if whole_words:
        chosen, continues = targets(ours), ~TOKENIZER.word_starts[ids[:, 2:]]
        split = ((chosen[:, 2:] != chosen[:, 1:-1]) & continues).any(axis=1)
        assert not split[chosen.sum(axis=1) < 6].any()
    else:
        assert (targets(ours).sum(axis=1) == targets(theirs).sum(axis=1)).all()


@given(
    st.lists(st.lists(st.integers(6, len(PIECES) - 1), min_size=1, max_size=46), min_size=1),
    st.floats(0, 1),
    st.integers(1, 60),
    st.booleans(),
)
def test_every_row_has_a_target_and_can_be_restored(posts, share, most, whole_words):
    ids = as_rows(posts)
    settings = RecordSettings("packed", LENGTH, share, most, whole_words)
    masked = fresh(ids, settings)
    chosen = targets(masked)
    assert chosen.any(axis=1).all()
    assert not np.isin(ids[chosen], [PADDING, START, END]).any()
    assert (masked["input_ids"] == ids)[~chosen].all()
    assert (unmask(masked).numpy() == ids).all()


def test_a_rows_mask_depends_on_its_place_and_not_on_its_batch():
    ids, settings = as_rows([list(range(6, 24)) * 2] * 8), RecordSettings(max_predictions_per_seq=7)
    whole = fresh(ids, settings, first_row=2**33)["input_ids"]
    assert (fresh(ids[5:], settings, first_row=2**33 + 5)["input_ids"] == whole[5:]).all()
    assert len(np.unique(whole, axis=0)) == 8
    assert (fresh(ids, settings, first_row=2**33, seed=2)["input_ids"] != whole).any()
