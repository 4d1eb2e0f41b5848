"""Copies a compressed file's content in pieces, so that several workers can each read a range.

A compressed stream can be read only from its start. Decompressing is far quicker than parsing.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from backports import zstd

from beam_pipelines.core.base.files import Folder

_PIECE_BYTES = 2 << 20
_QUICK_LEVEL = -1


@dataclass(frozen=True)
class Unpacked:
    """A file's content, as numbered pieces of equal size that are each compressed alone."""

    folder: Folder
    size: int


class PieceReader:
    """Seeks and reads in the content. A read stops at the end of a piece."""

    def __init__(self, unpacked: Unpacked) -> None:
        self._folder, self._position = unpacked.folder, 0
        self._number, self._piece = -1, b""

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        number, start = divmod(self._position, _PIECE_BYTES)
        if number != self._number:
            self._number, self._piece = number, zstd.decompress(self._folder.read(str(number)))
        return self._piece[start : start + size]


def unpack(chunks: Iterable[bytes], folder: Folder, lines: int, least_bytes: int) -> list[int]:
    """Writes the pieces, and returns the offsets that bound the ranges, with 0 and the size.

    Each range but the last has a multiple of so many `lines`, and at least `least_bytes`.
    """
    bounds, size, lines_before = [0], 0, 0
    for number, piece in enumerate(_pieces(chunks)):
        folder.write(str(number), zstd.compress(piece, _QUICK_LEVEL))
        line_ends = size + 1 + np.flatnonzero(np.frombuffer(piece, np.uint8) == ord("\n"))
        for end in line_ends[(lines - 1 - lines_before) % lines :: lines].tolist():
            if end - bounds[-1] >= least_bytes:
                bounds.append(end)
        size, lines_before = size + len(piece), lines_before + len(line_ends)
    return bounds if bounds[-1] == size else [*bounds, size]


def _pieces(chunks: Iterable[bytes]) -> Iterator[bytes]:
    waiting = bytearray()
    for chunk in chunks:
        waiting += chunk
        while len(waiting) >= _PIECE_BYTES:
            yield bytes(waiting[:_PIECE_BYTES])
            del waiting[:_PIECE_BYTES]
    yield bytes(waiting)
