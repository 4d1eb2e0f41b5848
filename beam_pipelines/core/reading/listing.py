"""The files of a path, a folder or a glob, going by their names. No file is opened."""

import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from beam_pipelines.core.base import files
from beam_pipelines.core.reading import file_names
from beam_pipelines.core.reading.input_file import InputFile, printable

Exists = Callable[[str], bool]  # Whether there is a file of this name below the input.

# The folders in which a dataset keeps its data files.
DATASET_FOLDERS = (
    *("corpus", "eval", "fingerprints", "messages"),
    *("rejects", "removed", "statistics", "train"),
)
_DATASET_NAMES = {*DATASET_FOLDERS, "commits", "preprocessing", "manifest.json", "schema.pbtxt"}
_SETTINGS = "preprocessing/settings.json"
_MODEL_MARKS = (_SETTINGS, "model.safetensors", "pytorch_model.bin", "tokenizer_config.json")


class Skipped(NamedTuple):
    """A file or folder below the input that is not read."""

    name: str  # A folder's name ends in a slash.
    reason: str  # Datasets store this. It is a category, or "category: particulars".

    @property
    def category(self) -> str:
        return self.reason.partition(":")[0]


@dataclass
class Found:
    files: list[InputFile] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    faults: list[OSError] = field(default_factory=list)  # What could not be listed.
    folders: dict[str, int] = field(default_factory=dict)  # When each was last changed.

    def skip(self, name: str, reason: str) -> None:
        self.skipped.append(Skipped(printable(name), reason))


class Sieve:
    """Says why a name below one input is passed over."""

    def __init__(self, exists: Exists, output: str | None = None) -> None:
        """`output` is the dataset being written, as a prefix of the names, if it lies there."""
        self._exists, self._output = exists, output
        self._why_not_folder = cache(self._of_folder)
        self._is_dataset = cache(self._has_manifest)

    def skips(self, name: str) -> Skipped | None:
        """The file or folder itself, or the highest folder above it that is passed over."""
        *folders, base = name.split("/")
        above = ""
        for folder in folders:
            if reason := self._why_not_folder(above, folder):
                return Skipped(f"{above}{folder}/", reason)
            above += f"{folder}/"
        reason = base and (self._why_own(above, base) or file_names.why_not_data(base))
        return Skipped(name, reason) if reason else None

    def _of_folder(self, above: str, folder: str) -> str | None:
        path = f"{above}{folder}/"
        if reason := file_names.why_not_entered(folder) or self._why_own(above, folder):
            return reason
        if self._is_dataset(path):
            return "a dataset"
        if self._holds(path, "config.json") and self._holds(path, *_MODEL_MARKS):
            return "a model"
        is_viewer = folder == "assets" and self._holds(above, "Your archive.html")
        return "an archive's viewer" if is_viewer else None

    def _why_own(self, above: str, name: str) -> str | None:
        is_own = name in _DATASET_NAMES and (above == self._output or self._is_dataset(above))
        return "part of a dataset" if is_own else None

    def _has_manifest(self, folder: str) -> bool:
        has_log = self._holds(folder, "manifest.json")
        return has_log and self._holds(folder, _SETTINGS, "schema.pbtxt")

    def _holds(self, folder: str, *any_of: str) -> bool:
        return any(self._exists(folder + name) for name in any_of)


def list_files(pattern: str, output: str | None = None) -> Found:
    """Sorted by path. A file named outright is taken, whatever it is called."""
    top, found = files.absolute(pattern), Found()
    is_local = files.is_local(top)
    listed = [] if is_local else files.match(top)
    if os.path.isfile(top) if is_local else [file.path for file in listed] == [top]:
        name = printable(top.rpartition("/")[2])
        file = local_file(top, name) if is_local else _object(listed[0], name)
        return Found([file])
    is_folder = os.path.isdir(top) if is_local else _all_below(listed, top)
    # Folders above the first wildcard were named by the user, and may well be hidden.
    root = (top if is_folder else files.folder_before_wildcard(top)).rstrip("/") + "/"
    paths = {file.path for file in listed}

    def exists(name: str) -> bool:
        if is_local:
            return os.path.exists(root + name)
        return root + name in paths if is_folder else bool(files.info(root + name))

    sieve = Sieve(exists, _output_below(root, output))
    if is_local and os.path.isdir(root):
        _walk(root, files.Glob.parse("" if is_folder else top.removeprefix(root)), sieve, found)
    for each in listed:
        if skipped := sieve.skips(name := each.path.removeprefix(root)):
            found.skip(*skipped)
        else:
            found.files.append(_object(each, name))
    found.files.sort(key=lambda file: file.path)
    found.skipped = sorted(set(found.skipped))
    return found


def local_file(path: str, name: str) -> InputFile:
    status = os.stat(path)
    return InputFile(path, name, status.st_size, status.st_mtime, status.st_ctime_ns)


def _object(file: files.FileInfo, name: str) -> InputFile:
    return InputFile(file.path, name, file.size, file.modified, file.generation)


def _all_below(listed: Sequence[files.FileInfo], folder: str) -> bool:
    return all(file.path.startswith(f"{folder}/") for file in listed)


def _output_below(root: str, output: str | None) -> str | None:
    resolve = os.path.realpath if files.is_local(root) else str
    top, path = (resolve(each).rstrip("/") + "/" for each in (root, output or root))
    return path.removeprefix(top) if output and path.startswith(top) else None


def _walk(root: str, glob: files.Glob, sieve: Sieve, found: Found) -> None:
    """Adds what matches below a local folder to `found`. Links are followed, but not in circles.

    The glob module and os.walk will not do, since they hide the folders that they cannot read.
    """
    visited = set()
    waiting = [("", glob)]  # Each folder comes with what is left of the glob there.
    while waiting:
        folder, glob = waiting.pop()
        try:
            status = os.stat(root + folder)
            identity = status.st_dev, status.st_ino
            if identity in visited:
                found.skip(folder, "a link to a folder that is read")
                continue
            visited.add(identity)
            found.folders[root + folder] = status.st_mtime_ns
            children = sorted(os.listdir(root + folder), reverse=True)
        except FileNotFoundError:
            continue
        except OSError as error:
            found.faults.append(error)
            continue
        for child in children:
            rest = glob.after(child)
            if not rest.can_match:
                continue
            try:
                if _sort_out(root, folder + child, rest.is_match, sieve, found):
                    waiting.append((f"{folder}{child}/", rest))
            except PermissionError as error:
                found.faults.append(error)
            except OSError:
                # If it is no broken link, it has just gone: a watched folder changes at any time.
                if rest.is_match and os.path.islink(root + folder + child):
                    found.skip(folder + child, "a link to nothing")


def _sort_out(root: str, name: str, is_match: bool, sieve: Sieve, found: Found) -> bool:
    """Whether it is a folder to enter."""
    mode = os.stat(root + name).st_mode
    is_folder = stat.S_ISDIR(mode)
    if not (is_folder or is_match):
        return False
    if skipped := sieve.skips(name + "/" * is_folder):
        found.skip(*skipped)
    elif stat.S_ISREG(mode):
        found.files.append(local_file(root + name, printable(name)))
    elif not is_folder:
        found.skip(name, "not a plain file")
    return is_folder and not skipped
