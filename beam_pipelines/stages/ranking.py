"""Runs transform.py, which picks and ranks the lexicon's terms. Importing this needs no Beam."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Self

import orjson

from beam_pipelines.core.base import processes

MOST_TERMS = 100_000

# tensorflow-transform would switch to Keras 2 anyway, after Keras 3 had been loaded for nothing.
_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "TF_USE_LEGACY_KERAS": "1"}


class Ranker(contextlib.AbstractContextManager):
    """tensorflow-transform's input is capped, so it runs here and no worker needs TensorFlow.

    It has a process of its own, which can load while other work is done, and which gives its
    memory back after.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen | None = None
        self._cleanups = contextlib.ExitStack()

    def start(self) -> Self:
        if not self._process:
            keep = self._cleanups.enter_context
            self._log: IO[bytes] = keep(tempfile.TemporaryFile())  # noqa: SIM115
            self._counts: IO[bytes] = keep(tempfile.TemporaryFile())  # noqa: SIM115
            counts = self._counts.fileno()
            process = processes.start_module(
                "beam_pipelines.stages.transform",
                str(MOST_TERMS),
                str(counts),
                variables=_VARIABLES,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=[counts],
            )
            self._process = keep(process)
            self._cleanups.callback(process.kill)
        return self

    def rank(self, counts: Sequence[list[list]]) -> Iterator[tuple[str, int]]:
        """Begins at once, and waits only when the first term is asked for. The commonest leads."""
        if not any(counts):
            return iter(())
        process = self.start()._process
        assert process and process.stdin
        self._counts.write(orjson.dumps(counts))  # A pipe would hold us up until it is read.
        self._counts.seek(0)
        process.stdin.close()
        return self._answer(process)

    def _answer(self, process: subprocess.Popen) -> Iterator[tuple[str, int]]:
        assert process.stdout
        terms = process.stdout.read()
        if process.wait():
            self._log.seek(0)
            raise RuntimeError(f"tensorflow-transform failed:\n{self._log.read().decode()}")
        yield from orjson.loads(terms).items()

    def __exit__(self, *_: object) -> None:
        self._cleanups.close()
        self._process = None
