"""Datasets that have a corpus, made without Beam."""

import io

import pyarrow as pa
import pyarrow.parquet as pq

from beam_pipelines.core.cleaning import fingerprints_of
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from tests import datasets
from tests.trainer import toys

SOCIAL = NormalizerSettings()


def add_posts(folder, name, **by_split):
    texts = [text for own in by_split.values() for text in own]
    ids = [f"{name}{n}" for n in range(len(texts))]
    splits = [split for split, own in by_split.items() for _ in own]
    tables = {
        "corpus": pa.table({"id": ids, "text": texts, "split": splits}),
        "fingerprints": fingerprints_of(SOCIAL, texts).append_column("id", pa.array(ids)),
    }
    files = {}
    for kind, table in tables.items():
        pq.write_table(table, content := io.BytesIO())
        files[f"{kind}/{name}.parquet"] = content.getvalue(), len(table)
    datasets.add(folder, files)


def write_posts(folder, normalizer=None, **by_split):
    toys.write_dataset(folder, toys.posts(3), [], normalizer=normalizer)
    add_posts(folder, "first", **by_split)
    return folder
