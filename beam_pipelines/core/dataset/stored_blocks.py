"""A block as a dataset stores it: its corpus, fingerprints, copies, labels, rejects and index.

Those files share the stem of their names, and are read and rewritten together. A record is known
by its *row* in the block: the corpus comes first, then the copies, then the lines of the rejects.
The file of labels has the rows of the corpus and of the copies, in that order.
"""

import enum
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner, comparable_texts
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.commits import Shard
from beam_pipelines.core.dataset.key_index import index_bytes, probes_of
from beam_pipelines.core.dataset.post_files import Reject, author_keys, id_keys
from beam_pipelines.core.dedup import retweets
from beam_pipelines.core.dedup.fingerprint import openings_of
from beam_pipelines.core.settings import Settings

# The words that masking leaves in a reject. The post had an identifier there, or that very word.
_MASK_WORDS = re.compile(r"\bhttp\b"), re.compile(r"\b(?:http|email|phone|iban|number)\b")
_ID_IN_A_RECORD = re.compile(r"[\w:/.-]{6,}")
_BLUESKY_POST = r"^at://[^/]+(?P<path>/app\.bsky\.feed\.post/[^/]+)$"


class Place(enum.IntEnum):
    """The kind of file in which a record is stored."""

    CORPUS = 0
    COPIES = 1
    REJECTS = 2


# What a removal compares of any record. `text` is normalized.
RECORD_SCHEMA = pa.schema(
    [
        pa.field("row", pa.int64()),
        pa.field("place", pa.int8()),
        pa.field("duplicate_of", pa.string()),
        *(pa.field(*column) for column in post_files.POST_COLUMNS.items()),
    ]
)


