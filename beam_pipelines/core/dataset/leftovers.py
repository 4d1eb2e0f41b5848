"""Finds what lies in a dataset's folder and should not: stray files, and a killed run's remains."""

import re
import time
from collections.abc import Iterable

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.commits import WORK
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.post_files import DATA_FOLDERS
from beam_pipelines.core.dataset.publishing import (
    PUBLISHED_FOLDERS,
    is_published,
    name_before_commit,
)
from beam_pipelines.core.dataset.runs import Run

PUBLISHING_SECONDS = 3.0  # How long a live writer is given to publish its commit.

# A data file's name is a run's tag, a number and a suffix. It may be hidden until its commit.
_DATA_FILE = re.compile(r"\w+/(?:[0-9a-f]{8,16}-\d{5}\S*|\.[0-9a-f]{16}-\d{5}\S*\.pending)")
_IGNORED_BY_READERS = re.compile(r"\w+/[._]")


def is_data_file_name(name: str) -> bool:
    """True if Rondine may have written a file of this name."""
    return bool(_DATA_FILE.fullmatch(name))


def stray_files(folder: Folder) -> list[str]:
    """Returns the data files that no commit lists, and that no run will commit or delete.

    In a published folder, that is any file which a reader of the folder would take for posts.
    """
    names = (name for kind in {*DATA_FOLDERS, *PUBLISHED_FOLDERS} for name in folder.names(kind))
    strays = {
        name
        for name in names
        if is_data_file_name(name) or (is_published(name) and not _IGNORED_BY_READERS.match(name))
    }
    # Beside a writer, a file passes from a run's list to the log, and from there to the list of
    # the run that replaces it, and is then deleted. Looking in that order cannot miss it.
    strays -= _declared_by_runs(folder)
    dataset = Dataset.read(folder, faults=[])
    listed = {*dataset.paths, *dataset.publication.withdrawn}
    strays -= {*listed, *map(name_before_commit, listed)}
    if not dataset.settings.classifier:  # The user may keep labels of their own in labels/.
        strays = {n for n in strays if is_data_file_name(n) or not n.startswith("labels/")}
    if dataset.legacy_log:
        strays -= _before_commit(dataset.legacy_log.leftovers())
    strays -= _declared_by_runs(folder)
    return sorted(filter(folder.exists, strays))


def abandoned_work(folder: Folder) -> list[str]:
    """Returns the working folders that hold raw posts, less those that are known to be in use."""
    runs = (run for run in Run.all_in(folder) if run.is_workspace and not run.work.is_locked())
    names = {run.work_name for run in runs if run.has_working_files()}
    if Dataset.exists(folder) and (legacy_log := Dataset.read(folder, faults=[]).legacy_log):
        paths = (name.split("/") for name in legacy_log.leftovers())
        names |= {f"{WORK}/{path[1]}" for path in paths if path[0] == WORK and len(path) > 2}
    return sorted(names)


def unpublished_commit(folder: Folder) -> int | None:
    """Returns the latest commit's number if its writer was killed before it had published it."""
    dataset, deadline = Dataset.read(folder, faults=[]), time.monotonic() + PUBLISHING_SECONDS
    while not dataset.publication.is_carried_out(folder):
        if time.monotonic() >= deadline:
            return dataset.commit
        time.sleep(0.1)
    return None


def _declared_by_runs(folder: Folder) -> set[str]:
    runs = Run.all_in(folder)
    return _before_commit(
        name for run in runs for name in (*run.output.names(run.blocks), *run.retiring)
    )


def _before_commit(names: Iterable[str]) -> set[str]:
    """A run's list excuses only hidden names, since readers of a folder would see the others."""
    return set(map(name_before_commit, names))
