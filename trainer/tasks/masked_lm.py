"""Masked language modelling, an encoder's task. With pairs, it has next-sentence prediction too."""

import dataclasses
import math
from typing import Self

import numpy as np
import tensorflow as tf

from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from beam_pipelines.errors import UserError
from trainer.families.config import ModelConfig
from trainer.families.weights import TOKEN_TABLE, Arrays
from trainer.models import first_weights
from trainer.models.layers import Dropout, Tensor
from trainer.models.model import MaskedLanguageModel, Model
from trainer.tasks.masking import MASK_FEATURES, mask, unmask
from trainer.tasks.task import PretrainingTask
from trainer.tasks.token_loss import losses_and_hits, weighted_mean
from trainer.training.data.corpus import Corpus
from trainer.training.objective import ROW_WEIGHT, Batch, Mean, RowNoise
from trainer.training.options import TrainOptions


class MaskedLm(PretrainingTask):
    flags = ("masking", "masked_lm_prob", "whole_word_mask")

    @classmethod
    def from_options(cls, options: TrainOptions, corpus: Corpus, config: ModelConfig) -> Self:
        return cls(
            corpus,
            config,
            fresh_masks=options.masking == "dynamic",
            masked_lm_prob=config.training.masked_lm_prob,
            whole_word_mask=options.whole_word_mask,
        )

    def __init__(
        self,
        corpus: Corpus,
        config: ModelConfig,
        fresh_masks: bool = True,
        masked_lm_prob: float | None = None,
        whole_word_mask: bool | None = None,
    ) -> None:
        _check_records(corpus, config)
        super().__init__(corpus, config.max_length)
        self._fresh_masks = fresh_masks
        self._has_pairs = corpus.records.layout == "pairs"

        self._settings = corpus.records  # Fresh masks follow these.
        if whole_word_mask is not None:
            self._settings = dataclasses.replace(self._settings, whole_word_mask=whole_word_mask)
        if masked_lm_prob is not None:
            most = max(1, math.ceil(masked_lm_prob * corpus.records.max_seq_length))
            self._settings = dataclasses.replace(
                self._settings, masked_lm_prob=masked_lm_prob, max_predictions_per_seq=most
            )
        self._log_frequencies = _log_frequencies(self.sample, corpus.preprocessing.tokenizer)

    def initial_weights(self, random_weights: Arrays) -> Arrays:
        # With this bias, no update is spent on learning how common each token is.
        arrays = {"output_bias": self._log_frequencies}
        special = self._corpus.preprocessing.tokenizer.special
        for name, table in random_weights.items():
            if name.endswith(TOKEN_TABLE) and table.shape[1] <= first_weights.MAX_BIGRAM_WIDTH:
                arrays[name] = first_weights.bigram_embeddings(self.sample, special, table)
        return arrays

    def features(self, rows: Tensor, noise: RowNoise, training: bool) -> Batch:
        of_layout = ["input_mask", "next_sentence_labels"] if self._has_pairs else ["sequence_ids"]
        batch = self._corpus.parse(rows, [*MASK_FEATURES, "segment_ids", *of_layout])
        if self._has_pairs:
            batch["sequence_ids"] = batch.pop("input_mask")
        if training and self._fresh_masks:
            tokenizer = self._corpus.preprocessing.tokenizer
            batch |= mask(unmask(batch), self._settings, tokenizer, noise)
        if not training:  # This is the loss of guessing from token frequencies alone.
            batch["frequency_loss"] = tf.gather(-self._log_frequencies, batch["masked_lm_ids"])
        return batch

    def score(self, model: Model, batch: Batch, dropout: Dropout) -> dict[str, Mean]:
        assert isinstance(model, MaskedLanguageModel)
        rows, labels = batch[ROW_WEIGHT], batch["masked_lm_ids"]
        targets = batch["masked_lm_weights"] * rows[:, None]  # [rows, predictions]
        positions = batch["masked_lm_positions"]
        if self._has_pairs:  # Next-sentence prediction needs the state of [CLS] too.
            positions = tf.pad(positions, [[0, 0], [1, 0]])
        states = model.states(
            batch["input_ids"], batch["sequence_ids"], dropout, positions, batch["segment_ids"]
        )
        logits = model.token_logits(states[:, 1:] if self._has_pairs else states)
        losses, hits = losses_and_hits(labels, logits)
        scores = {
            "loss": weighted_mean(losses, targets),
            "accuracy": weighted_mean(hits, targets),
        }

        if self._has_pairs:
            labels = batch["next_sentence_labels"][:, 0]
            logits = model.next_sentence_logits(states[:, 0])
            pair_losses, pair_hits = losses_and_hits(labels, logits)
            # A pair counts once for each of its targets, so that one weight serves both losses.
            scores |= {
                "loss": weighted_mean(losses + pair_losses[:, None], targets),
                "masked_lm_loss": scores["loss"],
                "next_sentence_accuracy": weighted_mean(pair_hits, rows),
            }
        if "frequency_loss" in batch:
            scores["frequency_loss"] = weighted_mean(batch["frequency_loss"], targets)
        tokens = tf.reduce_sum(tf.cast(batch["sequence_ids"] > 0, tf.float32), axis=1)
        return scores | {"tokens": weighted_mean(tokens, rows)}


def _check_records(corpus: Corpus, config: ModelConfig) -> None:
    records = corpus.records
    if records.layout == "continuous" or corpus.preprocessing.tokenizer.special.mask is None:
        raise UserError(
            f"{config.title} needs masked records. Prepare the data with --layout=packed, "
            "and a tokenizer that has a mask token."
        )
    if records.layout == "pairs" and not config.reads_pairs:
        raise UserError(
            "Pairs need a BERT whose type_vocab_size is at least 2. Prepare the data with "
            "--layout=packed."
        )


def _log_frequencies(ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Returns the log of each token's share of `ids`, as float32 [vocabulary]."""
    special = tokenizer.special
    counts = np.bincount(ids.ravel(), minlength=tokenizer.vocab_size).astype(np.float64)
    counts[[special.padding, special.start, special.end]] = 0
    counts += 0.5  # A token that the sample lacks is not impossible.
    return np.log(counts / counts.sum()).astype(np.float32)
