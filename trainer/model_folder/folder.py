"""The one reader and keeper of model folders. It needs no TensorFlow.

A folder holds config.json, preprocessing/, checkpoints/, metrics.jsonl and logs/, and works
wherever it is copied.
"""

import contextlib
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import orjson

from beam_pipelines.core import preprocessing as preprocessing_files
from beam_pipelines.core.base.files import Folder, checksum_of
from beam_pipelines.core.base.json_files import read_json, read_versioned, to_json
from beam_pipelines.core.normalizers.lexicon import LEXICON_FILES
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.tokenizer import TOKENIZER_FILES
from beam_pipelines.errors import UserError
from trainer.families.config import ModelConfig, TrainingDefaults
from trainer.families.config_files import parse_config
from trainer.model_folder import checkpoints
from trainer.model_folder.checkpoints import (
    OPTIMIZER,
    WEIGHTS,
    Checkpoint,
    Checkpoints,
    Choice,
    Details,
    State,
)
from trainer.model_folder.lease import LEASE, Lease

FORMAT_VERSION = 1
CONFIG = "config.json"
METRICS = "metrics.jsonl"

_SCORES = "scores.json"
_SCORES_FORMAT_VERSION = 1

# A key of the config: the checksum of the file that holds those of the other preprocessing files.
_CHECKSUM = "preprocessing_checksum"
_FILLING = "unfinished.json"  # The files that `fill` is writing.


