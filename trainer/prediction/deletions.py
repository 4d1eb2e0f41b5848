"""Finds the posts of an input that must not reach a labelled table, and blanks their rows."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import pyarrow as pa
from xxhash import xxh3_64_intdigest

from beam_pipelines.core.base import files
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.post_files import accounts_in, post_ids_in
from beam_pipelines.core.dataset.rebuilding import load_cleaner
from beam_pipelines.core.dataset.removal.bans import Bans
from beam_pipelines.core.dataset.removal.search import find_due
from beam_pipelines.core.dataset.stored_blocks import BlockFiles
from beam_pipelines.core.normalizers.patterns import RETWEET_MARK, RETWEET_PUNCTUATION
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.open_table import ROW_SCHEMA, Table, TableBatch
from beam_pipelines.core.reading.posts import Post, Reject, position_id, post_id
from beam_pipelines.core.reading.read_posts import UNREADABLE_REASONS

_REMOVED = "removed"
_EDITED = "edited"
_DELETE_NOTICE = "delete_notice"
# The reader's own reasons for which a row is blank. Some notices are the deleted post itself.
_PRIVATE_REASONS = ("not_public", _DELETE_NOTICE)

# A table may not say which post a row retweets, so `RT @name: …` is matched by the opening of what
# it quotes. That is short enough for a retweet that was cut off.
_RETWEET_PREFIX = re.compile(rf"(?i)\b{RETWEET_MARK}[ {RETWEET_PUNCTUATION}]+@\w+:?\s*")
_OPENING_CHARACTERS = 60


class Deletion(NamedTuple):
    """What a blank row says in place of its post."""

    reason: str
    id: str  # Its file's name and its position, since its own id would still point to the post.


# A row is known by its file's absolute path, its position, and its id: a line may hold many posts.
RowKey: TypeAlias = tuple[str, int, str]
Deletions: TypeAlias = Mapping[RowKey, Deletion]


def deleted_by_notices(table: Table) -> Deletions:
    """Returns the posts that a notice or an edit anywhere in the input deletes, and their reposts.

    An input that has neither is read only once.
    """
    notices = _Notices()
    for file in table.files:
        for record in file.posts(table.settings):
            notices.add(record)
    if notices.ids or notices.authors:  # The deleted posts must be known before their reposts.
        for file in table.files:
            for record in _all_records(file, table):
                if isinstance(record, Post):
                    notices.note_if_deleted(record)
    if not (notices.ids or notices.authors or notices.last_versions):
        return {}
    return dict(
        _deletion(file, record, reason)
        for file in table.files
        for record in _all_records(file, table)
        if (reason := notices.reason_to_delete(record))
    )


def due_in_dataset(dataset: Dataset, table: Table) -> Deletions:
    """Returns the posts whose removal is due, among a `table` of the dataset's corpus files."""
    if not dataset.due:
        return {}
    bans = Bans().with_files(dataset.folder, dataset.data_files)
    drops = find_due(dataset, load_cleaner(dataset), bans).drops
    files_by_path = {file.path: file for file in table.files}
    deletions: list[tuple[RowKey, Deletion]] = []
    for block in BlockFiles.among(dataset.data_files):
        verdicts, first_row = drops.of(block.stem), 0  # A block's rows run on through its files.
        for shard in block.corpus_shards if verdicts else ():
            if file := files_by_path.get(dataset.folder.join(shard.path)):
                deletions += (
                    _deletion(file, record, verdicts[row].reason or _REMOVED)
                    for row, record in enumerate(_all_records(file, table), first_row)
                    if row in verdicts
                )
            first_row += shard.rows
    return dict(deletions)


def with_blank_rows(batch: TableBatch, deletions: Deletions) -> TableBatch:
    """Returns the batch without the text and the cells of any private or deleted post."""
    reasons = batch.rows["reason"].to_pylist()
    if not deletions and not any(reason in _PRIVATE_REASONS for reason in reasons):
        return batch
    rows = batch.rows.to_pylist()
    paths = {name: files.absolute(name) for name in {row["file"] for row in rows}}
    kept: list[int | None] = list(range(len(rows)))
    for index, row in enumerate(rows):
        deletion = deletions.get((paths[row["file"]], row["position"], row["id"]))
        if deletion:
            row |= {"reason": deletion.reason, "id": deletion.id, "detail": None}
        if deletion or row["reason"] in _PRIVATE_REASONS:
            row["text"], kept[index] = "", None
    cells = batch.cells.take(pa.array(kept, pa.int64()))  # A null index gives a row of nulls.
    return TableBatch(pa.Table.from_pylist(rows, ROW_SCHEMA), cells)


@dataclass
class _Notices:
    """What the deletion notices and the edits of an input say."""

    ids: set[str] = field(default_factory=set)
    authors: set[str] = field(default_factory=set)
    openings: set[str] = field(default_factory=set)  # How the deleted posts' texts begin.
    # For an edited post's id, the time of its last edit and a hash of that text.
    last_versions: dict[str, tuple[int, int]] = field(default_factory=dict)

    def add(self, record: Post | Reject) -> None:
        if isinstance(record, Reject):
            if record.reason == _DELETE_NOTICE:
                self.ids.update(filter(None, [record.id]))
                self.authors.update(filter(None, [record.author]))
            return
        if record.replaces:
            self.ids.update(record.replaces)
        if record.edited_at is not None and record.id:
            known = self.last_versions.get(record.id)
            if known is None or record.edited_at >= known[0]:
                self.last_versions[record.id] = record.edited_at, _text_hash(record)

    def note_if_deleted(self, post: Post) -> None:
        """Remembers a deleted post's id and opening, by which its reposts are recognized."""
        if post.id in self.ids or post.author in self.authors:
            self.ids.update(filter(None, [post.id]))
            self.openings.update(filter(None, [_opening(post.text)]))

    def reason_to_delete(self, post: Post | Reject) -> str | None:
        if isinstance(post, Reject):  # A damaged record may be the deleted post.
            names = (*post_ids_in(post.text), *accounts_in(post.text))
            is_named = any(name in self.ids or name in self.authors for name in names)
            return _REMOVED if is_named and post.reason in UNREADABLE_REASONS else None
        if post.id in self.ids or post.repost_of in self.ids or post.author in self.authors:
            return _REMOVED
        if self.openings and not post.repost_of:
            starts = (prefix.end() for prefix in _RETWEET_PREFIX.finditer(post.text))
            if any(_opening(post.text, start) in self.openings for start in starts):
                return _REMOVED
        last_version = self.last_versions.get(post.id or "")
        return _EDITED if last_version and last_version[1] != _text_hash(post) else None


def _opening(text: str, start: int = 0) -> str:
    return text[start : start + _OPENING_CHARACTERS].strip()


def _text_hash(post: Post) -> int:
    return xxh3_64_intdigest(post.text.encode(errors="replace"))


def _deletion(file: InputFile, record: Post | Reject, reason: str) -> tuple[RowKey, Deletion]:
    key = file.display_path, record.position, post_id(file.name, record)
    return key, Deletion(reason, position_id(file.name, record.position))


def _all_records(file: InputFile, table: Table) -> Iterator[Post | Reject]:
    """Yields a file's records, also those that have no text, since their cells are copied."""
    return file.posts(replace(table.settings, whole_rows=True))
