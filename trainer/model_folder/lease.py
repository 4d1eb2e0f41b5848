"""One writer at a time in a gs:// folder, where no lock dies with its process.

The holder rewrites one object every few seconds. A newcomer watches it: if it changes the holder
lives, and if it stands still the newcomer takes it. No two machines' clocks are compared.
"""

import contextlib
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator

from beam_pipelines.core.base import gcs
from beam_pipelines.core.base.files import Folder
from beam_pipelines.errors import UserError

LEASE = "writer.lease"

_SECONDS_BETWEEN_RENEWALS = 5.0  # An object takes one write a second at most.
_RENEWALS_MISSED_BY_THE_DEAD = 6


class Lease:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._path = folder.path, folder.join(LEASE)
        self._own = f"{socket.gethostname()} {uuid.uuid4().hex}".encode()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._take()
        done = threading.Event()
        renewing = threading.Thread(target=self._keep_renewing, args=[done], daemon=True)
        renewing.start()
        try:
            yield
        finally:
            done.set()
            renewing.join()
            with contextlib.suppress(OSError, UserError):  # Left behind, it lapses.
                gcs.delete_generation(self._path, self.confirm())

    def confirm(self) -> int:
        """Call before writing: a holder that was paused for long may have been replaced."""
        holder, generation = gcs.read_generation(self._path)
        if holder != self._own:
            raise UserError(f"Another Rondine process has taken over {self._folder}.")
        return generation

    def _take(self) -> None:
        holder, generation = gcs.read_generation(self._path)
        if generation:
            host = holder.decode(errors="replace").partition(" ")[0]
            print(f"Checking whether {host} still writes to {self._folder}.", file=sys.stderr)
            for _ in range(_RENEWALS_MISSED_BY_THE_DEAD):
                time.sleep(_SECONDS_BETWEEN_RENEWALS)
                if gcs.read_generation(self._path)[1] != generation:
                    break
        try:
            gcs.replace_generation(self._path, generation, self._own)
        except FileExistsError:
            raise UserError(f"Another Rondine process is writing to {self._folder}.") from None

    def _keep_renewing(self, done: threading.Event) -> None:
        while not done.wait(_SECONDS_BETWEEN_RENEWALS):
            with contextlib.suppress(OSError, UserError):  # The next write finds out.
                gcs.replace_generation(self._path, self.confirm(), self._own)
