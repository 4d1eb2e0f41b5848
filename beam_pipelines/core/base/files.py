"""The one file layer, for local and gs:// paths. A file appears whole or not at all.

Paths are literal: only `match` knows wildcards. Every failure is an OSError that names its path.
"""

import contextlib
import errno
import fcntl
import functools
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Self

import google_crc32c

from beam_pipelines.core.base import gcs
from beam_pipelines.errors import UserError

# A local file is written under such a name, and then renamed.
_DRAFT = re.compile(r"(^|/)\.([^/]+)\.[0-9a-f]{8}\.partial$")
_LOCK_ATTEMPTS = 10
# What `link` says on a file system that has no hard links, such as Google Drive or exFAT.
_NO_HARD_LINKS = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)
_WILDCARD = re.compile(r"[*?[]")
_COMPONENT_WITH_WILDCARD = re.compile(r"/[^/]*[*?[][^/]*")


class FolderLocked(UserError):
    """Another process holds the folder."""


@dataclass(frozen=True)
class FileInfo:
    path: str
    size: int
    modified: float
    generation: int = 0  # Only an object in a bucket has one. Each write gives it another.


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    """Returns a path as a user typed it in its full form, without `~` or a last slash."""
    if is_local(path):
        return os.path.abspath(os.path.expanduser(path))
    return "gs://" + "/".join(gcs.split(path)).rstrip("/")


def cache_root() -> Path:
    """Returns the user's folder for what Rondine can make again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rondine"
    return Path(os.environ.get("RONDINE_CACHE") or default).expanduser().absolute()


def open_file(path: str) -> BinaryIO:
    """Opens a file for reading bytes. It can seek."""
    return open(os.path.expanduser(path), "rb") if is_local(path) else gcs.open_object(path)


def read_file(path: str) -> bytes:
    if not is_local(path):
        return gcs.read(path)
    with open_file(path) as file:
        return file.read()


def checksum_of(content: bytes) -> str:
    """Returns the CRC32C of `content`, which is the checksum that Cloud Storage keeps too."""
    return f"crc32c:{google_crc32c.value(content):08x}"


def file_checksum(path: str) -> str:
    """Returns `checksum_of` the file's content. On gs:// nothing is downloaded."""
    if not is_local(path):
        return f"crc32c:{gcs.crc32c(path):08x}"
    value = 0
    with open_file(path) as file:
        while content := file.read(1 << 20):
            value = google_crc32c.extend(value, content)
    return f"crc32c:{value:08x}"


def info(path: str) -> FileInfo | None:
    """Returns the file's size and time of change, or None if there is no such file."""
    if not is_local(path):
        stored = gcs.describe(path)
        return FileInfo(*stored) if stored else None
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return FileInfo(os.path.normpath(path), status.st_size, status.st_mtime)


@dataclass(frozen=True)
class Glob:
    """A glob that is matched one path component at a time, so a walk can skip whole folders.

    `**` stands for any number of folders. Everything below a matching folder matches too. A name
    that equals a component matches it, even if the name holds `[`, `*` or `?`.
    """

    remainders: frozenset[tuple[str, ...]]  # One of these must still match. `**` leaves several.
    matches_hidden: bool = True  # If False, wildcards skip names that start with a dot.

    @classmethod
    def parse(cls, pattern: str, *, matches_hidden: bool = True) -> Self:
        """`pattern` is relative to the folder that is searched. An empty one matches everything."""
        components = tuple(pattern.split("/")) if pattern else ()
        return cls(frozenset([components]), matches_hidden)

    @property
    def is_match(self) -> bool:
        """True if the components so far are a match."""
        return () in self.remainders

    @property
    def can_match(self) -> bool:
        """True if the components so far are a match, or something below them may be."""
        return bool(self.remainders)

    def after(self, name: str) -> "Glob":
        """Returns the glob for what lies at and below the file or folder called `name`."""
        remainders = (new for old in self.remainders for new in self._advance(old, name))
        return Glob(frozenset(remainders), self.matches_hidden)

    def matches(self, relative_path: str) -> bool:
        return functools.reduce(Glob.after, relative_path.split("/"), self).is_match

    def _advance(self, components: tuple[str, ...], name: str) -> Iterator[tuple[str, ...]]:
        if not components:
            yield ()
            return
        first, rest = components[0], components[1:]
        is_visible = self.matches_hidden or not name.startswith(".") or first.startswith(".")
        if first == "**":
            if is_visible:
                yield components if rest else ()
            if rest:
                yield from self._advance(rest, name)
        elif name == first or (is_visible and fnmatchcase(name, first)):
            yield rest


def folder_before_wildcard(pattern: str) -> str:
    """Returns where an absolute glob starts to search. A local folder that exists is no glob."""
    for component in _COMPONENT_WITH_WILDCARD.finditer(pattern):
        if not os.path.isdir(pattern[: component.end()]):
            return pattern[: component.start()]
    return pattern


