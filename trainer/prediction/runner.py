"""Runs a model on packed texts of any lengths, through graphs of a few fixed shapes.

Op by op, Python's overhead is most of a small model's time. And a graph, or a kernel's plan, for
every new shape would cost time and memory without end.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.records.packing import PackedTexts, pack
from beam_pipelines.core.records.schema import SpecialIds
from trainer.models import cpu
from trainer.models.module import Tensor
from trainer.prediction.batching import ROW_LENGTH, Packing, lay_out

_TOKENS_AT_ONCE = (2048, 512)  # What is left of the first goes in batches of the second.
_BATCHES_AT_ONCE = 2  # Cores that wait for the end of one batch's op work on the other's.
_LONGEST_WARMED = 512
_SHORTEST_ROW = 32
_TOKENS_A_SLOT = 8  # A text takes at least this much room, which bounds the texts in a row.
_MOST_SLOTS = ROW_LENGTH // _TOKENS_A_SLOT
_TIER_RATIO = 4  # Texts too long for one row length share rows that are this much longer.


class Place(NamedTuple):
    text: int  # Its number among those given.
    slot: int
    tokens: slice  # In its row, with its start and end.


class Graphs:
    def __init__(
        self, compute: Callable[[PackedTexts], Tensor], special: SpecialIds, positions: int
    ) -> None:
        def tuned(texts: PackedTexts) -> Tensor:
            is_full = texts.input_ids.shape.num_elements() >= _TOKENS_AT_ONCE[0]
            with cpu.tuning(is_full and not tf.config.list_physical_devices("GPU")):
                return compute(texts)

        self._compute = tf.function(tuned, autograph=False)
        self._special, self._positions = special, positions
        self._by_shape: dict[tuple[int, ...], Callable[[PackedTexts], Tensor]] = {}
        self._threads = ThreadPoolExecutor(_BATCHES_AT_ONCE)

    def __call__(self, ids: Sequences, most_tokens: int) -> Iterator[tuple[Place, np.ndarray]]:
        """Each text, in any order, with what was computed for its row."""
        running: deque[Iterator[tuple[Place, np.ndarray]]] = deque()
        for texts, packing in self._packings(ids, most_tokens):
            running.append(_by_text(texts, packing, self._start(packing.texts)))
            if len(running) > _BATCHES_AT_ONCE:
                yield from running.popleft()
        for batch in running:
            yield from batch

    def warm_up(self, most_tokens: int) -> None:
        size = _SHORTEST_ROW
        while size <= _LONGEST_WARMED:
            list(self(Sequences.from_lists([[self._special.end] * (size - 2)]), most_tokens))
            size *= 2

    def _packings(self, ids: Sequences, most_tokens: int) -> Iterator[tuple[np.ndarray, Packing]]:
        sizes = np.minimum(ids.lengths + 2, min(most_tokens, self._positions))
        below, length = 0, min(ROW_LENGTH, self._positions)
        while below < sizes.max(initial=0):
            tier = np.flatnonzero((below < sizes) & (sizes <= length))
            for texts, rows, own_length in self._batches(tier, sizes[tier], length):
                slots = min(-(-own_length // _TOKENS_A_SLOT), _MOST_SLOTS)
                own = ids.take(texts)
                yield texts, lay_out(own, sizes[texts], rows, own_length, self._special, slots)
            below, length = length, min(_TIER_RATIO * length, self._positions)

    def _batches(
        self, texts: np.ndarray, sizes: np.ndarray, length: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Texts, their rows and the rows' length: full batches, then the rest a row at a time."""
        order = np.argsort(-sizes, kind="stable")  # Longest first leaves the least room unused.
        texts, rooms = texts[order], np.clip(sizes[order], _TOKENS_A_SLOT, length)
        rows = pack(rooms, length)
        count, done = rows.max(initial=-1) + 1, 0
        for at_once in (tokens // length for tokens in _TOKENS_AT_ONCE):
            while 1 < at_once <= count - done:
                own = (done <= rows) & (rows < done + at_once)
                yield texts[own], rows[own] - done, length
                done += at_once
        for row in range(done, count):
            own = rows == row
            fitting = max(_SHORTEST_ROW, 1 << int(rooms[own].sum() - 1).bit_length())
            yield texts[own], rows[own] - row, min(fitting, length)

    def _start(self, texts: PackedTexts) -> Future[Tensor]:
        tensors, shape = PackedTexts(*map(tf.constant, texts)), texts.input_ids.shape
        if shape not in self._by_shape:
            self._by_shape[shape] = self._compute.get_concrete_function(tensors)
        return self._threads.submit(self._by_shape[shape], tensors)


def _by_text(
    texts: np.ndarray, packing: Packing, started: Future[Tensor]
) -> Iterator[tuple[Place, np.ndarray]]:
    computed, (*_, starts, ends) = started.result().numpy(), packing.texts
    for text, row, slot in zip(texts, packing.rows, packing.slots, strict=True):
        yield Place(text, slot, slice(starts[row, slot], ends[row, slot] + 1)), computed[row]
