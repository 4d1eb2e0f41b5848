"""Commits that replace single files of an increment, and runs that are cancelled."""

import errno
import os
from dataclasses import replace
from unittest import mock

import pytest

from beam_pipelines.core.dataset import compaction, log, post_files
from beam_pipelines.core.dataset.commits import Amendment, Commit, Counts
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import Conflict
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dataset.verifying import find_faults
from tests.beam_pipelines.core.dataset import support


def amend(writer, shard, rows=None):
    """Replaces a corpus file of the first increment by one with only its first rows."""
    table = post_files.read_parquet(writer.log.folder, shard)[:rows]
    change = len(table) - shard.rows
    with writer.log.run() as run:
        amendment = Amendment(
            increment=writer.dataset.increments[0].number,
            removes=(shard.path,),
            shards=tuple(run.output.write_corpus(0, table)),
            counts=Counts(read=change, kept=change),
        )
        writer.log.commit(Commit(operation="rebuild", tag=run.tag, amendments=(amendment,)), run)


@pytest.fixture
def writer(folder):
    writer = support.empty(folder)
    support.stream(writer, range(30), range(30, 40))
    return writer


def test_an_amendment_replaces_one_file_and_lists_no_other(writer, folder, monkeypatch):
    monkeypatch.setattr(log, "COMMITS_BETWEEN_CHECKPOINTS", 3)
    before = writer.dataset
    shard = before.shards("corpus")[0]
    amend(writer, shard, rows=1)

    after = Dataset.read(folder)
    assert after == Dataset.read(folder, faults=[])  # The checkpoint and the commits agree.
    assert before.paths - after.paths == {shard.path} and len(after.paths - before.paths) == 1
    assert [each.number for each in after.increments] == [1, 2]
    assert after.counts.kept == 41 - shard.rows == len(support.seen_in(folder))
    assert (after.rebuilt_at, after.rows_added) == (3, before.rows_added)
    assert folder.read("commits/000000003.json").count(b'"path"') == 1
    assert find_faults(folder) == [] and not folder.exists(shard.path)


def test_amendments_conflict_only_over_the_same_file(writer, folder):
    first, second = writer.dataset.increments[0].of_kind("corpus")
    rival = support.opened(folder)
    with pytest.MonkeyPatch.context() as patch:
        with support.overtaken(patch, lambda: amend(rival, first)):
            amend(writer, second)
        shard = writer.dataset.shards("corpus")[0]
        with support.overtaken(patch, lambda: amend(rival, shard)), pytest.raises(Conflict):
            amend(writer, shard)
    assert len(support.seen_in(folder)) == 40
    assert find_faults(folder) == [] and not support.unlisted(folder)


def test_a_compaction_does_not_undo_an_amendment_that_overtook_it(writer, folder, monkeypatch):
    shard = writer.dataset.shards("corpus")[0]
    with support.overtaken(monkeypatch, lambda: amend(support.opened(folder), shard, rows=1)):
        compaction.compact(writer)
    assert len(writer.dataset.increments) == 1
    assert len(support.seen_in(folder)) == 41 - shard.rows
    assert find_faults(folder) == [] and not support.unlisted(folder)


def test_what_a_cancelled_run_writes_before_its_kill_is_deleted(writer, folder):
    run = Run(folder, log.new_tag())
    run.claim()
    writer.log.sweep(cancel_if=lambda run: True)
    run.output.write_corpus(0, post_files.read_parquet(folder, writer.dataset.shards("corpus")[0]))
    run.output.write_rejects(0, [{"text": "late"}])
    run.work.write("report.html", b"late")
    assert len(find_faults(folder)) == 2
    support.opened(folder)
    assert find_faults(folder) == [] and not support.unlisted(folder)


def test_a_start_cannot_withdraw_a_file_outside_the_folder():
    with pytest.raises(ValueError, match="leads out"):
        replace(Commit(operation="start", tag=""), withdraws=("corpus/../../thesis.tex",))


def test_a_dataset_is_written_on_a_disk_without_hard_links(folder, monkeypatch):
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.ENOSYS, "Not implemented")))
    support.start(folder, range(10))
    with support.overtaken(monkeypatch, lambda: support.stream(support.opened(folder), [10])):
        support.stream(support.opened(folder), [11])
    assert len(support.seen_in(folder)) == 12 and not support.unlisted(folder)
