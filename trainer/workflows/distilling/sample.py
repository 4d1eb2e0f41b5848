"""Chooses the posts that the teacher labels. It is slow, so they are a sample."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.cleaning import fingerprints_of
from beam_pipelines.core.dataset.dataset import Dataset, Increment
from beam_pipelines.core.dataset.post_files import read_parquet
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.errors import UserError
from trainer.labels.history import Fingerprints

_HELD_OUT_SHARE = 0.05
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 100, 2000


class SampledPosts(NamedTuple):
    """Normalized texts, with their fingerprints."""

    texts: list[str]
    fingerprints: Fingerprints

    def take(self, rows: np.ndarray) -> "SampledPosts":
        return SampledPosts([self.texts[row] for row in rows], self.fingerprints.take(rows))

    def without_copies_of(self, others: Fingerprints | None) -> "SampledPosts":
        return self.take(np.flatnonzero(~self.fingerprints.has_copy_in(others))) if others else self


class PostSample(NamedTuple):
    train: SampledPosts
    held_out: SampledPosts
    left_out: int  # This many posts are not trained on, since they copy rows to score on.


def choose_posts(
    dataset: Dataset,
    max_posts: int,
    normalizer: NormalizerSettings,
    *,
    cached_keys: np.ndarray,
    teacher_saw: Fingerprints | None,
    student_saw: Fingerprints | None,
    eval_rows: Fingerprints | None,
) -> PostSample:
    """Picks up to `max_posts` to train on, and some more to hold out.

    Posts whose logits are cached come first, so that a sample outlasts an append. Then come those
    that the teacher was trained on, since they show the task best, and then any, by their hashes.
    No copy of the `eval_rows` is trained on, and nothing that the student has seen is held out.
    """
    held = min(max(round(max_posts * _HELD_OUT_SHARE), _FEWEST_HELD_OUT), _MOST_HELD_OUT)
    wanted = {"train": max_posts, "eval": held}
    texts = dataset.read_consistently(
        lambda latest: _first_texts(_ranked_posts(latest, cached_keys, teacher_saw), wanted)
    )
    train, held_out = (
        SampledPosts(texts[split], Fingerprints(fingerprints_of(normalizer, texts[split])))
        for split in wanted
    )
    before = len(train.texts)
    train = train.without_copies_of(eval_rows)
    left_out = before - len(train.texts)
    if not held_out.texts:  # The dataset holds none out.
        rows = np.argsort(text_hashes(train.texts, seed=1))
        held_out, train = map(train.take, np.split(rows, [min(held, len(rows) // 10)]))
    held_out = held_out.without_copies_of(train.fingerprints).without_copies_of(student_saw)
    if not (train.texts and held_out.texts):
        raise UserError(
            f"{dataset.folder.path} has too few different posts to learn from some and to score on "
            "others. A student needs thousands."
        )
    return PostSample(train, held_out, left_out)


def _ranked_posts(
    dataset: Dataset, cached_keys: np.ndarray, teacher_saw: Fingerprints | None
) -> Iterator[pa.Table]:
    """Yields each file of the corpus, with a tier and a hash for each post. The lowest go first."""
    for increment in dataset.increments:
        seen_ids = _ids_of(dataset, increment, teacher_saw) if teacher_saw else []
        for shard in increment.of_kind("corpus"):
            posts = read_parquet(dataset.folder, shard)
            hashes = text_hashes(posts["text"].to_pylist())
            was_seen = pc.and_(
                pc.is_in(posts["id"], pa.array(seen_ids, pa.string())),
                pc.equal(posts["split"], "train"),  # Held-out posts must stay typical.
            )
            tier = np.where(np.isin(hashes, cached_keys), 0, 2) + np.where(was_seen, 0, 1)
            columns = {name: posts[name].cast(pa.string()) for name in ("text", "split")}
            yield pa.table(columns | {"tier": tier, "hash": hashes})


def _ids_of(dataset: Dataset, increment: Increment, texts: Fingerprints) -> list[str]:
    """Returns the ids of an increment's posts that are exact copies of any of `texts`."""
    ids = []
    for shard in increment.of_kind("fingerprints"):
        stored = read_parquet(dataset.folder, shard)
        if "id" in stored.column_names:
            ids += stored["id"].filter(np.isin(stored["key"], texts.keys)).to_pylist()
    return ids


def _first_texts(tables: Iterator[pa.Table], wanted: dict[str, int]) -> dict[str, list[str]]:
    """Returns each split's best-ranked distinct texts, in the order of their hashes.

    Memory follows the number that is wanted, and not the size of the corpus.
    """
    candidates: dict[str, list[pa.Table]] = {split: [] for split in wanted}

    def best(split: str) -> pa.Table:
        table = pa.concat_tables(candidates[split])
        table = table.take(np.lexsort([table["hash"], table["tier"]]))
        firsts = np.sort(np.unique(table["hash"], return_index=True)[1])
        return table.take(firsts[: wanted[split]])

    for table in tables:
        for split, count in wanted.items():
            candidates[split].append(table.filter(pc.field("split") == split))
            if sum(map(len, candidates[split])) > 2 * count:
                candidates[split] = [best(split)]
    return {
        split: best(split).sort_by("hash")["text"].to_pylist() if candidates[split] else []
        for split in wanted
    }
