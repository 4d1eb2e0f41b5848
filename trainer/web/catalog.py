"""Finds the files, datasets and models that the page offers, and reads what they are."""

import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import filterfalse, islice
from pathlib import Path
from typing import Literal, NamedTuple

from beam_pipelines.core.base import hub
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.commits import MANIFEST
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.file_names import is_data_file
from beam_pipelines.core.tokenizers.loading import SMALL_FILES
from beam_pipelines.errors import UserError
from trainer.families import family_of
from trainer.families.config import ModelConfig
from trainer.families.config_files import parse_config
from trainer.families.family import DECODER
from trainer.model_folder.checkpoints import Details
from trainer.model_folder.folder import ModelFolder
from trainer.web.folders import PAGE_FOLDERS, AllowedFolders, is_valid_argument
from trainer.web.sheets import sheet_delimiter

EntryKind = Literal["file", "dataset", "model"]

# The page suggests these published models, by their names on the Hugging Face hub.
GPT2 = "openai-community/gpt2"
FINETUNABLE_HUB_MODELS = {
    "FacebookAI/xlm-roberta-base": "multilingual, 278M",
    "FacebookAI/roberta-base": "English, 125M",
    "answerdotai/ModernBERT-base": "English, 150M",
    "distilbert/distilbert-base-uncased": "English, 66M",
    "google/bert_uncased_L-2_H-128_A-2": "English, 4M, for a quick try",
    "google-bert/bert-base-uncased": "English, 110M",
    "google-bert/bert-base-multilingual-cased": "multilingual, 178M",
    "facebook/bart-base": "rewrites English, 139M",
}
HUB_MODELS = FINETUNABLE_HUB_MODELS | {
    "distilbert/distilgpt2": "writes English, 82M",
    GPT2: "writes English, 124M",
    f"{GPT2}-medium": "writes English, 355M",
    f"{GPT2}-large": "writes English, 774M",
    f"{GPT2}-xl": "writes English, 1.5B",
}

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*)?")

# A --folder may be a whole home folder. What lies beyond these limits can still be typed.
_MAX_DEPTH = 3
_MAX_FOLDERS = 500
_MAX_FILES_PER_FOLDER = 200


class _Entry(NamedTuple):
    kind: EntryKind
    path: Path
    dated_file: Path  # The entry is as old as this file.


