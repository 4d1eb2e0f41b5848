"""Decides what a run starts from: its own checkpoint, another model's weights, or nothing."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from beam_pipelines.core.base.files import info, read_file
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from trainer.families import family_of
from trainer.families.config import LabelColumn, ModelConfig, differences
from trainer.families.config_files import parse_config, preset_names, read_preset
from trainer.families.family import Kind
from trainer.model_folder.checkpoints import Checkpoint
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained, check_tokenizer
from trainer.training.data.compatibility import check_normalizer
from trainer.training.options import RunOptions


@dataclass(frozen=True)
class Start:
    folder: ModelFolder
    config: ModelConfig
    preprocessing: Preprocessing
    resumed: Checkpoint | None = None  # The folder's own.
    borrowed: Pretrained | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)  # For the folder, once it is locked.
    details: Mapping[str, Any] = field(default_factory=dict)  # For each of its checkpoints.


def choose_start(
    options: RunOptions,
    model: str | None,
    preprocessing: Preprocessing | None,
    open_pretrained: Callable[[str], Pretrained],
    label_columns: tuple[LabelColumn, ...] = (),
    overridden: Collection[str] = (),
    default: str = "bert-mini",
) -> Start:
    """`model` is the value of --model, less the `overridden` keys, which flags or the data decide.
    `preprocessing` is the data's, or None for the model's."""
    folder = ModelFolder.at(options.model_dir)
    own = folder.best_checkpoint() if options.eval_only else folder.checkpoint_to_resume()
    if own:
        advice = "To start afresh, name a new --model_dir."
        preprocessing = preprocessing or folder.preprocessing
        check_tokenizer(folder.path, folder.preprocessing, preprocessing, advice)
        if not options.eval_only:  # Foreign records, whose normalizer is unknown, can be scored.
            check_normalizer(folder.path, folder.preprocessing, preprocessing, advice)
        _check_config(folder.path, folder.config, model, overridden, advice)
        if folder.config.label_columns != label_columns:
            held = "with other labels" if label_columns else "and not a language model"
            held = f"a classifier {held}" if folder.config.label_columns else "a language model"
            raise UserError(f"{folder.path} holds {held}.\n{advice}")
        _check_origin(folder, own.state.origin, options.init_checkpoint, advice)
        return Start(folder, folder.config, preprocessing, resumed=own)

    if options.init_checkpoint:
        source = open_pretrained(options.init_checkpoint)
        _check_config(source.name, source.config, model, overridden, "Leave out --model.")
        source = source.with_labels(label_columns)
        if preprocessing:
            source = source.with_preprocessing(preprocessing)
        elif label_columns:
            source = source.for_posts()
        return Start(folder, source.config, source.preprocessing, borrowed=source)
    if preprocessing is None:
        raise UserError(
            "Give --init_checkpoint, the model to start from. For random weights, give "
            "--preprocessing and --model instead."
        )
    config = read_config(model or default, preprocessing.tokenizer.vocab_size)
    return Start(folder, replace(config, label_columns=label_columns), preprocessing)


def kind_to_start(
    options: RunOptions,
    model: str | None,
    preprocessing: Preprocessing | None,
    open_pretrained: Callable[[str], Pretrained],
) -> Kind | None:
    """The kind of model that `choose_start` will find, if it finds one."""
    folder = ModelFolder.at(options.model_dir)
    if folder.checkpoints.latest().checkpoint:
        return family_of(folder.config).kind
    if options.init_checkpoint:
        return family_of(open_pretrained(options.init_checkpoint).config).kind
    if model and preprocessing:
        return family_of(read_config(model, preprocessing.tokenizer.vocab_size)).kind
    return None


def read_config(model: str, vocab_size: int) -> ModelConfig:
    if model in preset_names():
        return parse_config(read_preset(model), model, vocab_size)
    if not info(model) or os.path.isdir(model):
        raise UserError(
            f"--model={model} is neither a JSON file nor a preset ({', '.join(preset_names())}). "
            "To start from a trained model, use --init_checkpoint."
        )
    return parse_config(read_file(model), model, vocab_size)


def _check_origin(folder: ModelFolder, origin: str | None, asked: str | None, advice: str) -> None:
    same = [os.path.realpath(path) for path in (origin, folder.path) if path]
    if asked and os.path.realpath(asked) not in same:
        raise UserError(
            f"{folder.path} holds a run that started from {origin or 'other weights'}, and "
            f"not from {asked}.\nTo resume it, leave out --init_checkpoint. {advice}"
        )


def _check_config(
    name: str, config: ModelConfig, model: str | None, overridden: Collection[str], advice: str
) -> None:
    if not model:
        return
    asked = read_config(model, config.vocab_size)
    if changed := differences(config, asked, overridden):
        raise UserError(f"{name} holds another model than --model: {'; '.join(changed)}.\n{advice}")
