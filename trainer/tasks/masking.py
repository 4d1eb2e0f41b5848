"""BERT's masking in TensorFlow ops, so that it can run on the hosts of a TPU pod.

It is the twin of beam_pipelines.core.records.masking, and a test holds both to the same statistics.
"""

import numpy as np
import tensorflow as tf

from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from trainer.models.layers import Tensor
from trainer.training.objective import Batch, RowNoise

MASK_FEATURES = ("input_ids", "masked_lm_positions", "masked_lm_ids", "masked_lm_weights")

_NEVER = 2.0  # This sorts after every random key, so a token that has it is not picked.


def unmask(batch: Batch) -> Tensor:
    """Returns the original token ids of stored records, as [rows, length]."""
    real = batch["masked_lm_weights"] > 0
    return _write(batch["input_ids"], batch["masked_lm_positions"], batch["masked_lm_ids"], real)


def mask(ids: Tensor, settings: RecordSettings, tokenizer: Tokenizer, noise: RowNoise) -> Batch:
    """Picks a share of each row's tokens, at least one: 80% masked, 10% replaced, 10% left."""
    special, length = tokenizer.special, ids.shape[1]
    slots = min(settings.max_predictions_per_seq, length)
    eligible = (ids != special.padding) & (ids != special.start) & (ids != special.end)
    available = _count(eligible)  # [rows, 1]
    expected = tf.round(tf.cast(available, tf.float64) * settings.masked_lm_prob)
    wanted = tf.minimum(tf.clip_by_value(tf.cast(expected, tf.int32), 1, slots), available)

    # Each token draws a random key, and those with the lowest keys are picked.
    keys = noise.uniform(length)
    if settings.whole_word_mask:
        keys = _one_key_per_word(keys, tf.gather(tokenizer.word_starts, ids), eligible)
    keys = tf.where(eligible, keys, _NEVER)
    negated, positions = tf.math.top_k(-keys, slots)  # [rows, slots]; a word's pieces are adjacent.
    if settings.whole_word_mask:
        wanted = _round_to_words(keys, -negated, wanted, slots)
    real = tf.range(slots) < wanted

    originals = tf.gather(ids, positions, batch_dims=1)
    ordinary = tokenizer.ordinary_ids
    picks = tf.cast(tf.cast(noise.uniform(slots), tf.float64) * len(ordinary), tf.int32)
    roll = noise.uniform(slots)
    replacements = tf.where(roll < 0.9, tf.gather(ordinary, picks), originals)
    replacements = tf.where(roll < 0.8, np.int32(special.mask or 0), replacements)
    return {
        "input_ids": _write(ids, positions, replacements, real),
        "masked_lm_positions": tf.where(real, positions, 0),
        "masked_lm_ids": tf.where(real, originals, 0),
        "masked_lm_weights": tf.cast(real, tf.float32),
    }


def _one_key_per_word(keys: Tensor, starts: Tensor, eligible: Tensor) -> Tensor:
    """Gives all the pieces of a word the same random key, so that they are picked together."""
    starts |= ~tf.pad(eligible[:, :-1], [[0, 0], [1, 0]])
    word = tf.cumsum(tf.cast(starts, tf.int32), axis=1) - 1
    return tf.gather(keys, word, batch_dims=1)


def _round_to_words(keys: Tensor, lowest: Tensor, wanted: Tensor, slots: int) -> Tensor:
    """Rounds the number of picks to the nearer whole word. A row always keeps at least one."""
    last = tf.gather(lowest, tf.maximum(wanted - 1, 0), batch_dims=1)
    without, with_it = _count(keys < last), _count((keys <= last) & (keys < _NEVER))
    nearer = (with_it - wanted <= wanted - without) & (with_it <= slots)
    return tf.where(nearer | (without == 0), with_it, without)


def _count(flags: Tensor) -> Tensor:
    return tf.reduce_sum(tf.cast(flags, tf.int32), axis=1, keepdims=True)


def _write(ids: Tensor, positions: Tensor, values: Tensor, real: Tensor) -> Tensor:
    """Returns `ids` with `values` written at `positions`, for the slots that are `real`."""
    rows, length = ids.shape
    changes = tf.where(real, values - tf.gather(ids, positions, batch_dims=1), 0)
    flat_positions = positions + length * np.arange(rows, dtype=np.int32)[:, None]
    return ids + tf.reshape(
        tf.math.unsorted_segment_sum(changes, flat_positions, rows * length), ids.shape
    )
