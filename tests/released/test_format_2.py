"""Folders in format 2 must keep working. README.md says how they were written.

These tests use only the public Python API, so that they also run on the code that wrote the
folders. Every value in expected.json comes from that code.
"""

import csv
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from beam_pipelines.dataset import (
    CompactOptions,
    InfoOptions,
    RemoveOptions,
    VerifyOptions,
    compact,
    info,
    remove,
    verify,
)
from beam_pipelines.errors import UserError
from beam_pipelines.prepare import PrepareOptions, prepare
from beam_pipelines.stream import StreamOptions, stream
from trainer.convert import ConvertOptions, convert
from trainer.distill import DistillOptions, distill
from trainer.finetune import FinetuneOptions, finetune
from trainer.predict import load
from trainer.train import TrainOptions, train

RELEASED = Path(__file__).with_name("format-2")

# Other processors round float32 differently, by less than a tenth of this.
TOLERANCE = 1e-4

TEXTS = [
    "Il treno per Roma è in RITARDO!!! #VitaDaPendolari",
    "@utente_1 stasera pizza? 🍕 https://example.org/menu",
    "Che bella giornata",
]

# The corpus holds none of these posts, for the reason beside each.
BANNED_IDS = {
    "1021": "removed by its id",
    "1027": "removed with its author",
    "1142": "written by that author, and not yet read",
    "1011": "removed by a deletion notice",
    "1143": "deleted by a notice that came before the post",
}


@pytest.fixture
def old(tmp_path, monkeypatch):
    """A copy of the released folders, which is also the working directory."""
    copy = shutil.copytree(RELEASED, tmp_path / "old", copy_function=shutil.copyfile)
    monkeypatch.chdir(copy)
    return copy


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def assert_matches(actual, expected, where):
    """Compares nested values. Floats need only be close, and an object may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{where} lacks {key}"
            assert_matches(actual[key], value, f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{where}/{index}")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=TOLERANCE), where
    else:
        assert actual == expected, where


def assert_as_recorded(name, actual):
    assert_matches(actual, read_json(RELEASED / "expected.json")[name], name)


# The dataset


def corpus(folder="dataset"):
    """Returns the rows of a dataset's corpus by their ids, with the columns of format 2."""
    columns = ["id", "text", "split", "created_at", "author", "language", "removal_keys"]
    rows = pq.read_table(Path(folder, "corpus"), columns=columns).to_pylist()
    by_id = {row["id"]: row for row in rows}
    assert len(by_id) == len(rows)
    return by_id


def posts_added_since_release():
    """Returns the id, text, split, author and time of each post that the released corpus lacks."""
    posts, released = corpus(), corpus(RELEASED / "dataset")
    assert {key: posts.get(key) for key in released} == released
    added = [posts[key] for key in sorted(posts.keys() - released.keys())]
    columns = ("id", "text", "split", "author", "created_at")
    return [" | ".join(str(post[column]) for column in columns) for post in added]


def counts():
    return info(InfoOptions(data="dataset"))["counts"]


def faults():
    return verify(VerifyOptions(data="dataset"))


def write_posts_that_must_stay_out(path):
    """Writes eight posts: four that are banned, one excluded, and three copies of stored posts."""
    with open("inputs/posts.csv", encoding="utf-8", newline="") as file:
        prepared = {row["id"]: row["text"] for row in csv.DictReader(file)}
    appended = read_json_lines("inputs/tweets.jsonl")[0]["text"]
    streamed = read_json_lines("inputs/inbox/first.jsonl")[0]["text"]
    posts = [
        {"id": "1021", "text": "Un altro testo sotto un id che è stato tolto"},
        {"id": "3001", "text": prepared["1021"]},
        {"id": "3002", "text": "Un post nuovo di chi ha chiesto di uscire", "author": "autore_4"},
        {"id": "1011", "text": prepared["1011"]},
        {"id": "3003", "text": prepared["1005"]},  # It is in the file of --exclude.
        {"id": "3004", "text": prepared["1002"]},
        {"id": "3005", "text": f"{appended} Davvero"},
        {"id": "3006", "text": streamed},
    ]
    Path(path).write_text("".join(json.dumps(post) + "\n" for post in posts))


def stream_until(records_read):
    """Streams the inbox into the dataset, until the dataset has read that many records in all."""
    options = StreamOptions(
        input="inputs/inbox",
        output="dataset",
        cache_dir="cache",
        commit_seconds=1,
        settle_seconds=0,
        horizon_hours=1_000_000,  # It reaches back to when the released posts were streamed.
    )
    stop, deadline = threading.Event(), time.monotonic() + 120
    with ThreadPoolExecutor(1) as pool:
        service = pool.submit(stream, options, stop)
        try:
            while counts()["read"] < records_read and not service.done():
                assert time.monotonic() < deadline
                time.sleep(0.1)
        finally:
            stop.set()
        service.result()


