"""BERT's masking, for a whole batch of rows at once."""

import numpy as np

from beam_pipelines.core.records.schema import RecordSettings, Vocabulary

_NEVER = np.uint32(2**32 - 1)  # No random key sorts after it.


def mask(
    input_ids: np.ndarray,  # [rows, length]
    settings: RecordSettings,
    vocabulary: Vocabulary,
    random: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Picks a share of each row's tokens, at least one: 80% masked, 10% replaced, 10% left."""
    special, most = vocabulary.special, settings.max_predictions_per_seq
    rows, length = input_ids.shape
    eligible = (input_ids != special.padding) & (input_ids != special.start)
    eligible &= (input_ids != special.end) & (special.mask is not None)
    width = length - int(eligible.any(axis=0)[::-1].argmax())  # Padding needs no random numbers.
    eligible = eligible[:, :width]
    available = _count(eligible)
    wanted = np.rint(available * settings.masked_lm_prob).clip(1, most).astype(np.int64)
    wanted = np.minimum(wanted, available)

    keys = random.integers(1 << 32, size=(rows, width), dtype=np.uint32)
    if settings.whole_word_mask:
        starts = vocabulary.word_starts[input_ids[:, :width]]
        starts[:, 1:] |= ~eligible[:, :-1]
        word_start = np.maximum.accumulate(np.where(starts, np.arange(width), 0), axis=1)
        keys = np.take_along_axis(keys, word_start, axis=1)
    keys[~eligible] = _NEVER
    chosen = _lowest(keys, eligible, wanted, most)

    counts = _count(chosen)
    row, is_filled = np.repeat(np.arange(rows), counts), np.arange(most) < counts[:, None]
    position = np.flatnonzero(chosen) - row * width
    masked, places = input_ids.copy(), row * length + position
    originals = masked.take(places)
    fate = random.random(len(row))
    shown = np.where(fate < 0.9, random.choice(vocabulary.ordinary_ids, len(row)), originals)
    masked.put(places, np.where(fate < 0.8, np.int32(special.mask or 0), shown))

    def by_slot(values: np.ndarray) -> np.ndarray:
        table = np.zeros((rows, most), np.int32)
        table[is_filled] = values
        return table

    return {
        "input_ids": masked,
        "masked_lm_positions": by_slot(position),
        "masked_lm_ids": by_slot(originals),
        "masked_lm_weights": is_filled.astype(np.float32),
    }


def _count(flags: np.ndarray) -> np.ndarray:
    """In each row. Eight flags at a time, which is several times faster than a sum."""
    return np.bitwise_count(np.packbits(flags, axis=1)).sum(axis=1, dtype=np.int64)


def _lowest(keys: np.ndarray, eligible: np.ndarray, wanted: np.ndarray, most: int) -> np.ndarray:
    """Marks about `wanted` of each row's lowest keys. Equal keys are one word: all or none."""
    last = np.sort(keys, axis=1)[np.arange(len(keys)), np.maximum(wanted - 1, 0), None]
    below, through = keys < last, (keys <= last) & eligible
    short, over = wanted - _count(below), _count(through) - wanted
    # The last word goes in or stays out, whichever comes nearer; a row never goes without.
    take = ((over <= short) & (wanted + over <= most)) | (short == wanted)
    chosen = below | through & take[:, None]
    too_many = np.flatnonzero(take & (wanted + over > most))  # One word longer than the limit.
    chosen[too_many] &= chosen[too_many].cumsum(axis=1) <= most
    return chosen
