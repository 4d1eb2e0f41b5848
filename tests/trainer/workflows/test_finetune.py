import json
import shutil
import statistics
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.options import cli
from beam_pipelines.errors import UserError
from tests.trainer import toys
from trainer import predict as predict_command
from trainer.exchange.opening import open_pretrained
from trainer.finetune import FinetuneOptions, finetune
from trainer.labels.history import TrainingHistory
from trainer.model_folder.calibration import Calibration
from trainer.model_folder.checkpoints import WEIGHTS
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.predict import PredictOptions, load, predict
from trainer.prediction.batching import pack_texts, training_length
from trainer.prediction.options import ModelOptions
from trainer.workflows.predicting import load_source

DEV, TEST = toys.labelled(101, seed=1, noise=0.1), toys.labelled(30, seed=2, noise=0.2, longest=6)


def macro_f1(truths, guesses):
    """By the definition, from precision and recall."""
    scores = []
    for label in set(truths):
        hits = sum(a == b == label for a, b in zip(truths, guesses, strict=True))
        shares = [hits / max(each.count(label), 1) for each in (guesses, truths)]
        scores.append(statistics.harmonic_mean(shares))
    return statistics.mean(scores)


def test_the_reported_scores_are_those_of_the_last_epochs_predictions(classifier, capsys):
    toys.run(
        predict_command,
        *(f"--model_dir={classifier.model_dir}", f"--input={classifier.eval_file}", "--json"),
    )
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    table, epochs = DEV, toys.metrics(classifier.model_dir, "eval")
    assert len(epochs) == 4
    outcome = finetune(classifier)  # It is finished, so this only reports.
    # Calibration may change a label that was close.
    assert outcome.metrics["macro_f1"] == pytest.approx(epochs[-1]["macro_f1"], abs=0.02)

    for column in ("topic", "food"):
        truths, guesses = [str(row[column]) for row in table], [p["label"][column] for p in printed]
        assert outcome.metrics[f"macro_f1/{column}"] == pytest.approx(macro_f1(truths, guesses))
        pairs, classes = Counter(zip(truths, guesses, strict=True)), sorted(set(truths))
        expected = [[pairs[true, guess] for guess in classes] for true in classes]
        assert outcome.details["confusion"][column] == expected
        assert sum(printed[0]["probabilities"][column].values()) == pytest.approx(1)
    assert 0.8 < outcome.metrics["macro_f1/topic"] < 1  # Some of its labels are wrong.
    assert "true \\ predicted" in capsys.readouterr().err


def test_a_text_is_cut_where_the_flag_of_its_training_cut_it(classifier):
    long, cut = (
        next(predict(PredictOptions(model_dir=classifier.model_dir, text=text)))
        for text in ("gol palla " * 9 + "pasta pane " * 20, "gol palla " * 9)
    )
    assert (long.label, long.probabilities) == (cut.label, cut.probabilities)
    assert (long.truncated, cut.truncated) == (True, False)
    assert cut.label == {"topic": "gol", "food": "0"}


@pytest.mark.parametrize(("weights", "share"), [("none", 0.2), ("balanced", 0.5)])
def test_calibration_undoes_class_weights_and_frozen_layers_stay(
    classifier, tmp_path, weights, share
):
    """The text says nothing, so training learns the weighted share of the rare class."""
    labels = ["rare" if n % 5 == 0 else "usual" for n in range(40)]
    train, dev = (  # The model reads either as one unknown token.
        toys.write_table(tmp_path / f"{text}.csv", [{"text": text, "label": x} for x in labels])
        for text in ("qui", "quo")
    )
    task = {"train_file": train, "eval_file": dev, "label_field": "label", "class_weights": weights}
    run = {"num_train_epochs": 48, "train_batch_size": 40, "save_checkpoints_steps": 48}
    finetune(
        replace(
            classifier,
            model_dir=tmp_path / "m",
            **task,
            **run,
            max_seq_length=None,
            freeze_layers=1,
            dropout=0,
        )
    )
    (result,) = predict(PredictOptions(model_dir=tmp_path / "m", text="qui"))
    assert result.probabilities["rare"] == pytest.approx(0.2, abs=0.01)
    uncalibrated = Calibration(scale=[1, 1], shift=[0, 0], label_weights=[[]])
    raw = Pretrained.from_folder(ModelFolder.at(str(tmp_path / "m")), uncalibrated)
    (learnt,) = load_source(raw, ModelOptions())(["qui"])
    assert learnt.probabilities["rare"] == pytest.approx(share, abs=0.03)
    assert str(result).startswith(f"{result.label}\t")
    assert load(tmp_path / "m").predictor.max_tokens == 64

    before, after = (
        ModelFolder.at(str(folder)).best_checkpoint().read(WEIGHTS)
        for folder in (classifier.init_checkpoint, tmp_path / "m")
    )
    changed = {name for name in after if not np.array_equal(before.get(name), after[name])}
    assert {name.rpartition(".")[0] for name in changed} == {"bert.pooler", "classifier"}


