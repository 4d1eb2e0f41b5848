"""Writes, checks, chooses and prunes a model's checkpoints.

checkpoints/step-N/ holds the weights and the optimizer's state as safetensors. state.json is
written last, and so commits them. It has the size and the checksum of each.
"""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson
import safetensors.numpy

from beam_pipelines.core.base.files import FileInfo, Folder, checksum_of, file_checksum, info
from beam_pipelines.core.base.json_files import read_versioned, to_json
from beam_pipelines.errors import UserError
from trainer.families.weights import Arrays

FORMAT_VERSION = 2
FOLDER = "checkpoints"
WEIGHTS = "weights.safetensors"
OPTIMIZER = "optimizer.safetensors"

_STATE = "state.json"
# Fields of `State` that have another key in state.json.
_STORED_KEYS = {"selection_loss": "badness"}
# This file exists while a checkpoint is written or removed, to tell a kill from damage.
_UNFINISHED = "unfinished"
# The best checkpoint is kept for this many evaluation sets. Removing posts can make a new set.
_MAX_EVAL_SETS = 3
_STEP_FOLDER = re.compile(rf"{FOLDER}/step-\d+")


class DataVersion(NamedTuple):
    """Which dataset a run has read as one --data, and up to which commit."""

    path: str  # It is only for messages, since a dataset that has moved is still the same.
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


