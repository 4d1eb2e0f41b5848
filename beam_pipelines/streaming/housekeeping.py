"""Applies deletions and renews the report in a child process, while the service takes posts in.

The child is one more writer of the dataset, so it may be killed at any moment. It ends when its
standard input does, and so it never outlives the service.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading

from beam_pipelines.core.base.processes import start_module
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import Conflict, Log
from beam_pipelines.core.dataset.removal.remove import apply_due
from beam_pipelines.core.dataset.report.report import write_report_files
from beam_pipelines.core.dataset.writer import Writer
from beam_pipelines.errors import UserError
from beam_pipelines.streaming.sources.source import OUTAGES

_NICENESS = 5  # If cores are short, new posts go first.


def keep_house(writer: Writer) -> int:
    """Applies the removals that are due, renews the report, and returns how many posts left."""
    while True:
        with contextlib.suppress(Conflict):  # `remove` has cancelled a run.
            if writer.log.refresh().due:
                return apply_due(writer).posts  # It renews the report too.
            write_report_files(writer.log)
            return 0


class HousekeepingProcess:
    """One call of `keep_house` in a child process."""

    def __init__(self, writer: Writer) -> None:
        # Ctrl-C is for the service, so the child has a session of its own.
        self._child = start_module(__name__, stdout=subprocess.PIPE, start_new_session=True)
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):
            pickle.dump((writer.dataset, writer.log.owner, writer.cleaner), self._child.stdin)
            self._child.stdin.flush()

    @property
    def is_running(self) -> bool:
        return self._child.poll() is None

    def result(self) -> int | Exception:
        """Waits for the child, and returns how many posts it removed, or why it failed."""
        assert self._child.stdout
        answer = self._child.stdout.read()
        self.close()
        return pickle.loads(answer) if answer else OSError("its process has died")

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._child:
            self._child.kill()


def _exit_with_the_service() -> None:
    sys.stdin.buffer.read()
    os._exit(1)


def _run(dataset: Dataset, owner: str, cleaner: Cleaner) -> int | Exception:
    try:
        return keep_house(Writer(Log(dataset.folder, dataset, owner), cleaner))
    except (UserError, *OUTAGES) as error:
        return OSError(str(error))


if __name__ == "__main__":
    os.nice(_NICENESS)
    arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_the_service, daemon=True).start()
    pickle.dump(_run(*arguments), sys.stdout.buffer)
    sys.stdout.flush()
    os._exit(0)  # The other thread is still reading.
