"""Loads TensorFlow to suit the processor, and without its page of start-up notices."""

import contextlib
import ctypes
import glob
import logging
import os
import platform
import sys
from collections.abc import Iterator
from importlib import util
from pathlib import Path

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


def has_visible_gpu() -> bool:
    """True if the machine has an NVIDIA GPU that CUDA_VISIBLE_DEVICES does not hide."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1")
    return not is_hidden and any(map(glob.glob, _DEVICE_FILES))


def why_no_gpu() -> str:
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
