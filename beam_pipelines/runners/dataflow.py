"""Submits a dataset's jobs to Dataflow, waits for them, and cancels them if the user interrupts."""

import contextlib
import functools
import os
import re
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions
from google.api_core import exceptions
from google.api_core.retry import Retry
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import AuthorizedSession
from xxhash import xxh3_64_hexdigest

from beam_pipelines.core.base import checks, files, gcs
from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.processes import handling_signals
from beam_pipelines.errors import UserError
from beam_pipelines.runners.beam_internals import DataflowApi, error_from_traceback

STREAM_STAGE = "stream"  # A streaming job's name ends in this, where a batch job's has its stage.

_POLL_SECONDS = 5.0
_POLLS_FOR_AN_ERROR = 10  # A failure's message comes some 30 seconds after the failure.
_REQUEST_SECONDS = 60
_FINAL_STATES = ("done", "failed", "cancelled", "updated", "drained")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_TRANSIENT_ERRORS = (exceptions.ServerError, exceptions.TooManyRequests, OSError)
_EXCEPTION_LINE = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)

_PROJECTS_URL = "https://cloudresourcemanager.googleapis.com/v1/projects"
_ACCOUNTS_URL = "https://iam.googleapis.com/v1/projects/-/serviceAccounts"
_PROJECT_PERMISSIONS = (
    "dataflow.jobs.create",
    "dataflow.jobs.get",
    "dataflow.jobs.cancel",
    "dataflow.messages.list",
)


class DataflowError(OSError):
    """A job was refused, failed or cannot be reached.

    Unlike a UserError, this leaves the working files in place, since another job may be using them.
    """


@dataclass(frozen=True)
class DataflowJob:
    """Identifies a job that has been submitted."""

    project: str
    region: str
    id: str

    @property
    def page(self) -> str:
        """The address of the job's page in Google's Cloud console."""
        jobs = "https://console.cloud.google.com/dataflow/jobs"
        return f"{jobs}/{self.region}/{self.id}?project={self.project}"

    @property
    def request(self) -> dict[str, str]:
        """The fields that name this job in a request to Dataflow's API."""
        return {"project_id": self.project, "location": self.region, "job_id": self.id}

    def command(self, verb: str) -> str:
        """Returns the gcloud command with which the user can `cancel` or `drain` the job."""
        flags = f"--region={self.region} --project={self.project}"
        return f"gcloud dataflow jobs {verb} {self.id} {flags}"


def job_name(prefix: str | None, output: str, stage: str) -> str:
    """Returns a name that tells which dataset a job writes to.

    Dataflow refuses a second live job of the same name, and `check_alone` finds the other stages'.
    """
    return f"{prefix or 'rondine'}-{_dataset_hash(output)}-{stage}"


