"""BART's noise, on arrays."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.trainer import toys  # noqa: F401  (It sets up the devices.)
from trainer.tasks.denoising import infill, permute_sentences
from trainer.training.objective import RowNoise

PAD, START, END, MASK, FIRST_WORD = 0, 2, 3, 4, 10


def packed(rows, length):
    """Rows of posts, given by their sizes. A post's words are 10, 11, 12, …"""
    ids, numbers = np.zeros((2, len(rows), length), np.int32)
    for row, sizes in enumerate(rows):
        posts = [[START, *range(FIRST_WORD, FIRST_WORD + size), END] for size in sizes]
        ids[row, : sum(map(len, posts))] = np.concatenate(posts)
        numbers[row, : sum(map(len, posts))] = np.repeat(range(1, len(posts) + 1), np.add(sizes, 2))
    return ids, numbers


def noised_posts(rows, length, rate, seed=0):
    ids, numbers = packed(rows, length)
    noise = RowNoise(seed, tf.constant(0, tf.int64), len(rows))
    arrays = infill(*map(tf.constant, (ids, numbers, ids < FIRST_WORD)), rate, MASK, noise)
    ids, numbers = (x.numpy() for x in arrays)
    assert ids.shape == numbers.shape == (len(rows), length)
    return [ids[r][numbers[r] == n + 1].tolist() for r, x in enumerate(rows) for n in range(len(x))]


def span_lengths(post, size):
    """How many words each mask stands for. It fails if a word went without one, or is misplaced."""
    assert (post[0], post[-1]) == (START, END)
    spans, expected, masks = [], FIRST_WORD, 0
    for token in [*post[1:-1], FIRST_WORD + size]:
        if token == MASK:
            masks += 1
            continue
        assert token >= expected and masks <= 1 and (masks or token == expected)
        spans += [token - expected] * masks
        expected, masks = token + 1, 0
    return spans


def test_eight_token_posts_get_the_rate_and_keep_their_start_and_end():
    spans = [span_lengths(post, 8) for post in noised_posts([[8] * 10] * 1000, 100, 0.3)]
    assert len(spans) == 10_000
    assert sum(map(sum, spans)) / 80_000 == pytest.approx(0.3, abs=0.01)
    assert min(map(sum, spans)) >= 1


def test_spans_are_poisson_and_fall_anywhere():
    posts = noised_posts([[500]] * 200, 512, 0.3)
    spans = np.concatenate([span_lengths(post, 500) for post in posts])
    poisson = [0.050, 0.149, 0.224, 0.224, 0.168, 0.101, 0.050]
    np.testing.assert_allclose(np.bincount(spans)[:7] / len(spans), poisson, atol=0.015)
    kept = np.bincount(np.concatenate(posts))[FIRST_WORD:] / len(posts)
    np.testing.assert_allclose(kept.reshape(5, 100).mean(axis=1), 0.7, atol=0.02)


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.integers(0, 8), min_size=1, max_size=4), min_size=3, max_size=3),
    st.sampled_from([0.01, 0.3, 0.7, 1.0]),
    st.integers(0, 1000),
)
def test_any_post_is_covered_by_its_share_even_in_a_full_row(rows, rate, seed):
    length = max(sum(sizes) + 2 * len(sizes) for sizes in rows)
    posts = noised_posts(rows, length, rate, seed)
    for post, size in zip(posts, itertools.chain(*rows), strict=True):
        covered = sum(span_lengths(post, size))
        assert min(size, 1) <= covered <= size and abs(covered - rate * size) <= 1


def test_sentences_take_every_order_whole_and_within_their_post():
    text = "[abc.de.f][gh.i]__"
    ids = np.array([list(text.encode())] * 600, np.int32)
    fixed, opens = np.isin(ids, list(b"[]_")), np.roll(ids == ord("."), 1, axis=1)
    noise = RowNoise(0, tf.constant(0, tf.int64), len(ids))
    shuffled = permute_sentences(*map(tf.constant, (ids, fixed, opens)), noise).numpy()
    texts, counts = np.unique(
        [bytes(row.tolist()).decode() for row in shuffled], return_counts=True
    )
    assert set(texts) == {
        f"[{''.join(first)}][{second}]__"
        for first in itertools.permutations(["abc.", "de.", "f"])
        for second in ("gh.i", "igh.")
    }
    assert counts.min() > 25