@dataclass(frozen=True)
class Catalog:
    """Looks into the allowed folders. Its methods take paths as a browser sends them."""

    folders: AllowedFolders
    output_folders: tuple[str, ...]  # They are searched too, however deep they lie.

    def paths(self, kind: EntryKind) -> list[str]:
        """Returns the files, datasets or models as arguments, the newest first."""
        roots = [self.folders.workdir / folder for folder in self.output_folders]
        roots += self.folders.roots
        entries = (entry for root in roots for entry in self._walk(root) if entry.kind == kind)
        mtimes = {}
        for entry in entries:
            try:
                path = self.folders.as_argument(self.folders.resolve(entry.path))
                mtimes[path] = entry.dated_file.stat().st_mtime
            except (UserError, OSError):  # It is a link that leads outside, or nowhere.
                continue
        return sorted(mtimes, key=mtimes.__getitem__, reverse=True)

    def sheets(self) -> list[str]:
        """Returns the CSV files that have a sheet's columns."""
        return list(filter(self.is_sheet, self.paths("file")))

    def posts(self) -> list[str]:
        """Returns what a model can label, or a sheet be drawn from."""
        return [*filterfalse(self.is_sheet, self.paths("file")), *self.paths("dataset")]

    def is_sheet(self, path: str) -> bool:
        try:
            return bool(sheet_delimiter(self.folders.resolve(path)))
        except (UserError, OSError):
            return False

    def has_folds(self, model: str) -> bool:
        """True for a classifier that was fine-tuned with --folds."""
        return os.path.isdir(self.folders.workdir / model / "folds")

    def dataset(self, dataset: str) -> Dataset:
        return Dataset.read(Folder(str(self.folders.resolve(dataset))))

    def preprocessing(self, dataset_or_model: str) -> Preprocessing:
        return Preprocessing.read(Folder(str(self.folders.resolve(dataset_or_model))))

    def has_mask_token(self, dataset: str) -> bool:
        return self.preprocessing(dataset).tokenizer.special.mask is not None

    def is_hub_name(self, name: str) -> bool:
        """True for owner/model, unless the commands would find a folder of that name first."""
        owner = name.partition("/")[0]
        is_local = owner in PAGE_FOLDERS or os.path.lexists(self.folders.workdir / owner)
        return bool(_HUB_NAME.fullmatch(name)) and not is_local

    def is_rondine_model(self, model: str) -> bool:
        """True for a model folder, and False for a hub name or a Hugging Face folder."""
        return (self.folders.workdir / model / "preprocessing").is_dir()

    def is_classifier(self, model: str) -> bool:
        """Another program's model counts as one, since its config may not show its head."""
        try:
            return not self.is_rondine_model(model) or self.config(model).is_classifier
        except (UserError, OSError):  # Running it says why.
            return True

    def can_label(self, model: str) -> bool:
        """True for a classifier, and for a BART that has learnt to write labels."""
        return self.is_classifier(model) or bool(self._details(model).train_file)

    def is_student(self, model: str) -> bool:
        return bool(self._details(model).teacher)

    def can_finetune(self, model: str) -> bool:
        """False for a GPT, which cannot learn labels."""
        try:
            return family_of(self.config(model)).kind is not DECODER
        except (UserError, OSError):  # Running it says why.
            return True

    def config(self, model: str) -> ModelConfig:
        """Returns the config of a local model, or of one on the hub."""
        if self.is_hub_name(model):
            file = Path(_download_without_weights(model).join("config.json"))
        else:
            file = self.folders.resolve(Path(model, "config.json"))
        if not file.is_file():
            raise UserError(f"{model} is not a model folder: it has no config.json.")
        return parse_config(file.read_bytes(), f"{model}/config.json")

    def _details(self, model: str) -> Details:
        """Returns how a local model was made, or no details if that cannot be read."""
        try:
            checkpoints, _ = ModelFolder(str(self.folders.resolve(model))).checkpoints.listed()
        except (UserError, OSError):
            return Details()
        return checkpoints[-1].state.details if checkpoints else Details()

    def _walk(self, root: Path) -> Iterator[_Entry]:
        """Yields what lies below `root`, without going into datasets and models."""
        for parent, subfolders, files in islice(os.walk(root), _MAX_FOLDERS):
            folder = Path(parent)
            if "preprocessing" in subfolders or "model.safetensors" in files:
                subfolders.clear()
                if MANIFEST in files:
                    yield _Entry("dataset", folder, folder / MANIFEST)
                elif "model.safetensors" in files or _has_checkpoint(folder):
                    yield _Entry("model", folder, folder / "config.json")
                continue
            depth = len(folder.relative_to(root).parts)
            is_deepest = depth == _MAX_DEPTH or folder == self.folders.exports
            subfolders[:] = sorted(
                name
                for name in subfolders
                if not (
                    is_deepest
                    or name.startswith((".", "_"))
                    or folder / name == self.folders.private
                )
            )
            names = sorted(name for name in files if is_data_file(name) and is_valid_argument(name))
            if folder == self.folders.exports:  # A zip file there is a model.
                names = [name for name in names if not name.endswith(".zip")]
            for name in names[:_MAX_FILES_PER_FOLDER]:
                yield _Entry("file", folder / name, folder / name)


@functools.cache
def _download_without_weights(name: str) -> Folder:
    """The weights are left for the job to download."""
    return hub.download(name, SMALL_FILES)


def _has_checkpoint(folder: Path) -> bool:
    try:
        checkpoints, _ = ModelFolder(str(folder)).checkpoints.listed()
    except (UserError, OSError):  # A later release wrote it, or it is another user's.
        return False
    return bool(checkpoints)
