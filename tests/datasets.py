"""Datasets made of ready-made files, for tests of what reads them."""

from dataclasses import replace

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.commits import MANIFEST, Commit, Counts, DatasetHeader, Shard
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import Log, new_tag


def write_shards(folder, records):
    """`records` has each file's bytes and rows, by its name."""
    for name, (content, _) in records.items():
        Folder(str(folder)).write(name, content)
    return tuple(replace(Shard.of(n, content), rows=rows) for n, (content, rows) in records.items())


def start(folder, settings, preprocessing, records=None, counts=None):
    files, tokenizer, tag = preprocessing.files, preprocessing.tokenizer, new_tag()
    listed = write_shards(folder, {name: (content, 0) for name, content in files.items()})
    commit = Commit(
        operation="start",
        tag=tag,
        dataset=tag,
        header=DatasetHeader(settings, tokenizer.digest, tokenizer.vocab_size, listed),
        counts=counts or Counts(),
        shards=write_shards(folder, records or {}),
    )
    Folder(str(folder)).write(MANIFEST, commit.to_json())
    return str(folder)


def add(folder, records):
    log = Log(Folder(str(folder)), Dataset.read(Folder(str(folder))))
    log.commit(Commit(operation="add", tag=new_tag(), shards=write_shards(folder, records)))
