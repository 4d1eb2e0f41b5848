"""Identifies a file by its content: digests of its start, and a checksum of all its bytes.

Both are taken after decompression, so a file is recognized when it has been compressed.
"""

import contextlib
import io
from collections.abc import Collection, Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

import google_crc32c
from xxhash import xxh3_64_hexdigest

from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.posts import FormatError

EDGE_BYTES = 4096
_HEAD_LENGTHS = (1, 8, 64, 512, EDGE_BYTES)


class Extent(NamedTuple):
    """The size and the checksum of a file's content, from its start up to some byte.

    Datasets store it under these field names.
    """

    size: int = 0
    checksum: str = "crc32c:00000000"
    lines: int = 0  # The number of lines that have ended.
    line_start: int = 0  # The offset at which the next line begins.
    tail: str = ""  # A digest of the last bytes. A bucket's checksum comes without it.

    def matches(self, other: "Extent") -> bool:
        """True if both describe the same bytes.

        The tails are compared too, where both have one: among thousands of small files of one size,
        two may well share a 32-bit checksum.
        """
        tails = {self.tail, other.tail} - {""}
        return (self.size, self.checksum) == (other.size, other.checksum) and len(tails) < 2


def head_of(file: BinaryIO) -> bytes:
    """Returns the first `EDGE_BYTES` of the decompressed content.

    As many stored bytes mostly suffice, which in a bucket spares downloading more.
    """
    file.seek(0)
    for source in (io.BytesIO(file.read(EDGE_BYTES)), file):
        head = b"".join(streams.take(streams.chunks_of(source), EDGE_BYTES, len)[0])
        if len(head) >= EDGE_BYTES:
            break
    return head[:EDGE_BYTES]


def head_digests(head: bytes) -> tuple[str, ...]:
    """Returns digests of ever longer starts, so a short file shares them with a grown copy."""
    return tuple(xxh3_64_hexdigest(head[:n])[:12] for n in _HEAD_LENGTHS if n <= len(head))


def extents(file: BinaryIO, sizes: Collection[int] = ()) -> Iterator[Extent]:
    """Yields, in one pass, the extent at each of `sizes` that the file reaches, and at its end."""
    return _extents_from(Extent(), b"", streams.chunks_of(file), sizes)


def extent_after_growth(file: BinaryIO, known: Extent) -> Extent | None:
    """Returns the extent of an uncompressed file that has grown, reading only its new bytes.

    Returns None if the bytes at which `known` ended have changed.
    """
    file.seek(max(0, known.size - EDGE_BYTES))
    tail = file.read(min(known.size, EDGE_BYTES))
    if xxh3_64_hexdigest(tail) != known.tail:
        return None
    return next(_extents_from(known, tail, iter(partial(file.read, 1 << 20), b""), ()))


def _extents_from(
    start: Extent, tail: bytes, chunks: Iterator[bytes], sizes: Collection[int]
) -> Iterator[Extent]:
    """Continues `start`, whose last bytes are `tail`, over the chunks that follow it."""
    size, lines, line_start = start.size, start.lines, start.line_start
    crc = int(start.checksum.removeprefix("crc32c:"), 16)
    stops = sorted(sizes, reverse=True)  # The next size at which to yield is the last.

    def current_extent() -> Extent:
        return Extent(size, f"crc32c:{crc:08x}", lines, line_start, xxh3_64_hexdigest(tail))

    with contextlib.suppress(FormatError):  # A cut-off file is known by what can be read of it.
        for chunk in chunks:
            while chunk:
                cut = stops[-1] - size if stops else len(chunk)
                piece, chunk = chunk[:cut], chunk[cut:]
                if count := piece.count(b"\n"):
                    lines, line_start = lines + count, size + piece.rindex(b"\n") + 1
                size, crc = size + len(piece), google_crc32c.extend(crc, piece)
                tail = (tail + piece[-EDGE_BYTES:])[-EDGE_BYTES:]
                if stops and stops[-1] == size:
                    stops.pop()
                    yield current_extent()
    yield current_extent()
