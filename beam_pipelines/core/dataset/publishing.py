"""Keeps the folders that others read whole (corpus/, copies/, labels/) in step with the log.

Their files are written under hidden names, which pyarrow and Hugging Face's `load_dataset` pass
over. They get their listed names only after their commit, once the files that they replace are
gone. So such a reader never finds a post twice, nor one that is not committed.
"""

import contextlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from beam_pipelines.core.base.files import Folder

PUBLISHED_FOLDERS = ("corpus", "copies", "labels")

_REQUESTS_AT_ONCE = 64


def is_published(path: str) -> bool:
    """True if a file lies in a folder that other programs read whole."""
    return path.partition("/")[0] in PUBLISHED_FOLDERS


def name_before_commit(path: str) -> str:
    """Returns the name under which a data file is written. Most have their final name at once."""
    folder, _, name = path.rpartition("/")
    return f"{folder}/.{name}.pending" if is_published(path) else path


@dataclass(frozen=True)
class Publication:
    """What one commit changes in the published folders."""

    withdrawn: tuple[str, ...] = ()
    added: tuple[str, ...] = ()

    @classmethod
    def of(cls, removed: Iterable[str], listed: Iterable[str]) -> Self:
        """A file that is both removed and listed again stays where it is."""
        old, new = set(filter(is_published, removed)), set(filter(is_published, listed))
        return cls(tuple(sorted(old - new)), tuple(sorted(new - old)))

    def carry_out(self, folder: Folder) -> None:
        """Deletes the withdrawn files, and then gives the added ones their names.

        Any number of writers may do this, however late: a withdrawn name is never used again, and
        a hidden file can be moved only once.
        """

        def reveal(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                folder.move(name_before_commit(path), path)

        folder.delete(self.withdrawn)
        if folder.is_local:
            for path in self.added:
                reveal(path)
        else:  # Readers miss posts until the last file has been moved.
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                list(pool.map(reveal, self.added))

    def is_carried_out(self, folder: Folder) -> bool:
        unwanted = [*self.withdrawn, *map(name_before_commit, self.added)]
        present = {name for subfolder in PUBLISHED_FOLDERS for name in folder.names(subfolder)}
        return present.isdisjoint(unwanted)
