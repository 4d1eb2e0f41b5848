"""Packs raw texts into rows, so that no work is spent on padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from beam_pipelines.core.base.sequences import Sequences, ranges
from beam_pipelines.core.records.packing import PackedTexts, pack
from beam_pipelines.core.records.schema import SpecialIds

ROW_LENGTH = 128  # Longer rows pack no better, and attention costs more in them.
_LONGEST_TRAINING_ROW = 512


@dataclass(frozen=True)
class Packing:
    texts: PackedTexts  # Of NumPy arrays.
    rows: np.ndarray  # By text: its row, and its slot in that row.
    slots: np.ndarray

    def by_slot(self, values: Sequence | np.ndarray, empty: int) -> np.ndarray:
        """[texts, …] -> [rows, slots, …]"""
        values = np.asarray(values)
        spread = np.full((*self.texts.starts.shape, *values.shape[1:]), empty, values.dtype)
        spread[self.rows, self.slots] = values
        return spread


def pack_texts(ids: Sequences, special: SpecialIds, most_tokens: int, positions: int) -> Packing:
    """A text is cut at `most_tokens`, which include its start and end. No row is longer than the
    model's `positions`, since a row's padding is numbered as a text is."""
    sizes = np.minimum(ids.lengths + 2, most_tokens)
    length = max(min(ROW_LENGTH, positions, int(sizes.sum())), int(sizes.max()))
    return lay_out(ids, sizes, pack(sizes, length), length, special)


def training_length(ids: Sequences, positions: int) -> int:
    """Every row is as long as the longest text, so a few long ones are cut, to spare the rest."""
    nearly_all = int(np.percentile(ids.lengths, 99, method="higher")) + 2
    return min(max(ROW_LENGTH, nearly_all), _LONGEST_TRAINING_ROW, positions)


def lay_out(
    ids: Sequences,
    sizes: np.ndarray,
    rows: np.ndarray,
    length: int,
    special: SpecialIds,
    fewest_slots: int = 1,
) -> Packing:
    """Writes each text into the row that it is given, cut to its size."""
    order = np.argsort(rows, kind="stable")
    before = np.cumsum(sizes[order]) - sizes[order]
    opener = np.searchsorted(rows[order], rows[order])  # The first text of the same row.
    slots, starts = np.empty((2, len(ids)), np.int32)
    slots[order], starts[order] = np.arange(len(ids)) - opener, before - before[opener]

    shape, first = (rows.max() + 1, length), rows * length + starts
    input_ids = np.full(shape, special.padding, np.int32)
    input_ids.flat[first], input_ids.flat[first + sizes - 1] = special.start, special.end
    input_ids.flat[ranges(first + 1, sizes - 2)] = ids.values[ranges(ids.offsets[:-1], sizes - 2)]
    sequence_ids = np.zeros(shape, np.int32)
    sequence_ids.flat[ranges(first, sizes)] = np.repeat(slots + 1, sizes)
    bounds = np.zeros((2, shape[0], max(slots.max() + 1, fewest_slots)), np.int32)
    bounds[:, rows, slots] = starts, starts + sizes - 1
    return Packing(PackedTexts(input_ids, sequence_ids, *bounds), rows, slots)
