"""Denoising, BART's pre-training: restore a text with shuffled sentences and masked spans.

The noise is made of TensorFlow ops with static shapes, so that it can run on a TPU pod's hosts. All
its arrays are [rows, length]. `fixed` marks control tokens and padding, which are never touched and
which every row ends with. A text is a run of other tokens, with the fixed token that closes it.
"""

import math
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np
import tensorflow as tf

from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from beam_pipelines.errors import UserError
from trainer.families.config import ModelConfig
from trainer.models.layers import Tensor
from trainer.tasks.seq2seq import EncoderDecoderLoss
from trainer.tasks.task import PretrainingTask
from trainer.training.data.corpus import Corpus
from trainer.training.data.sources import PAST_THE_END, WindowShape
from trainer.training.objective import Batch, RowNoise
from trainer.training.options import TrainOptions

_MEAN_SPAN = 3
_POISSON_CDF = np.cumsum(
    [math.exp(-_MEAN_SPAN) * _MEAN_SPAN**n / math.factorial(n) for n in range(16)], dtype=np.float32
)


@dataclass(frozen=True)
class NoiseSettings:
    """Fields are named after their flags."""

    infilling_rate: float
    permute_sentences: bool
    sentence_end_token: str | None


class Denoising(PretrainingTask, EncoderDecoderLoss):
    flags = ("infilling_rate", "permute_sentences", "sentence_end_token")

    @classmethod
    def from_options(cls, options: TrainOptions, corpus: Corpus, config: ModelConfig) -> Self:
        settings = NoiseSettings(
            options.infilling_rate, options.permute_sentences, options.sentence_end_token
        )
        return cls(corpus, config, settings, options.context_for(corpus.records, config))

    def __init__(
        self,
        corpus: Corpus,
        config: ModelConfig,
        settings: NoiseSettings,
        context: int | None = None,
    ) -> None:
        tokenizer = corpus.preprocessing.tokenizer
        if settings.infilling_rate and tokenizer.special.mask is None:
            raise UserError(
                "Text infilling needs a mask token, and this tokenizer has none. Prepare the data "
                "with --mask_token, or give --infilling_rate=0."
            )
        length = context or min(corpus.records.max_seq_length, config.max_length)
        text_length = max(length - 2, 1)  # The start and end tokens take the rest.
        window = WindowShape(text_length, stride=text_length)
        PretrainingTask.__init__(self, corpus, context or config.max_length, window)
        EncoderDecoderLoss.__init__(self, config, tokenizer.special)
        self.eval_digest += f"/{astuple(settings)}"
        self._settings, self._special = settings, tokenizer.special
        self._can_close, self._can_open = _sentence_marks(tokenizer, settings.sentence_end_token)

    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        special, settings = self._special, self._settings
        read = self._add_start_and_end if self.is_running_text else self.unmasked_posts
        target, target_sequence_ids = read(rows)
        fixed = (target == special.start) | (target == special.end) | (target_sequence_ids == 0)

        source, source_sequence_ids = target, target_sequence_ids
        if settings.permute_sentences:
            follows_close = tf.pad(tf.gather(self._can_close, source[:, :-1]), [[0, 0], [1, 0]])
            opens_sentence = follows_close & tf.gather(self._can_open, source)
            source = permute_sentences(source, fixed, opens_sentence, noise)
        if settings.infilling_rate:
            assert special.mask is not None
            source, source_sequence_ids = infill(
                source, target_sequence_ids, fixed, settings.infilling_rate, special.mask, noise
            )
            source = tf.where(source_sequence_ids > 0, source, special.padding)
        return self.teacher_forcing(source, source_sequence_ids, target, target_sequence_ids)

    def _add_start_and_end(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Frames each window of running text as a post. Returns its ids and sequence ids."""
        special = self._special
        ids = tf.pad(windows, [[0, 0], [0, 1]], constant_values=PAST_THE_END)
        ids = tf.pad(ids, [[0, 0], [1, 0]], constant_values=special.start)
        beyond = tf.cumsum(tf.cast(ids == PAST_THE_END, tf.int32), axis=1)
        ids = tf.where(beyond == 0, ids, tf.where(beyond == 1, special.end, special.padding))
        return ids, tf.cast(beyond <= 1, tf.int32)


def _sentence_marks(tokenizer: Tokenizer, end_token: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns two bool [vocabulary]: the pieces that can close a sentence, and open the next."""
    if end_token is None:
        return tokenizer.sentence_ends, tokenizer.word_starts & ~tokenizer.sentence_ends
    can_close = np.zeros(tokenizer.vocab_size, bool)
    for index in tokenizer.ordinary_ids:
        spellings = (tokenizer.pieces[index], tokenizer.decode([index]).strip(" "))
        can_close[index] = end_token in spellings
    if not can_close.any():
        raise UserError(
            f"--sentence_end_token={end_token!r} is not a piece of the vocabulary. Name one that "
            "stands for text, such as a full stop."
        )
    return can_close, ~can_close


def permute_sentences(ids: Tensor, fixed: Tensor, opens: Tensor, noise: RowNoise) -> Tensor:
    """Shuffles the sentences of each text. `opens` marks the tokens that begin one."""
    opens_text = _follows(fixed)
    sentence_start, _ = _run_bounds(opens | opens_text)
    keys = tf.where(fixed, 1.0, _gather(noise.uniform(ids.shape[1]), sentence_start))
    text_start, _ = _run_bounds(opens_text)
    return _gather(ids, _argsort_within_runs(text_start, keys))


def infill(
    ids: Tensor, sequence_ids: Tensor, fixed: Tensor, rate: float, mask: int, noise: RowNoise
) -> tuple[Tensor, Tensor]:
    """Replaces spans by one mask each. Returns ids and sequence ids, which are 0 past the end.

    It first decides how many of a text's tokens stay, and then deals the spans out to the gaps
    between them. So spans never overlap or touch, and cover exactly their share. A text's slot `n`
    stands for the n-th token that stays, and for the gap before it.
    """
    length = ids.shape[1]
    start, end = _run_bounds(_follows(fixed))
    slot, text_size = tf.range(length) - start, end - start - 1

    # Rounding at random keeps the rate true of short texts, and none goes without noise.
    expected = rate * tf.cast(text_size, tf.float32) + _gather(noise.uniform(length), start)
    covered = tf.minimum(tf.maximum(tf.cast(expected, tf.int32), 1), text_size)
    is_slot = (slot <= text_size - covered) & (sequence_ids > 0)

    # Slots draw Poisson lengths until the text's share is covered. The last takes what is left.
    drawn = tf.reduce_sum(_as_int(noise.uniform(length)[:, :, None] >= _POISSON_CDF), axis=2)
    left = covered - (_cumsum_within_runs(drawn, start) - drawn)
    is_last = tf.equal(slot, text_size - covered)
    is_span = is_slot & (left > 0)
    spans = tf.where(is_span, tf.where(is_last, left, tf.minimum(drawn, left)), 0)
    order = _argsort_within_runs(start, tf.where(is_slot, noise.uniform(length), 1.0))
    spans, is_span = _gather(spans, order), _gather(is_span, order)

    # A span of length 0 lengthens its row, and is left out where the row has no room.
    is_insertion = is_span & tf.equal(spans, 0)
    taken = tf.reduce_sum(_as_int(is_slot) + _as_int(spans > 0), axis=1, keepdims=True)
    is_span &= ~is_insertion | (taken + tf.cumsum(_as_int(is_insertion), axis=1) <= length)

    old_position = tf.where(is_slot, tf.range(length) + _cumsum_within_runs(spans, start), 0)
    new_position = tf.cumsum(_as_int(is_slot) + _as_int(is_span), axis=1) - 1

    def write(token: Tensor, gap: Tensor) -> Tensor:
        return _scatter(token, new_position, is_slot) + _scatter(gap, new_position - 1, is_span)

    return write(_gather(ids, old_position), mask), write(sequence_ids, sequence_ids)


def _follows(flags: Tensor) -> Tensor:
    """True at the start of a row, and after each flag."""
    return tf.pad(flags[:, :-1], [[0, 0], [1, 0]], constant_values=True)


def _run_bounds(opens: Tensor) -> tuple[Tensor, Tensor]:
    """Returns where each token's run starts and ends, given the tokens that open a run."""
    run = tf.cumsum(_as_int(opens), axis=1)
    return tf.searchsorted(run, run, "left"), tf.searchsorted(run, run, "right")


def _cumsum_within_runs(values: Tensor, start: Tensor) -> Tensor:
    sums = tf.cumsum(values, axis=1)
    return sums - _gather(sums - values, start)


def _argsort_within_runs(start: Tensor, keys: Tensor) -> Tensor:
    """Returns the order that sorts each run by its keys in [0, 1]. Ties keep their order."""
    ranks = 2 * tf.cast(start, tf.float64) + tf.cast(keys, tf.float64)
    return tf.math.top_k(-ranks, keys.shape[1]).indices


def _scatter(values: Tensor, positions: Tensor, is_real: Tensor) -> Tensor:
    """Writes the real values at their positions, into rows of zeros."""
    rows, length = positions.shape
    flat = tf.where(is_real, positions + length * np.arange(rows, dtype=np.int32)[:, None], -1)
    values = tf.broadcast_to(values, positions.shape)
    return tf.reshape(tf.math.unsorted_segment_sum(values, flat, rows * length), positions.shape)


def _gather(values: Tensor, positions: Tensor) -> Tensor:
    return tf.gather(values, positions, batch_dims=1)


def _as_int(flags: Tensor) -> Tensor:
    return tf.cast(flags, tf.int32)
