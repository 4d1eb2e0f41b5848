"""The protocol by which every writer changes a dataset folder. docs/log.md specifies it."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from itertools import count

from xxhash import xxh3_64_hexdigest

from beam_pipelines.core.base import files
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset import format_1
from beam_pipelines.core.dataset.commits import (
    CHECKPOINTS,
    COMMITS,
    MANIFEST,
    Commit,
    DamagedError,
    numbered,
    numbers_in,
)
from beam_pipelines.core.dataset.dataset import Dataset, Replaced
from beam_pipelines.core.dataset.post_files import DATA_FOLDERS
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.errors import UserError

COMMITS_BETWEEN_CHECKPOINTS = 1000
REPORT, SPLITS = "report.html", ".huggingface.yaml"  # Made from the dataset, and no part of it.

_DEAD_AFTER_SECONDS = 7 * 86400  # A bucket has no locks to show whether a run is alive.


class Conflict(UserError):
    """Another writer got there first. Nothing was committed, and the work can be planned anew."""


class Log:
    def __init__(self, folder: Folder, dataset: Dataset | None, owner: str = "") -> None:
        """`dataset` is what the caller has read in the folder, if there is one."""
        self.folder, self.owner, self._dataset = folder, owner, dataset

    @property
    def dataset(self) -> Dataset:
        assert self._dataset
        return self._dataset

    @property
    def is_started(self) -> bool:
        return self._dataset is not None

    def refresh(self) -> Dataset:
        latest = self.dataset.latest()
        while latest.staged:
            self._installed(latest)
            latest = latest.latest()
        self._dataset = latest
        return latest

    @contextlib.contextmanager
    def unless_overtaken(self) -> Iterator[None]:
        """Leaves the block, to be tried again, if another writer rebuilds what it works on."""
        before = self.dataset
        try:
            yield
        except (Conflict, DamagedError):
            now = self.refresh()
            if (now.started, now.rebuilt_at) == (before.started, before.rebuilt_at):
                raise

    @contextlib.contextmanager
    def run(self, seed: str | None = None) -> Iterator[Run]:
        """Claims a tag, and cleans up after it. A `seed` gives the same tag to the same work."""
        with contextlib.ExitStack() as stack:
            for attempt in count():
                run = Run(self.folder, self._tag(seed, attempt), self.owner)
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
                with contextlib.suppress(OSError, UserError):  # Else the next writer cleans up.
                    self.clean_up(run)
                raise
            self.clean_up(run)

    def try_commit(self, commit: Commit, *runs: Run) -> bool:
        """False if another writer took the number. `dataset` then shows what that one did."""
        before = self._dataset
        if before and any(run.tag in before.cancelled for run in runs):
            raise Conflict(f"Another process has cancelled this write to {self.folder.path}.")
        commit = replace(commit, number=before.commit + 1 if before else 0)
        if not commit.dataset:
            commit = replace(commit, dataset=self.dataset.id)
        if commit.header:
            runs[0].work.write(f"install/{MANIFEST}", commit.to_json(), durable=True)
        refusal = self._create(commit, runs)
        if commit.header:
            self._dataset = self._installed(Dataset.read(self.folder))
        else:
            self._catch_up(commit, is_written=not refusal)
        if refusal and self.dataset.commit < commit.number:
            raise refusal  # No commit is in the way, but something else.
        won = commit.tag in self.dataset.tags
        if not (won or refusal):  # It came too late, into the room that a start had cleared.
            self._drop_superseded(self.dataset)
        if won and commit.number % COMMITS_BETWEEN_CHECKPOINTS == 0 and not commit.header:
            self._write_checkpoint()
        return won

    def commit(self, commit: Commit, *runs: Run) -> None:
        """For a commit that only the loss of what it replaces can stand in the way of."""
        while True:
            if not {each.number for each in self.dataset.increments}.issuperset(commit.replaces):
                raise Conflict(f"Another process has just rewritten {self.folder.path}.")
            if self.try_commit(commit, *runs):
                return

    def try_start(
        self, commit: Commit, fixed: Mapping[str, bytes], *runs: Run, sparing: Collection[str] = ()
    ) -> bool:
        """Begins the log anew, in place of any dataset that is there. False if that has changed.

        The `fixed` files wait in the first run's folder until the commit, and are then moved.
        """
        run, old = runs[0], self._dataset
        self.check_room(fixed)
        for name, content in fixed.items():
            run.work.write(f"install/{name}", content, durable=True)
        if old:
            old_log = old.format_1_files
            extra = format_1.leftovers(self.folder, old_log) if old_log else []
            run.will_retire({*old.paths, *extra} - {MANIFEST, *sparing})
        if self.try_commit(commit, *runs):
            return True
        if not old or (self.dataset.id, self.dataset.started) != (old.id, old.started):
            raise Conflict(f"Another process has just made a dataset in {self.folder.path}.")
        return False

    def check_room(self, names: Collection[str]) -> None:
        """Refuses to start a dataset where that would overwrite something of the user's."""
        folder, old = self.folder, self._dataset
        ours = old.paths if old else set()
        taken = [name for name in names if name not in ours and folder.exists(name)]
        if not old:
            taken += filter(folder.exists, (MANIFEST, REPORT, SPLITS))
            taken += (numbered(COMMITS, number) for number in numbers_in(folder, COMMITS))
            taken += self._foreign_data()
        if taken and not old and Dataset.exists(folder):
            raise Conflict(f"Another process has just made a dataset in {folder.path}.")
        if taken:
            fault = "holds" if old else "is no dataset, yet holds"
            raise UserError(
                f"{folder.path} {fault} {taken[0]}, which is in this run's way. Move it, or "
                "choose another --output."
            )
        for name in {name.rpartition("/")[0] for name in names} - {""}:
            if os.path.islink(folder.join(name)):  # What it leads to may serve another dataset.
                raise UserError(f"{folder.join(name)} is a link. Make it a folder of its own.")

    def sweep(self, also: Callable[[Run], bool] = lambda run: False) -> bool:
        """Cleans up after dead runs, and cancels those that `also` chooses. Was there any?"""
        doomed, dead = [], 0
        for run in Run.all_in(self.folder):
            if also(run) or (not self.folder.is_local and self._seems_dead(run)):
                doomed.append(run)
            elif self.folder.is_local:
                with contextlib.suppress(files.Locked), run.work.lock():  # A live run holds it.
                    self.clean_up(run.as_stored() or run)
                    dead += 1
        # A run that may be alive must lose its right to commit before it loses its files.
        if doomed and self._dataset and not self.refresh().format_1_files:
            cancels = tuple(run.tag for run in doomed)
            self.commit(Commit(operation="note", tag=new_tag(), cancels=cancels))
            for run in doomed:
                self.clean_up(run.as_stored() or run)
        if self._dataset and (now := self._now()):  # A start may have been killed before that.
            self._drop_superseded(now)
        return bool(dead or doomed)

    def clean_up(self, run: Run) -> None:
        if run.in_doubt:
            return
        now = self._now()
        is_finished = bool(now and _has_files_of(now, run))
        needs_list = run.retiring or not is_finished
        run.clean_up(now.paths if now and needs_list else (), is_finished)

    def _foreign_data(self) -> list[str]:
        """It would be taken for the dataset's by whoever reads corpus/ or train/ as a folder."""
        names = [name for kind in DATA_FOLDERS for name in self.folder.names(kind)]
        runs = {name for run in Run.all_in(self.folder) for name in run.output.names(run.blocks)}
        return [name for name in names if name not in runs and "/." not in name]

    def _was_done(self, run: Run) -> bool:
        """The same work gets the same tag, whose files must not be written twice."""
        return run.tag in self.refresh().tags if self._dataset else Dataset.exists(self.folder)

    def _now(self) -> Dataset | None:
        """Whichever dataset is in the folder."""
        with contextlib.suppress(Replaced):
            if self._dataset:
                return self._installed(self._dataset.latest())
        return self._installed(Dataset.read(self.folder)) if Dataset.exists(self.folder) else None

    def _tag(self, seed: str | None, attempt: int) -> str:
        if seed is None:
            return new_tag()
        place = (self._dataset.id, self._dataset.commit) if self._dataset else ()
        return xxh3_64_hexdigest(f"{seed} {place} {attempt}".encode())

    def _seems_dead(self, run: Run) -> bool:
        is_former_self = bool(self.owner) and run.owner == self.owner
        return is_former_self or time.time() - run.started > _DEAD_AFTER_SECONDS

    def _create(self, commit: Commit, runs: Collection[Run]) -> FileExistsError | None:
        refusal = None
        for run in runs:
            run.in_doubt = True
        try:
            self.folder.write_new(numbered(COMMITS, commit.number), commit.to_json())
        except FileExistsError as error:
            refusal = error
        for run in runs:
            run.in_doubt = False
        return refusal

    def _catch_up(self, commit: Commit, is_written: bool) -> None:
        try:
            self.refresh()
        except UserError:
            # A dataset that was moved into the folder must not be left with our commit in its log.
            if is_written and commit.dataset.encode() not in self._manifest():
                self.folder.delete([numbered(COMMITS, commit.number)])
            raise

    def _manifest(self) -> bytes:
        return self.folder.read(MANIFEST) if self.folder.exists(MANIFEST) else b""

    def _installed(self, dataset: Dataset) -> Dataset:
        """Finishes a start, whoever began it. A file can be moved once, so racers do no harm."""
        if not dataset.staged:
            return dataset
        staged = dataset.staged.path.removeprefix(f"{self.folder.path}/")
        for name in [*(shard.path for shard in dataset.header.files), MANIFEST]:
            with contextlib.suppress(FileNotFoundError):
                self.folder.move(f"{staged}/{name}", name)
        installed = Dataset.read(self.folder)
        if installed.staged == dataset.staged:
            raise DamagedError(f"{dataset.staged.join(MANIFEST)} is missing.")
        self._drop_superseded(installed := self._installed(installed))
        return installed

    def _drop_superseded(self, dataset: Dataset) -> None:
        for kind in (CHECKPOINTS, COMMITS):
            numbers = numbers_in(self.folder, kind)
            self.folder.delete(numbered(kind, n) for n in numbers if n <= dataset.started)

    def _write_checkpoint(self) -> None:
        dataset = self.dataset
        self.folder.write(numbered(CHECKPOINTS, dataset.commit), dataset.to_checkpoint())
        older = (n for n in numbers_in(self.folder, CHECKPOINTS) if n < dataset.commit)
        self.folder.delete(numbered(CHECKPOINTS, number) for number in older)


def new_tag() -> str:
    return uuid.uuid4().hex[:16]


def _has_files_of(dataset: Dataset, run: Run) -> bool:
    return any(f"/{run.tag}-" in s.path for last in dataset.increments[-1:] for s in last.shards)
