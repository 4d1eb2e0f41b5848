"""checkpoints/step-N/: weights and optimizer as safetensors, then state.json to commit them."""

import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import orjson
import safetensors.numpy

from beam_pipelines.core.base.files import FileInfo, Folder, checksum_of, file_checksum, info
from beam_pipelines.core.base.json_files import read_versioned, to_json
from beam_pipelines.errors import UserError

FORMAT_VERSION = 2  # Version 1 has sizes, and no checksums.
FOLDER = "checkpoints"
WEIGHTS = "weights.safetensors"
OPTIMIZER = "optimizer.safetensors"

_STATE = "state.json"
# There while a checkpoint is written or removed, to tell what a kill left from what was damaged.
_UNFINISHED = "unfinished"
_TASKS_WITH_A_BEST = 3  # Each removal of posts can make a new one.
_NAME = re.compile(rf"{FOLDER}/step-\d+")


class DataVersion(NamedTuple):
    """What a run has read of one --data."""

    path: str  # For messages only: data is the same after it has moved.
    id: str
    commit: int = 0


@dataclass(frozen=True)
class State:
    """With the arrays, all that a run needs to go on: every random choice follows from it."""

    step: int = 0
    rows_seen: int = 0
    badness: float | None = None  # Of its evaluation, if it had one.
    eval_digest: str = ""
    settings: dict[str, Any] | None = None  # The flags behind it, to point out a change.
    metrics: dict[str, float] = field(default_factory=dict)  # Of its evaluation.
    details: dict[str, Any] = field(default_factory=dict)
    origin: str | None = None  # The --init_checkpoint that the run began with.
    data: tuple[DataVersion, ...] = ()


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder  # Its own.
    state: State
    sizes: dict[str, int]
    checksums: dict[str, str]

    @property
    def path(self) -> str:
        return self.folder.path

    def fault(self, files: Iterable[str]) -> str | None:
        """What is wrong with the first of `files` that is not as it was written."""
        for file in files:
            path, expected = self.folder.join(file), self.checksums.get(file)
            try:
                if (found := info(path)) is None:
                    return f"{path} is missing"
                if found.size != self.sizes.get(file):
                    return f"{path} is cut off or damaged"
                if expected and _remembered_checksum(found) != expected:
                    return f"{path} is damaged"
            except FileNotFoundError:  # Its trainer has just pruned it.
                return f"{path} is missing"
        return None

    def read(self, file: str) -> dict[str, np.ndarray]:
        content = self.folder.read(file)
        try:
            if file not in self.checksums or checksum_of(content) == self.checksums[file]:
                return safetensors.numpy.load(content)
        except safetensors.SafetensorError:
            pass
        raise UserError(f"{self.path}/{file} is damaged. Move {self.path} away to use another.")


class Choice(NamedTuple):
    checkpoint: Checkpoint | None
    faults: list[str]  # Of those that were passed over.


class Checkpoints:
    def __init__(self, model_folder: Folder) -> None:
        self._folder = model_folder

    def listed(self) -> tuple[list[Checkpoint], list[str]]:
        """Those whose state can be read, oldest first, and what is wrong with the others."""
        found, faults = [], []
        for folder in self._folders():
            try:
                if checkpoint := _open(folder):
                    found.append(checkpoint)
                else:
                    faults.append(f"{folder.join(_STATE)} is damaged")
            except FileNotFoundError:
                if folder.exists(WEIGHTS) and not folder.exists(_UNFINISHED):
                    faults.append(f"{folder.join(_STATE)} is missing")
        return sorted(found, key=lambda checkpoint: checkpoint.state.step), faults

    def latest(self) -> Choice:
        """The last that a run can go on from."""
        return self._choose(lambda among: among[-1], WEIGHTS, OPTIMIZER)

    def best(self) -> Choice:
        return self._choose(lambda among: (_best_by_task(among) or among[-1:])[0], WEIGHTS)

    def save(self, state: State, arrays: dict[str, dict[str, np.ndarray]], keep: int) -> None:
        """Then prunes. What is not sound, or is ahead of the run, neither counts nor goes."""
        folder = self._folder / checkpoint_name(state.step)
        self._vacate(folder)
        folder.write(_UNFINISHED, b"")
        for file, content in checkpoint_files(state, arrays):
            folder.write(file, content, durable=True)  # Or a power cut could leave none sound.
        folder.delete([_UNFINISHED])

        behind = [each for each in self.listed()[0] if each.state.step <= state.step]
        sound = [each for each in behind if not each.fault(each.sizes)]
        kept = [*sound[-keep:], *_best_by_task(sound)[:_TASKS_WITH_A_BEST]]
        spare = [each.folder for each in sound if each not in kept]
        for other in (*spare, *filter(_is_unfinished, self._folders())):
            _remove(other)

    def _choose(self, prefer: Callable[[list[Checkpoint]], Checkpoint], *files: str) -> Choice:
        among, faults = self.listed()
        while among:
            if not (fault := (checkpoint := prefer(among)).fault(files)):
                return Choice(checkpoint, faults)
            among.remove(checkpoint)
            faults.append(fault)
        return Choice(None, faults)

    def _folders(self) -> list[Folder]:
        return [self._folder / name for name in self._folder.names(FOLDER) if _NAME.fullmatch(name)]

    def _vacate(self, folder: Folder) -> None:
        """A run that passed over a checkpoint has come to its step. Some of it may be sound."""
        if folder.exists(WEIGHTS) and not (_is_unfinished(folder) or os.path.islink(folder.path)):
            name = folder.path.removeprefix(f"{self._folder.path}/")
            names = (f"{name}.passed-over-{n}" for n in itertools.count(1))
            aside = next(each for each in names if (self._folder / each).is_empty())
            for file in filter(folder.exists, (WEIGHTS, OPTIMIZER, _STATE)):
                self._folder.move(f"{name}/{file}", f"{aside}/{file}")
        if folder.is_folder() or os.path.islink(folder.path):
            _remove(folder)


