"""Finds the hardware, and the strategy and precision that suit it."""

import functools
import os
from dataclasses import dataclass
from importlib import metadata

import tensorflow as tf

from beam_pipelines.errors import UserError
from trainer.models import backend, cpu
from trainer.models.backend import cpu_has_bfloat16
from trainer.training import lanes
from trainer.training.options import RunOptions

TPU_WHEEL = "tensorflow-tpu==2.19.1"

_STEPS_PER_CALL = {"CPU": 1, "GPU": 10, "TPU": 100}


@dataclass(frozen=True)
class Devices:
    strategy: tf.distribute.Strategy
    kind: str = "CPU"
    precision: str = "float32"
    xla: bool = False  # Whether the step asks for XLA itself. TPUStrategy compiles it regardless.
    steps_per_call: int = 1
    is_chief: bool = True  # Of several worker processes, only the chief writes and prints.
    tunes_for_cpu: bool = False  # Whether the step takes the shortcuts of `models.cpu`.
    lanes: int = 1  # How many parts of a batch's rows are worked on side by side.

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync

    def __str__(self) -> str:
        hardware = f"{self.replicas} {self.kind}s" if self.replicas > 1 else f"one {self.kind}"
        strategy = type(self.strategy).__name__.replace(
            "CollectiveAllReduce", "MultiWorkerMirrored"
        )
        more = ", XLA" * self.xla + f", {self.lanes} lanes" * (self.lanes > 1)
        return f"{hardware} ({strategy}, {self.precision}{more})"


def connect(options: RunOptions) -> Devices:
    """Call before any other TensorFlow work: a cluster cannot be joined later."""
    kind = _choose_kind(options)
    is_chief = True
    if kind == "TPU":
        strategy = _connect_tpu(options.tpu_name or "local")
    elif os.environ.get("TF_CONFIG"):
        strategy = _join_workers(kind)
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
    xla = kind != "TPU" and (kind == "GPU" if options.xla is None else options.xla)
    steps_per_call = options.steps_per_call or _STEPS_PER_CALL[kind]
    tunes_for_cpu = kind == "CPU" and options.xla is None
    parts = lanes.count() if kind == "CPU" else 1
    return Devices(strategy, kind, precision, xla, steps_per_call, is_chief, tunes_for_cpu, parts)


def is_one_tuned_cpu(options: RunOptions) -> bool:
    """Of what `connect` will find. Unlike that, it does not start TensorFlow."""
    is_alone = not os.environ.get("TF_CONFIG")
    return is_alone and options.xla is None and _choose_kind(options) == "CPU"


@functools.cache
def mirrored(names: tuple[str, ...] | None = None) -> tf.distribute.Strategy:
    """One for the process: a second would reuse the keys of the first one's collective ops."""
    return tf.distribute.MirroredStrategy(names)


def _choose_kind(options: RunOptions) -> str:
    if options.tpu_name or options.device == "tpu":
        return "TPU"
    if options.device == "cpu":
        return "CPU"
    if options.device == "auto" and tf.config.list_physical_devices("TPU"):
        return "TPU"
    if tf.config.list_physical_devices("GPU"):
        return "GPU"
    if options.device == "gpu" or backend.has_device():
        raise UserError(
            f"TensorFlow sees no GPU: {backend.why_unusable()}. To do without, give --device=cpu."
        )
    return "CPU"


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


def _join_workers(kind: str) -> tf.distribute.Strategy:
    if kind == "CPU":
        tf.config.set_visible_devices([], "GPU")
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
        return "bfloat16" if oldest >= (8, 0) else "float16" if oldest >= (7, 0) else "float32"
    return "bfloat16" if cpu_has_bfloat16() else "float32"
