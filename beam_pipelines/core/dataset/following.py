"""Reads the committed posts of a dataset as one table, or those that are new since some commit."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.dataset.commits import ADDED_IN
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.stored_blocks import BlockFiles
from beam_pipelines.errors import UserError

_NO_FILES = BlockFiles("", ())  # Reading it gives an empty table with the right columns.


class CommittedPosts(NamedTuple):
    """Rows of the corpus with their labels, and the commit as of which they were read."""

    table: pa.Table
    commit: int


def read_committed(dataset: Dataset, after_commit: int | None) -> CommittedPosts:
    """Returns the posts that were added after a commit, or all. It is safe beside any writer."""
    if after_commit is not None and after_commit > dataset.commit:
        raise UserError(
            f"{dataset.folder.path} has no commit {after_commit}: its latest is {dataset.commit}. "
            "Is it another dataset than the one that was read before?"
        )
    last_seen = -1 if after_commit is None else after_commit
    return dataset.read_consistently(lambda now: _added_after(now, last_seen))


def _added_after(dataset: Dataset, last_seen: int) -> CommittedPosts:
    blocks = [
        files
        for files in BlockFiles.among(dataset.data_files)
        # No post is newer than its file.
        if any(shard.commit is None or shard.commit > last_seen for shard in files.corpus_shards)
    ]
    tables = (files.read_corpus(dataset.folder, dataset.settings) for files in [_NO_FILES, *blocks])
    posts = pa.concat_tables(table.filter(pc.field(ADDED_IN) > last_seen) for table in tables)
    return CommittedPosts(posts, dataset.commit)
