"""The local service beside other writers, and the removals that it carries out by itself."""

import json
import shutil
import signal
import threading

import pytest

from beam_pipelines import dataset as commands
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.appending import Appender
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import Conflict, Log, new_tag
from beam_pipelines.core.dataset.runs import Run
from beam_pipelines.core.dataset.writer import Writer
from beam_pipelines.core.dedup.index import FingerprintIndex
from beam_pipelines.core.reading.posts import Post
from beam_pipelines.core.reading.raw_blocks import to_blocks
from beam_pipelines.errors import UserError
from beam_pipelines.prepare import PrepareOptions, prepare
from beam_pipelines.stream import stream
from beam_pipelines.streaming import service
from beam_pipelines.streaming.housekeeping import HousekeepingProcess
from tests.beam_pipelines.streaming import support
from tests.beam_pipelines.streaming.support import (
    SKEET_ID,
    Site,
    files_holding,
    kept,
    lines,
    post,
    skeet,
    wait_for,
)

GONE = "9000000000000000001"
NOTICE = json.dumps({"delete": {"status": {"id_str": GONE, "user_id_str": "77"}}}) + "\n"


def read(output):
    return Dataset.read(Folder(str(output)))


def block(number):
    return next(to_blocks([("posts", Post(1, str(number), post(number)))]))


def before_next_commit(monkeypatch, interfere):
    def try_commit(log, *arguments, real=Log.try_commit):
        monkeypatch.setattr(Log, "try_commit", real)
        interfere()
        return real(log, *arguments)

    monkeypatch.setattr(Log, "try_commit", try_commit)


@pytest.mark.parametrize("then", ["posts come", "nothing comes"])
def test_it_stops_when_another_dataset_takes_the_folder(site, preprocessing, monkeypatch, then):
    monkeypatch.setattr(service, "_IDLE_SECONDS", 0.05 if then == "nothing comes" else 3600)
    other = Site(site.inbox.parent / "other", preprocessing)
    other.put("a.jsonl", lines(7))
    other.serve(1, max_seq_length=64)
    site.put("a.jsonl", lines(1))
    with pytest.raises(UserError, match="replaced or moved away"), site.serving() as until:
        until(1)
        wait_for(lambda: not (site.output / "_work").exists())
        site.output.rename(site.output.with_name("moved"))
        shutil.copytree(other.output, site.output, dirs_exist_ok=True)
        if then == "posts come":
            site.put("b.jsonl", lines(2))
        until(2)
    assert (kept(site.output), kept(site.output.with_name("moved"))) == (["7"], ["1"])
    assert not commands.verify(commands.VerifyOptions(data=site.output))


def test_a_cancelled_batch_is_read_again(site, monkeypatch, capsys):
    def cancel():
        Log(Folder(str(site.output)), read(site.output)).sweep(cancel_if=lambda run: True)

    site.put("a.jsonl", lines(1))
    with site.serving(dedup="none") as until:
        until(1)
        before_next_commit(monkeypatch, cancel)
        site.put("b.jsonl", lines(2, 3))
        until(3)
    assert kept(site.output) == ["1", "2", "3"]
    assert "cancelled this write" in capsys.readouterr().err


@pytest.mark.extended
def test_two_services_on_one_folder_double_nothing(site, bucket):
    flags = {"output": bucket, "dedup": "none"}
    site.put("0.jsonl", lines(0))
    with site.serving(**flags) as until:
        until(1)
        with site.serving(**flags, cache_dir=site.cache / "second"):
            for number in (1, 2, 3):
                site.put(f"{number}.jsonl", lines(number))
                until(number + 1)
    assert kept(bucket) == ["0", "1", "2", "3"]


@pytest.mark.parametrize("moment", ["before it writes", "just before its commit"])
def test_two_services_cannot_both_commit_a_message(site, monkeypatch, moment):
    support.start(site, dedup="none")
    first, second = (Appender(Writer.open(read(site.output)), ":memory:") for _ in range(2))

    def overtake():
        first.add(new_tag(), block(1), receipts=["1 a", "1 b"])

    overtake() if moment == "before it writes" else before_next_commit(monkeypatch, overtake)
    with pytest.raises(Conflict, match="some of these messages"):
        second.add(new_tag(), block(1), receipts=["1 b", "1 c"])
    second.add(new_tag(), block(2), receipts=["1 c"])
    assert kept(site.output) == ["1", "2"]


def test_it_goes_on_beside_compact_and_remove(site, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "_IDLE_SECONDS", 0.05)
    (tmp_path / "ids.txt").write_text(GONE)
    with site.serving() as until:
        site.put("a.jsonl", lines(1, (GONE, post(2))))
        until(2)
        site.put("b.jsonl", lines(3))
        commands.compact(commands.CompactOptions(data=site.output))
        until(3)
        commands.remove(commands.RemoveOptions(data=site.output, ids=tmp_path / "ids.txt"))
        wait_for(lambda: not files_holding(GONE, site.cache), 20)
        site.put("c.jsonl", lines(4, ("copy", post(1)), ("again", post(2))))
        until(6)
    assert sorted(kept(site.output)) == ["1", "3", "4"]
    assert not commands.verify(commands.VerifyOptions(data=site.output))


