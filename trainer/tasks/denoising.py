"""BART's pre-training: restore a text whose sentences are shuffled and whose spans are masked."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from beam_pipelines.errors import UserError
from trainer.families.config import ModelConfig
from trainer.models.module import Tensor
from trainer.tasks.noise import infill, permute_sentences
from trainer.tasks.pretraining import Pretraining
from trainer.tasks.seq2seq import SourceTarget
from trainer.training.data.corpus import Corpus
from trainer.training.data.sources import PAST_THE_END, Cut
from trainer.training.objective import Batch, RowNoise


@dataclass(frozen=True)
class NoiseSettings:
    """Fields are named after their flags."""

    infilling_rate: float
    permute_sentences: bool
    sentence_end_token: str | None


class Denoising(Pretraining, SourceTarget):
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
        room = max(length - 2, 1)  # For the start and the end.
        Pretraining.__init__(self, corpus, context or config.max_length, Cut(room, stride=room))
        SourceTarget.__init__(self, config, tokenizer.special)
        self.eval_digest += f"/{dataclasses.astuple(settings)}"
        self._noise, self._special = settings, tokenizer.special
        self._closers, self._openers = _sentence_marks(tokenizer, settings.sentence_end_token)

    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        special, settings = self._special, self._noise
        clean, numbers = self._framed(rows) if self.is_running_text else self.clean_posts(rows)
        fixed = (clean == special.start) | (clean == special.end) | (numbers == 0)

        ids, source_numbers = clean, numbers
        if settings.permute_sentences:
            closed = tf.pad(tf.gather(self._closers, ids[:, :-1]), [[0, 0], [1, 0]])
            ids = permute_sentences(ids, fixed, closed & tf.gather(self._openers, ids), noise)
        if settings.infilling_rate:
            assert special.mask is not None
            rate = settings.infilling_rate
            ids, source_numbers = infill(ids, numbers, fixed, rate, special.mask, noise)
            ids = tf.where(source_numbers > 0, ids, special.padding)
        return self.pair(ids, source_numbers, clean, numbers)

    def _framed(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Windows of running text as posts, each between a start and an end."""
        special = self._special
        ids = tf.pad(windows, [[0, 0], [0, 1]], constant_values=PAST_THE_END)
        ids = tf.pad(ids, [[0, 0], [1, 0]], constant_values=special.start)
        beyond = tf.cumsum(tf.cast(ids == PAST_THE_END, tf.int32), axis=1)
        ids = tf.where(beyond == 0, ids, tf.where(beyond == 1, special.end, special.padding))
        return ids, tf.cast(beyond <= 1, tf.int32)


def _sentence_marks(tokenizer: Tokenizer, named: str | None) -> tuple[np.ndarray, np.ndarray]:
    """By id: which pieces can close a sentence, and which can open the next."""
    if named is None:
        return tokenizer.sentence_ends, tokenizer.word_starts & ~tokenizer.sentence_ends
    closers = np.zeros(tokenizer.vocab_size, bool)
    for index in tokenizer.ordinary_ids:
        spellings = (tokenizer.pieces[index], tokenizer.decode([index]).strip(" "))
        closers[index] = named in spellings
    if not closers.any():
        raise UserError(
            f"--sentence_end_token={named!r} is not a piece of the vocabulary. Name one that "
            "stands for text, such as a full stop."
        )
    return closers, ~closers
