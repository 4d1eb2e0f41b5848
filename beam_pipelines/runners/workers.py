"""Local worker processes that outlive one pipeline.

Beam's multi_processing mode starts new ones for each pipeline, which costs seconds of imports.
A job here is six pipelines, so its workers are started once.
"""

import gc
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
_pools: dict[bytes, "WorkerPool"] = {}


class WorkerPool(environments.Environment):
    """The environment to give FnApiRunner. `close` it when the job ends."""

    def __init__(self, size: int) -> None:
        super().__init__(capabilities=environments.python_sdk_capabilities())
        self._name = str(id(self)).encode()
        _pools[self._name] = self
        self.processes = [
            processes.start_module(__name__, variables=processes.WORKER_VARIABLES)
            for _ in range(size)
        ]
        self.next_process = 0
        self.connections: list[Any] = []
        for process in self.processes:
            threading.Thread(target=self._watch, args=[process], daemon=True).start()

    def to_runner_api_parameter(self, context: object) -> tuple[str, bytes]:
        return _URN, self._name

    def close(self) -> None:
        del _pools[self._name]
        self.connections = []
        for process in self.processes:
            process.kill()
            process.communicate()

    def _watch(self, process: subprocess.Popen) -> None:
        """Beam would wait for a dead worker for ever."""
        process.wait()
        for connection in self.connections:
            connection.abort(_death(process))


@WorkerHandler.register_environment(_URN, bytes)
class _PoolHandler(GrpcWorkerHandler):
    def __init__(self, pool_name: bytes, *beam_arguments: Any) -> None:
        super().__init__(*beam_arguments)
        self._pool = _pools[pool_name]

    def start_worker(self) -> None:
        pool = self._pool
        process = pool.processes[pool.next_process % len(pool.processes)]
        pool.next_process += 1
        pool.connections.append(self.control_conn)
        if process.poll() is not None or process.stdin is None:
            raise _death(process)
        process.stdin.write(json.dumps([self.control_address, self.worker_id]).encode() + b"\n")
        process.stdin.flush()

    def stop_worker(self) -> None:
        """Closing the control connection has already sent the process back to waiting."""


def _death(process: subprocess.Popen) -> ChildProcessError:
    return ChildProcessError(
        f"A worker process died (status {process.returncode}), perhaps for lack of memory. Run "
        "the same command to go on, with a lower --direct_num_workers if need be."
    )


def _serve() -> None:
    """Works for one pipeline after another, and ends when the parent's pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Beam prints a failure's traceback here, and also sends it to the parent, which words it.
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    gc.freeze()  # Spares every collection a walk through all that Beam imported.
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
