"""An SQLite index of a dataset's fingerprints, in which new posts look for their duplicates.

Exact duplicates are looked up by key. Candidates for near duplicates are found by scanning the LSH
bands of all the indexed posts, once for each batch. A B-tree on the bands would rewrite a page for
each of a post's 22 bands, whereas a scan costs nanoseconds for each, and needs no memory beyond the
batch's own.

The index also has the receipts of the messages that were committed, so that a message which is
delivered twice is added once. It is only ever a cache, and can be built again from the dataset.
"""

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

MAX_SCANNED_POSTS = (
    10_000_000  # Every batch scans all the bands, so only the newest posts' are kept.
)

# A post's entry in the table `signatures`, where one blob has the entries of a whole file.
BANDS_ENTRY = np.dtype([("number", "<i8"), ("bands", "<u4", fingerprint.BANDS)])

_POSTS_PER_CHUNK = 1 << 15  # The scan takes at least this many at a time.
_MAX_FILTER_BITS = 24
_NO_POST = 0  # Posts are numbered from 1.
_SOURCE_BITS = 40  # A packed pair has the suspect above this many bits of source.
_SET_MEMBER_BYTES = 4

_POST_COLUMNS = ("key", "signs", "is_cut", "id", "shingles", "marks", "excluded")
_SELECT_POSTS = "SELECT " + ", ".join(f"posts.{name}" for name in _POST_COLUMNS)
# A JSON array passes any number of values as one parameter. CROSS JOIN makes it the outer loop.
_FOR_EACH_VALUE = "FROM (SELECT value FROM json_each(?)) CROSS JOIN"

# Each indexed file has a range of numbers, in either `posts` or `receipts`, as its `kind` says.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS files (
        path TEXT PRIMARY KEY, kind TEXT, first INTEGER, last INTEGER);
    CREATE INDEX IF NOT EXISTS files_by_range ON files (kind, last);
    CREATE TABLE IF NOT EXISTS posts (
        number INTEGER PRIMARY KEY, key INTEGER, signs INTEGER, is_cut INTEGER,
        id TEXT, shingles BLOB, marks BLOB, excluded INTEGER);
    CREATE INDEX IF NOT EXISTS posts_by_key ON posts (key, excluded, signs);
    CREATE TABLE IF NOT EXISTS signatures (number INTEGER PRIMARY KEY, excluded INTEGER, rows BLOB);
    CREATE TABLE IF NOT EXISTS receipts (number INTEGER PRIMARY KEY, receipt TEXT);
    CREATE INDEX IF NOT EXISTS receipts_by_text ON receipts (receipt);
