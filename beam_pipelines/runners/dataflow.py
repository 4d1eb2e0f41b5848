"""One dataset's jobs on Dataflow: submitted, followed, and cancelled when the user stops."""

import contextlib
import functools
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions
from google.api_core import exceptions
from google.api_core.retry import Retry
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import AuthorizedSession
from tqdm import tqdm
from xxhash import xxh3_64_hexdigest

from beam_pipelines.core.base import checks, files, gcs
from beam_pipelines.core.base.console import say
from beam_pipelines.errors import UserError
from beam_pipelines.runners.beam_internals import DataflowApi, known_fault

STREAM = "stream"  # Where the name of a batch job has its stage.

_POLL_SECONDS = 5.0
_POLLS_FOR_A_REASON = 10  # A failure's message comes some 30 seconds after the failure.
_REQUEST_SECONDS = 60
_ENDED = ("done", "failed", "cancelled", "updated", "drained")
_PASSING = (exceptions.ServerError, exceptions.TooManyRequests, OSError)
_RAISED = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
_PROJECTS = "https://cloudresourcemanager.googleapis.com/v1/projects"
_ACCOUNTS = "https://iam.googleapis.com/v1/projects/-/serviceAccounts"
_ON_THE_PROJECT = [f"dataflow.jobs.{verb}" for verb in ("create", "get", "cancel")]


class JobError(OSError):
    """Unlike a UserError, it leaves the working files, which another job may be using."""


@dataclass(frozen=True)
class Job:
    project: str
    region: str
    id: str

    @property
    def page(self) -> str:
        jobs = "https://console.cloud.google.com/dataflow/jobs"
        return f"{jobs}/{self.region}/{self.id}?project={self.project}"

    @property
    def request(self) -> dict[str, str]:
        return {"project_id": self.project, "location": self.region, "job_id": self.id}

    def command(self, verb: str) -> str:
        place = f"--region={self.region} --project={self.project}"
        return f"gcloud dataflow jobs {verb} {self.id} {place}"


def job_name(stem: str | None, output: str, stage: str) -> str:
    """It shows which dataset a job writes to. Dataflow refuses a second live job of one name."""
    return f"{stem or 'rondine'}-{_mark(output)}-{stage}"


