"""Lets the best remaining copy take the place of a post that leaves.

The copies that named such a post are *orphans*. They are deduplicated again, among themselves and
against every post that stays, so the result is what it would be had the post never been there.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core import encoding
from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset import post_files
from beam_pipelines.core.dataset.commits import Counts, Shard
from beam_pipelines.core.dataset.rebuilding import KEPT, Drops, Rewriter
from beam_pipelines.core.dataset.stored_blocks import BlockFiles, StoredBlock
from beam_pipelines.core.dedup import fingerprint
from beam_pipelines.core.dedup.index import FingerprintIndex
from beam_pipelines.core.dedup.rule import RANK_COLUMNS, PossibleMatches, Verdict
from beam_pipelines.core.dedup.verdicts import find_duplicates


def judge_orphans(
    folder: Folder, cleaner: Cleaner, shards: Sequence[Shard], drops: Drops
) -> pa.Table | None:
    """Gives the orphans in `drops` new verdicts, and returns those that are kept, if any are.

    `shards` are all the files that the dataset has, or is about to have.
    """
    all_blocks = BlockFiles.among(shards)
    places: list[tuple[str, int]] = []
    tables = []
    for files in all_blocks:
        if rows := sorted(drops.orphans[files.stem].difference(drops.of(files.stem))):
            copies = files.read_copies(folder, cleaner.settings)
            tables.append(copies.take(np.array(rows) - files.first_copy_row))
            places += ((files.stem, row) for row in rows)
    if not places:
        return None
    orphans = pa.concat_tables(tables).combine_chunks()
    fingerprints = cleaner.fingerprints(blocks.as_kept(orphans))
    verdicts = _find_copies(folder, cleaner, shards, drops, fingerprints)

    best_first = pc.sort_indices(fingerprints, [(n, "ascending") for n in RANK_COLUMNS])
    kept = [index for index in best_first.to_pylist() if index not in verdicts]
    if limit := cleaner.settings.max_posts_per_author:
        stored = Counter(_authors_that_stay(folder, cleaner, all_blocks, drops))
        for index in kept:
            if author := orphans["author"][index].as_py():
                stored[author] += 1
                if stored[author] > limit:
                    verdicts[index] = Verdict("author_limit", None)
    for index, original in enumerate(orphans["duplicate_of"].to_pylist()):
        verdict, (stem, row) = verdicts.get(index, KEPT), places[index]
        if verdict.duplicate_of != original:
            drops.verdicts.setdefault(stem, {})[row] = verdict
    kept = [index for index in kept if index not in verdicts]
    return orphans.take(kept) if kept else None


def write_restored(rewriter: Rewriter, copies: pa.Table) -> tuple[tuple[Shard, ...], Counts]:
    """Writes the files that hold these copies as kept posts, and returns them with their counts."""
    cleaner = rewriter.cleaner
    characters = int(encoding.text_lengths(copies).sum())
    keys = cleaner.copy_keys(blocks.as_kept(copies))
    posts = rewriter.writer.encoder.split(copies, keys, train_characters=characters)
    corpus = post_files.with_schema(posts, post_files.corpus_schema(cleaner.settings))
    corpus = post_files.with_labels(corpus, posts, cleaner.settings)
    result = rewriter.write_blocks([StoredBlock(corpus, None, copies[:0], [])])
    return rewriter.finish(result), result.counts


def _find_copies(
    folder: Folder, cleaner: Cleaner, shards: Sequence[Shard], drops: Drops, orphans: pa.Table
) -> dict[int, Verdict]:
    """Deduplicates the orphans' fingerprints. Only the posts that resemble them are indexed."""
    dedup, possible = cleaner.settings.dedup, PossibleMatches(orphans)
    with contextlib.closing(FingerprintIndex(":memory:", dedup)) as index:
        for shard in (each for each in shards if each.kind == "fingerprints"):
            stored = fingerprint.from_store(post_files.read_parquet(folder, shard))
            is_test_set, is_wanted = post_files.is_exclusion(shard), possible.among(stored)
            if not is_test_set:
                is_wanted &= _stay(len(stored), post_files.stem_of(shard), drops)
            if is_wanted.any():
                index.add_posts(shard.path, stored.filter(is_wanted), is_test_set)
        return find_duplicates(orphans, index, dedup)


def _authors_that_stay(
    folder: Folder, cleaner: Cleaner, all_blocks: Sequence[BlockFiles], drops: Drops
) -> Iterator[str]:
    for files in all_blocks:
        authors = files.read_corpus(folder, cleaner.settings)["author"]
        yield from authors.filter(_stay(len(authors), files.stem, drops)).drop_null().to_pylist()


def _stay(posts: int, stem: str, drops: Drops) -> np.ndarray:
    """True for each post of a block's corpus that has no verdict."""
    return ~np.isin(np.arange(posts), list(drops.of(stem)))
