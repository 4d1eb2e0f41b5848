"""Loads TensorFlow to suit the processor, and without its page of start-up notices."""

import contextlib
import ctypes
import functools
import glob
import logging
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from importlib import util
from pathlib import Path
from typing import Any

from beam_pipelines.core.base.console import say
from beam_pipelines.errors import UserError

# A machine with an NVIDIA driver has one of these.
_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so.1")
# TensorFlow's search path has all of pip's CUDA folders but cuSOLVER's. So cuSOLVER is loaded
# by its path, after the libraries that it needs.
_PRELOADED = (
    "nvjitlink/lib/libnvJitLink.so.12",
    "cublas/lib/libcublasLt.so.12",
    "cublas/lib/libcublas.so.12",
    "cusparse/lib/libcusparse.so.12",
    "cusolver/lib/libcusolver.so.11",
)


def load_tensorflow() -> None:
    """Call this before importing a module that needs TensorFlow.

    TF_CPP_MIN_LOG_LEVEL=0 shows the notices that it hides.
    """
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if platform.machine() == "x86_64":
        # TensorFlow turns oneDNN on for recent Intel processors only, but it helps others too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Reusing buffers saves a page fault for every 4 kB, which is 8% of a step on a CPU.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    # Otherwise the first process takes all of a GPU's memory, and leaves none for a prediction.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
    if "tensorflow" in sys.modules:
        return
    preload_libraries()
    with _silenced_stderr() if quiet else contextlib.nullcontext():
        import tensorflow as tf

        tf.config.list_physical_devices()  # The search for drivers is the other noisy part.
    if quiet:
        tf.get_logger().setLevel(logging.ERROR)


def cpu_has_bfloat16() -> bool:
    """True if the CPU has bfloat16 instructions. Emulating them is several times slower."""
    cpu = Path("/proc/cpuinfo")
    features = set(cpu.read_text().split()) if cpu.exists() else set()
    return bool(features & {"avx512_bf16", "amx_bf16"})


@contextlib.contextmanager
def _silenced_stderr() -> Iterator[None]:
    """Redirects the file descriptor, since C++ prints the notices before it reads its log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def preload_libraries() -> None:
    """Once a library is loaded, TensorFlow finds it by its name, wherever it lies."""
    for path in filter(None, map(_installed, _PRELOADED)):
        with contextlib.suppress(OSError):  # TensorFlow then finds no GPU, which is reported.
            ctypes.CDLL(path)


def use_gpu(device: str) -> bool:
    """Settles --device, after `load_tensorflow` and before any operation. True for a GPU.

    Otherwise every GPU is hidden from this process. One that cannot be used is named, with the
    reason, and is an error if `device` is "gpu".
    """
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    if device == "gpu" or (device == "auto" and (gpus or has_visible_gpu())):
        fault = _why_too_new(gpus) if gpus else f"TensorFlow sees no GPU: {_why_no_gpu()}."
        if fault is None:
            return True
        if device == "gpu":
            raise UserError(f"{fault} To do without, give --device=cpu.")
        _say_once(f"{fault} The CPU is used instead.")
    with contextlib.suppress(RuntimeError):  # A Python program may have begun to use them.
        tf.config.set_visible_devices([], "GPU")
    return False


_say_once = functools.cache(say)


def _why_too_new(gpus: list[Any]) -> str | None:
    """Names a GPU of a later generation than TensorFlow was built for, on which XLA would abort."""
    import tensorflow as tf

    targets = tf.sysconfig.get_build_info().get("cuda_compute_capabilities", ())
    # A target is named like sm_89, for the compute capability 8.9.
    newest = max((int(re.sub(r"\D", "", target)) // 10 for target in targets), default=math.inf)
    for details in map(tf.config.experimental.get_device_details, gpus):
        major, minor = details.get("compute_capability", (0, 0))
        if major > newest:
            return (
                f"The {details.get('device_name', 'GPU')} has compute capability {major}.{minor}, "
                f"which is too new for TensorFlow {tf.__version__}: it is built for up to {newest}."
            )
    return None


def has_visible_gpu() -> bool:
    """True if the machine has an NVIDIA GPU that CUDA_VISIBLE_DEVICES does not hide."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1")
    return not is_hidden and any(map(glob.glob, _DEVICE_FILES))


def _why_no_gpu() -> str:
    """Returns the likeliest reason why TensorFlow sees no GPU, as part of a sentence."""
    if not has_visible_gpu():
        return "this machine has no NVIDIA driver, or CUDA_VISIBLE_DEVICES hides its devices"
    if not all(map(_installed, _PRELOADED)):
        return "the CUDA libraries are missing. In Rondine's folder, run pip install -e '.[gpu]'"
    return "the driver may be too old for CUDA 12. TF_CPP_MIN_LOG_LEVEL=0 shows what failed"


def _installed(library: str) -> str | None:
    """Returns the path of a CUDA library that pip has installed, or None."""
    package = util.find_spec("nvidia")
    folders = (package and package.submodule_search_locations) or []
    return next(filter(os.path.exists, (f"{folder}/{library}" for folder in folders)), None)
