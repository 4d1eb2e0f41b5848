"""The checks that a new increment must pass at the moment of its commit.

They depend on what other writers have committed, so they cannot be made any earlier.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import post_files, sources
from beam_pipelines.core.dataset.commits import Shard, read_shard
from beam_pipelines.core.dataset.dataset import Dataset, Increment
from beam_pipelines.core.dataset.log import Conflict
from beam_pipelines.core.dataset.rebuilding import Drops
from beam_pipelines.core.dataset.sources import SourceEntry
from beam_pipelines.core.dataset.stored_blocks import BlockFiles
from beam_pipelines.core.dedup.index import FingerprintIndex
from beam_pipelines.core.dedup.rule import Verdict
from beam_pipelines.core.dedup.verdicts import find_duplicates
from beam_pipelines.core.settings import Settings


def check_sources(consumed: Sequence[SourceEntry], planned_on: Dataset, now: Dataset) -> None:
    """Raises Conflict if a source's name or content was committed after `planned_on`.

    Two writers must not both add one input, nor give two inputs one name.
    """
    if not consumed or planned_on.commit == now.commit:
        return
    taken: set[tuple[str, str]] = set()
    for name, entry in now.sources.items():
        if entry != planned_on.sources.get(name):
            taken |= sources.identities(entry)
    for entry in consumed:
        if sources.identities(entry) & taken:
            name = sources.name_of(entry)
            raise Conflict(f"Another process has just added {name} to {now.folder.path}.")


def check_messages(folder: Folder, shards: Iterable[Shard], newer: Iterable[Increment]) -> None:
    """Raises Conflict if a newer increment has one of the messages that `shards` came from.

    A subscription may give one message to two services.
    """
    new_files = [shard for shard in shards if shard.kind == "messages"]
    if not new_files:
        return
    committed_files = [shard for increment in newer for shard in increment.of_kind("messages")]
    if not committed_files:
        return
    receipts = {line for shard in new_files for line in read_shard(folder, shard).splitlines()}
    for shard in committed_files:
        if receipts.intersection(read_shard(folder, shard).splitlines()):
            raise messages_conflict(folder)


def messages_conflict(folder: Folder) -> Conflict:
    return Conflict(f"Another process has just added some of these messages to {folder.path}.")


def find_copies(
    folder: Folder,
    cleaner: Cleaner,
    shards: Iterable[Shard],
    stored: Sequence[Shard],
    drops: Drops,
    with_copies: bool = False,
) -> None:
    """Adds to `drops` the posts in `shards` that match the fingerprint files in `stored`."""
    if not stored:
        return
    with contextlib.closing(FingerprintIndex(":memory:", cleaner.settings.dedup)) as index:
        for shard in stored:
            table = post_files.read_parquet(folder, shard)
            index.add_posts(shard.path, table, post_files.is_exclusion(shard))
        for files in BlockFiles.among(shards):
            tables = [files.read_corpus(folder, cleaner.settings)]
            if with_copies:
                tables.append(files.read_copies(folder, cleaner.settings))
            posts = pa.concat_tables(tables, promote_options="default")
            if len(posts):
                fingerprints = cleaner.fingerprints(blocks.as_kept(posts))
                drops.add(files.stem, find_duplicates(fingerprints, index, "none"))


class AuthorLimit:
    """Enforces --max_posts_per_author.

    Within an increment, an author's earliest posts stay, whatever order they came in.
    """

    def __init__(self, folder: Folder, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._limit = settings.max_posts_per_author
        self._stored_posts: Counter[str] = Counter()
        self._counted_files: set[str] = set()

    def find_excess(self, shards: Iterable[Shard], stored: Sequence[Shard], drops: Drops) -> None:
        """Adds to `drops` the posts in `shards` that exceed the limit, given the `stored` ones."""
        if not self._limit:
            return
        self._count_stored(stored)
        files = BlockFiles.among(shards)
        tables = [
            self._posts_with_authors(number, each, drops) for number, each in enumerate(files)
        ]
        if not tables:
            return
        order = [(name, "ascending") for name in ("author", "created_at", "hash", "id")]
        posts = pa.concat_tables(tables).sort_by(order)  # Posts with no time come last.
        authors = posts["author"].combine_chunks().dictionary_encode()
        already_stored = np.array(
            [self._stored_posts[author] for author in authors.dictionary.to_pylist()], np.int64
        )
        indices = authors.indices.to_numpy()
        earlier_posts = (
            np.arange(len(posts)) - np.searchsorted(indices, indices) + already_stored[indices]
        )
        excess = posts.filter(earlier_posts >= self._limit)
        for post in excess.select(["file", "row"]).to_pylist():
            verdicts = drops.verdicts.setdefault(files[post["file"]].stem, {})
            verdicts[post["row"]] = Verdict("author_limit", None)

    def _posts_with_authors(self, number: int, files: BlockFiles, drops: Drops) -> pa.Table:
        """Returns the sort keys, block number and row of the posts that have an author and stay."""
        corpus = files.read_corpus(self._folder, self._settings)
        rows = np.setdiff1d(np.flatnonzero(corpus["author"].is_valid()), [*drops.of(files.stem)])
        posts = corpus.take(rows)
        columns = {name: posts[name] for name in ("author", "created_at", "id")}
        hashes = text_hashes(posts["text"].to_pylist())
        return pa.table(columns | {"hash": hashes, "file": np.full(len(rows), number), "row": rows})

    def _count_stored(self, stored: Sequence[Shard]) -> None:
        """Brings the number of stored posts of each author up to date."""
        if not self._counted_files.issubset(shard.path for shard in stored):  # Some were rebuilt.
            self._stored_posts, self._counted_files = Counter(), set()
        for shard in stored:
            if shard.path not in self._counted_files:
                authors = post_files.read_parquet(self._folder, shard, ["author"])["author"]
                self._stored_posts.update(authors.drop_null().to_pylist())
                self._counted_files.add(shard.path)
