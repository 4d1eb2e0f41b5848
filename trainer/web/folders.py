"""The folders that the page may use. Every path and name from a browser passes through here.

This module is imported before `confine_process` is called, so it must not import a library that
reads the variables which are set there.
"""

import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from beam_pipelines.core.base.json_files import parse_versioned, to_json
from beam_pipelines.errors import UserError

StructT = TypeVar("StructT", bound=msgspec.Struct)

PAGE_FOLDERS = ("uploads", "data", "models", "exports", "rondine-ui")  # In the work folder.

_FORMAT_VERSION = 1
_GROUP_AND_OTHER_PERMISSIONS = 0o077
_MAX_NAME_LENGTH = 60
_MAX_SUGGESTED_NAME_LENGTH = 50  # This leaves room for a number after it.
_NAME = re.compile(rf"\w[\w.-]{{0,{_MAX_NAME_LENGTH - 1}}}")


@dataclass(frozen=True)
class AllowedFolders:
    """The work folder and each --folder, with their links followed."""

    workdir: Path
    extra: tuple[Path, ...] = ()

    @classmethod
    def open(cls, workdir: str, extra: Sequence[str] = ()) -> Self:
        """Creates what the work folder lacks, and closes it to other accounts."""
        for folder in extra:
            if not folder or not _real_path(folder).is_dir():
                raise UserError(f"--folder={folder} is not a folder.", flag="folder")
        folders = cls(_real_path(workdir), tuple(map(_real_path, extra)))
        for path in (folders.uploads, folders.exports, folders.private / "tmp"):
            path.mkdir(parents=True, exist_ok=True)
        _close_to_other_accounts(folders.workdir)
        return folders

    @property
    def roots(self) -> tuple[Path, ...]:
        return (self.workdir, *self.extra)

    @property
    def uploads(self) -> Path:
        return self.workdir / "uploads"

    @property
    def exports(self) -> Path:
        return self.workdir / "exports"

    @property
    def private(self) -> Path:
        """This folder holds settings, jobs, caches and temporary files. No field can name it."""
        return self.workdir / "rondine-ui"

    def confine_process(self) -> None:
        """Keeps what this process and its jobs write private, and in the work folder."""
        os.umask(_GROUP_AND_OTHER_PERMISSIONS)
        for name in [name for name in os.environ if name.startswith("GRADIO_")]:
            del os.environ[name]  # They can turn on sharing, or serve other folders.
        os.environ.update(
            GRADIO_ANALYTICS_ENABLED="False",
            GRADIO_TEMP_DIR=str(self.private / "tmp" / "gradio"),
            HF_HUB_DISABLE_TELEMETRY="1",
            KERAS_HOME=str(self.private / "cache" / "keras"),
            MPLCONFIGDIR=str(self.private / "cache" / "matplotlib"),
            TMPDIR=str(self.private / "tmp"),
            # Published models are downloaded into this, unless HF_HOME is set.
            XDG_CACHE_HOME=str(self.private / "cache"),
        )

    def resolve(self, path: str | Path) -> Path:
        """Returns where `path` really leads, and refuses it if that is outside these folders.

        A relative path starts at the work folder.
        """
        if "://" in str(path) or not is_valid_argument(str(path)):
            raise UserError(f"{str(path)!r} is not a local path.")
        real = Path(os.path.realpath(self.workdir / os.path.expanduser(path)))
        if real.is_relative_to(self.private) or not any(map(real.is_relative_to, self.roots)):
            raise UserError(
                f"{path} is outside the folders that this page may use. "
                "To add one, start rondine-ui with --folder."
            )
        return real

    def as_argument(self, path: Path) -> str:
        """Returns a resolved path as a command is given it. Commands run in the work folder."""
        if not path.is_relative_to(self.workdir):
            return str(path)
        relative = str(path.relative_to(self.workdir))
        return f"./{relative}" if relative.startswith(("~", "-")) else relative

    def checked_input(self, path: str | Path) -> str:
        """Returns an input as an argument. It must exist, and no link in it may lead outside."""
        real = self.resolve(path)
        if not os.path.exists(real):  # A command would take it for a glob, or a hub name.
            raise UserError(f"There is no file or folder {path}. Was it moved or deleted?")
        for link in _links_below(real):
            self.resolve(link)
        return self.as_argument(real)

    def new_folder(
        self, parent: str, name: str | None, suggestion: str, reusable: Collection[str] = ()
    ) -> Path:
        """Returns the path of a new folder called `name`, which must be unused or `reusable`.

        A blank `name` gets an unused one that is made from `suggestion`.
        """
        name = (name or "").strip()
        if not name:
            paths = (Path(parent, each) for each in numbered_names(safe_name(suggestion)))
            return next(self.resolve(path) for path in paths if self._is_free(path, reusable))
        if not _NAME.fullmatch(name):
            raise UserError(
                f"{name!r} cannot be a name. Use up to {_MAX_NAME_LENGTH} letters, digits, dots, "
                "dashes and underscores, and start with a letter or digit."
            )
        folder = self.resolve(Path(parent, name))
        if not self._is_free(folder, reusable):
            raise UserError(f"{self.as_argument(folder)} already exists. Choose another name.")
        return folder

    def new_export(self, suggestion: str, suffix: str) -> str:
        """Returns a new file in exports/ as an argument, named like `suggestion`.

        No file or folder there has its stem, so others can be written beside it, as a figure is.
        """
        taken = {name for path in self.exports.iterdir() for name in (path.name, path.stem)}
        stem = next(name for name in numbered_names(safe_name(suggestion)) if name not in taken)
        return self.as_argument(self.resolve(self.exports / f"{stem}{suffix}"))

    def _is_free(self, path: Path, reusable: Collection[str]) -> bool:
        path = self.workdir / path
        is_taken = any(path.iterdir()) if path.is_dir() else os.path.lexists(path)
        return not is_taken or self.as_argument(path) in reusable


