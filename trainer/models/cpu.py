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

_FEWEST_ELEMENTS = 2**18  # With fewer, there is less to save than compiling costs.
_PAGE, _LINE = 1024, 16  # Of memory and of the cache, in float32s.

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


def spare_units(x: Tensor, width: int) -> int:
    """How many units of zeros to add to a layer that makes `x` this wide.

    Rows that lie whole pages apart compete for one set of the cache, and a product of them runs at
    as little as half its speed. In bfloat16 the padding gains nothing.
    """
    return _LINE if is_tuned(x) and x.dtype == tf.float32 and width % _PAGE == 0 else 0


def is_tuned(x: Tensor) -> bool:
    return _is_tuning.get() and x.shape.num_elements() >= _FEWEST_ELEMENTS and has_xla()
