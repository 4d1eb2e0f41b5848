"""Chooses the posts that the teacher labels. It is slow, so they are a sample."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.cleaning import fingerprints_of
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.post_files import read_parquet
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.errors import UserError
from trainer.labels.history import Fingerprints

_HELD_OUT_SHARE = 0.05
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 100, 2000


class Posts(NamedTuple):
    texts: list[str]  # Normalized.
    prints: Fingerprints

    def take(self, rows: np.ndarray) -> "Posts":
        return Posts([self.texts[row] for row in rows], self.prints.take(rows))

    def without(self, others: Fingerprints | None) -> "Posts":
        return self.take(np.flatnonzero(~self.prints.has_copy_in(others))) if others else self


class Sample(NamedTuple):
    train: Posts
    held_out: Posts
    left_out: int  # As copies of the rows to score on.


def choose_posts(
    dataset: Dataset,
    most: int,
    normalizer: NormalizerSettings,
    answered: np.ndarray,
    taught: Fingerprints | None,
    scored: Fingerprints | None,
    learnt: Fingerprints | None,
) -> Sample:
    """Those that are `answered` (text hashes) come first, so that a sample outlasts an append.
    Then those that the teacher was `taught` on, since they show the task best. Then by chance.

    No copy of a row that is to be `scored` is trained on, and none of what the student has already
    `learnt` is held out."""
    held = min(max(round(most * _HELD_OUT_SHARE), _FEWEST_HELD_OUT), _MOST_HELD_OUT)
    wanted = {"train": most, "eval": held}
    found = dataset.consistently(lambda now: _first(_ranked(now, answered, taught), wanted))
    train, held_out = (
        Posts(found[split], Fingerprints(fingerprints_of(normalizer, found[split])))
        for split in wanted
    )
    before = len(train.texts)
    train = train.without(scored)
    left_out = before - len(train.texts)
    if not held_out.texts:  # The dataset holds none out.
        rows = np.argsort(text_hashes(train.texts, seed=1))
        held_out, train = map(train.take, np.split(rows, [min(held, len(rows) // 10)]))
    held_out = held_out.without(train.prints).without(learnt)
    if not (train.texts and held_out.texts):
        raise UserError(
            f"{dataset.folder.path} has too few different posts to learn from some and to score on "
            "others. A student needs thousands."
        )
    return Sample(train, held_out, left_out)


def _ranked(
    dataset: Dataset, answered: np.ndarray, taught: Fingerprints | None
) -> Iterator[pa.Table]:
    """Each file of the corpus, with the order in which its posts are wanted."""
    for increment in dataset.increments:
        known: list[str] = []
        for shard in increment.of_kind("fingerprints") if taught else ():
            assert taught
            prints = read_parquet(dataset.folder, shard)
            if "id" in prints.column_names:
                known += prints["id"].filter(np.isin(prints["key"], taught.keys)).to_pylist()
        for shard in increment.of_kind("corpus"):
            posts = read_parquet(dataset.folder, shard)
            hashes = text_hashes(posts["text"].to_pylist())
            is_taught = pc.and_(
                pc.is_in(posts["id"], pa.array(known, pa.string())),
                pc.equal(posts["split"], "train"),  # Held-out posts must stay typical.
            )
            tier = 2 * ~np.isin(hashes, answered) + ~np.asarray(is_taught)
            columns = {name: posts[name].cast(pa.string()) for name in ("text", "split")}
            yield pa.table(columns | {"tier": tier, "hash": hashes})


def _first(tables: Iterator[pa.Table], wanted: dict[str, int]) -> dict[str, list[str]]:
    """The first distinct texts of each split, in the order of their hashes, which mixes them."""
    kept: dict[str, list[pa.Table]] = {split: [] for split in wanted}

    def cut(split: str) -> pa.Table:
        table = pa.concat_tables(kept[split])
        table = table.take(np.lexsort([table["hash"], table["tier"]]))
        firsts = np.sort(np.unique(table["hash"], return_index=True)[1])
        return table.take(firsts[: wanted[split]])

    for table in tables:
        for split, parts in kept.items():
            parts.append(table.filter(pc.field("split") == split))
            if sum(map(len, parts)) > 2 * wanted[split]:
                parts[:] = [cut(split)]
    return {x: cut(x).sort_by("hash")["text"].to_pylist() if kept[x] else [] for x in wanted}
