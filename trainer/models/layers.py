"""The parts that transformer families share. Each computes in the dtype of its input.

A row may hold several posts end to end. `sequence_ids` numbers them from 1, and is 0 for padding.
A compiled graph is traced for any number of rows and any length, so those come from `ops.shape`.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import keras
import numpy as np
from keras import ops

from beam_pipelines.errors import UserError
from trainer.families.config import Activation
from trainer.families.weights import Arrays
from trainer.models import cpu

Tensor: TypeAlias = Any

_BYTE_VALUES = 256
_MASKED_SCORE = 1e9  # What is subtracted from an attention score to mask it.


def weight(*shape: int) -> keras.Variable:
    """Returns a new weight. It is float32 whatever the precision, and zero until it is assigned."""
    return keras.Variable("zeros", shape, "float32", autocast=False)


class Module:
    """The base of every layer and model. Its weights are named by their attribute paths.

    Checkpoints store those names, and seeded first weights are drawn in the order in which the
    attributes were set. So neither the names nor the order can change.
    """

    def weights(self) -> dict[str, keras.Variable]:
        """Returns every weight, under a name like "bert.layers.0.attention.query.kernel"."""
        weights = {}
        for name, value in vars(self).items():
            if isinstance(value, keras.Variable):
                weights[name] = value
            elif isinstance(value, Module):
                weights |= value.weights_under(name)
            elif isinstance(value, list):
                for index, module in enumerate(value):
                    weights |= module.weights_under(f"{name}.{index}")
        return weights

    def weights_under(self, path: str) -> dict[str, keras.Variable]:
        """Returns `weights()` as they are named in a model that has this module at `path`."""
        return {f"{path}.{name}": variable for name, variable in self.weights().items()}

    def modules(self) -> dict[str, "Module"]:
        """Returns every module within this one, under the path that its weights' names have."""
        children = {name: x for name, x in vars(self).items() if isinstance(x, Module)}
        for name, value in vars(self).items():
            if isinstance(value, list):
                children |= {f"{name}.{index}": module for index, module in enumerate(value)}
        return children | {
            f"{name}.{path}": module
            for name, child in children.items()
            for path, module in child.modules().items()
        }

    def arrays(self) -> Arrays:
        return {name: variable.numpy() for name, variable in self.weights().items()}

    def assign(self, arrays: Mapping[str, np.ndarray], source: str = "The checkpoint") -> None:
        """Sets every weight, and ignores other arrays. `source` names the arrays in messages."""
        for name, variable in self.weights().items():
            if name not in arrays:
                raise UserError(f"{source} has no tensor {name}.")
            if arrays[name].shape != tuple(variable.shape):
                raise UserError(
                    f"{source} holds {name} with shape {arrays[name].shape}, and the model "
                    f"needs {tuple(variable.shape)}."
                )
            variable.assign(arrays[name])


class Dropout:
    """The dropout of one forward pass. Without a source of random bytes, it is off.

    Each call draws the next bytes, so a seeded run depends on the order of the calls.
    """

    def __init__(self, random_bytes: Callable[[int], Tensor] | None = None) -> None:
        self._random_bytes = random_bytes

    def __call__(self, x: Tensor, rate: float) -> Tensor:
        if self._random_bytes is None or rate == 0:
            return x
        # Random numbers are costly, so each element gets one byte, and the rate steps by 1/256.
        draws = ops.reshape(self._random_bytes(math.prod(x.shape)), x.shape)
        threshold = min(max(round(rate * _BYTE_VALUES), 1), _BYTE_VALUES - 1)
        keep = ops.cast(draws >= threshold, x.dtype)
        return x * (keep * (_BYTE_VALUES / (_BYTE_VALUES - threshold)))


