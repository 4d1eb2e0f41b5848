"""The preview, the curves, and users' text in every view."""

import json
import shutil
from html.parser import HTMLParser

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.errors import UserError
from beam_pipelines.normalize import NormalizeOptions, normalize
from tests.trainer.web import stand_ins
from tests.trainer.web.stand_ins import metrics
from trainer.prediction import results
from trainer.web import submissions, views
from trainer.web.jobs import Job
from trainer.web.model_process import PredictionRequest
from trainer.web.preview import column_names, preview
from trainer.web.progress import LossChart, TrainingProgress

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


def preview_of(*paths, **flags):
    return preview(PrepareOptions(input=list(map(str, paths)), output="unused", **flags))


def words_of(html):
    return " ".join(Parsed(html).text.split())


def test_the_preview_normalizes_as_the_command_does(tmp_path):
    posts = ["@ada guarda https://example.org #ForzaRoma", "Che BELLO :D"]
    (path := tmp_path / "a.csv").write_text("n;testo\n1;{}\n2;{}\n".format(*posts))
    samples = preview_of(path, language="none").rows
    assert [each.raw for each in samples] == posts
    expected = list(normalize(NormalizeOptions(language="none"), posts))
    assert [each.normalized for each in samples] == expected
    assert ["".join(each.pieces).replace("▁", " ").strip() for each in samples] == expected


def test_the_preview_of_a_book_is_its_start_and_names_a_wrong_encoding(tmp_path):
    (path := tmp_path / "book.txt").write_text("Ab\n" * 100_000)
    [sample] = preview_of(path, profile="none", layout="continuous", tokenizer="char").rows
    assert sample.pieces == [*"Ab\n" * 100, "…"]
    path.write_bytes("perché\nno\n".encode("cp1252"))
    shown = views.render("preview", preview=preview_of(path, profile="none"))
    assert "Record 1 of book.txt will be left out: not valid utf-8" in shown


@pytest.mark.parametrize("packing", ["zip", "gztar"])
def test_the_preview_reads_an_archive_beside_another_file(tmp_path, packing):
    stand_ins.write(tmp_path, {"in/README.md": b"a note", "in/a.csv": b"id,text\n1,uno\n2,due\n"})
    archive = shutil.make_archive(tmp_path / "posts", packing, tmp_path / "in")
    (other := tmp_path / "b.jsonl").write_text('{"body": "tre"}\n')
    found = preview_of(archive, other, profile="none", tokenizer="char")
    assert [each.raw for each in found.rows] == ["uno", "tre", "due"]
    assert column_names([archive, other]) == ["id", "text", "body"]


def test_the_preview_asks_for_a_time_column_where_the_command_would(tmp_path):
    (path := tmp_path / "a.csv").write_text("date,text\n01/02/2024,uno\n03/04/2024,due\n")
    with pytest.raises(UserError) as refusal:
        preview_of(path, profile="none", tokenizer="char")
    assert "“Time column” = :dmy" in views.notice(str(refusal.value), "refusal")
    assert len(preview_of(path, profile="none", tokenizer="char", time_field=":dmy").rows) == 2
    assert column_names([path]) == ["date", "text"]


def test_the_preview_leaves_out_other_languages(tmp_path):
    (path := tmp_path / "a.csv").write_text("lang,text\nen,one\nit,due\nfr,trois\n")
    found = preview_of(path, profile="none", tokenizer="char", keep_languages="it")
    assert [each.raw for each in found.rows] == ["due"]
    assert "2 of the first 3 posts are in other" in views.render("preview", preview=found)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx", "parquet"])
def test_columns_are_offered_for_every_kind_of_table(tmp_path, suffix):
    names, path = ["id", "l'umore 2", "scritto da: x"], tmp_path / f"table.{suffix}"
    rows = [[n, "bene" if n % 2 else "male", f"il post numero {n} di oggi"] for n in range(5)]
    records = [dict(zip(names, row, strict=True)) for row in rows]
    if suffix == "csv":
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in [names, *rows]))
    elif suffix == "jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif suffix == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(records), path)
    else:
        book = openpyxl.Workbook()
        for row in [names, *rows]:
            book.active.append(row)
        book.save(path)
    assert column_names([path]) == names


