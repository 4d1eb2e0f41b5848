"""Picks and ranks the lexicon's terms with tensorflow-transform, in a child process.

The child runs ranking_tft.py. This module imports neither Beam nor TensorFlow, so that a command
can start the child before it loads anything slow itself.
"""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import IO, Self

import orjson

from beam_pipelines.core.base.processes import start_module

MAX_TERMS = 100_000
MAX_CANDIDATES = 110_000  # They are the commonest of each partition, and those are not quite even.

# tensorflow-transform would switch to Keras 2 anyway, after Keras 3 had been loaded for nothing.
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "TF_USE_LEGACY_KERAS": "1"}


class TermRanker(contextlib.AbstractContextManager):
    """Ranks terms by their counts. Leaving its `with` block ends the child process.

    The number of terms is capped, so this runs where the job is launched, and no worker needs
    TensorFlow. A process of its own can load while other work is done, and gives its memory back.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen | None = None
        self._cleanups = contextlib.ExitStack()

    def __exit__(self, *_: object) -> None:
        self._cleanups.close()
        self._process = None

    def start(self) -> Self:
        """Starts the child process, unless it is running, and does not wait for it to load."""
        if self._process:
            return self
        self._stderr_file = self._temporary_file()
        self._counts_file = self._temporary_file()  # A write to a pipe would wait for the child.
        process = start_module(
            "beam_pipelines.stages.ranking_tft",
            str(MAX_CANDIDATES),
            str(self._counts_file.fileno()),
            variables=_ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=self._stderr_file,
            pass_fds=[self._counts_file.fileno()],
        )
        self._process = self._cleanups.enter_context(process)
        self._cleanups.callback(process.kill)
        return self

    def rank(self, counts: Sequence[list[list]]) -> Iterator[tuple[str, int]]:
        """Returns the commonest (term, count) in order, from each partition's [term, count] rows.

        The work begins at once, and is waited for only when the first term is asked for.
        """
        if not any(counts):
            return iter(())
        process = self.start()._process
        assert process and process.stdin
        self._counts_file.write(orjson.dumps(counts))
        self._counts_file.seek(0)
        process.stdin.close()  # This tells the child that the counts are ready.
        return self._read_terms(process, dict(chain(*counts)))

    def _read_terms(
        self, process: subprocess.Popen, counts: dict[str, int]
    ) -> Iterator[tuple[str, int]]:
        assert process.stdout
        terms = process.stdout.read()
        if process.wait() != 0:
            self._stderr_file.seek(0)
            raise RuntimeError(f"tensorflow-transform failed:\n{self._stderr_file.read().decode()}")
        for term in map(bytes.decode, terms.splitlines()[:MAX_TERMS]):
            yield term, counts[term]

    def _temporary_file(self) -> IO[bytes]:
        return self._cleanups.enter_context(tempfile.TemporaryFile())
