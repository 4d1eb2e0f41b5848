import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr, softmax
from sklearn.metrics import f1_score

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.classifier.answers import Answers, LabelColumn
from beam_pipelines.core.cleaning import fingerprints_of
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.building import from_wordpiece
from beam_pipelines.errors import UserError
from tests.trainer import toys
from tests.trainer.corpora import SOCIAL, add_posts, write_posts
from tests.trainer.prediction.support import label
from trainer.convert import ConvertOptions, convert
from trainer.distill import DistillOptions, distill
from trainer.labels.history import Fingerprints, TrainingHistory
from trainer.model_folder.checkpoints import State
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.predict import PredictOptions, load, predict
from trainer.tasks.distillation import SoftTargets, student_embeddings
from trainer.training.devices import Devices, mirrored
from trainer.workflows.distilling import sample
from trainer.workflows.distilling.comparison import choose_threshold
from trainer.workflows.distilling.teacher import LogitCache, Teacher

NO_HASHES = np.array([], np.uint64)
POSTS = list(dict.fromkeys(toys.posts(700, seed=5, longest=7)))
TRAIN, HELD_OUT = POSTS[100:], POSTS[:100]
TEST = toys.labelled(60, seed=9, noise=0.2)


def choose(folder, most, answered=NO_HASHES, taught=None, scored=None, learnt=None):
    texts = {"teacher_saw": taught, "eval_rows": scored, "student_saw": learnt}
    prints = {name: x and Fingerprints(fingerprints_of(SOCIAL, x)) for name, x in texts.items()}
    dataset = Dataset.read(Folder.at(str(folder)))
    return sample.choose_posts(dataset, most, SOCIAL, cached_keys=answered, **prints)


@pytest.fixture(scope="module")
def posts(tmp_path_factory):
    return write_posts(tmp_path_factory.mktemp("posts"), train=TRAIN, eval=HELD_OUT)


@pytest.fixture(scope="module")
def options(tmp_path_factory, classifier, posts):
    folder = tmp_path_factory.mktemp("student")
    return DistillOptions(
        teacher=classifier.model_dir,
        data=posts,
        model_dir=folder / "model",
        model=toys.write_config(folder / "toy.json", hidden_size=24, initializer_range=0.2),
        test_file=toys.write_table(folder / "test.csv", TEST),
        learning_rate=0.004,
        train_batch_size=4,
        num_train_steps=200,
        save_checkpoints_steps=100,
    )


@pytest.fixture(scope="module")
def outcome(options):
    return distill(options)


@pytest.fixture
def asked(monkeypatch):
    """How many texts the teacher has labelled, batch by batch."""
    counts, logits = [], Teacher.logits

    def counting(self, ids):
        for batch in logits(self, ids):
            counts.append(len(batch[0]))
            yield batch

    monkeypatch.setattr(Teacher, "logits", counting)
    return counts


def labels(folder, texts, **flags):
    return np.array([list(result.label.values()) for result in load(folder, **flags)(texts)])


def test_the_student_learns_and_its_figures_are_those_of_its_predictions(options, outcome):
    held_out = choose(options.data, 20_000, scored=[row["text"].lower() for row in TEST]).held_out
    texts = held_out.texts + [row["text"] for row in TEST]
    ours, theirs = (labels(x, texts) for x in (options.model_dir, options.teacher))
    count = len(held_out.texts)
    assert outcome.metrics["agreement"] == (ours == theirs)[:count].mean() > 0.95

    stored = json.loads(Path(options.model_dir, "scores.json").read_text())
    assert stored == json.loads(json.dumps(outcome.details["scores"]))
    assert stored["teacher"]["held_out"]["posts"] == count
    assert min(stored["teacher"]["posts_a_second"].values()) > 0

    teacher = ModelFolder.at(options.teacher)
    prints = Fingerprints.of(texts[count:], teacher.preprocessing)
    fresh = ~prints.has_copy_in(TrainingHistory.read(teacher).trained)
    assert stored["test"]["rows"] == fresh.sum() < len(TEST), "what it has learnt is not scored"
    truth = np.array([[row["topic"], str(row["food"])] for row in TEST])[fresh]
    assert stored["test"]["columns"]["topic"]["baseline"]["macro_f1"] > 0.5
    both = labels(options.model_dir, texts, teacher=options.teacher)
    assert stored["teacher"]["held_out"]["agreement_together"] == (both == theirs)[:count].mean()
    for guesses, model in [(ours, ""), (theirs, "teacher_"), (both, "together_")]:
        columns = zip(truth.T, guesses[count:][fresh].T, strict=True)
        expected = np.mean([f1_score(*each, average="macro") for each in columns])
        assert outcome.metrics[f"{model}test_macro_f1"] == pytest.approx(expected)


