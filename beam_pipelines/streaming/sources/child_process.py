"""Runs a source in a child process, so that its parsing has a core of its own.

The two exchange pickles over the child's standard input and output. The child ends when its input
does, and so it never outlives the service, however that dies.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import IO, Any

from beam_pipelines.core.base.processes import start_module
from beam_pipelines.errors import UserError
from beam_pipelines.streaming.sources.source import OUTAGES, Batch, Source


class SourceProcess:
    """A `Source` that passes each call on to another source, in a child process."""

    def __init__(self, make_source: Callable[[], Source]) -> None:
        self._child = start_module(
            __name__,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the service, which commits before it stops.
        )
        self._ask(make_source)

    def fill(self, batch: Batch) -> None:
        filled, error = self._ask(("fill", _without_records(batch)))
        batch.records += filled.records
        # The caller's batch takes over every field of the child's, but keeps all the records.
        vars(batch).update(vars(replace(filled, records=batch.records, records_elsewhere=0)))
        if error:
            raise error

    def acknowledge(self, batch: Batch) -> None:
        self._ask(("acknowledge", _without_records(batch)))

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._child:
            self._child.kill()  # What it has read ahead is not committed, and will come again.

    def _ask(self, request: object) -> Any:
        assert self._child.stdin
        assert self._child.stdout
        try:
            _send(self._child.stdin, request)
            return pickle.load(self._child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self.close()
            raise UserError(
                "The process that reads the posts has died. Start again: what was not committed "
                "will be read again."
            ) from None


def _without_records(batch: Batch) -> Batch:
    return replace(batch, records=[], records_elsewhere=len(batch.records))


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    source = pickle.load(requests)()
    _send(answers, None)
    while True:
        method, batch = pickle.load(requests)
        try:
            getattr(source, method)(batch)
        except (UserError, *OUTAGES) as error:
            _send(answers, (batch, error))
        else:
            _send(answers, (batch, None))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError):
        _serve(sys.stdin.buffer, sys.stdout.buffer)
    os._exit(0)  # The service has gone, and nothing here is worth flushing.
