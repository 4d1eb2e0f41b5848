"""Runs the Try tab's model in a child process, which keeps TensorFlow out of the server.

The server sends `PredictOptions`. The child answers with a list of each sample's new text for
every step of a GPT, and then with a pair: the `Result` or a `UserError`, and what it printed on
standard error. As a program, this module is that child.
"""

import contextlib
import functools
import io
import multiprocessing
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from beam_pipelines.core.base.processes import start_module
from beam_pipelines.errors import UserError
from trainer.predict import PredictOptions, load
from trainer.prediction.generation.predictors import GptPredictor
from trainer.prediction.results import Result
from trainer.web.commands import Command, as_user_error, parse_command

_STOP = "stop"  # The server sends this to interrupt a GPT.


@dataclass
class PredictionRequest:
    """One text for the model, and as much of its answer as has arrived."""

    command: Command  # This asks for the same in a terminal.
    is_generation: bool  # True if the model is a GPT, whose samples are streamed.
    partial_samples: list[str] = field(default_factory=list)
    result: Result | None = None
    error: UserError | None = None
    notes: str = ""  # This is what the model printed on standard error.
    is_stopped: bool = False
    ended: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self.options = parse_command(PredictOptions, self.command)

    @property
    def is_active(self) -> bool:
        return not self.ended.is_set()


class _Child(NamedTuple):
    process: subprocess.Popen
    pipe: Connection
    weights_version: object  # This changes with the model's folder, its device and its weights.


class ModelProcess:
    """Keeps one model loaded in a child process, and gives it one request at a time."""

    def __init__(self, workdir: Path) -> None:
        self.last_request: PredictionRequest | None = None
        self._workdir = workdir
        self._lock = threading.RLock()
        self._child: _Child | None = None

    def submit(self, request: PredictionRequest) -> PredictionRequest:
        """Returns at once, with the request that a thread will fill in as the answer arrives."""
        with self._lock:
            if running := self._running_request():
                if running.command == request.command:  # This is a second click.
                    return running
                raise UserError("The last answer is still being made. Wait for it, or stop it.")
            pipe = self._child_for(request).pipe
            with contextlib.suppress(ConnectionError):  # Receiving will report it.
                pipe.send(request.options)
            self.last_request = request
        threading.Thread(target=_receive_answer, args=(pipe, request), daemon=True).start()
        return request

    def stop_request(self) -> None:
        """Stops the running request. A GPT that is writing stays loaded; all else is killed."""
        with self._lock:
            running = self._running_request()
            if not (self._child and running):
                return
            running.is_stopped = True
            if running.partial_samples:
                with contextlib.suppress(ConnectionError):
                    self._child.pipe.send(_STOP)
            else:
                self.unload()

    def unload_if_idle(self) -> None:
        with self._lock:
            if not self._running_request():
                self.unload()

    def unload(self) -> None:
        """Kills the child, which frees the model's memory."""
        with self._lock:
            if self._child:
                self._child.process.kill()
                self._child.process.wait()
                self._child = None

    def _running_request(self) -> PredictionRequest | None:
        return self.last_request if self.last_request and self.last_request.is_active else None

    def _child_for(self, request: PredictionRequest) -> _Child:
        """Returns the child that has this model's weights, or else starts a new one."""
        folder = self._workdir / request.options.model_dir
        weight_files = sorted([*folder.rglob("*.safetensors"), *folder.glob("*.bin")])
        mtimes = [(file, file.stat().st_mtime_ns) for file in weight_files]
        version = (folder, request.options.device, mtimes)
        # An idle child sends nothing, so its pipe is readable only once it has begun to exit.
        if self._child and self._child.weights_version == version and not self._child.pipe.poll():
            return self._child
        self.unload()
        server_end, child_end = multiprocessing.Pipe()
        with child_end:
            process = start_module(
                "trainer.web.model_process",
                str(child_end.fileno()),
                pass_fds=[child_end.fileno()],
                cwd=self._workdir,
                stdin=subprocess.DEVNULL,
            )
        self._child = _Child(process, server_end, version)
        return self._child


def _receive_answer(pipe: Connection, request: PredictionRequest) -> None:
    try:
        while isinstance(message := pipe.recv(), list):
            samples = request.partial_samples or [""] * len(message)
            request.partial_samples = [old + new for old, new in zip(samples, message, strict=True)]
        outcome, request.notes = message
        if isinstance(outcome, Result):
            request.result = outcome
        else:
            request.error = outcome
    except (EOFError, ConnectionError):
        if not request.is_stopped:
            request.error = UserError("The model's process ended, most likely for want of memory.")
    request.ended.set()


# What follows runs in the child.


def _answer_requests(pipe: Connection) -> None:
    """Answers until the server hangs up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which ends this.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            options = pipe.recv()
            if options == _STOP:  # A GPT has seen it and stopped, or had already finished.
                continue
            notes = io.StringIO()
            outcome: Result | UserError
            try:
                with contextlib.redirect_stderr(notes):
                    outcome = _predict(options, pipe)
            except Exception as error:
                outcome = as_user_error(error)
            pipe.send((outcome, notes.getvalue()))


_load_once = functools.lru_cache(maxsize=1)(load)


def _predict(options: PredictOptions, pipe: Connection) -> Result:
    def send_step(new_texts: list[str]) -> bool:
        """Returns True, which stops the GPT, if the server has sent `_STOP`."""
        pipe.send(new_texts)
        return pipe.poll()

    model = _load_once(options.model_dir, num_beams=options.num_beams, device=options.device)
    (text,) = options.text
    if isinstance(model.predictor, GptPredictor):
        return model.predictor.stream(text, options, on_step=send_step)
    model.predictor.check_text(text)
    return model([text])[0]


if __name__ == "__main__":
    _answer_requests(Connection(int(sys.argv[1])))
