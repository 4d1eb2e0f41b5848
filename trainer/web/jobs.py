"""Runs commands as child processes. Jobs belong to the server, so a reload loses nothing."""

import contextlib
import os
import signal
import subprocess
import threading
import time
import uuid
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from beam_pipelines.core.dataset.commits import MANIFEST
from beam_pipelines.errors import UserError
from trainer.web.commands import CODE_SUFFIX, MESSAGE_SUFFIX, Command, read_error, start_command
from trainer.web.folders import AllowedFolders, read_struct, write_struct

JobState = Literal["running", "stopping", "stopped", "failed", "done"]

# None is the status of a process that an earlier server started: only its parent could know it.
_STOPPED_STATUSES = (
    None,
    -signal.SIGTERM,
    -signal.SIGINT,
    128 + signal.SIGTERM,
    128 + signal.SIGINT,
)
_LOG_TAIL_BYTES = 200_000
_CREATION_TIME_TOLERANCE = 2  # Seconds.


class Job(msgspec.Struct, forbid_unknown_fields=True):
    """Commands that run in turn to make one dataset, model or file. It is stored as JSON."""

    kind: str  # One job of a kind runs at a time.
    name: str
    output: str = msgspec.field(name="folder")
    commands: list[Command]
    commands_done: int = msgspec.field(default=0, name="done")
    state: JobState = "running"
    exit_status: int | None = msgspec.field(default=None, name="status")
    started_at: float = msgspec.field(default_factory=time.time, name="began")
    pid: int = 0
    # This tells the process from a later one with the same pid.
    process_created_at: float = msgspec.field(default=0, name="born")
    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def is_active(self) -> bool:
        return self.state in ("running", "stopping")

    @property
    def current_command(self) -> Command:
        return self.commands[self.commands_done]


class JobRunner:
    """Starts, watches and stops jobs, and keeps their records and logs between server starts."""

    def __init__(self, folders: AllowedFolders) -> None:
        self._workdir = folders.workdir
        self._folder = folders.private / "jobs"
        self._folder.mkdir(exist_ok=True)
        self._changed = threading.Condition()  # It is also the lock for every job.
        self._jobs: dict[str, Job] = {}
        for file in self._folder.glob("*.json"):
            with contextlib.suppress(UserError):
                job = read_struct(file, Job)
                job.id = file.stem
                self._jobs[job.id] = job
                if job.is_active:  # The last server was killed, but its child may be at work.
                    self._watch(job, _surviving_process(job))

    def get(self, job_id: str | None) -> Job | None:
        return self._jobs.get(job_id or "")

    def of_kind(self, kind: str) -> list[Job]:
        """Returns the jobs of one kind, the latest first."""
        with self._changed:
            jobs = [job for job in self._jobs.values() if job.kind == kind]
        return sorted(jobs, key=lambda job: job.started_at, reverse=True)

    def active(self) -> list[Job]:
        with self._changed:
            return [job for job in self._jobs.values() if job.is_active]

    def start(self, job: Job) -> None:
        """Starts or resumes a job. A command that is run again goes on from where it stopped."""
        with self._changed:
            for other in self.active():
                if other.kind == job.kind or other.output == job.output:
                    raise UserError(f"{other.name} is still running. Wait for it, or stop it.")
            for earlier in self.of_kind(job.kind):
                if earlier.output == job.output:  # Its record would show this job's results.
                    self._forget(earlier)
            job.started_at = time.time()
            self._start_current_command(job)
            self._jobs[job.id] = job

    def stop(self, job: Job) -> None:
        with self._changed:
            if job.is_active:
                job.state = "stopping"
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGTERM)  # A trainer saves a checkpoint, then exits.

    def wait(self) -> None:
        """Waits until no job is active."""
        with self._changed:
            self._changed.wait_for(lambda: not self.active())

    def log(self, job: Job) -> str:
        """Returns the end of what the job's commands have printed."""
        path = self._file(job, ".log")
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
            return file.read().decode(errors="ignore")  # It may be cut inside a character.
        return ""

    def error(self, job: Job) -> UserError:
        """Returns why a job failed, with the command's own message, code and flag."""
        if job.exit_status == -signal.SIGKILL:
            return UserError("The system ended it, most likely for want of memory.")
        recorded = read_error(self._folder / job.id)
        return recorded or UserError(f"It ended with status {job.exit_status}. See the log.")

    def _start_current_command(self, job: Job) -> None:
        with self._file(job, ".log").open("ab") as log:
            process = start_command(job.current_command, self._workdir, log, self._folder / job.id)
        job.state = "running"
        job.pid = process.pid
        job.process_created_at = psutil.Process(process.pid).create_time()
        self._watch(job, process)
        self._save(job)

    def _watch(self, job: Job, process: subprocess.Popen | psutil.Process | None) -> None:
        """Calls `_on_exit` when the process ends, or at once if there is none."""
        if process:
            threading.Thread(target=lambda: self._on_exit(job, process.wait()), daemon=True).start()
        else:
            self._on_exit(job, None)

    def _on_exit(self, job: Job, status: int | None) -> None:
        """Records how the current command ended, and starts the next one if it succeeded."""
        with self._changed:
            self._changed.notify_all()
            if status is None and self._has_left_its_output(job.current_command):
                status = 0  # Running it again would be refused.
            job.exit_status = None if status is None else int(status)
            if status == 0:
                job.commands_done += 1
                was_asked_to_stop = job.state == "stopping"
                job.state = "done" if job.commands_done == len(job.commands) else "stopped"
                if job.state != "done" and not was_asked_to_stop:
                    self._start_current_command(job)
            else:
                job.state = "stopped" if status in _STOPPED_STATUSES else "failed"
            self._save(job)

    def _has_left_its_output(self, command: Command) -> bool:
        """True if its dataset or its table is there. Either appears only when it is whole."""
        outputs = [word.partition("=")[2] for word in command if word.startswith("--output=")]
        paths = (self._workdir / output for output in outputs)
        return any(path.is_file() or (path / MANIFEST).exists() for path in paths)

    def _save(self, job: Job) -> None:
        write_struct(self._file(job, ".json"), job)

    def _forget(self, job: Job) -> None:
        del self._jobs[job.id]
        for suffix in (".json", ".log", MESSAGE_SUFFIX, CODE_SUFFIX):
            self._file(job, suffix).unlink(missing_ok=True)

    def _file(self, job: Job, suffix: str) -> Path:
        return self._folder / f"{job.id}{suffix}"


def _surviving_process(job: Job) -> psutil.Process | None:
    """Returns the job's process if it has outlived the server that started it."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(job.pid)
        is_same = abs(process.create_time() - job.process_created_at) < _CREATION_TIME_TOLERANCE
        if is_same and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None
