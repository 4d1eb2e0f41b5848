"""Turns the rows of a CSV file or of a sheet into posts, once it has found their header.

People's tables have titles above the header, a header that repeats or has been sorted down, or none
at all. The header is looked for in a sample of the first rows: first by the name of a text column
(`find_named_header`), and then by being unlike the rows below it (`_find_unnamed_header`).
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from statistics import mean
from typing import NamedTuple

from beam_pipelines.core.reading import streams
from beam_pipelines.core.reading.columns import (
    COMPOUND,
    ID_NAMES,
    METADATA_NAMES,
    USUAL,
    Columns,
    Header,
    MetadataColumns,
    index_of,
    indexes_named,
    is_own_table,
    plain_name,
    text_rank,
    unclear_text_column,
    unique_names,
)
from beam_pipelines.core.reading.formats.rows import row_to_post
from beam_pipelines.core.reading.posts import (
    NO_FIELD,
    Fields,
    FormatError,
    Post,
    ReadSettings,
    Reject,
    replace_undecodable,
)
from beam_pipelines.core.reading.prose import columns_of_posts, has_text_column, is_prose
from beam_pipelines.core.reading.spreadsheets import are_guarded, unguarded
from beam_pipelines.core.reading.times import TimeReader

SAMPLE_ROWS = 200
_CHARACTERS_PER_SAMPLE_ROW = 5000  # A longer row counts for several in the sample.
_MAX_TITLE_ROWS = 20
_MIN_LABELLED_ROWS = 10  # With fewer, a label that comes once is no surprise.
_LABEL_NAMES = {"label", "labels", "class", "category", "target", "sentiment"}
_MISSING_NUMBER = re.compile(r"(?i)#?n/?a|nan|null|none|[-?]*")
_PLAIN_NAME = re.compile(r"[\w.-]*( \w+)?")
_NUMBER_OR_DATE = re.compile(
    r"[-+]?\d[\d\s.,:/+\-TZeE%]*(?:[AP]M|UTC)?"
    r"|(?:\d\d?[ -]\w{3,9}|\w{3,9} \d\d?,?)[ -]\d{4}[\d\s,:]*(?:[AP]M)?"  # 11 March 2024
    r"|\w{3} \w{3} \d\d [\d:]{8} \S+ \d{4}"  # Twitter's own format
)


class Cells(NamedTuple):
    """A row of a table that is not empty."""

    position: int
    values: list[str]


class _Layout(NamedTuple):
    """What the sample says about a whole table."""

    header: Cells | None
    width: int
    columns: Columns
    start: int = 0  # The position of the table's first row, below any titles.
    wordless: frozenset[int] = frozenset()


def read_table_rows(
    rows: Iterator[Cells | Reject], settings: ReadSettings, clock: TimeReader, is_grid: bool = False
) -> Iterator[Post | Reject]:
    """Yields the record of each row.

    In a grid, such as a spreadsheet, a short or a long row does not mean that cells have slipped.
    """
    sample, rows = take_sample(rows)
    cells = [row for row in sample if isinstance(row, Cells)]
    if cells:
        filled_rows = [row for row in cells if _count_filled(row)]
        layout = _find_layout(filled_rows or cells, settings.fields)
        names, rows = _column_names(layout.header, layout.width), chain(sample, rows)
        if settings.on_columns:
            settings.on_columns(names, layout.columns)
        if layout.columns.is_own or are_guarded([cell for row in cells for cell in row.values]):
            rows = map(_without_guards, rows)
        yield from _rows_to_posts(
            rows, layout, clock, is_grid, names if settings.whole_rows else None
        )
    else:
        yield from (row for row in chain(sample, rows) if isinstance(row, Reject))


def _without_guards(row: Cells | Reject) -> Cells | Reject:
    return Cells(row.position, [*map(unguarded, row.values)]) if isinstance(row, Cells) else row


def read_table_header(rows: Iterator[Cells | Reject], fields: Fields) -> Header:
    """Returns the columns of a table. The names in `fields` only help to recognize its header."""
    cells = [row for row in take_sample(rows)[0] if isinstance(row, Cells)]
    if not cells:
        return Header()
    sample = [row for row in cells if _count_filled(row)] or cells
    # With a text column given by number, a row that may as well be a post is not the header.
    by_number = replace(fields, text="1")
    header = find_named_header(sample, fields) or _find_unnamed_header(sample, by_number)
    if header:
        wordless = wordless_columns([row for row in sample if row.position > header.position])
        body = [row.values for row in sample if row.position > header.position]
        has_text = has_text_column(header.values, wordless, fields.text, body)
        names = _column_names(header, len(header.values))
        rows_from_header = [row for row in sample if row.position >= header.position]
        return Header(_without_empty_end(names, rows_from_header), has_text)
    width = usual_width(sample)
    numbers = _without_empty_end(_column_names(None, width), sample)
    try:
        _find_layout(sample, replace(fields, keep=()))
    except FormatError:
        first_row = next(row.values for row in sample if len(row.values) == width)
        return Header(numbers, False, tuple(filter(str.isalpha, first_row)))
    return Header(numbers)


def _without_empty_end(names: list[str], sample: Sequence[Cells]) -> tuple[str, ...]:
    """Drops the empty columns that come from separators at the end of each line."""
    width = len(names)
    while width > 1 and not _filled_cells(sample, width - 1):
        width -= 1
    return tuple(names[:width])


def take_sample(
    rows: Iterator[Cells | Reject],
) -> tuple[list[Cells | Reject], Iterator[Cells | Reject]]:
    """Returns the first rows, by which the layout is found, and an iterator of the rest."""

    def weight(row: Cells | Reject) -> int:
        size = sum(map(len, row.values)) if isinstance(row, Cells) else len(row.text)
        return max(size, _CHARACTERS_PER_SAMPLE_ROW)

    sample, rows = streams.take(rows, SAMPLE_ROWS * _CHARACTERS_PER_SAMPLE_ROW, weight)
    sample[1:_MAX_TITLE_ROWS] = [
        row for above, row in pairwise(sample[:_MAX_TITLE_ROWS]) if not _is_qualtrics(row, above)
    ]
    return sample, rows


def _is_qualtrics(row: Cells | Reject, above: Cells | Reject) -> bool:
    """True for the two rows that Qualtrics adds below its names: the questions, and their ids."""
    if isinstance(row, Reject) or isinstance(above, Reject):
        return False
    # Its own columns come first, and it spells their names out again.
    pairs = zip(row.values[:10], above.values, strict=False)
    return any(cell.startswith('{"ImportId"') for cell in row.values) or any(
        plain_name(cell) in ("startdate", "responseid") and plain_name(cell) == plain_name(name)
        for cell, name in pairs
    )


def _find_layout(sample: Sequence[Cells], fields: Fields) -> _Layout:
    if header := find_named_header(sample, fields) or _find_unnamed_header(sample, fields):
        wordless = wordless_columns([row for row in sample if row.position > header.position])
        body = [row.values for row in sample if row.position > header.position]
        columns = columns_of_posts(tuple(header.values), wordless, fields, body)
        above = [row for row in sample if row.position < header.position]
        start = _first_post_above(header, above, columns.text, wordless)
        return _Layout(header, len(header.values), columns, start)
    width, wordless = usual_width(sample), wordless_columns(sample[1:])
    start = 0
    is_titled = _count_filled(sample[0]) < width and _has_word_over_numbers(sample[0], wordless)
    if is_titled:
        start, sample = sample[0].position + 1, sample[1:]
    first = next(row.values for row in sample if len(row.values) == width)
    if fields.text is None:
        text = _prose_column(sample, width)
    else:
        text = _index_without_header(first, fields.text, "text_field")
    if text is None:
        raise unclear_text_column(first)
    time, author = (
        _index_without_header(first, name, flag) if name and name != NO_FIELD else None
        for name, flag in ((fields.time_column, "time_field"), (fields.author, "author_field"))
    )
    keep = tuple(_index_without_header(first, name, fields.keep_flag) for name in fields.keep)
    metadata = MetadataColumns(keep, time, author)
    columns = Columns(text, metadata=None if metadata == MetadataColumns() else metadata)
    return _Layout(None, width, columns, start, wordless_columns(sample))


def _first_post_above(
    header: Cells, above: Sequence[Cells], text: int, wordless: frozenset[int]
) -> int:
    """Returns the position at which the posts start, which may be above the header.

    Sorting or joining files moves the header down. A row above it that is like those below it is no
    title.
    """
    for row in above:
        cells = dict(enumerate(map(str.strip, row.values)))
        if wordless:
            numbers = [cells[index] for index in wordless if cells.get(index)]
            is_post = bool(numbers) and all(map(is_wordless, numbers))
        else:
            is_post = (
                len(above) > 2
                and _count_filled(row) >= _count_filled(header)
                and not cells[0].endswith(":")
            )
        if is_post and cells.get(text):
            return row.position
    return header.position


def _rows_to_posts(
    rows: Iterable[Cells | Reject],
    layout: _Layout,
    clock: TimeReader,
    is_grid: bool,
    names: list[str] | None,
) -> Iterator[Post | Reject]:
    header, width, columns, start, wordless = layout
    kept = columns.metadata.keep if columns.metadata else ()
    needed = max((columns.text, *kept)) + 1  # A row may stop short, but not before these columns.
    # A broken row cannot show that it is one of the public ones.
    hides_broken_rows = bool(columns.metadata and columns.metadata.may_be_private)
    for row in rows:
        if row.position < start:
            continue
        if isinstance(row, Reject):
            yield row._replace(text="") if hides_broken_rows else row
            continue
        position, values = row
        if header and (position == header.position or _repeats_header(values, header.values)):
            continue  # Joined exports have the header at each seam.
        if len(values) != width:
            if not is_grid and (len(values) < needed or any(map(str.strip, values[width:]))):
                detail = (
                    f"a row has {len(values)} cells where the table has {width}; "
                    "text that holds the separator or a line break needs double quotes"
                )
                raw = "" if hides_broken_rows else " | ".join(values)
                yield Reject(position, "unreadable", raw, detail)
                continue
            values = values + [""] * (width - len(values))
        if wordless and _is_late_header(values, columns.text, wordless):
            continue
        post = row_to_post(position, values, columns, clock)
        yield post._replace(record=dict(zip(names, values, strict=False))) if names else post


def _column_names(header: Cells | None, width: int) -> list[str]:
    """Returns a unique name for each column. One without a name has its number, from 1."""
    given = enumerate(header.values if header else [""] * width, 1)
    return unique_names(
        [unguarded(replace_undecodable(name)) if name.strip() else str(n) for n, name in given]
    )


def _is_late_header(values: Sequence[str], text: int, wordless: frozenset[int]) -> bool:
    """True for a header among the rows of a table that does not start with one."""
    is_name = len(values[text]) < 12 and text_rank(values[text]) is not None
    return is_name and not any(is_wordless(values[index]) for index in wordless)


def find_named_header(sample: Sequence[Cells], fields: Fields) -> Cells | None:
    """Returns the row that names a text column, or one in `fields`, below any titles."""
    if sample and is_own_table(tuple(sample[0].values)):
        return sample[0]
    wanted = [name for name in (fields.text, *fields.keep) if name and not name.isdecimal()]
    usual_filled = Counter(map(_count_filled, sample)).most_common(1)[0][0] if sample else 0
    header = None
    for index, row in enumerate(sample):
        if index >= _MAX_TITLE_ROWS and (header or not _has_metadata_name(row)):
            continue
        names = [value if len(value) <= 200 else "" for value in row.values]
        ranks = {i: rank for i, name in enumerate(names) if (rank := text_rank(name)) is not None}
        ranks |= {i: USUAL for name in wanted for i in indexes_named(names, name)}
        if not ranks:
            continue
        below = [
            other for other in sample[index + 1 :] if not _repeats_header(other.values, row.values)
        ]
        # A value that comes again below is a label, such as `tweet` in a column of kinds.
        ranks = {
            i: rank for i, rank in ranks.items() if _filled_cells(below, i).count(names[i]) < 2
        }
        if (
            not ranks
            or _count_filled(row) * 2 < usual_filled
            or (header and _count_filled(row) < _count_filled(header))
        ):
            continue
        if header and _repeats_header(row.values, header.values):
            break
        # A compound, such as `first tweet`, is as likely to be a post as a name.
        is_usual_name = min(ranks.values()) <= USUAL
        if not is_usual_name and any(map(is_wordless, row.values)):
            continue
        if (
            not is_usual_name
            and not _has_metadata_name(row)
            and not wordless_columns(below)
            and any(" " in names[i] for i in ranks)
        ):
            continue
        if index == 0 and below and _are_title_and_header(row, below[0], below[1:]):
            continue
        is_second = (
            index == 1
            and min(ranks.values()) < COMPOUND
            and _are_title_and_header(sample[0], row, below)
        )
        if index == 0 or is_second or _is_below_titles(row, sample[:index], is_usual_name, header):
            header = row
    return header and _with_row_names(header, sample)


def _with_row_names(header: Cells, sample: Sequence[Cells]) -> Cells:
    """Adds a blank name to a header that is one cell short, since R does not name its row names.

    A cell too many may also be at the end of each row, so the posts must be where the shift says.
    """
    width = len(header.values)
    body = [row.values for row in sample if row.position > header.position]
    longer = [values for values in body if len(values) == width + 1]
    if len(longer) <= 0.9 * len(body) or len({values[0] for values in longer}) < len(longer) / 2:
        return header
    texts = [index for index, name in enumerate(header.values) if text_rank(name) is not None]
    in_place, shifted = (
        sum(is_prose(values[index + shift]) for values in longer for index in texts)
        for shift in (0, 1)
    )
    # The row names are nearly always the rows' numbers.
    is_numbered = all(values[0].isdecimal() for values in longer)
    if any(values[-1] for values in longer):
        is_shifted = shifted > in_place or (shifted == in_place and is_numbered and len(longer) > 2)
    else:
        # Either the last column is empty, or each row ends in a separator. In that case the numbers
        # are the table's own ids, or many posts stand under the text's name.
        are_ids = plain_name(header.values[0]) in ID_NAMES and not is_wordless(longer[0][1])
        has_posts_in_place = 4 * in_place >= len(longer)
        is_shifted = shifted > in_place or (is_numbered and not (are_ids or has_posts_in_place))
    return Cells(header.position, ["", *header.values]) if is_shifted else header


def _is_below_titles(
    row: Cells, above: Sequence[Cells], is_usual_name: bool, earlier_header: Cells | None
) -> bool:
    """True if a row with a text column's name is the header, and those above are titles."""
    if any(map(is_wordless, row.values)):
        return False
    # pandas writes `Unnamed: 2` in the empty cells of a title that it took for the header.
    titles = (
        [cell for cell in title.values if not cell.startswith("Unnamed: ")] for title in above
    )
    if all(_count_filled(Cells(0, cells)) < _count_filled(row) for cells in titles):
        return True
    after_gap = above[-1].position + 1 < row.position
    if earlier_header and _count_filled(earlier_header) == _count_filled(row):
        # The earlier one may be a title, such as `Tweets` above `text`.
        return is_usual_name and after_gap and len(above) == 1
    is_alone = _count_filled(row) == len(above) == 1
    return _has_metadata_name(row) or (is_usual_name and (after_gap or is_alone))


