"""The files that say what became of each record: corpus, rejects, fingerprints and bans."""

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
from beam_pipelines.core.normalizers.identifiers import mask_identifiers
from beam_pipelines.core.settings import Settings

Reject = dict[str, Any]  # One line of a rejects file.

EXCLUDED_SUFFIX = ".excluded.parquet"  # The fingerprints of a test set.

# Each kind of data file, as its folder and the end of its name.
_FILES = {
    "train": ("train", ".tfrecord"),
    "eval": ("eval", ".tfrecord"),
    "train posts": ("corpus", "-train.parquet"),  # Apart, so that they load as splits.
    "eval posts": ("corpus", "-eval.parquet"),
    "rejects": ("rejects", ".jsonl"),
    "fingerprints": ("fingerprints", ".parquet"),
    "excluded": ("fingerprints", EXCLUDED_SUFFIX),
    "removed": ("removed", ".parquet"),
    "messages": ("messages", ".txt"),
    "statistics": ("statistics", ".json.gz"),
}
DATA_FOLDERS = sorted({folder for folder, _ in _FILES.values()})
_CORPUS = {
    "id": pa.string(),
    "text": pa.string(),
    "split": pa.string(),
    "created_at": pa.timestamp("us", "UTC"),
    "author": pa.string(),
    "language": pa.string(),
    # Hashes of the further names by which it can be removed: its author's handle, its original,
    # and its original's author.
    "removal_keys": pa.list_(pa.uint64()),
}
_TAKEN_NAMES = {*_CORPUS, "eval_from", "reason", "duplicate_of"}
_NOT_OURS_TO_KEEP = ("delete_notice", "not_public")
NO_POSTS = ("unreadable", "too_large", "not_a_post")  # Their text is the whole record.

_RETWEETED_AUTHOR = r"(?i)\b[rm]t[ :\"“]+@(?P<name>\w+)"
# In a record that was not parsed: its own id, which comes first, and that of what it retweets.
_POST_ID = re.compile(r'(?:"(?:id|id_str|tweet_id)"\s*:\s*"?|^"?(?=\d{15}))(\d+)')
_ACCOUNT = re.compile(
    r'("(?:screen_name|username|acct|handle|did|author|author_id|user_id|user_id_str)"\s*:\s*"?'
    r'|"(?:user|author|account)"\s*:\s*\{\s*"id(?:_str)?"\s*:\s*"?)(\w[\w.:@-]*)'
)


@dataclass(frozen=True)
class Output:
    """A dataset folder, and the tag that starts the name of each file of one run."""

    folder: Folder
    tag: str

    def name(self, kind: str, number: int) -> str:
        folder, suffix = _FILES[kind]
        return f"{folder}/{self.tag}-{number:05}{suffix}"

    def names(self, blocks: int) -> list[str]:
        """Every name that a run of so many blocks can write."""
        return [self.name(kind, number) for kind in _FILES for number in range(blocks)]

    def write(self, kind: str, number: int, content: bytes, rows: int) -> Shard:
        return write_shard(self.folder, self.name(kind, number), [(content, rows, 0)])

    def write_table(self, kind: str, number: int, table: pa.Table) -> Shard:
        sink = pa.BufferOutputStream()
        repeating = ["split", "language"]
        pq.write_table(
            table, sink, compression="zstd", use_dictionary=repeating, write_statistics=False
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
    return shard.path.endswith(EXCLUDED_SUFFIX)


def id_keys(ids: Sequence[str]) -> np.ndarray:
    """A dataset remembers a removed post by this, and not by its id."""
    return text_hashes(ids, seed=0x1D)


def author_keys(hashed: Sequence[str]) -> np.ndarray:
    return np.array([int(each, 16) for each in hashed], np.uint64)


def corpus_schema(settings: Settings) -> pa.Schema:
    columns = _CORPUS | dict.fromkeys(_kept_columns(settings), pa.string())
    if settings.records.layout == "continuous":
        columns["eval_from"] = pa.int64()  # The character at which the held-out part begins.
    return pa.schema(columns)


def with_all_columns(table: pa.Table, settings: Settings) -> pa.Table:
    schema = corpus_schema(settings)
    given = set(table.column_names)
    columns = [table[f.name] if f.name in given else pa.nulls(len(table), f.type) for f in schema]
    return pa.table(columns, schema=schema)


def with_hashed_names(block: pa.Table, key: AuthorKey | None) -> pa.Table:
    """Hashes `author`, and turns `handle`, `repost_of` and `RT @name` into `removal_keys`."""
    named = [np.flatnonzero(block["repost_of"].is_valid())]
    keys = [id_keys(block["repost_of"].drop_null().to_pylist())]
    if has_authors(block):
        assert key
        raws = pc.if_else(
            pc.coalesce(block["author"], block["handle"]).is_valid(), block["raw"], ""
        )
        retweeted = pc.struct_field(pc.extract_regex(raws, _RETWEETED_AUTHOR), "name")
        for names in (block["handle"], retweeted):
            named.append(np.flatnonzero(names.is_valid()))
            keys.append(author_keys(key.hashes(names.drop_null()).to_pylist()))
        index = block.schema.get_field_index("author")
        block = block.set_column(index, "author", key.hashes(block["author"]))
    owners = np.concatenate(named)
    offsets = np.append(0, np.bincount(owners, minlength=len(block)).cumsum())
    values = np.concatenate(keys)[np.argsort(owners, kind="stable")]
    lists = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)
    return block.drop_columns(["handle", "repost_of"]).append_column("removal_keys", lists)


