"""Writes TFRecords of tf.train.Example without TensorFlow, a batch of rows at a time.

Protocol buffers allow a varint to be longer than it must be. Giving all of a feature's values
one width makes every record the same size, so that a batch is one byte matrix filled by columns.
"""

import math
from collections.abc import Iterator, Mapping

import google_crc32c
import numpy as np

from beam_pipelines.core.records.schema import FLOAT_FEATURES

_HEADER_BYTES = 12  # The example's length, and the checksum of that length.
_FOOTER_BYTES = 4  # The example's checksum.
_CRC_MASK_DELTA = np.uint32(0xA282EAD8)

# The field numbers of tensorflow/core/example/example.proto and feature.proto.
_EXAMPLE_FEATURES = _FEATURES_ENTRY = _ENTRY_KEY = _LIST_VALUES = 1
_ENTRY_VALUE = _FEATURE_FLOAT_LIST = 2
_FEATURE_INT64_LIST = 3
_LENGTH_DELIMITED = 2  # The wire type, which takes the lowest three bits of a field's tag.
_HAS_MORE = 0x80  # It is set in every byte of a varint but the last.


def to_tfrecords(features: Mapping[str, np.ndarray]) -> np.ndarray:
    """Turns features of shape [rows, values] into framed records, uint8 of shape [rows, bytes]."""
    entries = []  # A part is [rows, bytes], or [bytes] if it is the same in every record.
    for name, values in sorted(features.items()):
        is_float = name in FLOAT_FEATURES
        payload = values.astype("<f4").view(np.uint8) if is_float else _varints(values)
        size = payload.shape[1]
        header = _field_header(_LIST_VALUES, b"", size)
        list_field = _FEATURE_FLOAT_LIST if is_float else _FEATURE_INT64_LIST
        header = _field_header(list_field, header, size)
        key = _field_header(_ENTRY_KEY, name.encode(), 0)
        header = key + _field_header(_ENTRY_VALUE, header, size)
        header = _field_header(_FEATURES_ENTRY, header, size)
        entries += [np.frombuffer(header, np.uint8), payload]
    entries_size = sum(part.shape[-1] for part in entries)
    example_header = np.frombuffer(_field_header(_EXAMPLE_FEATURES, b"", entries_size), np.uint8)
    example_size = len(example_header) + entries_size
    length = np.array([[example_size]], "<u8").view(np.uint8)

    records = np.empty((len(payload), _HEADER_BYTES + example_size + _FOOTER_BYTES), np.uint8)
    start = 0
    for part in [length, _checksums(length), example_header, *entries]:
        records[:, start : start + part.shape[-1]] = part
        start += part.shape[-1]
    records[:, -_FOOTER_BYTES:] = _checksums(records[:, _HEADER_BYTES:-_FOOTER_BYTES])
    return records


def split_records(content: bytes) -> list[bytes]:
    """Cuts the content of a TFRecord file into its framed records."""
    records, start = [], 0
    while start < len(content):
        size = int.from_bytes(content[start : start + 8], "little")
        records.append(content[start : start + _HEADER_BYTES + size + _FOOTER_BYTES])
        start += len(records[-1])
    return records


def from_tfrecord(record: bytes) -> dict[str, np.ndarray]:
    """Returns the features, each of shape [values], of one record that `to_tfrecords` wrote."""
    features = {}
    (entries,) = _fields(record[_HEADER_BYTES:-_FOOTER_BYTES])
    for key, feature in map(_fields, _fields(entries)):
        (values,) = _fields(feature)
        (payload,) = _fields(values)
        name = key.decode()
        is_float = name in FLOAT_FEATURES
        features[name] = np.frombuffer(payload, "<f4") if is_float else _from_varints(payload)
    return features


def _fields(message: bytes) -> Iterator[bytes]:
    """Yields the contents of a message's fields, all of which are length-delimited."""
    at = 0
    while at < len(message):
        size = shift = 0
        while not shift or message[at] & _HAS_MORE:  # The first byte is the field's tag.
            at += 1
            size |= (message[at] & ~_HAS_MORE) << shift
            shift += 7
        yield message[at + 1 : at + 1 + size]
        at += 1 + size


def _from_varints(payload: bytes) -> np.ndarray:
    """Undoes `_varints` for one row."""
    data = np.frombuffer(payload, np.uint8)
    width = int(np.argmax(data < _HAS_MORE)) + 1
    digits = (data.reshape(-1, width) & 0x7F).astype(np.int32)
    return digits @ (1 << 7 * np.arange(width, dtype=np.int32))


def _field_header(number: int, content_start: bytes, bytes_to_follow: int) -> bytes:
    """Returns a length-delimited field's tag and length, and the start of its content."""
    tag = bytes([(number << 3) | _LENGTH_DELIMITED])
    length = _varints(np.array([[len(content_start) + bytes_to_follow]])).tobytes()
    return tag + length + content_start


def _varints(values: np.ndarray) -> np.ndarray:
    """Encodes [rows, values] as uint8 [rows, values * width], in the width of the largest value."""
    width = max(1, math.ceil(int(values.max(initial=0)).bit_length() / 7))
    if width == 1:
        return values.astype(np.uint8, copy=False)
    if width == 2:
        # Most ids need this width. Adding the upper seven bits again moves them up by one.
        short = values.astype("<u2")
        return ((short + (short & 0x3F80)) | _HAS_MORE).astype("<u2", copy=False).view(np.uint8)
    encoded = np.empty((*values.shape, width), np.uint8)
    for index in range(width):
        low_bits = (values >> (7 * index)).astype(np.uint8)
        encoded[..., index] = low_bits if index == width - 1 else low_bits | _HAS_MORE
    return encoded.reshape(len(values), values.shape[1] * width)


def _checksums(rows: np.ndarray) -> np.ndarray:
    """Returns TFRecord's masked CRC-32C of each row, as [rows, 4] bytes."""
    row_bytes = rows.view(f"V{rows.shape[1]}")[:, 0].tolist()
    crc = np.fromiter(map(google_crc32c.value, row_bytes), np.uint32, len(rows))
    rotated = (crc >> 15) | (crc << 17)
    return (rotated + _CRC_MASK_DELTA).astype("<u4").view(np.uint8).reshape(-1, 4)
