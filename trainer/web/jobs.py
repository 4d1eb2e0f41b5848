"""Runs commands as child processes. Jobs belong to the server, so a reload loses nothing."""

import contextlib
import os
import signal
import subprocess
import threading
import time
import uuid
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import psutil

from beam_pipelines.core.dataset.commits import MANIFEST
from beam_pipelines.errors import UserError
from trainer.web.commands import Command, executable
from trainer.web.folders import Folders
from trainer.web.stored import read_record, write_record

State = Literal["running", "stopping", "stopped", "failed", "done"]

# None is the status of a process that an earlier server started: only its parent could know.
_STOPPED = (None, -signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGINT)
_SHOWN_BYTES = 200_000


@dataclass
class Job:
    kind: str  # One job of a kind runs at a time.
    name: str
    folder: str  # The dataset, model or file that it makes.
    commands: list[Command]  # Run in turn.
    done: int = 0  # How many of those have succeeded.
    state: State = "running"
    status: int | None = None
    began: float = field(default_factory=time.time)
    pid: int = 0
    born: float = 0  # Tells the process from a later one with the same id.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def is_active(self) -> bool:
        return self.state in ("running", "stopping")


class Jobs:
    def __init__(self, folders: Folders) -> None:
        self._workdir, self._store = folders.workdir, folders.private / "jobs"
        self._store.mkdir(exist_ok=True)
        self._changes = threading.Condition()
        self._jobs: dict[str, Job] = {}
        for file in self._store.glob("*.json"):
            with contextlib.suppress(UserError):
                job = self._jobs[file.stem] = replace(read_record(file, Job), id=file.stem)
                if job.is_active:  # The last server was killed, but its child may be at work.
                    self._watch(job, _survivor(job))

    def get(self, id: str | None) -> Job | None:
        return self._jobs.get(id or "")

    def of(self, kind: str) -> list[Job]:
        """The latest first."""
        with self._changes:
            jobs = [job for job in self._jobs.values() if job.kind == kind]
        return sorted(jobs, key=lambda job: job.began, reverse=True)

    def active(self) -> list[Job]:
        with self._changes:
            return [job for job in self._jobs.values() if job.is_active]

    def start(self, job: Job) -> None:
        """Also resumes: a stopped command goes on from where it was when it is run again."""
        with self._changes:
            for other in self.active():
                if other.kind == job.kind or other.folder == job.folder:
                    raise UserError(f"{other.name} is still running. Wait for it, or stop it.")
            for earlier in self.of(job.kind):
                if earlier.folder == job.folder:  # Its record would now show another's results.
                    del self._jobs[earlier.id]
                    for suffix in ("json", "log", "cause"):
                        self._file(earlier, suffix).unlink(missing_ok=True)
            job.began = time.time()
            self._spawn(job)
            self._jobs[job.id] = job

    def stop(self, job: Job) -> None:
        with self._changes:
            if job.is_active:
                job.state = "stopping"
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGTERM)  # A trainer saves before it obeys.

    def wait(self) -> None:
        with self._changes:
            self._changes.wait_for(lambda: not self.active())

    def log(self, job: Job) -> str:
        return _tail(self._file(job, "log"))

    def cause(self, job: Job) -> str:
        """Why it failed, in the command's own words."""
        if job.status == -signal.SIGKILL:
            return "The system ended it, most likely for want of memory."
        return _tail(self._file(job, "cause")) or f"It ended with status {job.status}. See the log."

    def _spawn(self, job: Job) -> None:
        with self._file(job, "log").open("ab") as log:
            process = psutil.Popen(
                executable(job.commands[job.done], self._file(job, "cause")),
                cwd=self._workdir,
                env=os.environ | {"PYTHONIOENCODING": "utf-8"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # So that one signal reaches its workers too.
            )
        job.state, job.pid, job.born = "running", process.pid, process.create_time()
        self._watch(job, process)
        self._save(job)

    def _watch(self, job: Job, process: psutil.Process | None) -> None:
        if process:
            threading.Thread(target=lambda: self._ended(job, process.wait()), daemon=True).start()
        else:
            self._ended(job, None)

    def _ended(self, job: Job, status: int | None) -> None:
        with self._changes:
            self._changes.notify_all()
            if status is None and self._left_a_dataset(job.commands[job.done]):
                status = 0  # Running it again would be refused.
            was_stopped, job.status = job.state == "stopping", status and int(status)
            job.done += status == 0
            if job.done == len(job.commands):
                job.state = "done"
            else:
                job.state = "stopped" if status == 0 or status in _STOPPED else "failed"
                if status == 0 and not was_stopped:
                    self._spawn(job)
            self._save(job)

    def _left_a_dataset(self, command: Command) -> bool:
        outputs = (each.partition("=")[2] for each in command if each.startswith("--output="))
        return any((self._workdir / output / MANIFEST).exists() for output in outputs)

    def _save(self, job: Job) -> None:
        write_record(self._file(job, "json"), asdict(job))

    def _file(self, job: Job, suffix: str) -> Path:
        return self._store / f"{job.id}.{suffix}"


def _survivor(job: Job) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(job.pid)
        if abs(process.create_time() - job.born) < 2 and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def _tail(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _SHOWN_BYTES))
        return file.read().decode(errors="ignore")  # It may end in the middle of a character.
    return ""
