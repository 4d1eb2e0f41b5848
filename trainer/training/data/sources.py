"""Streams of training rows that can be entered at any point without replaying what came before.

The order is a pure function of the seed, so a checkpoint needs only the number of rows seen.
"""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from trainer.models.layers import Tensor

_FILES_AT_ONCE = 8
_READ_BUFFER_BYTES = 4 << 20
_MIXTURE_PERIOD = 10_000

# AutoGraph would spend seconds rewriting functions that have no control flow.
no_autograph = tf.autograph.experimental.do_not_convert

PAST_THE_END = -1  # This id fills a window that its file is too short for.

_WINDOWS_AT_ONCE = 256


class EvalRows(Protocol):
    """Rows that can be read once, in order, which is all that evaluation needs."""

    @property
    def rows(self) -> int:
        """How many rows one epoch has."""

    def once(self) -> tf.data.Dataset:
        """Yields every row, in a fixed order."""


class TrainRows(EvalRows, Protocol):
    """Rows that can also be read for ever, shuffled, as training needs."""

    def forever(self, seed: int, start: int, shuffle_buffer: int) -> tf.data.Dataset:
        """Yields epoch after epoch, each in a new order, skipping the first `start` rows."""


@dataclass(frozen=True)
class RecordFiles:
    """Serialized records in TFRecord files.

    Each epoch deals the files into groups, and interleaves the files of one group at a time. So
    entering the stream in the middle reads at most one group again.
    """

    paths: Sequence[str]
    rows_by_file: Sequence[int]

    @property
    def rows(self) -> int:
        return sum(self.rows_by_file)

    def once(self) -> tf.data.Dataset:
        return _read(list(self.paths))

    def read(self, path: Tensor, count: Tensor, seed: int, visit: Tensor) -> tf.data.Dataset:
        """Yields one file's `count` rows for training. `visit` is new in every epoch."""
        return _read(path)

    @no_autograph
    def forever(self, seed: int, start: int, shuffle_buffer: int) -> tf.data.Dataset:
        paths = tf.constant(list(self.paths))
        sizes = tf.constant(list(self.rows_by_file), tf.int64)
        group_count = math.ceil(len(self.paths) / _FILES_AT_ONCE)
        group_of = tf.range(len(self.paths)) % group_count

        def read_epoch(epoch: Tensor) -> tf.data.Dataset:
            order = shuffled(tf.range(len(self.paths)), seed, epoch)
            group_rows = tf.math.unsorted_segment_sum(
                tf.gather(sizes, order), group_of, group_count
            )
            ends = epoch * self.rows + tf.cumsum(group_rows)
            groups = (tf.range(group_count), ends - group_rows, ends)
            return (
                tf.data.Dataset.from_tensor_slices(groups)
                .filter(lambda group, first, end: end > start)
                .flat_map(lambda group, first, end: read_group(order[group::group_count], first))
            )

        def read_group(files: Tensor, first_row: Tensor) -> tf.data.Dataset:
            return (
                tf.data.Dataset.from_tensor_slices(tf.cast(files, tf.int64))
                .interleave(
                    lambda file: self.read(paths[file], sizes[file], seed, first_row + file),
                    cycle_length=_FILES_AT_ONCE,
                )
                .batch(min(shuffle_buffer, self.rows))
                .enumerate(first_row)
                # A negative key keeps these shuffles apart from those of the epochs.
                .map(lambda index, window: shuffled(window, seed, ~index))
                .unbatch()
                .skip(tf.maximum(start - first_row, 0))
            )

        return tf.data.Dataset.counter(start // self.rows).flat_map(read_epoch)


@dataclass(frozen=True)
class InMemory:
    """Arrays whose first axis is the row, such as a table to fine-tune on."""

    arrays: Mapping[str, np.ndarray]

    @property
    def rows(self) -> int:
        return len(next(iter(self.arrays.values())))

    @property
    def digest(self) -> str:
        content = b"".join(array.tobytes() for array in self.arrays.values())
        return hashlib.sha256(content).hexdigest()[:16]

    def once(self) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(dict(self.arrays))

    @no_autograph
    def forever(self, seed: int, start: int, shuffle_buffer: int) -> tf.data.Dataset:
        tensors = {name: tf.constant(array) for name, array in self.arrays.items()}
        return (
            tf.data.Dataset.counter(start // self.rows)
            .map(lambda epoch: shuffled(tf.range(self.rows), seed, epoch))
            .unbatch()
            .skip(start % self.rows)
            .map(lambda row: {name: tensor[row] for name, tensor in tensors.items()})
        )


@dataclass(frozen=True)
class Mixture:
    """Sources that take turns in proportion to their weights, each repeating by itself."""

    sources: Sequence[TrainRows]
    weights: Sequence[float]

    @property
    def rows(self) -> int:
        return sum(source.rows for source in self.sources)

    def once(self) -> tf.data.Dataset:
        dataset = self.sources[0].once()
        for source in self.sources[1:]:
            dataset = dataset.concatenate(source.once())
        return dataset

    @no_autograph
    def forever(self, seed: int, start: int, shuffle_buffer: int) -> tf.data.Dataset:
        turns = self._turns()
        periods, offset = divmod(start, len(turns))
        streams = []
        for index, source in enumerate(self.sources):
            is_its_turn = turns == index
            taken = periods * int(is_its_turn.sum()) + int(is_its_turn[:offset].sum())
            streams.append(source.forever(seed + index, taken, shuffle_buffer))
        choices = tf.data.Dataset.from_tensor_slices(np.roll(turns, -offset)).repeat()
        return tf.data.Dataset.choose_from_datasets(streams, choices)

    def _turns(self) -> np.ndarray:
        """Returns the source of each row in one period, with each one's turns evenly spaced."""
        shares = np.array(self.weights) / sum(self.weights)
        counts = np.maximum(1, np.round(shares * _MIXTURE_PERIOD)).astype(np.int64)
        times = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        return np.repeat(np.arange(len(counts)), counts)[np.argsort(times, kind="stable")]


@dataclass(frozen=True)
class FirstRows:
    """The first `limit` rows of a source."""

    source: EvalRows
    limit: int

    @property
    def rows(self) -> int:
        return min(self.source.rows, self.limit)

    def once(self) -> tf.data.Dataset:
        return self.source.once().take(self.limit)


def _read(paths: Tensor) -> tf.data.Dataset:
    return tf.data.TFRecordDataset(paths, buffer_size=_READ_BUFFER_BYTES)


def shuffled(values: Tensor, seed: int, index: Tensor) -> Tensor:
    """Shuffles along the first axis, in an order that follows from `seed` and `index`."""
    return tf.random.experimental.stateless_shuffle(
        values, tf.stack([tf.constant(seed, tf.int64), index])
    )


class WindowShape(NamedTuple):
    """How running text is cut into rows, in tokens."""

    length: int
    stride: int


@dataclass(frozen=True)
class Windows(RecordFiles):
    """Running text as windows of int32 ids, whose length need not be that of the records.

    A file's ids are read whole, and a window never spans two files.
    """

    shape: WindowShape

    @no_autograph
    def once(self) -> tf.data.Dataset:
        def in_order(path: Tensor, count: Tensor) -> tf.data.Dataset:
            return self._cut(_read_ids(path), tf.range(count) * self.shape.stride)

        files = (list(self.paths), tf.constant(list(self.rows_by_file), tf.int64))
        return tf.data.Dataset.from_tensor_slices(files).flat_map(in_order)

    def read(self, path: Tensor, count: Tensor, seed: int, visit: Tensor) -> tf.data.Dataset:
        """Shifts the windows anew on each visit, so that every start is as likely as any other."""
        ids = _read_ids(path)
        choices = tf.maximum(tf.size(ids, tf.int64) - self.shape.length + 1, 1)
        key = tf.stack([tf.constant(~seed, tf.int64), visit])
        shift = tf.random.stateless_uniform([], key, 0, choices, tf.int64)
        starts = (shift + tf.range(count) * self.shape.stride) % choices
        return self._cut(ids, shuffled(starts, seed, visit))

    def _cut(self, ids: Tensor, starts: Tensor) -> tf.data.Dataset:
        padded, beyond = tf.concat([ids, [PAST_THE_END]], axis=0), tf.size(ids, tf.int64)

        def windows(batch_of_starts: Tensor) -> Tensor:
            positions = batch_of_starts[:, None] + np.arange(self.shape.length)
            return tf.gather(padded, tf.minimum(positions, beyond))

        batches = tf.data.Dataset.from_tensor_slices(starts).batch(_WINDOWS_AT_ONCE)
        return batches.map(no_autograph(windows)).unbatch()


def as_windows(source: Any, record_length: int, shape: WindowShape) -> Any:
    """Turns a source of continuous records into one of windows, mixed or limited as it was."""
    match source:
        case Mixture():
            parts = [as_windows(each, record_length, shape) for each in source.sources]
            return dataclasses.replace(source, sources=parts)
        case FirstRows():
            return FirstRows(as_windows(source.source, record_length, shape), source.limit)
    counts = [math.ceil(rows * record_length / shape.stride) for rows in source.rows_by_file]
    return Windows(source.paths, counts, shape)


def _read_ids(path: Tensor) -> Tensor:
    records = tf.data.TFRecordDataset(path).batch(2**31).get_single_element()
    parsed = tf.io.parse_example(records, {"input_ids": tf.io.RaggedFeature(tf.int64)})
    return tf.cast(parsed["input_ids"].flat_values, tf.int32)
