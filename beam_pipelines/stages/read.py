"""The stage that reads input files into raw blocks."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, groupby, islice, pairwise
from types import MappingProxyType
from typing import Any, Self

import apache_beam as beam
import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from more_itertools import constrained_batches

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.dataset.inputs.resuming import FileReader
from beam_pipelines.core.dataset.post_files import has_authors, has_edits
from beam_pipelines.core.dataset.sources import FileProgress, SourceEntry
from beam_pipelines.core.reading import read_posts
from beam_pipelines.core.reading.find_files import map_files
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.posts import NO_FIELD, Fields, Post, ReadSettings, Reject
from beam_pipelines.core.reading.raw_blocks import MAX_BLOCK_RECORDS, to_blocks
from beam_pipelines.core.reading.read_posts import ByteRange
from beam_pipelines.core.reading.streams import chunks_of
from beam_pipelines.core.reading.unpacking import Unpacked, unpack
from beam_pipelines.core.tokenizers.term_counts import MIN_POSTS
from beam_pipelines.errors import UserError

_TASK_BYTES = 8 << 20  # Fixed, so that blocks do not depend on the number of workers.
_BYTES_TO_OPEN_A_FILE = 4096  # Opening a file is as much work as reading so many bytes.
_COMPRESSION_RATIO = 3
_SHARE_TO_UNPACK = 1 / 16  # Of the input. With smaller files, the others keep the workers busy.
_RECORDS_TRIED = 100
_COMPRESSED = (".gz", ".bz2", ".zst", ".zstd", ".xz", ".parquet", ".xlsx")


@dataclass(frozen=True)
class ReadTask:
    """What one worker reads: several whole files, or a byte range of a large one."""

    name: str
    readers: tuple[FileReader, ...]
    byte_range: ByteRange | None = None


@dataclass
class FileResult:
    """What a task read of one file."""

    entry: SourceEntry = field(default_factory=dict)
    read: int = 0
    unreadable: int = 0
    first_fault: str = ""


@dataclass
class ReadResult:
    """The blocks that a task wrote, and what it read of each of its files."""

    name: str
    blocks: list["RawBlock"] = field(default_factory=list)
    files: list[FileResult] = field(default_factory=list)  # One for each reader.
    lines: int = 0  # The number of lines in its byte range.
    # An error travels as data, since a runner would retry an exception and then bury it in a log.
    error: str | None = None


@dataclass(frozen=True)
class RawBlock:
    """Names a raw block among the working files."""

    name: str
    records: int
    lines_before: int = 0  # Positions in a part of a file count from the start of that part.
    has_bans: bool = False  # True if it has a deletion notice or an edit.
    has_authors: bool = False
    # The keys of its posts' first few distinct authors, or None if a post has no author.
    some_authors: tuple[int, ...] | None = None

    @classmethod
    def of(cls, name: str, block: pa.Table) -> Self:
        has_notices = pc.any(pc.equal(block["reason"], "delete_notice")).as_py()
        posts = blocks.kept_records(block.select(["reason", "author"]))
        some_authors = None
        if not posts["author"].null_count:
            some_authors = tuple((text_hashes(posts["author"].unique()[:MIN_POSTS]) >> 32).tolist())
        return cls(
            name,
            records=len(block),
            has_bans=bool(has_notices or has_edits(block)),
            has_authors=has_authors(block),
            some_authors=some_authors,
        )


@dataclass
class ReadSummary:
    """The results of all the tasks, put together."""

    blocks: list[RawBlock] = field(default_factory=list)  # In input order.
    consumed: list[SourceEntry] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # About files with unreadable records.


class ReadFiles(beam.PTransform):
    """Writes the blocks of each `ReadTask`, and outputs its `ReadResult`."""

    def __init__(self, store: Folder) -> None:
        super().__init__()
        self._store = store

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        return tasks | beam.Map(_run_task, self._store)


class UnpackFiles(beam.PTransform):
    """Unpacks each (name, `InputFile`), and outputs that name with the bounds of its ranges."""

    def __init__(self, store: Folder) -> None:
        super().__init__()
        self._store = store

    def expand(self, files: beam.PCollection) -> beam.PCollection:
        return files | beam.FlatMap(_unpack, self._store)


def files_to_unpack(readers: Sequence[FileReader]) -> list[InputFile]:
    """Returns the compressed files of lines that would each keep one worker busy after the rest."""
    least = max(_TASK_BYTES, sum(each.file.size for each in readers) * _SHARE_TO_UNPACK)
    large = (each for each in readers if each.file.size > least)
    return [each.file for each in large if each.has_lines() and each.file.is_compressed()]


def plan_tasks(
    readers: Sequence[FileReader],
    prefix: str,
    unpacked: Mapping[InputFile, tuple[Folder, list[int]]] = MappingProxyType({}),
) -> list[ReadTask]:
    """Shares the files out among tasks of about equal size, keeping their order.

    `unpacked` has the folder of each file that has been unpacked, and the bounds of its ranges.
    """
    large = {each.file: each for each in readers if each.file.size - each.start > _TASK_BYTES}
    answers = map_files(lambda x: large[x].has_lines() and not x.is_compressed(), list(large))
    splittable = {*unpacked, *compress(large, answers)}
    planned: list[tuple[tuple[FileReader, ...], ByteRange | None]] = []
    for is_split, group in groupby(readers, key=lambda reader: reader.file in splittable):
        if not is_split:
            batches = constrained_batches(group, _TASK_BYTES, get_len=_work_in_bytes, strict=False)
            planned += [(batch, None) for batch in batches]
            continue
        for reader in group:
            if reader.file in unpacked:
                folder, bounds = unpacked[reader.file]
                copy = Unpacked(folder, size=bounds[-1])
                reader = replace(reader, file=replace(reader.file, unpacked=copy))
            else:
                bounds = [*range(reader.start, reader.file.size + _TASK_BYTES, _TASK_BYTES)]
            planned += [((reader,), byte_range) for byte_range in pairwise(bounds)]
    return [
        ReadTask(f"{prefix}-{number:06}", task_readers, byte_range)
        for number, (task_readers, byte_range) in enumerate(planned)
    ]


def _work_in_bytes(reader: FileReader) -> int:
    return unpacked_size(reader) + _BYTES_TO_OPEN_A_FILE


def plan_test_sets(files: Sequence[InputFile], settings: ReadSettings) -> list[ReadTask]:
    """Plans the reading of the files that were given to --exclude.

    A test set has columns of its own, and most likely a text on each line, whatever the input has.
    So it is read by lines, and also in the input's unit if that is another.
    """
    tasks = []
    for number, file in enumerate(files):
        test_settings = replace(
            settings, fields=Fields(time=NO_FIELD), text_unit="line", keep_line_breaks=False
        )
        if settings.fields.text and not _is_readable(file, test_settings):
            test_settings = replace(test_settings, fields=Fields(settings.fields.text, NO_FIELD))
        _check_has_a_post(file, test_settings)
        for unit in sorted({test_settings.text_unit, settings.text_unit}):
            reader = FileReader.whole(file, replace(test_settings, text_unit=unit))
            tasks += plan_tasks([reader], f"exclude-{number}-{unit}")
    return tasks


def _check_has_a_post(test_set: InputFile, settings: ReadSettings) -> None:
    cause = ""
    for record in test_set.posts(settings):
        if isinstance(record, Post) and record.text.strip():
            return
        cause = cause or (record.detail if isinstance(record, Reject) else "")
    raise UserError(
        f"--exclude: {test_set.display_path} holds no post, so it would keep nothing out"
        + (f": {cause.rstrip('.')}." if cause else ".")
    )


def _is_readable(file: InputFile, settings: ReadSettings) -> bool:
    with contextlib.suppress(UserError):
        return any(
            isinstance(record, Post) for record in islice(file.posts(settings), _RECORDS_TRIED)
        )
    return False


def unpacked_size(reader: FileReader) -> int:
    """Estimates how many bytes of text there are to read, well enough for sharing out work."""
    size = reader.file.size - reader.start
    return size * _COMPRESSION_RATIO if reader.file.path.lower().endswith(_COMPRESSED) else size


def summarize(tasks: Sequence[ReadTask], results: Iterable[dict[str, Any]]) -> ReadSummary:
    """Joins the tasks' results, and raises UserError if a file was unreadable or mostly so."""
    by_name = {result.name: result for result in msgspec.convert(list(results), list[ReadResult])}
    readers = {id(reader): reader for task in tasks for reader in task.readers}
    parts: dict[int, list[tuple[FileResult, int]]] = defaultdict(list)
    summary, lines_before = ReadSummary(), 0
    for task in tasks:
        result = by_name[task.name]
        if result.error:
            raise UserError(result.error)
        if id(task.readers[0]) not in parts:  # The task begins a file.
            lines_before = 0
        summary.blocks += [replace(block, lines_before=lines_before) for block in result.blocks]
        for reader, file in zip(task.readers, result.files, strict=True):
            parts[id(reader)].append((file, lines_before))
        lines_before += result.lines
    for key, reader in readers.items():
        whole, path = _join_parts(parts[key]), reader.file.display_path
        summary.consumed.append(whole.entry)
        if whole.unreadable:
            read_posts.check_unreadable(path, whole.read, whole.unreadable, whole.first_fault)
            summary.warnings.append(
                f"{path}: {whole.unreadable:,} of {whole.read:,} records could not be read. "
                f"{whole.first_fault}"
            )
    return summary


