"""Turns the ids that a user asks to remove into bans: of those posts, their words and their copies.

An id that a platform gave is banned by itself. One that is short, or is made of a line's number,
may be another post's in another file or on another day, so it is banned with its file or its text.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner, fingerprints_of
from beam_pipelines.core.dataset.commits import Shard, read_shard
from beam_pipelines.core.dataset.key_index import find_rows, probes_of
from beam_pipelines.core.dataset.post_files import id_keys
from beam_pipelines.core.dataset.removal.bans import BanKind, Bans, ban_rows, join_bans
from beam_pipelines.core.dataset.removal.search import PostKeys, ids_in_files
from beam_pipelines.core.dataset.stored_blocks import (
    RECORD_SCHEMA,
    BlockFiles,
    bluesky_paths,
)
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.errors import UserError

_SHORTEST_PLATFORM_ID = 10
_POSITION_ID = re.compile(r"(?!\w+://).*:\d+")
_LINK_WITH_A_HANDLE = re.compile(r"at://(?!did:)[^/]+(/app\.bsky\.feed\.post/[^/]+)")
_MIN_SHARED_SHINGLES = 5  # No near duplicate has fewer in common with its original.
_MAX_CACHED_INDEX_BYTES = 1 << 28


@dataclass
class RecordFinder:
    """Looks records up in the index, and keeps what it has read for the next look."""

    folder: Folder
    cleaner: Cleaner
    blocks: Sequence[BlockFiles]
    _indexes: dict[str, bytes] = field(default_factory=dict)
    _cached_bytes: int = 0

    def find(self, names: Sequence[str]) -> Iterator[tuple[BlockFiles, np.ndarray]]:
        """Yields the blocks and rows of the records that may have these ids, or refer to them."""
        probes = np.unique(probes_of(id_keys(names)))
        for files in self.blocks:
            if index := files.of_kind("index"):
                rows = find_rows(self._read_index(index), probes)
                if len(rows):
                    yield files, rows

    def records(self, names: Sequence[str]) -> pa.Table:
        tables = [
            files.read(self.folder, self.cleaner.settings).records(self.cleaner, rows, True)
            for files, rows in self.find(names)
        ]
        return pa.concat_tables([RECORD_SCHEMA.empty_table(), *tables])

    def _read_index(self, shard: Shard) -> bytes:
        content = self._indexes.get(shard.path)
        if content is None:
            content = read_shard(self.folder, shard)
            if self._cached_bytes + len(content) <= _MAX_CACHED_INDEX_BYTES:
                self._indexes[shard.path] = content
                self._cached_bytes += len(content)
        return content


def bans_for_ids(finder: RecordFinder, ids: Sequence[str], bans: Bans) -> tuple[pa.Table, set[str]]:
    """Returns the bans that remove these posts, and those of the ids that name a post.

    An id whose post has been taken out before counts as found. It raises UserError if an id names
    different posts.
    """
    searched = [_stored_name(name) for name in ids]
    records = finder.records([*ids, *searched])
    rows_by_name = defaultdict(list)
    for column in (records["id"], ids_in_files(records), bluesky_paths(records["id"])):
        for row, name in enumerate(column.to_pylist()):
            rows_by_name[name].append(row)

    keys, chosen, found, unseen = PostKeys.of(records, finder.cleaner), [], set(), []
    name_keys = id_keys(ids)
    were_taken = bans.contain(BanKind.REFERENCE.of(name_keys))
    were_taken |= bans.contain(name_keys) & (name_keys != id_keys(searched))  # As FILE#ID.
    for name, stored_name, is_taken in zip(ids, searched, were_taken.tolist(), strict=True):
        is_link = _LINK_WITH_A_HANDLE.fullmatch(name)
        rows = rows_by_name.get(name) or (rows_by_name.get(stored_name, []) if is_link else [])
        if len(rows) > 1:
            _check_one_post(name, records.take(rows), keys.spellings[rows])
        chosen += rows
        if rows or is_taken:
            found.add(name)
        elif not _POSITION_ID.fullmatch(name):
            unseen.append(name)  # It may yet arrive.

    posts, keys = records.take(pa.array(chosen, pa.int64())), keys.select(np.array(chosen, int))
    # The words of a copy are still those of its original, which stays.
    has_own_words = ~keys.is_retweet & posts["duplicate_of"].is_null().to_numpy()
    has_own_words &= pc.not_equal(posts["text"], "").to_numpy()
    tables = [ban_rows(id_keys(unseen)), keys.bans_of_posts(), _bans_of_ids(posts, keys)]
    tables.append(keys.select(has_own_words).bans_of_words())
    copies = chain(
        _copies_of(posts.filter(~keys.is_retweet), finder, only_retweets=False),
        # A retweet that came first may have its own original among its copies, and that stays.
        _copies_of(posts.filter(keys.is_retweet), finder, only_retweets=True),
    )
    tables += (PostKeys.of(each, finder.cleaner).bans_of_posts() for each in copies)
    return join_bans(tables), found


def _stored_name(name: str) -> str:
    """Returns what the index lists a post under, if it is named as FILE#ID or by a link."""
    link = _LINK_WITH_A_HANDLE.fullmatch(name)
    return link[1] if link else name.rpartition("#")[2]


