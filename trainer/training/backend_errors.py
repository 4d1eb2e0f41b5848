"""Turns TensorFlow's errors, from the record files that it opens by itself, into one line."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from beam_pipelines.errors import UserError

READ_ERRORS = (
    tf.errors.NotFoundError,
    tf.errors.DataLossError,
    tf.errors.PermissionDeniedError,
    tf.errors.UnauthenticatedError,
)
_LOST_CONNECTION = (tf.errors.UnavailableError, tf.errors.AbortedError)

# These surround the cause: the Python stack of a graph's node, and the names of nodes and ops.
_STACK = re.compile(r"\A.*\n  File [^\n]*\n", re.DOTALL)
_NODES = re.compile(r"\[\[.*?\]\]|\{\{.*?\}\}|\[Op:.*", re.DOTALL)


def in_one_line(error: tf.errors.OpError) -> str:
    """Returns the whole cause, since Cloud Storage's reason and path come several lines down."""
    return " ".join(_NODES.sub("", _STACK.sub("", error.message)).split())


@contextlib.contextmanager
def explaining_failures() -> Iterator[None]:
    """Makes a UserError of a failed read or a full device. Any other error keeps its traceback."""
    try:
        yield
    except (*READ_ERRORS, *_LOST_CONNECTION) as error:
        raise UserError(in_one_line(error)) from None
    except tf.errors.ResourceExhaustedError as error:
        if "memory" not in error.message.lower() and "OOM" not in error.message:
            raise
        raise UserError(
            "The device ran out of memory. Raise --gradient_accumulation_steps, which does not "
            "change the result, or lower --train_batch_size."
        ) from None
