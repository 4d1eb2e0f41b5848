"""Opens any input as one table, whatever the number and the formats of its files."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from beam_pipelines.core.base import files
from beam_pipelines.core.base.console import say
from beam_pipelines.core.reading import column_types
from beam_pipelines.core.reading.cells import as_id, as_text
from beam_pipelines.core.reading.columns import (
    ADDED_ID,
    ADDED_TEXT,
    CLASH_PREFIX,
    ID_NAMES,
    Columns,
    Header,
    find_columns,
    indexes_named,
    is_own_table,
    plain_name,
)
from beam_pipelines.core.reading.describing import describe_columns
from beam_pipelines.core.reading.find_files import describe_skipped, find_files
from beam_pipelines.core.reading.formats.parquet import ParquetCells, parquet_schema
from beam_pipelines.core.reading.formats.tables import is_wordless
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.posts import (
    NO_FIELD,
    SKIPPED_SHEET,
    Fields,
    FormatError,
    InputError,
    LabelFields,
    Post,
    ReadSettings,
    Reject,
    is_undecodable,
    post_id,
)
from beam_pipelines.core.reading.read_posts import UNREADABLE_REASONS, check_unreadable
from beam_pipelines.core.reading.spreadsheets import is_rewritten
from beam_pipelines.errors import UserError

_MAX_COLUMNS = 10_000
_MAX_BATCH_CHARACTERS = 4 << 20


class Row(NamedTuple):
    """One record of a table, whether or not it is a post."""

    id: str  # The id that rondine-prepare gives the same post.
    text: str  # For a row that is no post, this is the raw record.
    reason: str | None  # Why the row is no post, or None if it is one.
    detail: str | None  # The likely cause of `reason`, in words for the user.
    file: str  # The file's path, as the user would type it.
    position: int
    values: tuple[str, ...] = ()  # A post's cells in the label columns that were asked for.


ROW_SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("id", "text", "reason", "detail", "file")]
    + [("position", pa.int64())]
)


class TableBatch(NamedTuple):
    """Consecutive rows of a table, as two Arrow tables of the same length."""

    rows: pa.Table  # What the reader made of each row. It has `ROW_SCHEMA`.
    cells: pa.Table  # The input's own columns. It has `Table.schema`.


class _Survey(NamedTuple):
    """What one pass over all the files has found."""

    schema: pa.Schema
    row_count: int
    parquet_schemas: dict[InputFile, pa.Schema]
    added_text: str | None  # The name of the last column, if it is one that holds each post's text.
    sources: "_Sources"


class _Sources:
    """Finds the columns that hold the text, and those that hold the id, of every post so far."""

    def __init__(self) -> None:
        self.texts: set[str] | None = None  # Both are None until a post has come.
        self.ids: set[str] | None = None
        self.wordless: set[str] = set()  # The columns in which the first post has a number.
        self.has_fragile_id = False  # A spreadsheet would change some post's id.

    def add(self, post: Post, cells: dict[str, Any]) -> None:
        if not (post.text or post.repair):
            return
        if self.texts is None or self.ids is None:
            self.texts, self.ids = set(cells), set(cells)
            self.wordless = {
                name
                for name, cell in cells.items()
                if isinstance(cell, dict | list) or is_wordless(as_text(cell))
            }
        self.texts = {name for name in self.texts if as_text(cells.get(name)) == post.text}
        self.ids = {name for name in self.ids if post.id and as_id(cells.get(name)) == post.id}
        self.has_fragile_id = self.has_fragile_id or is_rewritten(post.id or "")

    def read_again(self, names: Sequence[str]) -> Columns | None:
        """Returns what a reader would take from a labelled table that starts with these columns."""
        not_text = self.wordless - (self.texts or set())
        wordless = frozenset(index for index, name in enumerate(names) if name in not_text)
        try:
            return find_columns((*names, "truncated", "skipped"), wordless, Fields())
        except FormatError:
            return None

    def text_column_to_add(self, names: Sequence[str], is_named_by_flag: bool) -> str | None:
        """Returns a free name for a column of the texts, unless they would be read without it."""
        if self.texts is None:
            return None
        if columns := self.read_again(names):
            is_found = names[columns.text] in self.texts
        else:  # The reader will ask for the flag again.
            is_found = is_named_by_flag and bool(self.texts)
        name = ADDED_TEXT
        while any(name == taken.strip().casefold() for taken in names):
            name = CLASH_PREFIX + name
        return None if is_found else name


_FileRecord = tuple[InputFile, Post | Reject]


def open_table(
    source: str | Sequence[InputFile],
    settings: ReadSettings | None = None,
    *,
    flag: str = "--input",
    typed_as: str = "/",
) -> "Table":
    """Opens a file, a folder, a glob or an archive, or files that have been found already.

    It tells the user which files it passes over, and reads no rows yet. `flag` is the option that
    named `source`, for messages. Rows name their file by a relative path if the user typed one:
    with files that have been found already, `typed_as` is what the user typed.
    """
    if isinstance(source, str):
        found = find_files(source, flag)
        if found.skipped:
            say(describe_skipped(found.skipped))
        inputs, typed_as = tuple(found.files), source
    else:
        inputs = tuple(source)
    is_relative = files.is_local(typed_as) and not typed_as.startswith(("/", "~"))
    return Table(inputs, settings or ReadSettings(), flag, is_relative)


@dataclass(frozen=True)
class Table:
    """The records of some files, in order. Every way of reading them takes constant memory.

    `columns` and `header` read only the start of each file, and `rows` makes one pass. `schema`,
    `row_count` and `batches` share a pass that comes first, so that a bad file fails before any
    work is done, and so that the columns are known before the first row is written.
    """

    files: tuple[InputFile, ...]
    settings: ReadSettings
    flag: str = "--input"
    has_relative_paths: bool = False

    @property
    def columns(self) -> list[str]:
        """The names of the columns, even where it is unclear which of them holds the text."""
        return list(self.header().names)

    def header(self, *expected: str) -> Header:
        """Returns the columns at the start of all the files.

        A row that holds one of the `expected` names is taken for the header, as it would be if a
        flag named that column.
        """
        fields = self.settings.fields
        hints = Fields(fields.text, NO_FIELD, NO_FIELD, (*fields.keep, *expected))
        settings = replace(self.settings, fields=hints, remembered=())
        headers = [file.header(settings) for file in self.files]
        return Header(
            names=tuple(dict.fromkeys(name for each in headers for name in each.names)),
            has_text=all(each.has_text for each in headers),
            possible_names=tuple(name for each in headers for name in each.possible_names),
        )

    def with_text_column(self, name: str | None) -> "Table":
        """Returns the same table with another column as its text. None means the usual names."""
        fields = replace(self.settings.fields, text=name)
        return replace(self, settings=replace(self.settings, fields=fields))

    def rows(self, label_columns: Sequence[str] = (), *, check: bool = True) -> Iterator[Row]:
        """Yields each record, with a post's cells in `label_columns` as text.

        A label column is given by its name, its number or a dotted path of JSON keys. Some post
        must have it, and it is never taken for the text. With `check`, a file fails after its last
        row if too many of its records were unreadable.
        """
        settings = self._settings_for(label_columns)
        for file in self.files:
            records = file.posts(settings)
            for record in self._checked(file, records) if check else records:
                yield self._row(file, record)

    def describe(self, label_columns: Sequence[str] = (), **others: Sequence[str]) -> str:
        """Says which columns `rows` takes. `others` are the caller's own, by their role."""
        roles = {"label": label_columns} if label_columns else {}
        roles |= {role: names for role, names in others.items() if names}
        header = self.header(*label_columns).names if roles else ()

        def as_in_header(name: str) -> str:
            return next((header[index] for index in indexes_named(header, name)), name)

        roles = {role: [*map(as_in_header, names)] for role, names in roles.items()}
        settings = self._settings_for(label_columns)
        return describe_columns(self.files, settings, roles, lambda file: self._paths[file.path])

    @property
    def schema(self) -> pa.Schema:
        """The type of every column of every file. See `column_types` for columns of mixed types."""
        return self._survey.schema

    @property
    def row_count(self) -> int:
        """The number of rows in `batches`."""
        return self._survey.row_count

    def id_column_to_add(self, output: str) -> str | None:
        """Names the column of ids that a labelled table at `output` needs after its answers.

        It needs none if the input's own column gives every post its id again. In a CSV file, long
        ids are repeated with a guard against spreadsheets, and programs find theirs as it was.
        """
        names, sources = self.schema.names, self._survey.sources
        if not any(plain_name(name) in ID_NAMES for name in names):
            return "id"
        if sources.ids is None:
            return None
        columns = sources.read_again(names)
        is_found = bool(sources.ids)
        if columns:
            is_found = columns.id is not None and names[columns.id] in sources.ids
        is_at_risk = sources.has_fragile_id and output.lower().endswith(".csv")
        return ADDED_ID if not is_found or (is_at_risk and not is_own_table(names)) else None

    def batches(self, max_rows: int = 1024) -> Iterator[TableBatch]:
        """Yields every row with all its cells. A batch of long texts has fewer rows.

        Unlike `rows`, this includes an empty text between two others, so that a table of answers
        lines up with its input.
        """
        survey = self._survey
        records = ((file, record) for file in self.files for record in self._whole_rows(file))
        parquet_cells: ParquetCells | None = None
        parquet_file: InputFile | None = None
        row_count = 0
        for batch in _in_batches(records, max_rows):
            parts = []
            for file, of_file in groupby(batch, key=lambda pair: pair[0]):
                file_records = [record for _, record in of_file]
                if file not in survey.parquet_schemas:
                    cells = [_cells_of(record) for record in file_records]
                    parts.append(column_types.from_rows(cells, survey.schema))
                    continue
                if parquet_cells is None or file is not parquet_file:
                    parquet_file = file
                    parquet_cells = ParquetCells(file.open, survey.parquet_schemas[file].names)
                for typed in parquet_cells.take(len(file_records)):
                    parts.append(column_types.conform(typed, survey.schema))
            row_count += len(batch)
            table = pa.Table.from_batches(parts, survey.schema)
            if survey.added_text:
                texts = [record.text if isinstance(record, Post) else None for _, record in batch]
                last = len(survey.schema) - 1
                table = table.set_column(last, survey.added_text, pa.array(texts, pa.string()))
            yield TableBatch(self._row_table(batch), table)
        if row_count != survey.row_count:
            raise UserError(f"{self.flag} changed while it was read. Run the command again.")

    @cached_property
    def _paths(self) -> dict[str, str]:
        """Maps each file's path to the path that the user would type."""
        as_typed = os.path.relpath if self.has_relative_paths else str
        return {file.path: as_typed(file.display_path) for file in self.files}

    def _settings_for(self, label_columns: Sequence[str]) -> ReadSettings:
        if not label_columns:
            return self.settings
        fields = LabelFields(self.settings.fields.text, NO_FIELD, NO_FIELD, tuple(label_columns))
        return replace(self.settings, fields=fields)

    def _row(self, file: InputFile, record: Post | Reject) -> Row:
        id, path = post_id(file.name, record), self._paths[file.path]
        if isinstance(record, Post):
            return Row(id, record.text, None, None, path, record.position, record.fields or ())
        return Row(id, record.text, record.reason, record.detail or None, path, record.position)

    def _row_table(self, batch: Sequence[_FileRecord]) -> pa.Table:
        rows = [self._row(file, record) for file, record in batch]
        columns = dict(zip(Row._fields, zip(*rows, strict=True), strict=True))
        return pa.table([columns[name] for name in ROW_SCHEMA.names], schema=ROW_SCHEMA)

    def _whole_rows(self, file: InputFile) -> Iterator[Post | Reject]:
        for record in file.posts(replace(self.settings, whole_rows=True)):
            # The reject that stands for a whole sheet of notes is no row.
            if not (isinstance(record, Reject) and record.code == SKIPPED_SHEET):
                yield record

    def _checked(
        self, file: InputFile, records: Iterable[Post | Reject]
    ) -> Iterator[Post | Reject]:
        """Yields a file's records, and then fails if too many of them were unreadable.

        It fails at once at a record in another encoding. Unlike a dataset, a table of answers or a
        model cannot be given those records later.
        """
        count, unreadable, cause = 0, 0, ""
        for record in records:
            count += 1
            if isinstance(record, Reject) and is_undecodable(record):
                problem = f"record {record.position} is {record.detail}"
                raise InputError(self._paths[file.path], problem, record.code, record.flag)
            if isinstance(record, Reject) and record.reason in UNREADABLE_REASONS:
                unreadable += 1
                cause = cause or record.detail
            yield record
        check_unreadable(self._paths[file.path], count, unreadable, cause)

    @cached_property
    def _survey(self) -> _Survey:
        kinds: dict[str, column_types.CellKinds] = defaultdict(set)
        filled: set[str] = set()  # The columns that hold something.
        parquet_schemas = {}
        row_count = 0
        sources = _Sources()
        for file in self.files:
            with file.open() as opened:
                declared = parquet_schema(opened)
            if declared is not None:
                parquet_schemas[file] = declared
                filled.update(declared.names)
                for column in declared:
                    kinds[column.name].add(column.type)
            for record in self._checked(file, self._whole_rows(file)):
                row_count += 1
                cells = _cells_of(record) if declared is None else {}
                for name, value in cells.items():
                    kinds[name].add(column_types.kind_of(value))
                    if value != "":
                        filled.add(name)
                if isinstance(record, Post):
                    sources.add(record, _cells_of(record))
                if len(kinds) > _MAX_COLUMNS:
                    raise UserError(
                        f"{self._paths[file.path]} has more than {_MAX_COLUMNS:,} different keys "
                        "or columns."
                    )
        names = list(kinds)
        if not all(map(str.isdecimal, names)):
            # Beside named columns, an empty one without a name is the margin of a sheet, or comes
            # from a separator at the end of each line.
            names = [name for name in names if name in filled or not name.isdecimal()]
        if added_text := sources.text_column_to_add(names, bool(self.settings.fields.text)):
            names.append(added_text)
        schema = pa.schema([column_types.field_for(name, kinds[name]) for name in names])
        if len(self.files) == 1 and parquet_schemas:
            # It says what pandas needs to restore the index and the types of a file that it wrote.
            schema = schema.with_metadata(parquet_schemas[self.files[0]].metadata or {})
        return _Survey(schema, row_count, parquet_schemas, added_text, sources)


def _cells_of(record: Post | Reject) -> dict[str, Any]:
    """Returns the cells of a record by their columns' names. Of Parquet, it has only those read."""
    if record.record is None:
        if isinstance(record, Reject):
            return {"raw_record": record.text}
        return {"id": record.id, "text": record.text} if record.id else {"text": record.text}
    return record.record


def _in_batches(records: Iterable[_FileRecord], max_rows: int) -> Iterator[list[_FileRecord]]:
    batch, characters = [], 0
    for file, record in records:
        batch.append((file, record))
        characters += len(record.text)
        if len(batch) == max_rows or characters > _MAX_BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