def _has_metadata_name(row: Cells) -> bool:
    return any(len(value) < 30 and plain_name(value) in METADATA_NAMES for value in row.values)


def _find_unnamed_header(sample: Sequence[Cells], fields: Fields) -> Cells | None:
    """Returns the first full row, or the one below a title, if it has unusual names.

    A row that may as well be a post is not taken for the header, since that would lose it.
    """
    rows = [row for row in sample if _count_filled(row) > 1]
    if len(rows) < 2:
        return None
    first, second, *rest = rows
    names, body = [value.strip() for value in first.values], rows[1:]
    if [name for name in names if name] == [str(n) for n in range(_count_filled(first))]:
        return first  # pandas numbers the columns that have no names.
    if _are_title_and_header(first, second, rest):
        return second
    if any(is_wordless(name) or len(name) > 60 for name in names):
        return None
    after_names = len(names) if names[-1] else len(names) - 1
    if all(_filled_cells([row], after_names) for row in body):
        return None  # It stops short of the last column, as a title does.
    if _has_word_over_numbers(first, wordless_columns(body)):
        return first
    has_prose = any(_mean_words(_filled_cells(body, i)) >= 3 for i in range(len(names)))
    if _has_value_that_recurs(first, body) or not has_prose or not _are_plain_names(first):
        return None
    # Taking single words for names only leads to the question which column is meant.
    leads_to_question = fields.text is None and all(
        name.isalpha() and text_rank(name) is None for name in names
    )
    return first if leads_to_question or _is_unlike_data(first, body) else None