class Dataflow:
    """Runs the jobs that write the dataset at `output`, one at a time."""

    def __init__(self, options: PipelineOptions, output: str) -> None:
        self._options = options
        self._cloud = options.view_as(GoogleCloudOptions)
        self._output = output
        self._state = "done"  # The last known state of the latest job.

    @property
    def may_be_busy(self) -> bool:
        """True if the latest job has not been seen to end, so that it may still write files."""
        return self._state not in _FINAL_STATES

    def run(self, pipeline: beam.Pipeline) -> None:
        """Submits a batch job and waits for it. Ctrl-C, SIGTERM and a hang-up cancel it."""
        job: DataflowJob | None = None
        is_interrupted = False

        def interrupt(number: signal.Signals) -> None:
            nonlocal is_interrupted
            if not is_interrupted:
                is_interrupted = True
                if job:  # Until there is an id to cancel, the interrupt has to wait.
                    raise KeyboardInterrupt
            elif number == signal.SIGINT:
                # Only Ctrl-C stops the cancelling. A hang-up or a `timeout` may well signal twice.
                raise KeyboardInterrupt

        # An ignored signal stays ignored: a hang-up under nohup, or Ctrl-C in the background.
        signals = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        with handling_signals(interrupt, signals):
            try:
                job = self.submit(pipeline)
                _try_to_say(f"Dataflow job {job.id}: {job.page}")
                if is_interrupted:
                    raise KeyboardInterrupt
                self._wait(job)
            except KeyboardInterrupt:
                if job:
                    _try_to_say(
                        "Cancelling the job. Ctrl-C again leaves without waiting for its end."
                    )
                    self._wait(job, cancel=True)
                raise
            finally:
                if self.may_be_busy:
                    list_jobs = f"gcloud dataflow jobs list --project={self._cloud.project}"
                    command = job.command("cancel") if job else list_jobs
                    _try_to_say(f"The job may still be running: {command}")
        if self._state != "done":
            raise self._failure(job)

    def submit(self, pipeline: beam.Pipeline) -> DataflowJob:
        """Starts a job, and does not wait for it."""
        already_exists = self._api.job_already_exists_error
        self._state = "submitted"
        with _explaining("The job was refused"):
            try:
                job_id = pipeline.run().job_id()
            except (already_exists, exceptions.Conflict):
                self._state = "failed"
                message = f"A Dataflow job is already writing to {self._output}."
                raise DataflowError(message) from None
            except exceptions.ClientError:  # After any other error, the job may have started.
                self._state = "failed"
                raise
        return DataflowJob(self._cloud.project, self._cloud.region, job_id)

    def check_alone(self, is_stream: bool = False, beside_stream: bool = False) -> None:
        """Raises DataflowError if a job in any region of the project is in this one's way.

        Other streaming jobs of the dataset are in the way, unless `beside_stream`. Its batch jobs
        are too, unless this one `is_stream`.
        """
        if self._cloud.update:  # The running job is the one to replace.
            return
        request = {"project_id": self._cloud.project, "filter": "ACTIVE"}
        with _explaining("Dataflow does not list its jobs"):
            active_jobs = list(self._api.jobs.aggregated_list_jobs(request, **_retrying(60)))
        for other in active_jobs:
            _, _, stage = other.name.partition(f"-{_dataset_hash(self._output)}-")
            if not stage:  # It writes another dataset.
                continue
            may_run_beside = beside_stream if stage == STREAM_STAGE else is_stream
            if not may_run_beside:
                job = DataflowJob(self._cloud.project, other.location, other.id)
                raise DataflowError(
                    f"A Dataflow job is already writing to {self._output}: {job.page} Wait for "
                    f"it, or end it: {job.command('drain' if stage == STREAM_STAGE else 'cancel')}"
                )

    def check_staging(self) -> str:
        """Tries the staging bucket, and returns a line for --check.

        Beam would ask about the bucket too, but it retries a refusal for up to ten minutes.
        """
        path = self._cloud.staging_location or self._cloud.temp_location
        if files.is_local(path):
            raise UserError(f"Dataflow's workers cannot reach {path}. Use a gs:// path.")
        return f"{checks.try_writing(path)}, in {gcs.location(path)}"

    def check_region(self) -> str:
        """Asks the region for its jobs, and returns a line for --check."""
        project, region = self._cloud.project, self._cloud.region
        request = {"project_id": project, "location": region, "filter": "ACTIVE"}
        with _explaining(f"Dataflow does not answer for {project} in {region}"):
            self._api.jobs.list_jobs(request, **_retrying(10))
        return f"Dataflow answers for {project} in {region}"

    def needed_permissions(self) -> Iterator[tuple[str, Sequence[str]]]:
        """Yields each resource's URL with the permissions on it that the user needs.

        They are those that no other check can try without starting a job.
        """
        if self._cloud.no_auth:
            return
        yield f"{_PROJECTS_URL}/{self._cloud.project}", _PROJECT_PERMISSIONS
        if account := self._cloud.service_account_email:
            yield f"{_ACCOUNTS_URL}/{account}", ["iam.serviceAccounts.actAs"]

    def check_permissions(self, resource: str, permissions: Sequence[str]) -> str:
        """Asks IAM whether the user has these permissions, and returns a line for --check."""
        name = resource.rpartition("/")[2]
        with _explaining(name), AuthorizedSession(self._api.credentials) as session:
            response = session.post(
                f"{resource}:testIamPermissions", json={"permissions": permissions}, timeout=10
            )
            if response.status_code == 404:
                raise UserError(f"{name} does not exist.")
            if not response.ok:  # The run itself does not need these APIs, so they may be off.
                raise checks.CannotTell(_service_message(exceptions.from_http_response(response)))
        return checks.require_permissions(permissions, response.json().get("permissions", ()), name)

    @functools.cached_property
    def _api(self) -> DataflowApi:
        return DataflowApi(self._options)

    def _wait(self, job: DataflowJob, cancel: bool = False) -> None:
        """Prints the job's states until it ends. Even a cancelled job's workers write till then."""
        while True:
            if cancel and self._state != "cancelling":
                self._request_cancellation(job)
            state = self._fetch_state(job)
            if state not in (self._state, "unknown"):
                self._state = state
                verb = "has" if state == "failed" else "is"
                _try_to_say(f"Dataflow job {job.id} {verb} {state}.")
            if state in _FINAL_STATES:
                return
            time.sleep(_POLL_SECONDS)

    def _request_cancellation(self, job: DataflowJob) -> None:
        request = job.request | {"job": {"requested_state": "JOB_STATE_CANCELLED"}}
        # A job that is only starting refuses, and so does one that has ended.
        refusals = (exceptions.BadRequest, exceptions.Conflict)
        with _explaining("The job was not cancelled"), contextlib.suppress(*refusals):
            self._api.jobs.update_job(request, **_retrying(60, exceptions.NotFound))

    def _fetch_state(self, job: DataflowJob) -> str:
        """Returns the job's state in lower-case words, such as `running`."""
        with _explaining("Lost sight of the job"):  # A new job may not be found at first.
            response = self._api.jobs.get_job(job.request, **_retrying(600, exceptions.NotFound))
        # A state that is newer than the client has only a number.
        name = getattr(response.current_state, "name", "unknown")
        return name.removeprefix("JOB_STATE_").replace("_", " ").lower()

    def _failure(self, job: DataflowJob) -> Exception:
        """Returns the error to raise for a job that has ended without being done."""
        if self._state != "failed":
            return DataflowError(
                f"Dataflow job {job.id} was {self._state}. The same command goes on."
            )
        log = "\n".join(self._error_messages(job))
        if error := error_from_traceback(log):
            return error
        # What a worker raised says more than the service's own note that its tries are used up.
        raised = _EXCEPTION_LINE.findall(log)
        reason = raised[-1] if raised else log or "It gave no reason."
        return DataflowError(f"Dataflow job {job.id} failed: {_one_line(reason)}")

    def _error_messages(self, job: DataflowJob) -> list[str]:
        """Waits for a failed job's error messages. The list is empty if none come."""
        request = job.request | {"minimum_importance": "JOB_MESSAGE_ERROR"}
        for _ in range(_POLLS_FOR_AN_ERROR):
            with _explaining(f"Dataflow job {job.id} failed, and its messages cannot be read"):
                messages = list(self._api.messages.list_job_messages(request, **_retrying(60)))
            if messages:
                return [message.message_text for message in messages]
            time.sleep(_POLL_SECONDS)
        return []


