"""Takes posts out of every file of a dataset, for good."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.dataset import admission, post_files
from beam_pipelines.core.dataset.amending import amend
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import Commit, Counts, Shard
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import new_tag
from beam_pipelines.core.dataset.rebuilding import KEPT, Drops, Rewriter, latest_streamed_at
from beam_pipelines.core.dataset.removal.bans import BanKind, Bans, ban_rows, join_bans
from beam_pipelines.core.dataset.removal.naming import RecordFinder, bans_for_ids
from beam_pipelines.core.dataset.removal.restoring import judge_orphans, write_restored
from beam_pipelines.core.dataset.removal.search import BanSearch, find_due
from beam_pipelines.core.dataset.report.report import write_report_files
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dataset.sources import FileProgress
from beam_pipelines.core.dataset.stored_blocks import BlockFiles
from beam_pipelines.core.dataset.writer import Writer
from beam_pipelines.core.dedup import fingerprint
from beam_pipelines.core.dedup.rule import Verdict
from beam_pipelines.core.reading.posts import position_id

PATIENCE_SECONDS = 60  # How long `remove` waits for runs that began before it.


@dataclass
class Removal:
    """What a removal took out, and which of the given names it found."""

    posts: int = 0  # How many posts left the corpus.
    copies: int = 0  # How many posts left copies/, other than for the corpus.
    restored: int = 0  # How many copies took the place of a post that left.
    rejects: int = 0  # How many rejects were blanked, the copies' among them.
    ids: tuple[int, int] = (0, 0)  # How many were found, and how many given.
    authors: tuple[int, int] = (0, 0)
    absent: list[str] = field(default_factory=list)  # The ids and authors that were not found.
    without_author: int = 0  # How many remaining posts have no author, and so match no name.
    matched: set[int] = field(default_factory=set, repr=False)  # The bans that named a record.


def remove(writer: Writer, ids: Sequence[str], authors: Sequence[str]) -> Removal:
    """Bans these posts and authors, and takes them and their retweets out of the dataset.

    A post that is named by its id takes its copies with it. An author's posts do not.
    """
    key = AuthorKey.load(writer.dataset.author_key) if authors else None
    by_author = post_files.author_keys(list(map(key.hash, authors)) if key else [])

    def look_up(dataset: Dataset) -> tuple[pa.Table, set[str]]:
        writer.bans = writer.bans.with_files(dataset.folder, dataset.shards("removed"))
        finder = RecordFinder(dataset.folder, writer.cleaner, BlockFiles.among(dataset.data_files))
        return bans_for_ids(finder, ids, writer.bans) if ids else (join_bans([]), set())

    by_id, found = writer.log.refresh().read_consistently(look_up)
    if len(bans := join_bans([by_id, ban_rows(by_author)])):
        _commit_bans(writer, bans, key)
    removal = apply_due(writer)
    _wait_for_earlier_runs(writer)
    # An id may also have been found in a repost or a damaged record, or have just arrived.
    keys = zip([*ids, *authors], [*post_files.id_keys(ids), *by_author], strict=True)
    given = [(name, int(ban)) for name, ban in keys]
    found_bans = removal.matched | {ban for name, ban in given[: len(ids)] if name in found}
    id_bans, author_bans = {ban for _, ban in given[: len(ids)]}, set(by_author.tolist())
    removal.ids = len(found_bans & id_bans), len(id_bans)
    removal.authors = len(found_bans & author_bans), len(author_bans)
    removal.absent = [*dict.fromkeys(name for name, ban in given if ban not in found_bans)]
    if authors:
        removal.without_author = writer.dataset.read_consistently(_count_without_author)
    return removal


def apply_due(writer: Writer) -> Removal:
    """Applies the deletion notices, edits, bans and test sets that have been committed by now.

    What other writers commit meanwhile may be left due, so that it ends beside a stream too.
    """
    log, removal = writer.log, Removal()
    # The second round is for the retweets that arrive before the first has committed its bans.
    for _ in range(2):
        is_done = False
        while log.refresh().due and not is_done:
            with log.suppress_if_rebuilt():
                _apply_once(writer, removal)
                is_done = True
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
    dataset, cleaner = writer.dataset, writer.cleaner
    newest_first = sorted(dataset.increments, key=lambda increment: -increment.arrived)
    recent = (each for each in newest_first if each.arrived >= progress.after_commit)
    for files in (each for one in recent for each in reversed(BlockFiles.among(one.shards))):
        corpus = files.read_corpus(dataset.folder, cleaner.settings)
        copies = files.read_copies(dataset.folder, cleaner.settings)
        posts = pa.concat_tables(table.select(["id", "source_file"]) for table in (corpus, copies))
        # The posts of an older format have no file.
        is_in_file = pc.equal(posts["source_file"], progress.path).fill_null(True).to_numpy()
        rows = np.flatnonzero((post_files.id_keys(posts["id"]) == key) & is_in_file)
        if len(rows):
            search = BanSearch(dataset.folder, cleaner, Bans())
            search.drops.add(files.stem, {int(rows[-1]): Verdict("half_written", None)})
            search.ban(BanKind.ORPHAN.rows(np.array([key])))
            search.run(BlockFiles.among(dataset.data_files), among=search.new_bans)
            _carry_out(writer, dataset, search.drops, Removal())
            return


def _apply_once(writer: Writer, removal: Removal) -> None:
    """Applies the removals that are due. Raises Conflict if a rebuild gets in between."""
    log, dataset = writer.log, writer.dataset
    settles = dataset.commit
    writer.bans = writer.bans.with_files(log.folder, dataset.data_files)
    search = find_due(dataset, writer.cleaner, writer.bans)
    removal.matched |= search.matched
    if len(search.new_bans):
        # The bans are committed first, so that no writer adds a retweet while its post is removed.
        _commit_bans(writer, search.new_bans)
        if log.dataset.commit == settles + 1:  # Otherwise one may just have, and they stay due.
            settles += 1
    _carry_out(writer, dataset, search.drops, removal)
    write_report_files(log)
    log.commit(Commit(operation="note", tag=new_tag(), settles=settles))


def _carry_out(writer: Writer, dataset: Dataset, drops: Drops, removal: Removal) -> None:
    """Takes the records out, and puts copies in their places, in one commit."""
    log, cleaner = writer.log, writer.cleaner
    restored = judge_orphans(log.folder, cleaner, dataset.data_files, drops)
    touched = [each for each in dataset.increments if drops.touches(each.shards)]
    if not touched:
        return
    with log.run() as run:
        rewriter = Rewriter(run, cleaner)
        amendments = tuple(amend(rewriter, increment, drops) for increment in touched)
        shards, counts = write_restored(rewriter, restored) if restored else ((), Counts())
        commit = Commit(
            operation="rebuild",
            tag=run.tag,
            amendments=amendments,
            shards=shards,
            counts=counts,
            streamed_at=latest_streamed_at(touched),
            copy_rule=fingerprint.RULE_VERSION,
        )
        log.commit(commit, run)
    _count(removal, [shard for each in touched for shard in each.shards], drops)


def _count(removal: Removal, shards: Sequence[Shard], drops: Drops) -> None:
    for files in BlockFiles.among(shards):
        first_copy = files.first_copy_row
        first_reject = first_copy + sum(each.rows for each in files.shards if each.kind == "copies")
        for row, verdict in drops.of(files.stem).items():
            if verdict == KEPT:
                removal.restored += 1
            elif row < first_copy:
                removal.posts += 1
            elif not verdict.duplicate_of:
                removal.rejects += 1
                removal.copies += row < first_reject


def _count_without_author(dataset: Dataset) -> int:
    tables = (
        post_files.read_parquet(dataset.folder, shard, ["author"])
        for shard in dataset.shards("corpus")
    )
    return sum(table["author"].null_count for table in tables)


def _commit_bans(writer: Writer, bans: pa.Table, key: AuthorKey | None = None) -> None:
    with writer.log.run() as run:
        shards = (run.output.write_table("removed", 0, bans),)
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
