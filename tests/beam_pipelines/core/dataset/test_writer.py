"""Racing writers, overwriting and compacting, one case at a time."""

import contextlib
import errno
import itertools
import os
import shutil
from collections import Counter
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset import compaction, rebuilding
from beam_pipelines.core.dataset.appending import Appender
from beam_pipelines.core.dataset.dataset import Dataset, ReplacedError
from beam_pipelines.core.dataset.log import Conflict, new_tag
from beam_pipelines.core.dataset.verifying import find_faults
from beam_pipelines.core.dedup import fingerprint
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.dataset import support
from tests.beam_pipelines.core.dataset.support import block, overtaken, post, text


def test_the_loser_of_a_race_drops_what_the_winner_added(folder, monkeypatch):
    writer = support.empty(folder)
    near = post(2, id="near", text=f"{text(2)} ancora")
    with overtaken(monkeypatch, lambda: support.stream(support.opened(folder), [1, 2])):
        (counts,) = support.stream(writer, [post(1, id="copy"), near, 3])
    assert (counts.kept, counts.dropped) == (1, {"duplicate": 1, "near_duplicate": 1})
    assert support.in_records(folder) == Counter(map(text, (1, 2, 3)))
    assert {each["id"]: each["duplicate_of"] for each in support.rejects(folder)} == {
        "copy": "id-1-x",
        "near": "id-2-x",
    }
    assert not support.unlisted(folder)


def test_two_writers_do_not_both_add_one_input(folder, monkeypatch):
    def add(path):
        appender = Appender(support.opened(folder), ":memory:")
        appender.add(new_tag(), block([1]), [{"path": path, "content": "the same"}])

    support.empty(folder, dedup="none")
    with overtaken(monkeypatch, lambda: add("a")), pytest.raises(Conflict, match="just added b"):
        add("b")
    assert support.ids(folder) == ["id-1-x"]
    assert not support.unlisted(folder)


def test_a_commit_whose_answer_was_lost_is_not_made_twice(folder, monkeypatch):
    appender, tag = Appender(support.empty(folder, dedup="none"), ":memory:"), new_tag()

    def write_and_fail(folder, name, content, write_new=Folder.write_new):
        write_new(folder, name, content)
        if name.startswith("commits/"):
            raise TimeoutError

    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(Folder, "write_new", write_and_fail)
        appender.add(tag, block([1]))
    assert appender.add(tag, block([1])).kept == 1
    assert (support.ids(folder), find_faults(folder)) == (["id-1-x"], [])


def test_a_dataset_moved_in_at_the_last_moment_gets_no_commit(folder, monkeypatch):
    def swap():
        os.rename(folder.path, f"{folder.path}-away")
        support.start(folder, range(10, 20), variant=1)

    writer = support.empty(folder)
    support.stream(writer, [1], [2])
    with overtaken(monkeypatch, swap), pytest.raises(UserError):
        support.stream(writer, [3])
    assert (len(support.ids(folder)), find_faults(folder)) == (10, [])
    with pytest.raises(ReplacedError, match="replaced or moved away"):
        support.stream(writer, [4])


def test_a_streamed_retweet_falls_on_the_side_of_its_original(folder):
    support.start(folder, range(40), dedup="none")
    retweets = [post(n, id=f"again-{n}", text=f"RT @ada: {text(n)}") for n in range(40)]
    support.stream(support.opened(folder), retweets)
    sides = {(row["id"].split("-")[1], row["split"]) for row in support.corpus(folder)}
    assert len(sides) == 40 and {split for _, split in sides} == {"train", "eval"}


def test_an_overwrite_that_fills_the_disk_leaves_the_old_dataset_or_the_new(folder, monkeypatch):
    support.start(folder, range(10))
    support.stream(support.opened(folder), [10])
    old, new = Counter(map(text, range(11))), Counter(map(text, range(20, 30)))
    for room in itertools.count():
        writes, create = itertools.count(), Folder.create

        def create_while_there_is_room(*arguments, room=room, writes=writes, **options):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return create(*arguments, **options)  # noqa: B023

        with monkeypatch.context() as patch, contextlib.suppress(OSError):
            patch.setattr(Folder, "create", create_while_there_is_room)
            support.start(folder, range(20, 30), variant=1, overwrite=True)
        assert find_faults(folder) == []
        if support.in_records(folder) != old:
            break
    assert room > 10 and support.in_records(folder) == new
    support.opened(folder)
    assert not support.unlisted(folder) and not folder.names("commits")