def match(pattern: str) -> list[FileInfo]:
    """Returns the file at `pattern`, all files below it if it is a folder, or a glob's matches.

    They are sorted by path. A name that exists is taken literally.
    """
    return _match_locally(pattern) if is_local(pattern) else _match_in_bucket(absolute(pattern))


def _match_in_bucket(pattern: str) -> list[FileInfo]:
    exact = gcs.describe(pattern)
    objects = [exact] if exact else gcs.below(pattern)
    wildcard = _WILDCARD.search(pattern)
    if wildcard and not objects:
        glob = Glob.parse(pattern)
        candidates = gcs.list_prefix(pattern[: wildcard.start()])
        objects = [candidate for candidate in candidates if glob.matches(candidate.path)]
    return [FileInfo(*stored) for stored in sorted(objects) if not stored.path.endswith("/")]


def _match_locally(pattern: str) -> list[FileInfo]:
    """As in a shell, wildcards skip hidden names, and so the drafts of files being written."""
    pattern = os.path.expanduser(pattern)
    if not os.path.exists(pattern):
        whole = os.path.abspath(pattern)
        top = folder_before_wildcard(whole) + "/"
        paths = _walk(top, Glob.parse(whole.removeprefix(top), matches_hidden=False))
        if not os.path.isabs(pattern):
            paths = map(os.path.relpath, paths)
    elif os.path.isdir(pattern):
        paths = _walk(pattern, Glob.parse(""))
    else:
        paths = iter([pattern])
    # A watched folder changes as it is listed, so a file may be gone by now.
    return list(filter(None, map(info, sorted(filter(os.path.isfile, paths)))))


def _walk(top: str, glob: Glob) -> Iterator[str]:
    """Yields the paths below `top` that match. Links are followed, but not in circles."""
    globs, visited = {top: glob}, set()
    for folder, subfolders, names in os.walk(top, followlinks=True):
        glob = globs.pop(folder)
        visit = (os.path.realpath(folder), glob)
        if visit in visited:
            subfolders.clear()
            continue
        visited.add(visit)
        subfolders[:] = sorted(name for name in subfolders if glob.after(name).can_match)
        globs |= {os.path.join(folder, name): glob.after(name) for name in subfolders}
        yield from (os.path.join(folder, name) for name in names if glob.after(name).is_match)


