"""One file to read, be it on a disk, in a bucket or in an archive."""

import contextlib
import errno
import functools
import io
import os
import posixpath
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from xxhash import xxh3_64_hexdigest

from beam_pipelines.core.base import files, gcs
from beam_pipelines.core.reading import content, read_posts, streams
from beam_pipelines.core.reading.archives import MOST_NESTING, Archive, Budget, Member
from beam_pipelines.core.reading.columns import Header
from beam_pipelines.core.reading.posts import FormatError, InputError, Post, ReadSettings, Reject
from beam_pipelines.errors import UserError


@dataclass(frozen=True)
class InputFile:
    path: str  # A member's continues that of its archive.
    name: str  # Its path below the input that found it.
    size: int
    modified: float
    changed: int = 0  # Its inode's last change or its generation, which no program can set back.
    heads: tuple[str, ...] = ()  # Digests of its start, once it has been looked into.
    archive: "InputFile | None" = None
    member: Member | None = None

    @property
    def shown(self) -> str:
        return printable(self.path)

    @property
    def stored_path(self) -> str:
        """Its own, or that of the outermost archive."""
        return self.archive.stored_path if self.archive else self.path

    @property
    def place(self) -> str:
        """Stands for its path in a dataset, which may be published."""
        return xxh3_64_hexdigest(self.shown.encode())

    @property
    def stamp(self) -> str:
        """It stays for as long as the file is left alone."""
        parts = (self.shown, self.size, self.modified, self.changed, self.member)
        return xxh3_64_hexdigest(ascii(parts).encode())

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """As it was when it was listed: what has been added since is left for the next time."""
        try:
            if self.archive and self.member:
                with opened_archive(self.archive).open(self.member) as file:
                    yield file
                return
            with self._open_stored() as whole:
                file = io.BufferedReader(_Start(whole, self.size, self.path), content.EDGE_BYTES)
                if self.heads and content.head_digests(content.head_of(file)) != self.heads:
                    raise _changed(self.path)
                file.seek(0)
                yield file
        except FormatError as error:
            raise error.in_file(self.shown) from None

    def posts(
        self,
        settings: ReadSettings,
        byte_range: read_posts.ByteRange | None = None,
        opened: BinaryIO | None = None,
    ) -> Iterator[Post | Reject]:
        """Whatever is wrong with its content is a UserError, raised after all that precedes it."""
        with contextlib.nullcontext(opened) if opened else self.open() as file:
            try:
                yield from read_posts.read_posts(
                    file, self.shown, settings, byte_range, self.beside
                )
            except (UserError, OSError):
                raise
            except Exception as error:  # Whichever library met it, it must not stop a stream.
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
                raise InputError(self.shown, f"cannot be read ({cause})") from error

    def header(self, settings: ReadSettings) -> Header:
        with self.open() as file:
            return read_posts.read_header(file, self.shown, settings)

    def is_splittable(self, settings: ReadSettings) -> bool:
        if self.archive:
            return False
        with self.open() as file:
            return read_posts.is_splittable(file, self.shown, settings)

    def measure(self, opened: BinaryIO | None = None) -> content.Extent:
        """All of its content. A bucket knows the checksum of a file that is not compressed."""
        with contextlib.nullcontext(opened) if opened else self.open() as file:
            is_object = not (self.archive or files.is_local(self.path))
            if is_object and self.size > content.EDGE_BYTES and not streams.compression_of(file):
                return content.Extent(self.size, files.file_checksum(self.path))
            return next(content.extents(file))

    def beside(self, name: str) -> bytes | None:
        """The content of another file in its folder."""
        if not (self.archive and self.member):
            with contextlib.suppress(FileNotFoundError):
                return files.read_file(posixpath.join(posixpath.dirname(self.path), name))
            return None
        archive = opened_archive(self.archive)
        path = posixpath.join(posixpath.dirname(self.member.name), name)
        if not (member := archive.find(path, Budget.of(self.archive.size))):
            return None
        with archive.open(member) as file:
            return file.read()

    def _open_stored(self) -> BinaryIO:
        """The first look follows the listing closely, so it need not ask what the object is now."""
        if self.heads or files.is_local(self.path):
            return files.open_file(self.path)
        return gcs.open_object(self.path, self.size, self.changed)


def printable(name: str) -> str:
    """A name need not be UTF-8."""
    return name.encode(errors="backslashreplace").decode()


@functools.lru_cache(maxsize=MOST_NESTING + 1)
def opened_archive(file: InputFile) -> Archive:
    """Kept open from one member to the next, or each would cost as much as all before it."""
    with contextlib.ExitStack() as stack:
        archive = Archive(stack.enter_context(file.open()))
        weakref.finalize(archive, stack.pop_all().close)
    return archive


os.register_at_fork(after_in_child=opened_archive.cache_clear)  # They would share a position.


def _changed(path: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, "It was replaced while it was being read", path)


class _Start(io.RawIOBase):
    """The first bytes of a file."""

    def __init__(self, file: BinaryIO, size: int, path: str) -> None:
        self._file, self._size, self._path, self._position = file, size, path, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("A position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if (wanted := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        self._file.seek(self._position)
        if not (found := self._file.read(wanted)):
            raise _changed(self._path)
        buffer[: len(found)] = found
        self._position += len(found)
        return len(found)
