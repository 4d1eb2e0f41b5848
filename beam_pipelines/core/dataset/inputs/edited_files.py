"""Finds the posts that a dataset already has from a file that has since been edited in place.

Such a file is read again from its start. A stream cannot leave its old posts to deduplication,
which forgets them at the horizon, so they are looked up in the dataset itself. A post is known by
its id and its text together, since new content may number other posts in the same way.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from more_itertools import chunked

from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.inputs.resuming import FileReader
from beam_pipelines.core.dataset.sources import FileProgress
from beam_pipelines.core.reading.posts import Post
from beam_pipelines.errors import UserError

_POSTS_AT_ONCE = 8192
_NO_KEYS = np.zeros(0, np.uint64)


def held_records(
    reader: FileReader, old: FileProgress, dataset: Dataset, cleaner: Cleaner
) -> set[int]:
    """Returns the numbers, from 0, of the records of the reader's file that the dataset has.

    `old` is how far the file had been read before it changed.
    """
    stored = _StoredPosts(reader, old, dataset)
    held, held_by_text, posts_without_id = set[int](), set[int](), 0
    unmatched_texts = stored.text_counts.copy()
    for chunk in chunked(_numbered_posts(reader), _POSTS_AT_ONCE):
        # Normalizing is the slow part, and a post with a new id does not need it.
        id_keys = post_files.id_keys([post.id or "" for _, post in chunk])
        rows = np.flatnonzero(_are_in(id_keys, stored.ids) | [not post.id for _, post in chunk])
        text_keys = text_hashes(cleaner.normalize([chunk[row][1].text for row in rows]))
        is_stored = _are_in(id_keys[rows] ^ text_keys, stored.ids_with_texts)
        for row, text_key, is_held in zip(rows, text_keys.tolist(), is_stored, strict=True):
            number, post = chunk[row]
            if is_held:
                held.add(number)
            elif not post.id:
                posts_without_id += 1
                if unmatched_texts[text_key] > 0:
                    unmatched_texts[text_key] -= 1
                    held_by_text.add(number)
    # A log that was rotated shares a few texts with its predecessor by chance, and those are new
    # posts. An edited file shares most of them.
    is_edited = 2 * len(held_by_text) >= min(posts_without_id, stored.text_counts.total())
    return held | held_by_text if is_edited else held


class _StoredPosts:
    """Hashes of the posts and copies that were committed since the file was first read."""

    def __init__(self, reader: FileReader, old: FileProgress, dataset: Dataset) -> None:
        # A post without an id is stored as NAME:position, or NAME~2:position after an edit.
        name = re.escape(re.sub(r"~\d+$", "", old.path))
        position_id = rf"^(?:{name}|{re.escape(reader.file.name)})(?:~\d+)?:\d+$"
        self.text_counts = Counter[int]()  # Of the posts without an id that the file gave.
        ids, ids_with_texts = [_NO_KEYS], [_NO_KEYS]
        for posts in _posts_since(dataset, old.after_commit):
            id_keys = post_files.id_keys(posts["id"].to_pylist())
            text_keys = text_hashes(posts["text"])
            has_no_id = pc.match_substring_regex(posts["id"], position_id).to_numpy()
            # A reading that was interrupted has added some of the file's new posts.
            is_new = pc.starts_with(posts["id"], f"{reader.progress.path}:").to_numpy()
            self.text_counts.update(text_keys[has_no_id & ~is_new].tolist())
            ids.append(id_keys[~has_no_id])
            ids_with_texts.append((id_keys ^ text_keys)[~has_no_id])
        self.ids = np.sort(np.concatenate(ids))
        self.ids_with_texts = np.sort(np.concatenate(ids_with_texts))


def _posts_since(dataset: Dataset, commit: int) -> Iterator[pa.Table]:
    for increment in dataset.increments:
        if increment.arrived >= commit:
            for shard in (*increment.of_kind("corpus"), *increment.of_kind("copies")):
                yield post_files.read_parquet(dataset.folder, shard)


def _numbered_posts(reader: FileReader) -> Iterator[tuple[int, Post]]:
    with contextlib.suppress(UserError):  # The reader will come to the same fault, and report it.
        for number, record in enumerate(reader.file.posts(reader.settings)):
            if isinstance(record, Post):
                yield number, record


def _are_in(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    return np.searchsorted(sorted_keys, keys, "right") > np.searchsorted(sorted_keys, keys)
