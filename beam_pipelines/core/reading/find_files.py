"""The readable files of a file, a folder, a glob or an archive, and why the others are not."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from beam_pipelines.core.base import files
from beam_pipelines.core.reading import archives, content, file_names, streams
from beam_pipelines.core.reading.input_file import InputFile, opened_archive, printable
from beam_pipelines.core.reading.listing import Found, Sieve, Skipped, list_files
from beam_pipelines.core.reading.posts import NO_FILES, FormatError
from beam_pipelines.errors import UserError

ResultT = TypeVar("ResultT")

_REQUESTS_AT_ONCE = 32
_MAX_NAMES = 3  # For each reason in a message.


def find_files(pattern: str, flag: str = "--input", output: str | None = None) -> Found:
    """At least one file. `output` is a dataset folder whose own files are to be passed over."""
    listed = list_files(pattern, output)
    for fault in listed.faults:
        raise UserError(f"Cannot read {printable(fault.filename)}: {fault.strerror}.")
    top, found = files.absolute(pattern), Found(skipped=listed.skipped)
    for each in side_by_side(lambda file: look_into(file, file.path == top), listed.files):
        found.files += each.files
        found.skipped += each.skipped
    if not found.files:
        why = f" of posts. {describe(found.skipped)}" if found.skipped else "."
        raise UserError(
            f"{flag}={pattern} matches no file{why}", code=NO_FILES, flag=flag.lstrip("-")
        )
    return found


def look_into(file: InputFile, is_named: bool = False) -> Found:
    """The file itself, or what it holds. An archive that `is_named` outright is the input."""
    found = Found()
    _look_into(file, is_named, archives.Budget.of(file.size), 0, found)
    return found


def describe(skipped: Iterable[Skipped]) -> str:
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


def side_by_side(work: Callable[[InputFile], ResultT], some: Sequence[InputFile]) -> list[ResultT]:
    """In a bucket most of the time goes in waiting."""
    if all(files.is_local(file.path) or file.archive for file in some):
        return list(map(work, some))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(work, some))


def _look_into(
    file: InputFile, is_named: bool, budget: archives.Budget, depth: int, found: Found
) -> None:
    with file.open() as opened:
        head = content.head_of(opened)
        is_archive = archives.is_archive(opened, head)
        if depth and not is_archive and streams.compression_of(opened):
            chunks = streams.chunks_of(opened)
            while taken := streams.take(chunks, 1, len)[0]:
                budget.spend(len(taken[0]))
        if is_archive and depth == archives.MOST_NESTING:
            raise archives.past_limit(f"lies in {depth} others")
    file = replace(file, heads=content.head_digests(head))
    if is_archive:
        _unpack(file, "" if is_named else f"{file.name}/", budget, depth, found)
    elif not is_named and (reason := file_names.why_not_posts(file.name, head)):
        found.skip(file.name, reason)
    else:
        found.files.append(file)


def _unpack(
    archive: InputFile, prefix: str, budget: archives.Budget, depth: int, found: Found
) -> None:
    try:
        members = opened_archive(archive).members(budget)
    except FormatError as error:
        raise error.in_file(archive.shown) from None
    sieve, passed = Sieve({member.name for member in members}.__contains__), set()
    for member in members:
        if skipped := sieve.skips(member.name):
            passed.add(skipped)
        elif not member.is_plain:
            passed.add(Skipped(member.name, "not a plain file"))
        else:
            path, name = f"{archive.path}/{member.name}", prefix + printable(member.name)
            file = InputFile(
                path, name, member.size, archive.modified, archive.changed, (), archive, member
            )
            _look_into(file, False, budget, depth + 1, found)
    for name, reason in sorted(passed):
        found.skip(prefix + name, reason)
    if not members:
        found.skip(archive.name, "empty")
