"""Checks the text column that a name suggests against what the first rows hold.

Exports have columns such as `Image Text` or `Content`, which are mostly empty or hold a kind of
post, beside posts under a name that no list could foresee.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Any

from beam_pipelines.core.reading.columns import (
    USUAL,
    Columns,
    find_columns,
    plain_name,
    text_rank,
    unclear_text_column,
)
from beam_pipelines.core.reading.posts import NO_FIELD, Fields, FormatError

_MIN_POSTS = 5  # Fewer rows show nothing clearly.
_CLEAR_LEAD = 3  # So many times as many posts are clearly more.
# It has three words, or eight letters of a script that has no spaces. JSON is not prose.
_PROSE = re.compile(
    r"(?!\s*[\[{]\s*[\"'{])(?:(?:[\W\d_]*+[^\W\d_]\S*+\s){2}[\W\d_]*+[^\W\d_]"
    r"|(?:[^\u0e00-\u0eff\u3040-\u9fff]*+.){8})"
)
# Columns whose names start like this describe an account, a place or a time.
_NOT_POSTS = ("user", "author", "account", "profile", "bio", "page", "owner", "name", "place")
_NOT_POSTS_ENDINGS = ("location", "date", "time", "createdat", "name", "tags", "source")


def is_prose(cell: object) -> bool:
    return isinstance(cell, str) and bool(_PROSE.match(cell[:300]))


def columns_of_posts(
    names: tuple[str, ...], wordless: frozenset[int], fields: Fields, rows: Sequence[Sequence[Any]]
) -> Columns:
    """Returns what `find_columns` does, unless another column clearly holds the posts in `rows`.

    That column then takes the place of one with a rare name. Beside a usual name such as `text`,
    or if there are several, the user must choose.
    """
    columns = find_columns(names, wordless, fields)
    metadata = columns.metadata
    if fields.text is not None or columns.is_own or (metadata and metadata.reddit):
        return columns

    def cells(index: int | None) -> list[Any]:
        return [row[index] for row in rows if index is not None and index < len(row)]

    named = count_posts(cells(columns.text) + cells(columns.short_text))
    needed = max(_MIN_POSTS, _CLEAR_LEAD * named, len(rows) / 2)
    if needed > len(rows):
        return columns
    labels = metadata.keep if metadata and fields.are_labels else ()
    rivals = [
        index
        for index, name in enumerate(map(plain_name, names))
        if index not in labels
        and not (name.startswith(_NOT_POSTS) or name.endswith(_NOT_POSTS_ENDINGS))
        and len({*filter(is_prose, cells(index))}) >= needed
    ]
    if not rivals:
        return columns
    if len(rivals) > 1 or text_rank(names[columns.text]) in range(USUAL + 1):
        raise unclear_text_column(names)
    return find_columns(names, wordless, replace(fields, text=names[rivals[0]]))


def count_posts(cells: Iterable[object]) -> int:
    """Counts the cells that may be posts. A word that comes again, or a bare link, is none."""
    texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    short = [*filterfalse(is_prose, texts)]
    words = {text for text in short if not re.fullmatch(r"http\S+", text)}
    return len(texts) - len(short) + len(words)


def has_text_column(
    names: Sequence[str], wordless: frozenset[int], text: str | None, rows: Sequence[Sequence[Any]]
) -> bool:
    """True if `text` names one of these columns, or if it is None and one is found."""
    try:
        columns_of_posts(tuple(names), wordless, Fields(text, NO_FIELD, NO_FIELD), rows)
    except FormatError:
        return False
    return True
