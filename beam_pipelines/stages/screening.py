"""Finds the removed posts in raw blocks, so that no lexicon or vocabulary is learnt from them.

It only marks them. They leave with the commit, as they do in a run that learns nothing.
"""

from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.processes import cached_until_release
from beam_pipelines.core.cleaning import Cleaner, with_ids
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.removal.bans import Bans, bans_from_block
from beam_pipelines.core.dataset.removal.search import implied_bans, match
from beam_pipelines.core.dataset.stored_blocks import Place, as_records
from beam_pipelines.core.dedup import retweets
from beam_pipelines.stages.read import RawBlock
from beam_pipelines.stages.shuffle import map_tuple


@dataclass(frozen=True)
class Screen:
    """The steps of the search. Each takes a block's index and its `RawBlock`.

    A step compares posts with the working file `bans`, and returns the name of a file of more.
    """

    store: Folder
    cleaner: Cleaner
    author_key: AuthorKey | None
    bans: str = ""
    # Normalizing is slow, and a notice names no words. Only an earlier dataset's bans may.
    compares_all_texts: bool = False

    def read_notices(self, index: int, raw: RawBlock) -> str:
        return self._write("notices", index, bans_from_block(self._read(raw)))

    def find_posts(self, index: int, raw: RawBlock) -> str:
        """Finds the banned posts, and returns the bans of their retweets."""
        block = self._read(raw)
        rows = np.flatnonzero(blocks.is_kept(block))
        records = self._records(block, rows, np.full(len(rows), self.compares_all_texts))
        matches = match(records, self._bans, self.cleaner, is_arriving=True)
        leaves = matches.is_removed | matches.is_edited
        leaving = self._records(block, rows[leaves], np.ones(leaves.sum(), bool))
        self._write("removed", index, pa.table({"row": rows[leaves]}))
        implied = implied_bans(leaving, matches.is_edited[leaves], self.cleaner)
        return self._write("implied", index, implied)

    def find_retweets(self, index: int, raw: RawBlock) -> str:
        """Adds the retweets of banned posts to the block's removed rows."""
        block = self._read(raw)
        is_typed = (
            retweets.may_quote(block["raw"].combine_chunks()) & ~block["is_repost"].to_numpy()
        )
        rows = np.flatnonzero(blocks.is_kept(block))
        records = self._records(block, rows, is_typed[rows])
        matches = match(records, self._bans, self.cleaner, is_arriving=True)
        removed = np.union1d(removed_rows(self.store, index), rows[matches.is_removed])
        return self._write("removed", index, pa.table({"row": removed}))

    @property
    def _bans(self) -> Bans:
        return _load_bans(self.store, self.bans, self.cleaner.version)

    def _read(self, raw: RawBlock) -> pa.Table:
        block = with_ids(blocks.read_table(self.store, raw.name), raw.lines_before)
        return post_files.with_hashed_names(block, self.author_key)

    def _records(self, block: pa.Table, rows: np.ndarray, needs_text: np.ndarray) -> pa.Table:
        posts = block.take(rows)
        texts = self.cleaner.normalize(pc.if_else(needs_text, posts["raw"], "").to_pylist())
        posts = posts.append_column("text", pa.array(texts, pa.string()))
        return as_records(posts, rows, Place.CORPUS)

    def _write(self, folder: str, index: int, table: pa.Table) -> str:
        blocks.write_table(self.store, name := blocks.block_name(folder, index), table)
        return name


@dataclass(eq=False)
class ScreenBlocks(beam.PTransform):
    """Runs the method of a `Screen` that `step` names on each (index, `RawBlock`)."""

    screen: Screen
    step: str

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        return tasks | map_tuple(getattr(self.screen, self.step))


def removed_rows(store: Folder, index: int) -> np.ndarray:
    """Returns the rows of a block that the search has marked, which are none if it has not run."""
    name = blocks.block_name("removed", index)
    return (
        blocks.read_table(store, name)["row"].to_numpy() if store.exists(name) else np.zeros(0, int)
    )


@cached_until_release
def _load_bans(store: Folder, name: str, version: str) -> Bans:
    """Loads bans once for each worker. `version` only serves as part of the cache's key."""
    return Bans().with_rows(blocks.read_table(store, name))
