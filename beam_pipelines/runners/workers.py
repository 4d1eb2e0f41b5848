"""Local worker processes that outlive one pipeline.

Beam's multi_processing mode starts new ones for each pipeline, which costs seconds of imports.
A run of prepare is six pipelines, so its workers are started once. For each pipeline, a worker is
sent a line on its standard input, with the address at which the runner waits for it.
"""

import gc
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from typing import Any

from apache_beam.transforms import environments

from beam_pipelines.core.base import processes
from beam_pipelines.runners.beam_internals import GrpcWorkerHandler, SdkHarness, WorkerHandler

_URN = "rondine:env:local_pool:v1"
# By default glibc returns each large array's pages to the system, which has to clear them again for
# the next block. With these it keeps them until `release_memory`. Other systems ignore the names.
_VARIABLES = processes.SYSTEM_ALLOCATOR | {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_TOP_PAD_": str(16 << 20),
}
# Beam passes a handler only the bytes of its environment, so pools are looked up by name.
_pools: dict[bytes, "WorkerPool"] = {}


class WorkerPool(environments.Environment):
    """Worker processes, as an environment to give FnApiRunner. `close` it when the run ends."""

    def __init__(self, size: int) -> None:
        super().__init__(capabilities=environments.python_sdk_capabilities())
        self._name = str(id(self)).encode()
        _pools[self._name] = self
        self._processes = [
            processes.start_module(__name__, variables=_VARIABLES) for _ in range(size)
        ]
        self._in_turn = itertools.cycle(self._processes)
        self._connections: list[Any] = []
        for process in self._processes:
            threading.Thread(target=self._abort_on_exit, args=[process], daemon=True).start()

    def to_runner_api_parameter(self, context: object) -> tuple[str, bytes]:
        return _URN, self._name

    def connect_worker(self, connection: Any, address: str, worker_id: str) -> None:
        """Sends the next process to the runner at `address`, whose control connection this is."""
        process = next(self._in_turn)
        self._connections.append(connection)
        if process.poll() is not None or process.stdin is None:
            raise _worker_died(process)
        process.stdin.write(json.dumps([address, worker_id]).encode() + b"\n")
        process.stdin.flush()

    def close(self) -> None:
        del _pools[self._name]
        self._connections = []
        for process in self._processes:
            process.kill()
            process.communicate()

    def _abort_on_exit(self, process: subprocess.Popen) -> None:
        """Fails the pipeline when a worker dies. Beam would wait for it for ever."""
        process.wait()
        for connection in self._connections:
            connection.abort(_worker_died(process))


@WorkerHandler.register_environment(_URN, bytes)
class _PoolHandler(GrpcWorkerHandler):
    """Stands for one worker in one pipeline. It borrows a process from the pool."""

    def __init__(self, pool_name: bytes, *beam_arguments: Any) -> None:
        super().__init__(*beam_arguments)
        self._pool = _pools[pool_name]

    def start_worker(self) -> None:
        self._pool.connect_worker(self.control_conn, self.control_address, self.worker_id)

    def stop_worker(self) -> None:
        """Closing the control connection has already sent the process back to waiting."""


def _worker_died(process: subprocess.Popen) -> ChildProcessError:
    return ChildProcessError(
        f"A worker process died (status {process.returncode}), perhaps for lack of memory. Run "
        "the same command to go on, with a lower --direct_num_workers if need be."
    )


def _serve() -> None:
    """Works for one pipeline after another, and ends when the parent's pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    # Beam prints a failure's traceback here, and also sends it to the parent, which reports it.
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    gc.freeze()  # This spares every garbage collection a walk through all that Beam imported.
    requests: queue.SimpleQueue[list[str]] = queue.SimpleQueue()

    def work() -> None:
        try:
            while True:
                address, worker_id = requests.get()
                SdkHarness(address, worker_id=worker_id, state_cache_size=0).run()
                processes.release_memory()
        finally:
            os._exit(1)

    threading.Thread(target=work, daemon=True).start()
    for line in sys.stdin:
        requests.put(json.loads(line))
    os._exit(0)


if __name__ == "__main__":
    _serve()