def _join_parts(parts: Sequence[tuple[FileResult, int]]) -> FileResult:
    """Returns the result for a whole file, from each of its parts with the lines before it."""
    whole = parts[0][0]
    progress = FileProgress.from_entry(whole.entry)
    for part, lines in (each for each in parts[1:] if each[0].read):
        later = FileProgress.from_entry(part.entry)
        progress = replace(
            later,
            extent=progress.extent,
            records=progress.records + part.read,
            position=later.position + lines,
            undecoded=progress.undecoded or later.undecoded,
        )
        whole.read += part.read
        whole.unreadable += part.unreadable
        whole.first_fault = whole.first_fault or part.first_fault
    return replace(whole, entry=progress.to_entry())


def _unpack(task: tuple[str, InputFile], store: Folder) -> Iterator[tuple[str, list[int]]]:
    """Its ranges are whole blocks. A faulty file gives nothing, and is left for `_run_task`."""
    name, file = task
    with (
        contextlib.suppress(UserError, PermissionError, FileNotFoundError),
        file.open() as opened,
    ):
        yield name, unpack(chunks_of(opened), store / name, MAX_BLOCK_RECORDS, _TASK_BYTES)


def _run_task(task: ReadTask, store: Folder) -> ReadResult:
    result = ReadResult(task.name)

    def records() -> Iterator[tuple[str, Post | Reject]]:
        for planned in task.readers:  # Each is copied, since a runner may retry the task.
            reader, file = replace(planned, progress=replace(planned.progress)), FileResult()
            name = reader.progress.path
            for record in reader.records(task.byte_range):
                file.read += 1
                if isinstance(record, Reject) and record.reason in read_posts.UNREADABLE_REASONS:
                    file.unreadable += 1
                    file.first_fault = file.first_fault or record.detail
                yield name, record
            file.entry = reader.reached().to_entry()
            result.files.append(file)
            result.lines = reader.lines_in_part

    try:
        for number, block in enumerate(to_blocks(records())):
            name = f"raw/{task.name}-{number:05}.arrow"
            blocks.write_table(store, name, block)
            result.blocks.append(RawBlock.of(name, block))
    except (UserError, PermissionError, FileNotFoundError) as error:
        result.error = str(error)
    return result