def test_plain_text_has_no_columns(tmp_path):
    (path := tmp_path / "posts.txt").write_text("ciao, come va\nbene grazie\n")
    assert column_names([path]) == []


def test_the_columns_of_a_table_with_no_header_are_numbered(tmp_path):
    (path := tmp_path / "a.csv").write_text("ciao a tutti voi,pos\nche brutta giornata,neg\n" * 2)
    assert column_names([path]) == ["1", "2"]
    path.write_text("chi,cosa\nanna,ciao a tutti voi\nluca,che brutta giornata\n")
    assert column_names([path]) == ["chi", "cosa", "1", "2"]  # Only its owner can tell.


def test_a_long_run_is_thinned_but_keeps_its_ends_and_its_best_checkpoint(tmp_path):
    for step, selection_loss in enumerate([2, 1, 3, None]):
        stand_ins.checkpoint(tmp_path, step=step, selection_loss=selection_loss)
    lines = metrics(range(1, 20_001), "train") + metrics([7], "eval")
    stand_ins.write(tmp_path, {"metrics.jsonl": lines})
    run = TrainingProgress.read(tmp_path)
    assert len(run.train) <= 301
    assert [run.train[0]["step"], run.train[-1]["step"], run.eval[0]["step"]] == [1, 20_000, 7]
    assert run.best.step == 1


@given(st.lists(st.floats(0, 1e6, width=32), min_size=1, max_size=20), st.integers(0, 10**6))
def test_every_point_is_inside_the_axes_and_a_lower_loss_is_lower(losses, steps_left):
    chart = LossChart.lay_out({"train": list(enumerate(losses, 1))}, len(losses) + steps_left)
    across, down = zip(*chart.curves["train"], strict=True)
    assert 0 <= min(across) <= max(across) <= 100
    assert 0 <= min(down) <= max(down) <= 100
    assert down[losses.index(min(losses))] == max(down)
    assert 2 <= len(chart.loss_ticks) <= 7
    assert len(chart.step_ticks) <= 5  # A phone has room for no more.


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


def scored(app, label, step=1, lead=(0.1, 0.4)):
    """The view of a classifier whose checkpoint is of step 1."""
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
    assert "Macro F10.750 95% interval0.700 – 0.800 Baseline's macro F10.500" in shown
    assert "a23 0.1000.2000.300 b27 0.4000.5000.600" in shown
    assert "true ↓ predicted →ab a 11 12 b 13 14" in shown
    assert "The model beats the baseline" in shown
    assert "may be chance" in words_of(scored(app, "a", lead=(-0.1, 0.4)))
    assert "Macro F1" not in words_of(scored(app, "a", step=2))


def test_markup_is_text_in_every_view(app):
    def answered(result, generates=False):
        command = ["rondine-predict", "--model_dir=a", "--text="]
        return views.prediction(app, PredictionRequest(command, generates, result=result))

    (path := app.folders.uploads / "a.txt").write_text(MARKUP)
    (app.folders.exports / "a.csv").touch()
    app.jobs.start(job := Job("label", MARKUP, "exports/a.csv", [["rondine-predict", MARKUP]]))
    app.jobs.wait()
    shown = [
        views.error_notice(app, UserError(MARKUP)),
        views.render("preview", preview=preview_of(path, profile="none")),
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


def test_byte_level_tokens_are_shown_as_the_text_they_stand_for(tmp_path):
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(
        ["un caffè"] * 3, special_tokens=["<|endoftext|>"], show_progress=False
    )
    learner.save(tokenizer := str(tmp_path / "tokenizer.json"))
    (path := tmp_path / "posts.txt").write_text("un caffè", "utf-8")
    [sample] = preview_of(path, profile="none", tokenizer=tokenizer).rows
    assert sample.pieces == ["un", "▁caffè"]
