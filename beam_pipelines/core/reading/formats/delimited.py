"""CSV and TSV: finds a file's dialect, and splits its lines into rows of cells.

A broken row costs only itself.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from beam_pipelines.core.reading.columns import ID_NAMES, plain_name
from beam_pipelines.core.reading.formats.tables import (
    SAMPLE_ROWS,
    Cells,
    is_wordless,
    named_header,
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
    showable,
    too_large,
    undecodable,
)

# How a quote inside a cell is written: "" or \", or as it is because no cell is quoted.
Quoting = Literal["doubled", "backslash", "none"]

# Decoded text holds no surrogate but the mark of a bad byte, so these two are free.
ONE_COLUMN = "\ud801"
_STRAY_RETURN = "\ud800"  # The csv module would end the row at it.
_CODE_FENCE = re.compile(r"```\w*\s*")  # Around a table that was pasted from a chat.
_BAD_QUOTES = 'a quoted cell is not closed, or a quote inside it is not written as ""'

_SEPARATORS = "\t,;|"
_QUOTED = re.compile(r'"[^"]*+(?:""[^"]*+)++"')  # With doubled quotes inside, so not by chance.
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)


class Dialect(NamedTuple):
    separator: str
    quoting: Quoting = "doubled"
    spaced: bool = False  # A space follows each separator.
    width: int = 0  # Cells in a row; 0 while unknown.
    header_line: int = 0
    skipped_lines: int = 0


def split_rows(
    lines: Iterable[str],
    dialect: Dialect,
    encoding: str,
    is_head: bool = False,
    keep_empty: bool = False,
) -> Iterator[Cells | Reject]:
    """`is_head` says that the lines are only the file's start, and may stop inside a cell."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARACTERS))
    feed = _Feed(lines)
    for _ in range(dialect.skipped_lines):
        next(feed, None)
    reader = _reader(feed, dialect)
    while feed.start_row():
        values = _next_row(reader)
        if values is None and is_head and feed.ran_out:
            feed.rewind(keep=0)
            values = next(_reader(feed, dialect, strict=False))
        if values is None:
            raw, oversized = feed.raw(), feed.size > MAX_RECORD_CHARACTERS
            feed.rewind(keep=1)  # The lines after an unclosed quote are rows of their own.
            if oversized:
                yield too_large(feed.position, raw)
            else:
                yield Reject(feed.position, "unreadable", showable(feed.raw()), _BAD_QUOTES)
            continue
        if not is_decoded("".join(values)):
            values = [value.replace(_STRAY_RETURN, "\r") for value in values]
            is_header = feed.position == dialect.header_line  # Other names may still be read.
            if not (is_header or is_decoded("".join(values))):
                yield undecodable(feed.position, feed.raw(), encoding)
                continue
        is_empty_text = keep_empty and dialect.width == 1 and feed.raw() == '""'
        if (is_empty_text or any(map(str.strip, values))) and not _CODE_FENCE.fullmatch(
            feed.taken[0]
        ):
            yield Cells(feed.position, values)


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    try:
        return next(reader)
    except csv.Error:
        return None


def _reader(lines: Iterator[str], dialect: Dialect, strict: bool = True) -> Iterator[list[str]]:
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


