"""Runs pipelines on the runner that Beam's flags name, which is this machine by default."""

import contextlib
import difflib
import functools
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from beam_pipelines.core.base import gcs
from beam_pipelines.core.base.checks import Checks
from beam_pipelines.core.base.files import is_local
from beam_pipelines.core.base.processes import usable_cores
from beam_pipelines.errors import UserError
from beam_pipelines.runners import wheel
from beam_pipelines.runners.beam_internals import (
    FlagParser,
    LocalRunner,
    as_outside_a_notebook,
    unwrapping_worker_errors,
)
from beam_pipelines.runners.dataflow import Dataflow, job_name
from beam_pipelines.runners.workers import WorkerPool

# All of these get LocalRunner. Beam's DirectRunner would first try to download Prism.
_LOCAL_RUNNERS = ("direct", "fnapi", "switchingdirect")
# Beam ships this one, but does not know it by its short name.
_RUNNER_CLASSES = {"dask": "apache_beam.runners.dask.dask_runner.DaskRunner"}
_MIN_BYTES_PER_WORKER = 8 << 20  # With less input, starting a process costs more than it saves.


class Launcher:
    """Runs the pipelines of one command. Leaving its `with` block ends the local workers.

    `own_flags` are the command's, which are suggested for a misspelt flag. `output` is the dataset
    that the pipelines write, after which their Dataflow jobs are named.
    """

    def __init__(
        self, beam_args: Sequence[str], own_flags: Sequence[str] = (), output: str = ""
    ) -> None:
        self._args = list(beam_args)
        self._output = output
        self._flags = _parse_flags(self._args, own_flags)
        self._runner = (self._flags["runner"] or "direct").lower().removesuffix("runner")
        self.is_local = self._runner in _LOCAL_RUNNERS
        self.is_dataflow = self._runner == "dataflow"
        # In a dry run the graphs are built, and perhaps staged, but not run.
        self.is_dry_run = bool(self._flags["dry_run"] or self._flags["template_location"])
        self._workers = 1
        self._pool: WorkerPool | None = None
        self._cleanups = contextlib.ExitStack()
        if self.is_dry_run and not self.is_dataflow:
            raise UserError("--dry_run and --template_location need --runner=DataflowRunner.")
        if self.is_dataflow:
            for name in ("project", "region", "temp_location"):
                if not self._flags[name]:
                    raise UserError(f"--runner=DataflowRunner needs --{name}.")
        self.dataflow = None  # It is set only if jobs are really to run there.
        if self.is_dataflow and not self.is_dry_run:
            self.dataflow = Dataflow(PipelineOptions(self._args), output)

    def __enter__(self) -> Self:
        if accounts := self._flags["impersonate_service_account"]:
            self._cleanups.enter_context(gcs.impersonating(accounts))
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanups.close()

    @property
    def cores_per_worker(self) -> int:
        """How many cores one worker may keep busy. A cluster has a worker on each."""
        return max(1, usable_cores() // self._workers) if self.is_local else 1

    def check_reachable(self, *paths: str) -> None:
        """Refuses paths that the workers could not open."""
        for path in paths:
            if self.dataflow and is_local(path):
                raise UserError(f"Dataflow's workers cannot reach {path}. Use a gs:// path.")

    def check(self, checks: Checks, is_stream: bool = False, beside_stream: bool = False) -> None:
        """Adds the runner's lines to --check. The two options are `Dataflow.check_alone`'s."""
        with checks.of("Runner") as line, explaining_bad_options():
            if not self.is_local:
                beam.Pipeline(_RUNNER_CLASSES.get(self._runner), self.pipeline_options("check"))
            line += ["this machine" if self.is_local else self._flags["runner"]]
        dataflow = self.dataflow
        if not dataflow:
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

    def start_workers_for(self, input_bytes: int) -> None:
        """Starts as many local workers as the input can keep busy, unless the user chose."""
        if not self.is_local:
            return
        cores = usable_cores()
        if self._was_given("direct_num_workers"):
            self._workers = self._flags["direct_num_workers"] or cores  # Beam's 0 means all.
        else:
            self._workers = max(1, min(cores, input_bytes // _MIN_BYTES_PER_WORKER))
        mode = "multi_processing"
        if self._was_given("direct_running_mode"):
            mode = self._flags["direct_running_mode"]
        if self._workers > 1 and mode == "multi_processing":
            self._pool = WorkerPool(self._workers)
            self._cleanups.callback(self._pool.close)

    @as_outside_a_notebook()
    def run(self, name: str, build: Callable[[beam.Pipeline], object]) -> None:
        """Has `build` fill a new pipeline, runs that, and waits for its end."""
        runner: LocalRunner | str | None = _RUNNER_CLASSES.get(self._runner)
        if self.is_local:
            runner = LocalRunner(self._pool, self._workers)
        with explaining_bad_options():
            pipeline = beam.Pipeline(runner, self.pipeline_options(name))
        build(pipeline)
        if self.dataflow:
            self.dataflow.run(pipeline)
            return
        with unwrapping_worker_errors():
            result = pipeline.run()
            try:
                if not self.is_dry_run:
                    result.wait_until_finish()
            finally:
                if self._runner == "dask":
                    result.client.close()

    def pipeline_options(self, name: str) -> PipelineOptions:
        """Returns the user's options, with what the runner needs for the stage called `name`."""
        overrides: dict[str, object] = {}
        if self.is_local:
            # LocalRunner is given its workers and their pool directly, and not through Beam.
            uses_threads = self._flags["direct_running_mode"] == "multi_threading"
            mode = "multi_threading" if uses_threads else "in_memory"
            overrides = {"direct_num_workers": 1, "direct_running_mode": mode}
        elif self.is_dataflow:
            overrides = {
                "job_name": job_name(self._flags["job_name"], self._output, name),
                "extra_packages": [*(self._flags["extra_packages"] or []), self._wheel_path],
                "save_main_session": False,
            }
        elif self._runner == "dask" and not self._flags["npartitions"]:
            # Dask's default would put 128 blocks in one task.
            overrides = {"partition_size": self._flags["partition_size"] or 1}
        return PipelineOptions(self._args, **overrides)

    @functools.cached_property
    def _wheel_path(self) -> str:
        folder = self._cleanups.enter_context(tempfile.TemporaryDirectory())
        # Beam warns that any wheel may not suit the workers. This one is pure Python.
        logging.getLogger("apache_beam.runners.portability.stager").setLevel(logging.ERROR)
        return str(wheel.build_wheel(Path(folder)))

    def _was_given(self, flag: str) -> bool:
        """True if the user wrote the flag, which its value cannot tell from Beam's default."""
        return any(argument.partition("=")[0] == f"--{flag}" for argument in self._args)


@contextlib.contextmanager
def explaining_bad_options() -> Iterator[None]:
    """Turns Beam's refusal of an unknown runner, or of a runner's options, into a UserError."""
    try:
        yield
    except ValueError as error:
        raise UserError(" ".join(str(error).split())) from None


def _parse_flags(args: Sequence[str], own_flags: Sequence[str]) -> dict[str, Any]:
    """Returns the value of each of Beam's flags. An unknown flag is refused, with a suggestion."""
    if any("dask" in argument.lower() for argument in args):
        _import_dask_options()
    values, unknown = FlagParser().parse_known_args(args)
    if not unknown:
        return vars(values)
    name = unknown[0].partition("=")[0]
    if not name.startswith("-"):
        raise UserError(
            f"Unexpected argument {unknown[0]!r}. Write flags as --name=value, and put a glob in "
            "quotes."
        )
    similar = difflib.get_close_matches(name.lstrip("-"), [*own_flags, *vars(values)], n=1)
    advice = f"Did you mean --{similar[0]}?" if similar else "See --help."
    raise UserError(f"Unknown flag {name}. {advice}")


def _import_dask_options() -> None:
    """Imports Beam's DaskRunner, whose flags are unknown until then."""
    try:
        import apache_beam.runners.dask.dask_runner  # noqa: F401
    except (ImportError, AttributeError):
        raise UserError("DaskRunner needs Dask. Install Rondine with its [dask] extra.") from None