@dataclass(frozen=True)
class State:
    """The content of state.json. With the arrays, it is all that a run needs to resume.

    No random state is stored, since every random choice follows from the seed and these numbers.
    """

    step: int = 0
    rows_seen: int = 0
    # Checkpoints are ranked by it, the lowest first. It is None if this one was not evaluated.
    selection_loss: float | None = None
    eval_digest: str = ""  # It identifies the evaluation set.
    settings: dict[str, Any] | None = None  # The run's flags, so that a change can be reported.
    metrics: dict[str, float] = field(default_factory=dict)  # The results of its evaluation.
    details: Details = Details()
    origin: str | None = None  # The --init_checkpoint that the run began with.
    data: tuple[DataVersion, ...] = ()
    # An earlier checkpoint is preferred to this one only if its loss is lower by more than this.
    selection_margin: float = 0.0


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose state has been read. Its other files are checked when they are needed."""

    folder: Folder  # checkpoints/step-N
    state: State
    sizes: dict[str, int]  # By file name.
    checksums: dict[str, str]  # By file name. A file without one is checked by its size alone.

    @property
    def path(self) -> str:
        return self.folder.path

    def fault(self, files: Iterable[str]) -> str | None:
        """Returns what is wrong with the first of `files` that is not as it was written, if any."""
        for file in files:
            path = self.folder.join(file)
            try:
                file_info = info(path)
                if file_info is None:
                    return f"{path} is missing"
                if file_info.size != self.sizes.get(file):
                    return f"{path} is cut off or damaged"
                if file in self.checksums and _cached_checksum(file_info) != self.checksums[file]:
                    return f"{path} is damaged"
            except FileNotFoundError:  # Its trainer has just pruned it.
                return f"{path} is missing"
        return None

    def read(self, file: str) -> Arrays:
        """Returns the arrays in WEIGHTS or OPTIMIZER."""
        content = self.folder.read(file)
        if file not in self.checksums or checksum_of(content) == self.checksums[file]:
            with contextlib.suppress(safetensors.SafetensorError):
                return safetensors.numpy.load(content)
        raise UserError(f"{self.path}/{file} is damaged. Move {self.path} away to use another.")


class CheckpointChoice(NamedTuple):
    checkpoint: Checkpoint | None  # None if there is no sound one.
    faults: list[str]  # What is wrong with each checkpoint that was passed over.


class Checkpoints:
    """The checkpoints of one model folder. One is "sound" if its files are as they were written."""

    def __init__(self, model_folder: Folder) -> None:
        self._folder = model_folder

    def listed(self) -> tuple[list[Checkpoint], list[str]]:
        """Returns those with a readable state, oldest first, and what is wrong with the others."""
        checkpoints, faults = [], []
        for folder in self._step_folders():
            try:
                if checkpoint := _open(folder):
                    checkpoints.append(checkpoint)
                else:
                    faults.append(f"{folder.join(_STATE)} is damaged")
            except FileNotFoundError:
                if folder.exists(WEIGHTS) and not folder.exists(_UNFINISHED):
                    faults.append(f"{folder.join(_STATE)} is missing")
        return sorted(checkpoints, key=lambda checkpoint: checkpoint.state.step), faults

    def latest(self) -> CheckpointChoice:
        """Chooses the last one from which a run can resume."""
        return self._choose(lambda candidates: candidates[-1], needed_files=(WEIGHTS, OPTIMIZER))

    def best(self) -> CheckpointChoice:
        """Chooses the last that was evaluated, unless an earlier one is clearly better."""
        return self._choose(_best_or_last, needed_files=(WEIGHTS,))

    def save(self, state: State, arrays: dict[str, Arrays], keep: int) -> None:
        """Writes a checkpoint with `arrays`, by file name. Keeps the last `keep`, and the best.

        Until the run's last step, the one with the lowest loss is kept, as it may yet be the best.
        """
        folder = self._folder / checkpoint_name(state.step)
        self._make_room(folder)
        folder.write(_UNFINISHED, b"")
        for file, content in checkpoint_files(state, arrays):
            # A power cut after pruning must not leave the folder without a sound checkpoint.
            folder.write(file, content, durable=True)
        folder.delete([_UNFINISHED])
        self._prune(state, keep)

    def discard(self, after: int, until: int) -> None:
        """Deletes the checkpoints of the steps after the first of these, up to the second."""
        for checkpoint in self.listed()[0]:
            if after < checkpoint.state.step <= until:
                _remove(checkpoint.folder)

    def _prune(self, last: State, keep: int) -> None:
        """A checkpoint that is damaged, or is later than `last`, is neither counted nor deleted."""
        checkpoints, _ = self.listed()
        sound = [
            checkpoint
            for checkpoint in checkpoints
            if checkpoint.state.step <= last.step and not checkpoint.fault(checkpoint.sizes)
        ]
        kept = sound[-keep:]
        if last.step == (last.settings or {}).get("num_train_steps"):
            kept.append(_best_or_last(sound))
        else:
            kept += _lowest_per_eval_set(sound)[:_MAX_EVAL_SETS]
        surplus = [checkpoint.folder for checkpoint in sound if checkpoint not in kept]
        for folder in (*surplus, *filter(_is_unfinished, self._step_folders())):
            _remove(folder)

    def _choose(
        self, prefer: Callable[[list[Checkpoint]], Checkpoint], needed_files: tuple[str, ...]
    ) -> CheckpointChoice:
        """Takes the preferred checkpoint, passing over those whose needed files are damaged."""
        candidates, faults = self.listed()
        while candidates:
            checkpoint = prefer(candidates)
            fault = checkpoint.fault(needed_files)
            if fault is None:
                return CheckpointChoice(checkpoint, faults)
            candidates.remove(checkpoint)
            faults.append(fault)
        return CheckpointChoice(None, faults)

    def _step_folders(self) -> list[Folder]:
        names = self._folder.names(FOLDER)
        return [self._folder / name for name in names if _STEP_FOLDER.fullmatch(name)]

    def _make_room(self, folder: Folder) -> None:
        """Clears the folder that a checkpoint is about to be written to.

        A run that passed over a damaged checkpoint comes to that step again. Some of the old files
        may be sound, so they are moved aside and not deleted.
        """
        if folder.exists(WEIGHTS) and not (_is_unfinished(folder) or os.path.islink(folder.path)):
            name = folder.path.removeprefix(f"{self._folder.path}/")
            candidates = (f"{name}.passed-over-{number}" for number in itertools.count(1))
            aside = next(other for other in candidates if (self._folder / other).is_empty())
            for file in filter(folder.exists, (WEIGHTS, OPTIMIZER, _STATE)):
                self._folder.move(f"{name}/{file}", f"{aside}/{file}")
        if folder.is_folder() or os.path.islink(folder.path):
            _remove(folder)


def checkpoint_name(step: int) -> str:
    return f"{FOLDER}/step-{step:08}"


def checkpoint_files(state: State, arrays: dict[str, Arrays]) -> Iterator[tuple[str, bytes]]:
    """Yields each file's name and content, one at a time since they are large, state.json last."""
    sizes, checksums = {}, {}
    for file, file_arrays in arrays.items():
        content = to_safetensors(file_arrays)
        sizes[file], checksums[file] = len(content), checksum_of(content)
        yield file, content
    record = {
        "format_version": FORMAT_VERSION,
        **_state_to_json(state),
        "sizes": sizes,
        "checksums": checksums,
    }
    # The checksum is of the record as a reader will see it, in which a NaN has become null.
    record["checksum"] = _record_checksum(orjson.loads(to_json(record)))
    yield _STATE, to_json(record)


