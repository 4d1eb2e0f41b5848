"""The files in index/, which say in which rows of which data files a removal has to look.

An index file is a sorted array of little-endian uint64. Each entry has a 32-bit *probe* above a
row's number. A probe is a part of a hash, so a row that it finds may be no match, but no match is
ever missed.
"""

from collections.abc import Iterable

import numpy as np

from beam_pipelines.core.base.sequences import ranges

_ROW_BITS = np.uint64(32)
_LAST_ROW = np.uint64(2**32 - 1)


def probes_of(keys: np.ndarray) -> np.ndarray:
    """Returns the uint32 probe of each uint64 key."""
    return (keys >> _ROW_BITS).astype(np.uint32)


def index_bytes(entries: Iterable[tuple[np.ndarray, np.ndarray]]) -> bytes:
    """Returns the content of an index file, from pairs of arrays of probes and of their rows."""
    packed = [
        (probes.astype(np.uint64) << _ROW_BITS) | rows.astype(np.uint64) for probes, rows in entries
    ]
    return np.sort(np.concatenate([np.zeros(0, np.uint64), *packed])).astype("<u8").tobytes()


def read_index(index: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the probes in an index file, and the row of each."""
    entries = np.frombuffer(index, "<u8")
    return probes_of(entries), (entries & _LAST_ROW).astype(np.int64)


def find_rows(index: bytes, probes: np.ndarray) -> np.ndarray:
    """Returns the distinct rows that an index file lists under any of the probes, in order."""
    entries = np.frombuffer(index, "<u8")
    lowest = probes.astype(np.uint64) << _ROW_BITS
    starts = np.searchsorted(entries, lowest)
    ends = np.searchsorted(entries, lowest | _LAST_ROW, side="right")
    return np.unique(entries[ranges(starts, ends - starts)] & _LAST_ROW).astype(np.int64)