def _are_title_and_header(title: Cells, header: Cells, below: Sequence[Cells]) -> bool:
    """True if two rows are a title and the header below it.

    A title may be as wide as its table, but names seldom hold spaces, figures or a colon.
    """
    if not _are_plain_names(header) or _has_value_that_recurs(title, below):
        return False
    if not _is_unlike_data(header, below):
        return False
    if _count_known_names(header) != _count_known_names(title):
        return _count_known_names(header) > _count_known_names(title)
    has_prose = any(re.search(r"[\s\d:]", value.strip()) for value in title.values)
    return has_prose or _count_filled(title) < _count_filled(header)


def _has_value_that_recurs(row: Cells, below: Sequence[Cells]) -> bool:
    """True if one of the row's cells comes again below it, as a name would not."""
    return any(value in _filled_cells(below, index) for index, value in enumerate(row.values))


def _count_known_names(row: Cells) -> int:
    names = [value for value in row.values if len(value) < 30]
    others = (
        plain_name(name) in METADATA_NAMES or plain_name(name) in _LABEL_NAMES for name in names
    )
    return sum(others) + any(text_rank(name) not in (None, COMPOUND) for name in names)


def _are_plain_names(row: Cells) -> bool:
    names = [value.strip() for value in row.values]
    return all(
        len(name) <= 60 and _PLAIN_NAME.fullmatch(name) and not is_wordless(name) for name in names
    )


