"""Decides what a run starts from: its own checkpoint, another model's weights, or random ones."""

import os
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from beam_pipelines.core.base.files import info, read_file
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from trainer.exchange.opening import open_pretrained
from trainer.families.config import LabelColumn, ModelConfig, config_differences
from trainer.families.config_files import parse_config, preset_names, read_preset
from trainer.model_folder.checkpoints import Checkpoint, DataVersion
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained, check_tokenizer
from trainer.training.options import RunOptions

_START_AFRESH = "To start afresh, name a new --model_dir."


@dataclass(frozen=True)
class Start:
    """The model that a run begins with. With neither of the two sources, its weights are random."""

    folder: ModelFolder
    config: ModelConfig
    preprocessing: Preprocessing
    resumed: Checkpoint | None = None  # A checkpoint of `folder`.
    pretrained: Pretrained | None = None  # The model that --init_checkpoint names.
    origin: str | None = None  # The --init_checkpoint that the run was first given.

    @property
    def step(self) -> int:
        """How many updates the run has already made."""
        return self.resumed.state.step if self.resumed else 0

    @property
    def is_trained(self) -> bool:
        """False if the run begins with random weights."""
        return bool(self.resumed or self.pretrained)

    @property
    def settings(self) -> dict[str, Any]:
        """The `Plan.settings` with which a resumed run was saved. A new run has none."""
        return (self.resumed and self.resumed.state.settings) or {}

    def check_same_data(self, data: Sequence[DataVersion]) -> None:
        """Refuses to resume on other data. The same data may have moved, or gained commits."""
        before = self.resumed.state.data if self.resumed else ()
        model = self.folder.path
        advice = f"To go on from its weights, give --init_checkpoint={model} and a new --model_dir."
        if before and {part.id for part in before} != {part.id for part in data}:
            names = " and ".join(part.path for part in before)
            raise UserError(
                f"{model} was trained on other data: what was then in {names}. {advice}"
            )
        commits_read = {part.id: part.commit for part in before}
        for part in data:
            if part.commit < commits_read.get(part.id, 0):
                raise UserError(
                    f"{part.path} ends at commit {part.commit:,}, but {model} has read it up to "
                    f"commit {commits_read[part.id]:,}. {advice}"
                )


class StartFinder:
    """Looks in --model_dir, then at --init_checkpoint, and then at --model.

    `model` is the value of --model. `preprocessing` is that of the data, or None to take the
    model's own.
    """

    def __init__(
        self, options: RunOptions, model: str | None, preprocessing: Preprocessing | None
    ) -> None:
        self._options, self._model, self._preprocessing = options, model, preprocessing
        self._folder = ModelFolder.at(options.model_dir)

    def peek_config(self) -> ModelConfig | None:
        """Returns the config that `find` will start from, before any label is known."""
        if self._folder.checkpoints.latest().checkpoint:
            return self._folder.config
        if self._options.init_checkpoint:
            return self._init_checkpoint.config
        if self._model and self._preprocessing:
            return read_config(self._model, self._preprocessing.tokenizer.vocab_size)
        return None

    def find(
        self,
        label_columns: tuple[LabelColumn, ...] = (),
        overridden: Collection[str] = (),
        default_model: str = "bert-mini",
    ) -> Start:
        """Refuses a --model that contradicts the weights, but for the `overridden` config keys."""
        folder = self._folder
        if self._options.eval_only:
            return self._resume(folder.best_checkpoint(), label_columns, overridden)
        if checkpoint := folder.checkpoint_to_resume():
            return self._resume(checkpoint, label_columns, overridden)
        if self._options.init_checkpoint:
            return self._continue(label_columns, overridden)
        if self._preprocessing is None:
            raise UserError(
                "Give --init_checkpoint, the model to start from. For random weights, give "
                "--preprocessing and --model instead."
            )
        config = read_config(self._model or default_model, self._preprocessing.tokenizer.vocab_size)
        return Start(folder, replace(config, label_columns=label_columns), self._preprocessing)

    @cached_property
    def _init_checkpoint(self) -> Pretrained:
        assert self._options.init_checkpoint
        return open_pretrained(self._options.init_checkpoint)

    def _resume(
        self,
        checkpoint: Checkpoint,
        label_columns: tuple[LabelColumn, ...],
        overridden: Collection[str],
    ) -> Start:
        folder, origin = self._folder, checkpoint.state.origin
        preprocessing = self._preprocessing or folder.preprocessing
        check_tokenizer(folder.path, folder.preprocessing, preprocessing, _START_AFRESH)
        # Another tool's records have no known normalizer, and can still be scored.
        if not self._options.eval_only:
            check_normalizer(folder.path, folder.preprocessing, preprocessing, _START_AFRESH)
        self._check_model_flag(folder.path, folder.config, overridden, _START_AFRESH)
        if folder.config.label_columns != label_columns:
            if not folder.config.is_classifier:
                held = "a language model"
            elif label_columns:
                held = "a classifier with other labels"
            else:
                held = "a classifier and not a language model"
            raise UserError(f"{folder.path} holds {held}.\n{_START_AFRESH}")
        self._check_origin(origin)
        return Start(folder, folder.config, preprocessing, resumed=checkpoint, origin=origin)

    def _continue(
        self, label_columns: tuple[LabelColumn, ...], overridden: Collection[str]
    ) -> Start:
        source = self._init_checkpoint
        self._check_model_flag(source.name, source.config, overridden, "Leave out --model.")
        source = source.with_labels(label_columns)
        if self._preprocessing:
            source = source.with_preprocessing(self._preprocessing)
        elif label_columns:
            source = source.with_light_profile()
        origin = self._options.init_checkpoint
        return Start(
            self._folder, source.config, source.preprocessing, pretrained=source, origin=origin
        )

    def _check_origin(self, origin: str | None) -> None:
        asked, folder = self._options.init_checkpoint, self._folder.path
        accepted = [os.path.realpath(path) for path in (origin, folder) if path]
        if asked and os.path.realpath(asked) not in accepted:
            raise UserError(
                f"{folder} holds a run that started from {origin or 'other weights'}, and "
                f"not from {asked}.\nTo resume it, leave out --init_checkpoint. {_START_AFRESH}"
            )

    def _check_model_flag(
        self, name: str, config: ModelConfig, overridden: Collection[str], advice: str
    ) -> None:
        if not self._model:
            return
        asked = read_config(self._model, config.vocab_size)
        if changed := config_differences(config, asked, overridden):
            raise UserError(
                f"{name} holds another model than --model: {'; '.join(changed)}.\n{advice}"
            )


def read_config(model: str, vocab_size: int) -> ModelConfig:
    """Reads the value of --model, which is the name of a preset or the path of a JSON file."""
    if model in preset_names():
        return parse_config(read_preset(model), model, vocab_size)
    if not info(model) or os.path.isdir(model):
        raise UserError(
            f"--model={model} is neither a JSON file nor a preset ({', '.join(preset_names())}). "
            "To start from a trained model, use --init_checkpoint."
        )
    return parse_config(read_file(model), model, vocab_size)


def check_normalizer(name: str, actual: Preprocessing, wanted: Preprocessing, advice: str) -> None:
    """Refuses the model or dataset called `name` if its normalizer is not the wanted one."""
    wanted_values = asdict(wanted.settings)
    changed = [
        f"{key} is {value}, not {wanted_values[key]}"
        for key, value in asdict(actual.settings).items()
        if value != wanted_values[key]
    ]
    if changed:
        raise UserError(f"{name} has another normalizer: its {'; '.join(changed)}.\n{advice}")