class Dataflow:
    def __init__(self, options: PipelineOptions, output: str) -> None:
        self._options, self._cloud = options, options.view_as(GoogleCloudOptions)
        self._output = output
        self._state = "done"  # Of the latest job.

    @property
    def may_be_busy(self) -> bool:
        return self._state not in _ENDED

    def run(self, pipeline: beam.Pipeline) -> None:
        """Waits for a batch job. Ctrl-C, SIGTERM and a hang-up cancel it."""
        interrupts: list[int] = []
        job = None

        def interrupt(number: int, _: object) -> None:
            interrupts.append(number)
            # The first waits for an id to cancel. A hang-up or a `timeout` may well signal twice.
            is_first = len(interrupts) == 1
            if (is_first and job) or (not is_first and number == signal.SIGINT):
                raise KeyboardInterrupt

        with _handling_signals(interrupt):
            try:
                job = self.submit(pipeline)
                _say(f"Dataflow job {job.id}: {job.page}")
                if interrupts:
                    raise KeyboardInterrupt
                self._follow(job)
            except KeyboardInterrupt:
                if job:
                    _say("Cancelling the job. Ctrl-C again leaves without waiting for its end.")
                    self._follow(job, cancelling=True)
                raise
            finally:
                if self.may_be_busy:
                    look = f"gcloud dataflow jobs list --project={self._cloud.project}"
                    _say(f"The job may still be running: {job.command('cancel') if job else look}")
        if self._state != "done":
            raise self._failure(job)

    def submit(self, pipeline: beam.Pipeline) -> Job:
        taken, self._state = self._api.name_is_taken, "submitted"
        with _explaining("The job was refused"):
            try:
                return Job(self._cloud.project, self._cloud.region, pipeline.run().job_id())
            except (taken, exceptions.ClientError) as error:
                self._state = "failed"
                if isinstance(error, taken | exceptions.Conflict):
                    raise JobError(
                        f"A Dataflow job is already writing to {self._output}."
                    ) from None
                raise

    def check_alone(self, is_stream: bool = False, beside_stream: bool = False) -> None:
        """Refuses to work beside another job of the dataset, in whichever region."""
        if self._cloud.update:
            return
        request = {"project_id": self._cloud.project, "filter": "ACTIVE"}
        with _explaining("Dataflow does not list its jobs"):
            active = list(self._api.jobs.aggregated_list_jobs(request, **_patiently(60)))
        for found in active:
            stage = found.name.partition(f"-{_mark(self._output)}-")[2]
            if stage and (not beside_stream if stage == STREAM else not is_stream):
                job = Job(self._cloud.project, found.location, found.id)
                raise JobError(
                    f"A Dataflow job is already writing to {self._output}: {job.page} Wait for "
                    f"it, or end it: {job.command('drain' if stage == STREAM else 'cancel')}"
                )

    def check_staging(self) -> str:
        """Beam asks about the bucket itself, and retries a refusal for up to ten minutes."""
        place = self._cloud.staging_location or self._cloud.temp_location
        if files.is_local(place):
            raise UserError(f"Dataflow's workers cannot reach {place}. Use a gs:// path.")
        return f"{checks.try_writing(place)}, in {gcs.location(place)}"

    def check_region(self) -> str:
        project, region = self._cloud.project, self._cloud.region
        request = {"project_id": project, "location": region, "filter": "ACTIVE"}
        with _explaining(f"Dataflow does not answer for {project} in {region}"):
            self._api.jobs.list_jobs(request, **_patiently(10))
        return f"Dataflow answers for {project} in {region}"

    def needed_permissions(self) -> Iterator[tuple[str, Sequence[str]]]:
        """Those of the launcher that only starting a job would try."""
        if self._cloud.no_auth:
            return
        yield f"{_PROJECTS}/{self._cloud.project}", [*_ON_THE_PROJECT, "dataflow.messages.list"]
        if account := self._cloud.service_account_email:
            yield f"{_ACCOUNTS}/{account}", ["iam.serviceAccounts.actAs"]

    def check_permissions(self, resource: str, permissions: Sequence[str]) -> str:
        name, question = resource.rpartition("/")[2], {"permissions": permissions}
        with _explaining(name), AuthorizedSession(self._api.credentials) as session:
            answer = session.post(f"{resource}:testIamPermissions", json=question, timeout=10)
            if answer.status_code == 404:
                raise UserError(f"{name} does not exist.")
            if not answer.ok:  # The run itself does not need these APIs, so they may be off.
                raise checks.Unknown(_words(exceptions.from_http_response(answer)))
        return checks.require(permissions, answer.json().get("permissions", ()), name)

    @functools.cached_property
    def _api(self) -> DataflowApi:
        return DataflowApi(self._options)

    def _follow(self, job: Job, cancelling: bool = False) -> None:
        """To its end, since its workers write until then."""
        jobs, cancel = self._api.jobs, {"job": {"requested_state": "JOB_STATE_CANCELLED"}}
        while True:
            if cancelling and self._state != "cancelling":
                # A job that is only starting refuses, and so does one that has ended.
                with _explaining("The job was not cancelled"):  # noqa: SIM117
                    with contextlib.suppress(exceptions.BadRequest, exceptions.Conflict):
                        jobs.update_job(job.request | cancel, **_patiently(60, exceptions.NotFound))
            with _explaining("Lost sight of the job"):  # A new job may not be found at first.
                found = jobs.get_job(job.request, **_patiently(600, exceptions.NotFound))
            name = getattr(found.current_state, "name", "unknown")  # A new state has only a number.
            state = name.removeprefix("JOB_STATE_").replace("_", " ").lower()
            if state not in (self._state, "unknown"):
                self._state = state
                _say(f"Dataflow job {job.id} is {state}.".replace("is failed", "has failed"))
            if state in _ENDED:
                return
            time.sleep(_POLL_SECONDS)

    def _failure(self, job: Job) -> Exception:
        if self._state != "failed":
            return JobError(f"Dataflow job {job.id} was {self._state}. The same command goes on.")
        request = job.request | {"minimum_importance": "JOB_MESSAGE_ERROR"}
        for _ in range(_POLLS_FOR_A_REASON):
            with _explaining(f"Dataflow job {job.id} failed, and its messages cannot be read"):
                listed = self._api.messages.list_job_messages(request, **_patiently(60))
                if messages := [each.message_text for each in listed]:
                    break
            time.sleep(_POLL_SECONDS)
        page = "\n".join(messages)
        # What a worker raised says more than the service's own note that its tries are used up.
        reason = " ".join((_RAISED.findall(page) or [page or "It gave no reason."])[-1].split())
        return known_fault(page) or JobError(f"Dataflow job {job.id} failed: {reason}")


def _mark(output: str) -> str:
    return xxh3_64_hexdigest(os.fsencode(files.absolute(output)))


def _patiently(seconds: float, *also: type[Exception]) -> dict[str, Any]:
    retry = Retry(lambda error: isinstance(error, (*_PASSING, *also)), timeout=seconds)
    return {"retry": retry, "timeout": min(seconds, _REQUEST_SECONDS)}


def _words(error: Exception) -> str:
    """The service's own, without the request that they answer."""
    error = getattr(error, "cause", None) or error
    words = re.sub(r"^[A-Z]+ https?://\S+: ", "", getattr(error, "message", None) or str(error))
    return " ".join(words.split())


@contextlib.contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.GoogleAPIError, GoogleAuthError) as error:
        raise JobError(f"{what}: {_words(error)}") from None


def _say(message: str) -> None:
    """Above a stage's bar. A terminal that has hung up must not stop the cancelling."""
    with contextlib.suppress(OSError), tqdm.external_write_mode(sys.stderr):
        say(message)


@contextlib.contextmanager
def _handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """But not one that is ignored, as a hang-up is under nohup."""
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ():
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
