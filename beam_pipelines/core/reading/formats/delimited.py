"""Finds the dialect of a CSV or TSV file, and splits its lines into rows of cells.

A broken row costs only itself.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Literal, NamedTuple

from more_itertools import ilen

from beam_pipelines.core.reading.columns import ID_NAMES, plain_name
from beam_pipelines.core.reading.formats.tables import (
    SAMPLE_ROWS,
    Cells,
    find_named_header,
    is_wordless,
    usual_width,
    wordless_columns,
)
from beam_pipelines.core.reading.posts import (
    MAX_RECORD_CHARACTERS,
    Fields,
    FormatError,
    ReadSettings,
    Reject,
    is_decoded,
    replace_undecodable,
    too_large,
    undecodable,
)
from beam_pipelines.core.reading.prose import is_prose

# How a quote inside a cell is written: "" or \", or as it is because no cell is quoted.
Quoting = Literal["doubled", "backslash", "none"]

# Decoded text holds no surrogate but the mark of a bad byte, so these two are free.
_ONE_COLUMN = "\ud801"  # The separator of a table with one column.
_STRAY_RETURN = "\ud800"  # It stands in for \r, at which the csv module would end the row.
_CODE_FENCE = re.compile(r"```\w*\s*")  # These surround a table that was pasted from a chat.
_BAD_QUOTES = 'a quoted cell is not closed, or a quote inside it is not written as ""'

_MIN_OPEN_ENDED_ROWS = 5
_WORD = re.compile(r"\s*(?:[!#-~]*|\w{1,7})\s*")  # A Chinese sentence has no spaces either.
_SEPARATORS = "\t,;|"
# A quoted cell with doubled quotes inside, which does not come about by chance.
_QUOTED = re.compile(r'"[^"]*+(?:""[^"]*+)++"')
_R_HEADER = re.compile(r'"[^"]*"(?: "[^"]*")*\s*')  # R's `write.table` separates by spaces.
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)


class Dialect(NamedTuple):
    """How a file separates and quotes its cells."""

    separator: str
    quoting: Quoting = "doubled"
    spaced: bool = False  # If True, a space follows each separator.
    width: int = 0  # The number of cells in a row, or 0 while that is unknown.
    header_line: int = 0  # It counts from 1, and is 0 if no header is known.
    skipped_lines: int = 0  # Excel's `sep=;` line is no row.
    is_open_ended: bool = False  # If True, the last cell is the rest of the line.


def split_rows(
    lines: Iterable[str],
    dialect: Dialect,
    encoding: str,
    is_head: bool = False,
    keep_empty: bool = False,
) -> Iterator[Cells | Reject]:
    """Yields each row that is not empty, and a reject for each broken one.

    `is_head` says that the lines are only the file's start, and may stop inside a cell. With
    `keep_empty`, `""` in a table of one column is a row too.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARACTERS))
    feed = _LineFeed(lines)
    for _ in range(dialect.skipped_lines):
        next(feed, None)
    reader = _csv_reader(feed, dialect)
    while feed.start_row():
        values = _next_row(reader)
        if values is None and is_head and feed.ran_out:
            feed.rewind(keep=0)
            values = next(_csv_reader(feed, dialect, strict=False))
        if values is None:
            raw, oversized = feed.raw(), feed.size > MAX_RECORD_CHARACTERS
            feed.rewind(keep=1)  # The lines after an unclosed quote are rows of their own.
            if oversized:
                yield too_large(feed.position, raw)
            else:
                yield Reject(
                    feed.position, "unreadable", replace_undecodable(feed.raw()), _BAD_QUOTES
                )
            continue
        if not is_decoded("".join(values)):
            values = [value.replace(_STRAY_RETURN, "\r") for value in values]
            is_header = feed.position == dialect.header_line  # Other names may still be read.
            if not (is_header or is_decoded("".join(values))):
                yield undecodable(feed.position, feed.raw(), encoding)
                continue
        is_empty_text = keep_empty and dialect.width == 1 and feed.raw() == '""'
        is_row = is_empty_text or any(map(str.strip, values))
        if is_row and not _CODE_FENCE.fullmatch(feed.taken[0]):
            if dialect.is_open_ended and len(values) > dialect.width:
                values[dialect.width - 1 :] = [dialect.separator.join(values[dialect.width - 1 :])]
            yield Cells(feed.position, values)


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """Returns the next row's cells, or None if it is broken."""
    try:
        return next(reader)
    except csv.Error:
        return None


def _csv_reader(lines: Iterator[str], dialect: Dialect, strict: bool = True) -> Iterator[list[str]]:
    if dialect.quoting == "backslash":
        # Any other backslash is text, as in ¯\_(ツ)_/¯, which the csv module would drop.
        escape = re.compile(rf'(\\[\\"{re.escape(dialect.separator)}])|\\')
        lines = map(lambda line: escape.sub(lambda m: m[1] or r"\\", line), lines)  # noqa: C417
    return csv.reader(
        lines,
        delimiter=dialect.separator,
        quoting=csv.QUOTE_NONE if dialect.quoting == "none" else csv.QUOTE_MINIMAL,
        escapechar="\\" if dialect.quoting == "backslash" else None,
        skipinitialspace=dialect.spaced,
        strict=strict,
    )


