"""`make demo`: its sample, and that its commands are ones that the programs take."""

import csv
import importlib
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from beam_pipelines.core.options import cli
from configs.samples.write_demo import start_demo, write_sample

ROOT = Path(__file__).parents[1]


def make(*arguments, **options):
    command = ["make", "--old-file=.venv/installed", *arguments]
    return subprocess.run(command, cwd=ROOT, text=True, capture_output=True, **options)


def demo_commands(*given, **options):
    """Returns the name and the parsed flags of each command that the demo would run."""
    printed = make("--dry-run", "demo", *given, check=True, **options).stdout
    found = []
    for line in printed.replace("\\\n", "").splitlines():
        if "/rondine-" in line:
            program, *flags = shlex.split(line)
            name = program.rpartition("-")[2]
            package = "beam_pipelines" if name == "prepare" else "trainer"
            module = importlib.import_module(f"{package}.{name}")
            found.append((name, cli.parse(getattr(module, f"{name.title()}Options"), flags)))
    return found


def test_the_demo_ends_with_an_estimate_and_ignores_the_environments_out(tmp_path):
    names, options = zip(*demo_commands(env=os.environ | {"OUT": str(tmp_path)}), strict=True)
    assert names == ("prepare", "train", "predict", "sample", "finetune", "predict", "estimate")
    assert options[0].input == ("out/demo/sample/posts.csv",)


@pytest.mark.parametrize("given", [[], ["FLAGS=--vocab_size=8000"]])
def test_your_own_posts_get_a_folder_of_their_own_and_replace_nothing(given):
    names, options = zip(*demo_commands("INPUT=l'anno scorso", *given), strict=True)
    assert names == ("prepare", "train", "predict")
    assert options[0].input == ("l'anno scorso",)
    assert options[0].output.startswith("out/posts-") and not options[0].overwrite


def test_the_demo_deletes_only_its_own_results(tmp_path):
    yours, its_own = tmp_path / "yours", tmp_path / "demo"
    start_demo(its_own)
    for folder in (yours, its_own):
        (folder / "model").mkdir(parents=True)
        (folder / "notes.txt").touch()
    with pytest.raises(SystemExit, match="model is in the demo's way"):
        start_demo(yours)
    start_demo(its_own)
    assert sorted(os.listdir(yours)) == ["model", "notes.txt"]
    assert sorted(os.listdir(its_own)) == [".rondine-demo", "notes.txt", "sample"]


@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_another_python_is_refused_in_one_line_before_anything_is_made(tmp_path, version):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\necho {version}\n")
    python.chmod(0o755)
    done = make("--no-print-directory", "demo", f"PYTHON={python}", f"VENV={tmp_path}/venv")
    (line,) = done.stderr.splitlines()
    assert f"needs Python 3.11, 3.12 or 3.13, and {python} is {version}" in line
    assert done.returncode and not done.stdout and not (tmp_path / "venv").exists()


def test_the_sample_has_retweets_and_labels_that_agree(tmp_path):
    write_sample(tmp_path)
    posts, train, test = (
        list(csv.DictReader((tmp_path / f"{name}.csv").read_text("utf-8").splitlines()))
        for name in ("posts", "train", "test")
    )
    assert any(post["text"].startswith("RT @") for post in posts)
    pairs = {(row["text"], row["label"]) for row in train + test}
    assert len(dict(pairs)) == len(pairs) and len({label for _, label in pairs}) == 3
