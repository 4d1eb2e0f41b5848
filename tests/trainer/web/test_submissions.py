"""What a form's values become: a command, or a refusal in the page's words."""

import shutil

import pytest

from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.input_files import zip_of
from tests.trainer.web import stand_ins
from trainer.model_folder.checkpoints import Details
from trainer.web import submissions
from trainer.web.messages import page_message, with_field_labels
from trainer.web.state import AppState, PageSettings

LATE_ACCENT = ("ciao a tutti\n" * 20_000 + "perché\n").encode()
FILE = {"input": ["uploads/posts.csv"]}
USUAL = {
    submissions.prepare_job: FILE,
    submissions.train_job: {"data": "data/posts", "model": "bert-tiny"},
    submissions.label_job: {
        "model_dir": "models/bart-tiny",
        "input": "uploads/posts.csv",
        "format": "csv",
    },
    submissions.finetune_job: {
        "init_checkpoint": "models/bert-tiny",
        "train_file": "uploads/posts.csv",
        "label_field": ["label"],
    },
    submissions.prediction_request: {"model_dir": "models/bert-tiny", "text": "a [MASK]"},
    submissions.sample_job: {"input": "uploads/posts.csv", "exclude": []},
    submissions.estimate_job: {"input": "uploads/posts.csv", "labels": ["uploads/posts.csv"]},
    submissions.export_job: {"model_dir": "models/bert-tiny"},
}


def lines(app, build, **values):
    built = build(app, USUAL[build] | values)
    return list(
        map(
            " ".join, [built.command] if build is submissions.prediction_request else built.commands
        )
    )


def test_only_what_was_set_becomes_a_flag(app):
    assert lines(app, submissions.train_job, layers="3", heads=None, bias="true") == [
        "rondine-train --data=data/posts --model=bert-tiny --layers=3 "
        "--save_checkpoints_steps=200 --model_dir=models/posts-bert-tiny"
    ]


def test_settings_reach_the_commands(app, tmp_path):
    app.save_settings(PageSettings("sets", "../lent", "cpu", "float32"))
    assert lines(app, submissions.prepare_job)[0].endswith(" --output=sets/posts")
    for build in (submissions.train_job, submissions.finetune_job):
        last = lines(app, build, name="m")[-1]
        assert last.endswith(f" --model_dir={tmp_path}/lent/m --device=cpu --precision=float32")
    for build in (submissions.label_job, submissions.prediction_request):
        assert lines(app, build)[0].endswith(" --device=cpu")


def test_posts_for_a_model_are_never_left_unmasked_but_a_book_is(app):
    [posts] = lines(app, submissions.prepare_job, base_model="models/gpt-nano", layout="packed")
    assert "--base_model=models/gpt-nano" in posts
    assert "--profile" not in posts
    [book] = lines(app, submissions.prepare_job, base_model="models/gpt-nano", layout="continuous")
    assert "--profile=none" in book


def test_a_dataset_leads_on_to_the_model_that_it_was_prepared_for(app):
    job = submissions.prepare_job(app, FILE | {"base_model": "models/bert-tiny"})
    job.state = "done"
    app.jobs._save(job)
    assert submissions.base_model_of(AppState(app.folders), job.output) == "models/bert-tiny"
    assert submissions.base_model_of(app, "data/posts") is None
    assert lines(
        app, submissions.train_job, init_checkpoint="models/bert-tiny", layers="3", name="m"
    ) == ["rondine-train --data=data/posts --init_checkpoint=models/bert-tiny --model_dir=models/m"]


def test_each_file_keeps_its_own_settings(app):
    stand_ins.write(app.folders.uploads, {"old.csv": "a,b\n1,perché\n".encode("cp1252")})
    old = {"encoding": "cp1252", "text_field": "2", "time_field": "a", "date_order": ":dmy"}
    settings = {"file_settings": {"uploads/old.csv": old}}
    [line] = lines(app, submissions.prepare_job, exclude=["uploads/old.csv"], **settings)
    assert line.startswith(
        "rondine-prepare --input=uploads/posts.csv "
        "--exclude=uploads/old.csv::text_field=2::time_field=a:dmy::encoding=cp1252 --output="
    )
    files = {"train_file": ["uploads/old.csv"], "test_file": "uploads/posts.csv"}
    [line] = lines(app, submissions.finetune_job, **files, **settings)
    assert "--test_file=uploads/posts.csv::text_field=::encoding= " in line
    assert "--text_field=2 --encoding=cp1252" in line


