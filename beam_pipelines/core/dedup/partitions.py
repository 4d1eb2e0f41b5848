"""Applies the copy rule to any number of blocks, by moving fingerprints and never text.

Each step takes a block or a partition, and gives rows that name their next `partition`. A post's
address is its block's index and its place among that block's fingerprints.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dedup import fingerprint, rule
from beam_pipelines.core.settings import Dedup

_ROWS_IN_A_PARTITION = 1 << 20
_FEWEST_PARTITIONS = 4
_PLACE = 0xFFFFFFFF  # An address's lower half.


@dataclass(frozen=True)
class Search:
    store: Folder
    dedup: Dedup
    posts: int

    def by_key(self, index: int) -> pa.Table:
        table = self._fingerprints(index).select(["id", "key", "signs", *rule.ORDER])
        table = table.append_column("address", pa.array(index << 32 | np.arange(len(table))))
        return _sent(table, self._partitions(table["key"].to_numpy(), rows_for_a_post=2))

    def exact_copies(self, _: int, table: pa.Table) -> pa.Table:
        table = table.sort_by("address")  # It decides between posts that are equal in all else.
        copies, sources = rule.exact_copies(table, self.dedup)
        addresses = table["address"].to_numpy()[copies]
        verdicts = rule.verdicts(table.select(["id", "rank"]).take(sources), "duplicate")
        return _sent(verdicts.append_column("place", pa.array(addresses & _PLACE)), addresses >> 32)

    def save_exact(self, index: int, verdicts: pa.Table | None) -> int:
        if verdicts is not None:
            self._save("exact", index, self._fingerprints(index), verdicts)
        return index

    def by_band(self, index: int) -> pa.Table:
        table = self._fingerprints(index)
        is_left = np.ones(len(table), bool)
        if self.store.exists(name := blocks.block_name("exact", index)):
            is_left[blocks.read_table(self.store, name)["place"].to_numpy()] = False
        places, bands = fingerprint.bands(table, is_left)
        owners, bands = places.repeat(fingerprint.BANDS), bands.ravel()
        order = {name: table[name].to_numpy()[owners] for name in ("rank", "hash")}
        rows = pa.table({"band": bands, "address": index << 32 | owners, **order})
        return _sent(rows, self._partitions(bands, fingerprint.BANDS))

    def candidates(self, _: int, table: pa.Table) -> pa.Table:
        names = ("band", "rank", "hash", "address")
        bands, ranks, hashes, addresses = (table[name].to_numpy() for name in names)
        suspects, sources = rule.candidates(bands, ranks, hashes, self.dedup)
        pairs = _distinct(pa.table({"suspect": addresses[suspects], "source": addresses[sources]}))
        return _sent(pairs, pairs["source"].to_numpy() >> 32)

    def attach_sources(self, index: int, pairs: pa.Table) -> pa.Table:
        """Sends each source's fingerprint once to each block that has suspects of it."""
        pairs = _distinct(pairs)
        suspects, places = pairs["suspect"].to_numpy(), pairs["source"].to_numpy() & _PLACE
        wanted = pa.table({"block": suspects >> 32, "source": places, "place": suspects & _PLACE})
        wanted = wanted.group_by(["block", "source"], use_threads=False).aggregate(
            [("place", "list")]
        )
        names = ["id", *fingerprint.SCHEMA.names, *rule.ORDER]
        sources = self._fingerprints(index).select(names).take(wanted["source"])
        sources = sources.append_column("suspects", wanted["place_list"])
        return _sent(sources, wanted["block"].to_numpy())

    def save_near(self, index: int, sources: pa.Table | None) -> int:
        if sources is not None:
            table, sources = self._fingerprints(index), sources.sort_by("id")
            suspects = blocks.to_sequences(sources["suspects"])
            places, named = rule.near_copies(table, suspects.values, sources, suspects.owners)
            verdicts = rule.verdicts(sources.select(["id", "rank"]).take(named), "near_duplicate")
            self._save("near", index, table, verdicts.append_column("place", pa.array(places)))
        return index

    def _save(self, kind: str, index: int, fingerprints: pa.Table, verdicts: pa.Table) -> None:
        verdicts = verdicts.append_column("row", fingerprints["row"].take(verdicts["place"]))
        blocks.write_table(self.store, blocks.block_name(kind, index), verdicts)

    def _fingerprints(self, index: int) -> pa.Table:
        return blocks.read_table(self.store, blocks.block_name("fingerprints", index))

    def _partitions(self, hashes: np.ndarray, rows_for_a_post: int) -> np.ndarray:
        count = max(_FEWEST_PARTITIONS, self.posts * rows_for_a_post // _ROWS_IN_A_PARTITION)
        return (hashes >> 32) * np.uint64(count) >> 32


def read_judged(store: Folder, index: int) -> pa.Table:
    """A clean block, with the reason and `duplicate_of` of any copies found in it."""
    block = blocks.read_table(store, blocks.block_name("clean", index))
    for kind in ("exact", "near"):
        if store.exists(name := blocks.block_name(kind, index)):
            verdicts = blocks.read_table(store, name)
            at = pc.index_in(np.arange(len(block)), verdicts["row"])
            for column in rule.Verdict._fields:
                merged = pc.coalesce(block[column], verdicts[column].take(at))
                block = blocks.with_column(block, column, merged)
    return block


def _sent(table: pa.Table, partitions: np.ndarray) -> pa.Table:
    return table.append_column("partition", pa.array(partitions.astype(np.int32)))


def _distinct(table: pa.Table) -> pa.Table:
    return table.group_by(table.column_names, use_threads=False).aggregate([])
