"""Input files become raw blocks."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import apache_beam as beam

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.commits import Source
from beam_pipelines.core.dataset.inputs.progress import Progress, Reading
from beam_pipelines.core.reading import read_posts as formats
from beam_pipelines.core.reading.find_files import side_by_side
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.posts import NO_FIELD, Fields, Post, ReadSettings, Reject
from beam_pipelines.core.reading.raw_blocks import to_blocks
from beam_pipelines.errors import UserError

_TASK_BYTES = 8 << 20  # Fixed, so that blocks do not depend on the number of workers.
_PACKED = (".gz", ".bz2", ".zst", ".zstd", ".xz", ".parquet", ".xlsx")


@dataclass(frozen=True)
class ReadTask:
    """Several whole files, or a part of a large one."""

    name: str
    readings: tuple[Reading, ...]
    byte_range: tuple[int, int] | None = None


@dataclass
class FileResult:
    entry: Source = field(default_factory=dict)
    read: int = 0
    unreadable: int = 0
    first_fault: str = ""


@dataclass
class ReadResult:
    name: str
    blocks: list[tuple[str, int]] = field(default_factory=list)  # File name and records.
    files: list[Any] = field(default_factory=list)  # A FileResult for each reading.
    lines: int = 0  # In its byte range.
    error: str | None = None  # Carried as data: a runner would retry an exception, then bury it.


@dataclass(frozen=True)
class RawBlock:
    name: str
    records: int
    lines_before: int  # Positions in a part of a file count from the start of that part.


@dataclass
class Gathered:
    blocks: list[RawBlock] = field(default_factory=list)  # In input order.
    consumed: list[Source] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # Of files with a few unreadable records.


class ReadFiles(beam.PTransform):
    """ReadTask -> ReadResult, having written the task's blocks."""

    def __init__(self, store: Folder) -> None:
        super().__init__()
        self._store = store

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        return tasks | beam.Map(_read, self._store)


def plan_tasks(readings: Sequence[Reading], prefix: str) -> list[ReadTask]:
    large = {each.file: each for each in readings if each.file.size - each.start > _TASK_BYTES}
    splits = side_by_side(lambda file: large[file].is_splittable(), list(large))
    is_split = dict(zip(large, splits, strict=True))
    planned: list[tuple[list[Reading], tuple[int, int] | None]] = []
    room = 0
    for reading in readings:
        if is_split.get(reading.file):
            starts = range(reading.start, reading.file.size, _TASK_BYTES)
            planned += [([reading], (start, start + _TASK_BYTES)) for start in starts]
            room = 0
            continue
        weight = unpacked_size(reading) + 4096  # Opening a file is work too.
        if weight > room:
            planned.append(([], None))
            room = _TASK_BYTES
        planned[-1][0].append(reading)
        room -= weight
    return [
        ReadTask(f"{prefix}-{number:06}", tuple(some), byte_range)
        for number, (some, byte_range) in enumerate(planned)
    ]


def plan_exclusions(files: Sequence[InputFile], settings: ReadSettings) -> list[ReadTask]:
    """A test set has columns of its own, and most likely a text on each line whatever the input."""
    tasks = []
    for number, file in enumerate(files):
        own = replace(
            settings, fields=Fields(time=NO_FIELD), text_unit="line", keep_line_breaks=False
        )
        if settings.fields.text and not _is_readable(file, own):
            own = replace(own, fields=Fields(settings.fields.text, NO_FIELD))
        _check_has_a_post(file, own)
        for unit in sorted({own.text_unit, settings.text_unit}):
            reading = Reading.whole(file, replace(own, text_unit=unit))
            tasks += plan_tasks([reading], f"exclude-{number}-{unit}")
    return tasks


def _check_has_a_post(test_set: InputFile, settings: ReadSettings) -> None:
    cause = ""
    for record in test_set.posts(settings):
        if isinstance(record, Post) and record.text.strip():
            return
        cause = cause or (record.detail if isinstance(record, Reject) else "")
    raise UserError(
        f"--exclude: {test_set.shown} holds no post, so it would keep nothing out"
        + (f": {cause.rstrip('.')}." if cause else ".")
    )


def _is_readable(file: InputFile, settings: ReadSettings) -> bool:
    with contextlib.suppress(UserError):
        return any(isinstance(record, Post) for record in islice(file.posts(settings), 100))
    return False


def unpacked_size(reading: Reading) -> int:
    """A guess, good enough for sharing out work."""
    file = reading.file
    return (file.size - reading.start) * (3 if file.path.lower().endswith(_PACKED) else 1)


def gather(tasks: Sequence[ReadTask], results: Iterable[dict[str, Any]]) -> Gathered:
    by_name = {result["name"]: ReadResult(**result) for result in results}
    readings = {id(reading): reading for task in tasks for reading in task.readings}
    parts: dict[int, list[tuple[FileResult, int]]] = defaultdict(list)
    gathered, lines = Gathered(), 0
    for task in tasks:
        if (result := by_name[task.name]).error:
            raise UserError(result.error)
        lines *= id(task.readings[0]) in parts
        gathered.blocks += [RawBlock(name, records, lines) for name, records in result.blocks]
        for reading, file in zip(task.readings, result.files, strict=True):
            parts[id(reading)].append((FileResult(**file), lines))
        lines += result.lines
    for key, reading in readings.items():
        whole, path = _joined(parts[key]), reading.file.shown
        gathered.consumed.append(whole.entry)
        if whole.unreadable:
            formats.check_unreadable(path, whole.read, whole.unreadable, whole.first_fault)
            gathered.warnings.append(
                f"{path}: {whole.unreadable:,} of {whole.read:,} records could not be read. "
                f"{whole.first_fault}"
            )
    return gathered


def _joined(parts: Sequence[tuple[FileResult, int]]) -> FileResult:
    """From the parts of one file, each with the lines before it."""
    whole = parts[0][0]
    progress = Progress.of(whole.entry)
    for part, lines in (each for each in parts[1:] if each[0].read):
        later = Progress.of(part.entry)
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


def _read(task: ReadTask, store: Folder) -> ReadResult:
    result = ReadResult(task.name)

    def records() -> Iterator[tuple[str, Post | Reject]]:
        for planned in task.readings:  # A runner may give the same task again.
            reading, file = replace(planned, progress=replace(planned.progress)), FileResult()
            name = reading.progress.path
            for record in reading.records(task.byte_range):
                file.read += 1
                if isinstance(record, Reject) and record.reason in formats.UNREADABLE_REASONS:
                    file.unreadable += 1
                    file.first_fault = file.first_fault or record.detail
                yield name, record
            file.entry = reading.reached().to_entry()
            result.files.append(file)
            result.lines = reading.lines_in_part

    try:
        for number, block in enumerate(to_blocks(records())):
            name = f"raw/{task.name}-{number:05}.arrow"
            blocks.write_table(store, name, block)
            result.blocks.append((name, len(block)))
    except (UserError, PermissionError, FileNotFoundError) as error:
        result.error = str(error)
    return result
