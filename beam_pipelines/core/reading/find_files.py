"""Finds the files to read in a file, a folder, a glob or an archive, and names the others."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from beam_pipelines.core.base import files
from beam_pipelines.core.reading import archives, content, file_names, streams
from beam_pipelines.core.reading.input_file import InputFile, escaped_name, opened_archive
from beam_pipelines.core.reading.listing import FileListing, NameFilter, SkippedFile, list_files
from beam_pipelines.core.reading.posts import NO_FILES, FormatError
from beam_pipelines.errors import UserError

ResultT = TypeVar("ResultT")

_OWN_FLAG = re.compile(r"::(encoding|text_field|time_field)=")
_REQUESTS_AT_ONCE = 32
_MAX_NAMES = 3  # For each reason in a message.


def find_files(pattern: str, flag: str = "--input", output: str | None = None) -> FileListing:
    """Returns at least one file, with each archive replaced by its members.

    `flag` is the option that gave `pattern`, for messages. `output` is a dataset folder whose own
    files are to be passed over.
    """
    pattern, own_flags = split_own_flags(pattern)
    listed = list_files(pattern, output)
    if listed.faults:
        fault = listed.faults[0]
        raise UserError(f"Cannot read {escaped_name(fault.filename)}: {fault.strerror}.")
    top = files.absolute(pattern)
    found = FileListing(skipped=listed.skipped)
    for contents in map_files(lambda file: expand_file(file, file.path == top), listed.files):
        found.files += [replace(file, own_flags=own_flags) for file in contents.files]
        found.skipped += contents.skipped
    if not found.files:
        why = f" of posts. {describe_skipped(found.skipped)}" if found.skipped else "."
        raise UserError(
            f"{flag}={pattern} matches no file{why}", code=NO_FILES, flag=flag.lstrip("-")
        )
    return found


def split_own_flags(pattern: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    """Splits `old.csv::encoding=cp1252::text_field=2` into its path and `InputFile.own_flags`."""
    path, *words = _OWN_FLAG.split(pattern)
    own_flags = dict(zip(words[::2], words[1::2], strict=True))
    try:
        streams.codec_of(own_flags.get("encoding") or "utf-8")
    except FormatError as error:
        raise error.in_file(path) from None
    return path, tuple(own_flags.items())


def expand_file(file: InputFile, is_named: bool = False) -> FileListing:
    """Returns the file itself with the digests of its start, or the members of an archive.

    `is_named` says that the user named this very file. Its members' names then lack the archive's.
    """
    found = FileListing()
    _add_file(file, is_named, archives.Budget.of(file.size), 0, found)
    return found


def describe_skipped(skipped: Iterable[SkippedFile]) -> str:
    """Returns a sentence that counts the files passed over, and names a few for each reason."""
    by_category = defaultdict(list)
    for file in skipped:
        by_category[file.category].append(file.name)
    parts = []
    for category, names in by_category.items():
        part = ", ".join(name if name.isprintable() else ascii(name) for name in names[:_MAX_NAMES])
        if len(names) > _MAX_NAMES:
            part += f" and {len(names) - _MAX_NAMES:,} more"
        parts.append(f"{part} ({category})")
    return f"Passed over {sum(map(len, by_category.values())):,}: {'; '.join(parts)}."


def map_files(work: Callable[[InputFile], ResultT], inputs: Sequence[InputFile]) -> list[ResultT]:
    """Calls `work` on each file. In a bucket it uses threads, since most time is waiting."""
    if all(files.is_local(file.path) or file.archive for file in inputs):
        return list(map(work, inputs))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(work, inputs))


def _add_file(
    file: InputFile, is_named: bool, budget: archives.Budget, depth: int, found: FileListing
) -> None:
    """Adds a file to `found`. `depth` is the number of archives that it lies in."""
    with file.open() as opened:
        head = content.head_of(opened)
        is_archive = archives.is_archive(opened, head)
        if depth and not is_archive and streams.compression_of(opened):
            # What a compressed member expands to counts too. Damage is left for its reader.
            chunks = streams.chunks_of(opened)
            while taken := streams.take(chunks, 1, len)[0]:
                budget.spend(len(taken[0]))
        if is_archive and depth == archives.MAX_NESTING:
            raise archives.limit_error(f"lies in {depth} others")
    file = replace(file, heads=content.head_digests(head))
    if is_archive:
        _add_members(file, "" if is_named else f"{file.name}/", budget, depth, found)
    elif not is_named and (reason := file_names.why_not_posts(file.name, head)):
        found.skip(file.name, reason)
    else:
        found.files.append(file)


def _add_members(
    archive: InputFile, prefix: str, budget: archives.Budget, depth: int, found: FileListing
) -> None:
    """Adds an archive's members to `found`, with `prefix` before their names."""
    try:
        members = opened_archive(archive).members(budget)
    except FormatError as error:
        raise error.in_file(archive.display_path) from None
    name_filter = NameFilter({member.name for member in members}.__contains__)
    passed_over = set()
    for member in members:
        if skipped := name_filter.check(member.name):
            passed_over.add(skipped)
        elif not member.is_plain:
            passed_over.add(SkippedFile(member.name, "not a plain file"))
        else:
            path, name = f"{archive.path}/{member.name}", prefix + escaped_name(member.name)
            file = InputFile(
                path=path,
                name=name,
                size=member.size,
                modified=archive.modified,
                changed=archive.changed,
                archive=archive,
                member=member,
            )
            _add_file(file, False, budget, depth + 1, found)
    for name, reason in sorted(passed_over):
        found.skip(prefix + name, reason)
    if not members:
        found.skip(archive.name, "empty")
