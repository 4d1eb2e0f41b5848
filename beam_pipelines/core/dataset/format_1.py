"""Datasets of the first release. They are read in place, and their first write migrates them."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_hexdigest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.json_files import parse_versioned, read_versioned
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.commits import (
    COMMITS,
    MANIFEST,
    WORK,
    Commit,
    Counts,
    DamagedError,
    Header,
    Shard,
    inside,
)
from beam_pipelines.core.normalizers.identifiers import mask_identifiers
from beam_pipelines.core.preprocessing import FOLDER as PREPROCESSING
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.settings import Settings
from beam_pipelines.errors import UserError

_COMMIT = re.compile(rf"{COMMITS}/((\d{{9}})_\w+)\.json")
_BUNDLES = f"{COMMITS}/bundles"
_UNFINISHED = (f"{WORK}/run.json", "_stream/writing.json")  # Each names the tag of a run.
_DATA_FOLDERS = ("train", "eval", "corpus", "rejects", "fingerprints", "messages")


def is_its_manifest(content: bytes) -> bool:
    return b'"operation"' not in content and bool(re.search(rb'"format_version":\s*1\b', content))


def as_one_commit(
    folder: Folder, manifest: bytes, faults: list[str]
) -> tuple[Commit, tuple[str, ...]]:
    """The manifest and all its commits as one start; and the names of the files of that log."""
    first = parse_versioned(folder.join(MANIFEST), manifest, 1)
    names = list(filter(_COMMIT.fullmatch, folder.names(COMMITS)))
    numbers = {int(name.partition("/")[2][:9]) for name in names}  # Racers shared a number.
    faults += [
        f"{folder.join(COMMITS)}/{number:09}_….json is a missing commit: the log has a gap."
        for number in range(1, max(numbers, default=0))
        if number not in numbers
    ]
    parts = [first, *_commits(folder, names, faults)]
    try:
        settings = Settings.from_json(first["settings"])
        header = Header(settings, first["tokenizer_hash"], first["vocab_size"], _files(folder))
        commit = Commit(
            number=max(numbers, default=0),
            operation="start",
            tag="",
            dataset=xxh3_64_hexdigest(manifest),
            header=header,
            counts=Counts.total(Counts(**part["counts"]) for part in parts),
            consumed=tuple(each for part in parts for each in part["consumed"] if "path" in each),
            shards=tuple(Shard.from_json(shard) for part in parts for shard in part["shards"]),
        )
    except (KeyError, TypeError, ValueError):
        raise DamagedError(
            f"{folder.join(MANIFEST)}, or a commit, is damaged or was not written by Rondine."
        ) from None
    return commit, (MANIFEST, *names)


def check_tokenizer(folder: Folder, header: Header, preprocessing: Preprocessing) -> None:
    """That release kept no checksum of the preprocessing but this one."""
    if preprocessing.tokenizer.digest != header.tokenizer_hash:
        names = ", ".join(preprocessing.tokenizer.files)
        raise DamagedError(f"The tokenizer in {folder.join(PREPROCESSING)} ({names}) has changed.")


def leftovers(folder: Folder, log: Sequence[str]) -> list[str]:
    """What that release wrote beside its log, with the files of a run that it did not finish."""
    commits = [match[1] for match in map(_COMMIT.fullmatch, log) if match]
    names = [f"report-{name}.html" for name in commits]
    names += set(folder.names(_BUNDLES)) & {f"{_BUNDLES}/{name}.json" for name in commits}
    for name in _UNFINISHED:
        with contextlib.suppress(FileNotFoundError, KeyError, TypeError, ValueError):
            if re.fullmatch("[0-9a-f]{8,16}", tag := orjson.loads(folder.read(name))["tag"]):
                data = (each for kind in _DATA_FOLDERS for each in folder.names(kind))
                names += [name, *(each for each in data if f"/{tag}-" in each)]
                names += (f"{WORK}/{tag}/{each}" for each in (folder / WORK / tag).files_below())
    return names


def read_corpus(folder: Folder, shards: Sequence[Shard], settings: Settings) -> Iterator[pa.Table]:
    """Each file, with today's columns."""
    for _, group in groupby(shards, key=lambda shard: shard.path.partition("-")[0]):
        one_run = list(group)
        for_training = 0
        if continuous := settings.records.layout == "continuous":  # Its end was held out.
            texts = (post_files.read_parquet(folder, shard)["text"] for shard in one_run)
            characters = sum(pc.sum(pc.utf8_length(each)).as_py() for each in texts)
            for_training = int(characters * (1 - settings.eval_fraction))
        for shard in one_run:
            table = post_files.read_parquet(folder, shard)
            if continuous:
                lengths = pc.utf8_length(table["text"]).to_numpy().astype(np.int64)
                cuts = (for_training - lengths.cumsum() + lengths).clip(0, lengths)
                table = table.append_column("eval_from", pa.array(cuts))
                for_training -= int(lengths.sum())
            yield post_files.with_all_columns(table, settings)


def upgrade_reject(reject: dict[str, Any]) -> dict[str, Any]:
    """It held the raw text, and the file's whole path."""
    reject = reject | {"file": reject.get("file", "").rpartition("/")[2]}
    if reject["reason"] == "unreadable":
        return reject
    if reject["reason"] in post_files.NO_POSTS:
        return reject | post_files.masked_record(reject["text"], None)
    return reject | {"text": mask_identifiers(reject["text"])}


def _commits(folder: Folder, names: Sequence[str], faults: list[str]) -> Iterator[dict[str, Any]]:
    """A bundle repeats a thousand commits, for speed."""
    bundled: dict[str, Any] = {}
    for name in folder.names(_BUNDLES):
        with contextlib.suppress(UserError, KeyError):
            bundled |= read_versioned(folder, name, 1)["commits"]
    for name in names:
        try:
            yield bundled.get(name) or read_versioned(folder, name, 1)
        except UserError as error:
            faults.append(str(error))


def _files(folder: Folder) -> tuple[Shard, ...]:
    """Their checksums are taken now, as none were stored. A missing file gets one that fails."""
    settings = f"{PREPROCESSING}/settings.json"
    names = [settings, "schema.pbtxt"]
    if folder.exists(settings):
        names += (f"{PREPROCESSING}/{n}" for n in read_versioned(folder, settings, 99)["files"])
    return tuple(
        Shard.of(inside(name), folder.read(name) if folder.exists(name) else b"") for name in names
    )
