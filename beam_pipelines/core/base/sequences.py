"""Many lists of different lengths in two flat arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike


@dataclass(frozen=True)
class Sequences:
    """A ragged array, in which list `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: np.ndarray  # [total length]
    offsets: np.ndarray  # [lists + 1]

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: np.ndarray) -> Self:
        return cls(values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[int]]) -> Self:
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        values = np.fromiter(chain.from_iterable(lists), np.int32, int(lengths.sum()))
        return cls.from_lengths(values, lengths)

    @classmethod
    def from_binary(cls, lists: pa.Array, dtype: DTypeLike = np.int32) -> Self:
        """Undoes `to_binary`, with no copy of the values."""
        _, bounds, content = lists.buffers()
        offsets = np.frombuffer(bounds, np.int64, len(lists) + 1, 8 * lists.offset)
        values = np.frombuffer(content, np.uint8)[offsets[0] : offsets[-1]].view(dtype)
        return cls(values, (offsets - offsets[0]) // values.itemsize)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        values = np.concatenate([part.values for part in parts])
        return cls.from_lengths(values, np.concatenate([part.lengths for part in parts]))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """[total length]: the index of the list that each value is in."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.values[start:end] for start, end in pairwise(self.offsets))

    def take(self, indices: np.ndarray) -> Self:
        """Returns the lists at `indices`, in that order."""
        return self.from_binary(self.to_binary().take(indices), self.values.dtype)

    def to_binary(self) -> pa.Array:
        """Returns each list as its bytes, with no copy.

        Arrow moves a binary cell whole, but a list cell one value at a time.
        """
        offsets = np.multiply(self.offsets, self.values.itemsize, dtype=np.int64)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(np.ascontiguousarray(self.values))]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns every range(start, start + length), end to end in one array."""
    ends = np.cumsum(lengths, dtype=np.int64)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1] if len(ends) else 0)
