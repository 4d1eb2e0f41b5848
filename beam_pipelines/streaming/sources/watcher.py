"""Says which files of a folder are new or changed, once they have stopped being written."""

import fcntl
import math
import os
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from beam_pipelines.core.base import files
from beam_pipelines.core.base.console import say
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.listing import SkippedFile, list_files, local_file

# The share of the time that listing may take: after a folder has changed, and otherwise.
_BUSY_SHARE = 0.2
_IDLE_SHARE = 0.005
_SECONDS_BETWEEN_LISTINGS = 1
_PATIENCE_SECONDS = 30  # Then it says why a file has not been read.


class _WaitingFile(NamedTuple):
    file: InputFile
    arrived: float
    unchanged_since: float


class Watcher:
    """Lists a folder from time to time, and holds each new or changed file until it settles."""

    def __init__(
        self,
        root: str,
        output: str,
        settle_seconds: float,
        is_consumed: Callable[[InputFile], bool],
    ) -> None:
        self._root, self._output, self._is_consumed = root, output, is_consumed
        self._is_local = files.is_local(root)
        self._settle_seconds = settle_seconds
        self._listed: dict[str, InputFile] = {}
        self._skipped: list[SkippedFile] = []
        self._faults: set[str] = set()
        self._waiting: dict[str, _WaitingFile] = {}
        self._warn_at: dict[str, float] = {}  # For each waiting file.
        self._folders: dict[str, int] = {}  # When each was last changed.
        self._listed_at, self._listing_cost = 0.0, 0.0

    def take_ready(self) -> list[_WaitingFile]:
        """Returns the files that have settled, oldest first. One comes again only if it changes."""
        if self._is_time_to_list():
            self._list()
        ready = [each for each in list(self._waiting.values()) if self._is_ready(each)]
        for each in ready:
            del self._waiting[each.file.path]
        self._warn_of_slow_files()
        return sorted(ready, key=lambda each: (each.file.modified, each.file.path))

    def take_skipped(self) -> list[SkippedFile]:
        """Returns the files that the latest listing skipped, once."""
        skipped, self._skipped = self._skipped, []
        return skipped

    def _warn_of_slow_files(self) -> None:
        due = time.time() + self._settle_seconds + _PATIENCE_SECONDS
        self._warn_at = {path: self._warn_at.get(path, due) for path in self._waiting}
        for path, moment in self._warn_at.items():
            if moment <= time.time():
                self._warn_at[path] = math.inf
                say(f"{path} is still being written. It will be read when its writer has finished.")

    def _is_time_to_list(self) -> bool:
        elapsed = abs(time.time() - self._listed_at)
        if elapsed >= max(self._listing_cost / _IDLE_SHARE, _SECONDS_BETWEEN_LISTINGS):
            return True
        if elapsed < self._listing_cost / _BUSY_SHARE:
            return False
        if not self._is_local:
            return elapsed >= _SECONDS_BETWEEN_LISTINGS
        # A new file changes its folder, and asking a folder is cheap however much it holds.
        return any(_changed_at(folder) != then for folder, then in self._folders.items())

    def _list(self) -> None:
        """Lists the folder, and makes each new or changed file wait until it has settled."""
        started, cpu = time.time(), time.thread_time()
        if self._is_local:
            os.stat(self._root)  # An unmounted folder is a fault, not an empty one.
        found = list_files(self._root, self._output)
        faults = {f"cannot read {each.filename}: {each.strerror}" for each in found.faults}
        for fault in sorted(faults - self._faults):
            say(f"warning: {fault}. It will be read when it can be.")
        for file in found.files:
            if file != self._listed.get(file.path) and not self._is_consumed(file):
                arrived = min(max(file.modified, self._listed_at or started), started)
                self._waiting[file.path] = _WaitingFile(file, arrived, time.time())
        self._listed = {file.path: file for file in found.files}
        self._folders, self._skipped, self._faults = found.folders, found.skipped, faults
        self._listed_at = time.time()
        self._listing_cost = time.thread_time() - cpu if self._is_local else time.time() - started

    def _is_ready(self, waiting: _WaitingFile) -> bool:
        """True if the file has been unchanged for long enough, and nobody has it open to write."""
        if not self._is_local:
            return True  # An object appears whole.
        if time.time() - waiting.unchanged_since < self._settle_seconds:
            return False
        path = waiting.file.path
        try:
            is_open = _is_open_for_writing(path)
            now = self._listed[path] = local_file(path, waiting.file.name)
        except OSError:  # The next listing says what is wrong, if it is still there.
            del self._waiting[path]
            self._listed.pop(path, None)
            return False
        if is_open or now != waiting.file:
            self._waiting[path] = _WaitingFile(now, time.time(), time.time())
            return False
        return True


def has_changed(file: InputFile) -> bool:
    """True if the file has changed or gone since it was listed."""
    if file.archive:
        return has_changed(file.archive)
    try:
        if files.is_local(file.path):
            return local_file(file.path, file.name).stamp != file.stamp
        return files.info(file.path) != files.FileInfo(
            file.path, file.size, file.modified, file.changed
        )
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def _changed_at(folder: str) -> int | None:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return None


def _is_open_for_writing(path: str) -> bool:
    """True if the file has a writer, in which case Linux refuses a read lease.

    It is false wherever that cannot be told.
    """
    if not hasattr(fcntl, "F_SETLEASE"):
        return False
    try:
        with open(path, "rb") as file:
            # A writer who comes just now signals the lease's holder, by default fatally.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