def test_a_sheet_and_the_table_of_its_posts_lead_to_each_other(app):
    drawn = submissions.sample_job(app, USUAL[submissions.sample_job])
    labelled = submissions.label_job(app, USUAL[submissions.label_job])
    (app.folders.workdir / drawn.output).write_text("id,text,chance,label")
    for job in (drawn, labelled):
        job.state = "done"
        app.jobs._save(job)
    app = AppState(app.folders)
    assert submissions.sheets_drawn_from(app, labelled.output) == ["exports/posts-sheet.csv"]
    assert submissions.sheets_drawn_from(app, "data/posts") == []
    posts = submissions.posts_of_sheets(app, [drawn.output])
    assert submissions.latest_table_of(app, posts) == "exports/posts-labelled.csv"


def test_a_classifier_leads_through_a_dataset_to_a_student_that_asks_it(app):
    models = app.folders.workdir / "models"
    for name in ("teacher", "student"):
        stand_ins.model(models / name, "bert-tiny", **stand_ins.CLASSIFIER)
    stand_ins.checkpoint(models / "student", step=2, details=Details(teacher="teacher"))
    assert lines(app, submissions.prepare_job, base_model="models/teacher")
    values = {"teacher": "models/teacher", "data": "data/posts", "test_file": "uploads/posts.csv"}
    assert " ".join(submissions.distill_job(app, values).commands[0]) == (
        "rondine-distill --teacher=models/teacher --data=data/posts "
        "--test_file=uploads/posts.csv --model_dir=models/teacher-student"
    )
    with pytest.raises(UserError, match="is no classifier"):
        submissions.distill_job(app, values | {"teacher": "models/bert-tiny"})
    hidden = {"teacher": "models/teacher", "cross_fitted": True}
    [student] = lines(app, submissions.label_job, model_dir="models/student", **hidden)
    [teacher] = lines(app, submissions.label_job, model_dir="models/teacher", **hidden)
    assert "--teacher=models/teacher" in student
    assert "--teacher" not in teacher
    assert "cross_fitted" not in student + teacher


def test_only_a_model_that_can_do_a_step_is_offered_for_it(app):
    stand_ins.model(app.folders.workdir / "models/bart-untaught", "bart-tiny")
    catalog = app.catalog
    assert list(filter(catalog.can_label, catalog.paths("model"))) == ["models/bart-tiny"]
    refused = [model for model in catalog.paths("model") if not catalog.can_finetune(model)]
    assert refused == ["models/gpt-nano"]


@pytest.mark.parametrize("state", ["failed", "stopped", "done"])
def test_only_a_failed_job_leaves_its_name_free(app, state):
    stand_ins.past_job(app.jobs, "train", "models/bert-tiny", state)
    app = AppState(app.folders)
    if state == "failed":
        [line] = lines(app, submissions.train_job, name="bert-tiny", learning_rate="1e-5")
        assert "--learning_rate=1e-5" in line
        assert line.endswith("--model_dir=models/bert-tiny")
    else:
        with pytest.raises(UserError, match="already exists"):
            lines(app, submissions.train_job, name="bert-tiny")


@pytest.mark.parametrize(
    ("name", "content", "encoding", "words"),
    [
        ("a.csv", b"\xef\xbb\xbf\r\n", None, "a.csv is empty. Choose another file in “{}”."),
        ("a.PNG", b"\x89PNG\0", None, "and not posts. Choose another file in “{}”."),
        ("a.txt", LATE_ACCENT, "cp1252", "is in UTF-8, and “Encoding” = cp1252 would garble"),
        ("a.zip", zip_of({"b.txt": LATE_ACCENT}), "cp1252", "b.txt is in UTF-8"),
        ("a.txt", b"ciao", "klingon", "a.txt: “Encoding” = klingon is not known"),
    ],
    ids=["empty", "a picture", "UTF-8", "UTF-8 in a zip", "an unknown encoding"],
)
def test_a_bad_file_is_refused_with_its_own_field(app, name, content, encoding, words):
    (app.folders.uploads / name).write_bytes(content)
    path = f"uploads/{name}"
    for build, values, field in [
        (submissions.prepare_job, {"input": ["uploads/posts.csv", path]}, "Files"),
        (submissions.finetune_job, {"test_file": path}, "Test table"),
    ]:
        with pytest.raises(UserError) as refusal:
            lines(app, build, file_settings={path: {"encoding": encoding or ""}}, **values)
        assert words.format(field) in with_field_labels(page_message(refusal.value))


@pytest.mark.parametrize(
    "build",
    [
        submissions.train_job,
        submissions.finetune_job,
        submissions.label_job,
        submissions.prediction_request,
    ],
)
def test_a_deleted_folder_is_named_plainly(app, build):
    for folder in ("data", "models"):
        shutil.rmtree(app.folders.workdir / folder)
    with pytest.raises(UserError, match=r"no file or folder (data|models)/.*deleted"):
        lines(app, build)


