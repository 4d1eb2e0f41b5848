"""Writes TFRecords of tf.train.Example without TensorFlow, a batch of rows at a time.

Protocol buffers allow a varint to be longer than it must be. Giving all of a feature's values
one width makes every record the same size, so that a batch is one byte matrix filled by columns.
"""

from collections.abc import Mapping

import google_crc32c
import numpy as np

from beam_pipelines.core.records.schema import FLOAT_FEATURES

_HEADER, _FOOTER = 12, 4  # A length and its checksum; the example's checksum.


def to_tfrecords(features: Mapping[str, np.ndarray]) -> np.ndarray:
    """Features of shape [rows, values] become framed records, uint8 of shape [rows, size]."""
    columns = []
    for name, values in sorted(features.items()):
        floats = name in FLOAT_FEATURES
        payload = values.astype("<f4").view(np.uint8) if floats else _varints(values)
        # The headers of: packed values, in a FloatList or Int64List, in a Feature, in a map entry.
        prefix = _field(1, b"", payload.shape[1])
        prefix = _field(2 if floats else 3, prefix, payload.shape[1])
        prefix = _field(1, name.encode(), 0) + _field(2, prefix, payload.shape[1])
        columns.append((_field(1, prefix, payload.shape[1]), payload))
    size = sum(len(prefix) + payload.shape[1] for prefix, payload in columns)
    opening = _field(1, b"", size)
    length = np.array([[len(opening) + size]], "<u8").view(np.uint8)

    parts = [length, _checksums(length), np.frombuffer(opening, np.uint8)]
    for prefix, payload in columns:
        parts += [np.frombuffer(prefix, np.uint8), payload]
    records = np.empty((len(payload), _HEADER + len(opening) + size + _FOOTER), np.uint8)
    start = 0
    for part in parts:
        records[:, start : start + part.shape[-1]] = part
        start += part.shape[-1]
    records[:, -_FOOTER:] = _checksums(records[:, _HEADER:-_FOOTER])
    return records


def _field(number: int, opening: bytes, rest: int) -> bytes:
    """A length-delimited field up to and including `opening`; `rest` more bytes will follow."""
    return (
        bytes([number << 3 | 2]) + _varints(np.array([[len(opening) + rest]])).tobytes() + opening
    )


def _varints(values: np.ndarray) -> np.ndarray:
    width = max(1, -(-int(values.max(initial=0)).bit_length() // 7))
    if width == 1:
        return values.astype(np.uint8, copy=False)
    if width == 2:  # As most ids need. Adding the upper seven bits again moves them up by one.
        short = values.astype("<u2")
        return (short + (short & 0x3F80) | 0x80).astype("<u2", copy=False).view(np.uint8)
    encoded = np.empty((*values.shape, width), np.uint8)  # [rows, values, width]
    for index in range(width):
        low_bits = (values >> (7 * index)).astype(np.uint8)
        encoded[..., index] = low_bits if index == width - 1 else low_bits | 0x80
    return encoded.reshape(len(values), values.shape[1] * width)


def _checksums(rows: np.ndarray) -> np.ndarray:
    """TFRecord's masked CRC-32C of each row, as [rows, 4] bytes."""
    contents = rows.view(f"V{rows.shape[1]}")[:, 0].tolist()  # As bytes.
    crc = np.fromiter(map(google_crc32c.value, contents), np.uint32, len(rows))
    masked = ((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8)
    return masked.astype("<u4").view(np.uint8).reshape(-1, 4)
