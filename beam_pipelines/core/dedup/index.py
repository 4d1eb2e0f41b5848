"""The posts and messages that new ones are compared with, in SQLite. It is only ever a cache."""

import contextlib
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson
import pyarrow as pa
from xxhash import xxh32_intdigest

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.dedup import fingerprint, rule
from beam_pipelines.core.settings import Dedup

NEAR_POSTS = 10_000_000  # Every batch scans the signatures, so only the newest are held.

_POSTS_IN_A_SCAN = 1 << 15
_COLUMNS = "posts.key, signs, is_cut, posts.id, shingles, marks, excluded"
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS files (
        path TEXT PRIMARY KEY, kind TEXT, first INTEGER, last INTEGER);
    CREATE TABLE IF NOT EXISTS posts (
        number INTEGER PRIMARY KEY, key INTEGER, signs INTEGER, is_cut INTEGER,
        id TEXT, shingles BLOB, marks BLOB, excluded INTEGER);
    CREATE INDEX IF NOT EXISTS posts_by_key ON posts (key, excluded, signs);
    CREATE TABLE IF NOT EXISTS signatures (number INTEGER PRIMARY KEY, excluded INTEGER, rows BLOB);
    CREATE TABLE IF NOT EXISTS receipts (number INTEGER PRIMARY KEY, receipt TEXT);
    CREATE INDEX IF NOT EXISTS receipts_by_text ON receipts (receipt);
"""

ROW = np.dtype([("number", "<i8"), ("bands", "<u4", fingerprint.BANDS)])


class Index:
    def __init__(self, path: Path | str, dedup: Dedup) -> None:
        self._dedup = dedup
        # A Beam worker may set up in one thread and process in another, never in two at once.
        self._db = sqlite3.connect(path, check_same_thread=False)
        self._db.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON;"
            f"PRAGMA synchronous = NORMAL; PRAGMA cache_size = -32000; {_SCHEMA}"
        )

    @classmethod
    def open(cls, path: Path | str, dedup: Dedup, identity: str) -> Self:
        """The index at `path` if it was made under this `identity`; else a new one."""
        version = xxh32_intdigest(f"{identity} {_SCHEMA}".encode()) >> 1
        with contextlib.suppress(sqlite3.DatabaseError):  # A damaged one is built again.
            index = cls(path, dedup)
            if index._db.execute("PRAGMA user_version").fetchone() == (version,):
                return index
            index.close()
        cls.discard(path)
        index = cls(path, dedup)
        index._db.execute(f"PRAGMA user_version = {version}")
        return index

    @staticmethod
    def discard(path: Path | str) -> None:
        for suffix in ("-wal", ""):
            Path(f"{path}{suffix}").unlink(missing_ok=True)

    def close(self) -> None:
        self._db.close()

    def files(self) -> set[str]:
        return {path for (path,) in self._db.execute("SELECT path FROM files")}

    def hold(self, path: str, fingerprints: pa.Table, excluded: bool) -> None:
        """Takes in one file of fingerprints."""
        posts = fingerprint.from_store(fingerprints)
        columns = [
            *(_signed(posts[name]) for name in ("key", "signs")),
            *(posts[name].to_pylist() for name in ("is_cut", "id")),
            *(_to_blobs(posts[name]) for name in ("shingles", "marks")),
        ]
        with self._db as db:
            numbers = self._number(path, "posts", len(posts))
            rows = zip(numbers, *columns, strict=True)
            db.executemany(f"INSERT INTO posts VALUES (?, ?, ?, ?, ?, ?, ?, {excluded:d})", rows)
            if numbers and (excluded or self._dedup == "near"):
                bands = to_bytes(numbers[0], posts)
                db.execute("INSERT INTO signatures VALUES (?, ?, ?)", [numbers[0], excluded, bands])
                oldest = numbers[0] - NEAR_POSTS
                db.execute("DELETE FROM signatures WHERE number < ? AND NOT excluded", [oldest])

    def hold_receipts(self, path: str, receipts: Sequence[str]) -> None:
        """Takes in one file of messages."""
        with self._db as db:
            rows = zip(self._number(path, "receipts", len(receipts)), receipts, strict=True)
            db.executemany("INSERT INTO receipts VALUES (?, ?)", rows)

    def release(self, paths: Collection[str]) -> None:
        with self._db as db:
            for kind, *span in self._each_of(
                list(paths), "kind, first, last", "files", "files.path", "1"
            ):
                for table in ("posts", "signatures") if kind == "posts" else ("receipts",):
                    db.execute(f"DELETE FROM {table} WHERE number BETWEEN ? AND ?", span)
            db.executemany("DELETE FROM files WHERE path = ?", ([path] for path in paths))
        if paths:  # Or the journal would keep what is known of a removed post.
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def with_keys(self, posts: pa.Table) -> pa.Table:
        """Ranked fingerprints: the test posts with these keys, and those with their signs too."""
        wanted = sorted(set(zip(_signed(posts["key"]), _signed(posts["signs"]), strict=True)))
        query = (
            f"SELECT {_COLUMNS} FROM (SELECT value FROM json_each(?)) CROSS JOIN posts "
            "ON posts.key = json_extract(value, '$[0]') AND "
        )
        rows: list[Any] = []
        for kind in ("excluded = 1", "excluded = 0 AND signs = json_extract(value, '$[1]')"):
            rows += self._db.execute(
                f"{query}{kind} ORDER BY number", [orjson.dumps(wanted).decode()]
            )
        return _ranked(rows)

    def resembling(self, bands: np.ndarray) -> tuple[np.ndarray, np.ndarray, pa.Table]:
        """Pairs that share a band: rows of `bands`, and places in the ranked fingerprints."""
        scans = [self._signatures(excluded) for excluded in (True, False)]
        suspects, numbers = sharing_a_band(shortened(bands), scans)
        distinct, sources = np.unique(numbers, return_inverse=True)
        rows = self._each_of(distinct.tolist(), _COLUMNS, "posts", "number", "number")
        return suspects, sources, _ranked(rows)

    def committed(self, receipts: Sequence[str]) -> set[str]:
        """Those of these messages that it holds."""
        return {row[0] for row in self._each_of(receipts, "receipt", "receipts", "receipt", "1")}

    def _number(self, path: str, table: str, count: int) -> range:
        """Gives a file's rows their numbers."""
        (first,) = self._db.execute(f"SELECT coalesce(max(number), 0) + 1 FROM {table}").fetchone()
        span = [path, table, first, first + count - 1]
        self._db.execute("INSERT INTO files VALUES (?, ?, ?, ?)", span)
        return range(first, first + count)

    def _each_of(
        self, values: Sequence[object], columns: str, table: str, column: str, order: str
    ) -> list[Any]:
        return self._db.execute(
            f"SELECT {columns} FROM (SELECT value FROM json_each(?)) CROSS JOIN {table} "
            f"ON {column} = value ORDER BY {order}",
            [orjson.dumps(values).decode()],
        ).fetchall()

    def _signatures(self, excluded: bool) -> Iterator[bytes]:
        """Oldest first, and those of small commits joined."""
        joined = bytearray()
        query = "SELECT rows FROM signatures WHERE excluded = ? ORDER BY number"
        for (rows,) in self._db.execute(query, [excluded]):
            joined += rows
            if len(joined) >= _POSTS_IN_A_SCAN * ROW.itemsize:
                yield bytes(joined)
                joined.clear()
        yield bytes(joined)


