"""Allows one writer at a time in a gs:// folder, where no lock is freed when its process dies.

The holder rewrites one object every few seconds. A second writer watches that object. If it
changes, the holder is alive; if not, the second takes over. No two machines' clocks are compared.
"""

import contextlib
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from beam_pipelines.core.base import gcs
from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from beam_pipelines.errors import UserError

LEASE = "writer.lease"

_SECONDS_BETWEEN_RENEWALS = 5.0  # An object takes one write a second at most.
_MISSED_RENEWALS_TO_EXPIRE = 6


class Lease:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._path = folder.path, folder.join(LEASE)
        self._identity = f"{socket.gethostname()} {uuid.uuid4().hex}".encode()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Acquires the lease, and renews it on a thread until the block ends."""
        self._acquire()
        done = threading.Event()
        renewing = threading.Thread(target=self._keep_renewing, args=[done], daemon=True)
        renewing.start()
        try:
            yield
        finally:
            done.set()
            renewing.join()
            with contextlib.suppress(OSError, UserError):  # A lease that is left behind expires.
                gcs.delete_generation(self._path, self.confirm())

    def confirm(self) -> int:
        """Returns the lease object's generation, or raises if another process has taken over.

        Call it before each write, since a holder that was paused for long may have been replaced.
        """
        holder, generation = gcs.read_generation(self._path)
        if holder != self._identity:
            raise UserError(f"Another Rondine process has taken over {self._folder}.")
        return generation

    def _acquire(self) -> None:
        holder, generation = gcs.read_generation(self._path)
        if generation:
            host = holder.decode(errors="replace").partition(" ")[0]
            say(f"Checking whether {host} still writes to {self._folder}.")
            for _ in range(_MISSED_RENEWALS_TO_EXPIRE):
                time.sleep(_SECONDS_BETWEEN_RENEWALS)
                if gcs.read_generation(self._path)[1] != generation:
                    break  # The holder has renewed it, so the write below is refused.
        try:
            gcs.replace_generation(self._path, generation, self._identity)
        except FileExistsError:
            raise UserError(f"Another Rondine process is writing to {self._folder}.") from None

    def _keep_renewing(self, done: threading.Event) -> None:
        while not done.wait(_SECONDS_BETWEEN_RENEWALS):
            with contextlib.suppress(OSError, UserError):  # The next `confirm` reports a loss.
                gcs.replace_generation(self._path, self.confirm(), self._identity)