def has_authors(block: pa.Table) -> bool:
    return any(block[name].null_count < len(block) for name in ("author", "handle"))


def to_corpus(posts: pa.Table, is_eval: np.ndarray, settings: Settings) -> pa.Table:
    """From the kept records of a block whose names are hashed."""
    own = [name for name in (*_CORPUS, "eval_from") if name in posts.column_names]
    corpus = posts.select(own).append_column("split", pc.if_else(is_eval, "eval", "train"))
    for place, name in enumerate(_kept_columns(settings)):
        corpus = corpus.append_column(name, pc.list_element(posts["fields"], place))
    return with_all_columns(corpus, settings)


def to_rejects(block: pa.Table, has_other_copy: bool, key: AuthorKey | None) -> list[Reject]:
    """An unreadable record stays as it came only where its source keeps no copy of it."""
    names = ["id", "file", "position", "reason", "duplicate_of", "detail", "author", "removal_keys"]
    dropped = block.filter(block["reason"].is_valid())
    rejects, masked = [], functools.cache(mask_identifiers)  # Retweets repeat.
    for row, raw in zip(dropped.select(names).to_pylist(), dropped["raw"].to_pylist(), strict=True):
        is_only_copy = row["reason"] == "unreadable" and not has_other_copy
        reject = {name: value for name, value in row.items() if value}
        if row["reason"] in _NOT_OURS_TO_KEEP:
            rejects.append(blanked(reject))
        elif row["reason"] in NO_POSTS:
            rejects.append(
                reject | masked_record(raw, key) | ({"text": raw} if is_only_copy else {})
            )
        else:
            rejects.append(reject | {"text": masked(raw)})
    return rejects


def masked_record(raw: str, key: AuthorKey | None) -> Reject:
    """Masking hides its id and its author, so the keys by which it can be removed go with it."""
    found = map(_POST_ID.search, raw.split('"retweeted_status"', 1))
    keys = id_keys([match[1] for match in found if match]).tolist()
    if key:
        keys += author_keys([key.hash(name) for _, name in _ACCOUNT.findall(raw)]).tolist()
    text = mask_identifiers(_ACCOUNT.sub(r"\1user", raw))
    return {"removal_keys": keys, "text": text} if keys else {"text": text}


def blanked(reject: Reject) -> Reject:
    """It still counts, and says nothing of the post."""
    return {name: reject[name] for name in ("file", "position", "reason") if name in reject} | {
        "text": ""
    }


def named_by_notices(block: pa.Table) -> np.ndarray:
    """The keys of the posts and accounts that a block's deletion notices name."""
    notices = block.filter(pc.field("reason") == "delete_notice")
    ids, authors = (notices[name].drop_null().to_pylist() for name in ("id", "author"))
    return np.concatenate([id_keys(ids), author_keys(authors)])


def _kept_columns(settings: Settings) -> list[str]:
    return [f"raw_{name}" if name in _TAKEN_NAMES else name for name in settings.fields.keep]
