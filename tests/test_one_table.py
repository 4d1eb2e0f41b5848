"""Every command takes the same files for a table, and gives a post the same id."""

import csv
import gzip
import io
import json
import sys
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_pipelines import normalize
from beam_pipelines.dataset import RemoveOptions, remove
from beam_pipelines.prepare import PrepareOptions, prepare
from tests.trainer import toys
from trainer.finetune import FinetuneOptions, finetune
from trainer.predict import PredictOptions, predict

CLASSIFIER = Path(__file__).with_name("released") / "format-2" / "classifier"
TEXTS = [
    "domani piove su tutta la costa",
    "ho perso le chiavi di casa",
    "quel film non mi ha convinto",
    "il gatto dorme sul divano",
]
ROWS = [{"text": text, "topic": "other", "emoji": "no"} for text in TEXTS]


def as_csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """The same rows in each form, below the working directory."""
    monkeypatch.chdir(tmp_path)
    Path("in/sub/deeper").mkdir(parents=True)
    Path("in/sub/a.csv").write_text(as_csv(ROWS[:2]))
    Path("in/sub/deeper/b.csv").write_text(as_csv(ROWS[2:]))
    with zipfile.ZipFile("in/t.zip", "w") as archive:
        archive.writestr("export/t.csv", as_csv(ROWS))
    lines = "".join(f"{json.dumps(row | {'id': 100 + n})}\n" for n, row in enumerate(ROWS))
    Path("in/t.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    pq.write_table(pa.Table.from_pylist(ROWS), "in/t.parquet")
    workbook = openpyxl.Workbook()
    for cells in [ROWS[0].keys(), *(row.values() for row in ROWS)]:
        workbook.active.append(list(cells))
    workbook.save("in/t.xlsx")


def numbered(name, first):
    return [f"{name}:{first + n}" for n in range(len(ROWS))]


IN_TWO_FILES = ["a.csv:2", "a.csv:3", "deeper/b.csv:2", "deeper/b.csv:3"]


@pytest.mark.parametrize(
    ("source", "ids"),
    [
        ("in/sub", IN_TWO_FILES),
        ("in/t.zip", numbered("export/t.csv", 2)),
        pytest.param("in/sub/**/*.csv", IN_TWO_FILES, marks=pytest.mark.extended),
        pytest.param("in/t.jsonl.gz", ["100", "101", "102", "103"], marks=pytest.mark.extended),
        pytest.param("in/t.parquet", numbered("t.parquet", 1), marks=pytest.mark.extended),
        pytest.param("in/t.xlsx", numbered("t.xlsx", 2), marks=pytest.mark.extended),
    ],
)
def test_every_command_reads_the_same_posts_under_the_same_ids(inputs, source, ids, capfd):
    expected = dict(zip(ids, TEXTS, strict=True))

    def check_names_the_text_column():
        assert ": text from 'text'" in "".join(capfd.readouterr())

    prepare(PrepareOptions(input=[source], output="data", preprocessing=CLASSIFIER))
    corpus = pq.read_table("data/corpus").to_pylist()
    assert {post["id"]: post["text"] for post in corpus} == expected
    check_names_the_text_column()

    results = predict(PredictOptions(model_dir=CLASSIFIER, input=source))
    assert {result.id: result.text for result in results} == expected
    predict(PredictOptions(model_dir=CLASSIFIER, input=source, output="labelled.csv"))
    with open("labelled.csv", encoding="utf-8-sig") as labelled:
        assert {row["id"]: row["text"] for row in csv.DictReader(labelled)} == expected
    check_names_the_text_column()
    again = predict(PredictOptions(model_dir=CLASSIFIER, input="labelled.csv"))
    assert {result.id: result.text for result in again} == expected
    capfd.readouterr()

    outcome = finetune(FinetuneOptions(model_dir=CLASSIFIER, test_file=source, eval_only=True))
    assert outcome.details["scores"]["test"]["rows"] == len(TEXTS)
    check_names_the_text_column()

    assert toys.run(normalize, f"--input={source}", "--profile=none") == 0
    sys.stdout.flush()
    assert capfd.readouterr().out.splitlines() == TEXTS

    # The labelled table's ids name the dataset's posts.
    assert remove(RemoveOptions(data="data", ids="labelled.csv")).posts == len(TEXTS)
