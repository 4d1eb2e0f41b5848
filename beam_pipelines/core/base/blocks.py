"""The block: a few thousand records as one Arrow table. Beam moves blocks, never single posts.

A record that is dropped stays in its block, with a `reason` that is null for all others.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.sequences import Sequences


def block_name(folder: str, index: int) -> str:
    """Returns the name of the working file that holds a block."""
    return f"{folder}/{index:06}.arrow"


def is_kept(block: pa.Table) -> np.ndarray:
    """Returns [records] bool: True for the records that have not been dropped."""
    return block["reason"].is_null().to_numpy()


def kept_records(block: pa.Table) -> pa.Table:
    """Returns the records that have not been dropped."""
    return block.filter(block["reason"].is_null())


def as_kept(posts: pa.Table) -> pa.Table:
    """Returns stored posts in the shape of a block from which none has been dropped."""
    return posts.append_column("reason", pa.nulls(len(posts), pa.string()))


def with_column(block: pa.Table, name: str, values: pa.Array) -> pa.Table:
    """Returns the block with other values in a column that it already has."""
    return block.set_column(block.schema.get_field_index(name), name, values)


def drop(block: pa.Table, which: np.ndarray | pa.Array, reason: str) -> pa.Table:
    """Returns the block with `reason` given to the chosen records, unless they have one."""
    new = pc.if_else(which, reason, pa.scalar(None, pa.string()))
    return with_column(block, "reason", pc.coalesce(block["reason"], new))


def to_list_array(sequences: Sequences) -> pa.Array:
    return pa.LargeListArray.from_arrays(sequences.offsets, sequences.values)


def to_sequences(column: pa.ChunkedArray) -> Sequences:
    return Sequences.from_lengths(
        pc.list_flatten(column).to_numpy(), pc.list_value_length(column).to_numpy()
    )


def split_words(texts: pa.Array) -> pa.ListArray:
    """Splits each text at Unicode white space."""
    # Arrow reads past a text that ends in white space, and what lies there can change the split.
    return pc.utf8_split_whitespace(pc.utf8_rtrim_whitespace(texts))


def run_starts(values: np.ndarray) -> np.ndarray:
    """Returns, for each of some sorted values, the index of the first that equals it."""
    starts_run = np.ones(len(values), bool)
    starts_run[1:] = values[1:] != values[:-1]
    return np.flatnonzero(starts_run)[np.cumsum(starts_run) - 1]


def serialize_table(table: pa.Table) -> bytes:
    """Serializes a table in Arrow's IPC stream format."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return sink.getvalue().to_pybytes()


def deserialize_table(content: bytes) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()


def read_table(folder: Folder, name: str) -> pa.Table:
    return deserialize_table(folder.read(name))


def write_table(folder: Folder, name: str, table: pa.Table) -> None:
    folder.write(name, serialize_table(table))
