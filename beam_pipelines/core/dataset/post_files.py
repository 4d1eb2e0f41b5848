"""The names and layouts of a dataset's data files: corpus, rejects, fingerprints and bans."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import Shard, read_shard, write_shard
from beam_pipelines.core.dedup.retweets import retweeted_authors
from beam_pipelines.core.normalizers.identifiers import mask_identifiers
from beam_pipelines.core.reading.columns import ACCOUNT_KEYS, ACCOUNT_OBJECT_KEYS, POST_ID_KEYS
from beam_pipelines.core.settings import Settings

Reject = dict[str, Any]  # One line of a rejects file.

EXCLUDED_SUFFIX = ".excluded.parquet"  # Such a file holds the fingerprints of a test set.

# The folder and the suffix of each kind of data file.
_FILE_KINDS = {
    "train": ("train", ".tfrecord"),
    "eval": ("eval", ".tfrecord"),
    "train posts": ("corpus", "-train.parquet"),  # Separate files load as separate splits.
    "eval posts": ("corpus", "-eval.parquet"),
    "rejects": ("rejects", ".jsonl"),
    "fingerprints": ("fingerprints", ".parquet"),
    "excluded": ("fingerprints", EXCLUDED_SUFFIX),
    "removed": ("removed", ".parquet"),
    "messages": ("messages", ".txt"),
    "statistics": ("statistics", ".json.gz"),
}
DATA_FOLDERS = sorted({folder for folder, _ in _FILE_KINDS.values()})
_CORPUS_COLUMNS = {
    "id": pa.string(),
    "text": pa.string(),
    "split": pa.string(),
    "created_at": pa.timestamp("us", "UTC"),
    "author": pa.string(),
    "language": pa.string(),
    # Hashes of the other names by which a post can be removed: its author's handle, the post
    # that it retweets, and that post's author.
    "removal_keys": pa.list_(pa.uint64()),
}
_RESERVED_COLUMNS = {*_CORPUS_COLUMNS, "eval_from", "reason", "duplicate_of"}
_BLANKED_REASONS = ("delete_notice", "not_public")  # Nothing of such a record may be stored.
UNPARSED_REASONS = ("unreadable", "too_large", "not_a_post")  # Their text is the whole record.

# These find ids and accounts in a record that could not be parsed. A record's own id comes first.
_POST_ID = re.compile(rf'(?:"(?:{"|".join(POST_ID_KEYS)})"\s*:\s*"?|^"?(?=\d{{15}}))(\d+)')
_ACCOUNT = re.compile(
    rf'("(?:{"|".join(ACCOUNT_KEYS)})"\s*:\s*"?'
    rf'|"(?:{"|".join(ACCOUNT_OBJECT_KEYS)})"\s*:\s*\{{\s*"id(?:_str)?"\s*:\s*"?)(\w[\w.:@-]*)'
)


@dataclass(frozen=True)
class RunFiles:
    """Names and writes the data files of one run. Each name starts with the run's tag."""

    folder: Folder
    tag: str

    def name(self, kind: str, number: int) -> str:
        folder, suffix = _FILE_KINDS[kind]
        return f"{folder}/{self.tag}-{number:05}{suffix}"

    def names(self, blocks: int) -> list[str]:
        """Returns every name that a run with so many blocks can write."""
        return [self.name(kind, number) for kind in _FILE_KINDS for number in range(blocks)]

    def write(self, kind: str, number: int, content: bytes, rows: int) -> Shard:
        return write_shard(self.folder, self.name(kind, number), [(content, rows, 0)])

    def write_table(self, kind: str, number: int, table: pa.Table) -> Shard:
        sink = pa.BufferOutputStream()
        low_cardinality = ["split", "language"]
        pq.write_table(
            table, sink, compression="zstd", use_dictionary=low_cardinality, write_statistics=False
        )
        return self.write(kind, number, sink.getvalue().to_pybytes(), len(table))

    def write_corpus(self, number: int, corpus: pa.Table) -> list[Shard]:
        splits = {name: corpus.filter(pc.field("split") == name) for name in ("train", "eval")}
        return [
            self.write_table(f"{name} posts", number, part)
            for name, part in splits.items()
            if len(part)
        ]

    def write_rejects(self, number: int, rejects: Sequence[Reject]) -> Shard:
        lines = (orjson.dumps(each, option=orjson.OPT_APPEND_NEWLINE) for each in rejects)
        return self.write("rejects", number, b"".join(lines), len(rejects))

    def write_bans(self, number: int, keys: np.ndarray) -> Shard:
        return self.write_table("removed", number, pa.table({"key": np.unique(keys)}))


def read_parquet(folder: Folder, shard: Shard) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(read_shard(folder, shard))).read(use_threads=False)


def read_rejects(folder: Folder, shard: Shard) -> list[Reject]:
    return list(map(orjson.loads, read_shard(folder, shard).splitlines()))


def is_exclusion(shard: Shard) -> bool:
    """True if the file holds the fingerprints of a test set."""
    return shard.path.endswith(EXCLUDED_SUFFIX)


def id_keys(ids: Sequence[str]) -> np.ndarray:
    """Returns the hashes by which a dataset remembers removed posts without storing their ids."""
    return text_hashes(ids, seed=0x1D)