@pytest.mark.extended
def test_the_loss_is_the_divergence_of_the_two_models_predictions(options, outcome):
    texts = choose(
        options.data, 20_000, scored=[row["text"].lower() for row in TEST]
    ).held_out.texts

    def softened(folder):
        results = load(folder)(texts)
        shares = (
            [list(x.probabilities[name].values()) for x in results]
            for name in TEST[0]
            if name != "text"
        )
        return [softmax(np.log(each) / 4, axis=1) for each in shares]

    columns = zip(softened(options.teacher), softened(options.model_dir), strict=True)
    expected = 16 * np.mean([rel_entr(*each).sum(axis=1) for each in columns])
    loss = toys.losses(options.model_dir, "eval")[outcome.step]
    assert loss == pytest.approx(expected, rel=0.1, abs=1e-3)  # Training may be in bfloat16.


@pytest.mark.extended
def test_an_interrupted_labelling_goes_on_and_gives_the_same_student(
    options, outcome, asked, tmp_path, monkeypatch
):
    again, whole = replace(options, model_dir=tmp_path), Teacher.logits

    def interrupted(self, ids):
        for batch in whole(self, ids):
            yield batch
            if len(asked) == 2:
                raise KeyboardInterrupt

    with mock.patch.object(Teacher, "logits", interrupted), pytest.raises(KeyboardInterrupt):
        distill(again)
    distill(again)
    stored = [np.load(x)["keys"] for x in (tmp_path / "teacher_answers").iterdir()]
    assert sum(asked) == len(set(np.concatenate(stored))) > len(stored[0]), "each is asked once"
    assert toys.losses(tmp_path) == pytest.approx(toys.losses(options.model_dir), rel=0.05)


def test_a_finished_run_asks_nothing_more_even_after_an_append(options, outcome, asked, tmp_path):
    moved = {x: shutil.copytree(getattr(options, x), tmp_path / x) for x in ("data", "model_dir")}
    add_posts(moved["data"], "later", train=toys.posts(50, seed=77, shortest=12))
    again = replace(options, **moved, max_posts=outcome.details["train_texts"])
    assert distill(replace(again, test_file=None)).step == outcome.step
    assert not asked
    stored = json.loads((moved["model_dir"] / "scores.json").read_text())
    assert stored["test"]["macro_f1"] == outcome.metrics["test_macro_f1"]
    assert stored["teacher"]["test"]["macro_f1"] == outcome.metrics["teacher_test_macro_f1"]


def test_with_its_teacher_a_student_hands_on_just_the_posts_below_its_threshold(
    options, outcome, classifier, tmp_path, capsys
):
    student = shutil.copytree(options.model_dir, tmp_path / "student")
    mixed = [" ".join(pair) for pair in zip(toys.posts(80, 1), toys.posts(80, 2), strict=True)]
    texts = [*mixed, *TRAIN[:20]]
    alone, teachers = load(student)(texts), load(options.teacher)(texts)

    def margin(result):
        leads = []
        for column in ModelFolder.at(options.teacher).config.label_columns:
            probs = list(result.probabilities[column.name].values())
            leads.append(
                np.diff(np.sort(np.log(np.multiply(probs, column.label_weights or 1))))[-1]
            )
        return min(leads)

    scores = json.loads((student / "scores.json").read_text())
    scores["teacher"]["hand_on_below"] = threshold = np.median(list(map(margin, alone)))
    (student / "scores.json").write_text(json.dumps(scores))
    expected = [
        replace(theirs, labelled_by="teacher")
        if margin(own) < threshold
        else replace(own, labelled_by="student")
        for own, theirs in zip(alone, teachers, strict=True)
    ]
    together = load(student, teacher=options.teacher)(texts)
    assert [(x.labelled_by, x.label) for x in together] == [
        (x.labelled_by, x.label) for x in expected
    ]
    for found, wanted in zip(together, expected, strict=True):
        assert found.probabilities["topic"] == pytest.approx(
            wanted.probabilities["topic"], abs=1e-5
        )

    posts = toys.write_table(tmp_path / "posts.csv", [{"text": x} for x in [*texts, "\u200b"]])
    flags = {"source": posts, "output": tmp_path / "out.parquet"}
    rows = label(**flags, model_dir=student, teacher=options.teacher)
    assert "handed 50 on" in capsys.readouterr().err
    assert [row["labelled_by"] for row in rows] == [*(x.labelled_by for x in expected), None]
    by_model = {"student": label(**flags, model_dir=student)}
    by_model["teacher"] = label(**flags, model_dir=options.teacher)
    for index, row in enumerate(rows[:-1]):
        other = by_model[row["labelled_by"]][index]
        assert (row["label_topic"], row["trained_on"]) == (
            other["label_topic"],
            other["trained_on"],
        )

    (student / "scores.json").unlink()
    for model, teacher, message in [
        (student, options.teacher, "no threshold yet"),
        (options.teacher, options.teacher, "that rondine-distill wrote"),
        (options.model_dir, classifier.init_checkpoint, "is not the teacher of"),
    ]:
        with pytest.raises(UserError, match=message):
            load(model, teacher=teacher)


