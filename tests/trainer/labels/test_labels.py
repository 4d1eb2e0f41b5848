"""Labels, splits and scores, without a model."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.open_table import open_table
from beam_pipelines.errors import UserError
from tests.trainer import toys
from trainer.families.config import LabelColumn
from trainer.labels.baseline import Baseline
from trainer.labels.history import TrainingHistory
from trainer.labels.scores import score_columns
from trainer.labels.splits import Splitter, deal_into_folds, hold_out
from trainer.labels.table import NO_LABEL, LabelledTable
from trainer.model_folder.score_notes import describe_column

PLAIN = Preprocessing.plain(toys.TOKENIZER)
LONG = "oggi il treno per {} è partito con due ore di ritardo e nessuno ci ha detto niente"
COLUMN = LabelColumn("label", ("a", "b", "c"))


def word(number):
    return "w" + "x".join(chr(97 + int(digit)) for digit in str(number))


def read(tmp_path, labels):
    rows = [{"text": f"post {word(n)}", "label": label} for n, label in enumerate(labels)]
    return read_file(toys.write_table(tmp_path / "t.csv", rows), ["label"])


def read_file(path, columns):
    return LabelledTable.read([str(path)], open_table(str(path)), columns)


def table(texts, labels, name="train.csv"):
    return LabelledTable((name,), list(range(len(texts))), texts, [(label,) for label in labels])


def score_of(truths, guesses, rival=None):
    baselines = {} if rival is None else {"baseline": [rival.ravel()]}
    return score_columns([COLUMN], [truths.ravel()], [guesses.ravel()], baselines)["label"]


def splitter(train, **files):
    return Splitter(train, files, train.columns(["label"]), PLAIN)


def test_labels_are_the_same_however_they_were_saved(tmp_path):
    sheet = "\ufefftext;a;b\r\nuno;10,0; si \r\ndue;2;no\r\n;2;no\r\ntre;2.0;\r\nquattro;;\r\n"
    objects = [("uno", 10, "si"), ("due", 2.0, "no"), ("tre", "2", None)]
    lines = "\n".join(json.dumps({"text": text, "a": a, "b": b}) for text, a, b in objects)
    digests = set()
    for name, content in {"t.jsonl": lines, "t.csv": sheet}.items():
        (tmp_path / name).write_bytes(content.encode())
        found = read_file(tmp_path / name, ["a", "b"])
        columns = found.columns(["a", "b"])
        assert [column.classes for column in columns] == [("2", "10"), ("no", "si")]
        assert np.transpose(found.targets(columns)).tolist() == [[1, 1], [0, 0], [0, NO_LABEL]]
        digests.add(found.digest)
    assert "1 no text, 1 no label" in found.notes[1] and len(digests) == 1


@pytest.mark.parametrize(
    "cell", ["NA", "NaN", "n/a", "#DIV/0!", "#N/A", "NULL", "<NA>", "#NAME?", ".", ".a", "-", "?"]
)
def test_a_missing_value_is_no_label(tmp_path, cell):
    found = read(tmp_path, ["pos", "neg"] * 5 + [cell] * 3)
    assert (len(found), found.columns(["label"])[0].classes) == (10, ("neg", "pos"))
    assert "3 no label" in found.notes[1] and repr(cell) in found.notes[2]


@pytest.mark.parametrize(
    ("labels", "classes", "ids"),
    [
        (
            ["-1", "+1", "1", "0", "−1", "1.0", "01", "-0"],
            ("-1", "0", "1"),
            [0, 2, 2, 1, 0, 2, 2, 1],
        ),
        (["+", "-", "0"], ("+", "-", "0"), [0, 1, 2]),
        (["no", "no, never", "sir, never"], ("no", "no, never", "sir, never"), [0, 1, 2]),
        (["x", "-"], ("-", "x"), [1, 0]),
        (["1", "1,5", "5", "2,5"], ("1", "1,5", "2,5", "5"), [0, 1, 3, 2]),
        (["0,0", "1,0", "0", "1"], ("0", "1"), [0, 1, 0, 1]),
        (["Arts, books", "Sport", "C#"], ("Arts, books", "C#", "Sport"), [0, 2, 1]),
        (["0.5", "0,50", "2"], ("0.5", "2"), [0, 0, 1]),
        (
            ["none", "A+", "A-", "very good", "good"],
            ("A+", "A-", "good", "none", "very good"),
            [3, 0, 1, 4, 2],
        ),
    ],
)
def test_equal_numbers_are_one_class_and_other_labels_stay(tmp_path, labels, classes, ids):
    found = read(tmp_path, labels)
    assert (columns := found.columns(["label"]))[0].classes == classes
    assert found.targets(columns)[0].tolist() == ids


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["pos."] * 2, r"'pos\.' \(.*t\.csv:12\)"),
        (["ｐｏｓ"] * 2, r"'ｐｏｓ' \(.*t\.csv:12\)"),
        (["Pos"] * 2, "both 'Pos' and 'pos'"),
        (["1", "1,000"] * 2, "both '1' and '1,000'"),
        (["pso"], r"a class of one row, 'pso' \(.*t\.csv:12\), .* misspelling of 'pos'"),
        (["pos/neg"] * 2, r"'pos/neg' \(.*t\.csv:12\), which may be several labels"),
        (["joy fear", "fear joy"] * 2, "may be several labels"),
        (["[pos, neg]"] * 2, "may be several labels"),
        (['[[0, 4, "PLACE"]]'] * 2, "neither a label nor a list"),
        (['{"pos": 0.9}'] * 2, "neither a label nor a list"),
        (["pos;pos;neg"] * 2, "with a label twice. If those are coders'"),
        (["pos;neg"] + ["pos"] * 50, r"one label in every row but .*t\.csv:12"),
        (["1", "2", "1,2"] * 2, "'1,2', which may be one number or two labels"),
        ([str(n) for n in range(50)], "52 different values"),
        ([word(n) for n in range(50)], "52 different values"),
    ],
)
def test_what_is_no_class_is_refused(tmp_path, more, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, ["pos", "neg"] * 5 + more).columns(["label"])


@pytest.mark.parametrize("typo", ["postive", "ositive", "negitiv", "neg", "jyo", "joi", "joyy"])
def test_a_label_of_one_row_that_is_like_another_is_refused(tmp_path, typo):
    with pytest.raises(UserError, match=f"'{typo}' .* misspelling"):
        read(tmp_path, ["positive", "negative", "joy"] * 5 + [typo]).columns(["label"])


@pytest.mark.parametrize(
    ("usual", "rare"),
    [
        (["pos", "neg"], "neutral"),
        (["sad", "glad"], "mad"),
        (["relevant", "spam"], "irrelevant"),
        (["1", "100"], "101"),
        (["group a", "group b"], "group c"),
    ],
)
def test_a_real_class_of_one_row_is_learnt_and_not_held_out(tmp_path, usual, rare):
    dividing = splitter(read(tmp_path, usual * 10 + [rare]))
    split = dividing.for_new_run()
    assert (rare,) in split.train.labels and (rare,) not in split.eval_sets["eval"].table.labels
    assert f"'{rare}' ({tmp_path}/t.csv:22)" in dividing.notes[0]


def test_the_fasttext_format_has_labels(tmp_path):
    (tmp_path / "t.txt").write_text("__label__si che bel sole\n__label__no piove ancora\n" * 2)
    found = read_file(tmp_path / "t.txt", ["label"])
    assert (found.texts[0], found.labels[:2]) == ("che bel sole", [("si",), ("no",)])


def test_copies_are_held_out_together_and_every_class_is_on_both_sides():
    texts, labels = [], []
    for n in range(100):
        post = " ".join(word(20 * n + place) for place in range(14))
        texts += [f"{post} https://t.co/a{n}", f"RT @x: {post.upper()}", f"{post} davvero"]
        labels += ["rare" if n < 2 else "usual"] * 3
    split = splitter(table(texts, labels)).for_new_run()
    held = split.eval_sets["eval"]
    assert Counter(held.table.labels) == {("rare",): 3, ("usual",): 30}
    assert (len(split.train), held.checkpoint_selection_rows) == (267, 33)
    assert not {n // 3 for n in held.table.positions} & {n // 3 for n in split.train.positions}


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3), st.integers(-1, 2)), min_size=1))
def test_a_hold_out_takes_whole_groups_and_never_a_whole_class(rows):
    groups, ids = np.array(rows)[:, 0], np.array(rows)[:, 1:]
    held = hold_out(groups, ids)
    assert not set(groups[held]) & set(groups[~held])
    for column in ids.T:
        assert set(column) - {NO_LABEL} == set(column[~held]) - {NO_LABEL}


def test_folds_keep_copies_together_and_share_each_class_evenly():
    groups = np.random.default_rng(0).permutation(60).repeat(2)
    ids = np.repeat([0] * 50 + [1] * 5 + [2] * 5, 2)
    folds = deal_into_folds(groups, ids[:, None], 5)
    assert (folds[::2] == folds[1::2]).all()
    assert all(np.bincount(ids[folds == fold]).tolist() == [20, 2, 2] for fold in range(5))


def test_rows_that_are_to_be_scored_leave_training():
    train = table([LONG.format("roma"), "ciao a tutti", "che sole", "che pioggia", "uno"], "aabab")
    dev = table([LONG.format("bari"), "altro"], "ab", "dev.csv")
    test = table(["CIAO a tutti! https://t.co/x"], "a", "test.csv")
    dividing = splitter(train, eval=dev, test=test)
    split = dividing.for_new_run()
    assert split.train.texts == ["che sole", "che pioggia", "uno"]
    assert [(len(x.table), x.checkpoint_selection_rows) for x in split.eval_sets.values()] == [
        (2, 2),
        (1, 0),
    ]
    left_out = "Training leaves out 1 of the rows of train.csv"
    assert [note[: len(left_out)] for note in dividing.notes] == [left_out] * 2
    with pytest.raises(UserError, match="none is left to learn from"):
        splitter(train, eval=train).for_new_run()
    with pytest.raises(UserError, match="label 'b' is also among the rows to score on"):
        splitter(train, eval=table(["che sole", "uno"], "bb")).for_new_run()


def test_what_earlier_classifiers_learnt_is_no_test(tmp_path):
    def run(texts, earlier, **files):
        dividing = splitter(table(texts, "ab"), **files)
        split = dividing.for_new_run(earlier)
        for name, content in split.history.files.items():
            (tmp_path / name).write_bytes(content)
        return TrainingHistory.read(Folder(str(tmp_path))), split.eval_sets, dividing.notes

    first, _, _ = run(["che sole", "che pioggia"], None, eval=table(["che vento"], "a"))
    second, _, _ = run(["uno", "due"], first, eval=table(["tre"], "a"))
    test = table(["CHE SOLE", "due", "che vento", "nuovo"], "abab", "test.csv")
    _, scored, notes = run(["sei", "sette"], second, eval=table(["uno"], "a"), test=test)
    assert scored["test"].table.texts == ["che vento", "nuovo"]
    assert scored["test"].checkpoint_selection_rows == 1
    assert "trained on 1 of the eval rows" in notes[0] and "2 rows of test.csv" in notes[1]


def test_a_run_of_the_first_release_is_scored_on_the_rows_that_it_held_out(tmp_path):
    train = table([f"post {word(n)}" for n in range(40)], "ab" * 20)
    held = splitter(train).for_trained(Folder(str(tmp_path)), only_scoring=False).eval_sets["eval"]
    assert held.table.positions == [10, 15, 31, 36]  # As that release chose them.


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=30))
def test_the_measures_are_scikit_learns(pairs):
    truths, guesses = np.array([*pairs, (NO_LABEL, 1)]).T[:, :, None]
    score = score_of(truths, guesses)
    pair = truths[:-1, 0], guesses[:-1, 0]
    expected_f1 = metrics.f1_score(*pair, labels=np.unique(pair[0]), average="macro")
    assert score["macro_f1"] == pytest.approx(expected_f1)
    assert score["accuracy"] == pytest.approx(metrics.accuracy_score(*pair))
    assert score["confusion"] == metrics.confusion_matrix(*pair, labels=range(3)).tolist()
    for n, each in enumerate(score["classes"].values()):
        hits, said, true = score["confusion"][n][n], sum(pair[1] == n), sum(pair[0] == n)
        expected = [hits / max(said, 1), hits / max(true, 1), 2 * hits / max(said + true, 1), true]
        assert [each[key] for key in ("precision", "recall", "f1", "rows")] == pytest.approx(
            expected
        )


@pytest.mark.parametrize(
    ("rival_mistakes", "verdict"),
    [(80, "does not beat it"), (84, "does not clearly beat it"), (160, "beats it by 0.200")],
)
def test_the_interval_and_the_verdict_follow_from_the_rows(rival_mistakes, verdict):
    truths = np.arange(400)[:, None] % 2
    rows = np.arange(400)[:, None]
    guesses, rival = truths ^ (rows < 80), truths ^ (rows >= 400 - rival_mistakes)
    score = score_of(truths, guesses, rival)
    margin = 1.96 * (0.8 * 0.2 / 400) ** 0.5
    assert score["interval"] == pytest.approx((0.8 - margin, 0.8 + margin), abs=0.006)
    described = " ".join(describe_column(score))
    assert verdict in described and "Not scored, as no row has it: 'c'" in described


def test_a_class_that_no_row_has_is_not_scored_even_if_it_is_predicted():
    truths = np.array([0] * 10 + [1] * 10)[:, None]
    guesses = np.array([0] * 10 + [1] * 9 + [2])[:, None]
    score = score_of(truths, guesses, guesses)
    assert score["macro_f1"] == score["baseline"]["macro_f1"] == pytest.approx((1 + 18 / 19) / 2)
    assert 0.85 < score["interval"][0] < score["macro_f1"] < score["interval"][1]
    assert "Not scored, as no row has it: 'c'" in " ".join(describe_column(score))


def test_the_baseline_learns_each_column_from_the_rows_that_have_it():
    texts = ["che bello", "bellissimo", "che brutto", "bruttissimo", "boh"]
    targets = np.array([[0, 0, 1, 1, 2], [1, NO_LABEL, 0, 0, NO_LABEL]])
    baseline = Baseline(texts, [COLUMN, COLUMN], targets)
    assert baseline(["BELLO davvero", "brutto", "boh"])[0].tolist() == [0, 1, 2]
    assert baseline(["bello", "brutto"])[1].tolist() == [1, 0]


@pytest.mark.parametrize(("guess", "ceiling"), [(0, 0.5), (1, 1)])
def test_a_resample_without_a_rare_class_neither_forgives_nor_blames_the_model(guess, ceiling):
    truths, guesses = (np.array([0] * 20 + [last])[:, None] for last in (1, guess))
    low, high = score_of(truths, guesses)["interval"]
    assert ceiling - 0.05 < low <= high <= ceiling


def test_a_thousand_classes_take_no_fit_each(monkeypatch):
    monkeypatch.setattr("sklearn.linear_model.LogisticRegression", None)
    column, ids = LabelColumn("label", tuple(map(str, range(1000)))), np.arange(2000) % 1000
    names = ["".join(x) for x in np.random.default_rng(0).choice(list("abcdefghij"), (1000, 9))]
    baseline = Baseline(
        [f"{names[n]} {word(row % 7)}" for row, n in enumerate(ids)], [column], [ids]
    )
    assert (baseline([f"about {name}" for name in names])[0] == ids[:1000]).mean() > 0.99


def test_the_embedding_baseline_reads_what_the_letters_do_not_show():
    def embed(texts):
        numbers = np.array([int(text) for text in texts])
        return 100 + np.eye(3)[numbers % 3] / 100  # All texts are nearly alike, as RoBERTa's are.

    baseline = Baseline([str(n) for n in range(30)], [COLUMN], [np.arange(30) % 3], embed)
    assert baseline(["300", "301", "302"])[0].tolist() == [0, 1, 2]
