"""Runs on datasets that the real writer appends to, compacts, removes from and replaces."""

import itertools
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.compaction import compact
from beam_pipelines.core.dataset.increment_files import IncrementWriter
from beam_pipelines.core.dataset.removal.remove import remove
from beam_pipelines.core.dataset.writer import Writer, make_add_commit
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.posts import Post
from beam_pipelines.core.reading.raw_blocks import to_blocks
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.settings import Settings
from beam_pipelines.errors import UserError
from tests.trainer import toys
from trainer.model_folder.checkpoints import DataVersion, State
from trainer.model_folder.folder import ModelFolder
from trainer.training.data import following
from trainer.training.data.corpus import open_corpus
from trainer.training.reporting import ChiefReporter
from trainer.training.start import Start

COMMITS = int(os.environ.get("RONDINE_COMMITS", 40))  # 5000 is the full size.
PREPROCESSING = Preprocessing.plain(toys.TOKENIZER)


def new_dataset(path, commits=2):
    records = RecordSettings(max_seq_length=32, max_predictions_per_seq=5)
    settings = Settings(records, "none", 0.2)
    writer = Writer.create_empty(Folder.at(str(path)), PREPROCESSING, settings)
    add(writer, commits)
    return writer


def add(writer, commits=1):
    for number in range(writer.dataset.commit, writer.dataset.commit + commits):
        posts = [Post(n, f"{number}-{n}", x) for n, x in enumerate(toys.posts(20, number), 1)]
        block = writer.cleaner.clean(next(to_blocks(("posts", post) for post in posts)))
        with writer.log.run() as run:
            files = IncrementWriter(writer.cleaner, run.output)
            written = files.write_single_block(block, writer.cleaner.fingerprints(block))
            writer.add(run, make_add_commit(run, written), writer.dataset)


def train_rows(writer):
    return sum(shard.rows for shard in writer.dataset.shards("train"))


def last_state(model):
    return ModelFolder.at(str(model)).checkpoint_to_resume().state


@pytest.fixture
def run(flags, tmp_path, monkeypatch):
    """Trains tmp_path/model on tmp_path/data. `events` happen after so many calls to the device."""
    monkeypatch.setattr(following, "_SECONDS_BETWEEN_POLLS", 0)
    monkeypatch.setattr(following, "_LONGEST_PAUSE_SECONDS", 0)

    def train(events=(), **changes):
        calls = itertools.count(1)
        monkeypatch.setattr(
            ChiefReporter, "advance", lambda *_: dict(events).get(next(calls), int)()
        )
        own = {"data": str(tmp_path / "data"), "num_train_steps": 60, "prefetch_buffer": 1}
        return toys.train(tmp_path / "model", **flags | own | changes)

    return train


@pytest.mark.extended
def test_a_follower_goes_on_across_a_compaction_and_counts_only_new_rows(run, tmp_path, capsys):
    writer = new_dataset(tmp_path / "data")
    first = train_rows(writer)
    events = {3: lambda: add(writer, COMMITS), 15: lambda: compact(writer), 33: lambda: add(writer)}
    assert run(events, follow=True).step == 60

    printed = capsys.readouterr().err.replace(",", "")
    taken = list(map(int, re.findall(r"took in (\d+) new rows", printed)))
    assert len(taken) == 2 and first + sum(taken) == writer.dataset.rows_added
    assert "step 15: the dataset was compacted or had posts removed; going on with" in printed
    assert f"of {train_rows(writer)} in all" in printed
    assert len(writer.dataset.shards("train")) == 2
    version = DataVersion(str(tmp_path / "data"), writer.dataset.id, writer.dataset.commit)
    assert last_state(tmp_path / "model").data == (version,)


@pytest.mark.extended
def test_any_run_goes_on_after_a_removal_and_resumes_after_a_compaction(run, tmp_path, capsys):
    writer = new_dataset(tmp_path / "data", 3)
    older = shutil.copytree(tmp_path / "data", tmp_path / "older")
    ids = [f"0-{n}" for n in range(1, 11)]
    assert run({2: lambda: remove(writer, ids, [])}, steps_per_call=5).step == 60
    assert f"had posts removed; going on with {train_rows(writer)} rows" in capsys.readouterr().err

    add(writer)
    compact(writer)
    with pytest.raises(UserError, match=r"older ends at commit 3, but .* up to commit"):
        run(data=str(older), num_train_steps=61)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert run(data=str(moved), num_train_steps=61).step == 61


