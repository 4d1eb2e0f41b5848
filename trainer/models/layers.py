"""The parts that transformer families share. Each computes in the dtype of its input."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

from keras import ops

from trainer.families.config import Activation
from trainer.model_folder.weights import Arrays
from trainer.models import cpu
from trainer.models.module import Module, Tensor, weight


class Dropout:
    """The dropout of one forward pass. Without a source of randomness it is off."""

    def __init__(self, random_bytes: Callable[[int], Tensor] | None = None) -> None:
        self._random_bytes = random_bytes

    def __call__(self, x: Tensor, rate: float) -> Tensor:
        if self._random_bytes is None or rate == 0:
            return x
        # Random numbers are dear, so an element gets one byte, and the rate steps by 1/256.
        octets = ops.reshape(self._random_bytes(math.prod(x.shape)), x.shape)
        dropped = min(max(round(rate * 256), 1), 255)
        keep = ops.cast(octets >= dropped, x.dtype)
        return x * (keep * (256 / (256 - dropped)))


class Dense(Module):
    def __init__(self, inputs: int, outputs: int, use_bias: bool = True) -> None:
        self.kernel = weight(inputs, outputs)
        self.bias = weight(outputs) if use_bias else None

    def __call__(self, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], self.kernel.shape[1])
        # One large matrix product is much faster than a batch of small ones.
        y = ops.matmul(ops.reshape(x, (-1, x.shape[-1])), ops.cast(self.kernel, x.dtype))
        if cpu.is_tuned(x):  # Or TensorFlow would merge the bias into a slower kind of product.
            y = ops.reshape(y, shape)
        if self.bias is not None:
            y = y + ops.cast(self.bias, x.dtype)
        return ops.reshape(y, shape)

    def widened(self, inputs: int = 0, outputs: int = 0) -> Self:
        """The same weights, with more inputs, which it ignores, and more outputs, all zero."""
        wide = copy.copy(self)
        wide.kernel = ops.pad(self.kernel, [(0, inputs), (0, outputs)])
        wide.bias = None if self.bias is None else ops.pad(self.bias, [(0, outputs)])
        return wide


class LayerNorm(Module):
    def __init__(self, width: int, epsilon: float, use_bias: bool = True) -> None:
        self.scale = weight(width)
        self.bias = weight(width) if use_bias else None
        self.epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        y = ops.cast(x, "float32")
        y = y - ops.mean(y, -1, keepdims=True)
        y = y * ops.rsqrt(ops.mean(ops.square(y), -1, keepdims=True) + self.epsilon) * self.scale
        return ops.cast(y if self.bias is None else y + self.bias, x.dtype)


class Embedding(Module):
    def __init__(self, count: int, width: int) -> None:
        self.table = weight(count, width)

    def __call__(self, ids: Tensor) -> Tensor:
        # The reshape makes the gradient dense. A sparse one, added to that of `logits`, would
        # become a scatter of the whole table.
        return ops.take(ops.reshape(self.table, self.table.shape), ids, axis=0)

    def logits(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """The tied output layer: [..., width] -> float32 [..., count]."""
        table = ops.transpose(ops.cast(self.table, x.dtype))
        logits = ops.matmul(ops.reshape(x, (-1, x.shape[-1])), table)
        logits = ops.reshape(logits, (*x.shape[:-1], logits.shape[-1]))
        if not (cpu.is_tuned(logits) and x.dtype == "bfloat16"):  # The tuned loss takes those too.
            logits = ops.cast(logits, "float32")
        return logits if bias is None else logits + ops.cast(bias, logits.dtype)


class KeysValues(NamedTuple):
    """What queries attend to. Kept between decoding steps, it is the key-value cache."""

    keys: Tensor  # [batch, heads, length, head width]
    values: Tensor


class Attention(Module):
    """Self-attention is `attention(x, attention.remember(x), …)`; cross-attention remembers the
    encoder's output instead, and a decoder passes its cache."""

    def __init__(self, width: int, heads: int, dropout_rate: float, use_bias: bool = True) -> None:
        self.query = Dense(width, width, use_bias)
        self.key = Dense(width, width, use_bias)
        self.value = Dense(width, width, use_bias)
        self.output = Dense(width, width, use_bias)
        self.heads = heads
        self.dropout_rate = dropout_rate

    def remember(self, source: Tensor) -> KeysValues:
        return KeysValues(self._split(self.key(source)), self._split(self.value(source)))

    def __call__(
        self,
        x: Tensor,
        memory: KeysValues,
        bias: Tensor,
        dropout: Dropout,
        turn_queries: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> Tensor:
        """x: [batch, queries, width]; bias: float32 [batch, 1, queries, keys]."""
        queries = turn_queries(self._split(self.query(x)))
        queries = queries * queries.shape[-1] ** -0.5
        scores = ops.matmul(queries, ops.transpose(memory.keys, (0, 1, 3, 2)))
        shares = ops.cast(ops.softmax(ops.cast(scores, "float32") + bias), x.dtype)
        mixed = ops.matmul(dropout(shares, self.dropout_rate), memory.values)
        return self.output(ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), x.shape))

    def _split(self, x: Tensor) -> Tensor:
        """[batch, length, width] -> [batch, heads, length, head width]"""
        return ops.transpose(ops.reshape(x, (*x.shape[:2], self.heads, -1)), (0, 2, 1, 3))


