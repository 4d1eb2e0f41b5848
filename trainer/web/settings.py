"""The choices of the Settings tab, kept between starts."""

import sys
from dataclasses import asdict, dataclass, replace
from typing import Self

from beam_pipelines.errors import UserError
from trainer.training.options import RunOptions
from trainer.web.folders import Folders
from trainer.web.stored import read_record, write_record

_FILE = "settings.json"


@dataclass(frozen=True)
class Settings:
    data_folder: str = "data"
    model_folder: str = "models"
    device: str = "auto"
    precision: str = "auto"

    @classmethod
    def read(cls, folders: Folders) -> Self:
        try:
            return read_record(folders.private / _FILE, cls).checked(folders)
        except FileNotFoundError:
            return cls()
        except UserError as error:  # Most likely, a --folder was left out this time.
            print(f"Using the default settings: {error}", file=sys.stderr)
            return cls()

    def checked(self, folders: Folders) -> Self:
        RunOptions(model_dir="any", device=self.device, precision=self.precision)  # type: ignore[arg-type]
        spelt = {}
        for key in ("data_folder", "model_folder"):
            path = folders.allowed(getattr(self, key).strip() or getattr(Settings, key))
            if any(part.exists() and not part.is_dir() for part in (path, *path.parents)):
                raise UserError(f"{folders.spell(path)} cannot be a folder: a file is in the way.")
            spelt[key] = folders.spell(path)
        return replace(self, **spelt)

    def write(self, folders: Folders) -> None:
        write_record(folders.private / _FILE, asdict(self))