def _dataset_hash(output: str) -> str:
    return xxh3_64_hexdigest(os.fsencode(files.absolute(output)))


def _retrying(seconds: float, *other_errors: type[Exception]) -> dict[str, Any]:
    """Returns the arguments that make a request retry transient errors, and these, for so long."""
    retried = (*_TRANSIENT_ERRORS, *other_errors)
    retry = Retry(lambda error: isinstance(error, retried), timeout=seconds)
    return {"retry": retry, "timeout": min(seconds, _REQUEST_SECONDS)}


@contextlib.contextmanager
def _explaining(problem: str) -> Iterator[None]:
    """Turns an error of Google's into a DataflowError that begins with `problem`."""
    try:
        yield
    except (exceptions.GoogleAPIError, GoogleAuthError) as error:
        raise DataflowError(f"{problem}: {_service_message(error)}") from None


def _service_message(error: Exception) -> str:
    """Returns what the service said, without the request that it answers."""
    error = getattr(error, "cause", None) or error
    message = getattr(error, "message", None) or str(error)
    return _one_line(re.sub(r"^[A-Z]+ https?://\S+: ", "", message))


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _try_to_say(message: str) -> None:
    """Prints a line if it can. A terminal that has hung up must not stop the cancelling."""
    with contextlib.suppress(OSError):
        say(message)