@dataclass(frozen=True)
class StoredBlock:
    """The records of one block, in memory. Posts and copies hold their labels as columns."""

    corpus: pa.Table  # The training posts come first.
    fingerprints: pa.Table | None  # One row for each of the corpus, if they are at hand.
    copies: pa.Table  # The column `reject_line` is the index of each one's entry in `rejects`.
    rejects: list[Reject]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Returns one block with the records of all the parts, and with no fingerprints."""
        copies, rejects = [], list[Reject]()
        for part in parts:
            lines = pc.add(part.copies["reject_line"], len(rejects))
            copies.append(blocks.with_column(part.copies, "reject_line", lines))
            rejects += part.rejects
        corpus = pa.concat_tables(part.corpus for part in parts)
        return cls(corpus, None, pa.concat_tables(copies), rejects)

    @property
    def first_reject_row(self) -> int:
        return len(self.corpus) + len(self.copies)

    def labels(self, settings: Settings) -> pa.Table:
        """Returns the block's rows of labels/."""
        columns = ["id", *post_files.label_schema(settings).names]
        return pa.concat_tables([self.corpus.select(columns), self.copies.select(columns)])

    def records(
        self, cleaner: Cleaner, rows: np.ndarray | None = None, all_texts: bool = False
    ) -> pa.Table:
        """Returns a table of RECORD_SCHEMA for the given rows, or for all.

        A reject may have several rows in it, one for each text that its masked text may stand for.
        Unless `all_texts` are wanted, those that no ban of a text can cover get an empty one.
        """
        first_copy, first_reject = len(self.corpus), self.first_reject_row
        if rows is None:  # A copy's line among the rejects shares its fate, and is no record.
            lines = np.setdiff1d(
                np.arange(len(self.rejects)), self.copies["reject_line"].to_numpy()
            )
            rows = np.concatenate([np.arange(first_reject), first_reject + lines])
        posts, others = rows[rows < first_copy], rows[rows >= first_reject]
        copies = rows[(rows >= first_copy) & (rows < first_reject)]
        rejects = {row: self.rejects[row - first_reject] for row in others.tolist()}
        return pa.concat_tables(
            [
                as_records(self.corpus.take(posts), posts, Place.CORPUS),
                as_records(self.copies.take(copies - first_copy), copies, Place.COPIES),
                _reject_records(rejects, cleaner, all_texts),
            ]
        )

    def index(self, cleaner: Cleaner) -> bytes:
        """Returns the block's index file, which lists each record under all that can remove it."""
        records = self.records(cleaner)
        entries = [*name_keys(records), rows_and_id_keys(records["duplicate_of"])]
        entries.append(rows_and_id_keys(bluesky_paths(records["id"])))
        entries += self._openings(records, cleaner)
        rows = records["row"].to_numpy()
        return index_bytes((probes_of(keys), rows[chosen]) for chosen, keys in entries)

    def _openings(
        self, records: pa.Table, cleaner: Cleaner
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields records with the openings of their texts, and of the texts that they quote."""
        known = 0
        if self.fingerprints is not None:
            known = len(self.fingerprints)
            yield np.arange(known), self.fingerprints["opening"].to_numpy()
        texts = records["text"].combine_chunks()
        others = comparable_texts(cleaner.normalizer, texts[known:].to_pylist())
        yield np.arange(known, len(records)), openings_of(others)
        quoting, parts, _ = quoted_texts(records, cleaner)
        yield quoting, openings_of(parts)


@dataclass(frozen=True)
class BlockFiles:
    """The files in which one block is stored."""

    stem: str
    shards: tuple[Shard, ...]

    @classmethod
    def among(cls, shards: Iterable[Shard]) -> list[Self]:
        """Groups the files that belong to blocks, and leaves out all others."""
        by_stem = defaultdict(list)
        for shard in filter(post_files.is_part_of_a_block, shards):
            by_stem[post_files.stem_of(shard)].append(shard)
        return [cls(stem, tuple(group)) for stem, group in by_stem.items()]

    def of_kind(self, kind: str) -> Shard | None:
        return next((shard for shard in self.shards if shard.kind == kind), None)

    @property
    def corpus_shards(self) -> list[Shard]:
        """The corpus files, with that of the training posts first."""
        shards = (shard for shard in self.shards if shard.kind == "corpus")
        return sorted(shards, key=lambda shard: shard.path.endswith("-eval.parquet"))

    @property
    def first_copy_row(self) -> int:
        return sum(shard.rows for shard in self.corpus_shards)

    def read_corpus(self, folder: Folder, settings: Settings) -> pa.Table:
        tables = (post_files.read_corpus(folder, shard, settings) for shard in self.corpus_shards)
        corpus = pa.concat_tables([post_files.corpus_schema(settings).empty_table(), *tables])
        labels = self._read_labels(folder, settings)
        return post_files.with_labels(corpus, labels[: len(corpus)], settings)

    def read_copies(self, folder: Folder, settings: Settings) -> pa.Table:
        if shard := self.of_kind("copies"):
            copies = post_files.read_parquet(folder, shard)
        else:
            copies = post_files.copies_schema(settings).empty_table()
        labels = self._read_labels(folder, settings)
        return post_files.with_labels(copies, labels[self.first_copy_row :], settings)

    def read(
        self, folder: Folder, settings: Settings, with_fingerprints: bool = False
    ) -> StoredBlock:
        rejects = self.of_kind("rejects")
        fingerprints = self.of_kind("fingerprints") if with_fingerprints else None
        return StoredBlock(
            self.read_corpus(folder, settings),
            post_files.read_parquet(folder, fingerprints) if fingerprints else None,
            self.read_copies(folder, settings),
            post_files.read_rejects(folder, rejects) if rejects else [],
        )

    def _read_labels(self, folder: Folder, settings: Settings) -> pa.Table:
        if shard := self.of_kind("labels"):
            return post_files.read_parquet(folder, shard)
        return post_files.label_schema(settings).empty_table()


def as_records(posts: pa.Table, rows: np.ndarray, place: Place) -> pa.Table:
    """Returns posts that have hashed names as a table of RECORD_SCHEMA."""
    posts = posts.select([name for name in RECORD_SCHEMA.names[2:] if name in posts.column_names])
    posts = posts.append_column("row", pa.array(rows, pa.int64()))
    posts = posts.append_column("place", pa.array(np.full(len(rows), place, np.int8)))
    return post_files.with_schema(posts, RECORD_SCHEMA)


def name_keys(records: pa.Table) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields records with the keys of their ids, of their authors, and their removal keys."""
    yield rows_and_id_keys(records["id"])
    authors = records["author"]
    yield np.flatnonzero(authors.is_valid()), author_keys(authors.drop_null().to_pylist())
    yield rows_and_removal_keys(records)


def rows_and_id_keys(ids: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows whose id is not null, and the keys of those ids."""
    return np.flatnonzero(ids.is_valid()), id_keys(ids.drop_null())


def rows_and_removal_keys(records: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    keys = blocks.to_sequences(records["removal_keys"].fill_null([]))
    return keys.owners, keys.values


def bluesky_paths(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns each Bluesky post's address without its account, and null for other ids."""
    return pc.struct_field(pc.extract_regex(ids, _BLUESKY_POST), "path")


def quoted_texts(records: pa.Table, cleaner: Cleaner) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Returns what records may quote: each one's index, the text, and whether it was cut off."""
    texts = records["text"].combine_chunks()
    rows = np.flatnonzero(retweets.may_quote(texts))
    comparable = comparable_texts(cleaner.normalizer, texts.take(rows).to_pylist())
    are_reposts = records["is_repost"].fill_null(False).to_numpy()[rows]
    quoting, parts = retweets.quoted_parts(comparable, are_reposts)
    return rows[quoting], parts, retweets.are_cut(comparable)[quoting]


def _reject_records(rejects: dict[int, Reject], cleaner: Cleaner, all_texts: bool) -> pa.Table:
    masked = [reject.get("text", "") for reject in rejects.values()]
    records: list[Reject] = []
    for (row, reject), may_quote in zip(rejects.items(), retweets.may_quote(masked), strict=True):
        text, names = reject.get("text", ""), []
        if reject["reason"] in post_files.UNPARSED_REASONS:
            text, names = "", _ID_IN_A_RECORD.findall(text)
        elif "duplicate_of" in reject:  # It follows the post that it names.
            text, names = text if all_texts else "", [reject["duplicate_of"]]
        elif reject["reason"] == "language" and not all_texts:
            # Such posts may be most of a stream, so they are normalized only if it may matter.
            text = text if may_quote and not reject.get("is_repost") else ""
        record = reject | {"row": row, "place": Place.REJECTS, "source_file": reject.get("file")}
        if names:
            record["removal_keys"] = [*reject.get("removal_keys", ()), *id_keys(names).tolist()]
        candidates = {text, *(pattern.sub("", text) for pattern in _MASK_WORDS)} if text else [""]
        records += (record | {"text": candidate} for candidate in sorted(candidates))
    table = pa.Table.from_pylist(records, RECORD_SCHEMA)
    normalized = pa.array(cleaner.normalize(table["text"].to_pylist()), pa.string())
    return blocks.with_column(table, "text", normalized)