def test_the_threshold_is_the_lowest_that_keeps_every_class():
    answers = Answers([LabelColumn("label", ("common", "rare"))])
    students = np.column_stack([np.arange(1.0, 1001), np.zeros(1000)])  # It never says rare.
    teachers = students.copy()
    assert choose_threshold(answers, students, teachers) == 0
    teachers[100:300:20] *= -1  # So it agrees 99% of the time, and has lost a class.
    assert 281 < choose_threshold(answers, students, teachers) < 292  # The last rare one has 281.


def test_the_folder_holds_no_post(options, outcome):
    for file in Path(options.model_dir).rglob("*"):
        content = file.read_bytes() if file.is_file() else b""
        assert not any(text.encode() in content for text in POSTS)


@pytest.mark.extended
def test_a_student_is_an_ordinary_classifier(options, outcome, tmp_path):
    table = tmp_path / "out.parquet"
    predict(PredictOptions(model_dir=options.model_dir, input=options.test_file, output=table))
    expected = labels(options.model_dir, [row["text"] for row in TEST])[:, 0].tolist()
    assert pq.read_table(table)["label_topic"].to_pylist() == expected
    convert(ConvertOptions(input=options.model_dir, output=tmp_path / "hf", to="huggingface"))
    assert "| Distilled from | model |" in (tmp_path / "hf/topic/README.md").read_text()
    assert [x.label for x in load(tmp_path / "hf/topic")([row["text"] for row in TEST])] == expected


def test_mistakes_are_refused_before_the_teacher_works(options, outcome, trained, asked, tmp_path):
    light = write_posts(tmp_path / "light", NormalizerSettings("light"), train=TRAIN)
    few = write_posts(tmp_path / "few", train=TRAIN[:5])
    odd = toys.write_table(tmp_path / "odd.csv", [TEST[0] | {"topic": "zebra"}])
    new = replace(options, model_dir=tmp_path / "new")
    for changes, message in [
        ({"data": light}, f"rondine-prepare .* --base_model={options.teacher}$"),
        ({"data": few}, "too few"),
        ({"data": tmp_path}, "not a finished dataset"),
        ({"teacher": trained}, "not a classifier"),
        ({"model_dir": options.teacher}, "not a student of"),
        ({"teacher": options.model_dir, "model_dir": options.model_dir}, "not a student of"),
        ({"model": "gpt-nano"}, "cannot be made a classifier"),
        ({"test_file": odd}, "zebra"),
        ({"gradient_accumulation_steps": 5}, "multiple of 5"),
        ({"eval_only": True}, "not a model folder"),
    ]:
        with pytest.raises(UserError, match=message):
            distill(replace(new, **changes))
    assert not asked


def test_stored_answers_are_of_one_teacher_and_damaged_ones_are_asked_again(tmp_path):
    folder, keys = Folder.at(str(tmp_path)), np.array([7, 2**64 - 1], np.uint64)
    LogitCache(folder, "first", True).add([(keys, np.eye(2, dtype=np.float32))])
    assert LogitCache(folder, "first", True)[keys[::-1]].tolist() == [[0, 1], [1, 0]]
    with pytest.raises(UserError, match="another teacher"):
        LogitCache(folder, "second", True)
    (file,) = (tmp_path / "teacher_answers").iterdir()
    file.write_bytes(file.read_bytes()[:100])
    assert not len(LogitCache(folder, "first", True).keys)


@pytest.mark.extended
def test_two_replicas_give_each_text_the_logits_of_predicting(classifier):
    source = Pretrained.from_folder(ModelFolder.at(classifier.model_dir))
    texts = toys.posts(700, seed=3, longest=30)
    found = np.full((len(texts), 8), np.nan)
    teacher = Teacher(source, Devices(mirrored(("CPU:0", "CPU:1"))))
    for rows, logits in teacher.logits(source.preprocessing.encode(texts)):
        found[rows] = logits
    expected = [list(x.probabilities["topic"].values()) for x in load(classifier.model_dir)(texts)]
    np.testing.assert_allclose(softmax(found[:, :6], axis=1), expected, atol=1e-5)


@pytest.mark.extended
def test_a_student_can_be_on_gcs_and_goes_on_there(options, bucket, asked):
    remote = replace(options, model_dir=f"{bucket}/student", num_train_steps=2, test_file=None)
    distill(replace(remote, max_posts=100))
    before = sum(asked)
    assert distill(replace(remote, max_posts=150, num_train_steps=4)).details["train_texts"] == 150
    assert sum(asked) - before == 50


