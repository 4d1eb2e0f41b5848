"""What a form's values become: a command, or a refusal in the page's words."""

import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.errors import UserError
from tests.trainer.web import stand_ins
from trainer.predict import PredictOptions
from trainer.web import plans
from trainer.web.commands import command_line, for_a_terminal, options_of
from trainer.web.labels import in_page_words
from trainer.web.settings import Settings
from trainer.web.workshop import Workshop

FILE = {"input": ["uploads/posts.csv"]}
USUAL = {
    plans.prepare: FILE,
    plans.train: {"data": "data/posts", "model": "bert-tiny"},
    plans.label: {"model_dir": "models/bart-tiny", "input": "uploads/posts.csv", "format": "csv"},
    plans.finetune: {
        "init_checkpoint": "models/bert-tiny",
        "train_file": "uploads/posts.csv",
        "label_field": ["label"],
    },
    plans.predict: {"model_dir": "models/bert-tiny", "text": "a [MASK]"},
    plans.export: {"model_dir": "models/bert-tiny"},
}


def lines(shop, plan, **values):
    planned = plan(shop, USUAL[plan] | values)
    return list(map(" ".join, [planned.command] if plan is plans.predict else planned.commands))


def test_only_what_was_set_becomes_a_flag(shop):
    assert lines(shop, plans.train, layers="3", heads=None, bias="true") == [
        "rondine-train --data=data/posts --model=bert-tiny --layers=3 "
        "--save_checkpoints_steps=200 --model_dir=models/posts-bert-tiny"
    ]


def test_settings_reach_the_commands(shop, tmp_path):
    shop.change(Settings("sets", "../lent", "cpu", "float32"))
    assert lines(shop, plans.prepare)[0].endswith(" --output=sets/posts")
    for plan in (plans.train, plans.finetune):
        last = lines(shop, plan, name="m")[-1]
        assert last.endswith(f" --model_dir={tmp_path}/lent/m --device=cpu --precision=float32")


def test_posts_for_a_model_are_never_left_unmasked_but_a_book_is(shop):
    [posts] = lines(shop, plans.prepare, base_model="models/gpt-nano", layout="packed")
    assert "--base_model=models/gpt-nano" in posts
    assert "--profile" not in posts
    [book] = lines(shop, plans.prepare, base_model="models/gpt-nano", layout="continuous")
    assert "--profile=none" in book


def test_a_dataset_leads_on_to_the_model_that_it_was_prepared_for(shop):
    job = plans.prepare(shop, FILE | {"base_model": "models/bert-tiny"})
    job.state = "done"
    shop.jobs._save(job)
    assert plans.base_model_of(Workshop(shop.folders), job.folder) == "models/bert-tiny"
    assert plans.base_model_of(shop, "data/posts") is None
    assert lines(shop, plans.train, init_checkpoint="models/bert-tiny", layers="3", name="m") == [
        "rondine-train --data=data/posts --init_checkpoint=models/bert-tiny --model_dir=models/m"
    ]


@pytest.mark.parametrize("state", ["failed", "stopped", "done"])
def test_only_a_failed_job_leaves_its_name_free(shop, state):
    stand_ins.past_job(shop.jobs, "train", "models/bert-tiny", state)
    shop = Workshop(shop.folders)
    if state == "failed":
        [line] = lines(shop, plans.train, name="bert-tiny", learning_rate="1e-5")
        assert "--learning_rate=1e-5" in line
        assert line.endswith("--model_dir=models/bert-tiny")
    else:
        with pytest.raises(UserError, match="already exists"):
            lines(shop, plans.train, name="bert-tiny")


@pytest.mark.parametrize(
    ("name", "content", "encoding", "words"),
    [
        ("a.csv", b"\xef\xbb\xbf\r\n", None, "a.csv is empty. Choose another file in “{}”."),
        ("a.PNG", b"\x89PNG\0", None, "and not posts. Choose another file in “{}”."),
        ("a.txt", "perché".encode(), "cp1252", "is in UTF-8, and “Encoding” = cp1252 would garble"),
    ],
)
def test_a_bad_file_is_refused_with_its_own_field(shop, name, content, encoding, words):
    (shop.folders.uploads / name).write_bytes(content)
    path = f"uploads/{name}"
    for plan, values, field in [
        (plans.prepare, {"input": ["uploads/posts.csv", path]}, "Files"),
        (plans.finetune, {"test_file": path}, "Test table"),
    ]:
        with pytest.raises(UserError) as refusal:
            lines(shop, plan, encoding=encoding, **values)
        assert words.format(field) in in_page_words(str(refusal.value))


@pytest.mark.parametrize("plan", [plans.train, plans.finetune, plans.label, plans.predict])
def test_a_deleted_folder_is_named_plainly(shop, plan):
    for folder in ("data", "models"):
        shutil.rmtree(shop.folders.workdir / folder)
    with pytest.raises(UserError, match=r"no file or folder (data|models)/.*deleted"):
        lines(shop, plan)


