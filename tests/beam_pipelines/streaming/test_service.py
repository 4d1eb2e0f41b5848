"""The local service and its dataset."""

import json
import shutil
import threading
import time
from collections import Counter

import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dedup import index as index_module
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from beam_pipelines.prepare import PrepareOptions, prepare
from beam_pipelines.stream import stream
from tests.beam_pipelines.streaming import support
from tests.beam_pipelines.streaming.support import (
    dropped,
    get,
    kept,
    lines,
    post,
    variant,
    wait_for,
)


def test_day_two_repeats_day_one(site):
    site.put("day1.jsonl", lines(1, 2, ("copy", post(1))))
    site.serve(3)
    site.put("day2.jsonl", lines(("rt", f"RT @ada: {post(1)}"), ("near", variant(post(2))), 3))
    site.serve(6)
    assert kept(site.output) == ["1", "2", "3"]
    assert dropped(site.output) == {
        "copy": ("duplicate", "1"),
        "rt": ("duplicate", "1"),
        "near": ("near_duplicate", "2"),
    }


def test_records_hold_each_kept_post_once(site):
    site.put("a.jsonl", lines(*range(200), ("copy", post(1))))
    site.serve(201, eval_fraction=0.2)
    store = Folder(str(site.output))
    tokenizer = Preprocessing.read(store).tokenizer
    ids = tokenizer.encode([post(number) for number in range(200)])
    assert support.tokens_in_records(site.output, tokenizer.special) == Counter(map(tuple, ids))
    assert 20 < sum(row["split"] == "eval" for row in support.corpus(site.output)) < 60
    assert Dataset.read(store).counts.dropped == {"duplicate": 1}
    assert (site.output / "schema.pbtxt").exists()


@pytest.mark.parametrize("layout", ["pairs", "continuous"])
def test_other_layouts(site, layout):
    site.put("a.jsonl", lines(*range(50)))
    site.serve(50, layout=layout)
    site.put("b.jsonl", lines(1))  # A commit that keeps nothing.
    site.serve(51)
    dataset = Dataset.read(Folder(str(site.output)))
    assert dataset.settings.records.layout == layout
    assert sum(shard.tokens for shard in dataset.shards("train")) > 40 * 14
    assert dataset.counts.kept == 50


@pytest.mark.extended
def test_prepare_and_stream_take_turns(site, tmp_path, preprocessing):
    (tmp_path / "test.jsonl").write_text(lines(("t", post(99))))
    site.put("old.jsonl", lines(1, 2, 3))
    paths = {"input": [site.inbox], "output": site.output}
    prepare(PrepareOptions(**paths, preprocessing=preprocessing, exclude=[tmp_path / "test.jsonl"]))

    site.put("new.jsonl", lines(("a", post(1)), ("b", variant(post(99))), ("c", post(99)), 4))
    site.serve(7, preprocessing=None, horizon_hours=0.0001)
    site.put("later.jsonl", lines(("d", post(4)), 5))
    assert prepare(PrepareOptions(**paths, append=True)).read == 2
    site.put("last.jsonl", lines(("e", variant(post(5))), ("f", variant(post(2)))))
    site.serve(11, horizon_hours=0.0001)

    assert sorted(kept(site.output)) == ["1", "2", "3", "4", "5"]
    assert dropped(site.output) == {
        "a": ("duplicate", "1"),
        "b": ("excluded", "t"),
        "c": ("excluded", "t"),
        "d": ("duplicate", "4"),
        "e": ("near_duplicate", "5"),
        "f": ("near_duplicate", "2"),
    }


def test_posts_are_forgotten_past_the_horizon(site):
    with site.serving(horizon_hours=0.0001) as until:
        site.put("a.jsonl", lines(1, 2))
        until(2)
        time.sleep(0.5)
        site.put("b.jsonl", lines(("a", post(1)), ("b", variant(post(2)))))
        until(4)
    assert kept(site.output) == ["1", "2", "a", "b"]


def test_only_the_newest_posts_are_held_for_near_duplicates(site, monkeypatch):
    monkeypatch.setattr(index_module, "MAX_SCANNED_POSTS", 1)
    for number in (1, 2, 3):
        site.put(f"{number}.jsonl", lines(number))
        site.serve(number)
    site.put("4.jsonl", lines(("a", post(1)), ("b", variant(post(1))), ("c", variant(post(3)))))
    site.serve(6)
    assert dropped(site.output) == {"a": ("duplicate", "1"), "c": ("near_duplicate", "3")}


@pytest.mark.parametrize(("dedup", "left"), [("exact", ["1", "b"]), ("none", ["1", "a", "b"])])
def test_dedup_flag(site, dedup, left):
    site.put("a.jsonl", lines(1))
    site.serve(1, dedup=dedup)
    site.put("b.jsonl", lines(("a", post(1)), ("b", variant(post(1)))))
    site.serve(3)
    assert kept(site.output) == left


@pytest.mark.parametrize("harm", ["removed", "damaged"])
def test_the_index_is_only_a_cache(site, harm):
    site.put("a.jsonl", lines(1))
    site.serve(1)
    (index,) = site.cache.glob("*/index.sqlite")
    index.unlink() if harm == "removed" else index.write_bytes(b"not a database" * 1000)
    site.put("b.jsonl", lines(("again", post(1))))
    site.serve(2)
    assert dropped(site.output) == {"again": ("duplicate", "1")}


