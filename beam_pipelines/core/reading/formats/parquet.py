"""Reads Parquet files. For posts, only the columns that are needed are read.

Arrow is imported where it is used, so that a command that reads no Parquet starts sooner.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, BinaryIO

from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.cells import as_text
from beam_pipelines.core.reading.columns import Header, unique_names
from beam_pipelines.core.reading.formats.rows import row_to_post
from beam_pipelines.core.reading.posts import (
    MAX_RECORD_CHARACTERS,
    Fields,
    FormatError,
    Post,
    ReadSettings,
    Reject,
    is_decoded,
    too_large,
    undecodable,
)
from beam_pipelines.core.reading.prose import columns_of_posts, has_text_column
from beam_pipelines.core.reading.times import TimeReader

_BATCH_BYTES = 1 << 24
_CELL_ROWS_AT_ONCE = 512
_SAMPLE_ROWS = 200


def read_parquet(
    file: BinaryIO, settings: ReadSettings, clock: TimeReader
) -> Iterator[Post | Reject]:
    with _opened(file) as parquet_file:
        yield from _read_records(parquet_file, settings, clock)


def read_parquet_header(file: BinaryIO, fields: Fields) -> Header:
    with _opened(file) as parquet_file:
        schema, rows = parquet_file.schema_arrow, _first_rows(parquet_file)
    has_text = has_text_column(schema.names, _wordless_columns(schema), fields.text, rows)
    return Header(tuple(unique_names(schema.names)), has_text)


def parquet_schema(file: BinaryIO) -> Any:
    """Returns the Arrow schema with unique names, or None if this is no sound Parquet file."""
    if not next(streams.chunks_of(file), b"").startswith(b"PAR1"):
        return None
    try:
        with streams.seekable(file) as plain, _opened(plain) as parquet_file:
            schema = parquet_file.schema_arrow
    except FormatError:
        return None  # Reading its posts says what is wrong with it.
    for index, name in enumerate(unique_names(schema.names)):
        schema = schema.set(index, schema.field(index).with_name(name))
    return schema


class ParquetCells:
    """Reads all the columns of a Parquet file with their own types, which posts do not keep."""

    def __init__(
        self, open_file: Callable[[], AbstractContextManager[BinaryIO]], names: list[str]
    ) -> None:
        self._batches = self._read(open_file, names)
        self._rest: Any = ()  # The rows of the last batch that have not been taken.

    def take(self, count: int) -> Iterator[Any]:
        """Yields the next `count` rows, as Arrow record batches."""
        while count:
            if not len(self._rest):
                self._rest = next(self._batches)
            taken, self._rest = self._rest[:count], self._rest[count:]
            count -= len(taken)
            yield taken

    @staticmethod
    def _read(
        open_file: Callable[[], AbstractContextManager[BinaryIO]], names: list[str]
    ) -> Iterator[Any]:
        with open_file() as packed, streams.seekable(packed) as file, _opened(file) as parquet_file:
            for batch in parquet_file.iter_batches(_CELL_ROWS_AT_ONCE, use_threads=False):
                yield batch.rename_columns(names)


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Any]:
    """Gives a ParquetFile, and turns any damage that reading it meets into a FormatError."""
    import pyarrow
    import pyarrow.parquet

    try:
        yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if streams.is_storage_fault(error):
            raise
        raise FormatError("this Parquet file is cut off or damaged; copy it again") from error


def _read_records(
    parquet_file: Any, settings: ReadSettings, clock: TimeReader
) -> Iterator[Post | Reject]:
    from pyarrow import types

    schema = parquet_file.schema_arrow
    names = tuple(schema.names)
    rows = [] if settings.fields.text else _first_rows(parquet_file)
    columns = columns_of_posts(names, _wordless_columns(schema), settings.fields, rows)
    if types.is_nested(schema.types[columns.text]):
        raise FormatError(f"the column {names[columns.text]!r} holds lists or records, not text")
    if settings.on_columns:
        settings.on_columns(names, columns)
    needed = columns.used_indexes()
    wanted = list(dict.fromkeys(names[index] for index in needed))
    text_columns = (columns.text, columns.short_text)
    values: list[Any] = [None] * len(names)
    hides_broken_rows = bool(columns.metadata and columns.metadata.may_be_private)
    class_names = _class_names(schema, needed) if settings.fields.are_labels else {}
    position = 0
    for batch in parquet_file.iter_batches(
        _rows_per_batch(parquet_file.metadata), columns=wanted, use_threads=False
    ):
        for cells in zip(*(_python_cells(batch, names, index) for index in needed), strict=True):
            position += 1
            is_valid_text = True
            for index, cell in zip(needed, cells, strict=True):
                if isinstance(cell, bytes):
                    cell = cell.decode(settings.encoding, "surrogateescape")
                    is_valid_text &= is_decoded(cell)
                values[index] = as_text(cell) if index in text_columns else cell
            shown = "" if hides_broken_rows else values[columns.text]
            if len(values[columns.text]) > MAX_RECORD_CHARACTERS:
                yield too_large(position, shown)
            elif not is_valid_text:
                yield undecodable(position, shown, settings.encoding)
            else:
                for index, classes in class_names.items():
                    values[index] = _class_name(values[index], classes)
                post = row_to_post(position, values, columns, clock)
                if settings.whole_rows:  # `ParquetCells` has the cells of the other columns.
                    post = post._replace(record={names[index]: values[index] for index in needed})
                yield post


def _first_rows(parquet_file: Any) -> list[list[Any]]:
    """Returns the texts in the first rows, with None for a cell of any other type."""
    import pyarrow

    schema = parquet_file.schema_arrow
    texts = [
        field.name for field in schema if field.type in (pyarrow.string(), pyarrow.large_string())
    ]
    size = min(_SAMPLE_ROWS, _rows_per_batch(parquet_file.metadata))
    for batch in parquet_file.iter_batches(size, columns=texts, use_threads=False):
        return [[row.get(name) for name in schema.names] for row in batch.to_pylist()]
    return []


def _class_names(schema: Any, indexes: Iterable[int]) -> dict[int, list[str]]:
    """Returns the classes of each of these columns that Hugging Face saved as a ClassLabel."""
    saved = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = saved.get("info", {}).get("features") or {}
    class_names = {}
    for index in indexes:
        feature = features.get(schema.names[index], {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            class_names[index] = feature["names"]
    return class_names


def _class_name(cell: Any, classes: list[str]) -> Any:
    """Returns the name for a class's number, or those for a list of them. -1 means no label."""
    if isinstance(cell, list):
        return [_class_name(number, classes) for number in cell if number != -1]
    if cell == -1:
        return None
    return classes[cell] if cell in range(len(classes)) else cell


def _wordless_columns(schema: Any) -> frozenset[int]:
    from pyarrow import types

    return frozenset(
        index
        for index, kind in enumerate(schema.types)
        if types.is_nested(kind) or types.is_primitive(kind)
    )


def _python_cells(batch: Any, names: tuple[str, ...], index: int) -> list[Any]:
    """Returns one column's cells. `index` is its place in the file, where names may repeat."""
    import pyarrow

    same_name = batch.schema.get_all_field_indices(names[index])
    column = batch.column(same_name[names[:index].count(names[index])])
    if pyarrow.types.is_timestamp(column.type):  # Python's times have no nanoseconds.
        column = column.cast(pyarrow.timestamp("us", column.type.tz and "UTC"), safe=False)
    return column.to_pylist()


def _rows_per_batch(metadata: Any) -> int:
    """Returns how many rows to read at once: thousands of posts, but only a few books."""
    size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    return max(1, min(4096, _BATCH_BYTES * metadata.num_rows // max(size, 1)))