@pytest.mark.parametrize(
    ("build", "values", "words"),
    [
        (submissions.prepare_job, {"input": []}, "Choose or upload a file"),
        (
            submissions.prepare_job,
            {"eval_fraction": "5"},
            "“Eval share” = 5.0 must be between 0 and 0.9.",
        ),
        (
            submissions.prepare_job,
            {"eval_fraction": "0,1"},
            "“Eval share” must be a number, such as 0.001",
        ),
        (submissions.prepare_job, {"language": "klingon"}, "“Hashtag language” = klingon"),
        (submissions.prepare_job, {"tokenizer": "../secret.txt"}, "one of the listed tokenizers"),
        (submissions.train_job, {"data": None}, "Make one in the Prepare tab"),
        (submissions.train_job, {"data": "uploads"}, "not a finished dataset"),
        (submissions.train_job, {"data": "data/book"}, "A BERT learns from posts"),
        (submissions.train_job, {"model": "../secret.txt"}, "Choose a preset"),
        (submissions.train_job, {"num_train_steps": "0"}, "“Steps” = 0 must be at least 1."),
        (submissions.train_job, {"num_train_steps": "1,000"}, "“Steps” must be a whole number"),
        (submissions.train_job, {"heads": "3"}, "“Heads”"),
        (submissions.train_job, {"context": "64"}, "“Context” = 64 is less than the 128 tokens"),
        (submissions.train_job, {"learning_rate": "nan"}, "“Learning rate” = nan"),
        (submissions.train_job, {"min_learning_rate": "1"}, "above the peak rate"),
        (
            submissions.train_job,
            {"gradient_accumulation_steps": "5"},
            "“Batch” = 16 must be a multiple",
        ),
        (
            submissions.prepare_job,
            {"keep_languages": "xx9"},
            "“Keep languages”: xx9 names no language",
        ),
        (
            submissions.prepare_job,
            {"base_model": "models/bert-tiny", "layout": "continuous"},
            "A BERT learns from posts",
        ),
        (submissions.prepare_job, {"base_model": "models/typo"}, "no file or folder"),
        (
            submissions.finetune_job,
            {"init_checkpoint": "owner/typo"},
            "owner/typo is not a folder, and",
        ),
        (submissions.label_job, {"model_dir": "models/bert-tiny"}, "has learnt no labels"),
        (submissions.label_job, {"model_dir": "owner/typo"}, "owner/typo is not a folder, and"),
        (submissions.prediction_request, {"model_dir": "owner/typo"}, "Hugging Face hub"),
        (submissions.label_job, {"format": "csv/../x"}, "one of the listed formats"),
        (
            submissions.prediction_request,
            {"model_dir": "models/bart-tiny", "text": None},
            "Write a text first",
        ),
        (
            submissions.prediction_request,
            {"model_dir": "models/gpt-nano", "num_samples": "21"},
            "at most 20",
        ),
        (submissions.finetune_job, {"init_checkpoint": "models/gpt-nano"}, "is a GPT"),
        (submissions.prediction_request, {"text": "no mask"}, "Write [MASK]"),
        (submissions.prediction_request, {"text": "[MASK]\0"}, "“Text” holds a NUL"),
        (submissions.prediction_request, {"text": "[MASK]" * 20_000}, "“Text” is too long"),
        (submissions.sample_job, {"size": "0"}, "“Size” = 0 must be at least 1"),
        (submissions.estimate_job, {"labels": []}, "Choose a sheet in “Filled sheets”"),
        (submissions.export_job, {"model_dir": None}, "There is no model yet"),
    ],
)
def test_impossible_settings_are_refused(app, build, values, words):
    with pytest.raises(UserError) as refusal:
        lines(app, build, **values)
    assert words in with_field_labels(page_message(refusal.value))


@pytest.mark.parametrize("build", USUAL)
def test_no_field_leads_outside(app, build):
    assert lines(app, build)
    more = {
        submissions.prepare_job: {"base_model": "", "exclude": []},
        submissions.train_job: {"init_checkpoint": ""},
        submissions.finetune_job: {"eval_file": "", "test_file": ""},
    }
    usual = USUAL[build] | more.get(build, {})
    for field in usual.keys() - {"model", "format", "label_field", "text"}:
        outside = ["../secret.txt"] if isinstance(usual[field], list) else "../secret.txt"
        with pytest.raises(UserError, match="outside the folders"):
            lines(app, build, **{field: outside})
    if build in more:
        with pytest.raises(UserError, match="cannot be a name"):
            lines(app, build, name="../x")
