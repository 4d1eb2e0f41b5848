"""Zip and tar files. A member is copied to a nameless file, never to the path that it names."""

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
from beam_pipelines.core.reading.posts import SURPRISES, FormatError

MOST_MEMBERS = 100_000
MOST_NESTING = 3
MOST_EXPANSION = 200
_ALWAYS_ALLOWED_BYTES = 100_000_000
_ZIP_INDEX_BYTES, _TAR_HEADER_BYTES = 16_000_000, 16_000
_LONGEST_NAME = 1024
_BYTES_IN_MEMORY = 16 << 20
_CHUNK = 1 << 20
_DOCUMENT_PARTS = {WORKBOOK, "[Content_Types].xml", "mimetype"}  # Office's files are zips too.
_LEADS_OUT = re.compile(r"/|[A-Za-z]:/|\.\.(/|$)")
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_IS_DAMAGED = "this archive is cut off or damaged; copy or download it again"


class Member(NamedTuple):
    name: str
    size: int
    place: int  # Its number in a zip, or its offset in a tar.
    is_plain: bool  # Else a link or a device.


@dataclass
class Budget:
    """What an archive may hold, together with the archives and compressed files in it."""

    size: int
    members: int = MOST_MEMBERS

    @classmethod
    def of(cls, packed_size: int) -> "Budget":
        return cls(max(_ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * packed_size))

    def spend(self, size: int, members: int = 0) -> None:
        self.size, self.members = self.size - size, self.members - members
        if self.size < 0:
            raise past_limit(f"expands to over {MOST_EXPANSION} times its size")
        if self.members < 0:
            raise past_limit(f"holds over {MOST_MEMBERS:,} files")


def past_limit(what: str) -> FormatError:
    return FormatError(f"this archive {what}; if you trust it, unpack it and give the folder")


def is_archive(file: BinaryIO, head: bytes) -> bool:
    """`head` is the start of its content, decompressed."""
    if head[257:265] in (b"ustar\x0000", b"ustar  \x00"):
        return True
    if not head.startswith((b"PK\x03\x04", b"PK\x05\x06")) or streams.compression_of(file):
        return False
    with _explaining():
        try:
            return _DOCUMENT_PARTS.isdisjoint(_open_zip(file).namelist())
        except zipfile.BadZipFile:
            return False  # It may as well be a workbook, whose reader names the damage.


class Archive:
    """A compressed tar cannot go back without starting again, so take its members in order."""

    def __init__(self, file: BinaryIO) -> None:
        self._lock = threading.Lock()
        self._members: list[Member] | None = None
        file.seek(0)
        with _explaining():
            is_zip = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
            self._zip = _open_zip(file) if is_zip else None
            self._content = streams.decompressed(file)

    def members(self, budget: Budget) -> list[Member]:
        with self._lock, _explaining():
            found = self._in_zip(self._zip, budget) if self._zip else self._in_tar(budget)
            self._members = list(found)
            return self._members

    def find(self, name: str, budget: Budget) -> Member | None:
        listed = self.members(budget) if self._members is None else self._members
        return next((each for each in listed if each.name == name and each.is_plain), None)

    @contextlib.contextmanager
    def open(self, member: Member) -> Iterator[BinaryIO]:
        with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as copy:
            with self._lock, _explaining():
                source = self._start_of(member)
                while left := member.size - copy.tell():
                    if not copy.write(source.read(min(left, _CHUNK))):
                        raise FormatError(_IS_DAMAGED)
            copy.seek(0)
            yield cast(BinaryIO, copy)

    def _start_of(self, member: Member) -> Any:
        if not self._zip:
            self._content.seek(member.place)
            return self._content
        info = self._zip.infolist()[member.place]
        if info.flag_bits & 1:
            raise past_limit("has a password")
        # The other methods are decompressed with no bound on memory.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise past_limit("is compressed by a method other than zip's usual one")
        return self._zip.open(info)

    def _in_zip(self, archive: zipfile.ZipFile, budget: Budget) -> Iterator[Member]:
        infos = archive.infolist()
        budget.spend(sum(info.file_size for info in infos), len(infos))
        for number, info in sorted(enumerate(infos), key=lambda each: each[1].filename):
            if info.filename.endswith(("/", "\\")):
                continue
            is_link = stat.S_ISLNK(info.external_attr >> 16)
            member = Member(_inside(info.filename), info.file_size, number, not is_link)
            if is_link:
                target = self._start_of(member).read(_LONGEST_NAME).decode(errors="replace")
                _inside(posixpath.join(posixpath.dirname(member.name), target))
            yield member

    def _in_tar(self, budget: Budget) -> Iterator[Member]:
        self._content.seek(0)
        guarded: Any = _ShortReads(self._content, _TAR_HEADER_BYTES, budget)
        tar: Any = tarfile.TarFile(fileobj=guarded)
        while info := tar.next():
            tar.members.clear()
            if info.size < 0 or len(tar.pax_headers) > 100:
                raise FormatError(_IS_DAMAGED)
            budget.spend(info.size, 1)
            if info.isdir():
                continue
            name, is_plain = _inside(info.name), info.isreg() and not info.issparse()
            if info.issym() or info.islnk():
                _inside(posixpath.join(posixpath.dirname(name) * info.issym(), info.linkname))
            yield Member(name, info.size, info.offset_data, is_plain)
        # tarfile takes any bad header for the end, and a checksum follows the last byte.
        rest = guarded.last
        if not rest:
            raise FormatError(_IS_DAMAGED)
        while rest:
            if rest.strip(b"\0"):
                raise FormatError(_IS_DAMAGED)
            budget.spend(len(rest := self._content.read(_CHUNK)))


class _ShortReads:
    """zipfile and tarfile read a header whole, however long it claims to be."""

    def __init__(self, file: BinaryIO, most: int, budget: Budget | None = None) -> None:
        self._file, self._most, self._budget, self.last = file, most, budget, b""
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1) -> bytes:
        if size > self._most:
            raise past_limit(f"has a list of files or a header of over {self._most:,} bytes")
        self.last = self._file.read(self._most if size < 0 else size)
        if self._budget:
            self._budget.spend(len(self.last))
        return self.last


def _open_zip(file: BinaryIO) -> zipfile.ZipFile:
    return zipfile.ZipFile(cast(io.BytesIO, _ShortReads(file, _ZIP_INDEX_BYTES)))


def _inside(name: str) -> str:
    path = posixpath.normpath(name.replace("\\", "/"))
    if _LEADS_OUT.match(path):
        raise FormatError(f"this archive has a path or link that leads out of it: {name[:80]!r}")
    if len(path) > _LONGEST_NAME:
        raise past_limit(f"has a path of over {_LONGEST_NAME:,} characters")
    return path


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, *SURPRISES, EOFError, RuntimeError, OSError) as error:
        if streams.is_storage_fault(error):
            raise
        raise FormatError(_IS_DAMAGED) from error
