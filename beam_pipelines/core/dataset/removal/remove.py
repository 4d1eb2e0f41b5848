"""Takes posts out of every file of a dataset, for good."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from beam_pipelines.core.dataset import admission, post_files
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import Commit, Shard
from beam_pipelines.core.dataset.compaction import group_for_merging
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import new_tag
from beam_pipelines.core.dataset.rebuilding import Drops, replace_increments
from beam_pipelines.core.dataset.removal.bans import BanSearch, reference_bans
from beam_pipelines.core.dataset.report.report import write_report_files
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dataset.sources import FileProgress
from beam_pipelines.core.dataset.writer import Writer
from beam_pipelines.core.dedup.rule import Verdict
from beam_pipelines.core.reading.posts import position_id

PATIENCE_SECONDS = 60  # How long `remove` waits for runs that began before it.


@dataclass
class Removal:
    """What a removal took out, and which of the given names it found."""

    posts: int = 0  # How many posts left the corpus.
    rejects: int = 0  # How many rejects were blanked.
    ids: tuple[int, int] = (0, 0)  # How many were found, and how many given.
    authors: tuple[int, int] = (0, 0)
    absent: list[str] = field(default_factory=list)  # The ids and authors that were not found.
    without_author: int = 0  # How many remaining posts have no author, and so match no name.
    matched: set[int] = field(default_factory=set, repr=False)  # The bans that named a record.


def remove(writer: Writer, ids: Sequence[str], authors: Sequence[str]) -> Removal:
    """Bans these posts and authors, and takes them and their retweets out of the dataset."""
    key = AuthorKey.load(writer.dataset.author_key) if authors else None
    by_id = post_files.id_keys(ids)
    by_author = post_files.author_keys(list(map(key.hash, authors)) if key else [])
    _commit_bans(writer, np.concatenate([by_id, by_author]), key)
    removal = apply_due(writer)
    _wait_for_earlier_runs(writer)
    removal.ids = len(removal.matched.intersection(by_id.tolist())), len(set(by_id))
    removal.authors = len(removal.matched.intersection(by_author.tolist())), len(set(by_author))
    given = zip([*ids, *authors], [*by_id.tolist(), *by_author.tolist()], strict=True)
    removal.absent = [*dict.fromkeys(name for name, ban in given if ban not in removal.matched)]
    if authors:
        removal.without_author = writer.dataset.read_consistently(_count_without_author)
    return removal


def apply_due(writer: Writer) -> Removal:
    """Applies the deletion notices, bans and test sets that have been committed but not applied."""
    log, removal = writer.log, Removal()
    while log.refresh().due:
        with log.suppress_if_rebuilt():
            _apply_once(writer, removal)
    return removal


def remove_half_written(writer: Writer, progress: FileProgress, planned_on: Dataset) -> None:
    """Removes the last post that was read from a file, which proved to be only half written.

    This must come before the whole post is added, which would otherwise be dropped as its copy.
    Doing it twice does no harm.
    """
    log = writer.log
    while True:
        with log.suppress_if_rebuilt():
            # Another writer may have added the whole post, under the same id.
            admission.check_sources([progress.to_entry()], planned_on, log.refresh())
            _drop_last_post(writer, progress)
            return


def _drop_last_post(writer: Writer, progress: FileProgress) -> None:
    if progress.last_id:
        key = np.uint64(int(progress.last_id, 16))
    else:
        key = post_files.id_keys([position_id(progress.path, progress.position)])[0]
    newest_first = sorted(writer.dataset.increments, key=lambda increment: -increment.arrived)
    for increment in newest_first:
        if increment.arrived < progress.after_commit:
            return
        for shard in reversed(increment.of_kind("corpus")):
            corpus = post_files.read_parquet(writer.log.folder, shard)
            rows = np.flatnonzero(post_files.id_keys(corpus["id"].to_pylist()) == key)
            if len(rows):
                drops = Drops()
                drops.add(shard, corpus, {int(rows[-1]): Verdict("half_written", None)})
                replace_increments(writer.log, writer.cleaner, [increment], drops)
                return


def _apply_once(writer: Writer, removal: Removal) -> None:
    """Tries to apply the removals that are due. They stay due if another writer gets in between."""
    log, dataset = writer.log, writer.dataset
    shards = dataset.data_files
    writer.bans = writer.bans.with_files(log.folder, shards)
    search = BanSearch(log.folder, writer.cleaner, writer.bans)
    if "excluded" in dataset.due:
        _find_excluded(search, shards)
    search.run(shards)
    removal.matched |= search.matched
    settles = dataset.commit
    if len(search.drops.bans):
        # The bans are committed first, so that no writer adds a retweet while its post is removed.
        _commit_bans(writer, search.drops.bans)
        if log.dataset.commit > dataset.commit + 1:  # One may just have, so search again.
            return
        settles += 1
    drops = Drops(search.drops.posts, search.drops.rejects, ids=search.drops.ids)
    for group in group_for_merging(
        each for each in dataset.increments if drops.touches(each.shards)
    ):
        change = replace_increments(log, writer.cleaner, group, drops, merging=len(group) > 1)
        removal.posts -= change.kept
        paths = (shard.path for each in group for shard in each.shards)
        removal.rejects += sum(len(drops.rejects.get(path, ())) for path in paths)
    write_report_files(log)
    # A compaction may have moved the posts meanwhile, but then `replace_increments` has failed.
    log.commit(Commit(operation="note", tag=new_tag(), settles=settles))


def _count_without_author(dataset: Dataset) -> int:
    tables = (post_files.read_parquet(dataset.folder, shard) for shard in dataset.shards("corpus"))
    return sum(table["author"].null_count for table in tables)


def _find_excluded(search: BanSearch, shards: Sequence[Shard]) -> None:
    """Drops the posts that are copies of a test set's."""
    drops, test_sets = search.drops, list(filter(post_files.is_exclusion, shards))
    admission.find_copies(search.folder, search.cleaner, shards, test_sets, drops)
    for path, verdicts in drops.posts.items():
        drops.posts[path] = dict.fromkeys(verdicts, Verdict("excluded", None))
    # This blanks the rejects of their copies too.
    search.ban(reference_bans(post_files.id_keys(list(drops.ids))))


def _commit_bans(writer: Writer, keys: np.ndarray, key: AuthorKey | None = None) -> None:
    with writer.log.run() as run:
        shards = (run.output.write_bans(0, keys),)
        digest = key.digest if key else None
        commit = Commit(operation="add", tag=run.tag, author_key=digest, shards=shards)
        writer.log.commit(commit, run)


def _wait_for_earlier_runs(writer: Writer) -> None:
    """Waits for the runs that are under way, and cancels those that take too long.

    Such a run cannot commit the removed posts, but its working files may hold them.
    """
    log, deadline = writer.log, time.monotonic() + PATIENCE_SECONDS
    earlier = {run.tag for run in Run.all_in(log.folder)}
    while earlier and time.monotonic() < deadline:
        log.sweep()
        earlier &= {run.tag for run in Run.all_in(log.folder)}
        if earlier:
            time.sleep(0.2)
    if earlier:
        log.sweep(cancel_if=lambda run: run.tag in earlier)