def to_safetensors(arrays: Arrays, metadata: dict[str, str] | None = None) -> bytes:
    """Returns the arrays as a safetensors file of float32.

    The library's own writer makes a second copy, which would be the peak of a run's memory.
    """
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    tensors, size = [], 0
    for name, array in arrays.items():
        tensors.append(tensor := np.asarray(array, "<f4", order="C"))
        offsets = [size, size := size + tensor.nbytes]
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": offsets}
    text = orjson.dumps(header)
    text += b" " * (-len(text) % 8)  # The tensors start at a multiple of eight bytes.
    return b"".join([len(text).to_bytes(8, "little"), text, *(tensor.data for tensor in tensors)])


def _open(folder: Folder) -> Checkpoint | None:
    """Returns None if state.json is damaged. Raises FileNotFoundError if it is missing."""
    try:
        record = orjson.loads(folder.read(_STATE))
        if record["format_version"] > FORMAT_VERSION:
            read_versioned(folder, _STATE, FORMAT_VERSION)  # It raises the advice to upgrade.
        if _is_format_1(record):
            record["checksums"] = {}
        else:
            stored_checksum = record.pop("checksum")
            if stored_checksum != _record_checksum(record):
                return None
        return Checkpoint(folder, _state_from_json(record), record["sizes"], record["checksums"])
    except (ValueError, KeyError, TypeError, NotADirectoryError):
        return None


def _is_format_1(record: dict[str, Any]) -> bool:
    """Format 1 has the files' sizes, but no checksums. With one, a low version is damage."""
    return record["format_version"] <= 1 and "checksum" not in record


def _state_to_json(state: State) -> dict[str, Any]:
    values = asdict(state)
    values["details"] = state.details.to_json()
    values["data"] = [version._asdict() for version in state.data]
    return {_STORED_KEYS.get(name, name): value for name, value in values.items()}


def _state_from_json(record: dict[str, Any]) -> State:
    """Keys that this release does not know are ignored."""
    values = {}
    for state_field in fields(State):
        key = _STORED_KEYS.get(state_field.name, state_field.name)
        if key in record:
            values[state_field.name] = record[key]
    values["details"] = msgspec.convert(record.get("details", {}), Details)
    values["data"] = tuple(DataVersion(**version) for version in record.get("data", ()))
    return State(**values)


def _record_checksum(record: dict[str, Any]) -> str:
    """Uses Python's own JSON, whose spelling of numbers stays the same from release to release."""
    return checksum_of(json.dumps(record, sort_keys=True).encode())


@functools.lru_cache(4096)
def _cached_checksum(file: FileInfo) -> str:
    """Every save, and every refresh of the web page, asks about the same large files."""
    return file_checksum(file.path)


def _is_unfinished(folder: Folder) -> bool:
    """True if the folder is what a kill left of writing or removing a checkpoint."""
    is_empty = os.path.isdir(folder.path) and folder.is_empty()
    return is_empty or (folder.exists(_UNFINISHED) and not folder.exists(_STATE))


def _remove(folder: Folder) -> None:
    """Deletes only the files that a checkpoint has. If the folder is a link, only the link goes."""
    if os.path.islink(folder.path):
        folder.delete_all()
        return
    folder.write(_UNFINISHED, b"")
    for file in (_STATE, WEIGHTS, OPTIMIZER, _UNFINISHED):
        folder.delete_with_drafts([file])
    folder.delete_if_empty()


def _best_or_last(checkpoints: list[Checkpoint]) -> Checkpoint:
    """A few hundred rows often rank an undertrained checkpoint first, so the last has a margin."""
    evaluated = [each for each in checkpoints if each.state.selection_loss is not None]
    if not evaluated:
        return checkpoints[-1]
    last, lowest = evaluated[-1], _lowest_per_eval_set(evaluated)[0]
    assert last.state.selection_loss is not None and lowest.state.selection_loss is not None
    lead = last.state.selection_loss - lowest.state.selection_loss
    return lowest if lead > last.state.selection_margin else last


def _lowest_per_eval_set(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Returns the checkpoint with the lowest loss on each evaluation set, the latest set first.

    Losses on different rows cannot be compared. Of equal losses, the later checkpoint wins.
    """
    best: dict[str, Checkpoint] = {}
    lowest_loss: dict[str, float] = {}
    for checkpoint in reversed(checkpoints):
        eval_set, loss = checkpoint.state.eval_digest, checkpoint.state.selection_loss
        if loss is not None and (eval_set not in best or loss < lowest_loss[eval_set]):
            best[eval_set], lowest_loss[eval_set] = checkpoint, loss
    return list(best.values())
