"""Turns a task's rows into each replica's batches.

Every host reads the same stream of raw rows, which is cheap, and parses and masks only its own
part of each batch. A batch is therefore the same however many hosts and replicas share it.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf

from trainer.models.layers import Tensor
from trainer.training.data.sources import no_autograph
from trainer.training.devices import Devices
from trainer.training.objective import ROW_WEIGHT, Batch, Objective, RowNoise
from trainer.training.options import RunOptions
from trainer.training.schedule import check_divisible

_EVAL_SEED = 0  # Evaluation noise is the same in every run, so that losses can be compared.


def train_batches(
    objective: Objective, devices: Devices, options: RunOptions, batch_size: int, first_row: int
) -> Iterator[Batch]:
    """Yields batches for ever. A replica's tensors are [micro-batches, rows, …]."""
    micro_batches = options.gradient_accumulation_steps
    check_divisible("train_batch_size", batch_size, devices.replicas, micro_batches)

    def for_host(host: tf.distribute.InputContext) -> tf.data.Dataset:
        seed = options.random_seed
        rows = objective.train.forever(seed, first_row, options.shuffle_buffer)
        batches = _host_batches(
            objective,
            host,
            rows,
            batch_size,
            seed,
            first_row=first_row,
            replica_shape=(micro_batches, -1),
        )
        return batches.prefetch(options.prefetch_buffer or tf.data.AUTOTUNE)

    return iter(_distribute(devices, for_host))


class EvalBatches:
    """Every evaluation row once, in batches of one shape. A replica's tensors are [rows, …]."""

    def __init__(
        self, objective: Objective, devices: Devices, batch_size: int, most_rows: int | None
    ) -> None:
        check_divisible("eval_batch_size", batch_size, devices.replicas, 1)
        assert objective.eval
        source = objective.eval
        count = min(source.rows, most_rows or source.rows)
        self.steps = math.ceil(count / batch_size)

        def for_host(host: tf.distribute.InputContext) -> tf.data.Dataset:
            rows = source.once().repeat().take(self.steps * batch_size)
            batches = _host_batches(objective, host, rows, batch_size, _EVAL_SEED, eval_rows=count)
            return batches.prefetch(tf.data.AUTOTUNE)

        self._dataset = _distribute(devices, for_host)

    def __iter__(self) -> Iterator[Batch]:
        batches = iter(self._dataset)
        return (next(batches) for _ in range(self.steps))


def _host_batches(
    objective: Objective,
    host: tf.distribute.InputContext,
    rows: tf.data.Dataset,
    batch_size: int,
    seed: int,
    *,
    first_row: int = 0,
    replica_shape: tuple[int, ...] = (-1,),
    eval_rows: int | None = None,
) -> tf.data.Dataset:
    """Yields the features of this host's part of each batch, one replica's share at a time.

    In evaluation, the rows past the first `eval_rows` only fill up the last batch, and weigh 0.
    """
    is_training = eval_rows is None
    size = batch_size // host.num_input_pipelines
    offset = size * host.input_pipeline_id
    replicas = host.num_replicas_in_sync // host.num_input_pipelines

    def prepare(index: Tensor, batch: Tensor) -> Batch:
        host_rows = tf.nest.map_structure(lambda x: x[offset : offset + size], batch)
        first = first_row + index * batch_size + offset
        features = objective.features(host_rows, RowNoise(seed, first, size), is_training)
        row_numbers = first + tf.range(size, dtype=tf.int64)
        is_real = tf.ones([size], tf.bool) if is_training else row_numbers < eval_rows
        features[ROW_WEIGHT] = tf.cast(is_real, tf.float32)
        return {
            name: tf.reshape(x, (replicas, *replica_shape, *x.shape[1:]))
            for name, x in features.items()
        }

    return (
        rows.batch(batch_size, drop_remainder=True)
        .enumerate()
        .map(prepare, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
        .unbatch()
    )


def _distribute(
    devices: Devices, for_host: Callable[[tf.distribute.InputContext], tf.data.Dataset]
) -> Iterable[Batch]:
    if devices.kind == "CPU" and isinstance(devices.strategy, tf.distribute.OneDeviceStrategy):
        # tf.data's autotuner has a thread that can miss the call to stop, and then delays the
        # exit by up to a minute. A distributed dataset always has one, so a lone CPU goes without.
        options = tf.data.Options()
        options.autotune.enabled = False
        return no_autograph(for_host)(tf.distribute.InputContext()).with_options(options)
    # Batches are always full. Looking out for a last, short one would make shapes dynamic.
    devices.strategy.extended.experimental_enable_get_next_as_optional = False
    return devices.strategy.distribute_datasets_from_function(no_autograph(for_host))
