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
from beam_pipelines.core.dataset.commits import FORMAT_VERSION, WORK, inside
from beam_pipelines.core.dataset.post_files import Output
from beam_pipelines.errors import UserError

_LIST = "run.json"
_STORED = ("owner", "started", "blocks", "retiring", "is_resumable")


@dataclass
class Run:
    folder: Folder
    tag: str  # It starts the name of each data file, so no two runs write the same one.
    owner: str = ""  # A writer that starts again ends the runs of its former self.
    started: float = field(default_factory=time.time)
    blocks: int = 1  # Its data files are numbered below this.
    retiring: list[str] = field(default_factory=list)  # What its commit would replace.
    is_resumable: bool = False  # Its working files are whole, as far as it got.
    in_doubt: bool = False  # Its commit may yet arrive, so nothing of it may be deleted.

    @classmethod
    def all_in(cls, folder: Folder) -> Iterator[Self]:
        for name in folder.names(WORK):
            if re.fullmatch("[0-9a-f]{16}", tag := name.partition("/")[2]):
                yield from filter(None, [cls(folder, tag).as_stored()])

    @property
    def work_name(self) -> str:
        return f"{WORK}/{self.tag}"

    @property
    def work(self) -> Folder:
        return self.folder / self.work_name

    @property
    def output(self) -> Output:
        return Output(self.folder, self.tag)

    def as_stored(self) -> Self | None:
        with contextlib.suppress(FileNotFoundError, UserError, KeyError, TypeError, ValueError):
            stored = read_versioned(self.work, _LIST, FORMAT_VERSION)
            listed = {name: stored[name] for name in _STORED}
            listed["retiring"] = list(map(inside, stored["retiring"]))
            return type(self)(self.folder, self.tag, **listed)
        return None

    def claim(self) -> None:
        """Raises FileExistsError if the tag is taken."""
        self.work.write_new(_LIST, self._to_json())

    def save(self) -> None:
        self.work.write(_LIST, self._to_json(), durable=True)

    def will_write(self, blocks: int) -> None:
        if blocks > self.blocks:
            self.blocks = blocks
            self.save()

    def will_retire(self, names: Iterable[str]) -> None:
        if new := set(names).difference(self.retiring):
            self.retiring += sorted(new)
            self.save()

    def clean_up(self, live: Collection[str], is_finished: bool = False) -> None:
        """A run that `is_finished` has committed every file that it wrote."""
        own = [] if is_finished else self.output.names(self.blocks)
        self.folder.delete_with_drafts([n for n in [*own, *self.retiring] if n not in live])
        if self.is_resumable:
            self.is_resumable = False
            with contextlib.suppress(OSError):  # A full disk must not stop the deleting.
                self.save()
        self.empty_work()  # The list goes last, so that it outlives what it explains.
        self.work.delete_all()
        (self.folder / WORK).delete_if_empty()

    def forget(self) -> None:
        """Ends a run that has no working files, and has committed every file that it wrote."""
        self.work.delete([_LIST])
        self.work.delete_if_empty()
        (self.folder / WORK).delete_if_empty()

    def empty_work(self) -> None:
        self.work.delete(name for name in self.work.files_below() if name != _LIST)

    def _to_json(self) -> bytes:
        return to_json({"format_version": FORMAT_VERSION} | {n: getattr(self, n) for n in _STORED})
