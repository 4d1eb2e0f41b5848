"""Packs texts of any lengths into batches for a runner, and hands back what it gave for each text.

Texts share rows, so that little work is spent on padding. Batches have one of a few fixed shapes,
because a graph or a kernel's plan for every new shape would cost time and memory without end.
None of this needs TensorFlow.
"""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.records.packing import PackedTexts, Packing, lay_out, pack
from beam_pipelines.core.records.schema import SpecialIds

ROW_LENGTH = 128  # Longer rows pack no better, and attention costs more in them.
LARGE_BATCH_TOKENS = 2048

_SMALL_BATCH_TOKENS = 512  # For the rows that are left over from the large batches.
_MIN_ROW_LENGTH = 32
_MAX_WARM_UP_LENGTH = 512
_MAX_TRAINING_LENGTH = 512
_MIN_TOKENS_PER_TEXT = 8  # A text takes at least this much room, which bounds the texts in a row.
_MAX_SLOTS = ROW_LENGTH // _MIN_TOKENS_PER_TEXT
_BUCKET_RATIO = 4  # Texts too long for one row length share rows that are this much longer.


class Runner(Protocol):
    """Computes a model's output for one batch. A subclass inherits the defaults given here."""

    concurrent_batches: int = 1  # With more than one, it is called from that many threads.

    def __call__(self, texts: PackedTexts) -> np.ndarray:
        """Takes NumPy arrays, and returns either [rows, slots, size] or [rows, length, size]."""

    def fixed_batch_rows(self, row_length: int) -> int | None:
        """Returns the rows that every batch must have, or None to accept a few shapes.

        With a number, all batches of one call have the same shape, and the last is filled up.
        """
        return None


class _Batch(NamedTuple):
    indices: np.ndarray  # Of its texts, among those given.
    packing: Packing


