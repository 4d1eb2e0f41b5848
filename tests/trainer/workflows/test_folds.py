"""Cross-validation, the folds' models, and which posts a model has seen."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import f1_score

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.normalizers.identifiers import mask_identifiers
from beam_pipelines.errors import UserError
from tests.trainer import toys
from trainer.finetune import finetune
from trainer.labels.history import TrainingHistory
from trainer.predict import PredictOptions, load, predict

ROWS = [
    row | {"text": f"@ada{n} {row['text']} {'ab' * (n + 1)} https://example.org/{n}"}
    for n, row in enumerate(toys.labelled(90, seed=3, noise=0.2))
]
NEW = ["gol palla nuovissima", "pasta pane nuovissima"]


@pytest.fixture(scope="module")
def folded(classifier, tmp_path_factory):
    """A run on a sheet, in which handles and links are masked."""
    folder = tmp_path_factory.mktemp("folded")
    sheet = [row | {"text": mask_identifiers(row["text"])} for row in ROWS]
    options = replace(
        classifier,
        model_dir=folder / "model",
        train_file=toys.write_table(folder / "sheet.csv", sheet),
        eval_file=None,
        label_field="topic",
        folds=2,
        num_train_epochs=6,
        predictions_file=folder / "scored.csv",
    )
    finetune(options)
    return replace(options, predictions_file=None)


def labelled(model_dir, texts, folder, **flags):
    posts = toys.write_table(folder / "posts.csv", [{"n": 1, "text": text} for text in texts])
    output = folder / "labelled.parquet"
    predict(
        PredictOptions(model_dir=model_dir, input=posts, output=output, overwrite=True, **flags)
    )
    return pq.read_table(output).to_pydict()


def scored_rows(options):
    path = Path(options.model_dir).with_name("scored.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_every_row_is_scored_by_what_cross_fitting_predicts_and_then_learnt(folded):
    scores, rows = (
        json.loads(Path(folded.model_dir, "scores.json").read_text()),
        scored_rows(folded),
    )
    assert scores["train"]["rows"] == scores["eval"]["rows"] == len(rows) == len(ROWS)
    assert (scores["eval"]["folds"], scores["eval"]["chose_checkpoint"]) == (2, 0)
    results = load(folded.model_dir, cross_fitted=True)([x["text"].lstrip("'") for x in rows])
    assert [result.label for result in results] == [row["predicted_label"] for row in rows]
    assert [result.probabilities["gol"] for result in results] == pytest.approx(
        [float(row["probability_gol"]) for row in rows], abs=1e-4
    )
    truths, guesses = [row["topic"] for row in rows], [result.label for result in results]
    assert scores["eval"]["macro_f1"] == pytest.approx(f1_score(truths, guesses, average="macro"))
    assert scores["eval"]["macro_f1"] > 0.6


def test_the_predictions_file_starts_with_the_surest_mistakes(folded):
    rows = scored_rows(folded)
    is_wrong = [row["topic"] != row["predicted_label"] for row in rows]
    assert any(is_wrong) and is_wrong == sorted(is_wrong, reverse=True)
    sureness = [float(x[f"probability_{x['predicted_label']}"]) for x in rows[: sum(is_wrong)]]
    assert sureness == sorted(sureness, reverse=True)
    line = int(rows[0]["source_row"].rpartition(":")[2])
    assert ROWS[line - 2]["topic"] == rows[0]["topic"]
    with pytest.raises(UserError, match="exists already"):
        finetune(replace(folded, predictions_file=Path(folded.model_dir).with_name("scored.csv")))


def test_a_raw_post_goes_to_the_model_that_did_not_see_its_masked_row(folded, tmp_path):
    texts = [row["text"] for row in ROWS] + NEW
    whole = labelled(folded.model_dir, [*texts, " "], tmp_path)
    assert whole["trained_on"] == [True] * len(ROWS) + [False, False, None]
    crossed = labelled(folded.model_dir, texts, tmp_path, cross_fitted=True)
    assert not any(crossed["trained_on"])
    by_fold = [labelled(f"{folded.model_dir}/folds/{fold}", texts, tmp_path) for fold in (1, 2)]
    is_from = np.array(
        [np.isclose(x["probability_gol"], crossed["probability_gol"], 0, 1e-6) for x in by_fold]
    )
    has_seen = np.array([each["trained_on"] for each in by_fold])
    assert (has_seen.sum(axis=0)[: len(ROWS)] == 1).all()
    assert (is_from & ~has_seen).any(axis=0).all()


def test_rows_that_chose_the_checkpoint_count_as_trained_on(classifier, tmp_path):
    texts = [toys.labelled(101, seed=1, noise=0.1)[0]["text"].lower(), *NEW]
    assert labelled(classifier.model_dir, texts, tmp_path)["trained_on"] == [True, False, False]
    with pytest.raises(UserError, match="trained with --folds"):
        load(classifier.model_dir, cross_fitted=True)


@pytest.mark.extended
def test_a_run_that_was_killed_in_a_fold_resumes_to_the_same_models(folded, tmp_path):
    copy = shutil.copytree(folded.model_dir, tmp_path / "copy")
    shutil.rmtree(copy / "folds/2")
    with pytest.raises(UserError, match="unfinished or missing"):
        load(copy, cross_fitted=True)
    finetune(replace(folded, model_dir=copy))
    for name in ("scores.json", "calibration.json", "folds/2/calibration.json"):
        assert (copy / name).read_text() == Path(folded.model_dir, name).read_text()
    assert TrainingHistory.read(Folder(str(copy))).fold_count == 2


def test_flags_that_do_not_fit_the_folds_are_refused(folded, classifier, tmp_path):
    with pytest.raises(UserError, match="holds a run with --folds=2"):
        finetune(replace(folded, folds=3))
    with pytest.raises(UserError, match="holds a run without --folds"):
        finetune(replace(classifier, eval_file=None, folds=3))
    with pytest.raises(UserError, match="takes no --eval_file"):
        replace(folded, eval_file=classifier.eval_file)
    with pytest.raises(UserError, match="too few for --folds=99"):
        finetune(replace(folded, model_dir=tmp_path / "m", folds=99))
    assert not (tmp_path / "m").exists()
