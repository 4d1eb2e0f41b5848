"""From any table's rows of cells to posts: finds the header and the columns."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from statistics import mean
from typing import NamedTuple

from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.columns import (
    COMPOUND,
    OTHER_NAMES,
    USUAL,
    Columns,
    Details,
    Header,
    find_columns,
    has_text_column,
    index_of,
    named,
    plain_name,
    text_rank,
    unclear_text_column,
    unique_names,
)
from beam_pipelines.core.reading.posts import (
    NO_FIELD,
    Fields,
    FormatError,
    Post,
    ReadSettings,
    Reject,
    showable,
)
from beam_pipelines.core.reading.rows import post_of
from beam_pipelines.core.reading.times import Clock

SAMPLE_ROWS = 200
_ROW_CHARACTERS = 5000  # A longer row counts for several in the sample.
_MAX_TITLE_ROWS = 20
_FEWEST_LABELLED_ROWS = 10  # With fewer, a label that comes once is no surprise.
_LABEL_NAMES = {"label", "labels", "class", "category", "target", "sentiment"}
_NO_NUMBER = re.compile(r"(?i)#?n/?a|nan|null|none|[-?]*")
_PLAIN_NAME = re.compile(r"[\w.-]*( \w+)?")
_NUMBER_OR_DATE = re.compile(
    r"[-+]?\d[\d\s.,:/+\-TZeE%]*(?:[AP]M|UTC)?"
    r"|(?:\d\d?[ -]\w{3,9}|\w{3,9} \d\d?,?)[ -]\d{4}[\d\s,:]*(?:[AP]M)?"  # 11 March 2024
    r"|\w{3} \w{3} \d\d [\d:]{8} \S+ \d{4}"  # Twitter's own
)


class Cells(NamedTuple):
    """A row that is not empty."""

    position: int
    values: list[str]


class _Layout(NamedTuple):
    header: Cells | None
    width: int
    columns: Columns
    start: int = 0  # The position of its first row, below any titles.
    wordless: frozenset[int] = frozenset()


def read_table(
    rows: Iterator[Cells | Reject], settings: ReadSettings, clock: Clock, is_grid: bool = False
) -> Iterator[Post | Reject]:
    """In a grid, such as a spreadsheet, a short or long row does not mean that cells slipped."""
    sample, rows = take_sample(rows)
    if cells := [row for row in sample if isinstance(row, Cells)]:
        table = _describe([row for row in cells if _filled(row)] or cells, settings.fields)
        names = _column_names(table.header, table.width) if settings.whole_rows else None
        yield from _posts(chain(sample, rows), table, clock, is_grid, names)
    else:
        yield from (row for row in chain(sample, rows) if isinstance(row, Reject))


def read_table_header(rows: Iterator[Cells | Reject], fields: Fields) -> Header:
    """Returns the columns of a table. The names in `fields` only help to recognize its header."""
    cells = [row for row in take_sample(rows)[0] if isinstance(row, Cells)]
    if not cells:
        return Header()
    sample = [row for row in cells if _filled(row)] or cells
    # With a text column given by number, a row that may as well be a post is not the header.
    header = named_header(sample, fields) or _unnamed_header(sample, replace(fields, text="1"))
    if header:
        wordless = wordless_columns([row for row in sample if row.position > header.position])
        has_text = has_text_column(header.values, wordless, fields.text)
        return Header(tuple(_column_names(header, len(header.values))), has_text)
    width = usual_width(sample)
    numbers = tuple(_column_names(None, width))
    try:
        _describe(sample, replace(fields, keep=()))
    except FormatError:
        first_row = next(row.values for row in sample if len(row.values) == width)
        return Header(numbers, False, tuple(filter(str.isalpha, first_row)))
    return Header(numbers)


def take_sample(
    rows: Iterator[Cells | Reject],
) -> tuple[list[Cells | Reject], Iterator[Cells | Reject]]:
    def weight(row: Cells | Reject) -> int:
        size = sum(map(len, row.values)) if isinstance(row, Cells) else len(row.text)
        return max(size, _ROW_CHARACTERS)

    return streams.take(rows, SAMPLE_ROWS * _ROW_CHARACTERS, weight)


def _describe(sample: Sequence[Cells], fields: Fields) -> _Layout:
    if header := named_header(sample, fields) or _unnamed_header(sample, fields):
        wordless = wordless_columns([row for row in sample if row.position > header.position])
        columns = find_columns(tuple(header.values), wordless, fields)
        above = [row for row in sample if row.position < header.position]
        start = _first_post_above(header, above, columns.text, wordless)
        return _Layout(header, len(header.values), columns, start)
    width, wordless = usual_width(sample), wordless_columns(sample[1:])
    is_titled = _filled(sample[0]) < width and _has_word_over_numbers(sample[0], wordless)
    start, sample = (sample[0].position + 1, sample[1:]) if is_titled else (0, sample)
    first = next(row.values for row in sample if len(row.values) == width)
    if fields.text is not None:
        text = _numbered(first, fields.text, "text_field")
    elif (text := _prose_column(sample, width)) < 0:
        raise unclear_text_column(first)
    time, author = (
        _numbered(first, name, flag) if name and name != NO_FIELD else None
        for name, flag in ((fields.time_column, "time_field"), (fields.author, "author_field"))
    )
    keep = tuple(_numbered(first, name, fields.keep_flag) for name in fields.keep)
    details = Details(keep, time, author)
    columns = Columns(text, details=None if details == Details() else details)
    return _Layout(None, width, columns, start, wordless_columns(sample))


def _first_post_above(
    header: Cells, above: Sequence[Cells], text: int, wordless: frozenset[int]
) -> int:
    """Sorting or joining files moves the header down. Rows like those below it are no titles."""
    for row in above:
        cells = dict(enumerate(map(str.strip, row.values)))
        if wordless:
            numbers = [cells[index] for index in wordless if cells.get(index)]
            is_post = bool(numbers) and all(map(is_wordless, numbers))
        else:
            is_post = len(above) > 2 and _filled(row) >= _filled(header) and cells[0][-1:] != ":"
        if is_post and cells.get(text):
            return row.position
    return header.position


def _posts(
    rows: Iterable[Cells | Reject],
    table: _Layout,
    clock: Clock,
    is_grid: bool,
    names: list[str] | None,
) -> Iterator[Post | Reject]:
    header, width, columns, start, wordless = table
    needed = max((columns.text, *(columns.details.keep if columns.details else ()))) + 1
    for row in rows:
        if row.position < start:
            continue
        if isinstance(row, Reject):
            yield row
            continue
        position, values = row
        if header and (position == header.position or _repeats(values, header.values)):
            continue  # Joined exports have the header at each seam.
        if len(values) != width:
            if not is_grid and (len(values) < needed or any(map(str.strip, values[width:]))):
                detail = (
                    f"a row has {len(values)} cells where the table has {width}; "
                    "text that holds the separator or a line break needs double quotes"
                )
                yield Reject(position, "unreadable", " | ".join(values), detail)
                continue
            values = values + [""] * (width - len(values))
        if wordless and _is_late_header(values, columns.text, wordless):
            continue
        post = post_of(position, values, columns, clock)
        yield post._replace(record=dict(zip(names, values, strict=False))) if names else post


def _column_names(header: Cells | None, width: int) -> list[str]:
    given = enumerate(header.values if header else [""] * width, 1)
    return unique_names([showable(name) if name.strip() else str(number) for number, name in given])


def _is_late_header(values: Sequence[str], text: int, wordless: frozenset[int]) -> bool:
    is_name = len(values[text]) < 12 and text_rank(values[text]) is not None
    return is_name and not any(is_wordless(values[index]) for index in wordless)


def named_header(sample: Sequence[Cells], fields: Fields) -> Cells | None:
    """The row that names a text column, or a column that was asked for, below any titles."""
    wanted = [name for name in (fields.text, *fields.keep) if name and not name.isdecimal()]
    usual = Counter(_filled(row) for row in sample).most_common(1)[0][0] if sample else 0
    header = None
    for index, row in enumerate(sample):
        if index >= _MAX_TITLE_ROWS and (header or not _has_usual_name(row)):
            continue
        short = [value if len(value) <= 200 else "" for value in row.values]
        ranks = {i: rank for i, name in enumerate(short) if (rank := text_rank(name)) is not None}
        ranks |= {i: USUAL for name in wanted for i in named(short, name)}
        if not ranks:
            continue
        below = [other for other in sample[index + 1 :] if not _repeats(other.values, row.values)]
        # A value that comes again below is a label, such as `tweet` in a column of kinds.
        ranks = {i: rank for i, rank in ranks.items() if _column(below, i).count(short[i]) < 2}
        if not ranks or _filled(row) * 2 < usual or (header and _filled(row) < _filled(header)):
            continue
        if header and _repeats(row.values, header.values):
            break
        # A compound, such as `first tweet`, is as likely to be a post as a name.
        surely = min(ranks.values()) <= USUAL
        if not surely and any(map(is_wordless, row.values)):
            continue
        if not surely and not wordless_columns(below) and any(" " in short[i] for i in ranks):
            continue
        if index == 0 and below and _are_title_and_header(row, below[0], below[1:]):
            continue
        is_second = index == 1 and min(ranks.values()) < COMPOUND
        is_second = is_second and _are_title_and_header(sample[0], row, below)
        if index == 0 or is_second or _is_below_titles(row, sample[:index], surely, header):
            header = row
    return header


def _is_below_titles(row: Cells, above: Sequence[Cells], surely: bool, rival: Cells | None) -> bool:
    if any(map(is_wordless, row.values)):
        return False
    if all(_filled(title) < _filled(row) for title in above):
        return True
    after_gap = above[-1].position + 1 < row.position
    if rival and _filled(rival) == _filled(row):  # Such as the title `Tweets` above `text`.
        return surely and after_gap and len(above) == 1
    return surely and (_has_usual_name(row) or after_gap or _filled(row) == len(above) == 1)


def _has_usual_name(row: Cells) -> bool:
    return any(len(value) < 30 and plain_name(value) in OTHER_NAMES for value in row.values)


def _unnamed_header(sample: Sequence[Cells], fields: Fields) -> Cells | None:
    """The first full row, or the one below a title, if it is names of no usual kind.

    A row that may as well be a post is not taken, since that would lose it.
    """
    rows = [row for row in sample if _filled(row) > 1]
    if len(rows) < 2:
        return None
    first, second, *rest = rows
    names, body = [value.strip() for value in first.values], rows[1:]
    if [name for name in names if name] == [str(n) for n in range(_filled(first))]:
        return first  # What pandas writes for columns without names.
    if _are_title_and_header(first, second, rest):
        return second
    if any(is_wordless(name) or len(name) > 60 for name in names):
        return None
    if all(_column([row], len(names) - (not names[-1])) for row in body):
        return None  # It stops short of the last column, as a title does.
    if _has_word_over_numbers(first, wordless_columns(body)):
        return first
    wordy = any(_mean_words(_column(body, i)) >= 3 for i in range(len(names)))
    if _comes_again(first, body) or not wordy or not _are_plain_names(first):
        return None
    # Taking single words for names only leads to the question which column is meant.
    asks = fields.text is None and all(x.isalpha() and text_rank(x) is None for x in names)
    return first if asks or _is_unlike_data(first, body) else None


def _are_title_and_header(title: Cells, header: Cells, below: Sequence[Cells]) -> bool:
    """A title may be as wide as its table. Names seldom hold spaces, figures or a colon."""
    if not _are_plain_names(header) or _comes_again(title, below):
        return False
    if not _is_unlike_data(header, below):
        return False
    if lead := _known_names(header) - _known_names(title):
        return lead > 0
    has_prose = any(re.search(r"[\s\d:]", value.strip()) for value in title.values)
    return has_prose or _filled(title) < _filled(header)


def _comes_again(row: Cells, below: Sequence[Cells]) -> bool:
    return any(value in _column(below, index) for index, value in enumerate(row.values))


def _known_names(row: Cells) -> int:
    names = [value for value in row.values if len(value) < 30]
    others = (plain_name(name) in OTHER_NAMES or plain_name(name) in _LABEL_NAMES for name in names)
    return sum(others) + any(text_rank(name) not in (None, COMPOUND) for name in names)


def _are_plain_names(row: Cells) -> bool:
    names = [value.strip() for value in row.values]
    return all(len(x) <= 60 and _PLAIN_NAME.fullmatch(x) and not is_wordless(x) for x in names)


def _is_unlike_data(row: Cells, below: Sequence[Cells]) -> bool:
    """Whether it has a word over numbers, a usual name, or a label that no other row has."""
    if not below or any(map(is_wordless, row.values)):
        return False
    most_words = max(_mean_words(_column(below, index)) for index in range(len(row.values)))
    is_in_one_case = len({value.strip()[:1].isupper() for value in row.values}) == 1
    for index, value in enumerate(row.values):
        column, name = _column(below, index), plain_name(value)
        is_labels = len(column) >= max(_FEWEST_LABELLED_ROWS, 3 * len(set(column)))
        is_labels = is_labels and is_in_one_case and _mean_words(column) < most_words
        is_known = name in OTHER_NAMES or name in _LABEL_NAMES
        if name and value not in column and (is_known or is_labels):
            return True
    return _has_word_over_numbers(row, wordless_columns(below))


def _has_word_over_numbers(row: Cells, wordless: frozenset[int]) -> bool:
    cells = (value.strip() for index, value in enumerate(row.values) if index in wordless)
    return any(not (is_wordless(cell) or _NO_NUMBER.fullmatch(cell)) for cell in cells)


def _prose_column(sample: Sequence[Cells], width: int) -> int:
    """The one column that is clearly the wordiest, else -1."""
    wordless = wordless_columns(sample)
    words = {i: _mean_words(_column(sample, i)) for i in range(width) if i not in wordless}
    ranked = sorted((i for i in words if words[i]), key=words.__getitem__, reverse=True)
    if len(ranked) < 2:
        return ranked[0] if ranked else 0 if width == 1 else -1
    most, second = words[ranked[0]], words[ranked[1]]
    return ranked[0] if most >= 3 * second or (second == 1 and most >= 1.5) else -1


def _numbered(first_row: Sequence[str], field: str, flag: str) -> int:
    if field.isdecimal() and len(field) < 9 and 1 <= int(field) <= len(first_row):
        return int(field) - 1
    return index_of(first_row, field, flag)


def usual_width(sample: Sequence[Cells]) -> int:
    counts = Counter(len(row.values) for row in sample)
    return max(counts, key=lambda width: (counts[width], width))


def wordless_columns(sample: Sequence[Cells]) -> frozenset[int]:
    """The columns that hold numbers or dates, but for a rare exception."""
    columns = (_column(sample, i) for i in range(usual_width(sample) if sample else 0))
    return frozenset(
        i
        for i, values in enumerate(columns)
        if values and sum(map(is_wordless, values)) >= 0.9 * len(values)
    )


def is_wordless(value: str) -> bool:
    return len(value) < 60 and bool(_NUMBER_OR_DATE.fullmatch(value.strip()))


def _column(sample: Sequence[Cells], index: int) -> list[str]:
    return [row.values[index] for row in sample if row.values[index:] and row.values[index].strip()]


def _mean_words(values: Sequence[str]) -> float:
    return mean(len(value[:1000].split()) for value in values) if values else 0


def _filled(row: Cells) -> int:
    return sum(1 for value in row.values if value.strip())


def _repeats(values: list[str], header: list[str]) -> bool:
    return values[-1] == header[-1] and [values[0].strip('\ufeff"'), *values[1:]] == header
