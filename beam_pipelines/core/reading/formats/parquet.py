"""Parquet files, of which only the needed columns are read."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.cells import as_text
from beam_pipelines.core.reading.columns import find_columns
from beam_pipelines.core.reading.posts import (
    MAX_RECORD_CHARACTERS,
    FormatError,
    Post,
    ReadSettings,
    Reject,
    is_decoded,
    too_large,
    undecodable,
)
from beam_pipelines.core.reading.rows import post_of
from beam_pipelines.core.reading.times import Clock

_BATCH_BYTES = 1 << 24


def read_parquet(file: BinaryIO, settings: ReadSettings, clock: Clock) -> Iterator[Post | Reject]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from _posts(table, settings, clock)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if streams.is_storage_fault(error):
            raise
        raise FormatError("this Parquet file is cut off or damaged; copy it again") from error


def _posts(table: Any, settings: ReadSettings, clock: Clock) -> Iterator[Post | Reject]:
    from pyarrow import types

    schema = table.schema_arrow
    names = tuple(schema.names)
    wordless = frozenset(
        index
        for index, kind in enumerate(schema.types)
        if types.is_nested(kind) or types.is_primitive(kind)
    )
    columns = find_columns(names, wordless, settings.fields)
    if types.is_nested(schema.types[columns.text]):
        raise FormatError(f"the column {names[columns.text]!r} holds lists or records, not text")
    needed = columns.used()
    wanted = list(dict.fromkeys(names[index] for index in needed))
    values: list[Any] = [None] * len(names)
    position = 0
    for batch in table.iter_batches(_batch_rows(table.metadata), columns=wanted, use_threads=False):
        for cells in zip(*(_cells(batch, names, index) for index in needed), strict=True):
            position += 1
            is_sound = True
            for index, cell in zip(needed, cells, strict=True):
                if isinstance(cell, bytes):
                    cell = cell.decode(settings.encoding, "surrogateescape")
                    is_sound &= is_decoded(cell)
                values[index] = as_text(cell) if index in columns[:2] else cell
            if len(values[columns.text]) > MAX_RECORD_CHARACTERS:
                yield too_large(position, values[columns.text])
            elif not is_sound:
                yield undecodable(position, values[columns.text], settings.encoding)
            else:
                yield post_of(position, values, columns, clock)


def _cells(batch: Any, names: tuple[str, ...], index: int) -> list[Any]:
    import pyarrow

    namesakes = batch.schema.get_all_field_indices(names[index])
    column = batch.column(namesakes[names[:index].count(names[index])])
    if pyarrow.types.is_timestamp(column.type):  # Python's times have no nanoseconds.
        column = column.cast(pyarrow.timestamp("us", column.type.tz and "UTC"), safe=False)
    return column.to_pylist()


def _batch_rows(metadata: Any) -> int:
    """Thousands of posts at a time, but only a few books."""
    size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    return max(1, min(4096, _BATCH_BYTES * metadata.num_rows // max(size, 1)))
