"""The names and layouts of a dataset's data files: corpus, copies, labels and the rest."""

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
from beam_pipelines.core.batch_normalizers import mask_many
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.commits import (
    ADDED_IN,
    Shard,
    read_shard,
    with_added_in,
    write_shard,
)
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
    "copies": ("copies", ".parquet"),
    "labels": ("labels", ".parquet"),
    "rejects": ("rejects", ".jsonl"),
    "index": ("index", ".bin"),
    "train index": ("index", ".train.bin"),  # The index of the record file of the same number.
    "eval index": ("index", ".eval.bin"),
    "fingerprints": ("fingerprints", ".parquet"),
    "excluded": ("fingerprints", EXCLUDED_SUFFIX),
    "removed": ("removed", ".parquet"),
    "messages": ("messages", ".txt"),
    "statistics": ("statistics", ".json.gz"),
}
DATA_FOLDERS = sorted({folder for folder, _ in _FILE_KINDS.values()})
POST_COLUMNS = {
    "id": pa.string(),
    "text": pa.string(),
    "split": pa.string(),
    "created_at": pa.timestamp("us", "UTC"),
    "author": pa.string(),
    "language": pa.string(),
    # Hashes of the other names by which a post can be removed: its author's handle, the post
    # that it retweets, and that post's author.
    "removal_keys": pa.list_(pa.uint64()),
    "source_file": pa.string(),
    "is_repost": pa.bool_(),
    "edited_at": pa.timestamp("us", "UTC"),
}
COPY_REASONS = ("duplicate", "near_duplicate")
_ADDED_IN_FORMAT_3 = ("source_file", "is_repost", "edited_at", ADDED_IN, "reject_line")
_RESERVED_COLUMNS = {*POST_COLUMNS, *_ADDED_IN_FORMAT_3, "eval_from", "reason", "duplicate_of"}
_BLANKED_REASONS = ("delete_notice", "not_public")  # Nothing of such a record may be stored.
UNPARSED_REASONS = ("unreadable", "too_large", "not_a_post")  # Their text is the whole record.

# These find ids and accounts in a record that could not be parsed. A record's own id comes first.
_POST_ID = re.compile(rf'(?:"(?:{"|".join(POST_ID_KEYS)})"\s*:\s*"?|^"?(?=\d{{15}}))(\d+)')
_ACCOUNT = re.compile(
    rf'("(?:{"|".join(ACCOUNT_KEYS)})"\s*:\s*"?'
    rf'|"(?:{"|".join(ACCOUNT_OBJECT_KEYS)})"\s*:\s*\{{\s*"id(?:_str)?"\s*:\s*"?)(\w[\w.:@-]*)'
)
_BLUESKY_URI = re.compile(r'"uri"\s*:\s*"(at://[^"]+)"')
_BLUESKY_DID = re.compile(r'"did"\s*:\s*"([^"]+)"')
_BLUESKY_KEY = re.compile(r'"rkey"\s*:\s*"([^"]+)"')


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
        low_cardinality = ["split", "language", "source_file", "label"]
        pq.write_table(
            table, sink, compression="zstd", use_dictionary=low_cardinality, write_statistics=False
        )
        return self.write(kind, number, sink.getvalue().to_pybytes(), len(table))

    def write_corpus(self, number: int, corpus: pa.Table) -> list[Shard]:
        splits = {
            name: corpus.filter(pc.equal(corpus["split"], name)) for name in ("train", "eval")
        }
        return [
            self.write_table(f"{name} posts", number, part)
            for name, part in splits.items()
            if len(part)
        ]

    def write_rejects(self, number: int, rejects: Sequence[Reject]) -> Shard:
        lines = (orjson.dumps(each, option=orjson.OPT_APPEND_NEWLINE) for each in rejects)
        return self.write("rejects", number, b"".join(lines), len(rejects))


def read_parquet(folder: Folder, shard: Shard, columns: list[str] | None = None) -> pa.Table:
    file = pq.ParquetFile(pa.BufferReader(read_shard(folder, shard)))
    return file.read(columns, use_threads=False)


