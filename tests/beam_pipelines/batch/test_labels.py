"""--classifier on prepare, and what becomes of the labels afterwards."""

import json
import shutil
from collections import Counter

import pyarrow.parquet as pq
import pytest

from beam_pipelines import dataset as commands
from beam_pipelines.core.base.files import Folder
from beam_pipelines.errors import UserError
from beam_pipelines.stages import labelling
from tests.beam_pipelines import tiny_classifier
from tests.beam_pipelines.batch.outputs import write_lines
from tests.beam_pipelines.streaming.support import post
from tests.beam_pipelines.tiny_classifier import COLUMNS, answer, assert_labelled
from tests.posts import SAMPLE_PATH
from tests.test_one_table import CLASSIFIER as RELEASED_CLASSIFIER

# The copies differ from their originals in letter case, which the dataset does not store.
FIRST = {f"p{n}": post(n) for n in range(40)} | {"z-copy": post(1).upper()}
LATER = {f"p{n}": post(n) for n in range(40, 50)} | {"z-later": post(2).title()}


def posts_file(path, texts, **more):
    return write_lines(path, (json.dumps({"id": id, "text": texts[id]} | more) for id in texts))


def verify(data):
    return commands.verify(commands.VerifyOptions(data=data))


@pytest.fixture
def data(run, tmp_path, classifier):
    path = posts_file(tmp_path / "first.jsonl", FIRST | {"empty": " "}, label="by hand")
    return run(path, classifier=classifier, keep_fields="label", eval_fraction=0.3).folder


def test_posts_and_copies_are_labelled_from_their_raw_text(data, capsys):
    assert assert_labelled(data, FIRST) == sorted(FIRST)
    assert answer(FIRST["z-copy"]) != answer(FIRST["p1"])
    assert pq.read_table(data / "labels").column_names == COLUMNS
    assert "label" not in pq.read_table(data / "corpus").column_names
    classes = Counter(answer(raw)["label"] for raw in FIRST.values())
    assert commands.info(commands.InfoOptions(data=data))["counts"]["labels"] == classes

    rows = commands.read(commands.ReadOptions(data=data)).table.to_pylist()
    assert len(rows) == 40
    for row in rows:
        assert {name: row[name] for name in COLUMNS[1:]} == answer(FIRST[row["id"]])
        assert row["raw_label"] == "by hand"


def test_labels_follow_their_posts_through_append_removal_and_compaction(data, run, tmp_path):
    data = shutil.move(data, tmp_path / "moved")
    notice = {"delete": {"status": {"id_str": "p1", "user_id_str": "7"}}}
    later = posts_file(tmp_path / "later.jsonl", LATER, label="by hand")
    notices = write_lines(tmp_path / "notices.jsonl", [json.dumps(notice)])
    run(later, notices, output="moved", append=True)
    texts = FIRST | LATER
    assert set(texts) - set(assert_labelled(data, texts)) == {"p1"}

    ids = write_lines(tmp_path / "ids.txt", ["p2"])
    commands.remove(commands.RemoveOptions(data=data, ids=ids))
    commands.compact(commands.CompactOptions(data=data))
    left = assert_labelled(data, texts)
    assert set(texts) - set(left) == {"p1", "p2", "z-later"}
    classes = Counter(answer(texts[id])["label"] for id in left)
    assert commands.info(commands.InfoOptions(data=data))["counts"]["labels"] == classes
    newer = commands.read(commands.ReadOptions(data=data, after_commit=0)).table.to_pylist()
    assert {row["id"]: row["probability_loud"] for row in newer} == {
        id: answer(texts[id])["probability_loud"] for id in {*LATER, "z-copy"} - {"z-later"}
    }
    assert not verify(data)


