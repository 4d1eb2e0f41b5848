"""The finished stages of a run, which let the same command go on after it was killed."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import orjson

from beam_pipelines.core.base import files
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.errors import UserError


class Workspace:
    def __init__(self, store: Folder) -> None:
        self.store = store

    @classmethod
    @contextlib.contextmanager
    def held(cls, output: Folder, signature: str) -> Iterator[Self]:
        """It stays behind only where the same command may yet succeed."""
        run = Run(output, signature[:16], blocks=0, is_resumable=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(run.work.lock())
            except files.Locked:
                raise UserError(f"Another Rondine process is writing to {output.path}.") from None
            if (earlier := run.as_stored()) and not earlier.is_resumable:
                run.empty_work()
            run.save()
            try:
                yield cls(run.work)
            except UserError:
                run.clean_up(())
                raise
            run.clean_up(())

    @staticmethod
    def is_left(output: Folder, signature: str) -> bool:
        return Run(output, signature[:16]).as_stored() is not None

    def is_done(self, stage: str) -> bool:
        return self.store.exists(f"done/{stage}.json")

    def result(self, stage: str) -> Any:
        return orjson.loads(self.store.read(f"done/{stage}.json"))

    def finish(self, stage: str, result: object) -> None:
        content = orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY)
        self.store.write(f"done/{stage}.json", content, durable=True)
        (self.store / "shuffle").delete_all()
