"""Reads a list of post ids or of authors: one on each line, or a column of a table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from beam_pipelines.core.reading.cells import unwrapped_id
from beam_pipelines.core.reading.columns import (
    AUTHOR_LIST_NAMES,
    ID_LIST_NAMES,
    added_columns,
    plain_name,
)
from beam_pipelines.core.reading.open_table import Table, open_table
from beam_pipelines.core.reading.posts import NO_FIELD, Fields, InputError, ReadSettings
from beam_pipelines.errors import UserError

_X = r"(?:https?://)?(?:\w+\.)?(?:twitter|x)\.com"
_BLUESKY = r"(?:https?://)?bsky\.app/profile/([^/?#]+)"
_END = r"/?(?:[?#].*)?"
# People paste links, and each stands for what a payload calls that post or account.
_POST_LINKS = {
    rf"{_X}/(?:\w+|i/web)/status/(\d+).*": r"\1",
    rf"{_BLUESKY}/post/([\w.:~-]+){_END}": r"at://\1/app.bsky.feed.post/\2",
}
_ACCOUNT_LINKS = {
    rf"{_X}/(\w+){_END}": r"\1",
    rf"{_BLUESKY}{_END}": r"\1",
    rf"(?:https?://(?:\w+\.)?reddit\.com)?/?u(?:ser)?/([\w-]+){_END}": r"\1",
}
# A separator means several names on one line, except in an id such as `a,b.txt:3` or
# `a,b.csv#7`, which starts with a file's name.
_SEPARATOR = re.compile(r"[,;\t](?!.*:\d+$|[^#]*\.\w+(?:~\d+)?#[^,;\t]+$)")
_ROUNDED = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d+")


def read_ids(path: str) -> list[str]:
    names = _read_list(path, "--ids", ID_LIST_NAMES, "id")
    return [_from_link(name, _POST_LINKS) for name in names]


def read_authors(path: str) -> list[str]:
    names = _read_list(path, "--authors", AUTHOR_LIST_NAMES, "author")
    return [_from_link(name, _ACCOUNT_LINKS) for name in names]


def _from_link(name: str, links: Mapping[str, str]) -> str:
    """Returns the id or the handle that a link leads to. Any other name stays as it is."""
    if "/" in name:
        for pattern, template in links.items():
            if match := re.fullmatch(pattern, name):
                return match.expand(template)
    return name


def _read_list(path: str, flag: str, usual_columns: Sequence[str], example: str) -> list[str]:
    """Returns the names in every file at `path`.

    A name that is passed over would leave a post in the dataset, so any doubt is an error.
    """
    table = open_table(path, ReadSettings(Fields(None, NO_FIELD, NO_FIELD)), flag=flag)
    all_names = []
    for file in table.files:  # Each may have a column of another name.
        label = path if len(table.files) == 1 else file.display_path
        names = _names_in(replace(table, files=(file,)), usual_columns, label)
        if not names or any(_SEPARATOR.search(name) and not _ROUNDED.match(name) for name in names):
            raise UserError(
                f"{label} must hold one {example} a line, or a column called {example}."
            )
        if rounded := next(filter(_ROUNDED.fullmatch, names), None):
            raise UserError(
                f"{label}: a spreadsheet has rounded {rounded}. Export the column again, as text."
            )
        all_names += names
    return all_names


def _names_in(table: Table, usual_columns: Sequence[str], label: str) -> list[str]:
    """Returns the cells of the first usual column that has any, else those of the only column."""
    try:
        header = table.header(*usual_columns)
    except InputError:
        return []
    _, added_id = added_columns(header.names)
    if added_id is not None and usual_columns == ID_LIST_NAMES:  # It is a labelled table.
        return _column(table, header.names[added_id], label)
    columns = (_column(table, name, label) for name in usual_columns if header.has(name))
    names = next(filter(None, columns), [])
    if not names and not (header.has("2") and _column(table, "2", label)):
        names = _column(table, "1", label)  # Plain text gives its lines, whatever the column.
    if names and plain_name(names[0]) in usual_columns:  # It heads a list that is read as text.
        del names[0]
    return names


def _column(table: Table, name: str, label: str) -> list[str]:
    """Returns the cells of a column that are filled in, or none if it cannot be read."""
    try:
        rows = list(table.with_text_column(name).rows(check=False))
    except InputError:
        return []
    cells = [unwrapped_id(row.text.strip()).strip('"') for row in rows if not row.reason]
    reject = next((row for row in rows if row.reason), None)
    if cells and reject:
        raise UserError(f"{label}, record {reject.position}: {reject.detail or reject.reason}.")
    return list(filter(None, cells))
