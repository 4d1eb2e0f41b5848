"""Fast paths for a CPU, which give the same results as the plain code.

On a CPU, XLA cannot be given the whole step, because its matrix products are slower than oneDNN's.
The fast paths are taken only within `fast_paths`, and only for large tensors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import tensorflow as tf

_MIN_ELEMENTS = 2**17  # With fewer, there is less to save than compiling costs.
_FLOATS_IN_A_PAGE = 1024
_FLOATS_IN_A_CACHE_LINE = 16
_SMALLEST_PROB = 2.0**-126  # Below it, a float32 counts as zero.

_is_enabled = ContextVar("cpu_fast_paths", default=False)
_compiled = functools.partial(tf.function, jit_compile=True, autograph=False)


@functools.cache
def has_xla() -> bool:
    """True if XLA compiles for the CPU. In TensorFlow's TPU build it does not, whatever it says."""
    try:
        with tf.init_scope():
            _compiled(tf.negative)(tf.ones(1))
    except tf.errors.OpError:
        return False
    return True


@contextlib.contextmanager
def fast_paths(enabled: bool) -> Iterator[None]:
    """Turns the fast paths on or off for whatever is traced inside it."""
    token = _is_enabled.set(enabled)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def fused(function: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    """Gives an elementwise function a fast path: one compiled loop, and one for its gradient."""

    @_compiled
    def forward(x: tf.Tensor) -> tf.Tensor:
        return tf.cast(function(tf.cast(x, tf.float32)), x.dtype)

    @_compiled
    def backward(x: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
        # Recomputing the forward pass is quicker than storing and loading its values.
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = forward.python_function(x)
        return tape.gradient(y, x, upstream)

    @tf.custom_gradient
    def compiled(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return forward(x), functools.partial(backward, x)

    return lambda x: compiled(x) if uses_fast_path(x) else function(x)


def losses_and_hits(labels: tf.Tensor, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each token's cross-entropy, and 1.0 where its label is the likeliest class.

    `labels` is [tokens], and `logits` [tokens, classes]. The logits are read once, in their own
    precision. A loss is capped at 87, but its gradient is not.
    """

    @tf.custom_gradient
    def through_softmax(logits: tf.Tensor) -> tuple[tuple[tf.Tensor, ...], Callable]:
        probs = tf.nn.softmax(logits)
        label_probs = tf.gather(probs, labels, batch_dims=1)
        # Positive floats rank as their bits do, and a maximum of bfloat16s is not vectorized.
        bits = tf.int16 if probs.dtype == tf.bfloat16 else tf.int32
        hits = tf.bitcast(label_probs, bits) >= tf.reduce_max(tf.bitcast(probs, bits), 1)
        losses = -tf.math.log(tf.cast(label_probs, tf.float32) + _SMALLEST_PROB)

        def gradient(for_losses: tf.Tensor, for_hits: tf.Tensor) -> tf.Tensor:
            return _logit_gradients(probs, labels, for_losses)

        return (losses, tf.cast(hits, tf.float32)), gradient

    return through_softmax(logits)


@_compiled
def _logit_gradients(probs: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Returns the gradient of the weighted cross-entropy with respect to the logits."""
    one_hot = tf.cast(tf.range(probs.shape[1]) == labels[:, None], tf.float32)
    return tf.cast((tf.cast(probs, tf.float32) - one_hot) * weights[:, None], probs.dtype)


def padding_units(x: tf.Tensor, width: int) -> int:
    """Returns how many units of zeros to add to a layer that maps `x` to this width.

    Rows that lie whole pages apart compete for one set of the cache, and a product of them runs at
    as little as half its speed. In bfloat16 the padding gains nothing.
    """
    if uses_fast_path(x) and x.dtype == tf.float32 and width % _FLOATS_IN_A_PAGE == 0:
        return _FLOATS_IN_A_CACHE_LINE
    return 0


def uses_fast_path(x: tf.Tensor) -> bool:
    """True if the fast paths are on, and `x` is large enough for them."""
    return _is_enabled.get() and x.shape.num_elements() >= _MIN_ELEMENTS and has_xla()