def safe_name(text: str) -> str:
    """Turns any text into a file's name. A long one is cut between words, past 20 characters."""
    name = re.sub(r"[^\w.]+", "-", unicodedata.normalize("NFC", text)).strip(".-")
    limit = _MAX_SUGGESTED_NAME_LENGTH
    if len(name) > limit:
        name = re.sub(r"(?<=.{20})[-_.][^-_.]*$", "", name[: limit + 1])[:limit]
    return name or "posts"


def numbered_names(stem: str, suffix: str = "") -> Iterator[str]:
    """Yields posts.csv, posts-2.csv, posts-3.csv and so on, without end."""
    yield stem + suffix
    yield from (f"{stem}-{number}{suffix}" for number in itertools.count(2))


def is_valid_argument(text: str) -> bool:
    """True if an argument or a path can hold the text: it has no NUL and no lone surrogate."""
    return not re.search("[\0\ud800-\udfff]", text)


def read_struct(path: Path, struct_type: type[StructT]) -> StructT:
    """Reads one of the JSON files in the private folder."""
    content = parse_versioned(str(path), path.read_bytes(), _FORMAT_VERSION)
    del content["format_version"]
    try:
        return msgspec.convert(content, struct_type)
    except msgspec.ValidationError:
        raise UserError(f"{path} is damaged.") from None


def write_struct(path: Path, struct: msgspec.Struct) -> None:
    """Writes one of the JSON files in the private folder, atomically."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.partial")
    draft.write_bytes(to_json({"format_version": _FORMAT_VERSION, **msgspec.to_builtins(struct)}))
    draft.replace(path)


def _real_path(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _close_to_other_accounts(workdir: Path) -> None:
    """Closes the work folder, or only the page's folders if it holds others, as /tmp does."""
    entries = list(workdir.iterdir())
    page_folders = [path for path in entries if path.name in PAGE_FOLDERS]
    for path in [workdir] if page_folders == entries else page_folders:
        mode = path.stat().st_mode
        if mode & _GROUP_AND_OTHER_PERMISSIONS and not path.is_symlink():
            path.chmod(mode & ~_GROUP_AND_OTHER_PERMISSIONS)


def _links_below(folder: Path) -> Iterator[Path]:
    """Yields the links in a folder, and those behind them, since the commands follow links."""
    waiting, visited = [folder], {folder}
    while waiting:
        for parent, subfolders, files in os.walk(waiting.pop()):
            paths = (Path(parent, name) for name in subfolders + files)
            for link in filter(Path.is_symlink, paths):
                yield link
                target = Path(os.path.realpath(link))
                if target not in visited:
                    visited.add(target)
                    waiting.append(target)