class _LineFeed:
    """Gives lines to the csv module, and can put back those of the current row."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._returned: deque[str] = deque()
        self._characters_read = self._characters_reread = 0
        self.taken: list[str] = []  # The lines of the current row.
        self.position = 1  # The number of its first line.
        self.size = 0  # Its characters.
        self.ran_out = False  # True if the lines ended inside it.

    def start_row(self) -> bool:
        """Begins the next row. False if no line is left."""
        self.position += len(self.taken)
        self.taken, self.size, self.ran_out = [], 0, False
        return self._has_line()

    def rewind(self, keep: int) -> None:
        """Puts back all but the first `keep` lines of the current row, to be read again."""
        returned, self.taken = self.taken[keep:], self.taken[:keep]
        self._returned.extendleft(reversed(returned))
        self._characters_reread += sum(map(len, returned))
        self.size = sum(map(len, self.taken))
        # Without this limit, reading could take quadratic time.
        if self._characters_reread > 16 * self._characters_read + 100_000:
            raise FormatError(f"line {self.position}: {_BAD_QUOTES}")

    def raw(self) -> str:
        return "".join(self.taken).rstrip("\r\n")

    def _has_line(self) -> bool:
        if not self._returned and (line := next(self._lines, None)) is not None:
            self._characters_read += len(line)
            self._returned.append(line)
        return bool(self._returned)

    def __iter__(self) -> "_LineFeed":
        return self

    def __next__(self) -> str:
        if not self._has_line():
            self.ran_out = True
            raise StopIteration
        line = self._returned.popleft()
        self.taken.append(line)
        self.size += len(line)
        if self.size > MAX_RECORD_CHARACTERS:
            raise csv.Error
        return line.rstrip("\r\n").replace("\r", _STRAY_RETURN) + "\n"


class _Trial(NamedTuple):
    """The first rows of a file, as one dialect reads them."""

    dialect: Dialect
    header: Cells | None
    body: list[Cells]
    faults: int  # The number of rows that are broken or of another width.
    fit: float  # The share of the rows that are sound.


def find_dialect(
    lines: Sequence[str],
    is_whole: bool,
    is_named_table: bool,
    settings: ReadSettings,
) -> Dialect | None:
    """Returns the dialect that reads a file's first lines best, or None for plain text.

    `is_whole` says that they are all its lines. A file whose suffix says that it is a table needs
    less evidence.
    """
    hint = _EXCEL_HINT.fullmatch(lines[0]) if lines else None

    def best_trial(separator: str) -> _Trial:
        is_spaced = _is_spaced(lines, separator)
        dialect = Dialect(separator, spaced=is_spaced, skipped_lines=1 if hint else 0)
        trials = [
            _try_dialect(lines, dialect._replace(quoting=quoting), is_whole, settings.fields)
            for quoting in _possible_quotings(lines, separator)
        ]
        best = min(trials, key=lambda trial: (trial.faults, -len(trial.body)))
        if width := _open_ended_width(lines, best):
            dialect = dialect._replace(
                quoting="none", spaced=False, width=width, is_open_ended=True
            )
            return _try_dialect(lines, dialect, is_whole, settings.fields)
        return best

    if hint:
        return best_trial(hint[1]).dialect
    trials = [best_trial(mark) for mark in _SEPARATORS if any(mark in line for line in lines)]
    if lines and _R_HEADER.fullmatch(lines[0]) and (by_space := best_trial(" ")).header:
        trials.append(by_space)
    if not is_named_table and not settings.by_line:
        trials = [trial for trial in trials if trial.header]  # The flags say to expect prose.
    if tables := [trial for trial in trials if _is_table(trial, is_named_table)]:
        return max(tables, key=_preference).dialect
    return best_trial(_ONE_COLUMN).dialect if is_named_table else None


def _open_ended_width(lines: Sequence[str], trial: _Trial) -> int:
    """Returns the width of a table whose last column is text with bare separators, else 0.

    Its writer quotes nothing, and the cells before the text are numbers or single words.
    """
    if not trial.faults or trial.dialect.separator not in _SEPARATORS:
        return 0
    separator, header = trial.dialect.separator, trial.header
    body = lines[header.position if header else trial.dialect.skipped_lines :][:SAMPLE_ROWS]
    rows = [line.strip().split(separator) for line in body if separator in line]
    if len(rows) < _MIN_OPEN_ENDED_ROWS:
        return 0
    # The text starts after the plain cells of all rows but a few, which may be titles or broken.
    plain_counts = sorted(ilen(takewhile(_is_plain, row[:-1])) for row in rows)
    width = 1 + plain_counts[len(rows) // 10]
    if header and len(header.values) != width:
        return 0
    texts = [separator.join(row[width - 1 :]) for row in rows]
    bare = sum(separator in text.rstrip(separator) for text in texts)
    quoted = sum(text.startswith('"') and text.endswith('"') for text in texts)
    # If nearly every row is wider, another column follows the text.
    is_ragged = 4 * quoted < bare < 0.9 * len(rows)
    return width if width > 1 and is_ragged and 2 * sum(map(is_prose, texts)) > len(rows) else 0


def _is_plain(cell: str) -> bool:
    return is_wordless(cell) or bool(_WORD.fullmatch(cell))


def _preference(trial: _Trial) -> tuple[bool, float, bool, int]:
    """Ranks the trials: a header counts most, then sound rows, then tabs, and then width."""
    return bool(trial.header), trial.fit, trial.dialect.separator == "\t", trial.dialect.width


def with_best_quoting(dialect: Dialect, lines: Sequence[str], is_whole: bool) -> Dialect:
    """Returns the dialect with the quoting under which the fewest rows are broken.

    Quotes may be too rare for the first rows to tell, so this takes many more lines than
    `find_dialect`.
    """

    def faults(quoting: Quoting) -> tuple[int, int]:
        try:
            rows = list(split_rows(lines, dialect._replace(quoting=quoting), "", not is_whole))
        except FormatError:
            return len(lines), 0
        sound = [row for row in rows if isinstance(row, Cells) and _fits(row, dialect.width)]
        if quoting == "none":
            sound = [row for row in sound if not any(map(_QUOTED.fullmatch, row.values))]
        return len(rows) - len(sound), -len(sound)

    quotings = [] if dialect.is_open_ended else _possible_quotings(lines, dialect.separator)
    return dialect._replace(quoting=min(quotings, key=faults)) if len(quotings) > 1 else dialect


def _possible_quotings(lines: Sequence[str], separator: str) -> list[Quoting]:
    quotings: list[Quoting] = ["doubled"]
    if any('\\"' in line for line in lines):
        quotings.append("backslash")
    if separator in "\t|" and any('"' in line for line in lines):  # These two are rare in text.
        quotings.append("none")
    return quotings


def _try_dialect(
    lines: Sequence[str],
    dialect: Dialect,
    is_whole: bool,
    fields: Fields,
) -> _Trial:
    try:
        rows = list(islice(split_rows(lines, dialect, "", is_head=not is_whole), SAMPLE_ROWS))
    except FormatError:
        return _Trial(dialect._replace(width=1), None, [], len(lines), 0)
    cells = [row for row in rows if isinstance(row, Cells)]
    header = find_named_header(cells, fields)
    if header and len(header.values) == 1 and dialect.separator != _ONE_COLUMN:
        header = None
    start = header.position if header else 0
    body = [row for row in cells if row.position > start]
    width = len(header.values) if header else usual_width(body) if body else 1
    count = sum(row.position > start for row in rows)
    faults = count - sum(_fits(row, width) for row in body)
    dialect = dialect._replace(width=width, header_line=start)
    return _Trial(dialect, header, body, faults, 1 - faults / count if count else 1)


def _fits(row: Cells, width: int) -> bool:
    """True if the row has `width` cells, and any further ones are empty."""
    return len(row.values) >= width and not any(row.values[width:])


def _is_spaced(lines: Sequence[str], separator: str) -> bool:
    """True if a space follows most separators outside quotes, as it does in prose."""
    unquoted = re.sub(r'"[^"]*"?', "_", "\n".join(lines))
    return separator != "\t" and unquoted.count(separator + " ") > 0.6 * unquoted.count(separator)


def _is_table(trial: _Trial, is_named_table: bool) -> bool:
    """True if the rows look more like a table than like prose that holds the separator."""
    dialect, header, body, fit = trial.dialect, trial.header, trial.body, trial.fit
    if dialect.width < 2:
        return False
    if header and (is_named_table or any(plain_name(name) in ID_NAMES for name in header.values)):
        return True
    # The first row may be a header of unusual names.
    rows = [row for row in (body if header else body[1:]) if len(row.values) > 1]
    has_numbers = bool(wordless_columns(rows))
    if header:
        has_short_names = all(len(name.split()) <= 3 for name in header.values)
        return fit >= 0.6 and has_short_names and (has_numbers or not dialect.spaced)
    if len(body) < (1 if is_named_table else 3):
        return False
    if len(rows) >= max(0.8 * (len(body) - 1), 1) and has_numbers:
        return fit >= 0.7 or all(is_wordless(row.values[0]) for row in rows)
    if dialect.spaced:
        return False
    if is_named_table:
        return fit >= 0.7
    return fit >= 0.9 and any(_has_single_words(rows, i) for i in range(dialect.width))


def _has_single_words(rows: Sequence[Cells], index: int) -> bool:
    """True if every row has a single word in this column: a label, a handle or an id."""
    return all(re.fullmatch(r"@?\w[\w.-]*", "".join(row.values[index : index + 1])) for row in rows)
