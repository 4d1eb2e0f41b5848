"""All that is known about format 1, in which the first release wrote datasets.

Such a dataset is read in place, and its first write migrates it. Other modules see only a
`LegacyLog` and `LegacyInputs`.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

import orjson
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from beam_pipelines.core import encoding
from beam_pipelines.core.base import blocks, files
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.json_files import parse_versioned, read_versioned
from beam_pipelines.core.dataset import post_files, sources
from beam_pipelines.core.dataset.commits import (
    COMMITS,
    MANIFEST,
    WORK,
    Commit,
    Counts,
    DamagedError,
    DatasetHeader,
    Shard,
    check_path,
    convert,
)
from beam_pipelines.core.dataset.sources import FileProgress, SourceEntry
from beam_pipelines.core.normalizers.identifiers import mask_identifiers
from beam_pipelines.core.preprocessing import PREPROCESSING_FOLDER as PREPROCESSING
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.settings import Settings
from beam_pipelines.errors import UserError

if TYPE_CHECKING:  # The trainer opens datasets, and has no use for the readers.
    from beam_pipelines.core.reading.input_file import InputFile

_COMMIT = re.compile(rf"{COMMITS}/((\d{{9}})_\w+)\.json")
_BUNDLES = f"{COMMITS}/bundles"
_RUN_MARKERS = (f"{WORK}/run.json", "_stream/writing.json")  # Each names the tag of a run.
_ANY_VERSION = 99  # The preprocessing's version is checked when it is loaded.
_DATA_FOLDERS = ("train", "eval", "corpus", "rejects", "fingerprints", "messages")


def is_legacy_manifest(content: bytes) -> bool:
    return b'"operation"' not in content and bool(re.search(rb'"format_version":\s*1\b', content))


def as_one_commit(folder: Folder, manifest: bytes, faults: list[str]) -> tuple[Commit, "LegacyLog"]:
    """Returns the manifest and all its commits as one starting commit, and the log that held them.

    Commits that are missing or damaged are noted in `faults`.
    """
    first = parse_versioned(folder.join(MANIFEST), manifest, 1)
    names = list(filter(_COMMIT.fullmatch, folder.names(COMMITS)))
    # Writers that raced may have committed under the same number.
    numbers = {int(name.partition("/")[2][:9]) for name in names}
    faults += [
        f"{folder.join(COMMITS)}/{number:09}_….json is a missing commit: the log has a gap."
        for number in range(1, max(numbers, default=0))
        if number not in numbers
    ]
    parts = [first, *_read_commits(folder, names, faults)]
    try:
        settings = convert(first["settings"], Settings)
        header = DatasetHeader(
            settings, first["tokenizer_hash"], first["vocab_size"], _fixed_files(folder)
        )
        commit = Commit(
            number=max(numbers, default=0),
            operation="start",
            tag="",
            dataset=xxh3_64_hexdigest(manifest),
            header=header,
            counts=Counts.total(convert(part["counts"], Counts) for part in parts),
            consumed=tuple(each for part in parts for each in part["consumed"] if "path" in each),
            shards=tuple(convert(shard, Shard) for part in parts for shard in part["shards"]),
        )
    except (KeyError, TypeError, ValueError):
        raise DamagedError(
            f"{folder.join(MANIFEST)}, or a commit, is damaged or was not written by Rondine."
        ) from None
    return commit, LegacyLog(folder, header, (MANIFEST, *names))


@dataclass(frozen=True)
class LegacyLog:
    """The log of a dataset that has not been migrated, and the means to read its files."""

    folder: Folder
    header: DatasetHeader
    names: tuple[str, ...]  # The manifest and the commits.

    def check_tokenizer(self, preprocessing: Preprocessing) -> None:
        """Checks the tokenizer's hash, which is format 1's only checksum of the preprocessing."""
        if preprocessing.tokenizer.digest != self.header.tokenizer_hash:
            path, names = self.folder.join(PREPROCESSING), ", ".join(preprocessing.tokenizer.files)
            raise DamagedError(f"The tokenizer in {path} ({names}) has changed.")

    def leftovers(self) -> list[str]:
        """Returns the files that no commit lists: reports, bundles, and those of a killed run."""
        folder = self.folder
        commits = [match[1] for match in map(_COMMIT.fullmatch, self.names) if match]
        names = [f"report-{name}.html" for name in commits]
        names += set(folder.names(_BUNDLES)) & {f"{_BUNDLES}/{name}.json" for name in commits}
        for marker in _RUN_MARKERS:
            with contextlib.suppress(FileNotFoundError, KeyError, TypeError, ValueError):
                tag = orjson.loads(folder.read(marker))["tag"]
                if re.fullmatch("[0-9a-f]{8,16}", tag):
                    data = (name for kind in _DATA_FOLDERS for name in folder.names(kind))
                    names += [marker, *(name for name in data if f"/{tag}-" in name)]
                    work = folder / WORK / tag
                    names += (f"{WORK}/{tag}/{name}" for name in work.files_below())
        return names

    def read_corpus(self, shards: Sequence[Shard]) -> Iterator[pa.Table]:
        """Yields each corpus file with the columns of the current format."""
        settings = self.header.settings
        is_running_text = settings.records.layout == "continuous"
        for _, group in groupby(shards, key=lambda shard: shard.path.partition("-")[0]):
            shards_of_run = list(group)
            train_characters = 0
            if is_running_text:  # The end of each run's text was held out.
                tables = (post_files.read_parquet(self.folder, shard) for shard in shards_of_run)
                characters = sum(int(encoding.text_lengths(table).sum()) for table in tables)
                train_characters = int(characters * (1 - settings.eval_fraction))
            for shard in shards_of_run:
                table = post_files.read_corpus(self.folder, shard, settings)
                if is_running_text:
                    lengths = encoding.text_lengths(table)
                    eval_from = encoding.eval_starts(lengths, train_characters)
                    table = blocks.with_column(table, "eval_from", pa.array(eval_from))
                    train_characters -= int(lengths.sum())
                yield table

    def read_rejects(self, shard: Shard) -> list[post_files.Reject]:
        """Returns a file's rejects in the current format."""
        return list(map(_upgrade_reject, post_files.read_rejects(self.folder, shard)))