def test_the_index_of_a_deleted_dataset_is_not_believed(site):
    site.put("a.jsonl", lines(1))
    site.serve(1)
    shutil.rmtree(site.output)
    site.serve(1)
    assert kept(site.output) == ["1"]


def test_a_second_service_is_refused(site):
    site.put("a.jsonl", lines(1))
    with site.serving() as until:
        until(1)
        with pytest.raises(UserError, match="Another Rondine process"):
            stream(site.options(cache_dir=site.cache / "other"))


def metrics(port):
    samples = (line.split() for line in get(port, "/metrics")[1].splitlines() if line[0] != "#")
    return {name: float(value) for name, value in samples}


def test_a_failing_store_is_retried_and_shows_in_health(site):
    port = support.free_port()
    with site.serving(port=port) as until:
        wait_for((site.output / "manifest.json").exists)
        (site.output / "train").write_text("a file where a folder must go")
        site.put("a.jsonl", lines(*range(20), ("copy", post(1))))
        wait_for(lambda: get(port, "/healthz")[0] == 503)
        assert metrics(port)["rondine_lag_seconds"] > 0
        assert metrics(port)["rondine_read_total"] == 0
        (site.output / "train").unlink()
        until(21)
        wait_for(lambda: metrics(port)["rondine_commits_total"])
        assert get(port, "/healthz") == (200, "ok\n")
        final = metrics(port)
    assert final.pop('rondine_failures_total{part="store"}') >= 1
    assert final == {
        "rondine_read_total": 21,
        "rondine_kept_total": 20,
        'rondine_dropped_total{reason="duplicate"}': 1,
        "rondine_commits_total": 1,
        'rondine_failures_total{part="source"}': 0,
        "rondine_lag_seconds": 0,
    }


def test_a_failing_source_is_retried(site):
    port = support.free_port()
    with site.serving(port=port) as until:
        wait_for((site.output / "manifest.json").exists)
        site.inbox.rmdir()
        wait_for(lambda: "the source failed" in get(port, "/healthz")[1])
        site.inbox.mkdir()
        site.put("a.jsonl", lines(1))
        until(1)
    assert kept(site.output) == ["1"]


def test_stopping_commits_the_batch_in_hand(site):
    port = support.free_port()
    with site.serving(port=port, commit_seconds=3600):
        site.put("a.jsonl", lines(1, 2))
        wait_for((site.output / "manifest.json").exists)
        wait_for(lambda: metrics(port)["rondine_lag_seconds"] > 0)
        assert kept(site.output) == []
    assert kept(site.output) == ["1", "2"]


def test_files_of_a_batch_that_was_not_committed_are_removed(site, monkeypatch):
    def fail_to_commit(folder, name, content, write_new=Folder.write_new):
        if name.startswith("commits/"):
            failed.append(name)
            raise OSError("The store is away.")
        write_new(folder, name, content)

    failed = []
    site.put("a.jsonl", lines(*range(20)))
    with pytest.raises(UserError, match="will be read again"), site.serving():
        wait_for((site.output / "manifest.json").exists)
        site.put("b.jsonl", lines(20))
        wait_for(lambda: support.total_read(site.output) == 21)
        monkeypatch.setattr(Folder, "write_new", fail_to_commit)
        site.put("c.jsonl", lines(21))
        wait_for(lambda: failed)
    assert list(site.output.glob("corpus/.*.pending"))
    monkeypatch.undo()
    site.serve(22)
    assert set(site.output.glob("corpus/*")) == set(support.named_files(site.output, "corpus"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"preprocessing": None}, "--preprocessing is required"),
        ({"input": "no-such-folder"}, "neither a folder nor"),
        ({"input": "wss://"}, "must name a Jetstream server"),
        ({"input": "https://example.org/subscribe"}, "begins with wss://"),
        ({"input": "projects/p/topics/t"}, "is a topic"),
        ({"profile": "alberto"}, "--profile=alberto differs"),
        ({"encoding": "utf-9"}, "--encoding=utf-9 is not known"),
        ({"beam_args": ["--comit_seconds=3"]}, "Did you mean --commit_seconds"),
        ({"beam_args": ["--project=p"]}, "Is --runner missing"),
        ({"beam_args": ["--runner=FlinkRunner"]}, "runs on this machine, or"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(site, flags, message):
    stop = threading.Event()
    stop.set()
    with pytest.raises(UserError, match=message):
        stream(site.options(**flags), stop)
    assert not site.output.exists()


def test_unsuitable_outputs_are_refused(site):
    stop = threading.Event()
    stop.set()
    with pytest.raises(UserError, match="lies in the watched folder"):
        stream(site.options(output=site.inbox / "data"), stop)
    site.output.mkdir()
    (site.output / "schema.pbtxt").write_text("mine")
    with pytest.raises(UserError, match=r"holds schema\.pbtxt"):
        stream(site.options(), stop)
    (site.output / "schema.pbtxt").unlink()
    stream(site.options(max_seq_length=64), stop)
    stored = json.loads((site.output / "manifest.json").read_text())
    assert stored["settings"]["records"]["max_seq_length"] == 64
    with pytest.raises(UserError, match="--max_seq_length=32 differs"):
        stream(site.options(max_seq_length=32), stop)
