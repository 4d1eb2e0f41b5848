"""Sampling and estimating from a dataset, whose copies count as posts."""

import shutil

import pyarrow.parquet as pq
import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.commits import CLASSIFIER
from beam_pipelines.core.options.classifier import read_classifier
from beam_pipelines.core.reading.posts import Fields, Reject
from tests.beam_pipelines import tiny_classifier
from tests.beam_pipelines.core.dataset import support
from tests.trainer import toys
from tests.trainer.workflows.shares.pile import read_csv, write_csv
from trainer.estimate import EstimateOptions, estimate
from trainer.sample import SampleOptions, sample
from trainer.workflows.compiling import write_compiled

ORIGINALS = [support.post(number, fields=("old",)) for number in range(40)]
COPIES = [support.post(number, text=support.text(0), fields=("new",)) for number in range(40, 60)]


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    top = tmp_path_factory.mktemp("labelled")
    folder, model = Folder(str(top / "data")), read_classifier(tiny_classifier.write(top / "model"))
    support.start(folder, ORIGINALS, model=model, fields=Fields(keep=("age",)))
    support.stream(support.opened(folder), COPIES)
    return top / "data"


def draw(data, sheet, **flags):
    sample(SampleOptions(input=data, output=sheet, **flags))
    return read_csv(sheet)


@pytest.mark.parametrize("part", ["", "labels"])
def test_copies_are_drawn_and_counted_with_their_own_labels(labelled, tmp_path, part):
    sheet = draw(labelled / part, tmp_path / "sheet.csv", size=30)
    assert {row["chance"] for row in sheet} == {"0.5"}
    answers = {row["id"]: row["label"] for row in pq.read_table(labelled / "labels").to_pylist()}
    write_csv(tmp_path / "sheet.csv", [row | {"label": answers[row["id"]]} for row in sheet])
    result = estimate(
        EstimateOptions(input=labelled / part, labels=tmp_path / "sheet.csv", by="age")
    )
    assert {name: group.posts for name, group in result.groups.items()} == {
        "all": 60,
        "new": 20,
        "old": 40,
    }
    assert result.classes == ("calm", "loud") and "20 copies" in result.notes[1]
    assert any("correct the model's count" in note for note in result.notes)


@pytest.mark.extended
def test_the_posts_that_trained_a_datasets_model_are_no_random_sample(classifier, tmp_path):
    write_compiled(str(classifier.model_dir), Folder(str(tmp_path / "model" / CLASSIFIER)))
    learnt = read_csv(classifier.train_file[0])[:20]
    texts = [row["text"] for row in learnt] + [support.text(number) for number in range(40)]
    posts = [support.post(number, text=text) for number, text in enumerate(texts)]
    model = read_classifier(str(tmp_path / "model"))
    support.start(Folder(str(tmp_path / "data")), posts, model=model, dedup="none")
    label = learnt[0]["topic"]
    sheet = [{"id": x.id, "text": x.text, "chance": 0.75, "label": label} for x in posts[:45]]
    write_csv(tmp_path / "sheet.csv", sheet)
    flags = {"labels": tmp_path / "sheet.csv", "label_field": "topic"}
    result = estimate(EstimateOptions(input=tmp_path / "data", **flags))
    assert result.groups["all"].labels == 25
    assert any("20 labelled posts trained the model" in note for note in result.notes)
    stored = (tmp_path / "data" / CLASSIFIER / "training_data.npz").read_bytes()
    assert "train.csv".encode("utf-32-le") not in stored and len(stored) < 8000


def test_a_post_or_a_copy_whose_removal_is_due_is_not_drawn(tmp_path, capsys):
    deleted = {ORIGINALS[3].id, COPIES[3].id}
    notices = [Reject(1, "delete_notice", "", id=id) for id in deleted]
    writer = support.empty(Folder(str(tmp_path / "data")), fields=Fields(keep=("age",)))
    support.stream(writer, ORIGINALS + COPIES, notices)
    drawn = {row["id"] for row in draw(tmp_path / "data", tmp_path / "sheet.csv")}
    assert drawn == {post.id for post in ORIGINALS + COPIES} - deleted
    # Only 19 of the copies count, so the note must not say that the posts include 20.
    said = capsys.readouterr().err
    assert "has 58 posts" in said and "Its 20 copies were read" in said


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_datasets_of_earlier_releases(tmp_path, release):
    data = shutil.copytree(toys.ROOT / "tests/released" / release / "dataset", tmp_path / "data")
    assert len(draw(data, tmp_path / "sheet.csv", size=5)) == 5