def _is_unlike_data(row: Cells, below: Sequence[Cells]) -> bool:
    """True if a row has a word over numbers, a usual name, or a label no other row has."""
    if not below or any(map(is_wordless, row.values)):
        return False
    most_words = max(_mean_words(_filled_cells(below, index)) for index in range(len(row.values)))
    is_in_one_case = len({value.strip()[:1].isupper() for value in row.values}) == 1
    for index, value in enumerate(row.values):
        column, name = _filled_cells(below, index), plain_name(value)
        is_labels = len(column) >= max(_MIN_LABELLED_ROWS, 3 * len(set(column)))
        is_labels = is_labels and is_in_one_case and _mean_words(column) < most_words
        is_known = name in METADATA_NAMES or name in _LABEL_NAMES
        if name and value not in column and (is_known or is_labels):
            return True
    return _has_word_over_numbers(row, wordless_columns(below))


def _has_word_over_numbers(row: Cells, wordless: frozenset[int]) -> bool:
    """True if the row has a word in a column that otherwise holds numbers."""
    cells = (value.strip() for index, value in enumerate(row.values) if index in wordless)
    return any(not (is_wordless(cell) or _MISSING_NUMBER.fullmatch(cell)) for cell in cells)


def _prose_column(sample: Sequence[Cells], width: int) -> int | None:
    """Returns the one column that clearly has the most words in its cells, or None."""
    wordless = wordless_columns(sample)
    words = {i: _mean_words(_filled_cells(sample, i)) for i in range(width) if i not in wordless}
    ranked = sorted((i for i in words if words[i]), key=words.__getitem__, reverse=True)
    if not ranked:
        return 0 if width == 1 else None
    if len(ranked) == 1:
        return ranked[0]
    most, second = words[ranked[0]], words[ranked[1]]
    return ranked[0] if most >= 3 * second or (second == 1 and most >= 1.5) else None