class _Feed:
    """Gives lines to the csv module, and can take back those of the current row."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._returned: deque[str] = deque()
        self._read = self._reread = 0  # In characters.
        self.taken: list[str] = []
        self.position = 1
        self.size = 0
        self.ran_out = False

    def start_row(self) -> bool:
        self.position += len(self.taken)
        self.taken, self.size, self.ran_out = [], 0, False
        return self._has_line()

    def rewind(self, keep: int) -> None:
        returned, self.taken = self.taken[keep:], self.taken[:keep]
        self._returned.extendleft(reversed(returned))
        self._reread += sum(map(len, returned))
        self.size = sum(map(len, self.taken))
        if self._reread > 16 * self._read + 100_000:  # Else reading would take quadratic time.
            raise FormatError(f"line {self.position}: {_BAD_QUOTES}")

    def raw(self) -> str:
        return "".join(self.taken).rstrip("\r\n")

    def _has_line(self) -> bool:
        if not self._returned and (line := next(self._lines, None)) is not None:
            self._read += len(line)
            self._returned.append(line)
        return bool(self._returned)

    def __iter__(self) -> "_Feed":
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


class Trial(NamedTuple):
    """The first rows, as one dialect reads them."""

    dialect: Dialect
    header: Cells | None
    body: list[Cells]
    faults: int  # Rows that are broken or of another width.
    fit: float  # The share of the others.


def find_dialect(
    lines: Sequence[str],
    is_whole: bool,
    declared: bool,
    settings: ReadSettings,
) -> Dialect | None:
    """None for plain text. A file `declared` a table by its name needs less evidence."""
    hint = _EXCEL_HINT.fullmatch(lines[0]) if lines else None

    def best_trial(separator: str) -> Trial:
        dialect = Dialect(separator, spaced=_is_spaced(lines, separator), skipped_lines=bool(hint))
        trials = [
            _try(lines, dialect._replace(quoting=quoting), is_whole, settings.fields)
            for quoting in _quotings(lines, separator)
        ]
        return min(trials, key=lambda trial: (trial.faults, -len(trial.body)))

    if hint:
        return best_trial(hint[1]).dialect
    trials = [best_trial(mark) for mark in _SEPARATORS if any(mark in line for line in lines)]
    if not declared and not settings.by_line:
        trials = [trial for trial in trials if trial.header]  # The flags say to expect prose.
    if tables := [trial for trial in trials if _is_table(trial, declared)]:
        return max(
            tables,
            key=lambda t: (bool(t.header), t.fit, t.dialect.separator == "\t", t.dialect.width),
        ).dialect
    return best_trial(ONE_COLUMN).dialect if declared else None


def with_best_quoting(dialect: Dialect, lines: Sequence[str], is_whole: bool) -> Dialect:
    """Quotes may be too rare for the first rows to tell, so these lines are many more."""

    def faults(quoting: Quoting) -> tuple[int, int]:
        try:
            rows = list(split_rows(lines, dialect._replace(quoting=quoting), "", not is_whole))
        except FormatError:
            return len(lines), 0
        sound = [row for row in rows if isinstance(row, Cells) and _fits(row, dialect.width)]
        if quoting == "none":
            sound = [row for row in sound if not any(map(_QUOTED.fullmatch, row.values))]
        return len(rows) - len(sound), -len(sound)

    quotings = _quotings(lines, dialect.separator)
    return dialect._replace(quoting=min(quotings, key=faults)) if quotings[1:] else dialect


def _quotings(lines: Sequence[str], separator: str) -> list[Quoting]:
    quotings: list[Quoting] = ["doubled"]
    if any('\\"' in line for line in lines):
        quotings.append("backslash")
    if separator in "\t|" and any('"' in line for line in lines):  # They are rare in text.
        quotings.append("none")
    return quotings


def _try(
    lines: Sequence[str],
    dialect: Dialect,
    is_whole: bool,
    fields: Fields,
) -> Trial:
    try:
        rows = list(islice(split_rows(lines, dialect, "", is_head=not is_whole), SAMPLE_ROWS))
    except FormatError:
        return Trial(dialect._replace(width=1), None, [], len(lines), 0)
    cells = [row for row in rows if isinstance(row, Cells)]
    header = named_header(cells, fields)
    if header and len(header.values) == 1 and dialect.separator != ONE_COLUMN:
        header = None
    start = header.position if header else 0
    body = [row for row in cells if row.position > start]
    width = len(header.values) if header else usual_width(body) if body else 1
    count = sum(row.position > start for row in rows)
    faults = count - sum(_fits(row, width) for row in body)
    dialect = dialect._replace(width=width, header_line=start)
    return Trial(dialect, header, body, faults, 1 - faults / count if count else 1)


def _fits(row: Cells, width: int) -> bool:
    return len(row.values) >= width and not any(row.values[width:])


def _is_spaced(lines: Sequence[str], separator: str) -> bool:
    """Whether a space follows most separators outside quotes, as it does in prose."""
    unquoted = re.sub(r'"[^"]*"?', "_", "\n".join(lines))
    return separator != "\t" and unquoted.count(separator + " ") > 0.6 * unquoted.count(separator)


def _is_table(trial: Trial, declared: bool) -> bool:
    dialect, header, body, _, fit = trial
    if dialect.width < 2:
        return False
    if header and (declared or any(plain_name(name) in ID_NAMES for name in header.values)):
        return True
    # The first row may be a header of unusual names.
    rows = [row for row in body[0 if header else 1 :] if len(row.values) > 1]
    has_numbers = bool(wordless_columns(rows))
    if header:
        terse = all(len(name.split()) <= 3 for name in header.values)
        return fit >= 0.6 and terse and (has_numbers or not dialect.spaced)
    if len(body) < (1 if declared else 3):
        return False
    if len(rows) >= max(0.8 * (len(body) - 1), 1) and has_numbers:
        return fit >= 0.7 or all(is_wordless(row.values[0]) for row in rows)
    if dialect.spaced:
        return False
    if declared:
        return fit >= 0.7
    return fit >= 0.9 and any(_is_labels(rows, i) for i in range(dialect.width))


def _is_labels(rows: Sequence[Cells], index: int) -> bool:
    """Whether every row has a single word here: a label, a handle or an id."""
    return all(re.fullmatch(r"@?\w[\w.-]*", "".join(row.values[index : index + 1])) for row in rows)