class Batcher:
    """Runs texts through a runner. `max_length` is the longest row that the model can read.

    Each method cuts a text at `max_tokens`, which counts its start and end tokens.
    """

    def __init__(self, runner: Runner, special: SpecialIds, max_length: int) -> None:
        self._runner = runner
        self._special = special
        self._max_length = max_length
        self._threads = ThreadPoolExecutor(runner.concurrent_batches)

    def slot_outputs(
        self, ids: Sequences, max_tokens: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields, batch by batch, the indices of its texts and their vectors, [texts, size].

        The runner must return one vector for each slot, as a classifier does.
        """
        for (indices, packing), output in self._run(ids, max_tokens):
            yield indices, output[packing.rows, packing.slots]

    def token_outputs(self, ids: Sequences, max_tokens: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yields, in any order, each text's index and its vectors, [tokens, size].

        The runner must return one vector for each token. Those of the start and end tokens are
        included. They are a view, so a caller that keeps them keeps the whole batch in memory.
        """
        for (indices, packing), output in self._run(ids, max_tokens):
            starts = packing.texts.starts[packing.rows, packing.slots]
            ends = packing.texts.ends[packing.rows, packing.slots]
            for index, row, start, end in zip(indices, packing.rows, starts, ends, strict=True):
                yield index, output[row, start : end + 1]

    def warm_up(self, max_tokens: int) -> None:
        """Runs a single text of each row length, so that the runner has met those shapes."""
        length = _MIN_ROW_LENGTH
        while length <= _MAX_WARM_UP_LENGTH:
            text = [self._special.end] * (length - 2)
            list(self._run(Sequences.from_lists([text]), max_tokens))
            length *= 2

    def _run(self, ids: Sequences, max_tokens: int) -> Iterator[tuple[_Batch, np.ndarray]]:
        batches = self._batches(ids, min(max_tokens, self._max_length))
        if self._runner.concurrent_batches == 1 or len(ids) == 1:
            for batch in batches:
                yield batch, self._runner(batch.packing.texts)
            return
        running: deque[tuple[_Batch, Future[np.ndarray]]] = deque()
        for batch in batches:
            running.append((batch, self._threads.submit(self._runner, batch.packing.texts)))
            if len(running) > self._runner.concurrent_batches:
                oldest, future = running.popleft()
                yield oldest, future.result()
        for batch, future in running:
            yield batch, future.result()

    def _batches(self, ids: Sequences, max_tokens: int) -> Iterator[_Batch]:
        if not len(ids):
            return
        sizes = np.minimum(ids.lengths + 2, max_tokens)
        batch_rows = self._runner.fixed_batch_rows(_common_row_length(sizes, self._max_length))
        if batch_rows is None:
            yield from self._bucketed_batches(ids, sizes)
        else:
            packing = pack_texts(ids, self._special, max_tokens, self._max_length)
            yield from _fixed_batches(packing, batch_rows)

    def _bucketed_batches(self, ids: Sequences, sizes: np.ndarray) -> Iterator[_Batch]:
        """Sorts texts into buckets by length, so that one long text does not lengthen every row."""
        low, high = 0, min(ROW_LENGTH, self._max_length)
        while low < sizes.max():
            bucket = np.flatnonzero((low < sizes) & (sizes <= high))
            for indices, rows, length in _split_bucket(bucket, sizes[bucket], high):
                slots = min(math.ceil(length / _MIN_TOKENS_PER_TEXT), _MAX_SLOTS)
                texts = ids.take(indices)
                packing = lay_out(texts, sizes[indices], rows, length, self._special, slots)
                yield _Batch(indices, packing)
            low, high = high, min(_BUCKET_RATIO * high, self._max_length)


def _split_bucket(
    indices: np.ndarray, sizes: np.ndarray, length: int
) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Yields each batch's text indices, their rows within it, and its row length.

    Large batches come first, then small ones, and then the remaining rows one at a time. Each of
    those is shortened to the power of two that holds it.
    """
    order = np.argsort(-sizes, kind="stable")  # Longest first leaves the least room unused.
    indices = indices[order]
    reserved = np.clip(sizes[order], _MIN_TOKENS_PER_TEXT, length)
    rows = pack(reserved, length)
    row_count, first = rows.max(initial=-1) + 1, 0
    for batch_rows in (LARGE_BATCH_TOKENS // length, _SMALL_BATCH_TOKENS // length):
        while 1 < batch_rows <= row_count - first:
            in_batch = (first <= rows) & (rows < first + batch_rows)
            yield indices[in_batch], rows[in_batch] - first, length
            first += batch_rows
    for row in range(first, row_count):
        in_row = rows == row
        power_of_two = 2 ** math.ceil(math.log2(reserved[in_row].sum()))
        yield indices[in_row], rows[in_row] - row, min(max(_MIN_ROW_LENGTH, power_of_two), length)


def _fixed_batches(packing: Packing, batch_rows: int) -> Iterator[_Batch]:
    """Splits packed rows into batches of one shape. The last is filled up with the first rows."""
    row_count = len(packing.texts.input_ids)
    firsts = np.arange(0, row_count, batch_rows)
    order = np.argsort(packing.rows, kind="stable")
    indices_by_batch = np.split(order, np.searchsorted(packing.rows[order], firsts[1:]))
    for first, indices in zip(firsts, indices_by_batch, strict=True):
        rows = np.arange(first, first + batch_rows) % row_count
        texts = PackedTexts(*(array[rows] for array in packing.texts))
        yield _Batch(indices, Packing(texts, packing.rows[indices] - first, packing.slots[indices]))


def pack_texts(ids: Sequences, special: SpecialIds, max_tokens: int, max_length: int) -> Packing:
    """Packs all the texts into rows of one length, as training needs them.

    A text is cut at `max_tokens`, which counts its start and end tokens.
    """
    sizes = np.minimum(ids.lengths + 2, max_tokens)
    length = _common_row_length(sizes, max_length)
    return lay_out(ids, sizes, pack(sizes, length), length, special)


def _common_row_length(sizes: np.ndarray, max_length: int) -> int:
    """Padding takes positions as a text does, so it never makes a row longer than `max_length`."""
    return max(min(ROW_LENGTH, max_length, int(sizes.sum())), int(sizes.max()))


def training_length(ids: Sequences, max_length: int) -> int:
    """Returns where training cuts texts by default.

    Every row is as long as the longest text, so the longest 1% are cut, to spare the rest.
    """
    nearly_all = int(np.percentile(ids.lengths, 99, method="higher")) + 2
    return min(max(ROW_LENGTH, nearly_all), _MAX_TRAINING_LENGTH, max_length)
