"""Checks a dataset's files and counts against its log, and its folder for what is left over."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset import leftovers
from beam_pipelines.core.dataset.commits import (
    CHECKPOINTS,
    COMMITS,
    MANIFEST,
    Shard,
    numbered_name,
    numbers_in,
    parse_checksummed_json,
)
from beam_pipelines.core.dataset.dataset import Dataset, Increment
from beam_pipelines.errors import UserError

_THREADS_ON_A_DISK = 4
_THREADS_ON_A_BUCKET = 32


def find_faults(folder: Folder) -> list[str]:
    """Returns a line for each damaged, missing or stray file. It is safe beside a writer."""
    while True:
        faults: list[str] = []
        dataset = Dataset.read(folder, faults)
        if not faults:  # Otherwise they would be the files of a commit that is named already.
            faults += _stray_faults(dataset)
        faults += _checkpoint_faults(folder)
        shards = dataset.data_files
        threads = _THREADS_ON_A_DISK if folder.is_local else _THREADS_ON_A_BUCKET
        with ThreadPoolExecutor(threads) as pool:
            checked = pool.map(partial(_file_fault, dataset), [*dataset.header.files, *shards])
            faults += filter(None, checked)
        faults += (fault for each in dataset.increments for fault in _count_faults(each))
        if dataset.legacy_log and not faults:  # Its preprocessing is checked by loading it.
            faults += _preprocessing_faults(dataset)
        if not faults or _is_unchanged(dataset):
            return faults


def find_unfinished(folder: Folder) -> list[str]:
    """Returns a line for each thing that a killed run has left, and that makes sharing unsafe."""
    whose = "a run that was stopped" + ("" if folder.is_local else ", or is still going")
    faults = [
        f"{folder.join(name)} holds the raw posts and authors' names of {whose}. Let the same "
        "command finish, or delete that folder."
        for name in leftovers.abandoned_work(folder)
    ]
    if not Dataset.exists(folder):
        return faults and [*faults, f"{folder.join(MANIFEST)} is missing."]
    if (number := leftovers.unpublished_commit(folder)) is not None:
        faults.append(
            f"{folder.join('corpus')} does not show commit {number}, whose writer was stopped. "
            "Any command that writes finishes it, such as rondine-dataset compact."
        )
    return faults


def _stray_faults(dataset: Dataset) -> Iterator[str]:
    folder = dataset.folder
    # The newest commit leaves no gap when it is lost. Only its files show that it was there.
    next_commit = folder.join(numbered_name(COMMITS, dataset.commit + 1))
    for name in leftovers.stray_files(folder):
        if leftovers.is_data_file_name(name):
            advice = f"If a commit has been lost, such as {next_commit}, restore it. Else move"
        else:
            advice = "Whoever reads that folder takes it for posts. Move"
        yield f"{folder.join(name)} is a stray file, which no commit lists. {advice} the file away."


def check_bans_are_whole(dataset: Dataset) -> None:
    """Refuses to replace a dataset that has lost some of its record of removed posts.

    Those posts would come back. A damaged file of any other kind does no harm here.
    """
    folder = dataset.folder
    faults = [
        fault for shard in dataset.shards("removed") if (fault := _file_fault(dataset, shard))
    ]
    faults += (
        f"The commit that lists {folder.join(name)} is missing or damaged."
        for name in leftovers.stray_files(folder)
        if name.startswith("removed/")
    )
    if faults and _is_unchanged(dataset):
        raise UserError(
            f"{faults[0]} Without it, posts that were removed would come back. Restore it, or "
            "choose another --output and remove them again."
        )


def _is_unchanged(dataset: Dataset) -> bool:
    """True if no writer has replaced files meanwhile, which could explain a missing one."""
    now = Dataset.read(dataset.folder, [])
    return (now.started, now.rebuilt_at) == (dataset.started, dataset.rebuilt_at)


def _file_fault(dataset: Dataset, shard: Shard) -> str | None:
    try:
        dataset.check_shard(shard)
    except (UserError, OSError) as error:
        return str(error)
    return None


def _checkpoint_faults(folder: Folder) -> Iterator[str]:
    for name in (numbered_name(CHECKPOINTS, number) for number in numbers_in(folder, CHECKPOINTS)):
        try:
            parse_checksummed_json(folder.join(name), folder.read(name))
        except FileNotFoundError:  # A newer one has just taken its place.
            continue
        except UserError as error:
            yield f"{error} It only repeats the commits, and can be deleted."


def _count_faults(increment: Increment) -> Iterator[str]:
    counts = increment.counts
    posts = sum(shard.rows for shard in increment.of_kind("corpus"))
    rejects = sum(shard.rows for shard in increment.of_kind("rejects"))
    dropped = sum(counts.dropped.values())
    if (counts.kept, dropped, counts.read) != (posts, rejects, posts + rejects):
        yield (
            f"Commit {increment.number} counts {counts}, but its files hold {posts:,} posts and "
            f"{rejects:,} rejects."
        )


def _preprocessing_faults(dataset: Dataset) -> Iterator[str]:
    try:
        dataset.preprocessing()
    except UserError as error:
        yield str(error)