def _bans_of_ids(posts: pa.Table, keys: PostKeys) -> pa.Table:
    """Bans each id as far as it is known to be that post's: everywhere, in its file, or nowhere."""
    names, rows = [], []
    for row, post in enumerate(posts.select(["id", "source_file"]).to_pylist()):
        post_id, file = post["id"], post["source_file"]
        if not _POSITION_ID.fullmatch(post_id):
            is_unique = len(post_id) >= _SHORTEST_PLATFORM_ID or not file
            names.append(post_id if is_unique else f"{file}#{post_id}")
            rows.append(row)
    return ban_rows(id_keys(names), probes_of(keys.ids[np.array(rows, int)]))


def _check_one_post(name: str, records: pa.Table, spellings: np.ndarray) -> None:
    """Raises UserError unless the records are one post, which may have been read many times."""
    if len(ids := sorted(set(records["id"].to_pylist()))) > 1:
        raise UserError(f"{name} names posts of several accounts. Give one of {', '.join(ids)}.")
    posts = records.select(["source_file", "author", "created_at", "edited_at", "duplicate_of"])
    texts_by_file, signatures = defaultdict(set), set()
    for post, spelling in zip(posts.to_pylist(), spellings.tolist(), strict=True):
        if post["source_file"] and not post["edited_at"] and post["duplicate_of"] != ids[0]:
            texts_by_file[post["source_file"]].add(spelling)
            signatures.add((post["author"], post["created_at"]))
    is_one_text = not texts_by_file or set.intersection(*texts_by_file.values())
    if not (is_one_text or (len(signatures) == 1 and all(*signatures))):
        choices = " or ".join(f"{file}#{ids[0]}" for file in sorted(texts_by_file)[:3])
        raise UserError(
            f"The id {name} names different posts in {len(texts_by_file)} files, so nothing was "
            f"removed. Name the file too, as in {choices}."
        )


def _copies_of(posts: pa.Table, finder: RecordFinder, only_retweets: bool) -> Iterator[pa.Table]:
    """Yields the copies of these posts, then the copies of those, and so on.

    Each file is read once, however long such a chain is.
    """
    normalizer, settings = finder.cleaner.normalizer, finder.cleaner.settings
    waiting, read = defaultdict(list), set()  # The copies that were read, by `duplicate_of`.
    generation = posts.select(["id", "text"]).to_pylist()
    while generation:
        for files, _ in finder.find([post["id"] for post in generation]):
            if files.stem not in read:
                read.add(files.stem)
                copies = files.read_copies(finder.folder, settings)
                if only_retweets:
                    copies = copies.filter(PostKeys.of(copies, finder.cleaner).is_retweet)
                for copy in copies.select(["id", "text", "duplicate_of"]).to_pylist():
                    waiting[copy["duplicate_of"]].append(copy)
        originals = defaultdict(list)
        for post, prints in zip(
            generation, _keys_and_shingles(generation, normalizer), strict=True
        ):
            originals[post["id"]].append(prints)
        candidates = [copy for name in originals for copy in waiting.pop(name, ())]
        generation = []
        for copy, (key, shingles) in zip(
            candidates, _keys_and_shingles(candidates, normalizer), strict=True
        ):
            # Its original may be another file's post with the same id.
            if any(
                key == other_key or len(shingles & others) >= _MIN_SHARED_SHINGLES
                for other_key, others in originals[copy["duplicate_of"]]
            ):
                generation.append(copy)
        yield pa.Table.from_pylist(generation, RECORD_SCHEMA)


def _keys_and_shingles(posts: list[dict], normalizer: NormalizerSettings) -> list[tuple[int, set]]:
    table = fingerprints_of(normalizer, [post["text"] for post in posts])
    return list(zip(table["key"].to_pylist(), map(set, table["shingles"].to_pylist()), strict=True))
