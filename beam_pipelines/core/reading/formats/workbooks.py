"""Reads Excel workbooks (.xlsx).

Only cells are parsed. openpyxl checks styles, charts and page settings as well, and refuses
ordinary files over them. Its helpers are slow to load, and are imported where they are used.
"""

import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from beam_pipelines.core.reading.cells import as_text
from beam_pipelines.core.reading.columns import Header
from beam_pipelines.core.reading.formats.tables import (
    Cells,
    find_named_header,
    read_table_header,
    read_table_rows,
    take_sample,
)
from beam_pipelines.core.reading.posts import (
    SHAPE_ERRORS,
    SKIPPED_SHEET,
    Fields,
    FormatError,
    Post,
    ReadSettings,
    Reject,
    without_surrogates,
)
from beam_pipelines.core.reading.times import TimeReader

WORKBOOK = "xl/workbook.xml"

_MAX_SHARED_TEXT_BYTES = 1_000_000_000  # The format keeps its texts in one list, held in memory.
_MAX_INDEX_BYTES = 50_000_000  # This bounds the lists of sheets and of styles.
_MAX_ROWS, _MAX_COLUMNS = 1_048_576, 16_384  # These are Excel's own limits.
_DAMAGE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    SyntaxError,
    RuntimeError,
    *SHAPE_ERRORS,
)


def read_workbook(
    file: BinaryIO, settings: ReadSettings, clock: TimeReader
) -> Iterator[Post | Reject]:
    """Yields the records of the visible sheets. Row numbers run on from sheet to sheet."""
    with _reporting_damage():
        book = _Workbook(zipfile.ZipFile(file))
        samples = [take_sample(book.rows(path, 0))[0] for _, path in book.sheets]
        cells = [[row for row in sample if isinstance(row, Cells)] for sample in samples]
        headers = [find_named_header(sample, settings.fields) for sample in cells]
        last_row = 0
        for (title, path), sample, header in zip(book.sheets, cells, headers, strict=True):
            records = read_table_rows(book.rows(path, last_row), settings, clock, is_grid=True)
            if sample and any(headers) and not header:  # It holds notes or a summary.
                detail = f"the sheet {title!r} has no text column and was passed over"
                position = last_row + sample[0].position
                records = iter([Reject(position, "not_a_post", title, detail, code=SKIPPED_SHEET)])
            for record in records:
                last_row = record.position
                yield record


def read_workbook_header(file: BinaryIO, fields: Fields) -> Header:
    """Returns the columns of the first sheet that `read_workbook` reads."""
    with _reporting_damage():
        book = _Workbook(zipfile.ZipFile(file))
        first_filled: list[Cells] = []
        for _, path in book.sheets:
            sample = [row for row in take_sample(book.rows(path, 0))[0] if isinstance(row, Cells)]
            if find_named_header(sample, fields):
                return read_table_header(iter(sample), fields)
            first_filled = first_filled or sample
        return read_table_header(iter(first_filled), fields)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except _DAMAGE_ERRORS as error:
        raise FormatError("this workbook or zip file is cut off or damaged") from error