@pytest.mark.extended
def test_a_published_teacher_takes_light_posts_and_a_plain_one_names_its_profile(
    classifier,
):
    source = Pretrained.from_folder(ModelFolder.at(classifier.model_dir))
    plain = replace(source, preprocessing=Preprocessing.plain(toys.TOKENIZER))
    light = replace(plain.preprocessing, settings=NormalizerSettings("light", "it"))
    devices = Devices(mirrored(("CPU:0", "CPU:1")))
    with pytest.raises(UserError, match=r"--base_model=\S+ --profile=none$"):
        Teacher.for_dataset(plain, "data", light, devices)
    published = Teacher.for_dataset(replace(plain, state=State()), "data", light, devices)
    assert published.source.preprocessing.settings.profile == "light"
    other_words = replace(source.preprocessing, lexicon=Lexicon({"words": b""}))
    with pytest.raises(UserError, match="lexicon"):
        Teacher.for_dataset(source, "data", other_words, devices)


def test_the_teachers_own_texts_come_first_and_scored_ones_stay_out(posts):
    taught, scored = TRAIN[:15], TRAIN[10:20]
    assert set(taught) <= set(choose(posts, 60, taught=taught).train.texts)
    assert not set(taught) <= set(choose(posts, 60).train.texts)
    found = choose(posts, 1000, scored=scored, learnt=HELD_OUT[:30])
    assert not set(scored) & set(found.train.texts)
    assert found.left_out == len(TRAIN) - len(found.train.texts) >= len(scored)
    assert set(found.held_out.texts) <= set(HELD_OUT[30:])


def test_a_dataset_without_an_eval_split_gives_some_of_its_posts(tmp_path):
    texts = toys.posts(200, shortest=12)
    texts = [f"{text} {'x' * number}" for number, text in enumerate(texts)]
    found = choose(write_posts(tmp_path, train=texts), 1000)
    assert len(found.train.texts) == 180
    assert found.held_out.texts
    assert not found.held_out.fingerprints.has_copy_in(found.train.fingerprints).any()


@given(st.lists(st.lists(st.text("abc", max_size=3), max_size=12), max_size=6), st.integers(1, 8))
def test_the_sample_does_not_depend_on_how_the_corpus_is_cut_into_files(files, most):
    def table(texts):
        columns = {"text": pa.array(texts, pa.string()), "hash": text_hashes(texts)}
        tier = np.array([len(text) % 2 for text in texts], np.int64)
        return pa.table(
            columns | {"tier": tier, "split": pa.array(["train"] * len(texts), pa.string())}
        )

    texts = {text for each in files for text in each}
    expected = sorted(texts, key=lambda text: (len(text) % 2, text_hashes([text])[0]))[:most]
    assert sorted(sample._first_texts(map(table, files), {"train": most})["train"]) == sorted(
        expected
    )


@pytest.mark.parametrize("width", [4, 16, 40])
def test_first_embeddings_place_unseen_words_by_the_teachers_leaning(width):
    random = np.random.default_rng(0)
    table = random.normal(size=(400, 20)) * np.r_[0.3, np.ones(19)]  # The task is the least axis.
    words = random.integers(200, size=(3000, 4))
    leaning = table[words, 0].sum(axis=1)
    targets = SoftTargets(
        Sequences.from_lists(words.tolist()), np.stack([leaning, -leaning], axis=1)
    )
    first = student_embeddings(table, targets, width)
    assert (first.shape, first.dtype) == ((400, width), np.float32)
    assert np.nanmax(np.abs(np.corrcoef(table[200:, 0], first[200:, -2:].T)[0, 1:])) > 0.9


@pytest.mark.extended
def test_a_pre_trained_student_keeps_its_own_tokenizer(options, tmp_path):
    tokenizer = from_wordpiece([*toys.PIECES[:6], *reversed(toys.PIECES[6:])])
    data = toys.write_dataset(tmp_path / "other", tokenizer=tokenizer)
    toys.train(tmp_path / "small", data=data, model=options.model, num_train_steps=1)
    own = replace(options, init_checkpoint=tmp_path / "small", model_dir=tmp_path / "student")
    for steps in (20, 200):
        agreement = distill(replace(own, num_train_steps=steps)).metrics["agreement"]
    assert ModelFolder.at(own.model_dir).preprocessing.tokenizer.digest == tokenizer.digest
    texts = choose(own.data, 20_000, scored=[row["text"].lower() for row in TEST]).held_out.texts
    assert agreement == (labels(own.model_dir, texts) == labels(own.teacher, texts)).mean() > 0.7
