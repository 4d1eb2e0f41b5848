"""Reads the tensors of a TensorFlow checkpoint, without TensorFlow.

Such a checkpoint is a "tensor bundle". PREFIX.data-00000-of-0000N hold the tensors' raw bytes, and
PREFIX.index is a LevelDB table. Its keys are the tensors' names, and its values are protocol
buffers that say where each one lies (tensorflow/core/protobuf/tensor_bundle.proto). Every block of
the table, and every tensor, has a checksum.
"""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import google_crc32c
import ml_dtypes
import numpy as np

from beam_pipelines.core.base.files import open_file, read_file
from trainer.families.family import Tensors

# The table ends with the places of its two index blocks, padding, and this magic number.
_FOOTER_BYTES = 48
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_UNCOMPRESSED = b"\0"  # The type of a block. TensorFlow writes no other.
_CRC_MASK_DELTA = 0xA282EAD8

_HEADER_KEY = b""
_SLICE_KEY_PREFIX = b"\0"  # It starts the key of each part of a partitioned variable.
# TensorFlow's DataType numbers. Weights are floats, so other tensors are not read.
_FLOAT_TYPES: dict[int, Any] = {1: "<f4", 2: "<f8", 14: ml_dtypes.bfloat16, 19: "<f2"}

# Protocol buffers: the wire types, and the numbers of the fields that are read.
_VARINT, _LENGTH_DELIMITED, _FIXED32 = 0, 2, 5
_NUM_SHARDS, _IS_BIG_ENDIAN = 1, 2  # BundleHeaderProto
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = 1, 2, 3, 4, 5, 6, 7  # BundleEntryProto
_DIM, _DIM_SIZE = 2, 1  # TensorShapeProto, and its Dim


class UnsupportedBundle(Exception):
    """The checkpoint is sound, but this reader cannot read it. The argument says why."""


class _TensorEntry(NamedTuple):
    name: str
    dtype: Any
    shape: tuple[int, ...]
    offset: int
    size: int
    masked_crc: int


def read_tensor_bundle(prefix: str, is_wanted: Callable[[str], bool] = lambda _: True) -> Tensors:
    """Returns the wanted float tensors of a local or gs:// checkpoint, by name.

    Raises ValueError if a file is damaged, FileNotFoundError if one is missing, and
    UnsupportedBundle.
    """
    table = dict(_table_items(read_file(f"{prefix}.index")))
    header = _Message(table.pop(_HEADER_KEY, b""))
    if header.number(_IS_BIG_ENDIAN):
        raise UnsupportedBundle("it was written on a big-endian machine")

    entries_by_shard = defaultdict(list)
    for key, value in table.items():
        if key.startswith(_SLICE_KEY_PREFIX):
            continue
        name, message = key.decode(), _Message(value)
        if message.number(_DTYPE) in _FLOAT_TYPES and is_wanted(name):
            entries_by_shard[message.number(_SHARD)].append(_parse_entry(name, message))

    tensors = {}
    for shard, entries in entries_by_shard.items():
        with open_file(f"{prefix}.data-{shard:05}-of-{header.number(_NUM_SHARDS):05}") as file:
            for entry in sorted(entries, key=lambda entry: entry.offset):
                tensors[entry.name] = _read_tensor(file, entry)
    return tensors


class _Message:
    """A protocol buffer, read without its schema. A field that is absent is 0, or empty."""

    def __init__(self, content: bytes) -> None:
        self._fields: defaultdict[int, list[Any]] = defaultdict(list)
        stream = io.BytesIO(content)
        while stream.tell() < len(content):
            field, wire_type = divmod(_read_varint(stream), 8)
            if wire_type == _VARINT:
                self._fields[field].append(_read_varint(stream))
            elif wire_type == _LENGTH_DELIMITED:
                self._fields[field].append(stream.read(_read_varint(stream)))
            elif wire_type == _FIXED32:
                self._fields[field].append(int.from_bytes(stream.read(4), "little"))
            else:
                raise ValueError("Its index holds an entry of an unknown form.")

    def number(self, field: int) -> int:
        return self._fields[field][-1] if self._fields[field] else 0

    def messages(self, field: int) -> list["_Message"]:
        return [_Message(content) for content in self._fields[field]]


def _parse_entry(name: str, message: _Message) -> _TensorEntry:
    if message.messages(_SLICES):
        raise UnsupportedBundle(f"{name} is a partitioned variable")
    dims = [dim for shape in message.messages(_SHAPE) for dim in shape.messages(_DIM)]
    return _TensorEntry(
        name=name,
        dtype=_FLOAT_TYPES[message.number(_DTYPE)],
        shape=tuple(dim.number(_DIM_SIZE) for dim in dims),
        offset=message.number(_OFFSET),
        size=message.number(_SIZE),
        masked_crc=message.number(_CRC),
    )


def _read_tensor(shard: BinaryIO, entry: _TensorEntry) -> np.ndarray:
    shard.seek(entry.offset)
    content = shard.read(entry.size)
    if len(content) < entry.size:
        raise ValueError(f"Its data ends before the tensor {entry.name} does.")
    if _masked_crc(content) != entry.masked_crc:
        raise ValueError(f"The tensor {entry.name} does not match its checksum.")
    return np.frombuffer(content, entry.dtype).reshape(entry.shape)


def _table_items(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields the keys and values of a LevelDB table, whose index block lists its data blocks."""
    if not table.endswith(_MAGIC):
        raise ValueError("Its index is cut off, or is not TensorFlow's.")
    footer = io.BytesIO(table[-_FOOTER_BYTES:])
    _read_block(table, footer)  # The metaindex comes first. TensorFlow leaves it empty.
    for _, handle in _block_items(_read_block(table, footer)):
        yield from _block_items(_read_block(table, io.BytesIO(handle)))


def _read_block(table: bytes, handle: BinaryIO) -> bytes:
    """Reads an offset and a size from `handle`, and returns the block that lies there.

    A block is followed by one byte for its type, and four for the checksum of both.
    """
    start = _read_varint(handle)
    end = start + _read_varint(handle)
    block, block_type, crc = table[start:end], table[end : end + 1], table[end + 1 : end + 5]
    if _masked_crc(block + block_type) != int.from_bytes(crc, "little"):
        raise ValueError("Its index does not match its checksum.")
    if block_type != _UNCOMPRESSED:
        raise UnsupportedBundle("its index is compressed")
    return block


def _block_items(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields a block's keys and values. A key stores only what differs from the one before it."""
    # The block ends with 4-byte offsets for binary search, and then their number.
    restart_points = int.from_bytes(block[-4:], "little")
    end = len(block) - 4 * (restart_points + 1)
    stream, key = io.BytesIO(block), b""
    while stream.tell() < end:
        shared_size, suffix_size, value_size = (_read_varint(stream) for _ in range(3))
        key = key[:shared_size] + stream.read(suffix_size)
        yield key, stream.read(value_size)


def _read_varint(stream: BinaryIO) -> int:
    """Reads seven bits from each byte, lowest first, until a byte's top bit is clear."""
    value = shift = 0
    while byte := stream.read(1):
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
        shift += 7
    raise ValueError("Its index ends in the middle of a number.")


def _masked_crc(content: bytes) -> int:
    """Returns the CRC-32C as LevelDB stores it: rotated right by 15 bits, plus a constant."""
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + _CRC_MASK_DELTA) % 2**32
