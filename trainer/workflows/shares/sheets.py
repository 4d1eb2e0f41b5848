"""Reads sheets as people save them, and finds their rows among the posts."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.normalizers.identifiers import mask_identifiers
from beam_pipelines.core.reading.cells import as_id, as_text
from beam_pipelines.core.reading.columns import indexes_named
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.open_table import Table, open_table
from beam_pipelines.core.reading.posts import NO_FIELD, Fields, ReadSettings, position_id
from beam_pipelines.errors import UserError
from trainer.labels.classes import clean_label, is_missing
from trainer.workflows.shares.posts import Posts, word_keys

SHEET_SCHEMA = pa.schema(
    {"id": pa.string(), "text": pa.string(), "chance": pa.float64(), "label": pa.string()}
)
NOT_FOUND = -1

_NUMBER = re.compile(r"(\d+(?:[.,]\d+)?)([eE]\+\d\d?)?", re.ASCII)
_DIGITS_IN_A_SPREADSHEET = 15


class SheetRow(NamedTuple):
    """One row of a sheet."""

    id: str  # It is empty if the file has no ids.
    text: str
    chance: float  # It is NaN for a post that was picked.
    label: str  # It is empty if the row has none.
    place: str  # Where the user finds the row, as `file:position`.


def find_sheets(patterns: Sequence[str], flag: str) -> list[InputFile]:
    """Returns each file that a repeatable flag names, once."""
    found = (file for pattern in patterns for file in open_table(pattern, flag=flag).files)
    return list({file.path: file for file in found}.values())


def has_columns(path: str, schema: pa.Schema) -> bool:
    """True if the file is a table that starts with these columns."""
    try:
        return open_table(path).columns[: len(schema)] == schema.names
    except UserError:
        return False


def read_sheet(
    file: InputFile, label_field: str | None = None, tell: Callable[[str], object] = lambda _: None
) -> list[SheetRow]:
    """Returns every row of a sheet, or of any other table of labels, whose posts were picked.

    `tell` is given a sentence on how the file was read.
    """
    settings = ReadSettings(Fields(None, NO_FIELD, NO_FIELD))
    table = open_table([file], settings, typed_as=file.name)
    header = table.header("id", "chance")
    if not header.has_text and header.has("id"):
        table = table.with_text_column("id")
    label = next((name for name in (label_field, "label") if name and header.has(name)), None)
    try:
        rows = list(_rows(table, file, label, header.has_text))
    except UserError as error:
        if error.flag != "encoding":
            raise
        raise UserError(
            f"{file.name} is not UTF-8. Save it as CSV UTF-8, or name its encoding after its path, "
            f"as in {file.name}::encoding=cp1252."
        ) from None
    if label and header.has_text:
        tell(table.describe(label=[label]))
    return rows


def _rows(
    table: Table, file: InputFile, label_column: str | None, has_text: bool
) -> Iterator[SheetRow]:
    for batch in table.batches():
        cells = zip(*(_column(batch.cells, x) for x in ("id", "chance", label_column)), strict=True)
        for row, (id, chance, label) in zip(batch.rows.to_pylist(), cells, strict=True):
            place, label = position_id(file.name, row["position"]), clean_label(label)
            text = row["text"] if has_text and not row["reason"] else ""
            # The cell itself is needed only where the reader gave up on it, as on a rounded id.
            if row["id"] != place:
                id = row["id"]
            if id or text:
                label = "" if is_missing(label) else label
                yield SheetRow(id.strip(), text, _chance(chance, place), label, place)


def _column(cells: pa.Table, name: str | None) -> list[str]:
    """Returns a column as text, or empty cells if there is no such column."""
    found = indexes_named(cells.column_names, name) if name else []
    return list(map(as_text, cells.column(found[0]).to_pylist())) if found else [""] * len(cells)


def _chance(cell: str, place: str) -> float:
    cell = cell.strip()
    if not cell or is_missing(cell):
        return math.nan
    try:
        chance = float(cell.removesuffix("%").replace(",", ".")) / (100 if "%" in cell else 1)
    except ValueError:
        chance = math.nan
    if not 0 < chance <= 1:
        raise UserError(
            f"{place} has the chance {cell!r}, which is no number above 0 and up to 1. If a "
            "spreadsheet has rounded that column, copy it again from the sheet as it was written."
        )
    return chance


class PostFinder:
    """Finds the rows of sheets among the posts: by id, and by text where the id is unclear."""

    def __init__(self, posts: Posts) -> None:
        self._posts = posts
        self._masked_keys = np.zeros(len(posts), np.uint64)  # Each is 0 until it is needed.

    def rows_of(self, sheet: Sequence[SheetRow]) -> np.ndarray:
        """Returns int [rows of the sheet]: each one's place among the posts, or `NOT_FOUND`."""
        ids = [as_id(row.id.removeprefix("'")) or row.id for row in sheet]
        by_id = self._rows_by(self._posts.ids, pa.array(ids, pa.string()))
        keys = text_hashes([row.text for row in sheet if not row.id])
        by_text = self._rows_by(pa.chunked_array([self._posts.text_keys]), pa.array(keys))
        found: list[int] = []
        taken: set[int] = set()
        for row, id in zip(sheet, ids, strict=True):
            candidates = by_id[id] if id else by_text[int(text_hashes([row.text])[0])]
            if len(candidates) > 1 and id:
                candidates = self._with_text(np.array(candidates), row.text)
            elif not candidates and id:
                candidates = self._with_text(self._rounding_to(row.id), row.text)
            # Copies of one text whose ids are lost are told apart by nothing, so any one will do.
            free = [each for each in candidates if each not in taken] or candidates
            found.append(free[0] if free else NOT_FOUND)
            taken.add(found[-1])
        return np.array(found, np.int64)

    def has_other_texts(self, sheet: Sequence[SheetRow], rows: np.ndarray) -> bool:
        """True if most of the sheet's ids name posts that are not the sheet's."""
        pairs = [(row, at) for row, at in zip(sheet, rows, strict=True) if at != NOT_FOUND][:100]
        words = [(_words(row.text), _words(self._posts.masked_text(at))) for row, at in pairs]
        overlaps = [len(a & b) / min(len(a), len(b)) for a, b in words if min(len(a), len(b)) > 2]
        return sum(overlap < 0.5 for overlap in overlaps) > len(overlaps) / 2

    @staticmethod
    def _rows_by(values: pa.ChunkedArray, wanted: pa.Array) -> dict[object, list[int]]:
        rows = np.flatnonzero(pc.is_in(values, wanted))
        found = defaultdict(list)
        for row, value in zip(rows.tolist(), values.take(rows).to_pylist(), strict=True):
            found[value].append(row)
        return found

    def _rounding_to(self, id: str) -> np.ndarray:
        """Returns the posts whose id a spreadsheet may have saved as this, such as 5.70306E+17."""
        if not (found := _NUMBER.fullmatch(id)):
            return np.zeros(0, np.int64)
        number, digits = float(id.replace(",", ".")), _DIGITS_IN_A_SPREADSHEET
        if found[2]:
            digits = min(digits, sum(map(str.isdecimal, found[1])))
        error = 10.0 ** (len(f"{number:.0f}") - digits)
        numbers, rows = self._numeric_ids
        start, end = np.searchsorted(numbers, [number - error, number + error], side="right")
        return rows[start:end]

    def _with_text(self, rows: np.ndarray, text: str) -> list[int]:
        new = rows[self._masked_keys[rows] == 0]
        self._masked_keys[new] = word_keys([self._posts.masked_text(row) for row in new])
        return rows[self._masked_keys[rows] == word_keys([mask_identifiers(text)])].tolist()

    @cached_property
    def _numeric_ids(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids that are numbers, in order, and their rows."""
        rows = np.flatnonzero(pc.ascii_is_decimal(self._posts.ids))
        numbers = self._posts.ids.take(rows).cast(pa.float64()).to_numpy()
        order = np.argsort(numbers, kind="stable")
        return numbers[order], rows[order]


def _words(text: str) -> set[str]:
    """Returns the words of a text. Other letters than ASCII may be lost when a sheet is saved."""
    return set(re.findall(r"\w+", text.casefold(), re.ASCII))
