"""The views show a run's figures and errors, and escape users' text."""

from html.parser import HTMLParser

import pytest
from msgspec.structs import replace

from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.errors import UserError
from tests.trainer.web import stand_ins
from tests.trainer.web.stand_ins import metrics
from trainer.prediction import results
from trainer.web import submissions, views
from trainer.web.jobs import Job
from trainer.web.model_process import PredictionRequest
from trainer.web.preview import preview

MARKUP = "<img src=x onerror=alert(1)>"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = {}, ""
        self.feed(str(html))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] = dict(attributes)

    def handle_data(self, data):
        self.text += data


def words_of(html):
    return " ".join(Parsed(html).text.split())


def test_a_finished_run_shows_the_checkpoint_that_is_used_with_its_warning(app):
    model = app.folders.workdir / "models/bert-tiny"
    for step, loss in [(10, 7.25), (20, 8.5)]:
        scored = {"loss": loss, "accuracy": loss / 100, "frequency_loss": 7.0}
        stand_ins.checkpoint(model, step=step, selection_loss=loss, metrics=scored)
    lines = metrics(range(1, 21), "train") + metrics([10, 20], "eval")
    stand_ins.write(model, {"metrics.jsonl": lines})
    shown = words_of(
        views.training_result(app, Job("train", "a", "models/bert-tiny", [], state="done"))
    )
    assert "Checkpoint of step10 / 20 Train loss0.100 Eval loss7.250 Eval accuracy7.2%" in shown
    assert "worse than guessing" in shown


@pytest.mark.parametrize(
    ("evaluations", "said", "not_said"),
    [
        ([40], "step 62, which is not yet scored", "scored best"),
        ([40, 62], "Up to step 62, the held-out text scored best at step 40", "not yet"),
    ],
)
def test_a_stopped_run_says_which_steps_were_scored(app, evaluations, said, not_said):
    model = app.folders.workdir / "models/bert-tiny"
    stand_ins.checkpoint(model, step=40, selection_loss=1.0, metrics={"loss": 1.0})
    lines = metrics(range(1, 63), "train") + metrics(evaluations, "eval")
    stand_ins.write(model, {"metrics.jsonl": lines})
    job = Job("train", "a", "models/bert-tiny", [], state="stopped")
    shown = words_of(views.training_result(app, job))
    assert said in shown
    assert not_said not in shown


def test_a_result_has_what_its_job_said_however_long_the_log(app):
    program = """
print("Left out 7 rows with no label.")
for step in range(20_000): print(f"step {step:,}/20,000: loss 1.0, 00:01 left")
print("\\nTest score of step 1, on 9 rows of test.csv.\\nFor each token: accuracy 0.812")
"""
    stand_ins.write(app.folders.workdir, {"models/bart-tiny/metrics.jsonl": metrics([1], "train")})
    app.jobs.start(job := Job("finetune", "a", "models/bart-tiny", [["python", "-c", program]]))
    app.jobs.wait()
    assert words_of(views.training_result(app, job)).startswith(
        "Notes Left out 7 rows with no label. Test score of step 1, on 9 rows of test.csv. "
        "For each token: accuracy 0.812 Training"
    )


def test_an_export_needs_only_its_zip_file_and_names_its_model(app):
    job = replace(submissions.export_job(app, {"model_dir": "models/gpt-nano"}), state="done")
    (app.folders.workdir / job.output).write_bytes(b"zip")
    shown = words_of(views.export_result(app, job))
    assert shown.startswith("Download gpt-nano.zip 3 Bytes. The last export, of models/gpt-nano.")


def scored(app, label, step=1, lead=(0.1, 0.4)):
    """Renders a classifier whose checkpoint is of step 1, and whose scores are of `step`."""
    classes = {label: {"precision": 0.1, "recall": 0.2, "f1": 0.3, "rows": 23}}
    classes["b"] = {"precision": 0.4, "recall": 0.5, "f1": 0.6, "rows": 27}
    column = {"macro_f1": 0.75, "interval": [0.7, 0.8], "accuracy": 0.5, "classes": classes}
    column |= {"confusion": [[11, 12], [13, 14]]}
    column |= {"baseline": {"macro_f1": 0.5, "lead_interval": lead}}
    rows = {"file": label, "rows": 50, "held_out": False, "chose_checkpoint": 0}
    scores = {"step": step, "train": {"rows": 9}, "test": rows | {"columns": {label: column}}}
    scores["eval"] = rows | {"columns": {label: column | {"macro_f1": 0.99}}}
    files = {"metrics.jsonl": metrics([1], "train"), "scores.json": scores}
    stand_ins.write(app.folders.workdir / "models/bert-tiny", files)
    return views.training_result(app, Job("finetune", "a", "models/bert-tiny", [], state="done"))


def test_a_classifier_shows_its_test_scores_beside_the_baseline(app):
    shown = words_of(scored(app, "a"))
    assert "Macro F10.750 95% interval0.700 – 0.800 Accuracy50.0%" in shown
    assert "a23 0.1000.2000.300 b27 0.4000.5000.600" in shown
    assert "true ↓ predicted →ab a 11 12 b 13 14" in shown
    assert "TF-IDF baseline: 0.500. The model beats it by 0.250." in shown
    assert "may be chance" in words_of(scored(app, "a", lead=(-0.1, 0.4)))
    assert "Macro F1" not in words_of(scored(app, "a", step=2))


