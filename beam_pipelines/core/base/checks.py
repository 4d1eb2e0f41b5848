"""--check: a line for each thing that a run will need, and none of the run's work."""

import contextlib
import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import Self

from beam_pipelines.core.base import files, gcs
from beam_pipelines.errors import UserError

CHECK_HELP = "Try what the run will need, print a line for each, and start nothing."


class Unknown(Exception):
    """Only the run itself can tell."""


class Checks:
    """Raises UserError at its end if any failed. `paths` say whether credentials are needed."""

    def __init__(self, *paths: str) -> None:
        self._paths = paths
        self._failed: list[str] = []

    def __enter__(self) -> Self:
        if any(path.startswith("gs://") for path in self._paths):
            with self.of("Credentials") as line:
                line += [gcs.sign_in()]
            if self._failed:  # All else would fail for the same reason, and slowly.
                raise UserError("Sign in first: gcloud auth application-default login")
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._failed and not kind:
            raise UserError(f"The run would fail: {', '.join(self._failed).lower()}.")

    @contextlib.contextmanager
    def of(self, title: str) -> Iterator[list[str]]:
        """The block adds to the list what it found."""
        verdict = "ok"
        found: list[str] = []
        try:
            yield found
        except Unknown as reason:
            verdict, found = "unknown", [str(reason)]
        except (UserError, OSError) as error:
            verdict, found = "FAILED", [" ".join(str(error).split())]
            self._failed.append(title)
        print(f"{verdict:<9}{title:<14}{'; '.join(found)}", flush=True)


def try_writing(path: str) -> str:
    """Does to one small file all that a run does to many, and leaves nothing."""
    folder = files.Folder.at(path)
    while folder.is_local and not (folder.is_folder() or files.info(folder.path)):
        folder = files.Folder.at(f"{folder.path}/..")  # Where the missing folders would be made.
    name = f".rondine-check-{uuid.uuid4().hex}"
    folder.names(name)
    folder.write_new(name, b"")
    try:
        folder.read(name)
    finally:
        folder.delete([name])
    return f"{path} can be written"


def require(permissions: Sequence[str], granted: Collection[str], resource: str) -> str:
    if missing := [each for each in permissions if each not in granted]:
        raise UserError(f"You lack {', '.join(missing)} on {resource}.")
    return f"{', '.join(permissions)} on {resource}"
