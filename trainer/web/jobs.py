"""Runs commands as child processes. Jobs belong to the server, so a reload loses nothing."""

import contextlib
import os
import re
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
from trainer.model_folder.folder import CONFIG
from trainer.web.commands import CODE_SUFFIX, MESSAGE_SUFFIX, Command, read_error, start_command
from trainer.web.folders import AllowedFolders, numbered_names, read_struct, write_struct

JobState = Literal["running", "stopping", "stopped", "failed", "done"]

# None is the status of a process that an earlier server started: only its parent could know it.
_STOPPED_STATUSES = (
    None,
    -signal.SIGTERM,
    -signal.SIGINT,
    128 + signal.SIGTERM,
    128 + signal.SIGINT,
)
_PACE_FLAGS = (
    *("--train_batch_size", "--gradient_accumulation_steps", "--learning_rate"),
    *("--num_train_steps", "--log_steps", "--save_checkpoints_steps", "--device", "--precision"),
)
_LOG_TAIL_BYTES = 200_000
_PROGRESS = re.compile(
    r"^step [\d,]+(/|: eval)|^(Next|Report):|^(Labelling|Fold) |(\d s|already done|\d left)$"
    r"|^[\d,]+ (steps of|texts to learn from)"
)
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

    def flag(self, name: str) -> str | None:
        """Returns the first value of a flag in its first command, or None if that lacks it."""
        words = (word.partition("=") for command in self.commands[:1] for word in command)
        return next((value for flag, _, value in words if flag == f"--{name}"), None)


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
                if earlier.output == job.output and earlier.id != job.id:
                    self._take_over(earlier, job)
            job.started_at = time.time()
            self._start_current_command(job)
            self._jobs[job.id] = job

    def stop(self, job: Job) -> None:
        with self._changed:
            if job.is_active:
                job.state = "stopping"
                # For a process that has just ended, macOS raises the second error.
                with contextlib.suppress(ProcessLookupError, PermissionError):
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

    def remarks(self, job: Job) -> str:
        """Returns all that the job's commands have printed, but for their progress."""
        path = self._file(job, ".log")
        with (
            contextlib.suppress(FileNotFoundError),
            path.open(encoding="utf-8", errors="ignore") as file,
        ):
            return "".join(line for line in file if not _PROGRESS.search(line))
        return ""

    def error(self, job: Job) -> UserError:
        """Returns why a job failed, with the command's own message, code and flag."""
        if job.exit_status == -signal.SIGKILL:
            return UserError("The system ended it, most likely for want of memory.")
        recorded = read_error(self._folder / job.id)
        return recorded or UserError(f"It ended with status {job.exit_status}. See the log.")

    def _start_current_command(self, job: Job) -> None:
        for suffix in (MESSAGE_SUFFIX, CODE_SUFFIX):  # An earlier try may have left them.
            self._file(job, suffix).unlink(missing_ok=True)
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

    def _take_over(self, earlier: Job, job: Job) -> None:
        """Gives a failed job's folder to `job`. A model that it cannot continue is moved aside."""
        folder = self._workdir / job.output
        has_model = earlier.state == "failed" and (folder / CONFIG).exists()
        if has_model and not _can_continue(earlier, job):
            paths = map(folder.with_name, numbered_names(f"{folder.name}-failed"))
            aside = folder.rename(next(path for path in paths if not os.path.lexists(path)))
            note = f"This run starts afresh. What the failed one left is in {aside.name}.\n"
            self._file(job, ".log").write_text(note, "utf-8")
        del self._jobs[earlier.id]  # Its record would show the new job's results.
        for suffix in (".json", ".log", MESSAGE_SUFFIX, CODE_SUFFIX):
            self._file(earlier, suffix).unlink(missing_ok=True)

    def _file(self, job: Job, suffix: str) -> Path:
        return self._folder / f"{job.id}{suffix}"


def _can_continue(earlier: Job, job: Job) -> bool:
    """True if `job` can go on from a checkpoint of the `earlier` one, which failed.

    Pre-training may change its pace. Other training depends on its tables, which may have been
    edited, so it goes on only after a kill.
    """
    changed = set(earlier.commands[0]) ^ set(job.commands[0])
    if job.kind == "train":
        return all(argument.partition("=")[0] in _PACE_FLAGS for argument in changed)
    return not changed and earlier.exit_status == -signal.SIGKILL


def _surviving_process(job: Job) -> psutil.Process | None:
    """Returns the job's process if it has outlived the server that started it."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(job.pid)
        is_same = abs(process.create_time() - job.process_created_at) < _CREATION_TIME_TOLERANCE
        if is_same and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None