@pytest.mark.extended
def test_it_goes_on_beside_an_append(site, tmp_path):
    (tmp_path / "more.jsonl").write_text(lines(2, ("a", post(1))))
    with site.serving() as until:
        site.put("a.jsonl", lines(1))
        until(1)
        prepare(PrepareOptions(input=[tmp_path / "more.jsonl"], output=site.output, append=True))
        shutil.copy(tmp_path / "more.jsonl", site.inbox)
        site.put("b.jsonl", lines(3, ("b", post(2))))
        wait_for(lambda: "3" in kept(site.output))
    assert kept(site.output) == ["1", "2", "3"]
    assert support.dropped(site.output) == {"a": ("duplicate", "1"), "b": ("duplicate", "2")}
    assert support.total_read(site.output) == 5


def test_its_own_commits_are_no_conflict(site, capsys):
    with site.serving() as until:
        for count in (1, 2, 3):
            site.put("a.jsonl", lines(*range(count)))
            until(count)
    assert "Another process" not in capsys.readouterr().err


@pytest.mark.extended
def test_notices_are_applied_while_it_is_idle(site, monkeypatch):
    monkeypatch.setattr(service, "_HOUSEKEEPING_SECONDS", 1)
    site.put("a.jsonl", lines(1, (GONE, post(2))) + NOTICE)
    with site.serving() as until:
        until(3)
        wait_for(lambda: not read(site.output).due)
        wait_for(lambda: not files_holding(GONE, site.cache), 20)
        assert kept(site.output) == ["1"]


def test_notices_are_applied_at_the_start_and_the_report_is_renewed(site, monkeypatch):
    site.put("a.jsonl", lines(*range(136), (GONE, post(200))) + NOTICE)
    with monkeypatch.context() as as_if_killed:
        as_if_killed.setattr(service._Service, "_housekeep", lambda self: None)
        site.serve(138)
    assert GONE in kept(site.output)
    with site.serving() as until:
        wait_for(lambda: not read(site.output).due)
        assert not files_holding(GONE, site.output)
        site.put("b.jsonl", lines(*range(300, 1400)))
        until(1238)
    assert "1,238" in (site.output / "report.html").read_text()


def test_an_edit_is_applied_at_once(site):
    site.put("a.jsonl", skeet(f"{post(1)} zzsegreto"))
    with site.serving() as until:
        until(1)
        site.put("b.jsonl", skeet(post(1), edited_at=9))
        until(2)
        wait_for(lambda: not read(site.output).due)
        assert kept(site.output) == [SKEET_ID]
    assert not files_holding("zzsegreto", site.output, site.cache)


def test_posts_are_committed_while_deletions_are_applied(site, monkeypatch):
    children, begin = [], HousekeepingProcess.__init__

    def begin_and_stall(process, writer):
        begin(process, writer)
        process._child.send_signal(signal.SIGSTOP)
        children.append(process._child)

    monkeypatch.setattr(HousekeepingProcess, "__init__", begin_and_stall)
    monkeypatch.setattr(service, "_HOUSEKEEPING_SECONDS", 1)
    site.put("a.jsonl", lines(1, (GONE, post(2))) + NOTICE)
    with site.serving() as until:
        try:
            until(3)
            wait_for(lambda: children)
            site.put("b.jsonl", lines(3))
            until(4)
            assert read(site.output).due
        finally:
            monkeypatch.setattr(HousekeepingProcess, "__init__", begin)
            for child in children:
                child.send_signal(signal.SIGCONT)
    assert kept(site.output) == ["1", "3"]


def test_it_stops_without_the_deletions_or_the_report_that_take_too_long(site, monkeypatch, capsys):
    begin = HousekeepingProcess.__init__

    def begin_and_stall(process, writer):
        begin(process, writer)
        process._child.send_signal(signal.SIGSTOP)
        Run(writer.log.folder, new_tag()).claim()  # As the child would have by now.

    site.put("a.jsonl", lines(1, (GONE, post(2))) + NOTICE)
    with monkeypatch.context() as slow:
        slow.setattr(HousekeepingProcess, "__init__", begin_and_stall)
        slow.setattr(service, "_SECONDS_TO_STOP", 0.2)
        site.serve(3)
    assert "Some deletions are still due" in capsys.readouterr().err
    assert not (site.output / "_work").exists()
    assert not commands.verify(commands.VerifyOptions(data=site.output))
    commands.compact(commands.CompactOptions(data=site.output))
    assert kept(site.output) == ["1"]

    site.put("b.jsonl", lines(3))
    monkeypatch.setattr(HousekeepingProcess, "__init__", begin_and_stall)
    monkeypatch.setattr(service, "_SECONDS_TO_STOP", 0.2)
    monkeypatch.setattr(service, "_INCREMENTS_IN_A_QUICK_REPORT", 0)
    report = (site.output / "report.html").read_bytes()
    site.serve(4)
    assert (site.output / "report.html").read_bytes() == report


def test_it_stops_in_the_middle_of_indexing(site, monkeypatch):
    for number in (1, 2, 3):
        site.put(f"{number}.jsonl", lines(number))
        site.serve(number)
    shutil.rmtree(site.cache)
    indexed, add_posts, stop = [], FingerprintIndex.add_posts, threading.Event()

    def add_and_stop(*arguments):
        indexed.append(add_posts(*arguments))
        stop.set()

    with monkeypatch.context() as slow:
        slow.setattr(FingerprintIndex, "add_posts", add_and_stop)
        slow.setattr(service, "_SECONDS_TO_STOP", -1)
        stream(site.options(), stop)
    assert len(indexed) == 1
    site.put("copy.jsonl", lines(("copy", post(3))))
    site.serve(4)
    assert kept(site.output) == ["1", "2", "3"]
