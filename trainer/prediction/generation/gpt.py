"""Continues a prompt with a GPT."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash

from beam_pipelines.core.base.console import say
from beam_pipelines.core.preprocessing import Preprocessing
from trainer.models.backend import cpu_has_bfloat16
from trainer.models.gpt import Gpt
from trainer.models.layers import CachedPast, Dense, Dropout, KeysValues
from trainer.models.module import Module, Tensor
from trainer.prediction.generation.decoding import (
    Sampling,
    Speller,
    forbidden_ids,
    tell_unknown,
    traced,
)
from trainer.prediction.results import SAMPLE_BREAK, Continued

# Positions are absolute, so a full cache cannot slide. This much of it is read again instead.
_KEPT_SHARE = 0.75


@dataclass(frozen=True)
class Generation:
    sampling: Sampling
    most_tokens: int
    samples: int = 1
    samples_at_once: int = 1
    seed: int | None = None
    precision: str = "float32"


class Generator:
    def __init__(self, model: Gpt, preprocessing: Preprocessing, settings: Generation) -> None:
        self._model, self._preprocessing, self._settings = model, preprocessing, settings
        self._tokenizer = preprocessing.tokenizer
        self._forbidden = forbidden_ids(self._tokenizer)
        # The table's mean is kept apart: it puts GPT-2's logits near -100, and would cost a digit.
        table = tf.convert_to_tensor(model.tokens.table)
        self._mean_token = tf.reduce_mean(table, axis=0)
        self._output: Callable[[Tensor], Tensor]
        if settings.precision == "bfloat16":
            if not (cpu_has_bfloat16() or tf.config.list_physical_devices("GPU")):
                say("This processor emulates bfloat16, so --precision=float32 would be faster.")
            self._model, self._output = rounded(model), RoundedDense(table - self._mean_token)
        else:  # In float32, a transposed copy is nearly twice as fast for one row.
            self._output = partial(tf.matmul, b=tf.transpose(table - self._mean_token))
        self._step = traced(lambda ids, cache: self.read(ids[:, None], cache))
        self._read_again = tf.function(self.read, autograph=False)

    def __call__(self, text: str, show: Callable[[str], object]) -> Continued:
        """`show` is given the result's text piece by piece, as early as its order allows."""
        # Where a piece holds the space before its word, training never showed one on its own.
        given, text = text, text if self._tokenizer.word_starts.all() else text.rstrip(" ")
        settings, prompt = self._settings, self.encode(text)
        # A sample depends on the seed, its prompt and its number, and not on those made with it.
        key = xxhash.xxh64_intdigest(text.encode())
        seeds = np.random.SeedSequence(settings.seed, spawn_key=[key]).spawn(settings.samples)
        before = [token for token in prompt if token != self._tokenizer.special.start]
        outputs: list[str] = []
        for first in range(0, len(seeds), settings.samples_at_once):
            randoms = list(map(np.random.default_rng, seeds[first:][: settings.samples_at_once]))
            spellers = [Speller(self._tokenizer, before) for _ in randoms]
            show(SAMPLE_BREAK + text if first else text)
            for tokens in self.tokens(prompt, randoms):
                gained = [each.add(token) for each, token in zip(spellers, tokens, strict=True)]
                show(gained[0])
            rests = [speller.finish() for speller in spellers]
            show(rests[0] + "".join(SAMPLE_BREAK + text + each.text for each in spellers[1:]))
            outputs += [speller.text for speller in spellers]
        return Continued(given, outputs, truncated=self._was_cut)

    def encode(self, text: str) -> list[int]:
        """The prompt as the model reads it: never empty, and never longer than the context."""
        tokenizer, config = self._tokenizer, self._model.config
        normalized = self._preprocessing.normalize(text)
        ids = tokenizer.encode([normalized])[0].tolist()
        if tokenizer.special.unknown in ids:
            # Training seldom or never shows that token, so what follows it would be noise.
            tell_unknown(tokenizer, normalized, "it passes over")
            ids = [token for token in ids if token != tokenizer.special.unknown]
        if config.add_bos_token:
            ids = [tokenizer.special.start, *ids]
        self._was_cut = len(ids) > config.max_length
        if self._was_cut:
            say(
                f"The prompt has {len(ids):,} tokens, and the model's context is "
                f"{config.max_length:,}. It reads only the last {config.max_length:,}."
            )
        return ids[-config.max_length :] or [self._opening()]

    def tokens(
        self, prompt: Sequence[int], randoms: Sequence[np.random.Generator]
    ) -> Iterator[list[int | None]]:
        """After each step, each sample's new token, or None once it has written the end token."""
        end, samples = self._tokenizer.special.end, len(randoms)
        context = self._model.config.max_length
        with warnings.catch_warnings(action="ignore"):  # Keras doubts a softmax over one token.
            read_once = self.read(tf.constant([prompt]))
        logits, cache = tf.nest.map_structure(lambda x: tf.repeat(x, samples, axis=0), read_once)
        cached = np.array([prompt] * samples, np.int32)  # [samples, tokens in the cache]
        ended = np.zeros(samples, bool)
        for remaining in reversed(range(self._settings.most_tokens)):
            scores = np.array(logits)
            scores[:, self._forbidden] = -np.inf
            picked = np.array(list(map(self._settings.sampling.pick, scores, randoms)), np.int32)
            ended |= picked == end
            if ended.all():
                return
            yield [None if over else int(token) for token, over in zip(picked, ended, strict=True)]
            if not remaining:
                return
            cached = np.column_stack([cached, picked])
            if cached.shape[1] > context:
                cached = cached[:, -max(1, int(_KEPT_SHARE * context)) :]
                logits, cache = self._read_again(tf.constant(cached))
            else:
                logits, cache = self._step(tf.constant(picked), cache)

    def read(
        self, ids: Tensor, cache: Sequence[KeysValues] = ()
    ) -> tuple[Tensor, list[KeysValues]]:
        """[samples, count] -> the logits of the next token, and the cache with `ids` in it."""
        past = CachedPast(cache, ids.shape[1])
        states = self._model(ids, past, Dropout())[:, -1]
        shared = tf.reduce_sum(states * self._mean_token, axis=1, keepdims=True)
        return self._output(states) + shared, past.cache

    def _opening(self) -> int:
        """What stands before a new text. A character model may never have seen an end token."""
        pieces = self._tokenizer.pieces
        return pieces.index("\n") if "\n" in pieces else self._tokenizer.special.end


class RoundedDense:
    """Takes and gives float32, so that only the matrix product is rounded."""

    def __init__(self, rows: Tensor, bias: Tensor | None = None) -> None:
        # [outputs, inputs], which a few rows of input multiply faster than its transpose.
        self._rows = tf.cast(rows, tf.bfloat16)
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        flat = tf.reshape(tf.cast(x, tf.bfloat16), [-1, x.shape[-1]])
        y = tf.cast(tf.matmul(flat, self._rows, transpose_b=True), tf.float32)
        return tf.reshape(y if self._bias is None else y + self._bias, [*x.shape[:-1], -1])


def rounded(part: Any) -> Any:
    """A twin of a model, or of a part of one, whose dense layers are rounded."""
    if isinstance(part, Dense):
        return RoundedDense(tf.transpose(part.kernel), part.bias)
    if isinstance(part, list):
        return list(map(rounded, part))
    if not isinstance(part, Module):
        return part
    twin = copy.copy(part)
    vars(twin).update({name: rounded(value) for name, value in vars(part).items()})
    return twin
