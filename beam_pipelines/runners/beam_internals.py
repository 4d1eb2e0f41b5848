"""All that depends on parts of Beam that it does not promise to keep, such as its errors' text.

Look here first when upgrading Beam.
"""

import contextlib
import logging
import re
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser
from apache_beam.runners.portability.fn_api_runner import FnApiRunner, worker_handlers
from apache_beam.runners.portability.fn_api_runner.worker_handlers import (
    GrpcWorkerHandler,
    WorkerHandler,
)
from apache_beam.runners.worker.sdk_worker import SdkHarness

from beam_pipelines.errors import UserError

__all__ = [
    "DataflowApi",
    "FlagParser",
    "GrpcWorkerHandler",
    "LocalRunner",
    "SdkHarness",
    "WorkerHandler",
    "as_outside_a_notebook",
    "error_from_traceback",
    "unwrapping_worker_errors",
]

# Beam passes on a worker's exception only as the text of its traceback.
_RONDINE_ERROR = r"beam_pipelines[\w.]*\.\w+"
_OS_ERROR = r"(?:OS|Permission|FileNotFound|FileExists|NotADirectory|IsADirectory)Error"
_EXPECTED_ERROR_LINE = re.compile(
    rf"^(?:(?P<rondine>{_RONDINE_ERROR})|(?P<os>{_OS_ERROR})|[\w.]*MemoryError)"
    r"(?:: (?P<message>.*))?$",
    re.MULTILINE,
)
_STEP_SUFFIX = re.compile(r" ?\[while running .*")


class FlagParser(_BeamArgumentParser):
    """Parses the flags of every part of Beam that has been imported. A mistake is a UserError."""

    def __init__(self) -> None:
        super().__init__(allow_abbrev=False, add_help=False, conflict_handler="resolve")
        for options_class in PipelineOptions.__subclasses__():
            if "_add_argparse_args" in vars(options_class):
                options_class._add_argparse_args(self)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[:1].upper()}{message[1:]}.")


class LocalRunner(FnApiRunner):
    """Beam's runner for one machine. It works in this process, unless it is given a WorkerPool."""

    def __init__(self, pool: object, workers: int) -> None:
        super().__init__(default_environment=pool)
        self._workers = workers

    def run_via_runner_api(self, *arguments: Any) -> Any:
        self._num_workers = self._workers  # Given as an option, it would warn about the mode.
        # Beam flushes its data channels from a timer, whose lock `write` does not take. What is
        # written during such a flush is wiped, silently. A batch job needs no timer.
        worker_handlers.DATA_BUFFER_TIME_LIMIT_MS = 0
        return super().run_via_runner_api(*arguments)


class DataflowApi:
    """Google's clients for Dataflow, with the endpoint and credentials that Beam submits with."""

    def __init__(self, options: PipelineOptions) -> None:
        # Google's clients are slow to import, and only Dataflow needs them.
        from apache_beam.internal.gcp import auth
        from apache_beam.runners.dataflow.internal import apiclient

        auth._Credentials._credentials_init = False  # Otherwise an earlier run's account is kept.
        # Beam logs a refusal twice before it raises it.
        logging.getLogger(apiclient.__name__).setLevel(logging.CRITICAL + 1)
        client = apiclient.DataflowApplicationClient(options)
        self.jobs = client._jobs_client
        self.messages = client._messages_client
        self.credentials = client._storage_client._credentials
        self.job_already_exists_error = apiclient.DataflowJobAlreadyExistsError


@contextlib.contextmanager
def as_outside_a_notebook() -> Iterator[None]:
    """Keeps Beam from switching to its interactive mode when it finds itself in IPython.

    That mode fails to import with pandas 3, refuses Dask, and leaves temporary folders behind.
    """
    with (
        mock.patch("apache_beam.utils.interactive_utils.is_in_ipython", return_value=False),
        mock.patch("apache_beam.pipeline.is_in_ipython", return_value=False),
    ):
        yield


@contextlib.contextmanager
def unwrapping_worker_errors() -> Iterator[None]:
    """Raises a worker's UserError, OSError or MemoryError as such, without Beam's wrapping.

    Any other error keeps its traceback.
    """
    logging.getLogger("apache_beam").setLevel(logging.CRITICAL)  # It logs what it then raises.
    try:
        yield
    except Exception as error:
        if original := error_from_traceback("".join(traceback.format_exception(error))):
            raise original from None
        raise


def error_from_traceback(text: str) -> Exception | None:
    """Rebuilds the UserError, OSError or MemoryError that a traceback shows, if it shows one."""
    line = _EXPECTED_ERROR_LINE.search(text)
    if not line:
        return None
    message = _STEP_SUFFIX.sub("", line["message"] or "")
    if line["rondine"]:
        return UserError(message)
    if line["os"]:
        return OSError(message)
    return MemoryError(message)