def author_keys(hashed: Sequence[str]) -> np.ndarray:
    """Returns the ban keys of authors that an `AuthorKey` has hashed."""
    return np.array([int(each, 16) for each in hashed], np.uint64)


def corpus_schema(settings: Settings) -> pa.Schema:
    columns = _CORPUS_COLUMNS | dict.fromkeys(_kept_columns(settings), pa.string())
    if settings.records.layout == "continuous":
        columns["eval_from"] = pa.int64()  # The character at which the held-out part begins.
    return pa.schema(columns)


def with_all_columns(table: pa.Table, settings: Settings) -> pa.Table:
    """Returns the table with exactly the corpus' columns. Missing ones are filled with nulls."""
    schema = corpus_schema(settings)
    given = set(table.column_names)
    columns = [table[f.name] if f.name in given else pa.nulls(len(table), f.type) for f in schema]
    return pa.table(columns, schema=schema)


def with_hashed_names(block: pa.Table, key: AuthorKey | None) -> pa.Table:
    """Hashes `author`, and turns `handle`, `repost_of` and `RT @name` into `removal_keys`."""
    rows = [np.flatnonzero(block["repost_of"].is_valid())]
    keys = [id_keys(block["repost_of"].drop_null().to_pylist())]
    if has_authors(block):
        assert key
        raws = pc.if_else(
            pc.coalesce(block["author"], block["handle"]).is_valid(), block["raw"], ""
        )
        retweeted = retweeted_authors(raws)
        for names in (block["handle"], retweeted):
            rows.append(np.flatnonzero(names.is_valid()))
            keys.append(author_keys(key.hashes(names.drop_null()).to_pylist()))
        index = block.schema.get_field_index("author")
        block = block.set_column(index, "author", key.hashes(block["author"]))
    key_rows = np.concatenate(rows)
    offsets = np.append(0, np.bincount(key_rows, minlength=len(block)).cumsum())
    values = np.concatenate(keys)[np.argsort(key_rows, kind="stable")]
    lists = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)
    return block.drop_columns(["handle", "repost_of"]).append_column("removal_keys", lists)


def has_authors(block: pa.Table) -> bool:
    return any(block[name].null_count < len(block) for name in ("author", "handle"))


def to_corpus(posts: pa.Table, settings: Settings) -> pa.Table:
    """Returns the corpus' rows for kept posts, which have their split and hashed names."""
    names = [name for name in (*_CORPUS_COLUMNS, "eval_from") if name in posts.column_names]
    corpus = posts.select(names)
    for index, name in enumerate(_kept_columns(settings)):
        corpus = corpus.append_column(name, pc.list_element(posts["fields"], index))
    return with_all_columns(corpus, settings)


def to_rejects(block: pa.Table, is_from_files: bool, key: AuthorKey | None) -> list[Reject]:
    """Returns a reject for each dropped record of a block, with identifiers masked in its text.

    An unreadable message is stored as it came, since its source keeps no copy of it.
    """
    names = ["id", "file", "position", "reason", "duplicate_of", "detail", "author", "removal_keys"]
    dropped = block.filter(block["reason"].is_valid())
    mask = functools.cache(mask_identifiers)  # Retweets repeat the same text.
    rejects = []
    for row, raw in zip(dropped.select(names).to_pylist(), dropped["raw"].to_pylist(), strict=True):
        reject = {name: value for name, value in row.items() if value}
        if row["reason"] in _BLANKED_REASONS:
            reject = blanked(reject)
        elif row["reason"] in UNPARSED_REASONS:
            reject |= masked_record(raw, key)
            if row["reason"] == "unreadable" and not is_from_files:
                reject["text"] = raw
        else:
            reject["text"] = mask(raw)
        rejects.append(reject)
    return rejects


def masked_record(raw: str, key: AuthorKey | None) -> Reject:
    """Returns the masked `text` of a record that could not be parsed.

    Masking hides its id and its author, so their `removal_keys` are returned too.
    """
    id_matches = map(_POST_ID.search, raw.split('"retweeted_status"', 1))
    keys = id_keys([match[1] for match in id_matches if match]).tolist()
    if key:
        keys += author_keys([key.hash(name) for _, name in _ACCOUNT.findall(raw)]).tolist()
    text = mask_identifiers(_ACCOUNT.sub(r"\1user", raw))
    return {"removal_keys": keys, "text": text} if keys else {"text": text}


def blanked(reject: Reject) -> Reject:
    """Returns a reject that still counts, but says nothing about its post."""
    kept = {name: reject[name] for name in ("file", "position", "reason") if name in reject}
    return kept | {"text": ""}


def bans_from_notices(block: pa.Table) -> np.ndarray:
    """Returns the keys of the posts and accounts that a block's deletion notices name."""
    notices = block.filter(pc.field("reason") == "delete_notice")
    ids, authors = (notices[name].drop_null().to_pylist() for name in ("id", "author"))
    return np.concatenate([id_keys(ids), author_keys(authors)])


def _kept_columns(settings: Settings) -> list[str]:
    """Returns the corpus' names for the input fields that the user chose to keep."""
    return [f"raw_{name}" if name in _RESERVED_COLUMNS else name for name in settings.fields.keep]
