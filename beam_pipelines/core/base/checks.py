"""Runs --check, which prints a line for each thing that a run will need, and starts nothing."""

import contextlib
import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import Self

from beam_pipelines.core.base import files, gcs
from beam_pipelines.errors import UserError

CHECK_HELP = "Try what the run will need, print a line for each, and start nothing."


class CannotTell(Exception):
    """Raised in a check whose outcome only the run itself can tell."""


class Checks:
    """A context for several checks, which raises UserError at its end if any has failed.

    If one of `paths` is in a bucket, the credentials are checked first.
    """

    def __init__(self, *paths: str) -> None:
        self._paths = paths
        self._failed: list[str] = []

    def __enter__(self) -> Self:
        if any(path.startswith("gs://") for path in self._paths):
            with self.of("Credentials") as findings:
                findings.append(gcs.sign_in())
            if self._failed:  # All else would fail for the same reason, and slowly.
                raise UserError("Sign in first: gcloud auth application-default login")
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._failed and not kind:
            raise UserError(f"The run would fail: {', '.join(self._failed).lower()}.")

    @contextlib.contextmanager
    def of(self, title: str) -> Iterator[list[str]]:
        """Runs the block as one check and prints its line. The block adds findings to the list."""
        status = "ok"
        findings: list[str] = []
        try:
            yield findings
        except CannotTell as reason:
            status, findings = "unknown", [str(reason)]
        except (UserError, OSError) as error:
            status, findings = "FAILED", [" ".join(str(error).split())]
            self._failed.append(title)
        print(f"{status:<9}{title:<14}{'; '.join(findings)}", flush=True)


def try_writing(path: str) -> str:
    """Lists, writes, reads and deletes one small file, as a run would. Returns the finding."""
    folder = files.Folder.at(path)
    while folder.is_local and not (folder.is_folder() or files.info(folder.path)):
        folder = files.Folder.at(f"{folder.path}/..")  # The missing folders would be made here.
    name = f".rondine-check-{uuid.uuid4().hex}"
    folder.names(name)
    folder.write_new(name, b"")
    try:
        folder.read(name)
    finally:
        folder.delete([name])
    return f"{path} can be written"


def require_permissions(permissions: Sequence[str], granted: Collection[str], resource: str) -> str:
    """Raises UserError unless all `permissions` are granted. Returns the finding."""
    missing = [permission for permission in permissions if permission not in granted]
    if missing:
        raise UserError(f"You lack {', '.join(missing)} on {resource}.")
    return f"{', '.join(permissions)} on {resource}"
