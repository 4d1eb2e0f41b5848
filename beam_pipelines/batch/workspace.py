"""Runs stages and keeps their results, so that the same command can go on after it was killed."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
import orjson

from beam_pipelines.core.base import files, processes
from beam_pipelines.core.base.console import say, stage_progress
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.errors import UserError
from beam_pipelines.runners.launcher import Launcher
from beam_pipelines.stages.shuffle import SaveResults, Scratch


class Workspace:
    """The working files of a run of prepare, and the means to run its stages."""

    def __init__(self, store: Folder, launcher: Launcher, is_appending: bool) -> None:
        self.store = store
        self.launcher = launcher
        self.scratch = Scratch(store, spill=not launcher.is_dataflow)
        self._is_appending = is_appending

    def run_stage(
        self,
        name: str,
        title: str,
        work: Callable[[], object],
        done: Callable[[], int] | None = None,
        total: int = 0,
    ) -> Any:
        """Returns the result of `work` as JSON. An earlier try's result is used if there is one.

        The progress bar shows `title`, and asks `done` how many of `total` blocks are ready.
        """
        path = f"done/{name}.json"
        if self.store.exists(path):
            say(f"{title:<24}already done")
        else:
            with stage_progress(title, done, total):
                content = orjson.dumps(work(), option=orjson.OPT_SERIALIZE_NUMPY)
                self.store.write(path, content, durable=True)
                (self.store / "shuffle").delete_all()
            processes.release_memory()
        return orjson.loads(self.store.read(path))

    def run_beam(
        self, name: str, elements: Iterable[Any], transform: beam.PTransform, tag: str = ""
    ) -> list[Any]:
        """Runs `transform` on `elements`, and returns its outputs, which must be small, as JSON.

        In a bucket the same command may be running twice, so outputs that differ need a `tag`.
        """
        store, launcher = self.store, self.launcher
        path, elements = f"results/{name}{tag}.json", list(elements)
        if launcher.dataflow:  # Another run may have begun between two jobs.
            launcher.dataflow.check_alone(beside_stream=self._is_appending)
        if elements or launcher.is_dry_run:
            steps = beam.Create(elements) | name.title() >> transform | SaveResults(store, path)
            launcher.run(name, lambda pipeline: pipeline | name >> steps)
        return orjson.loads(store.read(path)) if store.exists(path) else []


@contextlib.contextmanager
def holding_work_folder(output: Folder, tag: str) -> Iterator[Folder]:
    """Locks and yields the folder for a command's working files, and deletes it afterwards.

    It is left behind only after a failure from which the same command may yet recover.
    """
    run = Run(output, tag, blocks=0, is_resumable=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(run.work.lock())
        except files.FolderLocked:
            raise UserError(f"Another Rondine process is writing to {output.path}.") from None
        earlier = run.read_stored()
        if earlier and not earlier.is_resumable:
            run.delete_working_files()
        run.save()
        try:
            yield run.work
        except UserError:
            run.clean_up(())
            raise
        run.clean_up(())


def has_work_folder(output: Folder, tag: str) -> bool:
    return Run(output, tag).read_stored() is not None