class Adapter(Module):
    """A change of low rank to a dense layer, which stands for `SCALE * down @ up`."""

    SCALE = 2

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        self.down = weight(inputs, rank)
        self.up = weight(rank, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        """Maps [tokens, inputs] to [tokens, outputs]."""
        narrow = ops.matmul(x, ops.cast(self.down, x.dtype)) * self.SCALE
        return ops.matmul(narrow, ops.cast(self.up, x.dtype))


class Dense(Module):
    def __init__(self, inputs: int, outputs: int, use_bias: bool = True) -> None:
        self.kernel = weight(inputs, outputs)
        self.bias = weight(outputs) if use_bias else None
        self.adapter: Adapter | None = None  # Training may add one.

    def __call__(self, x: Tensor) -> Tensor:
        if None in tuple(x.shape):  # In a compiled graph, reshaping keeps operations from fusing.
            y = ops.matmul(x, self.kernel)
            return y if self.bias is None else y + self.bias
        shape = (*x.shape[:-1], self.kernel.shape[1])
        # One large matrix product is much faster than a batch of small ones.
        tokens = ops.reshape(x, (-1, x.shape[-1]))
        y = ops.matmul(tokens, ops.cast(self.kernel, x.dtype))
        if self.adapter:
            y = y + self.adapter(tokens)
        if cpu.uses_fast_path(x):
            # Reshaping first keeps TensorFlow from fusing the bias into a slower kind of product.
            y = ops.reshape(y, shape)
        if self.bias is not None:
            y = y + ops.cast(self.bias, x.dtype)
        return ops.reshape(y, shape)

    def zero_padded(self, inputs: int = 0, outputs: int = 0) -> Self:
        """Returns this layer with more inputs, which it ignores, and more outputs, which are 0."""
        padded = copy.copy(self)
        padded.kernel = ops.pad(self.kernel, [(0, inputs), (0, outputs)])
        padded.bias = None if self.bias is None else ops.pad(self.bias, [(0, outputs)])
        if self.adapter:
            padded.adapter = copy.copy(self.adapter)
            padded.adapter.down = ops.pad(self.adapter.down, [(0, inputs), (0, 0)])
            padded.adapter.up = ops.pad(self.adapter.up, [(0, 0), (0, outputs)])
        return padded


class LayerNorm(Module):
    def __init__(self, width: int, epsilon: float, use_bias: bool = True) -> None:
        self.scale = weight(width)
        self.bias = weight(width) if use_bias else None
        self.epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        # It is written in the very form that OpenVINO recognizes as one operation, as GELU is.
        y = ops.cast(x, "float32")
        y = y - ops.mean(y, [-1], keepdims=True)
        std = ops.sqrt(ops.mean(ops.square(y), [-1], keepdims=True) + self.epsilon)
        y = y * std**-1 * self.scale
        return ops.cast(y if self.bias is None else y + self.bias, x.dtype)


class Embedding(Module):
    def __init__(self, count: int, width: int) -> None:
        self.table = weight(count, width)

    def __call__(self, ids: Tensor) -> Tensor:
        # The reshape makes the gradient dense. A sparse one, added to that of `logits`, would
        # become a scatter of the whole table.
        return ops.take(ops.reshape(self.table, self.table.shape), ids, axis=0)

    def logits(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Uses the table as a tied output layer: [..., width] -> float32 [..., count]."""
        table = ops.transpose(ops.cast(self.table, x.dtype))
        logits = ops.matmul(ops.reshape(x, (-1, x.shape[-1])), table)
        logits = ops.reshape(logits, (*x.shape[:-1], logits.shape[-1]))
        # The CPU's fast loss reads bfloat16 logits as they are.
        if not (cpu.uses_fast_path(logits) and x.dtype == "bfloat16"):
            logits = ops.cast(logits, "float32")
        return logits if bias is None else logits + ops.cast(bias, logits.dtype)


class FeedForward(Module):
    def __init__(
        self, width: int, inner_width: int, activation: Activation, use_bias: bool = True
    ) -> None:
        self.expand = Dense(width, inner_width, use_bias)
        self.contract = Dense(inner_width, width, use_bias)
        self.inner_width = inner_width
        self.activation = activation

    def __call__(
        self, x: Tensor, inner_dropout: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Tensor:
        expand, contract = self.expand, self.contract
        if padding := cpu.padding_units(x, self.inner_width):
            expand = expand.zero_padded(outputs=padding)
            contract = contract.zero_padded(inputs=padding)
        return contract(inner_dropout(activate(expand(x), self.activation)))


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "relu":
        return ops.relu(x)
    return _tanh_gelu(x) if activation == "gelu_new" else _gelu(x)


# Both GELUs are spelt out: on a CPU, the stock one's erfc and pow cost as much as a matrix product.
@cpu.fused
def _gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (1 + ops.erf(x / math.sqrt(2)))


@cpu.fused
def _tanh_gelu(x: Tensor) -> Tensor:
    half, slope = x * 0.5, math.sqrt(2 / math.pi)
    return half + half * ops.tanh(x * (slope + 0.044715 * slope * ops.square(x)))


class KeysValues(NamedTuple):
    """What queries attend to. Kept between decoding steps, it is a layer's key-value cache."""

    keys: Tensor  # [batch, heads, length, head width]
    values: Tensor  # [batch, heads, length, head width]


class Attention(Module):
    """Multi-head attention, whose keys and values are projected in a step of their own.

    Self-attention is `attention(x, attention.project_kv(x), …)`. Cross-attention projects the
    encoder's output instead, and a decoder passes its key-value cache.
    """

    def __init__(self, width: int, heads: int, dropout_rate: float, use_bias: bool = True) -> None:
        self.query = Dense(width, width, use_bias)
        self.key = Dense(width, width, use_bias)
        self.value = Dense(width, width, use_bias)
        self.output = Dense(width, width, use_bias)
        self.heads = heads
        self.dropout_rate = dropout_rate

    def project_kv(self, x: Tensor) -> KeysValues:
        return KeysValues(self._split_heads(self.key(x)), self._split_heads(self.value(x)))

    def __call__(
        self,
        x: Tensor,
        kv: KeysValues,
        bias: Tensor,
        dropout: Dropout,
        apply_rope: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> Tensor:
        """`x` is [batch, queries, width], and `bias` is float32 [batch, 1, queries, keys].

        `apply_rope` rotates the queries, in a model with rotary positions.
        """
        queries = apply_rope(self._split_heads(self.query(x)))
        queries = queries * queries.shape[-1] ** -0.5
        scores = ops.matmul(queries, ops.transpose(kv.keys, (0, 1, 3, 2)))
        probs = ops.cast(ops.softmax(ops.cast(scores, "float32") + bias), x.dtype)
        attended = ops.matmul(dropout(probs, self.dropout_rate), kv.values)
        return self.output(ops.reshape(ops.transpose(attended, (0, 2, 1, 3)), ops.shape(x)))

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshapes [batch, length, width] to [batch, heads, length, head width]."""
        shape = (*ops.shape(x)[:2], self.heads, x.shape[-1] // self.heads)
        return ops.transpose(ops.reshape(x, shape), (0, 2, 1, 3))


def same_sequence(query_ids: Tensor, key_ids: Tensor) -> Tensor:
    """Returns which pairs of tokens belong to the same post, as bool [batch, queries, keys]."""
    return ops.equal(query_ids[:, :, None], key_ids[:, None, :])


def attention_bias(allowed: Tensor) -> Tensor:
    """Turns a bool mask, [batch, queries, keys], into what `Attention` adds to its scores."""
    return (ops.cast(allowed, "float32")[:, None] - 1) * _MASKED_SCORE


def positions_in_sequence(sequence_ids: Tensor) -> Tensor:
    """Returns each token's position in its own post: [1, 1, 1, 2, 2] -> [0, 1, 2, 0, 1]."""
    indices = ops.arange(ops.shape(sequence_ids)[1], dtype="int32")
    earlier = same_sequence(sequence_ids, sequence_ids) & (indices[None, :] < indices[:, None])
    return ops.sum(ops.cast(earlier, "int32"), -1)


def take_positions(x: Tensor, positions: Tensor) -> Tensor:
    """Gathers `positions`, [batch, count], from [batch, length, …], giving [batch, count, …]."""
    batch, length, *rest = ops.shape(x)
    flat_positions = positions + length * ops.arange(batch, dtype="int32")[:, None]
    return ops.take(ops.reshape(x, (batch * length, *rest)), flat_positions, axis=0)


class Past(Protocol):
    """What a decoder's tokens may attend to.

    A decoder has one forward pass. It is given a `PackedPast` to read whole rows, as in training,
    and a `CachedPast` to generate.
    """

    positions: Tensor  # [batch or 1, tokens]
    bias: Tensor  # [batch or 1, 1, tokens, keys]

    def update(self, layer: int, new: KeysValues) -> KeysValues:
        """Takes a layer's keys and values of the new tokens, and returns all that it attends to."""


class PackedPast:
    """A causal mask over packed rows: a token attends to itself and to its post's earlier ones."""

    def __init__(self, sequence_ids: Tensor) -> None:
        indices = ops.arange(ops.shape(sequence_ids)[1], dtype="int32")
        same_post = same_sequence(sequence_ids, sequence_ids)
        self.positions = positions_in_sequence(sequence_ids)
        self.bias = attention_bias(same_post & (indices[None, :] <= indices[:, None]))

    def update(self, layer: int, new: KeysValues) -> KeysValues:
        return new


class CachedPast:
    """The key-value cache for one pass over `new_tokens` more tokens.

    The given cache has one entry for each layer, or is empty before the first token. After the
    pass, the attribute `kv_cache` holds the old tokens and the new ones.
    """

    def __init__(self, kv_cache: Sequence[KeysValues], new_tokens: int) -> None:
        self._old_cache = kv_cache
        self.kv_cache: list[KeysValues] = []
        cached_tokens = ops.shape(kv_cache[0].keys)[2] if kv_cache else 0
        self.positions = cached_tokens + ops.arange(new_tokens)[None]
        key_positions = ops.arange(cached_tokens + new_tokens)
        self.bias = attention_bias(key_positions <= self.positions[:, :, None])

    def update(self, layer: int, new: KeysValues) -> KeysValues:
        kv = new
        if self._old_cache:
            old = self._old_cache[layer]
            kv = KeysValues(
                ops.concatenate([old.keys, new.keys], axis=2),
                ops.concatenate([old.values, new.values], axis=2),
            )
        self.kv_cache.append(kv)
        return kv
