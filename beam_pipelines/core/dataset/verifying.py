"""Checks a dataset's files and counts against its log."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.commits import (
    CHECKPOINTS,
    Shard,
    check_shard,
    numbered_name,
    numbers_in,
    parse_checksummed_json,
)
from beam_pipelines.core.dataset.dataset import Dataset, Increment
from beam_pipelines.errors import UserError

_THREADS_ON_A_DISK = 4
_THREADS_ON_A_BUCKET = 32


def find_faults(folder: Folder) -> list[str]:
    """Returns a line for each damaged or missing file. It is safe to call beside a writer."""
    while True:
        faults: list[str] = []
        dataset = Dataset.read(folder, faults)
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


def _is_unchanged(dataset: Dataset) -> bool:
    """True if no writer has replaced files meanwhile, which could explain a missing one."""
    now = Dataset.read(dataset.folder, [])
    return (now.started, now.rebuilt_at) == (dataset.started, dataset.rebuilt_at)


def _file_fault(dataset: Dataset, shard: Shard) -> str | None:
    try:
        if dataset.staged and shard in dataset.header.files:
            dataset.read_shard(shard)
        else:
            check_shard(dataset.folder, shard)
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
