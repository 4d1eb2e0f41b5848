"""`read` gives exactly the committed posts, and a follower each of them once."""

import random
import shutil

import pytest

from beam_pipelines.core.dataset import compaction, post_files
from beam_pipelines.core.dataset.removal import remove
from beam_pipelines.dataset import ReadOptions, read
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.dataset import support
from tests.conftest import ROOT


def ids_after(folder, commit=None):
    posts = read(ReadOptions(data=folder.path, after_commit=commit))
    return sorted(posts.table["id"].to_pylist()), posts.commit


def test_a_follower_sees_each_post_once_whatever_is_rebuilt(folder, impatient):
    chance = random.Random(0)
    support.start(folder, range(10))
    writer = support.opened(folder)
    seen, commit = ids_after(folder)
    for first in range(10, 50, 5):
        support.stream(writer, range(first, first + 5))
        if chance.random() < 0.6:
            compaction.compact(writer)
        if chance.random() < 0.4:
            remove.remove(writer, [chance.choice(seen)], [])
        if chance.random() < 0.6:
            new, commit = ids_after(folder, commit)
            seen += new
    seen += ids_after(folder, commit)[0]
    assert sorted(seen) == sorted(support.post(number).id for number in range(50))
    assert ids_after(folder) == (support.ids(folder), writer.dataset.commit)


def test_nothing_new_is_an_empty_table_and_reads_no_file(folder, monkeypatch):
    support.start(folder, range(10))
    whole = read(ReadOptions(data=folder.path))
    monkeypatch.delattr(post_files, "read_parquet")
    nothing = read(ReadOptions(data=folder.path, after_commit=whole.commit))
    assert (len(nothing.table), nothing.table.schema) == (0, whole.table.schema)
    with pytest.raises(UserError, match="has no commit 1: its latest is 0"):
        ids_after(folder, 1)


@pytest.mark.parametrize(("moment", "posts"), [("commit+0", 10), ("commit+1", 15)])
def test_a_killed_writers_posts_are_read_if_and_only_if_committed(folder, moment, posts):
    support.start(folder, range(10))
    writer = support.opened(folder)
    with support.Interruptions().installed() as interruptions:
        interruptions.run(lambda: support.stream(writer, range(10, 15)), kill_at=moment)
    assert len(ids_after(folder)[0]) == posts


def test_a_compaction_during_the_read_changes_nothing(folder, monkeypatch):
    writer = support.empty(folder)
    support.stream(writer, range(10), range(10, 20), range(20, 30))

    def after_compaction(*arguments):
        monkeypatch.undo()
        compaction.compact(writer)
        return post_files.read_parquet(*arguments)

    monkeypatch.setattr(post_files, "read_parquet", after_compaction)
    assert ids_after(folder, 2) == ([support.post(n).id for n in range(20, 30)], 4)


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_migration_makes_no_post_new(folder, release):
    released = ROOT / "tests" / "released" / release / "dataset"
    shutil.copytree(released, folder.path, copy_function=shutil.copyfile)
    ids, commit = ids_after(folder)
    assert ids == support.ids(folder)
    support.stream(support.opened(folder), [1])
    assert ids_after(folder, commit)[0] == [support.post(1).id]