"""


class FingerprintIndex:
    """The fingerprints and receipts of some of a dataset's files, added and removed by the file.

    Unless `dedup` is `near`, only the posts of test sets can be found by their bands.
    """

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
        """Opens the index at `path` if it was made under this `identity`, or else replaces it."""
        version = xxh32_intdigest(f"{identity} {_SCHEMA}".encode()) >> 1  # SQLite's is signed.
        with contextlib.suppress(sqlite3.DatabaseError):  # A damaged index is replaced too.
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
        """Deletes the index at `path` and its journal, if they exist."""
        for suffix in ("-wal", ""):
            Path(f"{path}{suffix}").unlink(missing_ok=True)

    def close(self) -> None:
        self._db.close()

    def files(self) -> set[str]:
        """Returns the paths of the files that are indexed."""
        return {path for (path,) in self._db.execute("SELECT path FROM files")}

    def add_posts(self, path: str, fingerprints: pa.Table, excluded: bool) -> None:
        """Indexes one file of stored fingerprints. `excluded` is true for a test set."""
        posts = fingerprint.from_store(fingerprints)
        columns = [
            _as_signed(posts["key"]),
            _as_signed(posts["signs"]),
            posts["is_cut"].to_pylist(),
            posts["id"].to_pylist(),
            _sets_to_blobs(posts["shingles"]),
            _sets_to_blobs(posts["marks"]),
        ]
        with self._db as db:
            numbers = self._register_file(path, "posts", len(posts))
            rows = zip(numbers, *columns, strict=True)
            db.executemany(f"INSERT INTO posts VALUES (?, ?, ?, ?, ?, ?, ?, {excluded:d})", rows)
            if numbers and (excluded or self._dedup == "near"):
                first = numbers[0]
                bands = _bands_to_blob(posts, first_number=first)
                db.execute("INSERT INTO signatures VALUES (?, ?, ?)", [first, excluded, bands])
                oldest = first - MAX_SCANNED_POSTS
                db.execute("DELETE FROM signatures WHERE number < ? AND NOT excluded", [oldest])

    def add_receipts(self, path: str, receipts: Sequence[str]) -> None:
        """Indexes one file of the receipts of committed messages."""
        with self._db as db:
            numbers = self._register_file(path, "receipts", len(receipts))
            rows = zip(numbers, receipts, strict=True)
            db.executemany("INSERT INTO receipts VALUES (?, ?)", rows)

    def remove_files(self, paths: Collection[str]) -> None:
        """Removes all that was indexed from these files."""
        query = f"SELECT kind, first, last {_FOR_EACH_VALUE} files ON files.path = value"
        with self._db as db:
            for kind, first, last in self._fetch(query, list(paths)):
                tables = ("posts", "signatures") if kind == "posts" else ("receipts",)
                for table in tables:
                    db.execute(f"DELETE FROM {table} WHERE number BETWEEN ? AND ?", [first, last])
            db.executemany("DELETE FROM files WHERE path = ?", ([path] for path in paths))
        if paths:
            self.wipe_journal()

    def shrink_file(self, path: str, new_path: str, without: Sequence[int]) -> None:
        """Renames an indexed file of posts, and removes those that are at these rows of it."""
        with self._db as db:
            query = "SELECT first, last FROM files WHERE path = ?"
            first, last = db.execute(query, [path]).fetchone()
            query = "SELECT number FROM posts WHERE number BETWEEN ? AND ? ORDER BY number"
            numbers = db.execute(query, [first, last]).fetchall()
            gone = [numbers[row] for row in without]
            db.executemany("DELETE FROM posts WHERE number = ?", gone)
            query = "SELECT rows FROM signatures WHERE number = ?"
            for (bands,) in db.execute(query, [first]).fetchall() if gone else ():
                entries = np.frombuffer(bands, BANDS_ENTRY)
                left = entries[~np.isin(entries["number"], gone)].tobytes()
                db.execute("UPDATE signatures SET rows = ? WHERE number = ?", [left, first])
            db.execute("UPDATE files SET path = ? WHERE path = ?", [new_path, path])

    def wipe_journal(self) -> None:
        """Empties the journal, which would otherwise keep what is known of a removed post."""
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def exact_matches(self, posts: pa.Table) -> pa.Table:
        """Returns the ranked fingerprints of the indexed posts that these repeat exactly.

        A test post matches by its key alone, and any other by its key and its signs.
        """
        wanted = sorted(set(zip(_as_signed(posts["key"]), _as_signed(posts["signs"]), strict=True)))
        key, signs = "json_extract(value, '$[0]')", "json_extract(value, '$[1]')"
        by_key = f"{_SELECT_POSTS} {_FOR_EACH_VALUE} posts ON posts.key = {key}"
        test_posts = self._fetch(f"{by_key} AND excluded = 1 ORDER BY number", wanted)
        others = self._fetch(
            f"{by_key} AND excluded = 0 AND signs = {signs} ORDER BY number", wanted
        )
        return _ranked_fingerprints(test_posts + others)

    def candidate_pairs(self, bands: np.ndarray) -> tuple[rule.Pairs, pa.Table]:
        """Pairs new posts with indexed posts that share one of their [posts, BANDS] `bands`.

        Returns the pairs and the indexed posts' ranked fingerprints. A suspect is a row of
        `bands`, and a source is a position in those fingerprints.
        """
        scans = [self._scan_bands(excluded=True), self._scan_bands(excluded=False)]
        suspects, numbers = scan_for_candidates(_to_32_bits(bands), scans)
        distinct_numbers, sources = np.unique(numbers, return_inverse=True)
        query = f"{_SELECT_POSTS} {_FOR_EACH_VALUE} posts ON number = value ORDER BY number"
        rows = self._fetch(query, distinct_numbers.tolist())
        return rule.Pairs(suspects, sources), _ranked_fingerprints(rows)

    def known_receipts(self, receipts: Sequence[str]) -> set[str]:
        """Returns those of the receipts that are indexed, whose messages the dataset has."""
        query = f"SELECT receipt {_FOR_EACH_VALUE} receipts ON receipt = value"
        return {receipt for (receipt,) in self._fetch(query, receipts)}

    def _register_file(self, path: str, table: str, count: int) -> range:
        """Records a new file, and returns the numbers of its `count` rows in `table`."""
        query = "SELECT coalesce(max(last), 0) + 1 FROM files WHERE kind = ?"
        (first,) = self._db.execute(query, [table]).fetchone()
        last = first + count - 1
        self._db.execute("INSERT INTO files VALUES (?, ?, ?, ?)", [path, table, first, last])
        return range(first, last + 1)

    def _fetch(self, query: str, values: Sequence[object]) -> list[Any]:
        """Runs a query that has `_FOR_EACH_VALUE`, over these values."""
        return self._db.execute(query, [orjson.dumps(values).decode()]).fetchall()

    def _scan_bands(self, excluded: bool) -> Iterator[bytes]:
        """Yields chunks of entries, oldest first. Those of small files are joined."""
        chunk = bytearray()
        query = "SELECT rows FROM signatures WHERE excluded = ? ORDER BY number"
        for (entries,) in self._db.execute(query, [excluded]):
            chunk += entries
            if len(chunk) >= _POSTS_PER_CHUNK * BANDS_ENTRY.itemsize:
                yield bytes(chunk)
                chunk.clear()
        yield bytes(chunk)


def scan_for_candidates(bands: np.ndarray, scans: Iterable[Iterable[bytes]]) -> rule.Pairs:
    """Pairs each new post with the oldest and the newest post of each scan in each of its bands.

    `bands` is [new posts, BANDS] uint32. A scan gives chunks of entries, oldest first. A suspect
    is a row of `bands`, and a source is an indexed post's number.
    """
    distinct_bands, inverse = np.unique(bands.ravel(), return_inverse=True)
    lookup = _BandLookup(distinct_bands)
    matches = []
    for scan in scans:
        oldest, newest = np.full((2, len(distinct_bands)), _NO_POST, np.int64)
        for chunk in scan:
            entries = np.frombuffer(chunk, BANDS_ENTRY)
            hits, band_ids = lookup.find(entries["bands"].ravel())
            numbers = entries["number"][hits // fingerprint.BANDS]
            np.maximum.at(newest, band_ids, numbers)
            # A band's first match must replace _NO_POST, which is lower than any number.
            is_first_match = oldest[band_ids] == _NO_POST
            oldest[band_ids] = np.where(is_first_match, newest[band_ids], oldest[band_ids])
            np.minimum.at(oldest, band_ids, numbers)
        matches += [oldest[inverse], newest[inverse]]
    sources = np.array(matches)  # [2 * scans, new posts * BANDS]
    rows, columns = np.nonzero(sources != _NO_POST)
    return distinct_pairs(columns // fingerprint.BANDS, sources[rows, columns])


def distinct_pairs(suspects: np.ndarray, sources: np.ndarray) -> rule.Pairs:
    """Returns each pair once, ordered by suspect and then by source."""
    packed = np.sort((suspects << _SOURCE_BITS) | sources)
    packed = packed[np.diff(packed, prepend=-1) != 0]
    return rule.Pairs(packed >> _SOURCE_BITS, packed & ((1 << _SOURCE_BITS) - 1))


class _BandLookup:
    """Finds a batch's sorted uint32 bands among many others.

    A binary search is slow, so two tables, of the bands' high and of their low bits, first rule
    out nearly all the others, as a Bloom filter would.
    """

    def __init__(self, bands: np.ndarray) -> None:
        self._bands = bands
        bits = min(len(bands).bit_length() + 4, _MAX_FILTER_BITS)  # 16 slots or more for a band.
        self._shift, self._mask = np.uint32(32 - bits), np.uint32((1 << bits) - 1)
        self._has_high_bits, self._has_low_bits = np.zeros((2, 1 << bits), bool)
        self._has_high_bits[bands >> self._shift] = True
        self._has_low_bits[bands & self._mask] = True

    def find(self, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of the `others` that are among the bands, and which band each is."""
        hits = np.flatnonzero(self._has_high_bits.take(others >> self._shift))
        hits = hits[self._has_low_bits.take(others[hits] & self._mask)]
        band_ids = np.searchsorted(self._bands, others[hits]).clip(max=len(self._bands) - 1)
        is_equal = self._bands[band_ids] == others[hits]
        return hits[is_equal], band_ids[is_equal]


