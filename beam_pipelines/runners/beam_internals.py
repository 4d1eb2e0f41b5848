"""The parts of Beam that it does not promise to keep. Look here first when upgrading it."""

import contextlib
import logging
import re
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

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
]

_OURS = r"beam_pipelines[\w.]*\.\w+"
_SYSTEM = r"(?:OS|Permission|FileNotFound|FileExists|NotADirectory|IsADirectory)Error"
_FAULT = re.compile(rf"^(?:({_OURS})|({_SYSTEM})|[\w.]*MemoryError)(?:: (.*))?$", re.MULTILINE)
_STEP = re.compile(r" ?\[while running .*")


class FlagParser(_BeamArgumentParser):
    """Knows the options of every part of Beam that has been imported."""

    def __init__(self) -> None:
        super().__init__(allow_abbrev=False, add_help=False, conflict_handler="resolve")
        for kind in PipelineOptions.__subclasses__():
            if "_add_argparse_args" in vars(kind):
                kind._add_argparse_args(self)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[:1].upper()}{message[1:]}.")


class LocalRunner(FnApiRunner):
    def __init__(self, pool: object, workers: int) -> None:
        super().__init__(default_environment=pool)
        self._workers = workers

    def run_via_runner_api(self, *arguments: Any) -> Any:
        self._num_workers = self._workers  # As an option, it would warn about the running mode.
        # Beam flushes its data channels from a timer, whose lock `write` does not take. What is
        # written during such a flush is wiped, silently. A batch job needs no timer.
        worker_handlers.DATA_BUFFER_TIME_LIMIT_MS = 0
        return super().run_via_runner_api(*arguments)


class DataflowApi:
    """Google's clients, with the endpoint and the credentials that Beam submits with."""

    def __init__(self, options: PipelineOptions) -> None:
        from apache_beam.internal.gcp import auth
        from apache_beam.runners.dataflow.internal import apiclient

        auth._Credentials._credentials_init = False  # Or an earlier run's account would be kept.
        # Beam logs a refusal twice before it raises it.
        logging.getLogger(apiclient.__name__).setLevel(logging.CRITICAL + 1)
        client = apiclient.DataflowApplicationClient(options)
        self.jobs, self.messages = client._jobs_client, client._messages_client
        self.credentials = client._storage_client._credentials
        self.name_is_taken = apiclient.DataflowJobAlreadyExistsError


@contextlib.contextmanager
def explaining_workers() -> Iterator[None]:
    """Anything but a user's mistake, a file's fault or a lack of memory keeps its traceback."""
    logging.getLogger("apache_beam").setLevel(logging.CRITICAL)  # It logs what it then raises.
    try:
        yield
    except Exception as error:
        if fault := known_fault("".join(traceback.format_exception(error))):
            raise fault from None
        raise


def known_fault(page: str) -> Exception | None:
    if not (fault := _FAULT.search(page)):
        return None
    ours, system, message = fault.groups("")
    kind = UserError if ours else OSError if system else MemoryError
    return kind(_STEP.sub("", message))
