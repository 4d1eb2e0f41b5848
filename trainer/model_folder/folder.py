"""Reads and writes model folders.

A model folder holds config.json, preprocessing/, checkpoints/, metrics.jsonl, logs/ and, once it
has been scored, scores.json. A classifier also has calibration.json, and may have folds/. It works
wherever it is copied.
"""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import orjson

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder, checksum_of
from beam_pipelines.core.base.json_files import read_json, read_versioned, to_json
from beam_pipelines.core.normalizers.lexicon import LEXICON_FILES
from beam_pipelines.core.preprocessing import (
    PREPROCESSING_FOLDER,
    PREPROCESSING_SETTINGS,
    Preprocessing,
)
from beam_pipelines.core.tokenizers.tokenizer import TOKENIZER_FILES
from beam_pipelines.errors import UserError
from trainer.families.config import ModelConfig, TrainingDefaults
from trainer.families.config_files import parse_config
from trainer.families.weights import Arrays
from trainer.model_folder import checkpoints
from trainer.model_folder.calibration import Calibration
from trainer.model_folder.checkpoints import (
    OPTIMIZER,
    WEIGHTS,
    Checkpoint,
    CheckpointChoice,
    Checkpoints,
    Details,
    State,
)
from trainer.model_folder.lease import LEASE, Lease

FORMAT_VERSION = 1
CONFIG = "config.json"
METRICS = "metrics.jsonl"

_SCORES = "scores.json"
_SCORES_FORMAT_VERSION = 1

# This key of the config holds the checksum of the preprocessing's settings file, which in turn
# holds the checksums of the other preprocessing files.
_PREPROCESSING_CHECKSUM = "preprocessing_checksum"
_FILL_JOURNAL = "unfinished.json"  # It lists the files that `fill` is writing.


