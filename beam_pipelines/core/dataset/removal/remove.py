"""Takes posts out of every file of a dataset, for good."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from beam_pipelines.core.dataset import admission, post_files
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import Commit, Shard
from beam_pipelines.core.dataset.compaction import grouped
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import new_tag
from beam_pipelines.core.dataset.rebuilding import Drops, replace_increments
from beam_pipelines.core.dataset.removal.bans import Search, references_to
from beam_pipelines.core.dataset.report.report import write_views
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dataset.writer import Writer
from beam_pipelines.core.dedup.verdicts import Verdict

PATIENCE_SECONDS = 60  # How long `remove` waits for runs that began before it.


@dataclass
class Removal:
    posts: int = 0  # That left the corpus.
    rejects: int = 0  # That were blanked.
    ids: tuple[int, int] = (0, 0)  # How many were found, and how many given.
    authors: tuple[int, int] = (0, 0)
    absent: list[str] = field(default_factory=list)  # Those that were not found.
    without_author: int = 0  # Posts that stay, of which no list of authors can say whose they are.
    matched: set[int] = field(default_factory=set, repr=False)  # The bans that named a record.


def remove(writer: Writer, ids: Sequence[str], authors: Sequence[str]) -> Removal:
    key = AuthorKey.load(writer.dataset.author_key) if authors else None
    by_id = post_files.id_keys(ids)
    by_author = post_files.author_keys(list(map(key.hash, authors)) if key else [])
    _commit_bans(writer, np.concatenate([by_id, by_author]), key)
    removal = apply_due(writer)
    _outwait_runs(writer)
    removal.ids = len(removal.matched.intersection(by_id.tolist())), len(set(by_id))
    removal.authors = len(removal.matched.intersection(by_author.tolist())), len(set(by_author))
    given = zip([*ids, *authors], [*by_id.tolist(), *by_author.tolist()], strict=True)
    removal.absent = [*dict.fromkeys(name for name, ban in given if ban not in removal.matched)]
    if authors:
        removal.without_author = writer.dataset.consistently(_count_without_author)
    return removal


def apply_due(writer: Writer) -> Removal:
    """Carries out the deletion notices, bans and test sets that have been committed."""
    log, removal = writer.log, Removal()
    while log.refresh().due:
        with log.unless_overtaken():
            _apply(writer, removal)
    return removal


def _apply(writer: Writer, removal: Removal) -> None:
    log, dataset = writer.log, writer.dataset
    shards = [shard for increment in dataset.increments for shard in increment.shards]
    writer.bans = writer.bans.with_files(log.folder, shards)
    search = Search(log.folder, writer.cleaner, writer.bans)
    if "excluded" in dataset.due:
        _find_excluded(search, shards)
    search.run(shards)
    removal.matched |= search.matched
    settles = dataset.commit
    if len(search.drops.bans):  # First, so that no writer adds a retweet while the post goes.
        _commit_bans(writer, search.drops.bans)
        if log.dataset.commit > dataset.commit + 1:  # One may have, so the search begins again.
            return
        settles += 1
    drops = Drops(search.drops.posts, search.drops.rejects, ids=search.drops.ids)
    for group in grouped(each for each in dataset.increments if drops.touches(each.shards)):
        change = replace_increments(log, writer.cleaner, group, drops, merging=len(group) > 1)
        removal.posts -= change.kept
        paths = (shard.path for each in group for shard in each.shards)
        removal.rejects += sum(len(drops.rejects.get(path, ())) for path in paths)
    write_views(log)
    # A compaction may have moved the posts meanwhile, but then `replace_increments` has failed.
    log.commit(Commit(operation="note", tag=new_tag(), settles=settles))


def _count_without_author(dataset: Dataset) -> int:
    tables = (post_files.read_parquet(dataset.folder, shard) for shard in dataset.shards("corpus"))
    return sum(table["author"].null_count for table in tables)


def _find_excluded(search: Search, shards: Sequence[Shard]) -> None:
    drops, test_sets = search.drops, list(filter(post_files.is_exclusion, shards))
    admission.find_copies(search.folder, search.cleaner, shards, test_sets, drops)
    for path, verdicts in drops.posts.items():
        drops.posts[path] = dict.fromkeys(verdicts, Verdict("excluded", None))
    # So that their copies' rejects go too.
    search.ban(references_to(post_files.id_keys(list(drops.ids))))


def _commit_bans(writer: Writer, keys: np.ndarray, key: AuthorKey | None = None) -> None:
    with writer.log.run() as run:
        shards = (run.output.write_bans(0, keys),)
        digest = key.digest if key else None
        commit = Commit(operation="add", tag=run.tag, author_key=digest, shards=shards)
        writer.log.commit(commit, run)


def _outwait_runs(writer: Writer) -> None:
    """A run that began earlier cannot commit the posts, but its working files may hold them."""
    log, deadline = writer.log, time.monotonic() + PATIENCE_SECONDS
    earlier = {run.tag for run in Run.all_in(log.folder)}
    while earlier and time.monotonic() < deadline:
        log.sweep()
        if earlier := earlier & {run.tag for run in Run.all_in(log.folder)}:
            time.sleep(0.2)
    if earlier:
        log.sweep(also=lambda run: run.tag in earlier)
