"""checkpoints/step-N/: weights and optimizer as safetensors, then state.json to commit them."""

import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import InitVar, asdict, dataclass, field, fields
from typing import Any, NamedTuple

import msgspec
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
_STORED_KEYS = {"selection_loss": "badness"}  # Where a field of `State` has another name in it.
# There while a checkpoint is written or removed, to tell what a kill left from what was damaged.
_UNFINISHED = "unfinished"
_TASKS_WITH_A_BEST = 3  # Each removal of posts can make a new one.
_NAME = re.compile(rf"{FOLDER}/step-\d+")


class DataVersion(NamedTuple):
    """What a run has read of one --data."""

    path: str  # For messages only: data is the same after it has moved.
    id: str
    commit: int = 0


@dataclass(frozen=True, kw_only=True)
class Details:
    """What a checkpoint records about how the model was made. None means "does not apply"."""

    max_seq_length: int | None = None  # Where texts are cut, if not at the model's full length.
    pooling: str | None = None  # How a sentence-transformers model makes one vector of a text.

    # These two are set by distillation.
    teacher: str | None = None  # The teacher's name, for the model card.
    teacher_digest: str | None = None  # It keeps a run from resuming with another teacher.

    # These two are set by fine-tuning.
    texts_in_an_update: int | None = None  # The batch size in texts, where a run counts rows.
    recipe: dict[str, Any] | None = None  # The flags that shaped the run, as they were given.

    # These are set by both: the tables or datasets that the run read, and their numbers of texts.
    train_file: str | None = None
    train_texts: int | None = None
    eval_file: str | None = None
    eval_texts: int | None = None

    # For each label column, the evaluation's counts by [true class][predicted class].
    confusion: dict[str, list[list[int]]] | None = None

    def to_json(self) -> dict[str, Any]:
        """Returns the fields that are set, as state.json holds them."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    # TEMPORARY: the dict interface, until its callers have moved.
    def keys(self) -> Any:
        return self.to_json().keys()

    def get(self, key: str, default: Any = None) -> Any:
        return self.to_json().get(key, default)

    def __getitem__(self, key: str) -> Any:
        return self.to_json()[key]

    def __contains__(self, key: str) -> bool:
        return key in self.to_json()


@dataclass(frozen=True)
class State:
    """With the arrays, all that a run needs to go on: every random choice follows from it."""

    step: int = 0
    rows_seen: int = 0
    # The best checkpoint has the lowest. It is None if the checkpoint was not evaluated.
    selection_loss: float | None = None
    eval_digest: str = ""
    settings: dict[str, Any] | None = None  # The flags behind it, to point out a change.
    metrics: dict[str, float] = field(default_factory=dict)  # Of its evaluation.
    details: Details = Details()
    origin: str | None = None  # The --init_checkpoint that the run began with.
    data: tuple[DataVersion, ...] = ()
    badness: InitVar[float | None] = None  # TEMPORARY

    def __post_init__(self, badness: float | None) -> None:  # TEMPORARY
        if badness is not None:
            object.__setattr__(self, "selection_loss", badness)
        if isinstance(self.details, dict):
            object.__setattr__(self, "details", Details(**self.details))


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
    record = {
        "format_version": FORMAT_VERSION,
        **_state_to_json(state),
        "sizes": {},
        "checksums": {},
    }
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
        state = _state_from_json(record)
        return Checkpoint(folder, state, record["sizes"], record.get("checksums", {}))
    except (ValueError, KeyError, TypeError, NotADirectoryError):
        return None


def _state_to_json(state: State) -> dict[str, Any]:
    values = asdict(state)
    values["details"] = state.details.to_json()
    values["data"] = [version._asdict() for version in state.data]
    return {_STORED_KEYS.get(name, name): value for name, value in values.items()}


def _state_from_json(record: dict[str, Any]) -> State:
    """Keys that this release does not know are ignored."""
    keys = {each.name: _STORED_KEYS.get(each.name, each.name) for each in fields(State)}
    values = {name: record[key] for name, key in keys.items() if key in record}
    values["details"] = msgspec.convert(record.get("details", {}), Details)
    values["data"] = tuple(DataVersion(**version) for version in record.get("data", ()))
    return State(**values)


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
        if each.state.selection_loss is not None:
            rival = best.setdefault(each.state.eval_digest, each)
            if each.state.selection_loss < (rival.state.selection_loss or 0.0):
                best[each.state.eval_digest] = each
    return list(best.values())
