"""Faster ways to the same results, for a training step on a CPU.

There XLA cannot be given the whole step, because its matrix products are slower than oneDNN's.
The shortcuts here are taken only inside `tuning`, and only for large tensors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import tensorflow as tf

from trainer.models.module import Tensor

_FEWEST_ELEMENTS = 2**17  # With fewer, there is less to save than compiling costs.
_PAGE, _LINE = 1024, 16  # Of memory and of the cache, in float32s.
_LEAST_SHARE = 2.0**-126  # Below it, a float32 counts as zero.

_is_tuning = ContextVar("is_tuning", default=False)
_compiled = functools.partial(tf.function, jit_compile=True, autograph=False)


@functools.cache
def has_xla() -> bool:
    """The TPU's build of TensorFlow has none for the CPU, though it says that it has XLA."""
    try:
        with tf.init_scope():
            _compiled(tf.negative)(tf.ones(1))
    except tf.errors.OpError:
        return False
    return True


@contextlib.contextmanager
def tuning(enabled: bool) -> Iterator[None]:
    """Trace the forward pass inside it."""
    before = _is_tuning.set(enabled)
    try:
        yield
    finally:
        _is_tuning.reset(before)


def fused(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """An elementwise function as one loop over memory, and its gradient as another."""

    @_compiled
    def forward(x: Tensor) -> Tensor:
        return tf.cast(function(tf.cast(x, tf.float32)), x.dtype)

    @_compiled
    def backward(x: Tensor, up: Tensor) -> Tensor:
        # Working the steps out again is quicker than storing and loading them.
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = forward.python_function(x)
        return tape.gradient(y, x, up)

    @tf.custom_gradient
    def one_loop(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return forward(x), functools.partial(backward, x)

    return lambda x: one_loop(x) if is_tuned(x) else function(x)


def losses_and_hits(labels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """[tokens] and [tokens, classes] -> cross-entropies, and whether each label is the likeliest.

    It reads the logits once, in their own precision. A loss stops at 87, but not its gradient.
    """

    @tf.custom_gradient
    def through_softmax(logits: Tensor) -> tuple[tuple[Tensor, Tensor], Callable[..., Tensor]]:
        shares = tf.nn.softmax(logits)
        own = tf.gather(shares, labels, batch_dims=1)
        # Positive floats rank as their bits do, and a maximum of bfloat16s is not vectorized.
        bits = tf.int16 if shares.dtype == tf.bfloat16 else tf.int32
        hits = tf.bitcast(own, bits) >= tf.reduce_max(tf.bitcast(shares, bits), 1)
        losses = -tf.math.log(tf.cast(own, tf.float32) + _LEAST_SHARE)
        return (losses, tf.cast(hits, tf.float32)), lambda up, _: _misses(shares, labels, up)

    return through_softmax(logits)


@_compiled
def _misses(shares: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    wanted = tf.cast(tf.range(shares.shape[1]) == labels[:, None], tf.float32)
    return tf.cast((tf.cast(shares, tf.float32) - wanted) * weights[:, None], shares.dtype)


def spare_units(x: Tensor, width: int) -> int:
    """How many units of zeros to add to a layer that makes `x` this wide.

    Rows that lie whole pages apart compete for one set of the cache, and a product of them runs at
    as little as half its speed. In bfloat16 the padding gains nothing.
    """
    return _LINE if is_tuned(x) and x.dtype == tf.float32 and width % _PAGE == 0 else 0


def is_tuned(x: Tensor) -> bool:
    return _is_tuning.get() and x.shape.num_elements() >= _FEWEST_ELEMENTS and has_xla()
