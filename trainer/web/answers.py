"""Asks the process that keeps a model loaded. TensorFlow stays out of the server."""

import contextlib
import multiprocessing
import threading
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from beam_pipelines.errors import UserError
from trainer.predict import PredictOptions
from trainer.prediction.results import Result
from trainer.web import answering
from trainer.web.commands import Command, options_of


@dataclass
class Answer:
    command: Command  # That asks the same in a terminal.
    generates: bool
    samples: list[str] = field(default_factory=list)  # A GPT's, as far as they have got.
    result: Result | None = None
    cause: str = ""  # Of a failure.
    notes: str = ""
    is_stopped: bool = False
    ended: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self.question = options_of(PredictOptions, self.command)

    @property
    def is_active(self) -> bool:
        return not self.ended.is_set()


class _Worker(NamedTuple):
    process: BaseProcess
    pipe: Connection
    model: object  # Changes when the folder has other weights.


class Answers:
    def __init__(self, workdir: Path) -> None:
        self.last: Answer | None = None
        self._workdir, self._lock = workdir, threading.RLock()
        self._worker: _Worker | None = None

    def ask(self, answer: Answer) -> Answer:
        with self._lock:
            if self.last and self.last.is_active:
                if self.last.command == answer.command:  # A second click.
                    return self.last
                raise UserError("The last answer is still being made. Wait for it, or stop it.")
            worker = self._worker_for(answer)
            with contextlib.suppress(ConnectionError):  # Receiving will tell of it.
                worker.pipe.send(answer.question)
            self.last = answer
        threading.Thread(target=_receive, args=(worker.pipe, answer), daemon=True).start()
        return answer

    def stop(self) -> None:
        """A GPT that is writing stays loaded. Nothing else can be interrupted but by ending it."""
        with self._lock:
            if not (self._worker and self.last and self.last.is_active):
                return
            self.last.is_stopped = True
            if self.last.samples:
                with contextlib.suppress(ConnectionError):
                    self._worker.pipe.send(answering.STOP)
            else:
                self._end_worker()

    def unload(self) -> None:
        """Frees the model's memory, unless it is at work."""
        with self._lock:
            if not (self.last and self.last.is_active):
                self._end_worker()

    def _worker_for(self, answer: Answer) -> _Worker:
        folder = self._workdir / answer.question.model_dir
        weights = sorted([*folder.rglob("*.safetensors"), *folder.glob("*.bin")])
        model = (folder, [(file, file.stat().st_mtime_ns) for file in weights])
        # An idle worker sends nothing but its end, which shows here before the process is gone.
        if not self._worker or self._worker.model != model or self._worker.pipe.poll():
            self._end_worker()
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            arguments = (theirs, str(self._workdir), answer.generates)
            process = context.Process(target=answering.serve, args=arguments, daemon=True)
            with theirs:
                process.start()
            self._worker = _Worker(process, ours, model)
        return self._worker

    def _end_worker(self) -> None:
        if self._worker:
            self._worker.process.kill()
            self._worker.process.join()
            self._worker = None


def _receive(pipe: Connection, answer: Answer) -> None:
    try:
        while isinstance(message := pipe.recv(), list):
            so_far = answer.samples or [""] * len(message)
            answer.samples = [text + more for text, more in zip(so_far, message, strict=True)]
        outcome, answer.notes = message
        if isinstance(outcome, Result):
            answer.result = outcome
        else:
            answer.cause = outcome
    except (EOFError, ConnectionError):
        if not answer.is_stopped:
            answer.cause = "The model's process ended, most likely for want of memory."
    answer.ended.set()
