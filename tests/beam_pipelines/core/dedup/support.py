"""Deduplicates posts in memory: as the stream does, and by prepare's steps with a plain shuffle."""

import tempfile

import pyarrow as pa
import pyarrow.compute as pc

from beam_pipelines.core.base import blocks
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dedup import fingerprint, rule, verdicts
from beam_pipelines.core.dedup.index import FingerprintIndex
from beam_pipelines.core.dedup.partitions import DedupSteps, read_deduplicated
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.reading.posts import Post
from beam_pipelines.core.reading.raw_blocks import to_blocks
from tests.beam_pipelines.core.dataset.support import settings


def cleaner(profile="social", language="none", **choices):
    normalizer = NormalizerSettings(profile, language, lowercase=profile == "social")
    return Cleaner(normalizer, None, settings(**choices))


def raw_block(posts):
    """A text's id is its position."""
    records = (Post(n, str(n), p) if isinstance(p, str) else p for n, p in enumerate(posts))
    return next(to_blocks(("in", record) for record in records))


def stored(cleaner, posts, is_test_set=False):
    block = cleaner.clean(raw_block(posts), is_test_set=is_test_set)
    return fingerprint.to_store(cleaner.fingerprints(block, is_test_set))


def by_stream(cleaner, posts, held=None, excluded=False):
    index = FingerprintIndex(":memory:", cleaner.settings.dedup)
    if held:
        index.add_posts("held", held, excluded)
    block = cleaner.clean(raw_block(posts))
    fingerprints = cleaner.fingerprints(block)
    found = verdicts.find_duplicates(fingerprints, index, cleaner.settings.dedup)
    index.close()
    return verdicts.apply(block, fingerprints, found)


def by_prepare(cleaner, posts, held=None, excluded=False):
    raw = raw_block(posts)
    clean = [cleaner.clean(part) for part in (raw[: len(raw) // 2], raw[len(raw) // 2 :])]
    tables = [*map(cleaner.fingerprints, clean)]
    tables += [rule.rank_stored(held, excluded)] if held else []
    with tempfile.TemporaryDirectory() as folder:
        store = Folder(folder)
        for kind, parts in {"clean": clean, "fingerprints": tables}.items():
            for index, part in enumerate(parts):
                blocks.write_table(store, blocks.block_name(kind, index), part)
        dedup, indices = DedupSteps(store, cleaner.settings.dedup, len(raw)), range(len(tables))
        for first, *steps in (
            (dedup.by_key, dedup.exact_copies, dedup.save_exact),
            (dedup.by_band, dedup.candidates, dedup.attach_sources, dedup.save_near),
        ):
            rows = list(map(first, indices))
            for step in steps:
                rows = [step(*each) for each in _shuffled(rows)]
        return pa.concat_tables(read_deduplicated(store, index) for index in range(2))


def drops(block):
    """id -> (reason, duplicate_of)"""
    rows = block.filter(block["reason"].is_valid()).to_pylist()
    return {row["id"]: (row["reason"], row["duplicate_of"]) for row in rows}


def _shuffled(tables):
    for number in {n for table in tables for n in table["partition"].to_pylist()}:
        rows = pa.concat_tables(tables).filter(pc.field("partition") == number)
        yield number, rows.drop_columns("partition")
