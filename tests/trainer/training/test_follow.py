"""--follow, on a dataset that starts empty and gets its posts as commits."""

import itertools
from types import SimpleNamespace

import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.records.tfrecords import to_tfrecords
from beam_pipelines.errors import UserError
from tests import datasets
from tests.trainer import toys
from trainer.predict import PredictOptions, predict
from trainer.training.data import following
from trainer.training.reporting import ChiefReporter


def add_records(folder, number, topic, committed=True):
    texts = [text for text in toys.posts(600, number) if text.split()[0] in toys.TOPICS[topic]]
    records = to_tfrecords(toys.rows(texts, Dataset.read(folder).settings.records))
    write = datasets.add if committed else datasets.write_shards
    write(folder.path, {f"train/new-{number}.tfrecord": (records.tobytes(), len(records))})
    return len(records)


@pytest.mark.extended
def test_a_run_waits_for_records_and_learns_from_later_commits(
    flags, tmp_path, monkeypatch, capsys
):
    folder = Folder.at(toys.write_dataset(tmp_path / "data", held_out=[]))
    empty = Dataset.read(folder)
    datasets.start(folder.path, empty.settings, empty.preprocessing())
    rows, steps = [], itertools.count(1)

    def advance(self, _):
        if next(steps) == 18:
            rows.append(add_records(folder, 2, topic=1))
            add_records(folder, 3, topic=2, committed=False)

    clock = SimpleNamespace(
        sleep=lambda _: rows.append(add_records(folder, 1, topic=0)),
        monotonic=itertools.count(step=10).__next__,
    )
    monkeypatch.setattr(following, "time", clock)
    monkeypatch.setattr(ChiefReporter, "advance", advance)
    run = {"data": folder.path, "num_train_steps": 100, "save_checkpoints_steps": 100}
    toys.train(tmp_path / "model", **flags | run, follow=True)

    printed = capsys.readouterr().err
    assert printed.startswith("Waiting for the first training records")
    assert printed.count("took in") == 1
    assert f"step 20: took in {rows[1]} new rows, of {sum(rows)} in all" in printed
    (filled,) = predict(PredictOptions(model_dir=tmp_path / "model", text="[MASK]", top_k=6))
    assert {each.token for each in filled.masks[0]} == {*toys.TOPICS[0], *toys.TOPICS[1]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": "records/*.tfrecord"}, "needs dataset folders"),
        ({"data": __file__}, "needs dataset folders"),
        ({"num_train_steps": None, "num_train_epochs": 1}, "has no epochs"),
    ],
)
def test_what_cannot_grow_is_not_waited_for(flags, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        toys.train(tmp_path, **flags | change, follow=True)
