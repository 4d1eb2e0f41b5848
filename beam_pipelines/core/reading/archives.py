"""Lists and opens the members of zip and tar files, within limits on their size and number.

A member is copied to a nameless file, never to the path that it names.
"""

import contextlib
import io
import lzma
import posixpath
import re
import stat
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, cast

from backports import zstd

from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.formats.workbooks import WORKBOOK
from beam_pipelines.core.reading.posts import SHAPE_ERRORS, FormatError

MAX_MEMBERS = 100_000
MAX_NESTING = 3
MAX_EXPANSION = 200
_ALWAYS_ALLOWED_BYTES = 100_000_000
_ZIP_INDEX_BYTES = 16_000_000
_TAR_HEADER_BYTES = 16_000
_ZIP_ENCRYPTED_FLAG = 0x1
_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
_MAX_PATH_CHARACTERS = 1024
_BYTES_IN_MEMORY = 16 << 20
_CHUNK_BYTES = 1 << 20
_DOCUMENT_PARTS = {WORKBOOK, "[Content_Types].xml", "mimetype"}  # Office's files are zips too.
_LEADS_OUT = re.compile(r"/|[A-Za-z]:/|\.\.(/|$)")
_DAMAGE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_DAMAGE_MESSAGE = "this archive is cut off or damaged; copy or download it again"


class Member(NamedTuple):
    """A file in an archive. Datasets store a hash of its repr, so its names must not change."""

    name: str
    size: int
    place: int  # Its number in a zip, or its offset in a tar.
    is_plain: bool  # False for a link or a device.


@dataclass
class Budget:
    """The bytes and members that an archive may still hold, with all that is nested in it."""

    size: int
    members: int = MAX_MEMBERS

    @classmethod
    def of(cls, packed_size: int) -> "Budget":
        """Returns the whole budget of an archive whose file has this size."""
        return cls(max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed_size))

    def spend(self, size: int, members: int = 0) -> None:
        self.size, self.members = self.size - size, self.members - members
        if self.size < 0:
            raise limit_error(f"expands to over {MAX_EXPANSION} times its size")
        if self.members < 0:
            raise limit_error(f"holds over {MAX_MEMBERS:,} files")


def limit_error(what: str) -> FormatError:
    return FormatError(f"this archive {what}; if you trust it, unpack it and give the folder")


def is_archive(file: BinaryIO, head: bytes) -> bool:
    """True for a zip or a tar. `head` is the start of the file's decompressed content."""
    if head[257:265] in (b"ustar\x0000", b"ustar  \x00"):
        return True
    if not head.startswith(_ZIP_STARTS) or streams.compression_of(file):
        return False
    with _reporting_damage():
        try:
            return _DOCUMENT_PARTS.isdisjoint(_open_zip(file).namelist())
        except zipfile.BadZipFile:
            return False  # It may as well be a workbook, whose reader names the damage.


