"""Runs pipelines on the runner that Beam's options name, and by default on this machine."""

import contextlib
import difflib
import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from beam_pipelines.core.base import gcs
from beam_pipelines.core.base.checks import Checks
from beam_pipelines.core.base.files import is_local
from beam_pipelines.errors import UserError
from beam_pipelines.runners import beam_internals, wheel
from beam_pipelines.runners.beam_internals import LocalRunner, explaining_workers
from beam_pipelines.runners.dataflow import Dataflow, job_name
from beam_pipelines.runners.workers import WorkerPool

# DirectRunner would first try to download Prism, then fall back to FnApiRunner.
_LOCAL_RUNNERS = ("direct", "fnapi", "switchingdirect")
# Beam ships this one, but does not know it by its short name.
_BY_PATH = {"dask": "apache_beam.runners.dask.dask_runner.DaskRunner"}
_BYTES_FOR_A_WORKER = 8 << 20  # With less, starting a process costs more than it saves.


class Launcher:
    def __init__(
        self, beam_args: Sequence[str], own_flags: Sequence[str] = (), output: str = ""
    ) -> None:
        """`output` is the dataset that the pipelines write, after which their jobs are named."""
        self._args, self._output = list(beam_args), output
        self._given = given = parse(self._args, own_flags)
        self._runner = (given["runner"] or "direct").lower().removesuffix("runner")
        self.is_local = self._runner in _LOCAL_RUNNERS
        self.is_dataflow = self._runner == "dataflow"
        # The graphs are built, and perhaps staged, but not run.
        self.is_dry_run = bool(given["dry_run"] or given["template_location"])
        self._workers = 1
        self._pool: WorkerPool | None = None
        self._cleanups = contextlib.ExitStack()
        if self.is_dry_run and not self.is_dataflow:
            raise UserError("--dry_run and --template_location need --runner=DataflowRunner.")
        if self.is_dataflow:
            for name in ("project", "region", "temp_location"):
                if not given[name]:
                    raise UserError(f"--runner=DataflowRunner needs --{name}.")
        self.dataflow = None  # The service, if jobs are to run there.
        if self.is_dataflow and not self.is_dry_run:
            self.dataflow = Dataflow(PipelineOptions(self._args), output)

    def __enter__(self) -> Self:
        if accounts := self._given["impersonate_service_account"]:
            self._cleanups.enter_context(gcs.impersonating(accounts))
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanups.close()

    def check_reachable(self, *paths: str) -> None:
        """Refuses paths that the workers could not open."""
        if self.dataflow and (local := list(filter(is_local, paths))):
            raise UserError(f"Dataflow's workers cannot reach {local[0]}. Use a gs:// path.")

    def check(self, checks: Checks, is_stream: bool = False, beside_stream: bool = False) -> None:
        """The runner's lines of --check."""
        with checks.of("Runner") as line, refusing_options():
            if not self.is_local:
                beam.Pipeline(_BY_PATH.get(self._runner), self.pipeline_options("check"))
            line += ["this machine" if self.is_local else self._given["runner"]]
        if not (dataflow := self.dataflow):
            return
        with checks.of("Staging") as line:
            line += [dataflow.check_staging()]
        with checks.of("Region") as line:
            line += [dataflow.check_region()]
        with checks.of("Other jobs") as line:
            dataflow.check_alone(is_stream=is_stream, beside_stream=beside_stream)
            line += ["none is in the way"]
        for resource, permissions in dataflow.needed_permissions():
            with checks.of("Permissions") as line:
                line += [dataflow.check_permissions(resource, permissions)]

    def size_for(self, input_bytes: int) -> None:
        """Starts as many local workers as the input can keep busy, unless the user chose."""
        if not self.is_local:
            return
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        if self._has("direct_num_workers"):
            self._workers = self._given["direct_num_workers"] or cores or 1
        else:
            self._workers = max(1, min(cores or 1, input_bytes // _BYTES_FOR_A_WORKER))
        mode = self._given["direct_running_mode"] if self._has("direct_running_mode") else None
        if self._workers > 1 and mode in (None, "multi_processing"):
            self._pool = WorkerPool(self._workers)
            self._cleanups.callback(self._pool.close)

    def run(self, name: str, build: Callable[[beam.Pipeline], object]) -> None:
        """Builds one pipeline and waits for it."""
        runner = (
            LocalRunner(self._pool, self._workers) if self.is_local else _BY_PATH.get(self._runner)
        )
        with refusing_options():
            pipeline = beam.Pipeline(runner, self.pipeline_options(name))
        build(pipeline)
        if self.dataflow:
            self.dataflow.run(pipeline)
            return
        with explaining_workers():
            result = pipeline.run()
            try:
                if not self.is_dry_run:
                    result.wait_until_finish()
            finally:
                if self._runner == "dask":
                    result.client.close()

    def pipeline_options(self, name: str) -> PipelineOptions:
        chosen: dict[str, object] = {}
        if self.is_local:
            threads = self._given["direct_running_mode"] == "multi_threading"
            mode = "multi_threading" if threads else "in_memory"
            chosen = {"direct_num_workers": 1, "direct_running_mode": mode}
        elif self.is_dataflow:
            chosen = {
                "job_name": job_name(self._given["job_name"], self._output, name),
                "extra_packages": [*(self._given["extra_packages"] or []), self._wheel],
                "save_main_session": False,
            }
        elif self._runner == "dask" and not self._given["npartitions"]:
            # Dask's default would put 128 blocks in one task.
            chosen = {"partition_size": self._given["partition_size"] or 1}
        return PipelineOptions(self._args, **chosen)

    @functools.cached_property
    def _wheel(self) -> str:
        folder = self._cleanups.enter_context(tempfile.TemporaryDirectory())
        # Beam warns that any wheel may not suit the workers. This one is pure Python.
        logging.getLogger("apache_beam.runners.portability.stager").setLevel(logging.ERROR)
        return str(wheel.build_wheel(Path(folder)))

    def _has(self, flag: str) -> bool:
        return any(argument.partition("=")[0] == f"--{flag}" for argument in self._args)


@contextlib.contextmanager
def refusing_options() -> Iterator[None]:
    """For an unknown runner, or options that it refuses."""
    try:
        yield
    except ValueError as error:
        raise UserError(" ".join(str(error).split())) from None


def parse(args: Sequence[str], own_flags: Sequence[str]) -> dict[str, Any]:
    """Every option's value by name. `own_flags` are only for suggesting what was meant."""
    if any("dask" in argument.lower() for argument in args):
        _import_dask_options()
    given, unknown = beam_internals.FlagParser().parse_known_args(args)
    if not unknown:
        return vars(given)
    name = unknown[0].partition("=")[0]
    if not name.startswith("-"):
        raise UserError(
            f"Unexpected argument {unknown[0]!r}. Write flags as --name=value, and put a glob in "
            "quotes."
        )
    close = difflib.get_close_matches(name.lstrip("-"), [*own_flags, *vars(given)], n=1)
    advice = f"Did you mean --{close[0]}?" if close else "See --help."
    raise UserError(f"Unknown flag {name}. {advice}")


def _import_dask_options() -> None:
    try:
        import apache_beam.runners.dask.dask_runner  # noqa: F401
    except (ImportError, AttributeError):
        raise UserError("DaskRunner needs Dask. Install Rondine with its [dask] extra.") from None
