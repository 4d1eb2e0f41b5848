"""Finds the files, datasets and models that the page offers, the newest first."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.commits import MANIFEST
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.file_names import is_data_file
from beam_pipelines.errors import UserError
from trainer.families import task_of
from trainer.families.config import ModelConfig
from trainer.families.config_files import parse_config
from trainer.model_folder.folder import ModelFolder
from trainer.web import published
from trainer.web.folders import Folders, is_sendable
from trainer.web.settings import Settings

Kind = Literal["file", "dataset", "model"]

_LABELLING = ("classify", "infill")

# A --folder may be a whole home folder. What lies beyond these can still be typed.
_DEEPEST, _MOST_FOLDERS, _MOST_FILES_IN_A_FOLDER = 3, 500, 200


class _Entry(NamedTuple):
    kind: Kind
    path: Path
    dated_by: Path


@dataclass(frozen=True)
class Catalog:
    folders: Folders
    settings: Settings

    def paths(self, kind: Kind) -> list[str]:
        own = (self.settings.data_folder, self.settings.model_folder)
        roots = (*(self.folders.workdir / each for each in own), *self.folders.roots)
        dates = {}
        for entry in (entry for root in roots for entry in self._below(root) if entry.kind == kind):
            try:
                path = self.folders.spell(self.folders.allowed(entry.path))
                dates[path] = entry.dated_by.stat().st_mtime
            except (UserError, OSError):  # A link that leads outside, or nowhere.
                continue
        return sorted(dates, key=dates.__getitem__, reverse=True)

    def dataset(self, dataset: str) -> Dataset:
        return Dataset.read(Folder(str(self.folders.allowed(dataset))))

    def can_mask(self, dataset: str) -> bool:
        preprocessing = Preprocessing.read(Folder(str(self.folders.allowed(dataset))))
        return preprocessing.tokenizer.special.mask is not None

    def is_our_own(self, model: str) -> bool:
        """Rather than a published model, or a folder in Hugging Face's format."""
        return (self.folders.workdir / model / "preprocessing").is_dir()

    def can_label(self, model: str) -> bool:
        """A BART writes its labels, and another program's model may have a head of its own."""
        try:
            return not self.is_our_own(model) or task_of(self.config(model)) in _LABELLING
        except (UserError, OSError):  # Running it says why.
            return True

    def config(self, model: str) -> ModelConfig:
        if published.is_hub_name(model, self.folders):
            file = Path(published.small_files(model).join("config.json"))
        else:
            file = self.folders.allowed(Path(model, "config.json"))
        if not file.is_file():
            raise UserError(f"{model} is not a model folder: it has no config.json.")
        return parse_config(file.read_bytes(), f"{model}/config.json")

    def _below(self, root: Path) -> Iterator[_Entry]:
        skipped = (self.folders.private, self.folders.exports)
        for at, subfolders, files in islice(os.walk(root), _MOST_FOLDERS):
            folder = Path(at)
            if "preprocessing" in subfolders or "model.safetensors" in files:
                subfolders.clear()
                if MANIFEST in files:
                    yield _Entry("dataset", folder, folder / MANIFEST)
                elif "model.safetensors" in files or _has_a_checkpoint(folder):
                    yield _Entry("model", folder, folder / "config.json")
                continue
            is_deepest = len(folder.relative_to(root).parts) == _DEEPEST
            subfolders[:] = sorted(
                name
                for name in subfolders
                if not (is_deepest or name.startswith((".", "_")) or folder / name in skipped)
            )
            names = [name for name in sorted(files) if is_data_file(name) and is_sendable(name)]
            for name in names[:_MOST_FILES_IN_A_FOLDER]:
                yield _Entry("file", folder / name, folder / name)


def _has_a_checkpoint(folder: Path) -> bool:
    try:
        return bool(ModelFolder(str(folder)).checkpoints.listed()[0])
    except (UserError, OSError):  # Of a later release, or another user's.
        return False
