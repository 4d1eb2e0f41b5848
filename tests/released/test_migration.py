"""What the migration of a dataset in format 2 keeps and does."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.commits import Commit
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import Log
from beam_pipelines.core.dataset.post_files import id_keys
from beam_pipelines.core.dataset.verifying import find_faults
from tests.beam_pipelines.core.dataset import support


@pytest.fixture
def folder(tmp_path):
    released = Path(__file__).with_name("format-2") / "dataset"
    return Folder(str(shutil.copytree(released, tmp_path / "old", copy_function=shutil.copyfile)))


def test_it_keeps_the_records_and_the_author_key(folder):
    old, new = Dataset.read(folder), support.opened(folder).dataset
    assert (old.version, new.version) == (2, 3)
    assert (new.id, new.counts, new.author_key) == (old.id, old.counts, old.author_key)
    assert new.shards("train") == old.shards("train")
    assert find_faults(folder) == [] and not support.unlisted(folder)


def test_it_applies_a_notice_that_was_due(folder):
    log, ids = Log(folder, Dataset.read(folder)), set(support.ids(folder))
    with log.run() as run:
        bans = run.output.write_table("removed", 0, pa.table({"key": id_keys(["1022"])}))
        log.commit(Commit(format_version=2, operation="add", tag=run.tag, shards=(bans,)), run)
    assert not support.opened(folder).dataset.due
    assert ids - set(support.ids(folder)) == {"1022"}
    assert support.in_records(folder).total() == len(ids) - 1
    assert find_faults(folder) == [] and not support.unlisted(folder)


@pytest.mark.parametrize("stride", [41, pytest.param(5, marks=pytest.mark.extended)])
def test_it_can_be_killed_at_any_step(folder, tmp_path, stride):
    ids, copy = support.ids(folder), Folder(str(tmp_path / "copy"))
    with support.Interruptions().installed() as interruptions:
        for step in range(1, 10_000, stride):
            shutil.rmtree(copy.path, ignore_errors=True)
            shutil.copytree(folder.path, copy.path)
            was_killed = interruptions.run(lambda: support.opened(copy), kill_at=step)
            assert support.opened(copy).dataset.version == 3
            assert sorted(row["id"] for row in support.seen_in(copy)) == ids
            assert find_faults(copy) == [] and not support.unlisted(copy)
            if not was_killed:
                break
