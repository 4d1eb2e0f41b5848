"""Folders that the first release wrote must keep working. Never regenerate them.

The dataset is the first 45 sample posts: 30 prepared, 10 appended (one a retweet), 5 streamed.
"""

import shutil
import threading
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.verifying import find_faults
from beam_pipelines.core.preprocessing import may_hold_single_posts
from beam_pipelines.dataset import (
    CompactOptions,
    InfoOptions,
    RemoveOptions,
    VerifyOptions,
    compact,
    info,
    remove,
    verify,
)
from beam_pipelines.prepare import PrepareOptions, prepare
from beam_pipelines.stream import StreamOptions, stream
from tests.beam_pipelines.batch.outputs import Outputs, write_lines
from tests.beam_pipelines.core.dataset import support
from tests.posts import SAMPLE
from trainer.predict import PredictOptions, predict
from trainer.train import TrainOptions, train


@pytest.fixture
def old(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "old"))


def test_the_model_predicts_and_scores_as_it_did_and_trains_on(old):
    (result,) = predict(PredictOptions(model_dir=old / "model", text="Buongiorno a [MASK]!"))
    second = result.masks[0][1]
    assert (second.token, second.probability) == ("##a", pytest.approx(0.056187, abs=1e-5))

    flags = {"data": [old / "dataset"], "model_dir": old / "model", "precision": "float32"}
    assert train(TrainOptions(eval_only=True, **flags)).metrics["loss"] == pytest.approx(4.723262)
    assert train(TrainOptions(num_train_steps=32, train_batch_size=4, **flags)).step == 32

    compact(CompactOptions(data=old / "dataset"))
    assert train(TrainOptions(num_train_steps=33, train_batch_size=4, **flags)).step == 33


def test_an_append_knows_every_post_of_the_dataset(old):
    posts = write_lines(old / "posts.txt", SAMPLE[:47])
    counts = prepare(PrepareOptions(input=[posts], output=old / "dataset", append=True))
    assert (counts.kept, counts.dropped) == (2, {"duplicate": 45})


def test_a_stream_goes_on_from_the_dataset(old):
    (old / "inbox").mkdir()
    write_lines(old / "inbox" / "posts.txt", SAMPLE[:47])
    paths = {"input": old / "inbox", "output": old / "dataset", "cache_dir": old / "cache"}
    # The horizon reaches back to when the five were streamed.
    options = StreamOptions(**paths, commit_seconds=1, settle_seconds=0, horizon_hours=1_000_000)
    stop, deadline = threading.Event(), time.monotonic() + 60

    def stop_after_a_commit():
        while (
            Dataset.read(Folder.at(f"{old}/dataset")).counts.read < 45 + 47
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        stop.set()

    threading.Thread(target=stop_after_a_commit, daemon=True).start()
    stream(options, stop)
    assert len(Outputs(old / "dataset").corpus) == 44 + 2


def test_the_dataset_verifies_compacts_and_loses_a_post_by_its_id(old):
    data = {"data": old / "dataset"}
    before, counts = Outputs(old / "dataset"), info(InfoOptions(**data))["counts"]
    rows, records = before.corpus, sorted(before.posts("train") + before.posts("eval"))
    assert verify(VerifyOptions(**data)) == [] and counts["kept"] == 44

    compact(CompactOptions(**data))
    after = Outputs(old / "dataset")
    assert info(InfoOptions(**data))["counts"] == counts
    assert sorted(after.posts("train") + after.posts("eval")) == records
    assert len(after.paths("train")) == 1 and not after.unlisted()
    table = pq.read_table(old / "dataset/corpus")
    assert table["author"].null_count == 44
    assert sorted(table.select(["id", "text", "split"]).to_pylist(), key=str) == sorted(
        rows, key=str
    )

    remove(RemoveOptions(**data, ids=write_lines(old / "ids.txt", [rows[0]["id"]])))
    assert Outputs(old / "dataset").texts == sorted(row["text"] for row in rows[1:])
    assert verify(VerifyOptions(**data)) == []
    assert may_hold_single_posts(Folder(str(old / "dataset")))  # So the command says that.
    flags = {"data": [old / "dataset"], "model_dir": old / "model", "precision": "float32"}
    assert train(TrainOptions(num_train_steps=32, train_batch_size=4, **flags)).step == 32


def test_a_gap_in_its_log_is_named(old):
    next(old.glob("dataset/commits/000000001_*")).unlink()
    (fault,) = verify(VerifyOptions(data=old / "dataset"))
    assert "commits/000000001_" in fault and "missing commit" in fault


@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.extended)])
def test_a_migration_can_be_killed_at_any_step(old, stride):
    texts, folder = Outputs(old / "dataset").texts, Folder(str(old / "copy"))
    with support.Interruptions().installed() as interruptions:
        for step in range(1, 10_000, stride):
            shutil.rmtree(folder.path, ignore_errors=True)
            shutil.copytree(old / "dataset", folder.path)
            was_killed = interruptions.run(lambda: support.opened(folder), kill_at=step)
            assert find_faults(folder) == []
            assert not support.opened(folder).dataset.legacy_log
            assert Outputs(folder.path).texts == texts and not support.unlisted(folder)
            if not was_killed:
                break
    assert step > 50