class _Workbook:
    """An open workbook. `sheets` has the title and the path of each visible sheet."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        from openpyxl.utils import datetime as dates
        from openpyxl.utils.escape import unescape

        self._archive, self._unescape = archive, unescape
        if WORKBOOK not in archive.namelist():
            raise FormatError("a zip file, but no .xlsx workbook; unpack it, or save it as .xlsx")
        parts = {  # The kind and the path of each part, by its id.
            link.get("Id"): (
                posixpath.basename(link.attrib["Type"]),
                posixpath.normpath(posixpath.join("/xl", link.attrib["Target"]))[1:],
            )
            for link in self._parse_part("xl/_rels/workbook.xml.rels")
        }
        book, paths = self._parse_part(WORKBOOK), dict(parts.values())
        self.sheets = []
        for sheet in book.iterfind("{*}sheets/{*}sheet"):
            kind, path = parts[next(id for key, id in sheet.items() if key.endswith("}id"))]
            if kind == "worksheet" and sheet.get("state", "visible") == "visible":
                self.sheets.append((sheet.get("name", ""), path))
        self._texts = self._shared_texts(paths["sharedStrings"]) if "sharedStrings" in paths else []
        self._date_styles = (
            _date_styles(self._parse_part(paths["styles"])) if "styles" in paths else ()
        )
        from_1904 = any(p.get("date1904") in ("1", "true") for p in book.iterfind("{*}workbookPr"))
        epoch = dates.MAC_EPOCH if from_1904 else dates.WINDOWS_EPOCH
        self._date = partial(dates.from_excel, epoch=epoch)

    def rows(self, path: str, rows_before: int) -> Iterator[Cells]:
        """Yields the rows of a sheet that are not empty, numbered after `rows_before`."""
        from openpyxl.utils.cell import column_index_from_string

        number = 0
        for count, row in enumerate(self._elements(path, "row"), 1):
            number = int(float(row.get("r", number + 1)))
            cells, column = {}, 0
            for cell in row:
                letters = cell.get("r", "").rstrip("0123456789")
                column = column_index_from_string(letters) if letters else column + 1
                if len(cell) and (text := self._cell_text(cell)):
                    cells[column - 1] = text
            if max(number, count) > _MAX_ROWS or column > _MAX_COLUMNS:
                raise FormatError(
                    f"a cell in row {number:,} is past a sheet's limit of {_MAX_ROWS:,} rows and "
                    f"{_MAX_COLUMNS:,} columns; save the posts as CSV"
                )
            if any(map(str.strip, cells.values())):
                values = [""] * (max(cells) + 1)
                for index, text in cells.items():
                    values[index] = text
                yield Cells(rows_before + number, values)

    def _cell_text(self, cell: Element) -> str:
        """Returns a cell as text. Its attribute `t` is its type, and `s` its style."""
        kind, value = cell.get("t", "n"), cell.findtext("{*}v", "")
        if kind == "inlineStr":
            return "".join(map(self._rich_text, cell.iterfind("{*}is")))
        if not value:
            return ""
        if kind == "s":
            return self._texts[int(value)]
        if kind == "b":
            return as_text(value == "1")
        if kind != "n":
            return self._unescaped(value)
        if int(cell.get("s", 0)) in self._date_styles and 0 <= float(value) < 2_000_000:
            return str(self._date(float(value)))
        return value if value.isdecimal() else as_text(float(value))

    def _shared_texts(self, path: str) -> list[str]:
        if self._archive.getinfo(path).file_size > _MAX_SHARED_TEXT_BYTES:
            raise FormatError("the workbook's text is over the limit of 1 GB; save it as CSV")
        return [self._rich_text(item) for item in self._elements(path, "si")]

    def _rich_text(self, item: Element) -> str:
        """Returns a text that is plain, or in runs of several styles.

        Any other text in the element is a guide to pronunciation.
        """
        runs = (*item.iterfind("{*}t"), *item.iterfind("{*}r/{*}t"))
        return self._unescaped("".join(run.text or "" for run in runs))

    def _unescaped(self, text: str) -> str:
        return without_surrogates(self._unescape(text)).replace("\r\n", "\n")

    def _parse_part(self, path: str) -> Element:
        """Parses a small XML part whole."""
        if self._archive.getinfo(path).file_size > _MAX_INDEX_BYTES:
            raise FormatError(f"the workbook's {path} is over the limit of 50 MB; save it as CSV")
        return ElementTree.fromstring(self._archive.read(path))

    def _elements(self, path: str, tag: str) -> Iterator[Element]:
        """Yields the elements with this tag from a large XML part, one at a time."""
        with self._archive.open(path) as part:
            for _, element in ElementTree.iterparse(part):
                if element.tag.rpartition("}")[2] == tag:
                    yield element
                    element.clear()


def _date_styles(styles: Element) -> set[int]:
    """Returns the indexes of the cell styles that show a number as a date."""
    from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format

    formats = {str(id): code for id, code in BUILTIN_FORMATS.items()}
    for custom in styles.iterfind("{*}numFmts/{*}numFmt"):
        formats[custom.get("numFmtId", "")] = custom.get("formatCode", "")
    used = (formats.get(xf.get("numFmtId", "")) for xf in styles.iterfind("{*}cellXfs/{*}xf"))
    return {index for index, code in enumerate(used) if is_date_format(code)}