@pytest.mark.parametrize("follow", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_a_run_whose_dataset_is_replaced_saves_and_says_why(run, tmp_path, follow):
    writer = new_dataset(tmp_path / "data")

    def overwrite():
        with writer.log.run() as files:
            block = writer.cleaner.clean(next(to_blocks([("posts", Post(1, "a", "pane gol"))])))
            records = IncrementWriter(writer.cleaner, files.output, eval_below=0)
            written = records.write_single_block(block, writer.cleaner.fingerprints(block))
            writer.start(files, make_add_commit(files, written), PREPROCESSING)

    with pytest.raises(UserError, match=r"^[^\n]*has been replaced.*saved at step (\d+)") as stop:
        run({7: overwrite}, follow=follow)
    step = last_state(tmp_path / "model").step
    assert step >= 7 and str(stop.value).endswith(f"step {step}.")
    with pytest.raises(UserError, match=r"trained on other data.*--init_checkpoint"):
        run()


@pytest.mark.extended
def test_a_damaged_shard_is_named_and_costs_no_update(run, flags, trained, tmp_path):
    shard = shutil.copytree(flags["data"], tmp_path / "data") / "train/1.tfrecord"
    sound = shard.read_bytes()
    damaged = sound[:-100] + bytes([sound[-100] ^ 1]) + sound[-99:]
    # The damage is met as some epoch ends, and none of those ends with a call of 40 steps.
    long_calls = {"num_train_steps": 200, "steps_per_call": 40, "log_steps": 40}
    with pytest.raises(UserError, match=rf"^{shard} is damaged\. The run is saved at step \d+\.$"):
        run({1: lambda: shard.write_bytes(damaged)}, **long_calls)
    assert last_state(tmp_path / "model").step % 40, "it failed within a call"
    shard.write_bytes(sound)
    run(**long_calls)
    losses = toys.losses(tmp_path / "model", "eval")
    assert losses == pytest.approx(toys.losses(trained, "eval"), abs=1e-5)


def test_a_compaction_as_a_run_starts_is_no_fault(tmp_path):
    writer = new_dataset(tmp_path)
    corpus = open_corpus([str(tmp_path)])
    compact(writer)
    assert corpus.eval_digest == open_corpus([str(tmp_path)]).eval_digest
    assert corpus.read_with_retry(lambda now: len(list(now.train.once()))) == train_rows(writer)


def test_evaluation_keeps_its_rows_while_their_files_stay(tmp_path):
    writer = new_dataset(tmp_path)
    corpus = open_corpus([str(tmp_path)])
    add(writer)
    assert (grown := corpus.latest()).eval == corpus.eval and grown.train != corpus.train
    compact(writer)
    assert grown.latest().eval == open_corpus([str(tmp_path)]).eval


def test_a_look_at_a_bucket_lists_nothing(bucket, bucket_server, monkeypatch):
    """TensorFlow is handed no path here."""
    monkeypatch.setattr(following, "_SECONDS_BETWEEN_POLLS", 0)
    writer = new_dataset(bucket)
    feed = following.CorpusFollower(open_corpus([bucket]), lambda corpus: None, polls=True)
    bucket_server.requests.clear()
    assert feed.poll() is None and len(bucket_server.requests) == 2
    add(writer)
    bucket_server.requests.clear()
    assert feed.poll().startswith("took in")
    assert not [path for _, path in bucket_server.requests if path.endswith("/o")]


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("commits/000000001.json", Path.unlink),
        ("train/*", Path.unlink),
        ("eval/*", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("preprocessing/tokenizer.json", lambda path: path.write_bytes(path.read_bytes() + b" ")),
    ],
)
def test_a_dataset_that_lost_or_changed_a_file_is_refused_by_name(run, tmp_path, pattern, harm):
    new_dataset(tmp_path / "data")
    harm(path := next((tmp_path / "data").glob(pattern)))
    with pytest.raises(UserError, match=rf"^{path} is [^\n]*$"):
        run()


def test_datasets_with_different_normalizers_are_not_mixed(dataset, tmp_path):
    cased = toys.write_dataset(tmp_path, normalizer=NormalizerSettings(lowercase=False))
    with pytest.raises(UserError, match=f"{cased} has another normalizer: its lowercase"):
        open_corpus([dataset, cased])


def test_a_mixture_resumes_in_any_order_but_with_no_dataset_more_or_less():
    a, b, c = (DataVersion(name, name, 1) for name in "abc")
    resumed = SimpleNamespace(state=State(data=(a, b)))
    start = Start(Folder("model"), None, None, resumed)
    start.check_same_data([b, a._replace(path="moved", commit=2)])
    for others in ([a], [a, c], [a, b, c]):
        with pytest.raises(UserError, match="other data: what was then in a and b"):
            start.check_same_data(others)
