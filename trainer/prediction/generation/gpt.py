"""Continues a prompt with a GPT."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf
import xxhash
from more_itertools import chunked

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
    max_new_tokens: int
    samples: int = 1
    batch_size: int = 1  # The samples that are generated together.
    seed: int | None = None
    precision: str = "float32"
    samples_at_once: int = 1


class Samples(NamedTuple):
    outputs: list[str]
    truncated: bool  # True if the model read only the end of the prompt.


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

    def with_settings(self, settings: Generation) -> Self:
        """Returns a generator that shares this one's weights and graphs, and so its precision."""
        twin = copy.copy(self)
        twin._settings = settings
        return twin

    def __call__(self, text: str, show: Callable[[str], object]) -> Continued:
        samples = self.generate(text, show)
        return Continued(text, samples.outputs, truncated=samples.truncated)

    def generate(
        self,
        text: str,
        on_text: Callable[[str], object] | None = None,
        on_step: Callable[[list[str]], bool] | None = None,
    ) -> Samples:
        """Samples continuations of a raw text.

        `on_text` is given the prompt and the samples, one after another, in pieces that come as
        early as that order allows. `on_step` is given, after each step, the new text of every
        sample in the batch, and stops the generation by returning True.
        """
        show = on_text or (lambda piece: None)
        if not self._tokenizer.word_starts.all():
            # A piece holds the space before its word, so training never showed one on its own.
            text = text.rstrip(" ")
        settings = self._settings
        prompt, is_truncated = self._encode_prompt(text)
        # A sample depends on the seed, its prompt and its number, and not on those made with it.
        key = xxhash.xxh64_intdigest(text.encode())
        seeds = np.random.SeedSequence(settings.seed, spawn_key=[key]).spawn(settings.samples)
        prefix = [token for token in prompt if token != self._tokenizer.special.start]

        outputs: list[str] = []
        is_stopped = False
        for batch_seeds in chunked(seeds, max(settings.batch_size, settings.samples_at_once)):
            rngs = list(map(np.random.default_rng, batch_seeds))
            decoders = [Speller(self._tokenizer, prefix) for _ in rngs]
            show(SAMPLE_BREAK + text if outputs else text)
            for tokens in self.tokens(prompt, rngs):
                pieces = list(map(Speller.add, decoders, tokens))
                show(pieces[0])
                if on_step and on_step(pieces):
                    is_stopped = True
                    break
            endings = [decoder.finish() for decoder in decoders]
            later_samples = "".join(SAMPLE_BREAK + text + other.text for other in decoders[1:])
            show(endings[0] + later_samples)
            outputs += [decoder.text for decoder in decoders]
            if is_stopped:
                break
        return Samples(outputs, is_truncated)

    def encode(self, text: str) -> list[int]:
        """Returns the prompt as the model reads it: never empty, nor longer than the context."""
        ids, _ = self._encode_prompt(text)
        return ids

    def _encode_prompt(self, text: str) -> tuple[list[int], bool]:
        """Returns the prompt's ids, and whether they were cut to fit the context."""
        tokenizer, config = self._tokenizer, self._model.config
        normalized = self._preprocessing.normalize(text)
        ids = tokenizer.encode([normalized])[0].tolist()
        if tokenizer.special.unknown in ids:
            # Training seldom or never shows that token, so what follows it would be noise.
            tell_unknown(tokenizer, normalized, "it passes over")
            ids = [token for token in ids if token != tokenizer.special.unknown]
        if config.add_bos_token:
            ids = [tokenizer.special.start, *ids]
        is_truncated = len(ids) > config.max_length
        if is_truncated:
            say(
                f"The prompt has {len(ids):,} tokens, and the model's context is "
                f"{config.max_length:,}. It reads only the last {config.max_length:,}."
            )
        return ids[-config.max_length :] or [self._opening()], is_truncated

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
        for remaining in reversed(range(self._settings.max_new_tokens)):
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