@pytest.mark.parametrize(
    ("plan", "values", "words"),
    [
        (plans.prepare, {"input": []}, "Choose or upload a file"),
        (plans.prepare, {"eval_fraction": "5"}, "“Eval share” = 5.0 must be between 0 and 0.9."),
        (plans.prepare, {"eval_fraction": "0,1"}, "“Eval share” must be a number, such as 0.001"),
        (plans.prepare, {"language": "klingon"}, "“Hashtag language” = klingon"),
        (plans.prepare, {"tokenizer": "../secret.txt"}, "one of the listed tokenizers"),
        (plans.train, {"data": None}, "Make one in the Prepare tab"),
        (plans.train, {"data": "uploads"}, "not a finished dataset"),
        (plans.train, {"data": "data/book"}, "A BERT learns from posts"),
        (plans.train, {"model": "../secret.txt"}, "Choose a preset"),
        (plans.train, {"num_train_steps": "0"}, "“Steps” = 0 must be at least 1."),
        (plans.train, {"num_train_steps": "1,000"}, "“Steps” must be a whole number"),
        (plans.train, {"heads": "3"}, "“Heads”"),
        (plans.train, {"context": "64"}, "“Context” = 64 is less than the 128 tokens"),
        (plans.train, {"learning_rate": "nan"}, "“Learning rate” = nan"),
        (plans.train, {"min_learning_rate": "1"}, "above the peak rate"),
        (plans.train, {"gradient_accumulation_steps": "5"}, "“Batch” = 16 must be a multiple"),
        (plans.prepare, {"keep_languages": "xx9"}, "“Keep languages”: xx9 names no language"),
        (
            plans.prepare,
            {"base_model": "models/bert-tiny", "layout": "continuous"},
            "A BERT learns from posts",
        ),
        (plans.prepare, {"base_model": "models/typo"}, "no file or folder"),
        (plans.finetune, {"init_checkpoint": "owner/typo"}, "owner/typo is not a folder, and"),
        (plans.label, {"model_dir": "models/bert-tiny"}, "has learnt no labels"),
        (plans.label, {"format": "csv/../x"}, "one of the listed formats"),
        (plans.predict, {"model_dir": "models/bart-tiny", "text": None}, "Write a text first"),
        (plans.predict, {"model_dir": "models/gpt-nano", "num_samples": "21"}, "at most 20"),
        (plans.finetune, {"label_field": []}, "Choose the column"),
        (plans.finetune, {"init_checkpoint": "models/gpt-nano"}, "is a GPT"),
        (plans.predict, {"text": "no mask"}, "Write [MASK]"),
        (plans.predict, {"text": "[MASK]\0"}, "“Text” holds a NUL"),
        (plans.predict, {"text": "[MASK]" * 20_000}, "“Text” is too long"),
        (plans.export, {"model_dir": None}, "There is no model yet"),
    ],
)
def test_impossible_settings_are_refused(shop, plan, values, words):
    with pytest.raises(UserError) as refusal:
        lines(shop, plan, **values)
    assert words in in_page_words(str(refusal.value))


@pytest.mark.parametrize("plan", USUAL)
def test_no_field_leads_outside(shop, plan):
    assert lines(shop, plan)
    more = {
        plans.prepare: {"base_model": "", "exclude": []},
        plans.train: {"init_checkpoint": ""},
        plans.finetune: {"eval_file": "", "test_file": ""},
    }
    usual = USUAL[plan] | more.get(plan, {})
    for field in usual.keys() - {"model", "format", "label_field", "text"}:
        outside = ["../secret.txt"] if isinstance(usual[field], list) else "../secret.txt"
        with pytest.raises(UserError, match="outside the folders"):
            lines(shop, plan, **{field: outside})
    if "model_dir" not in usual:
        with pytest.raises(UserError, match="cannot be a name"):
            lines(shop, plan, name="../x")


AWKWARD = ["--flagfile=x", "--help", "$(touch x) `y` ; z", 'it\'s "so"\n\\', " ", "é" * 90]


@given(st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", min_codepoint=1)))
def test_a_text_reaches_the_command_as_it_was_typed(text):
    command = command_line("rondine-predict", {"model_dir": "m", "text": text})
    assert options_of(PredictOptions, command).text == text


@pytest.mark.parametrize("home", ["", "elsewhere"])
def test_the_shown_command_does_the_same_in_a_shell(tmp_path, monkeypatch, home):
    monkeypatch.setenv("HOME", str(tmp_path / home))
    (workdir := tmp_path / "my 'work'").mkdir()
    echo = "import json, os, sys; print(json.dumps([os.getcwd(), *sys.argv[1:]]))"
    script = for_a_terminal(workdir, [[sys.executable, "-c", echo, *AWKWARD]])
    assert json.loads(subprocess.check_output(["sh", "-c", script])) == [str(workdir), *AWKWARD]