def test_the_dataset_opens_and_verifies(old):
    assert faults() == []
    assert_as_recorded("info", info(InfoOptions(data="dataset")))
    assert len(corpus()) == 109
    assert not BANNED_IDS.keys() & corpus().keys()


@pytest.mark.parametrize("pattern", ["commits/000000007.json", "removed/*", "train/*"])
def test_its_stored_checksums_are_checked(old, pattern):
    path = min(Path("dataset").glob(pattern))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert any(path.name in fault for fault in faults())


def test_an_append_reads_only_new_records_and_keeps_banned_posts_out(old):
    write_posts_that_must_stay_out("again.jsonl")
    read_before = ["posts.csv", "deletions.jsonl", "tweets.jsonl", "inbox"]
    inputs = [f"inputs/{name}" for name in [*read_before, "unread.jsonl"]] + ["again.jsonl"]

    result = prepare(PrepareOptions(input=inputs, output="dataset", append=True))

    assert (result.read, result.kept) == (9 + 8, 7)  # Two of the nine unread posts are banned.
    assert not BANNED_IDS.keys() & corpus().keys()
    assert_as_recorded("counts after an append", counts())
    assert_as_recorded("appended posts", posts_added_since_release())
    assert faults() == []


def test_a_stream_goes_on_where_it_stopped_and_keeps_banned_posts_out(old):
    write_posts_that_must_stay_out("inputs/inbox/again.jsonl")
    shutil.copy("inputs/unread.jsonl", "inputs/inbox")
    shutil.copy("inputs/posts.csv", "inputs/inbox")  # Prepare has read it.
    with open("inputs/inbox/second.txt", "a", encoding="utf-8") as file:
        file.write("Questa riga è arrivata dopo tutte le altre\n")
    records_read = counts()["read"] + 8 + 9 + 1

    stream_until(records_read)

    assert counts()["read"] == records_read
    assert "second.txt:11" in corpus()
    assert not BANNED_IDS.keys() & corpus().keys()
    assert_as_recorded("counts after a stream", counts())
    assert_as_recorded("streamed posts", posts_added_since_release())
    assert faults() == []


def test_compacting_keeps_the_posts_and_the_counts(old):
    counts_before, shards_before = counts(), len(list(old.glob("dataset/train/*")))

    compact(CompactOptions(data="dataset"))

    assert len(list(old.glob("dataset/train/*"))) < shards_before
    assert corpus() == corpus(RELEASED / "dataset")
    assert counts() == counts_before
    assert faults() == []


def test_posts_are_removed_by_id_and_by_author(old):
    Path("ids.txt").write_text("1022\nsecond.txt:3\n")
    Path("authors.txt").write_text("autore_9\n")
    authors_posts = {"1009", "1032", "1078", "1101", "1124"}  # Prepared, appended and streamed.
    ids_before = corpus().keys()

    result = remove(RemoveOptions(data="dataset", ids="ids.txt", authors="authors.txt"))

    assert ids_before - corpus().keys() == {"1022", "second.txt:3"} | authors_posts
    assert_as_recorded("removal", {"posts": result.posts, "rejects": result.rejects})
    assert_as_recorded("counts after a removal", counts())
    assert faults() == []


def test_another_author_key_is_refused(old, monkeypatch):
    monkeypatch.setenv("RONDINE_AUTHOR_KEY", "another key")
    with pytest.raises(UserError, match="key"):
        remove(RemoveOptions(data="dataset", authors="inputs/removed-authors.txt"))


# The models

TRAIN_FLAGS = {
    "data": ["dataset"],
    "model_dir": "model",
    "model": "inputs/modernbert.json",
    "precision": "float32",
    "num_train_steps": 130,
    "train_batch_size": 4,
    "learning_rate": 0.01,
    "dropout": 0.1,
}
FINETUNE_FLAGS = {
    "init_checkpoint": "model",
    "model_dir": "classifier",
    "precision": "float32",
    "train_file": "inputs/train.csv",
    "test_file": "inputs/test.csv",
    "label_field": ["topic", "emoji"],
    "learning_rate": 0.01,
}
DISTILL_FLAGS = {
    "teacher": "classifier",
    "data": "dataset",
    "model_dir": "student",
    "model": "inputs/bert.json",
    "precision": "float32",
    "test_file": "inputs/test.csv",
    "train_batch_size": 8,
    "learning_rate": 0.01,
}


def predictions(folder):
    results = load(folder)(TEXTS)
    return [{"label": result.label, "probabilities": result.probabilities} for result in results]


def filled_masks(folder):
    (result,) = load(folder, top_k=3)(["Buongiorno a [MASK], il [MASK] è in ritardo"])
    return [[[guess.token, guess.probability] for guess in mask] for mask in result.masks]


