"""One file to read, whether it is on a disk, in a bucket or in an archive."""

import contextlib
import errno
import functools
import io
import os
import posixpath
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from xxhash import xxh3_64_hexdigest

from beam_pipelines.core.base import files, gcs
from beam_pipelines.core.reading import content, read_posts, streams
from beam_pipelines.core.reading.archives import MAX_NESTING, Archive, Budget, Member
from beam_pipelines.core.reading.columns import Header
from beam_pipelines.core.reading.posts import FormatError, InputError, Post, ReadSettings, Reject
from beam_pipelines.core.reading.unpacking import PieceReader, Unpacked
from beam_pipelines.errors import UserError


@dataclass(frozen=True)
class InputFile:
    """A file as it was when it was listed."""

    path: str  # A member's path is its archive's, a slash, and its name in there.
    name: str  # Its path below the input that found it.
    size: int
    modified: float
    # Its inode's last change, or its generation in a bucket. No program can set these back.
    changed: int = 0
    heads: tuple[str, ...] = ()  # Digests of its start, which `find_files` fills in.
    archive: "InputFile | None" = None  # The archive that holds it, if any.
    member: Member | None = None
    # Flags and their values that hold for this file alone, as `old.csv::encoding=cp1252` gives.
    own_flags: tuple[tuple[str, str], ...] = ()
    unpacked: Unpacked | None = None  # A copy of its content, which is read in its place.

    @property
    def display_path(self) -> str:
        """Its path for messages, with escapes for any bytes that are not UTF-8."""
        return escaped_name(self.path)

    @property
    def stored_path(self) -> str:
        """Its own path, or that of the outermost archive that holds it."""
        return self.archive.stored_path if self.archive else self.path

    @property
    def place(self) -> str:
        """A hash of its path. A dataset stores this instead, since it may be published."""
        return xxh3_64_hexdigest(self.display_path.encode())

    @property
    def stamp(self) -> str:
        """A hash of its path, size and times, which stays while the file is left alone."""
        parts = (self.display_path, self.size, self.modified, self.changed, self.member)
        return xxh3_64_hexdigest(ascii(parts).encode())

    def own_settings(self, settings: ReadSettings) -> ReadSettings:
        """Returns the command's settings with `own_flags` in force. A blank one is the default."""
        for flag, value in self.own_flags:
            if flag == "encoding":
                settings = replace(settings, encoding=value or ReadSettings.encoding)
            else:
                column: dict[str, Any] = {flag.removesuffix("_field"): value or None}
                settings = replace(settings, fields=replace(settings.fields, **column))
        return settings

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Opens it as it was when it was listed. What was added since is left for next time."""
        try:
            if self.archive and self.member:
                with opened_archive(self.archive).open(self.member) as file:
                    yield file
                return
            if self.unpacked:
                pieces = PieceReader(self.unpacked)
                yield io.BufferedReader(_Start(pieces, self.unpacked.size, self.path))
                return
            with self._open_stored() as whole:
                file = io.BufferedReader(_Start(whole, self.size, self.path), content.EDGE_BYTES)
                if self.heads and content.head_digests(content.head_of(file)) != self.heads:
                    raise _replaced_error(self.path)
                file.seek(0)
                yield file
        except FormatError as error:
            raise error.in_file(self.display_path) from None

    def posts(
        self,
        settings: ReadSettings,
        byte_range: read_posts.ByteRange | None = None,
        opened: BinaryIO | None = None,
    ) -> Iterator[Post | Reject]:
        """Yields its records, from `opened` if the caller has the file open already.

        Whatever is wrong with its content is an InputError, raised after all the records before it.
        """
        with contextlib.nullcontext(opened) if opened else self.open() as file:
            try:
                yield from read_posts.read_posts(
                    file,
                    self.display_path,
                    self.own_settings(settings),
                    byte_range,
                    self.read_sibling,
                )
            except (UserError, OSError):
                raise
            except Exception as error:  # Whichever library met it, it must not stop a stream.
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
                raise InputError(self.display_path, f"cannot be read ({cause})") from error

    def header(self, settings: ReadSettings) -> Header:
        with self.open() as file:
            return read_posts.read_header(file, self.display_path, self.own_settings(settings))

    def has_lines(self, settings: ReadSettings) -> bool:
        """True if byte ranges of its content can be read apart, once that is decompressed."""
        if self.archive:
            return False
        with self.open() as file:
            return read_posts.has_lines(file, self.display_path, self.own_settings(settings))

    def is_compressed(self) -> bool:
        with self.open() as file:
            return bool(streams.compression_of(file))

    def is_splittable(self, settings: ReadSettings) -> bool:
        return self.has_lines(settings) and not self.is_compressed()

    def measure(self, opened: BinaryIO | None = None) -> content.Extent:
        """Returns the extent of all its content.

        An uncompressed file in a bucket is not downloaded for this, since the bucket knows its
        checksum.
        """
        with contextlib.nullcontext(opened) if opened else self.open() as file:
            is_object = not (self.archive or self.unpacked or files.is_local(self.path))
            if is_object and self.size > content.EDGE_BYTES and not streams.compression_of(file):
                return content.Extent(self.size, files.file_checksum(self.path))
            return next(content.extents(file))

    def read_sibling(self, name: str) -> bytes | None:
        """Returns the content of another file in its folder, or None."""
        if not (self.archive and self.member):
            with contextlib.suppress(FileNotFoundError):
                return files.read_file(posixpath.join(posixpath.dirname(self.path), name))
            return None
        archive = opened_archive(self.archive)
        path = posixpath.join(posixpath.dirname(self.member.name), name)
        member = archive.find(path, Budget.of(self.archive.size))
        if not member:
            return None
        with archive.open(member) as file:
            return file.read()

    def _open_stored(self) -> BinaryIO:
        """Opens the file on its disk or in its bucket.

        The first opening follows the listing closely, so it need not ask the bucket for the
        object's size and generation again.
        """
        if self.heads or files.is_local(self.path):
            return files.open_file(self.path)
        return gcs.open_object(self.path, self.size, self.changed)


def escaped_name(name: str) -> str:
    """Returns a file's name with escapes for any bytes that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


@functools.lru_cache(maxsize=MAX_NESTING + 1)
def opened_archive(file: InputFile) -> Archive:
    """Returns the archive, which stays open from one member to the next.

    Otherwise each member of a compressed tar would cost as much as all those before it.
    """
    with contextlib.ExitStack() as stack:
        archive = Archive(stack.enter_context(file.open()))
        weakref.finalize(archive, stack.pop_all().close)
    return archive


# Parent and child would otherwise share each open file's position.
os.register_at_fork(after_in_child=opened_archive.cache_clear)


def _replaced_error(path: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, "It was replaced while it was being read", path)


class _Start(io.RawIOBase):
    """The first `size` bytes of a file, as a file of their own."""

    def __init__(self, file: BinaryIO | PieceReader, size: int, path: str) -> None:
        self._file, self._size, self._path, self._position = file, size, path, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("A position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._size - self._position)
        if wanted <= 0:
            return 0
        self._file.seek(self._position)
        data = self._file.read(wanted)
        if not data:
            raise _replaced_error(self._path)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
