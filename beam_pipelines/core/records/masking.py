"""BERT's masking, for a whole batch of rows at once."""

import numpy as np

from beam_pipelines.core.records.schema import RecordSettings, Vocabulary

_NEVER_CHOSEN = np.uint32(2**32 - 1)  # No random key sorts after it.
_MASKED_BELOW, _REPLACED_BELOW = 0.8, 0.9  # Thresholds for a chosen token's uniform draw.


def mask(
    input_ids: np.ndarray,
    settings: RecordSettings,
    vocabulary: Vocabulary,
    random: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Returns the masked `input_ids`, [rows, length], and the three `masked_lm_` features.

    A share of each row's tokens is chosen, and at least one. Of those, 80% become the mask token,
    10% become a random token, and 10% stay as they are.
    """
    special, max_predictions = vocabulary.special, settings.max_predictions_per_seq
    row_count, length = input_ids.shape
    eligible = (input_ids != special.padding) & (input_ids != special.start)
    eligible &= (input_ids != special.end) & (special.mask is not None)
    # The columns after the last eligible token need no random numbers.
    width = length - int(eligible.any(axis=0)[::-1].argmax())
    eligible = eligible[:, :width]
    available = _count_per_row(eligible)
    wanted = np.rint(available * settings.masked_lm_prob).clip(1, max_predictions).astype(np.int64)
    wanted = np.minimum(wanted, available)

    # The tokens with the lowest random keys are chosen. A whole word shares its first piece's key.
    keys = random.integers(2**32, size=(row_count, width), dtype=np.uint32)
    if settings.whole_word_mask:
        starts_word = vocabulary.word_starts[input_ids[:, :width]]
        starts_word[:, 1:] |= ~eligible[:, :-1]
        word_start = np.maximum.accumulate(np.where(starts_word, np.arange(width), 0), axis=1)
        keys = np.take_along_axis(keys, word_start, axis=1)
    keys[~eligible] = _NEVER_CHOSEN
    chosen = _choose_lowest(keys, eligible, wanted, max_predictions)

    counts = _count_per_row(chosen)
    rows = np.repeat(np.arange(row_count), counts)
    positions = np.flatnonzero(chosen) - rows * width
    flat_positions = rows * length + positions
    originals = input_ids.take(flat_positions)
    draws = random.random(len(rows))
    random_ids = random.choice(vocabulary.ordinary_ids, len(rows))
    replacements = np.where(draws < _REPLACED_BELOW, random_ids, originals)
    replacements = np.where(draws < _MASKED_BELOW, np.int32(special.mask or 0), replacements)
    masked = input_ids.copy()
    masked.put(flat_positions, replacements)

    is_prediction = np.arange(max_predictions) < counts[:, None]

    def padded(values: np.ndarray) -> np.ndarray:
        """Spreads one value for each chosen token over [rows, max_predictions]."""
        table = np.zeros((row_count, max_predictions), np.int32)
        table[is_prediction] = values
        return table

    return {
        "input_ids": masked,
        "masked_lm_positions": padded(positions),
        "masked_lm_ids": padded(originals),
        "masked_lm_weights": is_prediction.astype(np.float32),
    }


def _count_per_row(flags: np.ndarray) -> np.ndarray:
    """Counts eight flags at a time, which is several times faster than a sum."""
    return np.bitwise_count(np.packbits(flags, axis=1)).sum(axis=1, dtype=np.int64)


def _choose_lowest(
    keys: np.ndarray, eligible: np.ndarray, wanted: np.ndarray, limit: int
) -> np.ndarray:
    """Marks about `wanted` of each row's lowest keys, and never more than `limit`.

    Equal keys are one word, which is chosen whole or not at all.
    """
    last_key = np.sort(keys, axis=1)[np.arange(len(keys)), np.maximum(wanted - 1, 0), None]
    without_last = keys < last_key
    with_last = (keys <= last_key) & eligible
    shortfall = wanted - _count_per_row(without_last)
    excess = _count_per_row(with_last) - wanted
    # The last word goes in or stays out, whichever comes nearer, but no row is left without one.
    takes_last = ((excess <= shortfall) & (wanted + excess <= limit)) | (shortfall == wanted)
    chosen = without_last | (with_last & takes_last[:, None])
    # A row's only word may be longer than the limit, and is then cut.
    over_limit = np.flatnonzero(takes_last & (wanted + excess > limit))
    chosen[over_limit] &= chosen[over_limit].cumsum(axis=1) <= limit
    return chosen