class ModelFolder(Folder):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.checkpoints = Checkpoints(self)
        self._lease: Lease | None = None
        self._told: set[str] = set()

    @cached_property
    def config(self) -> ModelConfig:
        _ = self._stored_config
        return parse_config(self.read(CONFIG), self.join(CONFIG))

    @cached_property
    def preprocessing(self) -> Preprocessing:
        name, expected = preprocessing_files.SETTINGS, self._stored_config.get(_CHECKSUM)
        if expected and not (self.exists(name) and checksum_of(self.read(name)) == expected):
            raise UserError(
                f"{self.join(name)} is missing or has changed since the model was trained. "
                "Restore it from a copy of the model, or from its dataset."
            )
        return Preprocessing.read(self)

    def best_checkpoint(self) -> Checkpoint:
        """The one that everything but a resumed run uses."""
        _ = self.config  # A wrong path deserves the plainer message.
        best = self.checkpoints.best()
        if best.checkpoint:
            return self._telling(best)
        if best.faults:
            raise UserError(f"{best.faults[0]}, and the model has no sound checkpoint.")
        raise UserError(f"{self.path} has no finished checkpoint yet. Train it for longer.")

    def checkpoint_to_resume(self) -> Checkpoint | None:
        """None if a new run can begin here, overwriting nothing of worth."""
        if not self.exists(CONFIG):
            written = (preprocessing_files.FOLDER, METRICS, checkpoints.FOLDER)
            if taken := [name for name in self.names("") if name in written]:
                raise UserError(
                    f"{self.path} holds {taken[0]} but is not a model folder. "
                    "Name a new --model_dir."
                )
            return None
        _ = self._stored_config
        latest = self.checkpoints.latest()
        if latest.checkpoint:
            return self._telling(latest)
        if latest.faults:
            advice = "Name a new --model_dir."
            if self.checkpoints.best().checkpoint:
                advice += f" To start from these weights, add --init_checkpoint={self.path}."
            raise UserError(f"{latest.faults[0]}, so the run cannot resume. {advice}")
        return None

    def metric_lines(self) -> list[bytes]:
        try:
            return self.read(METRICS).splitlines(keepends=True)
        except FileNotFoundError:
            return []

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps every other writer out, on gs:// too."""
        self._lease = None if self.is_local else Lease(self)
        try:
            with self._lease.held() if self._lease else super().lock():
                yield
        finally:
            self._lease = None

    def begin(self, config: ModelConfig, preprocessing: Preprocessing) -> None:
        if self.exists(CONFIG):  # Of an attempt that never reached a checkpoint.
            (self / preprocessing_files.FOLDER).delete([*LEXICON_FILES, *TOKENIZER_FILES])
        for name, content in _description(config, preprocessing).items():
            self.write(name, content, durable=True)

    def record_run(self, training: TrainingDefaults) -> None:
        self.write(CONFIG, to_json(self._stored_config | {"training": training}), durable=True)

    def save(self, state: State, arrays: dict[str, dict[str, np.ndarray]], keep: int) -> None:
        self._confirm_lease()
        self.checkpoints.save(state, arrays, keep)

    def write_metrics(self, lines: list[bytes]) -> None:
        """The whole file each time: object stores cannot append, and a kill leaves no half line."""
        self._confirm_lease()
        self.write(METRICS, b"".join(lines))

    def read_scores(self, step: int) -> dict[str, Any]:
        """Returns scores.json if it is about the checkpoint at `step`, and otherwise {}."""
        scores = read_json(self, _SCORES) if self.exists(_SCORES) else {}
        return scores if scores.get("step") == step else {}

    def write_scores(self, scores: dict[str, Any]) -> None:
        """Replaces scores.json. `scores` is what `new_scores` returned, with the figures added."""
        self.write(_SCORES, to_json(scores))

    def check_fillable(self) -> None:
        if not (self.is_empty() or self.exists(_FILLING) or self.names("") == [LEASE]):
            raise UserError(f"{self.path} is not an empty folder. Name a new --output.")

    def fill(self, files: dict[str, bytes]) -> None:
        """Writes a whole model, in any format, or nothing. What a kill left is cleared first."""
        with self.lock():
            self.check_fillable()
            self._undo_filling()
            self.check_fillable()
            try:
                self.write(_FILLING, to_json(list(files)), durable=True)
                # No program takes the folder for a model until it has a config.
                for name in sorted(files, key=CONFIG.__eq__):
                    self.write(name, files[name], durable=True)
            except BaseException:
                self._undo_filling()
                raise
            self.delete([_FILLING])

    @property
    def _stored_config(self) -> dict[str, Any]:
        if not self.exists(CONFIG):
            raise UserError(
                f"{self.path} is not a model folder: it has no {CONFIG}. "
                "Make one with rondine-train."
            )
        return read_versioned(self, CONFIG, FORMAT_VERSION)

    def _telling(self, choice: Choice) -> Checkpoint:
        for fault in choice.faults:
            if fault not in self._told:
                print(f"{fault}, so that checkpoint is passed over.", file=sys.stderr)
        self._told.update(choice.faults)
        assert choice.checkpoint
        return choice.checkpoint

    def _confirm_lease(self) -> None:
        if self._lease:
            self._lease.confirm()

    def _undo_filling(self) -> None:
        if self.exists(_FILLING):
            names = orjson.loads(self.read(_FILLING))
            self.purge([name for name in names if ".." not in name])
            self.purge([_FILLING])


def new_scores(step: int) -> dict[str, Any]:
    """Returns a scores.json for the checkpoint at `step`, with no figures in it yet."""
    return {"format_version": _SCORES_FORMAT_VERSION, "step": step}


def converted_files(
    config: ModelConfig,
    preprocessing: Preprocessing,
    weights: dict[str, np.ndarray],
    details: Details,
) -> dict[str, bytes]:
    """Of a model folder whose step 0 is another program's model."""
    files = checkpoints.checkpoint_files(State(details=details), {WEIGHTS: weights, OPTIMIZER: {}})
    step = checkpoints.checkpoint_name(0)
    return _description(config, preprocessing) | {f"{step}/{name}": x for name, x in files}


def _description(config: ModelConfig, preprocessing: Preprocessing) -> dict[str, bytes]:
    """The config comes first, since it marks the folder as a model's."""
    files = preprocessing.files
    checksum = checksum_of(files[preprocessing_files.SETTINGS])
    stored = {"format_version": FORMAT_VERSION, **config.to_json(), _CHECKSUM: checksum}
    return {CONFIG: to_json(stored), **files}
