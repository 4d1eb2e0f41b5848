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
from trainer.models.layers import CachedPast, Dense, Dropout, KeysValues, Module, Tensor
from trainer.prediction.generation.decoding import (
    IncrementalDecoder,
    Sampling,
    forbidden_ids,
    trace_step,
    warn_of_unknown,
)
from trainer.prediction.results import SAMPLE_BREAK

# Positions are absolute, so a full cache cannot slide. This much of it is read again instead.
_KEPT_FRACTION = 0.75


@dataclass(frozen=True)
class GenerationSettings:
    """The settings of generation, which come from the flags of rondine-predict."""

    sampling: Sampling
    max_new_tokens: int
    samples: int = 1
    batch_size: int = 1  # The samples that are generated together.
    seed: int | None = None
    precision: str = "float32"


class Samples(NamedTuple):
    """The continuations of one prompt."""

    outputs: list[str]
    truncated: bool  # True if the model read only the end of the prompt.


class GptGenerator:
    """Samples with a key-value cache, for several continuations of one prompt at once."""

    def __init__(
        self, model: Gpt, preprocessing: Preprocessing, settings: GenerationSettings
    ) -> None:
        self._model = model
        self._preprocessing = preprocessing
        self._settings = settings
        self._tokenizer = preprocessing.tokenizer
        self._forbidden = forbidden_ids(self._tokenizer)
        # The mean embedding is kept out of the output layer. It puts GPT-2's logits near -100,
        # which would cost a digit of precision.
        embeddings = tf.convert_to_tensor(model.tokens.table)
        self._mean_embedding = tf.reduce_mean(embeddings, axis=0)
        centred = embeddings - self._mean_embedding
        self._output_layer: Callable[[Tensor], Tensor]
        if settings.precision == "bfloat16":
            if not (cpu_has_bfloat16() or tf.config.get_visible_devices("GPU")):
                say("This processor emulates bfloat16, so --precision=float32 would be faster.")
            self._model = _to_bfloat16(model)
            self._output_layer = _Bfloat16Dense(centred)
        else:  # In float32, a transposed copy is nearly twice as fast for one row.
            self._output_layer = partial(tf.matmul, b=tf.transpose(centred))
        self._step = trace_step(lambda ids, kv_cache: self.forward(ids[:, None], kv_cache))
        self._rebuild_cache = tf.function(self.forward, autograph=False)

    def with_settings(self, settings: GenerationSettings) -> Self:
        """Returns a generator that shares this one's weights and graphs, and so its precision."""
        copied = copy.copy(self)
        copied._settings = settings
        return copied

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
        for batch_seeds in chunked(seeds, settings.batch_size):
            rngs = list(map(np.random.default_rng, batch_seeds))
            decoders = [IncrementalDecoder(self._tokenizer, prefix) for _ in rngs]
            show(SAMPLE_BREAK + text if outputs else text)
            for tokens in self.tokens(prompt, rngs):
                pieces = list(map(IncrementalDecoder.add, decoders, tokens))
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
            warn_of_unknown(tokenizer, normalized, "it passes over")
            ids = [token for token in ids if token != tokenizer.special.unknown]
        if config.add_bos_token:
            ids = [tokenizer.special.start, *ids]
        is_truncated = len(ids) > config.max_length
        if is_truncated:
            say(
                f"The prompt has {len(ids):,} tokens, and the model's context is "
                f"{config.max_length:,}. It reads only the last {config.max_length:,}."
            )
        return ids[-config.max_length :] or [self._first_token()], is_truncated

    def tokens(
        self, prompt: Sequence[int], rngs: Sequence[np.random.Generator]
    ) -> Iterator[list[int | None]]:
        """Yields each step's new token for each sample, or None once that sample has ended.

        There is one sample for each random number generator.
        """
        samples, context = len(rngs), self._model.config.max_length
        with warnings.catch_warnings(action="ignore"):  # Keras doubts a softmax over one token.
            prefilled = self.forward(tf.constant([prompt]))
        logits, kv_cache = tf.nest.map_structure(
            lambda tensor: tf.repeat(tensor, samples, axis=0), prefilled
        )
        cached_ids = np.array([prompt] * samples, np.int32)  # [samples, tokens in the cache]
        has_ended = np.zeros(samples, bool)
        for steps_left in reversed(range(self._settings.max_new_tokens)):
            logits = np.array(logits)
            logits[:, self._forbidden] = -np.inf
            picked = np.array(list(map(self._settings.sampling.pick, logits, rngs)), np.int32)
            has_ended |= picked == self._tokenizer.special.end
            if has_ended.all():
                return
            yield [
                None if ended else int(token)
                for token, ended in zip(picked, has_ended, strict=True)
            ]
            if not steps_left:
                return
            cached_ids = np.column_stack([cached_ids, picked])
            if cached_ids.shape[1] > context:
                cached_ids = cached_ids[:, -max(1, int(_KEPT_FRACTION * context)) :]
                logits, kv_cache = self._rebuild_cache(tf.constant(cached_ids))
            else:
                logits, kv_cache = self._step(tf.constant(picked), kv_cache)

    def forward(
        self, ids: Tensor, kv_cache: Sequence[KeysValues] = ()
    ) -> tuple[Tensor, list[KeysValues]]:
        """Returns the next token's logits, and the cache with `ids`, [samples, count], added."""
        past = CachedPast(kv_cache, ids.shape[1])
        states = self._model(ids, past, Dropout())[:, -1]
        mean_logit = tf.reduce_sum(states * self._mean_embedding, axis=1, keepdims=True)
        return self._output_layer(states) + mean_logit, past.kv_cache

    def _first_token(self) -> int:
        """Returns what precedes a new text. A character model may never have seen an end token."""
        pieces = self._tokenizer.pieces
        return pieces.index("\n") if "\n" in pieces else self._tokenizer.special.end


class _Bfloat16Dense:
    """A dense layer that takes and gives float32, so that only its matrix product is rounded."""

    def __init__(self, weights: Tensor, bias: Tensor | None = None) -> None:
        # They are [outputs, inputs], which a few rows of input multiply faster than the transpose.
        self._weights = tf.cast(weights, tf.bfloat16)
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        flat = tf.reshape(tf.cast(x, tf.bfloat16), [-1, x.shape[-1]])
        y = tf.cast(tf.matmul(flat, self._weights, transpose_b=True), tf.float32)
        return tf.reshape(y if self._bias is None else y + self._bias, [*x.shape[:-1], -1])


def _to_bfloat16(part: Any) -> Any:
    """Returns a shallow copy of a model, or of a part of one, with bfloat16 dense layers."""
    if isinstance(part, Dense):
        return _Bfloat16Dense(tf.transpose(part.kernel), part.bias)
    if isinstance(part, list):
        return list(map(_to_bfloat16, part))
    if not isinstance(part, Module):
        return part
    copied = copy.copy(part)
    vars(copied).update({name: _to_bfloat16(value) for name, value in vars(part).items()})
    return copied