def _to_32_bits(bands: np.ndarray) -> np.ndarray:
    """Halves the size of the bands. Two that become equal by chance only cost a comparison."""
    return (bands >> 32).astype(np.uint32)


def _bands_to_blob(fingerprints: pa.Table, first_number: int) -> bytes:
    positions, bands = fingerprint.lsh_bands(fingerprints)
    entries = np.empty(len(positions), BANDS_ENTRY)
    entries["number"] = first_number + positions
    entries["bands"] = _to_32_bits(bands)
    return entries.tobytes()


def _as_signed(column: pa.ChunkedArray) -> list[int]:
    """Returns uint64 values as the int64 with the same bits, since SQLite has no unsigned type."""
    return column.to_numpy().view(np.int64).tolist()


def _as_unsigned(values: Sequence[int]) -> np.ndarray:
    return np.array(values, np.int64).view(np.uint64)


def _sets_to_blobs(column: pa.ChunkedArray) -> list[bytes]:
    sets = blocks.to_sequences(column)
    content, bounds = sets.values.tobytes(), (_SET_MEMBER_BYTES * sets.offsets).tolist()
    return [content[start:end] for start, end in pairwise(bounds)]


def _sets_from_blobs(blobs: Sequence[bytes]) -> pa.Array:
    lengths = np.array([len(blob) // _SET_MEMBER_BYTES for blob in blobs], np.int64)
    values = np.frombuffer(b"".join(blobs), np.uint32)
    return blocks.to_list_array(Sequences.from_lengths(values, lengths))


def _ranked_fingerprints(rows: Sequence[Any]) -> pa.Table:
    """Turns the rows of `_SELECT_POSTS` back into fingerprints, and ranks them."""
    columns = zip(*rows, strict=True) if rows else [()] * len(_POST_COLUMNS)
    stored = dict(zip(_POST_COLUMNS, columns, strict=True))
    fingerprints = pa.table(
        {
            "id": pa.array(stored["id"], pa.string()),
            "key": _as_unsigned(stored["key"]),
            "shingles": _sets_from_blobs(stored["shingles"]),
            "signs": _as_unsigned(stored["signs"]),
            "marks": _sets_from_blobs(stored["marks"]),
            "opening": np.zeros(len(rows), np.uint64),  # It is needed only to make the bands.
            "is_cut": np.array(stored["is_cut"], bool),
        }
    )
    return rule.rank_stored(fingerprints, excluded=np.array(stored["excluded"], bool))
