"""What a file is known by: digests of its start, and the checksum of its decompressed bytes."""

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
    """A file's content, up to some byte."""

    size: int = 0
    checksum: str = "crc32c:00000000"
    lines: int = 0  # That have ended,
    line_start: int = 0  # and where the next begins.
    tail: str = ""  # A digest of the last bytes. A bucket's checksum comes without it.

    def matches(self, other: "Extent") -> bool:
        """Among thousands of small files of one size, two may well share a 32-bit checksum."""
        tails = {self.tail, other.tail} - {""}
        return (self.size, self.checksum) == (other.size, other.checksum) and len(tails) < 2


def head_of(file: BinaryIO) -> bytes:
    """The file's first bytes mostly suffice, which in a bucket spares downloading more."""
    file.seek(0)
    for source in (io.BytesIO(file.read(EDGE_BYTES)), file):
        head = b"".join(streams.take(streams.chunks_of(source), EDGE_BYTES, len)[0])
        if len(head) >= EDGE_BYTES:
            break
    return head[:EDGE_BYTES]


def head_digests(head: bytes) -> tuple[str, ...]:
    """Of ever longer starts, so that a short file shares all of its own with a grown copy."""
    return tuple(xxh3_64_hexdigest(head[:n])[:12] for n in _HEAD_LENGTHS if n <= len(head))


def extents(file: BinaryIO, sizes: Collection[int] = ()) -> Iterator[Extent]:
    """In one pass: at each of the sizes that the file reaches, and then at its end."""
    return _continued(Extent(), b"", streams.chunks_of(file), sizes)


def extended(file: BinaryIO, known: Extent) -> Extent | None:
    """The whole of a plain file that has grown, from its new bytes. None if its old end differs."""
    file.seek(max(0, known.size - EDGE_BYTES))
    tail = file.read(min(known.size, EDGE_BYTES))
    if xxh3_64_hexdigest(tail) != known.tail:
        return None
    return next(_continued(known, tail, iter(partial(file.read, 1 << 20), b""), ()))


def _continued(
    start: Extent, tail: bytes, chunks: Iterator[bytes], sizes: Collection[int]
) -> Iterator[Extent]:
    size, checksum, lines, line_start, _ = start
    crc, stops = int(checksum.removeprefix("crc32c:"), 16), sorted(sizes, reverse=True)

    def so_far() -> Extent:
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
                    yield so_far()
    yield so_far()