def test_scores_and_several_labels_have_their_own_measures(app):
    baseline = {"pearson": 0.5, "lead_interval": [-0.1, 0.3]}
    stars = {"pearson": 0.6, "interval": [0.4, 0.7], "rmse": 1.5, "embedding_baseline": baseline}
    tags = {"macro_f1": 0.3, "micro_f1": 0.4, "interval": [0.2, 0.5], "baseline": None}
    tags["classes"] = {"rain": {"precision": 0.1, "recall": 0.2, "f1": 0.3, "rows": 23}}
    rows = {"file": "a.csv", "rows": 60, "held_out": True, "chose_checkpoint": 0, "folds": 5}
    scores = {"step": 1, "eval": rows | {"columns": {"stars": stars, "tags": tags}}}
    files = {"metrics.jsonl": metrics([1], "train"), "scores.json": scores}
    stand_ins.write(app.folders.workdir / "models/bert-tiny", files)
    job = Job("finetune", "a", "models/bert-tiny", [], state="done")
    shown = words_of(views.training_result(app, job))
    assert "cross-validation in 5 folds" in shown
    assert "Pearson's r0.600 95% interval0.400 – 0.700 RMSE1.500 Embedding baseline: 0.500" in shown
    assert "Micro F10.400 ClassRowsPrecisionRecallF1 rain23 0.1000.2000.300 Training" in shown


def test_a_student_stands_beside_its_teacher(app):
    teacher = {"held_out": {"agreement": 0.8, "agreement_together": 0.95}}
    teacher["test"] = {"macro_f1": 0.9, "together": {"macro_f1": 0.85}}
    teacher["posts_a_second"] = {"student": 5000.2, "together": 400.0, "teacher": 100.0}
    scores = {"step": 1, "test": {"macro_f1": 0.7}, "teacher": teacher}
    files = {"metrics.jsonl": metrics([1], "train"), "scores.json": scores}
    stand_ins.write(app.folders.workdir / "models/bert-tiny", files)
    job = Job("distill", "a", "models/bert-tiny", [], state="done")
    assert words_of(views.training_result(app, job)).startswith(
        "StudentWith its teacherTeacher Macro F1 0.7000.8500.900 "
        "The teacher's label 80.0%95.0%100.0% Posts a second 5,000400100"
    )


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (results.Scored("", 3.25), "Score3.25"),
        (results.Labelled("", ["a"], {"a": 0.75, "b": 0.25}), "a 75.0% b 25.0% Labels: a"),
        (
            results.ClassifiedByColumn("", {"n": 2.5, "c": []}, {"n": {}, "c": {"a": 0.25}}),
            "n2.5 c a 25.0% Labels: none",
        ),
    ],
)
def test_try_shows_each_kind_of_answer(app, result, words):
    request = PredictionRequest(
        ["rondine-predict", "--model_dir=a", "--text="], False, result=result
    )
    assert words_of(views.prediction(app, request)) == f"{words} By a."


def test_markup_is_text_in_every_view(app):
    def answered(result, generates=False):
        command = ["rondine-predict", "--model_dir=a", "--text="]
        return views.prediction(app, PredictionRequest(command, generates, result=result))

    (path := app.folders.uploads / "a.txt").write_text(MARKUP)
    options = PrepareOptions(input=[str(path)], output="unused", profile="none")
    (app.folders.exports / "a.csv").touch()
    command = ["python", "-c", f"print({MARKUP!r})"]
    app.jobs.start(job := Job("label", MARKUP, "exports/a.csv", [command]))
    app.jobs.wait()
    shown = [
        views.error_notice(app, UserError(MARKUP)),
        views.render("preview", preview=preview(options)),
        views.job_status(app, job),
        views.label_result(app, replace(job, state="done")),
        answered(results.Filled("", [[results.Candidate(MARKUP, 1)]])),
        answered(results.Classified("", MARKUP, {MARKUP: 1})),
        answered(results.ClassifiedByColumn("", {MARKUP: "a"}, {MARKUP: {"a": 1}})),
        answered(results.Written("", [MARKUP])),
        answered(results.Continued("", [MARKUP]), generates=True),
        answered(results.Skipped(MARKUP, skipped="no_text")),
        scored(app, MARKUP),
    ]
    for page in map(Parsed, shown):
        assert MARKUP in page.text
        assert "img" not in page.tags


@pytest.mark.parametrize("sample", ["giorno", " giorno"])
def test_a_sample_follows_its_prompt(app, sample):
    command = ["rondine-predict", "--model_dir=a", "--text=Buon"]
    request = PredictionRequest(command, is_generation=True, partial_samples=[sample])
    assert words_of(views.prediction(app, request)) == f"Buon{sample} By a."


def test_a_missing_file_is_named_without_an_errno(app):
    with pytest.raises(OSError) as gone:
        views.export_result(
            app,
            replace(submissions.export_job(app, {"model_dir": "models/gpt-nano"}), state="done"),
        )
    assert (
        words_of(views.error_notice(app, gone.value))
        == "exports/gpt-nano.zip has been moved or deleted."
    )


def test_an_error_is_reworded_by_its_code_and_not_by_its_message(app):
    reworded = views.error_notice(app, UserError("Anything.", code="no_mask"))
    assert words_of(reworded) == "There is nothing to fill. Write [MASK] in place of a word."
    kept = views.error_notice(app, UserError("--text has nothing to fill."))
    assert words_of(kept) == "“Text” has nothing to fill."