class FeedForward(Module):
    def __init__(self, width: int, inner: int, kind: Activation, use_bias: bool = True) -> None:
        self.expand = Dense(width, inner, use_bias)
        self.contract = Dense(inner, width, use_bias)
        self.inner_width, self.activation = inner, kind

    def __call__(self, x: Tensor, drop_inner: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        expand, contract = self.expand, self.contract
        if spare := cpu.spare_units(x, self.inner_width):
            expand, contract = expand.widened(outputs=spare), contract.widened(inputs=spare)
        return contract(drop_inner(activate(expand(x), self.activation)))


def activate(x: Tensor, kind: Activation) -> Tensor:
    return ops.relu(x) if kind == "relu" else _tanh_gelu(x) if kind == "gelu_new" else _gelu(x)


# Both are spelt out: on a CPU the stock GELU's erfc and pow cost as much as a matrix product.
@cpu.fused
def _gelu(x: Tensor) -> Tensor:
    half = x * 0.5
    return half + half * ops.erf(x * math.sqrt(0.5))


@cpu.fused
def _tanh_gelu(x: Tensor) -> Tensor:
    half, slope = x * 0.5, math.sqrt(2 / math.pi)
    return half + half * ops.tanh(x * (slope + 0.044715 * slope * ops.square(x)))


def steadied(arrays: Arrays, depth: int) -> Arrays:
    """First weights for layers that each add two terms to a residual stream, whose variance must
    not grow with the depth."""
    for name, array in arrays.items():
        if name.endswith(("attention.output.kernel", "contract.kernel")):
            array /= math.sqrt(2 * depth)
    return arrays


def same_sequence(query_ids: Tensor, key_ids: Tensor) -> Tensor:
    """Which pairs of tokens belong to one post: bool [batch, queries, keys]."""
    return ops.equal(query_ids[:, :, None], key_ids[:, None, :])


def attention_bias(allowed: Tensor) -> Tensor:
    """bool [batch, queries, keys] -> what `Attention` adds to its scores."""
    return (ops.cast(allowed, "float32")[:, None] - 1) * 1e9


def positions_in_sequence(sequence_ids: Tensor) -> Tensor:
    """Each token's place in its own post: [1, 1, 1, 2, 2] -> [0, 1, 2, 0, 1]."""
    places = ops.arange(sequence_ids.shape[1])
    earlier = same_sequence(sequence_ids, sequence_ids) & (places[None, :] < places[:, None])
    return ops.sum(ops.cast(earlier, "int32"), -1)


def take_positions(x: Tensor, positions: Tensor) -> Tensor:
    """x: [batch, length, …]; positions: [batch, count] -> [batch, count, …]"""
    batch, length, *rest = x.shape
    flat_positions = positions + length * ops.arange(batch)[:, None]
    return ops.take(ops.reshape(x, (batch * length, *rest)), flat_positions, axis=0)


# What a decoder's tokens may look back on: their own post, or a key-value cache.
#
# A decoder has one forward pass, and takes one of these two as its `past`.


class Past(Protocol):
    positions: Tensor  # [batch or 1, tokens]
    bias: Tensor  # [batch or 1, 1, tokens, keys]

    def extended(self, layer: int, new: KeysValues) -> KeysValues:
        """All that a layer's self-attention can read, given the tokens' own keys and values."""


class PackedPast:
    """Whole rows at once. A token sees itself and the earlier tokens of its post."""

    def __init__(self, sequence_ids: Tensor) -> None:
        places = ops.arange(sequence_ids.shape[1])
        same_post = same_sequence(sequence_ids, sequence_ids)
        self.positions = positions_in_sequence(sequence_ids)
        self.bias = attention_bias(same_post & (places[None, :] <= places[:, None]))

    def extended(self, layer: int, new: KeysValues) -> KeysValues:
        return new


class CachedPast:
    """`count` more tokens, after those in the cache. After the pass, `cache` holds them too."""

    def __init__(self, cache: Sequence[KeysValues], count: int) -> None:
        """`cache` has one entry for each layer, or none before the first token."""
        self._before, self.cache = cache, list[KeysValues]()
        held = ops.shape(cache[0].keys)[2] if cache else 0
        self.positions = held + ops.arange(count)[None]
        self.bias = attention_bias(ops.arange(held + count) <= self.positions[:, :, None])

    def extended(self, layer: int, new: KeysValues) -> KeysValues:
        if self._before:
            pairs = zip(self._before[layer], new, strict=True)
            new = KeysValues(*(ops.concatenate(pair, axis=2) for pair in pairs))
        self.cache.append(new)
        return new
