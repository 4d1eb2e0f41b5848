"""The protocol by which every writer changes a dataset folder. docs/log.md specifies it."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from itertools import count

from xxhash import xxh3_64_hexdigest

from beam_pipelines.core.base import files
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.commits import (
    CHECKPOINTS,
    CLASSIFIER,
    COMMITS,
    MANIFEST,
    WORK,
    Commit,
    DamagedError,
    numbered_name,
    numbers_in,
)
from beam_pipelines.core.dataset.dataset import Dataset, ReplacedError
from beam_pipelines.core.dataset.post_files import DATA_FOLDERS
from beam_pipelines.core.dataset.publishing import is_published, name_before_commit
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.errors import UserError

COMMITS_BETWEEN_CHECKPOINTS = 1000

# These views are made from the dataset, and no commit lists them.
REPORT = "report.html"
SPLITS = ".huggingface.yaml"

_DEAD_AFTER_SECONDS = 7 * 86400  # A bucket has no locks to show whether a run is alive.
_TAG_OF_DATA_FILE = re.compile(
    r"\w+/\.*([0-9a-f]{16})-\d{5}"
)  # Or of its hidden name, or its draft.


class Conflict(UserError):
    """Another writer got there first. Nothing was committed, and the work can be planned anew."""


class Log:
    """A writer's handle on a dataset's log, through which it claims runs and commits them."""

    def __init__(self, folder: Folder, dataset: Dataset | None, owner: str = "") -> None:
        """`dataset` is what the caller has read in the folder, if there is one."""
        self.folder, self.owner, self._dataset = folder, owner, dataset
        self._published: tuple[str, int] | None = None  # A dataset's id, and one of its commits.

    @property
    def dataset(self) -> Dataset:
        assert self._dataset
        return self._dataset

    @property
    def is_started(self) -> bool:
        return self._dataset is not None

    def refresh(self) -> Dataset:
        """Reads the new commits, finishes any start that is half done, and returns the dataset."""
        latest = self.dataset.latest()
        while latest.staged:
            self._install(latest)
            latest = latest.latest()
        self._dataset = latest
        return latest

    @contextlib.contextmanager
    def suppress_if_rebuilt(self) -> Iterator[None]:
        """Suppresses a failure that another writer caused by rebuilding or replacing files.

        The caller should then try the block again.
        """
        before = self.dataset
        try:
            yield
        except (Conflict, DamagedError):
            now = self.refresh()
            if (now.started, now.rebuilt_at) == (before.started, before.rebuilt_at):
                raise

    @contextlib.contextmanager
    def run(self, seed: str | None = None) -> Iterator[Run]:
        """Claims a tag for a new run, and cleans up after the run.

        With a `seed`, the same work on the same commit gets the same tag.
        """
        with contextlib.ExitStack() as stack:
            for attempt in count():
                run = Run(self.folder, self._make_tag(seed, attempt), self.owner)
                stack.enter_context(run.work.lock())
                with contextlib.suppress(FileExistsError):
                    run.claim()
                    break
                stack.close()
            try:
                if seed and self._was_done(run):
                    raise Conflict(f"Another process has just written {self.folder.path}.")
                yield run
            except BaseException:
                with contextlib.suppress(OSError, UserError):  # The next writer will clean up.
                    self.clean_up(run)
                raise
            self.clean_up(run)

    def try_commit(self, commit: Commit, *runs: Run) -> bool:
        """Tries to commit under the next number. Returns False if another writer took it.

        `dataset` then includes that writer's commit. Raises Conflict if the files that the commit
        would replace are no longer those that the dataset has.
        """
        before = self._dataset
        if before and any(run.tag in before.cancelled for run in runs):
            raise Conflict(f"Another process has cancelled this write to {self.folder.path}.")
        if before:
            self._check_replaced(commit, runs)
            # Each commit is published before the next is made, so they cannot overtake each other.
            self._publish(before)
        if commit.amendments:
            runs[0].declare_replaced(path for each in commit.amendments for path in each.removes)
        commit = replace(commit, number=before.commit + 1 if before else 0)
        if not commit.dataset:
            commit = replace(commit, dataset=self.dataset.id)
        if commit.header:
            runs[0].work.write(f"install/{MANIFEST}", commit.to_json(), durable=True)
        exists_error = self._create_commit_file(commit, runs)
        if commit.header:
            self._dataset = self._install(Dataset.read(self.folder))
        else:
            self._refresh_after(commit, is_written=not exists_error)
        if exists_error and self.dataset.commit < commit.number:
            raise exists_error  # The name is taken by something that is no commit.
        is_committed = commit.tag in self.dataset.tags
        if is_committed:
            self._publish(self.dataset)
        if not (is_committed or exists_error):
            # A concurrent --overwrite freed this number, so the write succeeded but is obsolete.
            self._delete_superseded(self.dataset)
        if is_committed and commit.number % COMMITS_BETWEEN_CHECKPOINTS == 0 and not commit.header:
            self._write_checkpoint()
        return is_committed

    def commit(self, commit: Commit, *runs: Run) -> None:
        """Commits under the first free number, whatever other writers have added meanwhile.

        Raises Conflict if another writer has changed what the commit replaces.
        """
        while not self.try_commit(commit, *runs):
            pass

    def try_start(
        self,
        commit: Commit,
        fixed: Mapping[str, bytes],
        *runs: Run,
        keep_files: Collection[str] = (),
    ) -> bool:
        """Starts a dataset, in place of any that is there. Returns False if that one has grown.

        The `fixed` files wait in the first run's folder until the commit, and are then moved into
        place. The old dataset's files are deleted, except for those named in `keep_files`.
        """
        run, old = runs[0], self._dataset
        self.check_room(fixed)
        for name, content in fixed.items():
            run.work.write(f"install/{name}", content, durable=True)
        if old:
            unlisted = old.legacy_log.leftovers() if old.legacy_log else []
            replaced = {*old.paths, *unlisted} - {MANIFEST, *keep_files}
            run.declare_replaced(replaced)
            commit = replace(commit, withdraws=tuple(sorted(filter(is_published, replaced))))
        if self.try_commit(commit, *runs):
            return True
        if not old or (self.dataset.id, self.dataset.started) != (old.id, old.started):
            raise Conflict(f"Another process has just made a dataset in {self.folder.path}.")
        return False

    def check_room(self, names: Collection[str]) -> None:
        """Refuses to start a dataset where that would overwrite something of the user's."""
        folder, old = self.folder, self._dataset
        listed = old.paths if old else set()
        taken = [name for name in names if name not in listed and folder.exists(name)]
        if not old:
            taken += filter(folder.exists, (MANIFEST, REPORT, SPLITS))
            taken += (numbered_name(COMMITS, number) for number in numbers_in(folder, COMMITS))
            is_labelled = any(name.startswith(f"{CLASSIFIER}/") for name in names)
            taken += self._foreign_data_files(is_labelled)
        if taken and not old and Dataset.exists(folder):
            raise Conflict(f"Another process has just made a dataset in {folder.path}.")
        if taken:
            fault = "holds" if old else "is no dataset, yet holds"
            raise UserError(
                f"{folder.path} {fault} {taken[0]}, which is in this run's way. Move it, or "
                "choose another --output."
            )
        for name in {name.rpartition("/")[0] for name in names} - {""}:
            if os.path.islink(folder.join(name)):  # Another dataset may be using its target.
                raise UserError(f"{folder.join(name)} is a link. Make it a folder of its own.")

    def sweep(self, cancel_if: Callable[[Run], bool] = lambda run: False) -> bool:
        """Cleans up after dead runs, and cancels those for which `cancel_if` is true.

        Returns True if there was any such run.
        """
        to_cancel, dead = [], 0
        for run in Run.all_in(self.folder):
            if cancel_if(run) or (not self.folder.is_local and self._seems_dead(run)):
                to_cancel.append(run)
            elif self.folder.is_local:
                with (
                    contextlib.suppress(files.FolderLocked),
                    run.work.lock(),
                ):  # A live run holds it.
                    self.clean_up(run.read_stored() or run)
                    dead += 1
        # A run that may be alive must lose its right to commit before it loses its files.
        if to_cancel and self._dataset and not self.refresh().legacy_log:
            cancels = tuple(run.tag for run in to_cancel)
            self.commit(Commit(operation="note", tag=new_tag(), cancels=cancels))
            for run in to_cancel:
                self.clean_up(run.read_stored() or run)
        # A start may have been killed before it deleted the commits that it supersedes.
        current = self._current_dataset() if self._dataset else None
        if current:
            self._publish(current)
            self._delete_superseded(current)
            self._delete_late_files(current)
        return bool(dead or to_cancel)

    def clean_up(self, run: Run) -> None:
        """Deletes what a run left that is not in the dataset, unless its commit may yet arrive."""
        if run.in_doubt:
            return
        current = self._current_dataset()
        if current:  # The run may have been killed right after its commit.
            self._publish(current)
        is_finished = bool(current and _has_files_of(current, run))
        needs_paths = run.retiring or not is_finished
        run.clean_up(current.paths if current and needs_paths else (), is_finished)

    def _check_replaced(self, commit: Commit, runs: Collection[Run]) -> None:
        """Raises Conflict unless what a commit replaces is still as its runs found it."""
        if not (commit.replaces or commit.amendments):
            return
        increments = {each.number: each for each in self.dataset.increments}
        amended = [each.increment for each in commit.amendments]
        is_intact = increments.keys() >= {*commit.replaces, *amended} and all(
            increments[each.increment].paths.issuperset(each.removes) for each in commit.amendments
        )
        if is_intact and commit.replaces:  # An amendment may have changed one of these meanwhile.
            declared = {path for run in runs for path in run.retiring}
            declared.difference_update(*(each.removes for each in commit.amendments))
            is_intact = declared == {path for n in commit.replaces for path in increments[n].paths}
        if not is_intact:
            raise Conflict(f"Another process has just rewritten {self.folder.path}.")

    def _publish(self, dataset: Dataset) -> None:
        """Shows the latest commit in the published folders, whoever made it."""
        if self._published != (dataset.id, dataset.commit):
            dataset.publication.carry_out(self.folder)
            self._published = dataset.id, dataset.commit

    def _foreign_data_files(self, is_labelled: bool) -> list[str]:
        """Returns the files in the data folders that belong to no run.

        Whoever reads corpus/ or train/ as a folder would take them for the dataset's.
        """
        kinds = (kind for kind in DATA_FOLDERS if is_labelled or kind != "labels")
        names = [name for kind in kinds for name in self.folder.names(kind)]
        runs = {name for run in Run.all_in(self.folder) for name in run.output.names(run.blocks)}
        return [name for name in names if name not in runs and "/." not in name]

    def _was_done(self, run: Run) -> bool:
        """True if this work has been committed.

        It gets the same tag, and must not be written twice.
        """
        return run.tag in self.refresh().tags if self._dataset else Dataset.exists(self.folder)

    def _current_dataset(self) -> Dataset | None:
        """Returns whichever dataset is in the folder now, even if it has replaced this one."""
        with contextlib.suppress(ReplacedError):
            if self._dataset:
                return self._install(self._dataset.latest())
        return self._install(Dataset.read(self.folder)) if Dataset.exists(self.folder) else None

    def _make_tag(self, seed: str | None, attempt: int) -> str:
        if seed is None:
            return new_tag()
        state = (self._dataset.id, self._dataset.commit) if self._dataset else ()
        return xxh3_64_hexdigest(f"{seed} {state} {attempt}".encode())

    def _seems_dead(self, run: Run) -> bool:
        has_same_owner = bool(self.owner) and run.owner == self.owner
        return has_same_owner or time.time() - run.started > _DEAD_AFTER_SECONDS

    def _create_commit_file(self, commit: Commit, runs: Collection[Run]) -> FileExistsError | None:
        """Creates the commit's file, and returns the error if its name is taken.

        After any other failure the file may yet appear, so the runs stay in doubt.
        """
        exists_error = None
        for run in runs:
            run.in_doubt = True
        try:
            self.folder.write_new(numbered_name(COMMITS, commit.number), commit.to_json())
        except FileExistsError as error:
            exists_error = error
        for run in runs:
            run.in_doubt = False
        return exists_error

    def _refresh_after(self, commit: Commit, is_written: bool) -> None:
        try:
            self.refresh()
        except UserError:
            # A dataset that was moved into the folder must not be left with our commit in its log.
            if is_written and commit.dataset.encode() not in self._read_manifest():
                self.folder.delete([numbered_name(COMMITS, commit.number)])
            raise

    def _read_manifest(self) -> bytes:
        return self.folder.read(MANIFEST) if self.folder.exists(MANIFEST) else b""

    def _install(self, dataset: Dataset) -> Dataset:
        """Moves the files of a committed start into place, whoever committed it.

        A file can be moved only once, so writers that race here do no harm.
        """
        if not dataset.staged:
            return dataset
        staged = dataset.staged.path.removeprefix(f"{self.folder.path}/")
        for name in [*(shard.path for shard in dataset.header.files), MANIFEST]:
            with contextlib.suppress(FileNotFoundError):
                self.folder.move(f"{staged}/{name}", name)
        installed = Dataset.read(self.folder)
        if installed.staged == dataset.staged:
            raise DamagedError(f"{dataset.staged.join(MANIFEST)} is missing.")
        installed = self._install(installed)
        self._delete_superseded(installed)
        return installed

    def _delete_superseded(self, dataset: Dataset) -> None:
        """Deletes the commits and checkpoints up to the one that became the manifest."""
        for kind in (CHECKPOINTS, COMMITS):
            numbers = numbers_in(self.folder, kind)
            self.folder.delete(numbered_name(kind, n) for n in numbers if n <= dataset.started)

    def _delete_late_files(self, dataset: Dataset) -> None:
        """Deletes what cancelled runs have written since their lists were deleted.

        Such a run cleans up after itself, unless it is killed. The log's record of its tag is then
        the only proof of whose files they are.
        """
        cancelled, folder = set(dataset.cancelled), self.folder
        if not cancelled:
            return
        live = {*dataset.paths, *map(name_before_commit, dataset.paths)}
        names = (name for kind in DATA_FOLDERS for name in folder.names(kind) if name not in live)
        matches = filter(None, map(_TAG_OF_DATA_FILE.match, names))
        folder.delete([match.string for match in matches if match[1] in cancelled])
        for tag in cancelled.intersection(name.partition("/")[2] for name in folder.names(WORK)):
            run = Run(folder, tag)
            with contextlib.suppress(files.FolderLocked), run.work.lock():
                if not run.read_stored():  # The same command may have claimed the tag anew.
                    run.work.delete_all()

    def _write_checkpoint(self) -> None:
        dataset = self.dataset
        self.folder.write(numbered_name(CHECKPOINTS, dataset.commit), dataset.to_checkpoint())
        older = (n for n in numbers_in(self.folder, CHECKPOINTS) if n < dataset.commit)
        self.folder.delete(numbered_name(CHECKPOINTS, number) for number in older)


def new_tag() -> str:
    return uuid.uuid4().hex[:16]


def _has_files_of(dataset: Dataset, run: Run) -> bool:
    """True if the dataset's latest increment was written by this run, and is as it was written."""
    if not dataset.increments or dataset.rebuilt_at > dataset.increments[-1].number:
        return False
    return any(f"/{run.tag}-" in shard.path for shard in dataset.increments[-1].shards)
