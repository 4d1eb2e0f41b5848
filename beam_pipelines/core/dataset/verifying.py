"""Checks all that a dataset's log promises."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.commits import (
    CHECKPOINTS,
    Shard,
    check_shard,
    numbered,
    numbers_in,
    unsealed,
)
from beam_pipelines.core.dataset.dataset import Dataset, Increment
from beam_pipelines.errors import UserError

_THREADS, _REQUESTS = 4, 32


def find_faults(folder: Folder) -> list[str]:
    """One line for each damaged or missing file. Safe beside a writer."""
    while True:
        faults: list[str] = []
        dataset = Dataset.read(folder, faults)
        faults += _in_checkpoints(folder)
        shards = [shard for increment in dataset.increments for shard in increment.shards]
        with ThreadPoolExecutor(_THREADS if folder.is_local else _REQUESTS) as pool:
            checked = pool.map(partial(_in_file, dataset), [*dataset.header.files, *shards])
            faults += filter(None, checked)
        faults += (fault for each in dataset.increments for fault in _in_counts(each))
        if dataset.format_1_files and not faults:  # It has no checksums for its preprocessing.
            faults += _in_preprocessing(dataset)
        if not faults or _is_unchanged(dataset):
            return faults


def _is_unchanged(dataset: Dataset) -> bool:
    now = Dataset.read(dataset.folder, [])
    return (now.started, now.rebuilt_at) == (dataset.started, dataset.rebuilt_at)


def _in_file(dataset: Dataset, shard: Shard) -> str | None:
    try:
        if dataset.staged:
            dataset.read_shard(shard)
        else:
            check_shard(dataset.folder, shard)
    except (UserError, OSError) as error:
        return str(error)
    return None


def _in_checkpoints(folder: Folder) -> Iterator[str]:
    for name in (numbered(CHECKPOINTS, number) for number in numbers_in(folder, CHECKPOINTS)):
        try:
            unsealed(folder.join(name), folder.read(name))
        except FileNotFoundError:  # A newer one has just taken its place.
            continue
        except UserError as error:
            yield f"{error} It only repeats the commits, and can be deleted."


def _in_counts(increment: Increment) -> Iterator[str]:
    counts = increment.counts
    posts, rejects = (sum(s.rows for s in increment.of_kind(k)) for k in ("corpus", "rejects"))
    dropped = sum(counts.dropped.values())
    if (counts.kept, dropped, counts.read) != (posts, rejects, posts + rejects):
        yield (
            f"Commit {increment.number} counts {counts}, but its files hold {posts:,} posts and "
            f"{rejects:,} rejects."
        )


def _in_preprocessing(dataset: Dataset) -> Iterator[str]:
    try:
        dataset.preprocessing()
    except UserError as error:
        yield str(error)