def read_corpus(folder: Folder, shard: Shard, settings: Settings) -> pa.Table:
    """Returns a corpus file of any format with today's columns."""
    table = read_parquet(folder, shard)
    # Before a name was taken for a column of format 3, it could be that of a kept field.
    clashing = [name for name in settings.fields.keep if name in _ADDED_IN_FORMAT_3]
    if any(f"raw_{name}" not in table.column_names for name in clashing):
        table = table.rename_columns({name: f"raw_{name}" for name in clashing})
    return with_schema(with_added_in(table, shard), corpus_schema(settings))


def read_rejects(folder: Folder, shard: Shard) -> list[Reject]:
    return list(map(orjson.loads, read_shard(folder, shard).splitlines()))


def is_exclusion(shard: Shard) -> bool:
    """True if the file holds the fingerprints of a test set."""
    return shard.path.endswith(EXCLUDED_SUFFIX)


def is_derived(shard: Shard) -> bool:
    """True for a file that can be made again from the corpus, the copies and the rejects."""
    kinds = ("train", "eval", "statistics", "index", "fingerprints")
    return shard.kind in kinds and not is_exclusion(shard)


def is_part_of_a_block(shard: Shard) -> bool:
    """True for the files that hold a block's records, or their labels, fingerprints or index."""
    if shard.kind in ("fingerprints", "index"):
        return not (is_exclusion(shard) or is_record_index(shard))
    return shard.kind in ("corpus", "copies", "labels", "rejects")


def is_record_index(shard: Shard) -> bool:
    return shard.path.endswith((".train.bin", ".eval.bin"))


def record_index_name(records: Shard) -> str:
    """Returns the name that the index of a record file has, if there is one."""
    return f"index/{stem_of(records)}.{records.kind}.bin"


def stem_of(shard: Shard) -> str:
    """Returns the tag and the number with which a file's name starts."""
    name = shard.path.rpartition("/")[2].partition(".")[0]
    return name.removesuffix("-train").removesuffix("-eval")