class Archive:
    """An open zip or tar file.

    Open its members in order: a compressed tar cannot go back without starting again.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._lock = threading.Lock()
        self._members: list[Member] | None = None
        file.seek(0)
        with _reporting_damage():
            is_zip = file.read(4) in _ZIP_STARTS
            self._zip = _open_zip(file) if is_zip else None
            self._content = streams.decompressed(file)

    def members(self, budget: Budget) -> list[Member]:
        with self._lock, _reporting_damage():
            found = self._zip_members(self._zip, budget) if self._zip else self._tar_members(budget)
            self._members = list(found)
            return self._members

    def find(self, name: str, budget: Budget) -> Member | None:
        """Returns the plain file of this name, or None."""
        listed = self.members(budget) if self._members is None else self._members
        return next((each for each in listed if each.name == name and each.is_plain), None)

    @contextlib.contextmanager
    def open(self, member: Member) -> Iterator[BinaryIO]:
        with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as copy:
            with self._lock, _reporting_damage():
                source = self._seek_to(member)
                while left := member.size - copy.tell():
                    if not copy.write(source.read(min(left, _CHUNK_BYTES))):
                        raise FormatError(_DAMAGE_MESSAGE)
            copy.seek(0)
            yield cast(BinaryIO, copy)

    def _seek_to(self, member: Member) -> Any:
        """Returns a file object that is at the member's first byte."""
        if not self._zip:
            self._content.seek(member.place)
            return self._content
        info = self._zip.infolist()[member.place]
        if info.flag_bits & _ZIP_ENCRYPTED_FLAG:
            raise limit_error("has a password")
        # The other methods are decompressed with no bound on memory.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise limit_error("is compressed by a method other than zip's usual one")
        return self._zip.open(info)

    def _zip_members(self, archive: zipfile.ZipFile, budget: Budget) -> Iterator[Member]:
        infos = archive.infolist()
        budget.spend(sum(info.file_size for info in infos), len(infos))
        for number, info in sorted(enumerate(infos), key=lambda each: each[1].filename):
            if info.filename.endswith(("/", "\\")):
                continue
            is_link = stat.S_ISLNK(info.external_attr >> 16)  # The high half is the Unix mode.
            member = Member(_checked_path(info.filename), info.file_size, number, not is_link)
            if is_link:
                target = self._seek_to(member).read(_MAX_PATH_CHARACTERS).decode(errors="replace")
                _checked_path(posixpath.join(posixpath.dirname(member.name), target))
            yield member

    def _tar_members(self, budget: Budget) -> Iterator[Member]:
        self._content.seek(0)
        guarded: Any = _LimitedReads(self._content, _TAR_HEADER_BYTES, budget)
        tar: Any = tarfile.TarFile(fileobj=guarded)
        while info := tar.next():
            tar.members.clear()
            if info.size < 0 or len(tar.pax_headers) > 100:
                raise FormatError(_DAMAGE_MESSAGE)
            budget.spend(info.size, 1)
            if info.isdir():
                continue
            name, is_plain = _checked_path(info.name), info.isreg() and not info.issparse()
            if info.issym() or info.islnk():
                # A hard link's target is given from the top of the archive.
                folder = posixpath.dirname(name) if info.issym() else ""
                _checked_path(posixpath.join(folder, info.linkname))
            yield Member(name, info.size, info.offset_data, is_plain)
        # tarfile takes any bad header for the end, and a checksum follows the last byte.
        rest = guarded.last
        if not rest:
            raise FormatError(_DAMAGE_MESSAGE)
        while rest:
            if rest.strip(b"\0"):
                raise FormatError(_DAMAGE_MESSAGE)
            rest = self._content.read(_CHUNK_BYTES)
            budget.spend(len(rest))


class _LimitedReads:
    """A file that refuses a long read.

    zipfile and tarfile read a header whole, however long it claims to be.
    """

    def __init__(self, file: BinaryIO, limit: int, budget: Budget | None = None) -> None:
        self._file, self._limit, self._budget = file, limit, budget
        self.last = b""  # What the last read returned.
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1) -> bytes:
        if size > self._limit:
            raise limit_error(f"has a list of files or a header of over {self._limit:,} bytes")
        self.last = self._file.read(self._limit if size < 0 else size)
        if self._budget:
            self._budget.spend(len(self.last))
        return self.last


def _open_zip(file: BinaryIO) -> zipfile.ZipFile:
    return zipfile.ZipFile(cast(io.BytesIO, _LimitedReads(file, _ZIP_INDEX_BYTES)))


def _checked_path(name: str) -> str:
    """Returns a member's normalized path, and refuses one that leads out of the archive."""
    path = posixpath.normpath(name.replace("\\", "/"))
    if _LEADS_OUT.match(path):
        raise FormatError(f"this archive has a path or link that leads out of it: {name[:80]!r}")
    if len(path) > _MAX_PATH_CHARACTERS:
        raise limit_error(f"has a path of over {_MAX_PATH_CHARACTERS:,} characters")
    return path


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE_ERRORS, *SHAPE_ERRORS, EOFError, RuntimeError, OSError) as error:
        if streams.is_storage_fault(error):
            raise
        raise FormatError(_DAMAGE_MESSAGE) from error