def test_a_file_that_one_overwrite_is_about_to_delete_is_not_installed_by_another(
    folder, monkeypatch
):
    support.start(folder, range(10))
    plain = replace(
        support.preprocessing(), settings=NormalizerSettings("light"), lexicon=Lexicon()
    )
    delete, refusals = Folder.delete_with_drafts, []

    def after_rival(place, names):
        if any(name.startswith("preprocessing/") for name in names):
            patch.undo()
            with pytest.raises(UserError, match="in this run's way") as refusal:
                support.start(folder, range(30, 40), overwrite=True)
            refusals.append(refusal)
        delete(place, names)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "delete_with_drafts", after_rival)
        patch.setattr(support, "preprocessing", lambda variant: plain)
        support.start(folder, range(20, 30), overwrite=True)
    assert refusals and find_faults(folder) == [] and not support.unlisted(folder)


def test_an_overwrite_does_not_reach_through_a_link(folder, tmp_path):
    support.start(folder, range(10))
    shutil.move(folder.join("preprocessing"), tmp_path / "shared")
    os.symlink(tmp_path / "shared", folder.join("preprocessing"))
    with pytest.raises(UserError, match="preprocessing is a link"):
        support.start(folder, range(20, 30), variant=1, overwrite=True)
    assert (support.in_records(folder), find_faults(folder)) == (Counter(map(text, range(10))), [])


def test_a_dataset_with_a_gap_in_its_log_can_be_overwritten(folder):
    support.stream(support.empty(folder), [1], [2])
    folder.delete(["commits/000000001.json"])
    support.start(folder, range(20, 30), overwrite=True)
    # The lost commit's files cannot be proved to be the dataset's, so they are only named.
    assert len(support.ids(folder)) == 10
    assert {fault.partition(" is a stray")[0] for fault in find_faults(folder)} == {
        folder.join(name) for name in support.unlisted(folder)
    }


COMMITS = int(os.environ.get("RONDINE_COMMITS", 30))


def test_many_commits_compact_to_a_few_shards(folder):
    """RONDINE_COMMITS=5000 is the full size."""
    support.start(folder, range(10**6, 10**6 + 10))
    batches = ([2 * n, 2 * n + 1, post(2 * n, id=f"copy-{n}")] for n in range(COMMITS))
    support.stream(writer := support.opened(folder), *batches)
    before, rows, rejects = writer.dataset, support.corpus(folder), support.rejects(folder)
    compaction.compact(writer)

    after = Dataset.read(folder)
    assert len(before.shards("corpus")) > COMMITS
    assert len(after.shards("train")) == 2 and len(after.paths) < 30
    assert (after.counts, after.rows_added) == (before.counts, before.rows_added)
    assert after.counts.dropped == {"duplicate": COMMITS}
    by_id = lambda rows: {row["id"]: row | {"added_in": None} for row in rows}  # noqa: E731
    assert by_id(pq.read_table(folder.join("corpus")).to_pylist()) == by_id(rows)
    assert support.rejects(folder) == rejects
    for split in ("train", "eval"):
        texts = Counter(row["text"] for row in rows if row["split"] == split)
        assert support.in_records(folder, [split]) == texts
    assert f"{after.counts.kept:,} of {after.counts.read:,}" in folder.read("report.html").decode()
    assert {name for name in support.unlisted(folder) if "checkpoints" not in name} == set()
    assert find_faults(folder) == []
    compaction.compact(writer)
    assert writer.dataset.commit == after.commit
    assert support.stream(writer, [0])[0].dropped == {"duplicate": 1}


def test_a_rebuild_of_several_shards_keeps_every_post(folder, monkeypatch):
    monkeypatch.setattr(rebuilding, "CHARACTERS_IN_A_SHARD", 300)
    monkeypatch.setattr(rebuilding, "_SHARDS_MIXED_TOGETHER", 3)
    writer = support.empty(folder)
    support.stream(writer, *(range(first, first + 10) for first in range(0, 80, 10)))
    compaction.compact(writer)
    assert len(writer.dataset.increments) == 1 and len(writer.dataset.shards("train")) > 6
    assert support.in_records(folder) == Counter(map(text, range(80)))
    assert (support.unlisted(folder), find_faults(folder)) == (set(), [])


def test_compacted_running_text_keeps_its_held_out_parts(folder):
    def tokens(kind):
        return sum(shard.tokens for shard in writer.dataset.shards(kind))

    writer = support.empty(folder, layout="continuous")
    support.stream(writer, [post(1, text=text(1, 100))], [post(2, text=text(2, 100))])
    before = tokens("train"), tokens("eval")
    compaction.compact(writer)
    assert len(writer.dataset.increments) == 1
    assert (tokens("train"), tokens("eval")) == before and all(before)


def test_fingerprints_of_an_older_rule_are_made_again(folder, monkeypatch):
    before = support.start(folder, range(10))
    monkeypatch.setattr(fingerprint, "RULE_VERSION", fingerprint.RULE_VERSION + 1)
    after = support.opened(folder).dataset
    assert [each.copy_rule for each in after.increments] == [fingerprint.RULE_VERSION]
    assert after.shards("fingerprints") != before.shards("fingerprints")
    assert after.shards("train") == before.shards("train")