def _index_without_header(first_row: Sequence[str], field: str, flag: str) -> int:
    """Returns the index of the column that a flag names, preferring its number."""
    if field.isdecimal() and len(field) < 9 and 1 <= int(field) <= len(first_row):
        return int(field) - 1
    return index_of(first_row, field, flag)


def usual_width(sample: Sequence[Cells]) -> int:
    """Returns the commonest number of cells in a row."""
    counts = Counter(len(row.values) for row in sample)
    return max(counts, key=lambda width: (counts[width], width))


def wordless_columns(sample: Sequence[Cells]) -> frozenset[int]:
    """Returns the columns that hold numbers or dates, but for a rare exception."""
    columns = (_filled_cells(sample, i) for i in range(usual_width(sample) if sample else 0))
    return frozenset(
        i
        for i, values in enumerate(columns)
        if values and sum(map(is_wordless, values)) >= 0.9 * len(values)
    )


def is_wordless(value: str) -> bool:
    """True if a cell is a number or a date."""
    return len(value) < 60 and bool(_NUMBER_OR_DATE.fullmatch(value.strip()))


def _filled_cells(sample: Sequence[Cells], index: int) -> list[str]:
    """Returns the cells of one column that are not blank."""
    cells = (row.values[index] for row in sample if index < len(row.values))
    return [cell for cell in cells if cell.strip()]


def _mean_words(values: Sequence[str]) -> float:
    return mean(len(value[:1000].split()) for value in values) if values else 0


def _count_filled(row: Cells) -> int:
    return sum(1 for value in row.values if value.strip())


def _repeats_header(values: list[str], header: list[str]) -> bool:
    """True if a row is the header again, perhaps after a byte-order mark."""
    if values[-1] != header[-1]:
        return False
    names = [values[0].strip('\ufeff"'), *values[1:]]
    return header in (names, ["", *names])  # See `_with_row_names`.
