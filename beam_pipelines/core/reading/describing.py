"""Tells the user which columns were taken for the text, the id, the time and the author."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from operator import attrgetter

from more_itertools import map_reduce

from beam_pipelines.core.reading.columns import Columns, MetadataColumns
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.posts import NO_FIELD, Post, ReadSettings, replace_undecodable
from beam_pipelines.errors import UserError

_MAX_FILES = 20  # Opening every file of a large input would take long.
_RECORDS_SAMPLED, _POSTS_SAMPLED = 1000, 20
_FIELD_OF_ROLE = {"text": "text", "id": "id", "time": "created_at", "author": "author"}
_OWN_FIELD = "the format's own field"  # A platform's payload has no columns to choose from.


def describe_columns(
    files: Sequence[InputFile],
    settings: ReadSettings,
    others: Mapping[str, Sequence[str]] | None = None,
    name_of: Callable[[InputFile], str] = attrgetter("name"),
) -> str:
    """Returns a line for each set of files whose columns are alike, or "" if none can be read.

    `others` are the columns that the caller takes, by their role, such as "label".
    """
    sampled = files[:: -(-len(files) // _MAX_FILES) or 1]
    clauses = {file: describe_file(file, settings, others) for file in sampled}
    lines = []
    for clause, alike in map_reduce(filter(clauses.get, sampled), clauses.get).items():
        more = f" and {len(alike) - 1} more" if len(alike) > 1 else ""
        lines.append(f"{name_of(alike[0])}{more}: {clause}.")
    if lines and len(sampled) < len(files):
        lines.append(f"That is from a sample of {len(sampled)} files. All {len(files):,} are read.")
    return "\n".join(lines)


def describe_file(
    file: InputFile, settings: ReadSettings, others: Mapping[str, Sequence[str]] | None = None
) -> str:
    """Returns a clause such as "text from 'tweet'; found no id", or "" if there is no post."""
    taken = columns_taken(file, settings)
    if not taken:
        return ""
    taken |= {role: " and ".join(map(_quoted, names)) for role, names in (others or {}).items()}
    roles = map_reduce((role for role in taken if taken[role]), taken.get)
    found = ", ".join(
        f"{_listed(alike, 'and')} from {source}{'s' * (source == _OWN_FIELD and len(alike) > 1)}"
        for source, alike in roles.items()
    )
    missing = [role for role in taken if not taken[role]]
    return f"{found}; found no {_listed(missing, 'or')}" if missing else found


def columns_taken(file: InputFile, settings: ReadSettings) -> dict[str, str]:
    """Says where a file's first posts get each role from, with "" for a role that they lack.

    A role that the settings do not want is left out. A file that cannot be read gives no roles,
    since reading it will say what is wrong.
    """
    named: dict[str, dict[str, None]] = {role: {} for role in _FIELD_OF_ROLE}

    def note(names: Sequence[str], columns: Columns) -> None:
        metadata = columns.metadata or MetadataColumns()
        author = metadata.handle if metadata.author is None else metadata.author
        title = metadata.reddit and metadata.reddit.title
        roles = ("text", "text", "id", "time", "author")
        indexes = (title, columns.text, columns.id, metadata.time, author)
        for role, index in zip(roles, indexes, strict=True):
            if index is not None:
                named[role][names[index]] = None

    posts: list[Post] = []
    with suppress(UserError, OSError):
        records = islice(file.posts(replace(settings, on_columns=note)), _RECORDS_SAMPLED)
        posts += islice((record for record in records if isinstance(record, Post)), _POSTS_SAMPLED)
    fields = file.own_settings(settings).fields
    flags = {"time": fields.time_column, "author": fields.author}
    taken = {}
    for role, field in _FIELD_OF_ROLE.items() if posts else ():
        if (flag := flags.get(role)) == NO_FIELD:
            continue
        source = " and ".join(map(_quoted, islice(named[role], 3)))
        if any(map(attrgetter(field), posts)):
            taken[role] = source or (_quoted(flag) if flag else _OWN_FIELD)
        else:
            taken[role] = source and f"{source} (whose first rows hold none)"
    if [*filter(None, taken.values())] == [_OWN_FIELD]:
        taken["text"] = f"each {settings.text_unit}"
    return taken


def _quoted(name: str) -> str:
    return f"column {name}" if name.isdecimal() else repr(replace_undecodable(name.strip()[:60]))


def _listed(words: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