@pytest.mark.extended
def test_classifiers_are_never_mixed(data, run, tmp_path, classifier):
    later = posts_file(tmp_path / "later.jsonl", LATER, label="by hand")
    other = tiny_classifier.write(tmp_path / "other", identity="other")
    with pytest.raises(UserError, match="differs from the model that labelled"):
        run(later, append=True, classifier=other)
    run(later, append=True, classifier=shutil.copytree(classifier, tmp_path / "same"))
    assert len(assert_labelled(data, FIRST | LATER)) == len(FIRST | LATER)

    run(later, overwrite=True, classifier=data)
    assert assert_labelled(data, LATER) == sorted(LATER)
    run(later, overwrite=True)
    assert not [*data.glob("labels/*"), *data.glob("compiled_classifier/**/*.*")]
    with pytest.raises(UserError, match="made without a classifier"):
        run(tmp_path / "first.jsonl", append=True, classifier=classifier)


@pytest.mark.parametrize("lost", ["labels/*", "compiled_classifier/graph.bin"])
def test_a_lost_file_is_named_and_nothing_is_added_without_it(data, run, tmp_path, lost):
    (path,) = data.glob(lost)
    path.unlink()
    assert verify(data) == [f"{path} is missing."]
    with pytest.raises(UserError, match=f"{path.name} is missing"):
        run(posts_file(tmp_path / "later.jsonl", LATER, label="by hand"), append=True)


def test_a_folder_of_the_users_own_labels_is_only_in_a_classifiers_way(run, tmp_path, classifier):
    path = posts_file(tmp_path / "posts.jsonl", FIRST)
    Folder(str(tmp_path)).write("data/labels/sheet.csv", b"id,label\n")
    with pytest.raises(UserError, match=r"labels/sheet\.csv, which is in this run's way"):
        run(path, classifier=classifier)
    assert not verify(run(path).folder)


def test_an_interrupted_run_labels_only_the_blocks_that_are_left(
    run, tmp_path, classifier, monkeypatch
):
    paths = [posts_file(tmp_path / f"{n}.jsonl", each) for n, each in enumerate([FIRST, LATER])]
    labelled, real = [], labelling.labels_of

    def fail_once(block, *arguments):
        labelled.append(len(block))
        if len(labelled) == 2:
            raise OSError("The machine went down.")
        return real(block, *arguments)

    monkeypatch.setattr("beam_pipelines.core.reading.raw_blocks.MAX_BLOCK_RECORDS", 30)
    monkeypatch.setattr(labelling, "labels_of", fail_once)
    with pytest.raises(OSError, match="went down"):
        run(*paths, classifier=classifier)
    folder = run(*paths, classifier=classifier).folder
    assert sum(labelled) - labelled[1] == len(assert_labelled(folder, FIRST | LATER)) == 52


def test_several_labels_of_a_post_are_counted_one_by_one(run, tmp_path):
    model = tiny_classifier.write(tmp_path / "model", kind="labels")
    folder = run(posts_file(tmp_path / "posts.jsonl", FIRST), classifier=model).folder
    loud = sum(answer(raw)["label"] == "loud" for raw in FIRST.values())
    assert commands.info(commands.InfoOptions(data=folder))["counts"]["labels"] == {"loud": loud}


@pytest.mark.extended
def test_a_trained_model_gives_the_labels_of_predict(run, tmp_path):
    from trainer.predict import PredictOptions, predict

    model, table = RELEASED_CLASSIFIER, tmp_path / "predicted.parquet"
    labels = pq.read_table(run(SAMPLE_PATH, classifier=model).folder / "labels")
    predict(PredictOptions(model_dir=model, input=SAMPLE_PATH, output=table))
    predicted = {row["id"]: row for row in pq.read_table(table).to_pylist()}
    assert len(labels) > 0.9 * len(predicted)
    for row in labels.to_pylist():
        assert row == pytest.approx({name: predicted[row["id"]][name] for name in row}, abs=1e-5)
    with pytest.raises(UserError, match="is not a classifier"):
        run(SAMPLE_PATH, output="other", classifier=model.with_name("model"))
