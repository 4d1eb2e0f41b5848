"""The checks that a new increment must pass at the moment of its commit.

They depend on what other writers have committed, so they cannot be made any earlier.
"""

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import post_files, sources
from beam_pipelines.core.dataset.commits import Shard, read_shard
from beam_pipelines.core.dataset.dataset import Dataset, Increment
from beam_pipelines.core.dataset.log import Conflict
from beam_pipelines.core.dataset.rebuilding import Drops
from beam_pipelines.core.dataset.removal.bans import BanKind, Bans, version_times
from beam_pipelines.core.dataset.sources import SourceEntry
from beam_pipelines.core.dataset.stored_blocks import BlockFiles
from beam_pipelines.core.dedup.index import FingerprintIndex
from beam_pipelines.core.dedup.rule import Verdict
from beam_pipelines.core.dedup.verdicts import find_duplicates
from beam_pipelines.core.settings import Settings

_KEYS = pa.schema({"author": pa.uint64(), "id": pa.uint64(), "version": pa.int64()})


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

    Within an increment, an author's earliest posts stay, whatever order they came in. A stored post
    that waits for its removal keeps its place, but gives it up to an edit, so that none is lost.
    """

    def __init__(self, folder: Folder, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._limit = settings.max_posts_per_author
        self._stored: dict[str, pa.Table] = {}  # The `_keys` of each corpus file, by its path.

    def find_excess(
        self, shards: Sequence[Shard], stored: Sequence[Shard], bans: Bans, drops: Drops
    ) -> None:
        """Adds to `drops` the posts in `shards` that exceed the limit, given the `stored` ones."""
        files = BlockFiles.among(shards)
        if not (self._limit and files):
            return
        bans = bans.with_files(self._folder, shards)
        tables = [self._new_posts(number, each, bans, drops) for number, each in enumerate(files)]
        posts = pa.concat_tables(tables)
        old, authors = self._stored_keys(stored, posts["author"]), posts["author"].to_numpy()
        holders = old["author"].to_numpy()
        freed = _count(holders[~_stay(old, bans)], authors) * posts["is_edit"].to_numpy()
        posts = posts.append_column("stored", [_count(holders, authors) - freed])
        # An edit for which a place is freed comes first, and posts with no time come last.
        order = ("author", "stored", "created_at", "hash", "id")
        posts = posts.sort_by([(name, "ascending") for name in order])
        authors = posts["author"].to_numpy()
        earlier_posts = np.arange(len(posts)) - np.searchsorted(authors, authors)
        earlier_posts += posts["stored"].to_numpy()
        excess = posts.filter(earlier_posts >= self._limit)
        for post in excess.select(["file", "row"]).to_pylist():
            verdicts = drops.verdicts.setdefault(files[post["file"]].stem, {})
            verdicts[post["row"]] = Verdict("author_limit", None)

    def _new_posts(self, number: int, files: BlockFiles, bans: Bans, drops: Drops) -> pa.Table:
        """Returns the sort keys, block number and row of the posts that have an author and stay."""
        corpus = files.read_corpus(self._folder, self._settings)
        rows = np.setdiff1d(np.flatnonzero(corpus["author"].is_valid()), [*drops.of(files.stem)])
        posts = corpus.take(rows)
        keys, hashes = _keys(posts), text_hashes(posts["text"].to_pylist())
        columns = {"author": keys["author"], "created_at": posts["created_at"], "id": posts["id"]}
        columns |= {"hash": hashes, "file": np.full(len(rows), number), "row": rows}
        columns["is_edit"] = posts["edited_at"].is_valid()
        return pa.table(columns).filter(_stay(keys, bans))

    def _stored_keys(self, stored: Sequence[Shard], authors: pa.ChunkedArray) -> pa.Table:
        """Returns the `_keys` of the stored posts of these authors. No file is read twice."""
        known, self._stored = self._stored, {}
        for shard in stored:
            if shard.path not in known:
                posts = post_files.read_parquet(self._folder, shard, ["author", "id", "edited_at"])
                known[shard.path] = _keys(posts.filter(posts["author"].is_valid()))
            self._stored[shard.path] = known[shard.path]
        keys = pa.concat_tables([_KEYS.empty_table(), *self._stored.values()])
        return keys.filter(pc.is_in(keys["author"], authors.combine_chunks()))


def _count(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Returns how often each wanted value is among the values."""
    values = np.sort(values)
    return np.searchsorted(values, wanted, "right") - np.searchsorted(values, wanted)


def _keys(posts: pa.Table) -> pa.Table:
    """Returns the author, the id and the version of each post, as numbers."""
    authors, ids = posts["author"].to_pylist(), posts["id"].to_pylist()
    columns = post_files.author_keys(authors), post_files.id_keys(ids)
    return pa.table([*columns, version_times(posts["edited_at"])], schema=_KEYS)


def _stay(keys: pa.Table, bans: Bans) -> np.ndarray:
    """True for each post of `_keys` that has been neither deleted nor edited."""
    ids, versions = keys["id"].to_numpy(), keys["version"].to_numpy()
    return ~(bans.contain(ids) | bans.supersede(BanKind.VERSION.of(ids), versions))
