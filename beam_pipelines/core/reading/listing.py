"""Lists the files of a path, a folder or a glob, going by their names. No file is opened."""

import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from beam_pipelines.core.base import files
from beam_pipelines.core.reading import file_names
from beam_pipelines.core.reading.input_file import InputFile, escaped_name

Exists = Callable[[str], bool]  # It says whether there is a file of this name below the input.

# The folders in which a dataset keeps its data files.
DATASET_FOLDERS = (
    *("corpus", "copies", "index", "eval", "fingerprints", "labels", "messages"),
    *("rejects", "removed", "statistics", "train"),
)
_DATASET_NAMES = {
    *DATASET_FOLDERS,
    *("commits", "compiled_classifier", "preprocessing", "manifest.json", "schema.pbtxt"),
}
_SETTINGS_FILE = "preprocessing/settings.json"
_MODEL_FILES = (_SETTINGS_FILE, "model.safetensors", "pytorch_model.bin", "tokenizer_config.json")


class SkippedFile(NamedTuple):
    """A file or folder below the input that is not read."""

    name: str  # A folder's name ends in a slash.
    reason: str  # Datasets store this. It is a category, or "category: particulars".

    @property
    def category(self) -> str:
        return self.reason.partition(":")[0]


@dataclass
class FileListing:
    """The files that an input holds, and those that it passes over."""

    files: list[InputFile] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)
    faults: list[OSError] = field(default_factory=list)  # What could not be listed.
    folders: dict[str, int] = field(default_factory=dict)  # Each folder's time of last change.

    def skip(self, name: str, reason: str) -> None:
        self.skipped.append(SkippedFile(escaped_name(name), reason))


class NameFilter:
    """Decides which names below one input are passed over, and why."""

    def __init__(self, exists: Exists, output: str | None = None) -> None:
        """`output` is the dataset being written, as a prefix of names, if it lies there."""
        self._exists, self._output = exists, output
        self._why_not_folder = cache(self._find_why_not_folder)
        self._is_dataset = cache(self._has_manifest)

    def check(self, name: str) -> SkippedFile | None:
        """Returns what is passed over, or None if the name is to be read.

        That is the highest such folder above the name, or else the file or folder itself.
        """
        *folders, base = name.split("/")
        above = ""
        for folder in folders:
            if reason := self._why_not_folder(above, folder):
                return SkippedFile(f"{above}{folder}/", reason)
            above += f"{folder}/"
        reason = base and (self._why_part_of_dataset(above, base) or file_names.why_not_data(base))
        return SkippedFile(name, reason) if reason else None

    def _find_why_not_folder(self, above: str, folder: str) -> str | None:
        path = f"{above}{folder}/"
        if reason := file_names.why_not_entered(folder) or self._why_part_of_dataset(above, folder):
            return reason
        if self._is_dataset(path):
            return "a dataset"
        if self._holds(path, "config.json") and self._holds(path, *_MODEL_FILES):
            return "a model"
        is_viewer = folder == "assets" and self._holds(above, "Your archive.html")
        return "an archive's viewer" if is_viewer else None

    def _why_part_of_dataset(self, above: str, name: str) -> str | None:
        is_datasets = name in _DATASET_NAMES and (above == self._output or self._is_dataset(above))
        return "part of a dataset" if is_datasets else None

    def _has_manifest(self, folder: str) -> bool:
        has_log = self._holds(folder, "manifest.json")
        return has_log and self._holds(folder, _SETTINGS_FILE, "schema.pbtxt")

    def _holds(self, folder: str, *any_of: str) -> bool:
        return any(self._exists(folder + name) for name in any_of)


def list_files(pattern: str, output: str | None = None) -> FileListing:
    """Returns the files, sorted by path. A file named outright is taken, whatever its name.

    `output` is a dataset folder whose own files are to be passed over.
    """
    top, listing = files.absolute(pattern), FileListing()
    is_local = files.is_local(top)
    listed = [] if is_local else files.match(top)
    if os.path.isfile(top) if is_local else [file.path for file in listed] == [top]:
        name = escaped_name(top.rpartition("/")[2])
        file = local_file(top, name) if is_local else _bucket_file(listed[0], name)
        return FileListing([file])
    is_folder = os.path.isdir(top) if is_local else _all_below(listed, top)
    # Folders above the first wildcard were named by the user, and may well be hidden.
    root = (top if is_folder else files.folder_before_wildcard(top)).rstrip("/") + "/"
    paths = {file.path for file in listed}

    def exists(name: str) -> bool:
        if is_local:
            return os.path.exists(root + name)
        return root + name in paths if is_folder else bool(files.info(root + name))

    name_filter = NameFilter(exists, _output_prefix(root, output))
    if is_local and os.path.isdir(root):
        _walk(
            root,
            files.Glob.parse("" if is_folder else top.removeprefix(root)),
            name_filter,
            listing,
        )
    for entry in listed:
        name = entry.path.removeprefix(root)
        if skipped := name_filter.check(name):
            listing.skip(*skipped)
        else:
            listing.files.append(_bucket_file(entry, name))
    listing.files.sort(key=lambda file: file.path)
    listing.skipped = sorted(set(listing.skipped))
    return listing


def local_file(path: str, name: str) -> InputFile:
    status = os.stat(path)
    return InputFile(path, name, status.st_size, status.st_mtime, status.st_ctime_ns)


def _bucket_file(file: files.FileInfo, name: str) -> InputFile:
    return InputFile(file.path, name, file.size, file.modified, file.generation)


def _all_below(listed: Sequence[files.FileInfo], folder: str) -> bool:
    return all(file.path.startswith(f"{folder}/") for file in listed)


def _output_prefix(root: str, output: str | None) -> str | None:
    """Returns the output folder's name below `root`, or None if it lies elsewhere."""
    resolve = os.path.realpath if files.is_local(root) else str
    top, path = (resolve(entry).rstrip("/") + "/" for entry in (root, output or root))
    return path.removeprefix(top) if output and path.startswith(top) else None


def _walk(root: str, glob: files.Glob, name_filter: NameFilter, listing: FileListing) -> None:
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
                listing.skip(folder, "a link to a folder that is read")
                continue
            visited.add(identity)
            listing.folders[root + folder] = status.st_mtime_ns
            children = sorted(os.listdir(root + folder), reverse=True)
        except FileNotFoundError:
            continue
        except OSError as error:
            listing.faults.append(error)
            continue
        for child in children:
            rest = glob.after(child)
            if not rest.can_match:
                continue
            try:
                if _add_entry(root, folder + child, rest.is_match, name_filter, listing):
                    waiting.append((f"{folder}{child}/", rest))
            except PermissionError as error:
                listing.faults.append(error)
            except OSError:
                # If it is no broken link, it has just gone: a watched folder changes at any time.
                if rest.is_match and os.path.islink(root + folder + child):
                    listing.skip(folder + child, "a link to nothing")


def _add_entry(
    root: str, name: str, is_match: bool, name_filter: NameFilter, listing: FileListing
) -> bool:
    """Adds one entry of a local folder to the listing. True if it is a folder to enter."""
    mode = os.stat(root + name).st_mode
    is_folder = stat.S_ISDIR(mode)
    if not (is_folder or is_match):
        return False
    if skipped := name_filter.check(f"{name}/" if is_folder else name):
        listing.skip(*skipped)
    elif stat.S_ISREG(mode):
        listing.files.append(local_file(root + name, escaped_name(name)))
    elif not is_folder:
        listing.skip(name, "not a plain file")
    return is_folder and not skipped