@dataclass(frozen=True)
class Folder:
    """A folder to read and write. It is only a path, so it can travel to workers."""

    path: str

    @classmethod
    def at(cls, path: str) -> Self:
        """Returns the folder at a path as a user typed it."""
        return cls(absolute(path))

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.join(name))

    @property
    def is_local(self) -> bool:
        return is_local(self.path)

    def join(self, name: str) -> str:
        return f"{self.path}/{name}"

    def exists(self, name: str) -> bool:
        """True if there is a file of this name."""
        return self.size(name) is not None

    def size(self, name: str) -> int | None:
        """Returns a file's size in bytes, or None if there is no such file."""
        file = info(self.join(name))
        return file.size if file else None

    def is_empty(self) -> bool:
        """True if the folder holds nothing, or does not exist."""
        return not (self.names("") or (self.is_local and os.path.isfile(self.path)))

    def is_folder(self) -> bool:
        return os.path.isdir(self.path) if self.is_local else not self.is_empty()

    def names(self, subfolder: str) -> list[str]:
        """Returns what lies directly in `subfolder`, sorted, and named as `read` takes names."""
        folder = self.join(subfolder).rstrip("/")
        if self.is_local:
            listed = os.listdir(folder) if os.path.isdir(folder) else []
        else:
            listed = gcs.children(folder)
        return sorted(f"{subfolder}/{name}".lstrip("/") for name in listed)

    def files_below(self) -> list[str]:
        """Returns the sorted names of files at any depth. Links to folders are not followed."""
        if self.is_local:
            paths = [f"{at}/{name}" for at, _, names in os.walk(self.path) for name in names]
        else:
            paths = [stored.path for stored in gcs.below(self.path)]
        return sorted(path.removeprefix(f"{self.path}/") for path in paths)

    def read(self, name: str) -> bytes:
        return read_file(self.join(name))

    def write(self, name: str, content: bytes, *, durable: bool = False) -> None:
        with self.create(name, durable=durable) as file:
            file.write(content)

    def append(self, name: str, content: bytes) -> None:
        """Adds to a log that another program keeps open as it grows. A kill may cut its end off."""
        if not self.is_local:
            self.write(name, (self.read(name) if self.exists(name) else b"") + content)
            return
        path = self.join(name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with _naming_path_in_errors(path), open(path, "ab") as file:
            file.write(content)

    def write_new(self, name: str, content: bytes) -> None:
        """Raises FileExistsError if the name is taken. Of writers that race, exactly one wins."""
        with self.create(name, durable=True, only_new=True) as file:
            file.write(content)

    @contextlib.contextmanager
    def create(
        self, name: str, *, durable: bool = False, only_new: bool = False
    ) -> Iterator[BinaryIO]:
        """Opens a file for writing, which appears under its name when the block ends.

        `durable` waits for the disk, so that a commit never names data lost in a power cut.
        `only_new` raises FileExistsError if the name is taken.
        """
        path = self.join(name)
        if self.is_local:
            creating = _create_locally(path, durable=durable, only_new=only_new)
        else:
            creating = gcs.create(path, only_new=only_new)
        with creating as file:
            yield file

    def move(self, name: str, new_name: str) -> None:
        """Renames a file, replacing any other. Raises FileNotFoundError if it was moved already."""
        if not self.is_local:
            gcs.move(self.join(name), self.join(new_name))
            return
        os.makedirs(os.path.dirname(self.join(new_name)), exist_ok=True)
        os.replace(self.join(name), self.join(new_name))

    def delete(self, names: Iterable[str]) -> None:
        """Deletes files. One that is gone already is no error."""
        paths = list(map(self.join, names))
        if not self.is_local:
            gcs.delete(paths)
            return
        for path in paths:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(path)

    def delete_with_drafts(self, names: Collection[str]) -> None:
        """Deletes files, and any drafts of them that a killed writer left."""
        drafts = []
        if self.is_local:
            targets, subfolders = set(names), {name.rpartition("/")[0] for name in names}
            listed = (name for subfolder in subfolders for name in self.names(subfolder))
            drafts = [name for name in listed if _DRAFT.sub(r"\1\2", name) in targets]
        self.delete([*names, *drafts])

    def purge(self, names: Collection[str]) -> None:
        """Deletes files, any drafts of them, and the subfolders that are then empty."""
        self.delete_with_drafts(names)
        if not self.is_local:
            return
        for path in map(PurePosixPath, names):
            with contextlib.suppress(OSError):
                for parent in path.parents[:-1]:
                    os.rmdir(self.join(str(parent)))

    def delete_if_empty(self) -> None:
        if self.is_local:
            with contextlib.suppress(OSError):
                os.rmdir(self.path)

    def delete_all(self) -> None:
        """Deletes the folder with all it holds. If it is a link, what it leads to stays."""
        if not self.is_local:
            gcs.delete([stored.path for stored in gcs.below(self.path)])
        elif os.path.islink(self.path):
            os.unlink(self.path)
        elif os.path.exists(self.path):
            shutil.rmtree(self.path)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps a second holder out of a local folder. The lock dies with its process."""
        if not self.is_local:
            yield
            return
        attempts = (_try_lock(self.path) for _ in range(_LOCK_ATTEMPTS))
        descriptor = next(filter(None, attempts), None)
        if descriptor is None:
            raise FileNotFoundError(errno.ENOENT, "Cannot make the folder", self.path)
        try:
            yield
        finally:
            os.close(descriptor)

    def is_locked(self) -> bool:
        """True if a live process holds this folder's `lock`. A bucket has no locks."""
        if not self.is_local:
            return False
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
            descriptor = os.open(self.path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False


def _try_lock(path: str) -> int | None:
    """Returns a locked descriptor, or None if the last holder has just removed the folder."""
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as unless_locked:
        os.makedirs(path, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
        unless_locked.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FolderLocked(f"Another Rondine process is writing to {path}.") from None
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            unless_locked.pop_all()
            return descriptor
    return None


@contextlib.contextmanager
def _create_locally(path: str, *, durable: bool, only_new: bool) -> Iterator[BinaryIO]:
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    # The draft is hidden, so that a program which reads the whole folder passes over it.
    draft = f"{folder}/.{name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with _naming_path_in_errors(path, draft):
            with open(draft, "wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            if only_new:
                _name_if_free(draft, path)
            else:
                os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):  # It is gone, or could never be made.
            os.unlink(draft)


def _name_if_free(draft: str, path: str) -> None:
    """Gives a draft its name, or raises FileExistsError if that is taken.

    A hard link does so in one step, even between machines that share a disk. Where there are no
    hard links, writers take turns under a lock.
    """
    try:
        os.link(draft, path)
        return
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
    folder, name = os.path.split(path)
    lock_path = f"{folder}/.{name}.00000000.partial"  # After a kill, it goes as any draft does.
    with open(lock_path, "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        is_taken = os.path.lexists(path)
        if not is_taken:
            os.replace(draft, path)
    with contextlib.suppress(FileNotFoundError):  # The name is taken now, so no lock is needed.
        os.unlink(lock_path)
    if is_taken:
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)


@contextlib.contextmanager
def _naming_path_in_errors(path: str, draft: str | None = None) -> Iterator[None]:
    """Puts `path` into an OSError that names its draft, or no file at all, as a full disk does."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename in (None, draft):
            raise OSError(error.errno, error.strerror, path) from None
        raise
