"""BART's noise, in TensorFlow ops with static shapes, so that it can run on a TPU pod's hosts.

All arrays are [rows, length]. `fixed` marks control tokens and padding, which are never touched and
which every row ends with. A *text* is a run of other tokens with the fixed token that closes it.
"""

import math

import numpy as np
import tensorflow as tf

from trainer.models.module import Tensor
from trainer.training.objective import RowNoise

_MEAN_SPAN = 3
_POISSON_CDF = np.cumsum(
    [math.exp(-_MEAN_SPAN) * _MEAN_SPAN**n / math.factorial(n) for n in range(16)], dtype=np.float32
)


def permute_sentences(ids: Tensor, fixed: Tensor, opens: Tensor, noise: RowNoise) -> Tensor:
    """Shuffles the sentences of each text. `opens` marks the tokens that begin one."""
    opens_text = _after(fixed)
    sentence_start, _ = _extents(opens | opens_text)
    keys = tf.where(fixed, 1.0, _at(noise.uniform(ids.shape[1]), sentence_start))
    return _at(ids, _sort_within(_extents(opens_text)[0], keys))


def infill(
    ids: Tensor, sequence_ids: Tensor, fixed: Tensor, rate: float, mask: int, noise: RowNoise
) -> tuple[Tensor, Tensor]:
    """Replaces spans by one mask each. Returns ids and sequence ids, which are 0 past the end.

    Knowing how many of a text's tokens stay, it deals the spans out to the gaps between them. So
    spans never overlap or touch, and cover exactly their share. A text's slot `n` stands for the
    n-th token that stays and the gap before it.
    """
    length = ids.shape[1]
    start, end = _extents(_after(fixed))
    slot, size = tf.range(length) - start, end - start - 1
    # Rounding at random keeps the rate true of short texts, and none goes without noise.
    share = rate * tf.cast(size, tf.float32) + _at(noise.uniform(length), start)
    covered = tf.minimum(tf.maximum(tf.cast(share, tf.int32), 1), size)
    is_slot = (slot <= size - covered) & (sequence_ids > 0)

    drawn = tf.reduce_sum(_count(noise.uniform(length)[:, :, None] >= _POISSON_CDF), axis=2)
    left = covered - (_sum_within(drawn, start) - drawn)
    is_last = tf.equal(slot, size - covered)  # It takes whatever the others have left.
    is_span = is_slot & (left > 0)
    spans = tf.where(is_span, tf.where(is_last, left, tf.minimum(drawn, left)), 0)
    deal = _sort_within(start, tf.where(is_slot, noise.uniform(length), 1.0))
    spans, is_span = _at(spans, deal), _at(is_span, deal)

    # A span of length 0 lengthens its row, and is left out where the row has no room.
    inserts = is_span & tf.equal(spans, 0)
    taken = tf.reduce_sum(_count(is_slot) + _count(spans > 0), axis=1, keepdims=True)
    is_span &= ~inserts | (taken + tf.cumsum(_count(inserts), axis=1) <= length)

    origin = tf.where(is_slot, tf.range(length) + _sum_within(spans, start), 0)
    place = tf.cumsum(_count(is_slot) + _count(is_span), axis=1) - 1

    def written(token: Tensor, gap: Tensor) -> Tensor:
        return _scatter(token, place, is_slot) + _scatter(gap, place - 1, is_span)

    return written(_at(ids, origin), mask), written(sequence_ids, sequence_ids)


def _after(flags: Tensor) -> Tensor:
    """True at the start of a row, and after each flag."""
    return tf.pad(flags[:, :-1], [[0, 0], [1, 0]], constant_values=True)


def _extents(opens: Tensor) -> tuple[Tensor, Tensor]:
    """Where the run that each token is in starts and ends, given the tokens that open one."""
    run = tf.cumsum(_count(opens), axis=1)
    return tf.searchsorted(run, run, "left"), tf.searchsorted(run, run, "right")


def _sum_within(values: Tensor, start: Tensor) -> Tensor:
    """A running sum that begins again with each run."""
    sums = tf.cumsum(values, axis=1)
    return sums - _at(sums - values, start)


def _sort_within(start: Tensor, keys: Tensor) -> Tensor:
    """The order that sorts each run by its keys, which are in [0, 1]. Ties keep their order."""
    ranks = 2 * tf.cast(start, tf.float64) + tf.cast(keys, tf.float64)
    return tf.math.top_k(-ranks, keys.shape[1]).indices


def _scatter(values: Tensor, places: Tensor, real: Tensor) -> Tensor:
    rows, length = places.shape
    flat = tf.where(real, places + length * np.arange(rows, dtype=np.int32)[:, None], -1)
    sums = tf.math.unsorted_segment_sum(tf.broadcast_to(values, places.shape), flat, rows * length)
    return tf.reshape(sums, places.shape)


def _at(values: Tensor, places: Tensor) -> Tensor:
    return tf.gather(values, places, batch_dims=1)


def _count(flags: Tensor) -> Tensor:
    return tf.cast(flags, tf.int32)
