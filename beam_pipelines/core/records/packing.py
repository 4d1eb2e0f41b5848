"""Lays texts out in rows of one length: for stored records, and for a model's input.

In a packed row, each whole text stands between its own start and end tokens. Records may instead
be BERT's sentence pairs, or one continuous stream of tokens.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_pipelines.core.base.sequences import Sequences, ranges
from beam_pipelines.core.records.masking import mask
from beam_pipelines.core.records.schema import RecordSettings, SpecialIds, Vocabulary

Features = dict[str, np.ndarray]  # Each is [rows, values].

_BATCH_TOKENS = 2**18  # Small enough for a batch's arrays to stay in the processor's cache.
_SPECIAL_TOKENS_IN_A_PAIR = 3  # One start token and two end tokens.
_TIE_BREAK_BITS = 24  # A cut's rank has its quality above this many random bits.


class PackedTexts(NamedTuple):
    """Whole texts, several to a row, as arrays or tensors. A slot is a text's place in its row."""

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


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Returns each item's row, by best-fit bin packing in the given order.

    Rows come out nearly full without sorting the items, which would undo their shuffle.
    """
    rows_with_room: list[list[int]] = [[] for _ in range(capacity + 1)]
    has_room = bytearray(capacity + 1)  # Byte n is set while some row has exactly n places left.
    assigned, row_count = [], 0
    for length in lengths.tolist():
        room = has_room.find(1, length)
        if room >= 0:
            rows = rows_with_room[room]
            row = rows.pop()
            if not rows:
                has_room[room] = 0
        else:
            room, row = capacity, row_count
            row_count += 1
        rows_with_room[room - length].append(row)
        has_room[room - length] = 1
        assigned.append(row)
    return np.array(assigned, np.int64)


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


def room_for_text(settings: RecordSettings) -> int:
    """Returns how many of a post's own tokens fit in a record."""
    special_tokens = _SPECIAL_TOKENS_IN_A_PAIR if settings.layout == "pairs" else 2
    return settings.max_seq_length - special_tokens


