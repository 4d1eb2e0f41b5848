"""What any of Rondine's processes may need: children, signals, and giving memory back."""

import contextlib
import functools
import gc
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

ValueT = TypeVar("ValueT")

# Python looks for cycles after every 700 new objects, which doubles the time of importing Beam.
OBJECTS_BETWEEN_COLLECTIONS = 50_000

# Arrow's own allocator keeps what other threads have freed, and is slower to clear fresh pages.
SYSTEM_ALLOCATOR = {"ARROW_DEFAULT_MEMORY_POOL": "system"}

_RUN_MODULE = (
    f"import gc, runpy, sys; gc.set_threshold({OBJECTS_BETWEEN_COLLECTIONS}); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)

_cache_clearers: list[Callable[[], None]] = []


def usable_cores() -> int:
    """Returns how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_module(
    module: str, *arguments: str, variables: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen:
    """Runs a module in a child process, which finds the same packages as this one.

    `options` go to `Popen`. Unless they say otherwise, the child reads from a pipe.
    """
    # A relative entry would mean another folder to a child that is given a `cwd`.
    python_path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = {**os.environ, **(variables or {}), "PYTHONPATH": python_path}
    command = [sys.executable, "-P", "-c", _RUN_MODULE, module, *arguments]
    options.setdefault("stdin", subprocess.PIPE)
    return subprocess.Popen(command, env=environment, **options)


@contextlib.contextmanager
def handling_signals(
    handler: Callable[[signal.Signals], None],
    signals: Iterable[signal.Signals] = (signal.SIGINT, signal.SIGTERM),
) -> Iterator[None]:
    """Calls `handler` for these signals inside the block, and then restores the old handlers.

    Only the main thread can handle signals, so on another this does nothing. A hang-up that is
    being ignored, as it is under nohup, stays ignored.
    """
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signals:
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue
                before = signal.signal(number, lambda caught, _: handler(signal.Signals(caught)))
                stack.callback(signal.signal, number, before)
        yield


def cached_until_release(load: Callable[..., ValueT]) -> Callable[..., ValueT]:
    """Caches what is slow to load, until `release_memory` is called at the end of a stage."""
    cached = functools.lru_cache(maxsize=2)(load)
    _cache_clearers.append(cached.cache_clear)
    return cached


def release_memory() -> None:
    """Gives memory back between stages, or a process would grow to the sum of their peaks."""
    import pyarrow  # Every command imports this module, and --help must be quick.

    for clear in _cache_clearers:
        clear()
    if gc.get_freeze_count():  # This is a worker. Elsewhere a collection takes half a second.
        gc.collect()
    pyarrow.default_memory_pool().release_unused()
    pyarrow.system_memory_pool().release_unused()  # This is malloc's, which NumPy uses too.
