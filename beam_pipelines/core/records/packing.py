"""Lays posts out in rows, packed or as sentence pairs, ready for masking."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_pipelines.core.base.sequences import Sequences, ranges
from beam_pipelines.core.records.masking import mask
from beam_pipelines.core.records.schema import RecordSettings, SpecialIds, Vocabulary

Features = dict[str, np.ndarray]  # Each is [rows, values].

_BATCH_TOKENS = 1 << 18  # Small enough for a batch's arrays to stay in the processor's cache.


def room_for_text(settings: RecordSettings) -> int:
    """How many of a post's own tokens fit in a row."""
    return settings.max_seq_length - (3 if settings.layout == "pairs" else 2)


def masked_rows(
    posts: Sequences, settings: RecordSettings, vocabulary: Vocabulary, random: np.random.Generator
) -> Iterator[Features]:
    """Batches that hold every post once, in random order. No post may be longer than a row."""
    layout = _pairs if settings.layout == "pairs" else _packed
    for features in layout(posts, settings.max_seq_length, vocabulary, random):
        yield features | mask(features["input_ids"], settings, vocabulary, random)


def continuous_rows(ids: np.ndarray, settings: RecordSettings) -> Iterator[Features]:
    """Batches of `ids` in order. The last row may be short."""
    length = settings.max_seq_length
    whole, step = len(ids) - len(ids) % length, max(1, _BATCH_TOKENS // length) * length
    for start in range(0, whole, step):
        yield {"input_ids": ids[start : min(start + step, whole)].reshape(-1, length)}
    if whole < len(ids):
        yield {"input_ids": ids[None, whole:]}


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Each item's row. Best fit in the given order: nearly full, and no sorting to undo the mix."""
    rows_with_room: list[list[int]] = [[] for _ in range(capacity + 1)]
    has_room = bytearray(capacity + 1)  # Byte n is set while some row has exactly n places left.
    assigned, count = [], 0
    for length in lengths.tolist():
        if (room := has_room.find(1, length)) >= 0:
            rows = rows_with_room[room]
            row = rows.pop()
            if not rows:
                has_room[room] = 0
        else:
            room, row, count = capacity, count, count + 1
        rows_with_room[room - length].append(row)
        has_room[room - length] = 1
        assigned.append(row)
    return np.array(assigned, np.int64)


def _arrange(
    posts: Sequences, sizes: np.ndarray, capacity: int, random: np.random.Generator
) -> tuple[Sequences, np.ndarray]:
    """The posts, mixed, in the order of their rows; and each one's row."""
    shuffled = random.permutation(len(posts))
    rows = pack(sizes[shuffled], capacity)
    rows = random.permutation(rows.max(initial=-1) + 1)[rows]  # The last opened are the emptiest.
    rows, order = np.divmod(np.sort(rows << 32 | np.arange(len(rows))), 1 << 32)  # A stable sort.
    return posts.take(shuffled[order]), rows


def _packed(
    posts: Sequences, length: int, vocabulary: Vocabulary, random: np.random.Generator
) -> Iterator[Features]:
    posts, rows = _arrange(posts, posts.lengths + 2, length, random)
    step = max(1, _BATCH_TOKENS // length)
    for first in range(0, rows.max(initial=-1) + 1, step):
        start, end = np.searchsorted(rows, [first, first + step])
        batch = posts.take(np.arange(start, end))
        yield _packed_features(batch, rows[start:end] - first, length, vocabulary.special)


def _packed_features(
    posts: Sequences, rows: np.ndarray, length: int, special: SpecialIds
) -> Features:
    input_ids, sequence_ids, _ = _fill_rows(posts, rows, length, special)
    return {
        "input_ids": input_ids,
        "input_mask": (sequence_ids > 0).view(np.uint8),
        "segment_ids": np.zeros(input_ids.shape, np.uint8),
        "sequence_ids": sequence_ids,
        "next_sentence_labels": np.zeros((len(input_ids), 1), np.uint8),
    }


def _pairs(
    posts: Sequences, length: int, vocabulary: Vocabulary, random: np.random.Generator
) -> Iterator[Features]:
    """A row is whole posts, one of which runs from A into B, so B truly is what comes next.

    Half the rows then trade their B with another, and no text is lost.
    """
    posts, rows = _arrange(posts, posts.lengths, length - 3, random)
    offsets = posts.offsets[np.searchsorted(rows, np.arange(rows.max(initial=-1) + 2))]
    a_lengths = _cuts(posts, offsets, vocabulary, random)
    b_lengths = np.diff(offsets) - a_lengths
    source = _trade(a_lengths, b_lengths, length - 3, random)
    is_foreign, count = source != np.arange(len(source)), len(source)

    # A row is five of these parts: start, A, end, B, and an end with its padding.
    special, bounds = vocabulary.special, np.stack([offsets[:-1], offsets[:-1] + a_lengths], 1)
    halves = Sequences(posts.values, np.append(bounds, offsets[-1]))
    used = a_lengths + b_lengths[source] + 3
    paddings, padding_of_row = np.unique(length - used, return_inverse=True)
    closings = ([special.end, *[special.padding] * size] for size in paddings.tolist())
    marks = Sequences.from_lists([[special.start], [special.end], *closings])
    parts = Sequences.concatenate([halves, marks])
    start, end = np.full(count, len(halves)), np.full(count, len(halves) + 1)
    order = np.stack(
        [start, 2 * np.arange(count), end, 2 * source + 1, end + 1 + padding_of_row], 1
    )

    binary, step = parts.to_binary(), max(1, _BATCH_TOKENS // length)
    places = np.arange(length, dtype=np.int32)
    for first in range(0, count, step):
        batch = slice(first, first + step)
        input_ids = Sequences.from_binary(binary.take(order[batch].ravel())).values
        is_used = places < used[batch, None].astype(np.int32)
        is_past_a = places >= a_lengths[batch, None].astype(np.int32) + 2
        yield {
            "input_ids": input_ids.reshape(-1, length),
            "input_mask": is_used.view(np.uint8),
            "segment_ids": (is_used & is_past_a).view(np.uint8),
            "next_sentence_labels": is_foreign[batch, None].view(np.uint8),
        }


def _cuts(
    posts: Sequences, row_offsets: np.ndarray, vocabulary: Vocabulary, random: np.random.Generator
) -> np.ndarray:
    """The length of each row's A: up to a random sentence inside a post, or else a random word."""
    quality = _break_quality(posts.values, vocabulary) + 2
    quality[posts.offsets[:-1]] = 1  # Between posts, only where all have one token.
    quality[row_offsets[:-1]] = 0
    ranked = random.integers(1 << 24, size=len(quality), dtype=np.uint32)
    ranked |= np.left_shift(quality, 24, dtype=np.uint32)
    starts = row_offsets[:-1]
    highest = np.repeat(np.maximum.reduceat(ranked, starts), np.diff(row_offsets))
    places = np.flatnonzero(ranked == highest)
    return np.maximum(places[np.searchsorted(places, row_offsets[1:]) - 1] - starts, 1)


def _trade(
    a_lengths: np.ndarray, b_lengths: np.ndarray, room: int, random: np.random.Generator
) -> np.ndarray:
    """For each row, the row that its B comes from."""
    source = np.arange(len(a_lengths))
    # Trading with a B of like length keeps both rows in bounds, and length from telling the label.
    rows = np.flatnonzero(b_lengths)
    rows = rows[np.argsort(b_lengths[rows], kind="stable")]
    one, other = rows[: len(rows) - 1 : 2], rows[1::2]
    fits = a_lengths[one] + b_lengths[other] <= room
    # Those that fit trade a little more often, to make up for the others.
    trade = fits & (random.random(len(fits)) * 4 * fits.sum() < len(source))
    source[one[trade]], source[other[trade]] = other[trade], one[trade]
    return source


def _break_quality(ids: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    """For each token: 2 if it starts a sentence, 1 if only a word, else 0."""
    kinds = (vocabulary.word_starts + 2 * vocabulary.sentence_ends).astype(np.uint8).take(ids)
    quality, ends = kinds & 1, kinds > 1
    quality[1:] += quality[1:] & ends[:-1] & ~ends[1:]
    return quality


def cuts_to_fit(ids: np.ndarray, room: int, vocabulary: Vocabulary) -> np.ndarray:
    """Where to cut so that parts have at most `room` tokens: at sentence ends, else word ends."""
    quality = _break_quality(ids, vocabulary)
    cuts = [0]
    while len(ids) - (start := cuts[-1]) > room:
        reach = quality[start + room : start + room // 2 : -1]  # Backwards: the last best wins.
        if not reach.any():
            reach = quality[start + room : start : -1]
        cuts.append(start + room - int(reach.argmax()))
    return np.array(cuts[1:], np.int64)


class PackedTexts(NamedTuple):
    """Whole texts, several to a row, each between its start and end tokens."""

    input_ids: Any  # [rows, length]
    sequence_ids: Any  # [rows, length]: a token's text, from 1 in each row; 0 for padding.
    starts: Any  # [rows, slots]: where each text of the row starts; 0 in an empty slot.
    ends: Any  # [rows, slots]: where its end token is.


@dataclass(frozen=True)
class Packing:
    """Packed texts as NumPy arrays, with the place that each text was given."""

    texts: PackedTexts
    rows: np.ndarray  # [texts]: each text's row.
    slots: np.ndarray  # [texts]: its number within that row, from 0.

    def by_slot(self, values: Sequence | np.ndarray, empty: int) -> np.ndarray:
        """Moves one value for each text to its slot: [texts, …] -> [rows, slots, …]."""
        values = np.asarray(values)
        slotted = np.full((*self.texts.starts.shape, *values.shape[1:]), empty, values.dtype)
        slotted[self.rows, self.slots] = values
        return slotted


def lay_out(
    ids: Sequences,
    sizes: np.ndarray,
    rows: np.ndarray,
    length: int,
    special: SpecialIds,
    min_slots: int = 1,
) -> Packing:
    """Writes each text into the row that `rows` gives it, in rows of `length` tokens.

    A text is cut to its entry of `sizes`, which counts its start and end tokens.
    """
    order = np.argsort(rows, kind="stable")
    sorted_rows, kept = rows[order], sizes[order] - 2
    texts = Sequences.from_lengths(ids.values[ranges(ids.offsets[order], kept)], kept)
    input_ids, sequence_ids, sorted_starts = _fill_rows(texts, sorted_rows, length, special)

    sorted_slots = sequence_ids[sorted_rows, sorted_starts] - 1
    starts, ends = np.zeros((2, len(input_ids), max(sorted_slots.max() + 1, min_slots)), np.int32)
    starts[sorted_rows, sorted_slots] = sorted_starts
    ends[sorted_rows, sorted_slots] = sorted_starts + kept + 1
    slots = np.empty_like(sorted_slots)
    slots[order] = sorted_slots
    return Packing(PackedTexts(input_ids, sequence_ids, starts, ends), rows, slots)


def _fill_rows(
    texts: Sequences, rows: np.ndarray, length: int, special: SpecialIds
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Writes texts, which are sorted by their `rows`, one after another into those rows.

    Returns `input_ids` and `sequence_ids`, both [rows, length], and each text's start in its row.
    """
    sizes = texts.lengths + 2
    tokens_before = np.cumsum(sizes) - sizes
    first_of_row = np.searchsorted(rows, rows)
    starts = tokens_before - tokens_before[first_of_row]
    flat_starts = rows * length + starts
    shape = (int(rows[-1]) + 1, length)

    input_ids = np.full(shape, special.padding, np.int32)
    flat_ids = input_ids.reshape(-1)
    flat_ids[flat_starts] = special.start
    flat_ids[flat_starts + sizes - 1] = special.end
    flat_ids[ranges(flat_starts + 1, texts.lengths)] = texts.values

    is_start = np.zeros(shape, np.int32)
    is_start.reshape(-1)[flat_starts] = 1
    is_used = np.arange(length) < np.bincount(rows, sizes).astype(np.int64)[:, None]
    sequence_ids = is_start.cumsum(axis=1, dtype=np.int32) * is_used
    return input_ids, sequence_ids, starts