def scores_of(options):
    return json.loads(Path(options.model_dir, "scores.json").read_text())


@pytest.fixture
def finished(classifier, tmp_path):
    return replace(classifier, model_dir=shutil.copytree(classifier.model_dir, tmp_path / "copy"))


def test_a_test_file_is_scored_on_the_rows_that_the_model_has_not_seen(finished, tmp_path, capsys):
    fresh = [row | {"text": f"{row['text']} {'ab' * n}"} for n, row in enumerate(TEST, 1)]
    copies = [row | {"text": f"RT @x: {row['text']} https://t.co/a"} for row in DEV[:3]]
    train = toys.labelled(400)
    trained = [train[n] for n in TrainingHistory.read(Folder(finished.model_dir)).trained_rows[:5]]
    file = toys.write_table(tmp_path / "test.csv", fresh + copies + trained)
    outcome = finetune(replace(finished, test_file=file))

    scores, printed = scores_of(finished), capsys.readouterr().err
    assert (scores["eval"]["rows"], scores["eval"]["chose_checkpoint"]) == (101, 101)
    assert (scores["test"]["rows"], scores["test"]["chose_checkpoint"]) == (33, 3)
    assert "5 rows of" in printed and "on 33 rows of" in printed and "3 of them" in printed
    assert "Character TF-IDF baseline" in printed and "95% interval" in printed
    assert "Embedding baseline: macro F1" in printed
    guesses = [
        x.label["topic"] for x in load(finished.model_dir)(r["text"] for r in fresh + copies)
    ]
    expected = macro_f1([row["topic"] for row in fresh + copies], guesses)
    assert scores["test"]["columns"]["topic"]["macro_f1"] == pytest.approx(expected)
    assert outcome.metrics["test_macro_f1/topic"] == pytest.approx(expected)

    alone = FinetuneOptions(model_dir=finished.model_dir, test_file=file, eval_only=True)
    assert finetune(alone).details["scores"]["test"]["macro_f1"] == scores["test"]["macro_f1"]
    assert scores_of(finished) == scores
    finetune(finished)  # Without the test file.
    assert scores_of(finished) == scores


def test_a_classifier_is_not_tested_on_what_its_starting_point_learnt(classifier, tmp_path):
    files = {"train_file": classifier.eval_file, "eval_file": None}
    trained = TrainingHistory.read(Folder(classifier.model_dir)).trained_rows[:9]
    test = toys.write_table(tmp_path / "t.csv", [toys.labelled(400)[n] for n in trained])
    folders = {"init_checkpoint": classifier.model_dir, "model_dir": tmp_path / "m"}
    with pytest.raises(UserError, match=r"trained on every row to score in .*t\.csv"):
        finetune(replace(classifier, test_file=test, **files, **folders))


@pytest.mark.parametrize("change", [{"random_seed": 7}, {"class_weights": "none"}])
def test_a_finished_run_does_not_answer_for_other_flags(finished, change):
    with pytest.raises(UserError, match=f"did not have --{next(iter(change))}="):
        finetune(replace(finished, **change))
    assert finetune(replace(finished, learning_rate=None)).step


def test_a_run_is_not_resumed_on_other_data(finished, tmp_path):
    rows = toys.labelled(400)
    rows[7]["food"] = 1 - rows[7]["food"]
    corrected = toys.write_table(tmp_path / "train.csv", rows)
    with pytest.raises(UserError, match="not this run's training file"):
        finetune(replace(finished, train_file=corrected))
    with pytest.raises(UserError, match="held out no rows"):
        finetune(replace(finished, eval_file=None))


