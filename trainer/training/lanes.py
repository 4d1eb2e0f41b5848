"""On a few cores, a small model trains faster if each core takes its own rows of a batch.

Its operations are so short that sharing each one between cores costs much of what it saves. A lane
is one core's rows, forward and backward, and every lane has its own gradients until they are added.
"""

import contextlib
import math
import os

import tensorflow as tf

from trainer.families.config import ModelConfig
from trainer.training.objective import ROW_WEIGHT, Batch
from trainer.training.options import RunOptions

_MOST_CORES = 4  # Each lane adds to the tracing, and to the gradients that must be summed.
_FEWEST_ROWS = 2  # In a lane.
# A narrower model has less to gain than a second lane takes to trace. A wider one shares its
# operations well, and has no memory to spare for more gradients.
_WIDTHS = range(128, 257)


def claim(options: RunOptions, config: ModelConfig) -> None:
    """Gives each operation one thread, if lanes suit the run. That lasts as long as the process."""
    batch_size = options.train_batch_size or config.training.train_batch_size
    rows, cores = batch_size // options.gradient_accumulation_steps, _cores()
    is_even = rows % cores == 0 and rows // cores >= _FEWEST_ROWS
    if 1 < cores <= _MOST_CORES and is_even and config.width in _WIDTHS:
        # Too late if TensorFlow has started, as it has to read another tool's files.
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)


def count() -> int:
    is_claimed = tf.config.threading.get_intra_op_parallelism_threads() == 1
    return min(_cores(), _MOST_CORES) if is_claimed else 1


def split(batch: Batch, lanes: int) -> list[Batch]:
    """Equal parts of the rows: fewer than `lanes`, if that is what it takes."""
    lanes = math.gcd(lanes, batch[ROW_WEIGHT].shape[0])
    if lanes == 1:
        return [batch]
    parts = {name: tf.split(x, lanes) for name, x in batch.items()}
    return [{name: x[lane] for name, x in parts.items()} for lane in range(lanes)]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