def id_keys(ids: Sequence[str] | pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Returns the hashes by which a dataset remembers removed posts without storing their ids."""
    return text_hashes(ids, seed=0x1D)


def author_keys(hashed: Sequence[str]) -> np.ndarray:
    """Returns the ban keys of authors that an `AuthorKey` has hashed."""
    return np.array([int(each, 16) for each in hashed], np.uint64)


def corpus_schema(settings: Settings) -> pa.Schema:
    columns = POST_COLUMNS | {ADDED_IN: pa.int64()}
    columns |= dict.fromkeys(kept_columns(settings), pa.string())
    if settings.records.layout == "continuous":
        columns["eval_from"] = pa.int64()  # The character at which the held-out part begins.
    return pa.schema(columns)


def copies_schema(settings: Settings) -> pa.Schema:
    """Returns the columns of copies/. `reject_line` is each copy's line in its rejects, from 0."""
    columns = {"id": pa.string(), "duplicate_of": pa.string()} | POST_COLUMNS
    del columns["split"]
    columns |= dict.fromkeys(kept_columns(settings), pa.string())
    return pa.schema(columns | {"reject_line": pa.int64()})


def label_schema(settings: Settings) -> pa.Schema:
    """Returns the classifier's columns, which are none in a dataset that has no classifier."""
    columns = settings.classifier.columns if settings.classifier else {}
    return pa.schema({name: pa.type_for_alias(alias) for name, alias in columns.items()})


def with_labels(posts: pa.Table, labels: pa.Table, settings: Settings) -> pa.Table:
    """Appends the classifier's columns of `labels`, which has a row for each of the posts."""
    for name in label_schema(settings).names:
        posts = posts.append_column(name, labels[name])
    return posts


def with_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Returns the table with exactly these columns. Missing ones are filled with nulls."""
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
    block = block.append_column("is_repost", block["repost_of"].is_valid())
    block = block.append_column("source_file", block["file"])
    return block.drop_columns(["handle", "repost_of"]).append_column("removal_keys", lists)


def has_authors(block: pa.Table) -> bool:
    return any(block[name].null_count < len(block) for name in ("author", "handle"))


def has_edits(block: pa.Table) -> bool:
    return any(block[name].null_count < len(block) for name in ("edited_at", "replaces"))


def to_corpus(posts: pa.Table, settings: Settings) -> pa.Table:
    """Returns the corpus' rows, with labels, for kept posts with their split and hashed names."""
    corpus = with_schema(_with_kept_fields(posts, settings), corpus_schema(settings))
    return with_labels(corpus, posts, settings)


def to_copies(block: pa.Table, settings: Settings) -> pa.Table:
    """Returns the copies, with labels, of a block with hashed names. They go with `to_rejects`."""
    dropped = block.filter(block["reason"].is_valid())
    lines = np.flatnonzero(pc.is_in(dropped["reason"], pa.array(COPY_REASONS)))
    posts = dropped.take(lines).append_column("reject_line", pa.array(lines))
    copies = with_schema(_with_kept_fields(posts, settings), copies_schema(settings))
    return with_labels(copies, posts, settings)


def to_rejects(block: pa.Table, is_from_files: bool, key: AuthorKey | None) -> list[Reject]:
    """Returns a reject for each dropped record of a block, with identifiers masked in its text.

    An unreadable message is stored as it came, since its source keeps no copy of it.
    """
    dropped = block.filter(block["reason"].is_valid())
    lines = reject_lines(dropped, ["position", "reason", "duplicate_of", "detail"])
    raws, rejects, to_mask = dropped["raw"].to_pylist(), [], []
    for reject, raw in zip(lines, raws, strict=True):
        if reject["reason"] in _BLANKED_REASONS:
            reject = blanked(reject)
        elif reject["reason"] in UNPARSED_REASONS:
            reject |= masked_record(raw, key)
            if reject["reason"] == "unreadable" and not is_from_files:
                reject["text"] = raw
        else:
            to_mask.append((reject, raw))
        rejects.append(reject)
    for (reject, _), text in zip(to_mask, mask_many([raw for _, raw in to_mask]), strict=True):
        reject["text"] = text
    return rejects


def reject_lines(posts: pa.Table, more_columns: Sequence[str] = ()) -> list[Reject]:
    """Returns what the rejects say of posts with hashed names, but for their text."""
    columns = {"id": posts["id"], "file": posts["source_file"]}
    columns |= {
        name: posts[name] for name in (*more_columns, "author", "removal_keys", "is_repost")
    }
    columns["edited_at"] = posts["edited_at"].cast(pa.int64())
    rows = pa.table({k: v for k, v in columns.items() if v.null_count < len(v)}).to_pylist()
    return [{name: value for name, value in row.items() if value} for row in rows]


def post_ids_in(raw: str) -> list[str]:
    """Returns the ids that a record which could not be parsed shows: its own and its original's."""
    id_matches = map(_POST_ID.search, raw.split('"retweeted_status"', 1))
    ids = [match[1] for match in id_matches if match]
    if (did := _BLUESKY_DID.search(raw)) and (record_key := _BLUESKY_KEY.search(raw)):
        ids.append(f"at://{did[1]}/app.bsky.feed.post/{record_key[1]}")
    elif uri := _BLUESKY_URI.search(raw):
        ids.append(uri[1])
    return ids


def accounts_in(raw: str) -> list[str]:
    """Returns the accounts that a record which could not be parsed shows."""
    return [name for _, name in _ACCOUNT.findall(raw)]


def masked_record(raw: str, key: AuthorKey | None) -> Reject:
    """Returns the masked `text` of a record that could not be parsed.

    Masking hides its id and its author, so their `removal_keys` are returned too.
    """
    keys = id_keys(post_ids_in(raw)).tolist()
    if key:
        keys += author_keys([key.hash(name) for name in accounts_in(raw)]).tolist()
    text = mask_identifiers(_ACCOUNT.sub(r"\1user", raw))
    return {"removal_keys": keys, "text": text} if keys else {"text": text}


def blanked(reject: Reject) -> Reject:
    """Returns a reject that still counts, but says nothing about its post."""
    kept = {name: reject[name] for name in ("file", "position", "reason") if name in reject}
    return kept | {"text": ""}


def _with_kept_fields(posts: pa.Table, settings: Settings) -> pa.Table:
    """Returns only the columns that may be stored, with one for each of the kept `fields`."""
    table = posts.select([name for name in posts.column_names if name in _RESERVED_COLUMNS])
    for index, name in enumerate(kept_columns(settings)):
        table = table.append_column(name, pc.list_element(posts["fields"], index))
    return table


def kept_columns(settings: Settings) -> list[str]:
    """Returns the corpus' names for the input fields that the user chose to keep."""
    taken = {*_RESERVED_COLUMNS, *label_schema(settings).names}
    return [f"raw_{name}" if name in taken else name for name in settings.fields.keep]
