"""Finds the hardware, and the distribution strategy and precision that suit it.

On a few CPU cores, a small model's operations are so short that sharing each one between cores
costs much of what it saves. So each core takes its own rows of a batch through the forward and
backward pass instead. One core's share is called a lane.
"""

import contextlib
import functools
import math
import os
from dataclasses import dataclass
from importlib import metadata

import tensorflow as tf

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.processes import usable_cores
from beam_pipelines.errors import UserError
from trainer.families.config import ModelConfig
from trainer.models import backend, cpu
from trainer.training.objective import ROW_WEIGHT, Batch
from trainer.training.options import RunOptions

TPU_WHEEL = "tensorflow-tpu==2.19.1"

_STEPS_PER_CALL = {"CPU": 1, "GPU": 10, "TPU": 100}

_MOST_LANES = 4  # Each lane adds to the tracing, and to the gradients that must be summed.
_FEWEST_ROWS_IN_A_LANE = 2
# A narrower model has less to gain than a second lane takes to trace. A wider one shares its
# operations well, and has no memory to spare for more gradients.
_WIDTHS_FOR_LANES = range(128, 257)


@dataclass(frozen=True)
class Devices:
    """Where a run computes, and how."""

    strategy: tf.distribute.Strategy
    kind: str = "CPU"
    precision: str = "float32"
    xla: bool = False  # Whether the step asks for XLA itself. TPUStrategy compiles it regardless.
    steps_per_call: int = 1
    is_chief: bool = True  # Of several worker processes, only the chief writes and prints.
    tunes_for_cpu: bool = False  # Whether the step takes the shortcuts of `models.cpu`.
    lanes: int = 1

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync

    def say(self, message: str) -> None:
        """Prints a line once for the whole cluster."""
        if self.is_chief:
            say(message)

    def __str__(self) -> str:
        hardware = f"{self.replicas} {self.kind}s" if self.replicas > 1 else f"one {self.kind}"
        strategy = type(self.strategy).__name__
        notes = [strategy.replace("CollectiveAllReduce", "MultiWorkerMirrored"), self.precision]
        if self.xla:
            notes.append("XLA")
        if self.lanes > 1:
            notes.append(f"{self.lanes} lanes")
        return f"{hardware} ({', '.join(notes)})"


def connect(options: RunOptions) -> Devices:
    """Finds the devices. It must come before other TensorFlow work, or no cluster can be joined."""
    kind = _choose_kind(options)
    is_chief = True
    if kind == "TPU":
        strategy = _connect_tpu(options.tpu_name or "local")
    elif in_cluster():
        strategy = _join_workers()
        is_chief = strategy.extended.should_checkpoint
    elif kind == "GPU" and len(tf.config.list_logical_devices("GPU")) > 1:
        strategy = mirrored()
    else:
        strategy = tf.distribute.OneDeviceStrategy(f"/{kind}:0")

    precision = _fastest_precision(kind) if options.precision == "auto" else options.precision
    if kind == "TPU" and precision == "float16":
        raise UserError("A TPU has no float16. Use --precision=bfloat16.")
    if kind == "CPU" and options.xla and not cpu.has_xla():
        raise UserError("This build of TensorFlow has no XLA for the CPU. Leave out --xla.")
    wants_xla = kind == "GPU" if options.xla is None else options.xla
    return Devices(
        strategy,
        kind,
        precision,
        xla=wants_xla and kind != "TPU",
        steps_per_call=options.steps_per_call or _STEPS_PER_CALL[kind],
        is_chief=is_chief,
        tunes_for_cpu=kind == "CPU" and options.xla is None,
        lanes=_lane_count() if kind == "CPU" else 1,
    )


def in_cluster() -> bool:
    """True if this process is one of several workers."""
    return bool(os.environ.get("TF_CONFIG"))


@functools.cache
def mirrored(names: tuple[str, ...] | None = None) -> tf.distribute.Strategy:
    """Returns the process's one strategy, as a second would reuse the first's collective keys."""
    return tf.distribute.MirroredStrategy(names)


def may_use_lanes(options: RunOptions) -> bool:
    """True if `connect` will find a lone CPU that it may tune. It does not start TensorFlow."""
    return not in_cluster() and options.xla is None and _choose_kind(options) == "CPU"


def enable_lanes(options: RunOptions, config: ModelConfig) -> None:
    """Gives each operation one thread, if lanes suit the run. That lasts as long as the process."""
    batch_size = options.train_batch_size or config.training.train_batch_size
    rows, cores = batch_size // options.gradient_accumulation_steps, usable_cores()
    divides_evenly = rows % cores == 0 and rows // cores >= _FEWEST_ROWS_IN_A_LANE
    if 1 < cores <= _MOST_LANES and divides_evenly and config.width in _WIDTHS_FOR_LANES:
        # It is too late if TensorFlow has started, as it must to read another tool's records.
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)


def split_into_lanes(batch: Batch, lanes: int) -> list[Batch]:
    """Splits the rows into equal parts. There are fewer than `lanes` if that does not divide."""
    lanes = math.gcd(lanes, batch[ROW_WEIGHT].shape[0])
    if lanes == 1:
        return [batch]
    parts = {name: tf.split(x, lanes) for name, x in batch.items()}
    return [{name: x[lane] for name, x in parts.items()} for lane in range(lanes)]


def _lane_count() -> int:
    are_enabled = tf.config.threading.get_intra_op_parallelism_threads() == 1
    return min(usable_cores(), _MOST_LANES) if are_enabled else 1


def _choose_kind(options: RunOptions) -> str:
    if options.tpu_name or options.device == "tpu":
        return "TPU"
    if options.device == "auto" and tf.config.list_physical_devices("TPU"):
        return "TPU"
    return "GPU" if backend.use_gpu(options.device) else "CPU"


def _connect_tpu(name: str) -> tf.distribute.Strategy:
    try:
        metadata.version("tensorflow-tpu")
    except metadata.PackageNotFoundError:
        raise UserError(f"This TensorFlow cannot drive a TPU: install {TPU_WHEEL}.") from None
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (ValueError, RuntimeError, OSError, tf.errors.OpError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"Cannot reach the TPU {name!r} (--tpu_name): {reason}") from None


def _join_workers() -> tf.distribute.Strategy:
    try:
        return tf.distribute.MultiWorkerMirroredStrategy()
    except ValueError as error:
        raise UserError(f"TF_CONFIG does not describe a cluster: {error}") from None


def _fastest_precision(kind: str) -> str:
    if kind == "TPU":
        return "bfloat16"
    if kind == "GPU":
        oldest = min(
            tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0))
            for gpu in tf.config.list_physical_devices("GPU")
        )
        if oldest >= (8, 0):
            return "bfloat16"
        return "float16" if oldest >= (7, 0) else "float32"
    return "bfloat16" if backend.cpu_has_bfloat16() else "float32"
