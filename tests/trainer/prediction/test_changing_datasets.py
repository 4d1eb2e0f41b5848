"""Labelling a dataset that the real writer streams into and compacts."""

import shutil
from unittest import mock

import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.reading.posts import Reject
from beam_pipelines.dataset import CompactOptions, compact
from tests.beam_pipelines.core.dataset import support
from tests.trainer import toys
from tests.trainer.prediction.support import label


@pytest.mark.parametrize("part", ["", "corpus/*.parquet"])
def test_a_post_whose_removal_is_due_is_a_blank_row(model, tmp_path, part):
    folder, deleted = Folder.at(str(tmp_path / "data")), range(0, 40, 3)
    notices = [Reject(1, "delete_notice", "", id=support.post(number).id) for number in deleted]
    support.stream(support.empty(folder), range(40), notices)
    assert len(support.corpus(folder)) == 40
    rows = label(tmp_path / "data" / part, tmp_path / "b.parquet")
    blank = [row for row in rows if row["skipped"]]
    assert [row["skipped"] for row in blank] == ["removed"] * len(deleted)
    assert {row["text"] for row in rows} == {None} | {
        support.text(number) for number in range(40) if number not in deleted
    }
    assert all(row["id"] is None for row in blank)


def test_a_compaction_beside_the_run_takes_nothing_from_it(model, tmp_path):
    dataset = shutil.copytree(toys.ROOT / "tests/released/format-2/dataset", tmp_path / "data")
    before = label(dataset, tmp_path / "b.parquet")
    files = set((dataset / "corpus").iterdir())

    def answer(texts, real=model.predictor.predict):
        if files <= set((dataset / "corpus").iterdir()):
            compact(CompactOptions(data=dataset))
        return real(texts)

    with mock.patch.object(model.predictor, "predict", answer):
        during = label(dataset, tmp_path / "b.parquet")
    assert not files <= set((dataset / "corpus").iterdir())
    assert [(x["id"], x["label"]) for x in during] == [(x["id"], x["label"]) for x in before]
