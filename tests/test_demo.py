"""`make demo`: its sample, and that its commands are ones that the programs take."""

import csv
import importlib
import shlex
import subprocess
from pathlib import Path

import pytest

from beam_pipelines.core.options import cli
from configs.samples.write_demo import write_sample

MODULES = {
    "prepare": "beam_pipelines",
    "train": "trainer",
    "finetune": "trainer",
    "predict": "trainer",
}


@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ([], ["prepare", "train", "predict", "finetune", "predict"]),
        (["INPUT=l'anno scorso"], ["prepare", "train", "predict"]),
        (["INPUT=l'anno scorso", "FLAGS=--vocab_size=8000"], ["prepare", "train", "predict"]),
    ],
)
def test_the_commands_parse(given, steps):
    dry_run = ["make", "--dry-run", "--old-file=install", "demo", *given]
    printed = subprocess.check_output(dry_run, cwd=Path(__file__).parents[1], text=True)
    lines = map(
        shlex.split, filter(lambda x: "/rondine-" in x, printed.replace("\\\n", "").splitlines())
    )
    found = []
    for program, *flags in lines:
        name = program.rpartition("-")[2]
        module = importlib.import_module(f"{MODULES[name]}.{name}")
        found.append((name, cli.parse(getattr(module, f"{name.title()}Options"), flags)))
    assert [name for name, _ in found] == steps
    assert found[0][1].input == ("l'anno scorso" if given else "out/demo/sample/posts.csv",)


def test_the_sample_has_retweets_and_labels_that_agree(tmp_path):
    write_sample(tmp_path)
    posts, train, test = (
        list(csv.DictReader((tmp_path / f"{name}.csv").read_text("utf-8").splitlines()))
        for name in ("posts", "train", "test")
    )
    assert any(post["text"].startswith("RT @") for post in posts)
    pairs = {(row["text"], row["label"]) for row in train + test}
    assert len(dict(pairs)) == len(pairs) and len({label for _, label in pairs}) == 3
