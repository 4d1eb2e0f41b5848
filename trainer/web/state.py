"""The server's state, which every tab and every browser shares."""

import threading
import uuid
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import msgspec

from beam_pipelines.errors import UserError
from trainer.training.options import RunOptions
from trainer.web.catalog import Catalog
from trainer.web.folders import AllowedFolders, read_struct, write_struct
from trainer.web.jobs import Job, JobRunner
from trainer.web.model_process import ModelProcess
from trainer.web.sheets import Sheets

# A form's values are keyed by flag. None stands for a blank field, whose flag is left out.
FormValues: TypeAlias = dict[str, Any]
JobBuilder: TypeAlias = Callable[["AppState", FormValues], Job]

_SETTINGS_FILE = "settings.json"


class PageSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The choices of the Settings tab, which are kept between starts."""

    data_folder: str = "data"
    model_folder: str = "models"
    device: str = "auto"
    precision: str = "auto"

    @classmethod
    def read(cls, folders: AllowedFolders) -> tuple[Self, list[str]]:
        """Returns the saved settings, and a warning for each that had to take its default."""
        try:
            saved = read_struct(folders.private / _SETTINGS_FILE, cls)
        except FileNotFoundError:
            return cls(), []
        except UserError as error:
            return cls(), [f"{error} All the settings have their defaults."]
        settings, warnings = cls(), []
        for key, value in msgspec.structs.asdict(saved).items():
            try:
                settings = msgspec.structs.replace(settings, **{key: value}).checked(folders)
            except UserError as error:  # Most likely, a --folder was left out this time.
                warnings.append(f"--{key} in Settings is {getattr(settings, key)} for now. {error}")
        return settings, warnings

    def checked(self, folders: AllowedFolders) -> Self:
        """Refuses bad settings. Returns good ones with their folders written as arguments."""
        RunOptions(model_dir="any", device=self.device, precision=self.precision)  # type: ignore[arg-type]
        arguments = {}
        for key in ("data_folder", "model_folder"):
            path = folders.resolve(getattr(self, key).strip() or getattr(PageSettings(), key))
            arguments[key] = folders.as_argument(path)
            if any(part.exists() and not part.is_dir() for part in (path, *path.parents)):
                raise UserError(f"{arguments[key]} cannot be a folder: a file is in the way.")
        return msgspec.structs.replace(self, **arguments)


class AppState:
    """Holds the allowed folders, the settings, the sheets, the jobs, and the model of Try."""

    def __init__(self, folders: AllowedFolders) -> None:
        self.folders = folders
        self.start_id = uuid.uuid4().hex  # By this, an open page learns of a restart.
        self.settings, self.warnings = PageSettings.read(folders)
        self.sheets = Sheets(folders)
        self.jobs = JobRunner(folders)
        self.model_process = ModelProcess(folders.workdir)
        self._start_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._values_by_job_id: dict[str, FormValues] = {}

    @property
    def catalog(self) -> Catalog:
        return Catalog(self.folders, (self.settings.data_folder, self.settings.model_folder))

    def save_settings(self, settings: PageSettings) -> None:
        checked = settings.checked(self.folders)
        write_struct(self.folders.private / _SETTINGS_FILE, checked)
        self.settings, self.warnings = checked, []

    def start_job(self, kind: str, build_job: JobBuilder, values: FormValues) -> Job:
        """Starts the job for a form. A second click gets the job that the first one started."""
        with self._start_locks[kind]:
            for job in self.jobs.active():
                if job.kind == kind and self._values_by_job_id.get(job.id) == values:
                    return job
            job = build_job(self, values)
            self.jobs.start(job)
            self._values_by_job_id[job.id] = values
        if kind in ("train", "finetune", "distill"):  # They may need all the memory there is.
            self.model_process.unload_if_idle()
        return job
