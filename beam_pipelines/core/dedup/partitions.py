"""Deduplicates any number of blocks on many workers, by moving fingerprints and never text.

Each step takes a block or a partition, and returns rows that name their next `partition`. Between
the steps, stages/dedup.py shuffles those rows.

Exact duplicates:
1. `by_key` sends each post to the partition of its key.
2. `exact_copies` finds the duplicates there, and sends their verdicts back to their blocks.
3. `save_exact` writes a block's verdicts.

Near duplicates, among the posts that are left:
4. `by_band` sends each post to the partitions of its LSH bands.
5. `candidates` pairs the posts that share a band, and sends each pair to its source's block.
6. `attach_sources` sends the source's fingerprint on to the suspect's block.
7. `save_near` checks the pairs there by their Jaccard similarity, and writes the verdicts.

`read_deduplicated` then joins a block with its verdicts. While a post travels, it is known by its
*address*: its block's index, and its own index among that block's fingerprints.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dedup import fingerprint, rule
from beam_pipelines.core.settings import Dedup

_ROWS_PER_PARTITION = 1 << 20
_MIN_PARTITIONS = 4
_INDEX_BITS = 32  # An address has the block's index above this many bits.


@dataclass(frozen=True)
class DedupSteps:
    """The steps of deduplicating the blocks whose ranked fingerprints are in `store`.

    In a table of verdicts, `fingerprint` is the post's index among its block's fingerprints, and
    `row` is its row in the block, which has the filtered posts too.
    """

    store: Folder
    dedup: Dedup
    posts: int  # The number in all blocks, from which the number of partitions follows.

    def by_key(self, index: int) -> pa.Table:
        posts = self._fingerprints(index).select(["id", "key", "signs", *rule.RANK_COLUMNS])
        posts = posts.append_column("address", pa.array(_addresses(index, np.arange(len(posts)))))
        # Such a row has two strings, so it counts double.
        return _send_to(self._partitions(posts["key"].to_numpy(), rows_per_post=2), posts)

    def exact_copies(self, _partition: int, posts: pa.Table) -> pa.Table:
        posts = posts.sort_by("address")  # It decides between posts that are equal in all else.
        duplicates = rule.exact_duplicates(posts, self.dedup)
        addresses = posts["address"].to_numpy()[duplicates.suspects]
        sources = posts.select(["id", "rank"]).take(duplicates.sources)
        verdicts = rule.verdict_table(sources, "duplicate")
        verdicts = verdicts.append_column("fingerprint", pa.array(_index_in_block(addresses)))
        return _send_to(_block_of(addresses), verdicts)

    def save_exact(self, index: int, verdicts: pa.Table | None) -> int:
        if verdicts is not None:
            self._save("exact", index, self._fingerprints(index), verdicts)
        return index

    def by_band(self, index: int) -> pa.Table:
        posts = self._fingerprints(index)
        is_left = np.ones(len(posts), bool)
        exact_verdicts = _read_verdicts(self.store, "exact", index)
        if exact_verdicts is not None:
            is_left[exact_verdicts["fingerprint"].to_numpy()] = False
        indices, bands = fingerprint.lsh_bands(posts, is_left)
        indices, bands = indices.repeat(fingerprint.BANDS), bands.ravel()
        rows = {
            "band": bands,
            "address": _addresses(index, indices),
            "rank": posts["rank"].to_numpy()[indices],
            "hash": posts["hash"].to_numpy()[indices],
        }
        return _send_to(self._partitions(bands, rows_per_post=fingerprint.BANDS), pa.table(rows))

    def candidates(self, _partition: int, rows: pa.Table) -> pa.Table:
        bands, ranks, hashes = (rows[name].to_numpy() for name in ("band", "rank", "hash"))
        suspects, sources = rule.candidate_pairs(bands, ranks, hashes, self.dedup)
        addresses = rows["address"].to_numpy()
        pairs = _distinct(pa.table({"suspect": addresses[suspects], "source": addresses[sources]}))
        return _send_to(_block_of(pairs["source"].to_numpy()), pairs)

    def attach_sources(self, index: int, pairs: pa.Table) -> pa.Table:
        """Sends a source's fingerprint once to each block that has suspects of it.

        The column `suspects` lists their indices in that block.
        """
        pairs = _distinct(pairs)
        suspects = pairs["suspect"].to_numpy()
        requests = pa.table(
            {
                "block": _block_of(suspects),
                "source": _index_in_block(pairs["source"].to_numpy()),
                "suspect": _index_in_block(suspects),
            }
        )
        groups = requests.group_by(["block", "source"], use_threads=False)
        requests = groups.aggregate([("suspect", "list")])
        columns = ["id", *fingerprint.SCHEMA.names, *rule.RANK_COLUMNS]
        sources = self._fingerprints(index).select(columns).take(requests["source"])
        sources = sources.append_column("suspects", requests["suspect_list"])
        return _send_to(requests["block"].to_numpy(), sources)

    def save_near(self, index: int, sources: pa.Table | None) -> int:
        if sources is None:
            return index
        posts, sources = self._fingerprints(index), sources.sort_by("id")
        suspects = blocks.to_sequences(sources["suspects"])
        candidates = rule.Pairs(suspects=suspects.values, sources=suspects.owners)
        duplicates = rule.near_duplicates(posts, sources, candidates)
        matched = sources.select(["id", "rank"]).take(duplicates.sources)
        verdicts = rule.verdict_table(matched, "near_duplicate")
        verdicts = verdicts.append_column("fingerprint", pa.array(duplicates.suspects))
        self._save("near", index, posts, verdicts)
        return index

    def _save(self, kind: str, index: int, fingerprints: pa.Table, verdicts: pa.Table) -> None:
        verdicts = verdicts.append_column("row", fingerprints["row"].take(verdicts["fingerprint"]))
        blocks.write_table(self.store, blocks.block_name(kind, index), verdicts)

    def _fingerprints(self, index: int) -> pa.Table:
        return blocks.read_table(self.store, blocks.block_name("fingerprints", index))

    def _partitions(self, hashes: np.ndarray, rows_per_post: int) -> np.ndarray:
        """Returns each hash's partition: its upper 32 bits, scaled to the number of partitions."""
        count = max(_MIN_PARTITIONS, self.posts * rows_per_post // _ROWS_PER_PARTITION)
        return ((hashes >> 32) * np.uint64(count)) >> 32


def read_deduplicated(store: Folder, index: int) -> pa.Table:
    """Returns a clean block in which the duplicates have their `reason` and `duplicate_of`."""
    block = blocks.read_table(store, blocks.block_name("clean", index))
    for kind in ("exact", "near"):
        verdicts = _read_verdicts(store, kind, index)
        if verdicts is None:
            continue
        verdict_of_row = pc.index_in(np.arange(len(block)), verdicts["row"])
        for column in rule.Verdict._fields:
            merged = pc.coalesce(block[column], verdicts[column].take(verdict_of_row))
            block = blocks.with_column(block, column, merged)
    return block


def _read_verdicts(store: Folder, kind: str, index: int) -> pa.Table | None:
    """Returns a block's `exact` or `near` verdicts, or None if none were written."""
    name = blocks.block_name(kind, index)
    return blocks.read_table(store, name) if store.exists(name) else None


def _addresses(block_index: int, indices: np.ndarray) -> np.ndarray:
    return (block_index << _INDEX_BITS) | indices


def _block_of(addresses: np.ndarray) -> np.ndarray:
    return addresses >> _INDEX_BITS


def _index_in_block(addresses: np.ndarray) -> np.ndarray:
    return addresses & ((1 << _INDEX_BITS) - 1)


def _send_to(partitions: np.ndarray, rows: pa.Table) -> pa.Table:
    return rows.append_column("partition", pa.array(partitions.astype(np.int32)))


def _distinct(table: pa.Table) -> pa.Table:
    return table.group_by(table.column_names, use_threads=False).aggregate([])
