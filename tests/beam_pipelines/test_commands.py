"""Users' mistakes: a line or two, and nothing started."""

import subprocess
import sys

import pytest

from beam_pipelines.core.options import cli
from beam_pipelines.errors import UserError
from beam_pipelines.prepare import PrepareOptions, prepare
from tests.posts import SAMPLE_PATH


def parse(*flags):
    return cli.parse(PrepareOptions, flags, rest="beam_args")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input=nowhere/*.jsonl", r"nowhere/\*\.jsonl matches no file"),
        ("--preprocessing=file:///data", "Give a plain path"),
        ("--vocabsize=9", "Did you mean --vocab_size"),
        ("--direct_num_worker=2", "Did you mean --direct_num_workers"),
        ("--direct_num_workers=two", "invalid int"),
        ("other.txt", "glob in quotes"),
        ("--profile=bert", "social|light|alberto|none"),
        ("--masked_lm_prob=15", "between 0.001 and 1"),
        ("--language=italian", "one of: .* it "),
        ("--profile=alberto --nolowercase", "always lower-cases"),
        ("--tokenizer=missing/vocab.txt", "no tokenizer at .*missing/vocab.txt"),
        ("--append", "not a finished dataset"),
        ("--runner=DataflowRunner", "needs --project"),
        ("--preprocessing={sample} --profile=alberto", "made with --profile=social"),
        ("--preprocessing={sample} --vocab_size=99", "--vocab_size=99 differs"),
        ("--preprocessing={sample} --tokenizer=char", "--tokenizer=char is not that of"),
        ("--preprocessing={sample} --reserved_tokens=1", "--reserved_tokens=1 differs"),
        ("--output={sample}", "--overwrite"),
        ("--output={sample} --append --max_seq_length=64", "made with --max_seq_length=128"),
    ],
)
def test_refusals(sample_dataset, tmp_path, flags, message):
    flags = [flag.format(sample=sample_dataset.folder) for flag in flags.split()]
    if not flags[0].startswith("--output="):
        flags.insert(0, f"--output={tmp_path}/data")
    with pytest.raises(UserError, match=message):
        prepare(parse(f"--input={SAMPLE_PATH}", *flags))
    assert not (tmp_path / "data").exists()


def test_only_a_later_test_set_needs_no_input(run):
    for flags in ({}, {"append": True}, {"exclude": [SAMPLE_PATH]}):
        with pytest.raises(UserError, match="--input is required"):
            run(**flags)


def test_a_folder_of_other_things_is_not_written_over(run, tmp_path):
    (tmp_path / "data" / "train").mkdir(parents=True)
    (tmp_path / "data" / "train" / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="holds train/"):
        run(SAMPLE_PATH, overwrite=True)


def test_a_recipe_is_found_by_name_and_later_flags_win():
    options = parse("--flagfile=alberto-prepare", "--input=a", "--output=b", "--dupe_factor=2")
    assert (options.profile, options.layout, options.dupe_factor) == ("alberto", "pairs", 2)


@pytest.mark.parametrize("command", ["prepare", "normalize"])
def test_help_loads_nothing_slow_and_mistakes_have_no_traceback(command):
    module = ["-m", f"beam_pipelines.{command}"]
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", *module, "--help"], capture_output=True, text=True
    )
    assert "--profile=social|light|alberto|none" in shown.stdout
    assert "apache_beam" not in shown.stderr
    refused = subprocess.run(
        [sys.executable, *module, "--profile=x"], capture_output=True, text=True
    )
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
