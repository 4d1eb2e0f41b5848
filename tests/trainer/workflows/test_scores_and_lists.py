"""Regression, and several labels in one cell, from a table to an export."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy import stats
from sklearn import metrics

from tests.trainer import toys
from trainer.convert import ConvertOptions, convert
from trainer.finetune import finetune
from trainer.predict import PredictOptions, load, predict

TAGS = ("food", "sun")


def rows_of(count, seed):
    """A post has a tag for each of two words that it holds, and its price follows from them."""
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        has = random.random(2) < 0.4
        words = [*np.compress(has, ["pasta", "sole"]), *random.choice(toys.WORDS[9:], 3)]
        rows.append(
            {
                "text": f"{' '.join(random.permutation(words))} {'ab'[seed] * (number + 1)}z",
                "tags": json.dumps(np.compress(has, TAGS).tolist()),
                "price": round(5000 + has @ [900, -400] + 50 * random.standard_normal(), 2),
            }
        )
    return rows


TEST = rows_of(40, seed=1)
TEXTS = [row["text"] for row in TEST]


def run(classifier, folder, column):
    options = replace(
        classifier,
        model_dir=folder / "model",
        train_file=toys.write_table(folder / "train.csv", rows_of(240, seed=0)),
        eval_file=None,
        test_file=toys.write_table(folder / "test.csv", TEST),
        predictions_file=folder / "scored.parquet",
        label_field=column,
        num_train_epochs=5,
    )
    return options, finetune(options).details["scores"]["test"]["columns"][column]


@pytest.fixture(scope="module")
def regressor(classifier, tmp_path_factory):
    return run(classifier, tmp_path_factory.mktemp("regressor"), "price")


@pytest.fixture(scope="module")
def tagger(classifier, tmp_path_factory):
    return run(classifier, tmp_path_factory.mktemp("tagger"), "tags")


def labelled(options, folder):
    output = folder / "labelled.parquet"
    predict(PredictOptions(model_dir=options.model_dir, input=options.test_file, output=output))
    return pq.read_table(output).to_pydict()


def test_a_score_is_learnt_in_its_own_units_and_measured_as_scipy_does(regressor, tmp_path):
    options, score = regressor
    truths, guesses = [row["price"] for row in TEST], labelled(options, tmp_path)["score"]
    assert [x.score for x in load(options.model_dir)(TEXTS)] == pytest.approx(guesses)
    expected = {
        "pearson": stats.pearsonr(truths, guesses).statistic,
        "spearman": stats.spearmanr(truths, guesses).statistic,
        "rmse": metrics.root_mean_squared_error(truths, guesses),
        "mae": metrics.mean_absolute_error(truths, guesses),
    }
    assert {key: score[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert score["rmse"] < 0.4 * np.std(truths) and score["baseline"]["pearson"] > 0.8
    scored = pq.read_table(options.predictions_file).to_pydict()
    errors = np.abs(np.subtract(scored["price"], scored["predicted_score"]))
    assert errors[0] == errors.max() and (np.diff(errors) <= 1e-6).all()


@pytest.mark.extended
def test_a_regressor_that_is_fine_tuned_again_starts_where_it_was(regressor, tmp_path):
    options, score = regressor
    folders = {"init_checkpoint": options.model_dir, "model_dir": tmp_path / "m"}
    run = {"num_train_epochs": None, "num_train_steps": 1, "learning_rate": 1e-9}
    outcome = finetune(replace(options, **folders, **run, predictions_file=None))
    assert outcome.metrics["test_rmse"] == pytest.approx(score["rmse"], rel=0.1)


def test_several_labels_are_learnt_and_measured_as_scikit_learn_does(tagger, tmp_path):
    options, score = tagger
    table, results = labelled(options, tmp_path), load(options.model_dir)(TEXTS)
    assert table["label"] == [", ".join(result.label) for result in results]
    assert {len(result.label) for result in results} >= {0, 1, 2}
    assert table["probability_sun"] == pytest.approx(
        [result.probabilities["sun"] for result in results], abs=1e-6
    )
    truths = [[tag in row["tags"] for tag in TAGS] for row in TEST]
    guesses = [[tag in result.label for tag in TAGS] for result in results]
    for mean in ("macro", "micro"):
        expected = metrics.f1_score(truths, guesses, average=mean)
        assert score[f"{mean}_f1"] == pytest.approx(expected) and expected > 0.85
    assert score["accuracy"] == metrics.accuracy_score(truths, guesses)
    assert score["baseline"]["macro_f1"] > 0.85


@pytest.mark.parametrize(("model", "measure"), [("regressor", "Pearson"), ("tagger", "micro F1")])
def test_an_export_reads_back_with_the_same_answers(model, measure, request, tmp_path):
    options, _ = request.getfixturevalue(model)
    convert(ConvertOptions(input=options.model_dir, output=tmp_path))
    assert load(tmp_path)(TEXTS) == load(options.model_dir)(TEXTS)
    assert measure in Path(tmp_path, "README.md").read_text()


@pytest.mark.extended
@pytest.mark.parametrize("model", ["regressor", "tagger"])
def test_the_stock_pipeline_gives_the_calibrated_answers(model, request, transformers, tmp_path):
    options, _ = request.getfixturevalue(model)
    convert(ConvertOptions(input=options.model_dir, output=tmp_path))
    theirs = transformers("classify", model=tmp_path, texts=TEXTS, trust_remote_code=True)
    for ours, answer in zip(load(options.model_dir)(TEXTS), theirs, strict=True):
        expected = ours.probabilities if model == "tagger" else {"price": ours.score}
        assert answer == pytest.approx(expected, rel=1e-4, abs=1e-5)