def losses_after(step, folder):
    """Returns the losses that a run logged after that step, by split and step."""
    lines = read_json_lines(Path(folder, "metrics.jsonl"))
    return {
        f"{line['split']} {line['step']}": line["loss"] for line in lines if line["step"] > step
    }


def file_contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_language_model_predicts_as_it_did(old):
    assert_as_recorded("filled masks", filled_masks("model"))
    (result,) = load("model", embed=True)(TEXTS[:1])
    assert_as_recorded("embedding", [float(value) for value in result.embedding])


def test_the_language_model_scores_as_it_did(old):
    stored = read_json("model/checkpoints/step-00000100/state.json")["metrics"]
    outcome = train(TrainOptions(eval_only=True, **TRAIN_FLAGS))
    assert_matches(outcome.metrics, stored, "metrics")


def test_the_language_model_resumes_with_the_same_losses(old):
    assert train(TrainOptions(**TRAIN_FLAGS)).step == 130
    assert_as_recorded("losses of the language model", losses_after(100, "model"))


@pytest.mark.extended
def test_the_language_model_resumes_on_the_compacted_dataset(old):
    compact(CompactOptions(data="dataset"))
    assert train(TrainOptions(**TRAIN_FLAGS)).step == 130
    assert "train 110" in losses_after(100, "model")


@pytest.mark.parametrize("folder", ["classifier", "student", "export"])
def test_a_classifier_predicts_as_it_did(old, folder):
    assert_as_recorded(f"predictions of the {folder}", predictions(folder))


def test_the_classifier_scores_as_it_did(old):
    files_before = file_contents("classifier")
    outcome = finetune(FinetuneOptions(eval_only=True, **FINETUNE_FLAGS))
    assert_matches(outcome.details["scores"], read_json("classifier/scores.json"), "scores")
    assert file_contents("classifier") == files_before


def test_the_classifier_is_not_scored_on_rows_that_it_was_trained_on(old):
    train_lines = Path("inputs/train.csv").read_text("utf-8").splitlines(keepends=True)
    mixed = Path("inputs/test.csv").read_text("utf-8") + "".join(train_lines[1:11])
    Path("mixed.csv").write_text(mixed, "utf-8")
    options = FinetuneOptions(
        model_dir="classifier", test_file="mixed.csv", eval_only=True, precision="float32"
    )
    scores = finetune(options).details["scores"]["test"]
    assert scores["rows"] < 20 + 10
    assert_as_recorded("scores on mixed rows", {key: scores[key] for key in ("rows", "loss")})


def test_the_classifier_resumes_with_the_same_losses(old):
    finetune(FinetuneOptions(num_train_steps=80, save_checkpoints_steps=20, **FINETUNE_FLAGS))
    assert_as_recorded("losses of the classifier", losses_after(60, "classifier"))


def test_the_classifier_refuses_to_resume_on_a_changed_training_file(old):
    path = Path("inputs/train.csv")
    path.write_text(path.read_text("utf-8").replace(",food,", ",other,", 1), "utf-8")
    with pytest.raises(UserError, match=r"train\.csv"):
        finetune(FinetuneOptions(num_train_steps=80, **FINETUNE_FLAGS))


def test_the_student_scores_as_it_did(old):
    stored = read_json("student/scores.json")
    del stored["teacher"]["posts_a_second"]
    for column in stored["test"]["columns"].values():
        assert column.pop("baseline") is None  # A student had none then.
    outcome = distill(DistillOptions(eval_only=True, **DISTILL_FLAGS))
    assert_matches(outcome.details["scores"], stored, "scores")


def test_the_student_resumes_with_the_same_losses_and_its_stored_answers(old):
    answers_before = file_contents("student/teacher_answers")
    distill(DistillOptions(num_train_steps=120, save_checkpoints_steps=20, **DISTILL_FLAGS))
    assert_as_recorded("losses of the student", losses_after(100, "student"))
    # Any answer that the teacher gave again would be in a new file.
    assert file_contents("student/teacher_answers") == answers_before


def test_the_classifier_exports_as_it_did(old):
    convert(ConvertOptions(input="classifier", output="new"))
    np.testing.assert_equal(
        load_file("new/topic/model.safetensors"), load_file("export/model.safetensors")
    )
    for name in ("config.json", "tokenizer_config.json"):
        assert_matches(read_json(f"new/topic/{name}"), read_json(f"export/{name}"), name)


def test_the_language_model_exports(old):
    convert(ConvertOptions(input="model", output="new"))
    assert_as_recorded("filled masks", filled_masks("new"))


def test_the_student_exports(old):
    convert(ConvertOptions(input="student", output="new"))
    assert_as_recorded("predictions of the student's export", predictions("new/topic"))