class ModelFolder(Folder):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.checkpoints = Checkpoints(self)
        self._lease: Lease | None = None
        self._reported_faults: set[str] = set()

    @cached_property
    def config(self) -> ModelConfig:
        self._read_stored_config()  # It refuses a wrong path, or a later format.
        return parse_config(self.read(CONFIG), self.join(CONFIG))

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """The normalizer and tokenizer that the model was trained with. A change is refused."""
        name = PREPROCESSING_SETTINGS
        expected = self._read_stored_config().get(_PREPROCESSING_CHECKSUM)
        if expected and not (self.exists(name) and checksum_of(self.read(name)) == expected):
            raise UserError(
                f"{self.join(name)} is missing or has changed since the model was trained. "
                "Restore it from a copy of the model, or from its dataset."
            )
        return Preprocessing.read(self)

    def best_checkpoint(self) -> Checkpoint:
        """Returns the checkpoint that everything uses, except a run that resumes."""
        _ = self.config  # A wrong path deserves the plainer message.
        best = self.checkpoints.best()
        if best.checkpoint:
            return self._report_faults(best)
        if best.faults:
            raise UserError(f"{best.faults[0]}, and the model has no sound checkpoint.")
        raise UserError(f"{self.path} has no finished checkpoint yet. Train it for longer.")

    def checkpoint_to_resume(self) -> Checkpoint | None:
        """Returns the latest checkpoint, or None if a new run can begin here and lose nothing."""
        if not self.exists(CONFIG):
            written_by_a_run = (
                PREPROCESSING_FOLDER,
                METRICS,
                checkpoints.FOLDER,
            )
            if taken := [name for name in self.names("") if name in written_by_a_run]:
                raise UserError(
                    f"{self.path} holds {taken[0]} but is not a model folder. "
                    "Name a new --model_dir."
                )
            return None
        self._read_stored_config()  # It refuses a later format.
        latest = self.checkpoints.latest()
        if latest.checkpoint:
            return self._report_faults(latest)
        if latest.faults:
            advice = "Name a new --model_dir."
            if self.checkpoints.best().checkpoint:
                advice += f" To start from these weights, add --init_checkpoint={self.path}."
            raise UserError(f"{latest.faults[0]}, so the run cannot resume. {advice}")
        return None

    def fold(self, index: int) -> "ModelFolder":
        """Returns the folder of the model that a run with --folds trains without that fold."""
        return ModelFolder.at(self.join(f"folds/{index + 1}"))

    def is_calibrated(self) -> bool:
        """True once a fine-tuning run has finished, and has fitted its calibration."""
        calibration = Calibration.read(self)
        return bool(calibration and calibration.rows)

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
        """Writes the config and the preprocessing of a new run."""
        if self.exists(CONFIG):  # An earlier attempt never reached a checkpoint.
            (self / PREPROCESSING_FOLDER).delete([*LEXICON_FILES, *TOKENIZER_FILES])
        for name, content in _config_and_preprocessing_files(config, preprocessing).items():
            self.write(name, content, durable=True)

    def write_training_defaults(self, training: TrainingDefaults) -> None:
        """Stores a run's settings in config.json, as the defaults for resuming it."""
        stored = self._read_stored_config() | {"training": training}
        self.write(CONFIG, to_json(stored), durable=True)

    def save(self, state: State, arrays: dict[str, Arrays], keep: int) -> None:
        """Saves a checkpoint, as `Checkpoints.save` does, if this is still the only writer."""
        self._confirm_lease()
        self.checkpoints.save(state, arrays, keep)

    def write_metrics(self, lines: list[bytes]) -> None:
        """Rewrites the whole file: a bucket cannot append, and a kill must leave no half line."""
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
        """Refuses a folder that holds anything but the remains of a killed `fill`."""
        if not (self.is_empty() or self.exists(_FILL_JOURNAL) or self.names("") == [LEASE]):
            raise UserError(f"{self.path} is not an empty folder. Name a new --output.")

    def fill(self, files: dict[str, bytes]) -> None:
        """Writes a whole model, in any format, or nothing. What a kill left is cleared first."""
        with self.lock():
            self.check_fillable()
            self._undo_fill()
            self.check_fillable()
            try:
                self.write(_FILL_JOURNAL, to_json(list(files)), durable=True)
                # The config goes last, since no program takes a folder without one for a model.
                for name in sorted(files, key=lambda name: name == CONFIG):
                    self.write(name, files[name], durable=True)
            except BaseException:
                self._undo_fill()
                raise
            self.delete([_FILL_JOURNAL])

    def _read_stored_config(self) -> dict[str, Any]:
        if not self.exists(CONFIG):
            raise UserError(
                f"{self.path} is not a model folder: it has no {CONFIG}. "
                "Make one with rondine-train."
            )
        return read_versioned(self, CONFIG, FORMAT_VERSION)

    def _report_faults(self, choice: CheckpointChoice) -> Checkpoint:
        """Says, once each, which checkpoints were passed over. Returns the chosen one."""
        for fault in choice.faults:
            if fault not in self._reported_faults:
                say(f"{fault}, so that checkpoint is passed over.")
        self._reported_faults.update(choice.faults)
        assert choice.checkpoint
        return choice.checkpoint

    def _confirm_lease(self) -> None:
        if self._lease:
            self._lease.confirm()

    def _undo_fill(self) -> None:
        if self.exists(_FILL_JOURNAL):
            names = orjson.loads(self.read(_FILL_JOURNAL))
            self.purge([name for name in names if ".." not in name])
            self.purge([_FILL_JOURNAL])


def new_scores(step: int) -> dict[str, Any]:
    """Returns a scores.json for the checkpoint at `step`, with no figures in it yet."""
    return {"format_version": _SCORES_FORMAT_VERSION, "step": step}


def converted_files(
    config: ModelConfig,
    preprocessing: Preprocessing,
    weights: Arrays,
    details: Details,
) -> dict[str, bytes]:
    """Returns the files of a model folder that holds these weights as its step 0."""
    files = checkpoints.checkpoint_files(State(details=details), {WEIGHTS: weights, OPTIMIZER: {}})
    checkpoint = {f"{checkpoints.checkpoint_name(0)}/{name}": content for name, content in files}
    return _config_and_preprocessing_files(config, preprocessing) | checkpoint


def _config_and_preprocessing_files(
    config: ModelConfig, preprocessing: Preprocessing
) -> dict[str, bytes]:
    """The config comes first, since it marks the folder as a model's."""
    files = preprocessing.files
    checksum = checksum_of(files[PREPROCESSING_SETTINGS])
    stored = {
        "format_version": FORMAT_VERSION,
        **config.to_json(),
        _PREPROCESSING_CHECKSUM: checksum,
    }
    return {CONFIG: to_json(stored), **files}
