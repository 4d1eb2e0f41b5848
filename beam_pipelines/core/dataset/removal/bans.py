"""The bans in removed/: hashes by which a dataset keeps posts out without storing them.

A ban is a 64-bit `key`. Either it is the key of an id or an author itself, or it is derived from
such a key or from a text's, as `BanKind` says. Its `probe` is the entry under which the index lists
the records that it may cover. The ban of an edit also has a time, and covers only what is `before`.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import splitmix64
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.commits import Shard
from beam_pipelines.core.dataset.key_index import probes_of
from beam_pipelines.core.dataset.post_files import author_keys, id_keys

_SCHEMA = pa.schema({"key": pa.uint64(), "probe": pa.uint32(), "before": pa.int64()})
_NO_TIME = np.iinfo(np.int64).min  # A first version is earlier than any edit.


class BanKind(enum.IntEnum):
    """The kinds of ban that are derived from another key. Stored bans depend on these values."""

    TEXT = 1  # Of a text: any post that has it.
    RETWEET = 2  # Of a text: the retweets that quote it whole.
    CUT_RETWEET = 3  # Of a text's opening: the retweets that were cut off.
    REFERENCE = 4  # Of an id: the reposts and the damaged records that name it.
    SPELLING = 5  # As TEXT, but it holds however a lexicon splits the hashtags.
    RETWEETED_COPY = 6  # Of an id: the retweets that were dropped as that post's copies.
    ORPHAN = 7  # Of an id. It bans nothing, but that post's copies are compared again.
    VERSION = 8  # Of an id: the earlier versions of that post, and the reposts of those.

    def of(self, keys: np.ndarray) -> np.ndarray:
        """Returns the ban of this kind for each key of a text or an id."""
        return splitmix64(keys + np.uint64(self.value))

    def rows(self, keys: np.ndarray) -> pa.Table:
        """Returns the rows of a ban file that ban this kind for each key of an id."""
        return ban_rows(self.of(keys), probes_of(keys))


def ban_rows(
    keys: np.ndarray, probes: np.ndarray | None = None, before: np.ndarray | None = None
) -> pa.Table:
    """Returns the rows of a ban file. By default, each key is that of an id or an author."""
    probes = probes_of(keys) if probes is None else probes
    times = pa.nulls(len(keys), pa.int64()) if before is None else before
    return pa.table([keys, probes, times], schema=_SCHEMA)


def join_bans(tables: Iterable[pa.Table]) -> pa.Table:
    """Returns the rows of all the tables, sorted, with each key once and with its latest time."""
    rows = pa.concat_tables([_SCHEMA.empty_table(), *tables])
    groups = rows.group_by("key", use_threads=False)
    joined = groups.aggregate([("probe", "max"), ("before", "max")])
    columns = [joined[name] for name in ("key", "probe_max", "before_max")]
    return pa.table(columns, schema=_SCHEMA).sort_by("key")


def read_bans(folder: Folder, shard: Shard) -> pa.Table:
    """Returns the rows of a ban file. Those of format 2 have only keys."""
    stored = post_files.read_parquet(folder, shard)
    return post_files.with_schema(stored, _SCHEMA)


def bans_from_block(block: pa.Table) -> pa.Table:
    """Returns what the deletion notices and the edits in a block ban. Its authors are hashed."""
    notices = block.filter(pc.field("reason") == "delete_notice")
    ids, authors = (notices[name].drop_null().to_pylist() for name in ("id", "author"))
    # Some platforms give an edit a new id, and name the ids of its earlier versions.
    ids += pc.list_flatten(block["replaces"]).to_pylist()
    edits = block.filter(block["edited_at"].is_valid())
    edited, times = id_keys(edits["id"].to_pylist()), version_times(edits["edited_at"])
    return join_bans(
        [
            ban_rows(np.concatenate([id_keys(ids), author_keys(authors)])),
            ban_rows(BanKind.VERSION.of(edited), probes_of(edited), times),
        ]
    )


def version_times(times: pa.ChunkedArray) -> np.ndarray:
    """Returns the times in microseconds. A missing one is earlier than all others."""
    return times.cast(pa.int64()).fill_null(_NO_TIME).to_numpy()


@dataclass(frozen=True)
class Bans:
    """An immutable set of bans."""

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # Sorted.
    # For each key, the time before which it holds. That matters only for an edit's.
    before: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    paths: frozenset[str] = frozenset()  # The files that they were read from.

    def __len__(self) -> int:
        return len(self.keys)

    def with_files(self, folder: Folder, shards: Iterable[Shard]) -> Self:
        """Returns these bans and those of the ban files among `shards`. No file is read twice."""
        new = [each for each in shards if each.kind == "removed" and each.path not in self.paths]
        if not new:
            return self
        bans = self.with_rows(join_bans(read_bans(folder, shard) for shard in new))
        return type(self)(bans.keys, bans.before, self.paths | {each.path for each in new})

    def with_rows(self, rows: pa.Table) -> Self:
        """Returns these bans and the rows of `join_bans`."""
        keys, times = rows["key"].to_numpy(), version_times(rows["before"])
        places, is_known = np.searchsorted(self.keys, keys), self.contain(keys)
        before = self.before.copy()
        np.maximum.at(before, places[is_known], times[is_known])
        places = places[~is_known]
        return type(self)(
            np.insert(self.keys, places, keys[~is_known]),
            np.insert(before, places, times[~is_known]),
            self.paths,
        )

    def contain(self, keys: np.ndarray) -> np.ndarray:
        """True for each key that is banned."""
        if not len(self):
            return np.zeros(len(keys), bool)
        return self.keys.take(np.searchsorted(self.keys, keys), mode="clip") == keys

    def supersede(self, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        """True for each key that has the ban of an edit which is later than its time."""
        if not len(self):
            return np.zeros(len(keys), bool)
        before = self.before.take(np.searchsorted(self.keys, keys), mode="clip")
        return self.contain(keys) & (times < before)

    def have_taken(self, ids: np.ndarray) -> np.ndarray:
        """True for each key of an id under which a post has been taken out."""
        return self.contain(BanKind.REFERENCE.of(ids)) | self.contain(BanKind.ORPHAN.of(ids))