def checkpoint_name(step: int) -> str:
    return f"{FOLDER}/step-{step:08}"


def checkpoint_files(
    state: State, arrays: dict[str, dict[str, np.ndarray]]
) -> Iterable[tuple[str, bytes]]:
    """One at a time, since they are large. The state comes last."""
    record = {"format_version": FORMAT_VERSION, **asdict(state), "sizes": {}, "checksums": {}}
    record["data"] = [each._asdict() for each in state.data]
    for file, named in arrays.items():
        content = to_safetensors(named)
        record["sizes"][file], record["checksums"][file] = len(content), checksum_of(content)
        yield file, content
    yield _STATE, to_json({**record, "checksum": _own_checksum(orjson.loads(to_json(record)))})


def to_safetensors(arrays: dict[str, np.ndarray], metadata: dict[str, str] | None = None) -> bytes:
    # The library copies memory as it lies, which would scramble a transposed array.
    return safetensors.numpy.save(
        {k: np.asarray(x, order="C") for k, x in arrays.items()}, metadata
    )


def _open(folder: Folder) -> Checkpoint | None:
    try:
        record = orjson.loads(folder.read(_STATE))
        if record["format_version"] > FORMAT_VERSION:
            read_versioned(folder, _STATE, FORMAT_VERSION)  # It words the refusal.
        stored = record.pop("checksum", None)
        if (stored or record["format_version"] > 1) and stored != _own_checksum(record):
            return None
        del record["format_version"]
        sizes, checksums = record.pop("sizes"), record.pop("checksums", {})
        data = tuple(DataVersion(**each) for each in record.pop("data", ()))
        return Checkpoint(folder, State(**record, data=data), sizes, checksums)
    except (orjson.JSONDecodeError, KeyError, TypeError, NotADirectoryError):
        return None


def _own_checksum(record: dict[str, Any]) -> str:
    """Through Python's JSON, whose spelling of numbers stays the same from release to release."""
    return checksum_of(json.dumps(record, sort_keys=True).encode())


@functools.lru_cache(4096)
def _remembered_checksum(file: FileInfo) -> str:
    """Every save, and every refresh of the web page, asks about the same large files."""
    return file_checksum(file.path)


def _is_unfinished(folder: Folder) -> bool:
    is_bare = os.path.isdir(folder.path) and folder.is_empty()
    return is_bare or (folder.exists(_UNFINISHED) and not folder.exists(_STATE))


def _remove(folder: Folder) -> None:
    """Only the files that a checkpoint has. Of a link, only the link."""
    if os.path.islink(folder.path):
        folder.delete_all()
        return
    folder.write(_UNFINISHED, b"")
    for file in (_STATE, WEIGHTS, OPTIMIZER, _UNFINISHED):
        folder.delete_with_drafts([file])
    folder.delete_if_empty()


def _best_by_task(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Scores on different rows cannot be compared. The task that was evaluated last comes first."""
    best: dict[str, Checkpoint] = {}
    for each in reversed(checkpoints):
        if each.state.badness is not None:
            rival = best.setdefault(each.state.eval_digest, each)
            if each.state.badness < (rival.state.badness or 0.0):
                best[each.state.eval_digest] = each
    return list(best.values())
