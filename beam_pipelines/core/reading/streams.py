"""Turns a file into bytes, text and lines: decompression, byte ranges and decoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, TypeVar

from backports import zstd

from beam_pipelines.core.reading.posts import MAX_RECORD_CHARACTERS, WRONG_ENCODING, FormatError

Item = TypeVar("Item")

_CHUNK_SIZE = 1 << 16
_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
_LINE_TO_RETURN = re.compile(r"[^\r]+\r?|\r")
_OPENERS: dict[str, Any] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    # Reddit's dumps are made with `zstd --long=31`.
    "zstd": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}


def compression_of(file: BinaryIO) -> str | None:
    """Returns the name of the compression that the file's first bytes show, or None."""
    file.seek(0)
    match = _COMPRESSION.match(file.read(10))
    return match.lastgroup if match else None


def decompressed(file: BinaryIO) -> Any:
    """Returns a file object that gives the decompressed content."""
    compression = compression_of(file)
    file.seek(0)
    return _OPENERS[compression](file) if compression else file


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    """Yields the decompressed content. All that is readable comes before any error."""
    compression = compression_of(file)
    try:
        read = getattr(decompressed(file), "read1" if compression else "read")
        yield from iter(partial(read, _CHUNK_SIZE), b"")
    except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, OSError) as error:
        if not compression or is_storage_fault(error):
            raise
        raise FormatError(
            f"this {compression} file is cut off or damaged; copy or download it again"
        ) from error


@contextmanager
def seekable(file: BinaryIO) -> Iterator[BinaryIO]:
    """Gives the decompressed content as a file that can seek, for formats read from the end."""
    if not compression_of(file):
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        copy.writelines(chunks_of(file))
        yield copy


def is_storage_fault(error: Exception) -> bool:
    """True if the disk or the network failed, which is worth a retry, not the content."""
    if type(error) in (OSError, gzip.BadGzipFile):  # Decompressors raise these, with no errno.
        return getattr(error, "errno", None) is not None
    return isinstance(error, OSError)


def chunks_in_range(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    """Yields the bytes of the lines that start in [start, end)."""
    offset = max(start - 1, 0)  # A line starts at `start` if the byte before it ends one.
    file.seek(offset)
    started = start == 0
    while start < end and (chunk := file.read(_CHUNK_SIZE)):
        last = max(end - 1 - offset, 0)  # The line that holds this byte is the last.
        offset += len(chunk)
        first = 0 if started else chunk.find(b"\n", 0, last) + 1
        started = started or first > 0
        if started:
            stop = chunk.find(b"\n", last) + 1
            yield chunk[first : stop or None]
            if stop:
                return
        elif offset >= end:
            return


def codec_of(encoding: str) -> str:
    """Returns the encoding's standard name."""
    try:
        "a".encode(encoding, "surrogateescape")  # This also refuses codecs that are not for text.
    except (LookupError, ValueError):
        raise FormatError(
            f"--encoding={encoding} is not known; try utf-8, utf-16, cp1252 or latin-1",
            code=WRONG_ENCODING,
            flag="encoding",
        ) from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def decodes_from_any_line(encoding: str) -> bool:
    """True if text in this encoding can be cut at a newline byte and read apart."""
    codec = codec_of(encoding)
    return "\n".encode(codec) == b"\n" and not codec.startswith(("iso2022", "utf-7", "hz"))


def decode(chunks: Iterable[bytes], encoding: str, at_start: bool = True) -> Iterator[str]:
    """Yields the text in pieces.

    A bad byte becomes a surrogate, so that it costs its record and not the whole file.
    """
    codec = codec_of(encoding)
    errors = "surrogatepass" if codec.startswith("utf-16") else "surrogateescape"
    if codec == "utf-8" and at_start:
        codec = "utf-8-sig"
    try:
        yield from codecs.iterdecode(chunks, codec, errors)
    except UnicodeError as error:
        problem = f"not {encoding} ({error}); check --encoding"
        raise FormatError(problem, code=WRONG_ENCODING, flag="encoding") from None


def lines_of(text: Iterable[str], newline: str = "\n") -> Iterator[str]:
    """Yields lines with their ends. One that is over the size limit is cut soon after it."""
    return chain.from_iterable(line_blocks(text, newline))


def line_blocks(text: Iterable[str], newline: str = "\n") -> Iterator[list[str]]:
    """Yields the lines that end in each piece of the text, without waiting for the next."""
    split = (
        _LINE_TO_RETURN.findall if newline == "\r" else lambda block: io.StringIO(block).readlines()
    )
    started: list[str] = []  # The pieces of the line that has not ended yet.
    size = 0
    for piece in text:
        whole, end, rest = piece.rpartition(newline)
        if end:
            yield split("".join([*started, whole, end]))
            started, size = [], 0
        if size <= MAX_RECORD_CHARACTERS:
            started.append(rest)
            size += len(rest)
    if size:
        yield ["".join(started)]


def take(
    items: Iterator[Item], amount: int, size_of: Callable[[Item], int]
) -> tuple[list[Item], Iterator[Item]]:
    """Returns the first items, until their sizes add up to `amount`, and an iterator of the rest.

    A FormatError among the first items is put off: the iterator raises it.
    """
    taken = []
    try:
        for item in items:
            taken.append(item)
            amount -= size_of(item)
            if amount <= 0:
                break
    except FormatError as error:
        return taken, _raising(error)
    return taken, items


def _raising(error: FormatError) -> Iterator[Any]:
    """Returns an iterator that raises the error when it is first read."""
    yield from ()
    raise error