def cuts_to_fit(ids: np.ndarray, room: int, vocabulary: Vocabulary) -> np.ndarray:
    """Returns where to cut a text so that its parts have at most `room` tokens.

    A cut is at the last sentence end in the second half of the room, or else at a word end.
    """
    quality = _break_quality(ids, vocabulary)
    cuts, start = [], 0
    while len(ids) - start > room:
        # The candidates run backwards, so that the last of the best wins.
        candidates = quality[start + room : start + room // 2 : -1]
        if not candidates.any():
            candidates = quality[start + room : start : -1]
        start += room - int(candidates.argmax())
        cuts.append(start)
    return np.array(cuts, np.int64)


def masked_rows(
    posts: Sequences, settings: RecordSettings, vocabulary: Vocabulary, random: np.random.Generator
) -> Iterator[Features]:
    """Yields batches of masked records that hold every post once, in random order.

    No post may be longer than `room_for_text`.
    """
    make_rows = _pair_rows if settings.layout == "pairs" else _packed_rows
    for features in make_rows(posts, settings.max_seq_length, vocabulary, random):
        yield features | mask(features["input_ids"], settings, vocabulary, random)


def unpack(features: Features) -> tuple[Sequences, np.ndarray]:
    """Returns the texts in a batch of packed records, with the masks undone, and each one's row."""
    ids, sequence_ids = features["input_ids"].copy(), features["sequence_ids"]
    rows, slots = np.nonzero(features["masked_lm_weights"])
    ids[rows, features["masked_lm_positions"][rows, slots]] = features["masked_lm_ids"][rows, slots]
    padded = np.pad(sequence_ids, ((0, 0), (1, 1)))
    is_used = sequence_ids > 0
    is_start = is_used & (sequence_ids != padded[:, :-2])
    is_end = is_used & (sequence_ids != padded[:, 2:])
    starts = np.flatnonzero(is_start)
    lengths = np.flatnonzero(is_end) - starts - 1
    texts = Sequences.from_lengths(ids[is_used & ~is_start & ~is_end], lengths)
    return texts, starts // ids.shape[1]


def continuous_rows(ids: np.ndarray, settings: RecordSettings) -> Iterator[Features]:
    """Yields batches of records that hold `ids` in order. The last record may be short."""
    length = settings.max_seq_length
    in_full_rows = len(ids) - len(ids) % length
    step = _rows_per_batch(length) * length
    for start in range(0, in_full_rows, step):
        yield {"input_ids": ids[start : min(start + step, in_full_rows)].reshape(-1, length)}
    if in_full_rows < len(ids):
        yield {"input_ids": ids[None, in_full_rows:]}


def _rows_per_batch(length: int) -> int:
    return max(1, _BATCH_TOKENS // length)


def _shuffle_into_rows(
    posts: Sequences, sizes: np.ndarray, capacity: int, random: np.random.Generator
) -> tuple[Sequences, np.ndarray]:
    """Shuffles and packs the posts. Returns them sorted by row, and each one's row."""
    shuffled = random.permutation(len(posts))
    rows = pack(sizes[shuffled], capacity)
    # The rows are shuffled too, since those that were opened last are the emptiest.
    rows = random.permutation(rows.max(initial=-1) + 1)[rows]
    # Sorting row and index as one number is a stable sort, and faster than a stable argsort.
    rows, order = np.divmod(np.sort(rows * 2**32 + np.arange(len(rows))), 2**32)
    return posts.take(shuffled[order]), rows


def _packed_rows(
    posts: Sequences, length: int, vocabulary: Vocabulary, random: np.random.Generator
) -> Iterator[Features]:
    posts, rows = _shuffle_into_rows(posts, posts.lengths + 2, length, random)
    step = _rows_per_batch(length)
    for first in range(0, rows.max(initial=-1) + 1, step):
        start, end = np.searchsorted(rows, [first, first + step])
        batch, batch_rows = posts.take(np.arange(start, end)), rows[start:end] - first
        input_ids, sequence_ids, _ = _fill_rows(batch, batch_rows, length, vocabulary.special)
        yield {
            "input_ids": input_ids,
            "input_mask": (sequence_ids > 0).view(np.uint8),
            "segment_ids": np.zeros(input_ids.shape, np.uint8),
            "sequence_ids": sequence_ids,
            "next_sentence_labels": np.zeros((len(input_ids), 1), np.uint8),
        }


def _pair_rows(
    posts: Sequences, length: int, vocabulary: Vocabulary, random: np.random.Generator
) -> Iterator[Features]:
    """Yields batches of `[CLS] A [SEP] B [SEP]`, for next-sentence prediction.

    A row is whole posts, one of which runs from A into B, so B truly is what comes next. Half the
    rows then swap their B with another row's, and no text is lost.
    """
    room = length - _SPECIAL_TOKENS_IN_A_PAIR
    posts, rows = _shuffle_into_rows(posts, posts.lengths, room, random)
    row_offsets = posts.offsets[np.searchsorted(rows, np.arange(rows.max(initial=-1) + 2))]
    a_lengths = _choose_a_lengths(posts, row_offsets, vocabulary, random)
    b_lengths = np.diff(row_offsets) - a_lengths
    b_rows = _swap_b_segments(a_lengths, b_lengths, room, random)
    row_count = len(b_rows)
    row_numbers = np.arange(row_count)
    is_random_next = b_rows != row_numbers
    used = a_lengths + b_lengths[b_rows] + _SPECIAL_TOKENS_IN_A_PAIR

    # Rows are gathered from a list of parts. It has each row's A and B in turn, then the start
    # token, the end token, and an end token followed by each amount of padding that occurs.
    special = vocabulary.special
    segment_starts = np.stack([row_offsets[:-1], row_offsets[:-1] + a_lengths], axis=1)
    segments = Sequences(posts.values, np.append(segment_starts, row_offsets[-1]))
    paddings, padding_of_row = np.unique(length - used, return_inverse=True)
    endings = [[special.end] + [special.padding] * size for size in paddings.tolist()]
    controls = Sequences.from_lists([[special.start], [special.end], *endings])
    parts = Sequences.concatenate([segments, controls]).to_binary()
    start_part, end_part, first_ending = range(len(segments), len(segments) + 3)
    parts_of_row = np.column_stack(
        [
            np.full(row_count, start_part),
            2 * row_numbers,
            np.full(row_count, end_part),
            2 * b_rows + 1,
            first_ending + padding_of_row,
        ]
    )

    step = _rows_per_batch(length)
    positions = np.arange(length, dtype=np.int32)
    for first in range(0, row_count, step):
        batch = slice(first, first + step)
        input_ids = Sequences.from_binary(parts.take(parts_of_row[batch].ravel())).values
        is_used = positions < used[batch, None].astype(np.int32)
        is_past_a = positions >= a_lengths[batch, None].astype(np.int32) + 2
        yield {
            "input_ids": input_ids.reshape(-1, length),
            "input_mask": is_used.view(np.uint8),
            "segment_ids": (is_used & is_past_a).view(np.uint8),
            "next_sentence_labels": is_random_next[batch, None].view(np.uint8),
        }


def _choose_a_lengths(
    posts: Sequences, row_offsets: np.ndarray, vocabulary: Vocabulary, random: np.random.Generator
) -> np.ndarray:
    """Ends each row's A before a random sentence inside a post, or else before a random word."""
    row_starts = row_offsets[:-1]
    # Any cut inside a post beats one between posts, which is for rows of one-token posts. That in
    # turn beats a cut at the row's start.
    quality = _break_quality(posts.values, vocabulary) + 2
    quality[posts.offsets[:-1]] = 1
    quality[row_starts] = 0
    ranks = random.integers(2**_TIE_BREAK_BITS, size=len(quality), dtype=np.uint32)
    ranks |= np.left_shift(quality, _TIE_BREAK_BITS, dtype=np.uint32)
    best_of_row = np.repeat(np.maximum.reduceat(ranks, row_starts), np.diff(row_offsets))
    winners = np.flatnonzero(ranks == best_of_row)
    cuts = winners[np.searchsorted(winners, row_offsets[1:]) - 1]  # The last, if several tie.
    return np.maximum(cuts - row_starts, 1)


def _swap_b_segments(
    a_lengths: np.ndarray, b_lengths: np.ndarray, room: int, random: np.random.Generator
) -> np.ndarray:
    """Returns, for each row, the row that its B comes from. About half keep their own."""
    b_rows = np.arange(len(a_lengths))
    # Swapping Bs of like length keeps both rows in bounds, and length from revealing the label.
    rows = np.flatnonzero(b_lengths)
    rows = rows[np.argsort(b_lengths[rows], kind="stable")]
    shorter, longer = rows[: len(rows) - 1 : 2], rows[1::2]
    fits = a_lengths[shorter] + b_lengths[longer] <= room
    # One swap is wanted for every four rows. The pairs that fit make up for those that do not.
    swaps = fits & (random.random(len(fits)) * 4 * fits.sum() < len(b_rows))
    b_rows[shorter[swaps]] = longer[swaps]
    b_rows[longer[swaps]] = shorter[swaps]
    return b_rows


def _break_quality(ids: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    """Returns, for each token, 2 if it starts a sentence, 1 if it starts only a word, else 0."""
    starts_word, ends_sentence = 1, 2  # As bits of one table, both take a single look-up.
    table = starts_word * vocabulary.word_starts + ends_sentence * vocabulary.sentence_ends
    bits = table.astype(np.uint8).take(ids)
    quality, is_end = bits & starts_word, bits >= ends_sentence
    quality[1:] += quality[1:] & is_end[:-1] & ~is_end[1:]
    return quality