def is_legacy_entry(entry: SourceEntry) -> bool:
    """True if format 1 wrote this entry, and so named a file by its absolute path or its URL."""
    path = sources.name_of(entry)
    return (path.startswith("/") or "://" in path) and not sources.is_cursor(entry)


class LegacyInputs:
    """The input files that format 1 recorded, by absolute path, size and modification time.

    Their entries stay in a dataset after it has been migrated.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()  # Every suffix of their paths, since any may stand in ids.
        self._entries: dict[str, SourceEntry] = {}
        self._paths_by_size_and_time: dict[tuple[int, float], list[str]] = defaultdict(list)

    def add(self, entry: SourceEntry) -> None:
        parts = entry["path"].split("/")
        self.names.update("/".join(parts[start:]) for start in range(len(parts)))
        self._entries[entry["path"]] = entry
        if "size" in entry:
            self._paths_by_size_and_time[entry["size"], entry["modified"]].append(entry["path"])

    def is_unchanged(self, file: "InputFile") -> bool:
        """True if size and mtime match a format 1 entry, at its own path or after a move."""
        for path in self._paths_by_size_and_time.get((file.size, file.modified), ()):
            original = None if path == file.display_path else files.info(path)
            if not original or (original.size, original.modified) != (file.size, file.modified):
                return True
        return False

    def progress_of(self, file: "InputFile") -> FileProgress | None:
        """Returns the entry for a file's path. Only a stream's entries count their records."""
        entry = self._entries.get(file.display_path)
        return FileProgress.from_entry(entry) if entry else None

    def check_can_read_again(self, file: "InputFile") -> None:
        """Refuses a changed file of which it is not known how many records were read.

        This is for a dataset that drops no duplicates, where the old posts would be doubled.
        """
        entry = self._entries.get(file.display_path)
        if entry and "records" not in entry:
            raise UserError(
                f"{file.display_path}: it has changed since an earlier release read it, and this "
                "dataset drops no duplicates, so its old posts would be added again. Put the new "
                "ones in a file of their own."
            )


def _upgrade_reject(reject: post_files.Reject) -> post_files.Reject:
    """Masks the raw text that format 1 stored, and shortens its path to the file's name."""
    reject = reject | {"file": reject.get("file", "").rpartition("/")[2]}
    if reject["reason"] == "unreadable":
        return reject
    if reject["reason"] in post_files.UNPARSED_REASONS:
        return reject | post_files.masked_record(reject["text"], None)
    return reject | {"text": mask_identifiers(reject["text"])}


def _read_commits(
    folder: Folder, names: Sequence[str], faults: list[str]
) -> Iterator[dict[str, Any]]:
    """Yields each commit, from a bundle if possible.

    A bundle repeats a thousand commits, for speed.
    """
    bundled: dict[str, Any] = {}
    for name in folder.names(_BUNDLES):
        with contextlib.suppress(UserError, KeyError):
            bundled |= read_versioned(folder, name, 1)["commits"]
    for name in names:
        try:
            yield bundled.get(name) or read_versioned(folder, name, 1)
        except UserError as error:
            faults.append(str(error))


def _fixed_files(folder: Folder) -> tuple[Shard, ...]:
    """Lists the preprocessing and the schema, with checksums taken now, since none were stored.

    A missing file gets the checksum of no content, so that reading it reports it.
    """
    settings = f"{PREPROCESSING}/settings.json"
    names = [settings, "schema.pbtxt"]
    if folder.exists(settings):
        listed = read_versioned(folder, settings, _ANY_VERSION)["files"]
        names += (f"{PREPROCESSING}/{name}" for name in listed)
    return tuple(
        Shard.of(check_path(name), folder.read(name) if folder.exists(name) else b"")
        for name in names
    )