def test_classes_are_matched_by_name_and_a_dropped_head_is_said_to_be(classifier):
    source = open_pretrained(classifier.model_dir)
    topic, texts = source.config.label_columns[0], toys.posts(5)
    turned = source.with_labels((replace(topic, classes=topic.classes[2:] + topic.classes[:2]),))
    for before, after in zip(
        *(load_source(x, ModelOptions())(texts) for x in (source, turned)), strict=True
    ):
        assert after.probabilities == pytest.approx(before.probabilities["topic"], abs=1e-6)
    other = source.with_labels((replace(topic, classes=("pasta", "new")),))
    assert "is dropped" in other.notes[0] and "classifier.kernel" not in other.read_weights()
    assert not turned.notes


@pytest.mark.parametrize(
    ("train", "change", "message"),
    [
        ("text,topic\ngol,a\npane,b", {"label_field": "mood"}, "mood"),
        ("text,topic\ngol,a\npane,b", {"label_field": ()}, "'topic'.*\n.* as --label_field"),
        ("", {"train_file": "no/such.csv"}, "--train_file=no/such.csv matches no file"),
        ("", {"test_file": "trainer"}, "--test_file=trainer matches no file of posts"),
        ("", {"eval_only": True}, "make one of it with rondine-convert"),
        ("text,topic\ngol,a\npane,a", {}, "at least two different labels"),
        ("text,topic\ngol,\npane,", {}, "no row with a text and a label"),
        ("text,topic\ngol,a\npane,b", {}, r"dev\.csv:2 has topic .*no training row has"),
        ("text,topic\ngol,a\ngol,b", {"eval_file": None}, "too few texts"),
        ("text,topic\ngol,a\npane,b", {"init_checkpoint": None}, "Give --init_checkpoint"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(
    classifier, tmp_path, train, change, message
):
    (tmp_path / "train.csv").write_text(train)
    own = {
        "model_dir": tmp_path / "m",
        "train_file": tmp_path / "train.csv",
        "label_field": "topic",
    }
    with pytest.raises(UserError, match=message):
        finetune(replace(classifier, **own | change))
    assert not (tmp_path / "m").exists()


def test_a_folder_of_another_kind_is_not_resumed(classifier, flags):
    with pytest.raises(UserError, match="holds a language model"):
        finetune(replace(classifier, model_dir=classifier.init_checkpoint))
    with pytest.raises(UserError, match="with other labels"):
        finetune(replace(classifier, label_field="food"))
    with pytest.raises(UserError, match="not a language model"):
        toys.train(classifier.model_dir, **flags)


@given(
    st.lists(st.lists(st.integers(6, 25), max_size=150), min_size=1, max_size=20),
    st.integers(3, 140),
)
def test_packing_keeps_every_text_whole_and_apart(texts, most):
    special = toys.TOKENIZER.special
    packing = pack_texts(Sequences.from_lists(texts), special, most, most + 10)
    ids, members, starts, ends = packing.texts
    for text, row, slot in zip(texts, packing.rows, packing.slots, strict=True):
        expected = [special.start, *text[: most - 2], special.end]
        assert ids[row, starts[row, slot] : ends[row, slot] + 1].tolist() == expected
        assert ids[row, members[row] == slot + 1].tolist() == expected
    assert ids.shape[1] <= most + 10
    assert (ids[members == 0] == special.padding).all()


@pytest.mark.parametrize(("long_texts", "expected"), [(1, 128), (20, 302)])
def test_training_rows_grow_only_if_many_texts_are_long(long_texts, expected):
    ids = Sequences.from_lists([[7] * 20] * 200 + [[7] * 300] * long_texts)
    assert training_length(ids, max_length=512) == expected


def test_every_training_file_is_learnt_from_once(classifier, tmp_path):
    rows = toys.labelled(120, seed=5)
    first = toys.write_table(tmp_path / "a.csv", [row for row in rows if row["food"]])
    second = tmp_path / "b.jsonl"
    second.write_text("".join(f"{json.dumps(row)}\n" for row in rows if not row["food"]))
    flags = [f"--init_checkpoint={classifier.init_checkpoint}", f"--model_dir={tmp_path}/m"]
    flags += [f"--train_file={path}" for path in (first, second, first)]
    options = cli.parse(FinetuneOptions, [*flags, "--label_field=food", "--num_train_steps=1"])
    scores = finetune(options).details["scores"]
    assert scores["train"]["rows"] + scores["eval"]["rows"] == len(rows)
    assert scores["train"]["file"] == "a.csv + b.jsonl"
