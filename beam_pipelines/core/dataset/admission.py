"""What a new increment must pass at the moment of its commit, whoever wrote it and however late."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.commits import Shard, Source, read_shard
from beam_pipelines.core.dataset.dataset import Dataset, Increment
from beam_pipelines.core.dataset.log import Conflict
from beam_pipelines.core.dataset.rebuilding import Drops, as_block
from beam_pipelines.core.dedup.index import Index
from beam_pipelines.core.dedup.verdicts import Verdict, judge


def check_sources(consumed: Sequence[Source], planned_on: Dataset, now: Dataset) -> None:
    """Two writers must not both add one input, nor give two inputs one name."""
    if not consumed or planned_on.commit == now.commit:
        return
    theirs = [each for path, each in now.sources.items() if each != planned_on.sources.get(path)]
    taken = {(key, each[key]) for each in theirs for key in ("path", "content") if key in each}
    for source in consumed:
        if any((key, source.get(key)) in taken for key in ("path", "content")):
            raise Conflict(f"Another process has just added {source['path']} to {now.folder.path}.")


def check_messages(folder: Folder, shards: Iterable[Shard], newer: Iterable[Increment]) -> None:
    """A subscription may give one message to two services."""
    ours = [shard for shard in shards if shard.kind == "messages"]
    theirs = [shard for each in newer for shard in each.of_kind("messages")] if ours else []
    receipts = {line for shard in ours if theirs for line in read_shard(folder, shard).splitlines()}
    if any(receipts.intersection(read_shard(folder, shard).splitlines()) for shard in theirs):
        raise same_messages(folder)


def same_messages(folder: Folder) -> Conflict:
    return Conflict(f"Another process has just added some of these messages to {folder.path}.")


def find_copies(
    folder: Folder, cleaner: Cleaner, shards: Iterable[Shard], held: Sequence[Shard], drops: Drops
) -> None:
    """Drops the posts of `shards` that match the fingerprints in `held`."""
    if not held:
        return
    with contextlib.closing(Index(":memory:", cleaner.settings.dedup)) as index:
        for shard in held:
            table = post_files.read_parquet(folder, shard)
            index.hold(shard.path, table, post_files.is_exclusion(shard))
        for shard in (each for each in shards if each.kind == "corpus"):
            corpus = post_files.read_parquet(folder, shard)
            drops.add(shard, corpus, judge(cleaner.fingerprints(as_block(corpus)), index, "none"))


class AuthorLimit:
    """--max_posts_per_author. An author's earliest posts stay, whatever order they came in."""

    def __init__(self, folder: Folder, most: int) -> None:
        self._folder, self._most = folder, most
        self._held: Counter[str] = Counter()
        self._counted: set[str] = set()

    def find_excess(self, shards: Iterable[Shard], stored: Sequence[Shard], drops: Drops) -> None:
        if not self._most:
            return
        self._count(stored)
        files = [shard for shard in shards if shard.kind == "corpus"]
        tables = [self._authored(number, shard, drops) for number, shard in enumerate(files)]
        if not tables:
            return
        order = [(name, "ascending") for name in ("author", "created_at", "hash", "id")]
        posts = pa.concat_tables(tables).sort_by(order)  # Posts with no time come last.
        authors = posts["author"].combine_chunks().dictionary_encode()
        held = np.array([self._held[each] for each in authors.dictionary.to_pylist()], np.int64)
        indices = authors.indices.to_numpy()
        earlier = np.arange(len(posts)) - np.searchsorted(indices, indices) + held[indices]
        for post in posts.filter(earlier >= self._most).select(["file", "row", "id"]).to_pylist():
            drops.posts[files[post["file"]].path][post["row"]] = Verdict("author_limit", None)
            drops.ids.add(post["id"])

    def _authored(self, number: int, shard: Shard, drops: Drops) -> pa.Table:
        corpus = post_files.read_parquet(self._folder, shard)
        rows = np.setdiff1d(np.flatnonzero(corpus["author"].is_valid()), [*drops.posts[shard.path]])
        posts = corpus.take(rows)
        columns = {name: posts[name] for name in ("author", "created_at", "id")}
        hashes = text_hashes(posts["text"].to_pylist())
        return pa.table(columns | {"hash": hashes, "file": np.full(len(rows), number), "row": rows})

    def _count(self, stored: Sequence[Shard]) -> None:
        if not self._counted.issubset(shard.path for shard in stored):  # Some were rebuilt.
            self._held, self._counted = Counter(), set()
        for shard in stored:
            if shard.path not in self._counted:
                authors = post_files.read_parquet(self._folder, shard)["author"]
                self._held.update(authors.drop_null().to_pylist())
                self._counted.add(shard.path)
