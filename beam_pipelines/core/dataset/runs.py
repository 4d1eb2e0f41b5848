"""A run's claim on the folder: its working files, and the list of what it may leave behind.

The list is written before the files. Cleaning up, by the run or by whoever finds it dead, is then
one rule: delete what the list names and the dataset does not.
"""

import contextlib
import re
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.json_files import read_versioned, to_json
from beam_pipelines.core.dataset.commits import FORMAT_VERSION, WORK, check_path
from beam_pipelines.core.dataset.post_files import RunFiles
from beam_pipelines.core.dataset.publishing import is_published, name_before_commit
from beam_pipelines.errors import UserError

_RUN_FILE = "run.json"
_STORED_FIELDS = ("owner", "started", "blocks", "retiring", "is_resumable")


@dataclass
class Run:
    """One attempt to write to a dataset, which ends in at most one commit."""

    folder: Folder
    tag: str  # It starts the name of each data file, so no two runs write the same one.
    owner: str = ""  # A writer that is restarted cancels the earlier runs with the same owner.
    started: float = field(default_factory=time.time)
    blocks: int = 1  # Its data files are numbered below this.
    retiring: list[str] = field(default_factory=list)  # The files that its commit would replace.
    is_resumable: bool = False  # Its working files are complete, as far as it got.
    in_doubt: bool = False  # Its commit may yet arrive, so nothing of it may be deleted.

    @classmethod
    def all_in(cls, folder: Folder) -> Iterator[Self]:
        """Yields the runs that have a list in a dataset's folder, whether dead or alive."""
        for name in folder.names(WORK):
            tag = name.partition("/")[2]
            run = cls(folder, tag).read_stored() if re.fullmatch("[0-9a-f]{16}", tag) else None
            if run:
                yield run

    @property
    def work_name(self) -> str:
        return f"{WORK}/{self.tag}"

    @property
    def work(self) -> Folder:
        return self.folder / self.work_name

    @property
    def output(self) -> RunFiles:
        return RunFiles(self.folder, self.tag)

    @property
    def is_workspace(self) -> bool:
        """True for a run that writes no data file, and only holds the working files of prepare."""
        return self.blocks == 0

    def has_working_files(self) -> bool:
        return any(name != _RUN_FILE for name in self.work.names(""))

    def read_stored(self) -> Self | None:
        """Reads this run's list from the folder. Returns None if it is missing or damaged."""
        with contextlib.suppress(FileNotFoundError, UserError, KeyError, TypeError, ValueError):
            stored = read_versioned(self.work, _RUN_FILE, FORMAT_VERSION)
            listed = {name: stored[name] for name in _STORED_FIELDS}
            listed["retiring"] = list(map(check_path, stored["retiring"]))
            return type(self)(self.folder, self.tag, **listed)
        return None

    def claim(self) -> None:
        """Writes the run's list. Raises FileExistsError if the tag is taken."""
        self.work.write_new(_RUN_FILE, self._to_json())

    def save(self) -> None:
        self.work.write(_RUN_FILE, self._to_json(), durable=True)

    def declare_blocks(self, blocks: int) -> None:
        """Lists the data files of so many blocks, which must be done before they are written."""
        if blocks > self.blocks:
            self.blocks = blocks
            self.save()

    def declare_replaced(self, names: Iterable[str]) -> None:
        """Lists files to be deleted once the dataset no longer has them."""
        if new := set(names).difference(self.retiring):
            self.retiring += sorted(new)
            self.save()

    def clean_up(self, live: Collection[str], is_finished: bool = False) -> None:
        """Deletes the listed files that are not `live` in the dataset, and the working files.

        A run that `is_finished` has committed every file that it wrote.
        """
        written = [] if is_finished else self.output.names(self.blocks)
        unwanted = [name for name in [*written, *self.retiring] if name not in live]
        hidden = map(name_before_commit, filter(is_published, unwanted))
        self.folder.delete_with_drafts([*hidden, *unwanted])
        if self.is_resumable:
            self.is_resumable = False
            with contextlib.suppress(OSError):  # A full disk must not stop the deleting.
                self.save()
        # The list is deleted last, so that a later clean-up can go on from it.
        self.delete_working_files()
        self.work.delete_all()
        (self.folder / WORK).delete_if_empty()

    def forget(self) -> None:
        """Ends a run that has no working files, and has committed every file that it wrote."""
        self.work.delete([_RUN_FILE])
        self.work.delete_if_empty()
        (self.folder / WORK).delete_if_empty()

    def delete_working_files(self) -> None:
        """Deletes the working files, but not the list."""
        self.work.delete(name for name in self.work.files_below() if name != _RUN_FILE)

    def _to_json(self) -> bytes:
        return to_json(
            {"format_version": FORMAT_VERSION} | {n: getattr(self, n) for n in _STORED_FIELDS}
        )