def _signed(column: pa.ChunkedArray) -> list[int]:
    """SQLite has no unsigned integers."""
    return column.to_numpy().view(np.int64).tolist()


def _to_blobs(column: pa.ChunkedArray) -> list[bytes]:
    sets = blocks.to_sequences(column)
    content = sets.values.tobytes()
    return [content[start:end] for start, end in pairwise((4 * sets.offsets).tolist())]


def _from_blobs(blobs: Sequence[bytes]) -> pa.Array:
    lengths = np.array([len(blob) // 4 for blob in blobs], np.int64)
    values = np.frombuffer(b"".join(blobs), np.uint32)
    return blocks.to_list_array(Sequences.from_lengths(values, lengths))


def _ranked(rows: Sequence[Any]) -> pa.Table:
    keys, signs, is_cut, ids, shingles, marks, excluded = list(zip(*rows, strict=True)) or [()] * 7
    columns = {
        "id": pa.array(ids, pa.string()),
        "key": np.array(keys, np.int64).view(np.uint64),
        "shingles": _from_blobs(shingles),
        "signs": np.array(signs, np.int64).view(np.uint64),
        "marks": _from_blobs(marks),
        "opening": np.zeros(len(rows), np.uint64),  # It has done its work, in the bands.
        "is_cut": np.array(is_cut, bool),
    }
    return rule.ranked_as_stored(pa.table(columns), np.array(excluded, bool))


# Finds the posts that share a band with new ones.
#
# Held bands are scanned, not indexed. A B-tree would rewrite a page for each of a post's 22 bands;
# a scan costs nanoseconds for each, once a batch, and needs no memory beyond the batch's own.


def shortened(bands: np.ndarray) -> np.ndarray:
    """Bands that are equal by chance only cost a comparison."""
    return (bands >> 32).astype(np.uint32)


def to_bytes(first_number: int, fingerprints: pa.Table) -> bytes:
    places, bands = fingerprint.bands(fingerprints)
    rows = np.empty(len(places), ROW)
    rows["number"], rows["bands"] = first_number + places, shortened(bands)
    return rows.tobytes()


def sharing_a_band(
    bands: np.ndarray, scans: Iterable[Iterable[bytes]]
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a row of `bands` and a held post's number: each band's oldest and newest holder."""
    wanted, which = np.unique(bands.ravel(), return_inverse=True)
    # Two sieves, on the high and the low bits, leave few bands for the slow binary search.
    bits = min(len(wanted).bit_length() + 4, 24)
    shift, mask = np.uint32(32 - bits), np.uint32((1 << bits) - 1)
    high, low = np.zeros((2, 1 << bits), bool)
    high[wanted >> shift] = low[wanted & mask] = True

    holders = []
    for scan in scans:
        oldest, newest = np.zeros((2, len(wanted)), np.int64)  # Numbers start at 1.
        for content in scan:
            rows = np.frombuffer(content, ROW)
            held = rows["bands"].ravel()
            places = np.flatnonzero(high.take(held >> shift))
            places = places[low.take(held[places] & mask)]
            at = np.searchsorted(wanted, held[places]).clip(max=len(wanted) - 1)
            found = wanted[at] == held[places]
            at, numbers = at[found], rows["number"][places[found] // fingerprint.BANDS]
            np.maximum.at(newest, at, numbers)
            oldest[at] = np.where(oldest[at], oldest[at], newest[at])
            np.minimum.at(oldest, at, numbers)
        holders += [oldest[which], newest[which]]
    holder, places = np.nonzero(table := np.array(holders))
    return distinct(places // fingerprint.BANDS, table[holder, places])


def distinct(suspects: np.ndarray, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair once, ordered by suspect and then by source."""
    pairs = np.sort(suspects << 40 | sources)
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    return pairs >> 40, pairs & (1 << 40) - 1
