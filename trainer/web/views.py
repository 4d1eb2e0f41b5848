"""Renders everything that the page shows as HTML. The templates escape all text."""

import csv
import re
import time
from typing import Any, Literal

import jinja2
from markupsafe import Markup

from beam_pipelines.core.reading.spreadsheets import unguarded
from trainer.model_folder import score_notes
from trainer.web.jobs import Job
from trainer.web.messages import page_message, with_field_labels
from trainer.web.model_process import PredictionRequest
from trainer.web.progress import LossChart, TrainingProgress
from trainer.web.state import AppState

_PRINTED_SCORES = re.compile(
    r"^\w+ score(?: of step [\d,]+)?, on .*?(?:\n\n|\Z)", re.MULTILINE | re.DOTALL
)
_PRINTED_SHARES = re.compile(r"^.*: [\d,]+ posts, [\d,]+ labels.*(\n  .*)+", re.MULTILINE)


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("trainer.web"), autoescape=True, trim_blocks=True
)
_TEMPLATES.globals["score_notes"] = score_notes
_TEMPLATES.filters |= {
    "number": "{:,}".format,
    "score": "{:.3f}".format,
    "percent": "{:.1%}".format,
    "duration": _format_duration,
    "with_field_labels": with_field_labels,
}


def render(template: str, **values: Any) -> Markup:
    return Markup(_TEMPLATES.get_template(f"{template}.html").render(values))


def notice(text: str, tone: Literal["good", "warning", "refusal", "empty"]) -> Markup:
    """Renders a message in a box. `tone` is its CSS class."""
    return render("notice", text=text, tone=tone)


def error_notice(app: AppState, error: Exception) -> Markup:
    """Renders an error, with its paths made relative to the work folder."""
    return notice(page_message(error).replace(f"{app.folders.workdir}/", ""), "refusal")


def job_status(app: AppState, job: Job) -> Markup:
    """Renders a job's name and state, with its error if it failed."""
    error = error_notice(app, app.jobs.error(job)) if job.state == "failed" else ""
    return render("status", job=job, error=error, seconds=time.time() - job.started_at)


def prepare_result(app: AppState, job: Job) -> Markup:
    if job.state != "done":
        return _working(app, job, "Preparing")
    return render("dataset", job=job, dataset=app.catalog.dataset(job.output)) + _remarks(app, job)


def training_result(app: AppState, job: Job) -> Markup:
    """Renders the losses of a training or fine-tuning job so far, and its scores at the end."""
    folder = app.folders.resolve(job.output)
    # The folds are trained one by one, after the model itself.
    fold = len(list(folder.glob("folds/*"))) if job.is_active else 0
    run = TrainingProgress.read(folder / f"folds/{fold}" if fold else folder)
    if not run.train:
        activity = f"Getting fold {fold} ready" if fold else "Getting the model ready"
        return _working(app, job, activity) + _remarks(app, job)
    latest = run.train[-1]
    total_steps = latest["step"] + latest.get("steps_left", 0)
    curves = {
        split: [(line["step"], line["loss"]) for line in lines]
        for split, lines in {"train": run.train, "eval": run.eval}.items()
    }
    chart = LossChart.lay_out(curves, total_steps)
    remarks = _remarks(app, job, hidden=_PRINTED_SCORES if run.has_scores else None)
    return render(
        "training",
        job=job,
        run=run,
        total_steps=total_steps,
        chart=chart,
        fold=fold,
        remarks=remarks,
    )


def label_result(app: AppState, job: Job) -> Markup:
    if job.state != "done":
        return _working(app, job, "Labelling")
    caption = f"By {job.flag('model_dir')}, from {job.flag('input')}."
    return download_link(app, job.output, caption) + _remarks(app, job)


def sample_result(app: AppState, job: Job) -> Markup:
    if job.state != "done":
        return _working(app, job, "Drawing")
    return download_link(app, job.output, f"From {job.flag('input')}.") + _remarks(app, job)


def estimate_result(app: AppState, job: Job) -> Markup:
    """Renders the figure and the table of shares, and what the command says that it counted."""
    if job.state != "done":
        return _working(app, job, "Estimating")
    table = app.folders.resolve(job.output)
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = [
            {name: unguarded(cell) for name, cell in row.items()} for row in csv.DictReader(file)
        ]
    remarks = _remarks(app, job, hidden=_PRINTED_SHARES)
    return render("estimate", job=job, stem=table.stem, rows=rows, remarks=remarks)


def export_result(app: AppState, job: Job) -> Markup:
    if job.state != "done":
        return _working(app, job, "Exporting")
    caption = f"The last export, of {job.flag('input')}. Its README shows how to load it."
    # An earlier release stored the unzipped folder as the output.
    return download_link(app, f"{job.output.removesuffix('.zip')}.zip", caption)


def prediction(app: AppState, request: PredictionRequest) -> Markup:
    """Renders the Try tab's answer, or as much of it as has arrived."""
    if request.error:
        return error_notice(app, request.error)
    if request.result or request.partial_samples:
        return render("generation" if request.is_generation else "prediction", request=request)
    if request.is_stopped:
        return notice("It was stopped before it had an answer.", "empty")
    return render("working", activity=f"Asking {request.options.model_dir}", log="")


def _working(app: AppState, job: Job, activity: str) -> Markup:
    """Renders the end of a job's log while the job is active, and nothing after that."""
    if not job.is_active:
        return Markup()
    return render("working", activity=activity, log=app.jobs.log(job))


def _remarks(app: AppState, job: Job, hidden: re.Pattern[str] | None = None) -> Markup:
    """Renders what a job said as it ran, once it has ended without an error.

    `hidden` matches the part that the page draws itself.
    """
    if job.state not in ("done", "stopped"):
        return Markup()
    text = app.jobs.remarks(job).replace(f"{app.folders.workdir}/", "")
    if hidden:
        text = hidden.sub("", text)
    # A job that was resumed has said some things twice. Indented lines belong to the one above.
    remarks = dict.fromkeys(filter(str.strip, re.split(r"\n(?! )", text)))
    return render("remarks", lines=[line for remark in remarks for line in remark.splitlines()])


def download_link(app: AppState, path: str, caption: str = "") -> Markup:
    file = app.folders.resolve(path)
    size = file.stat().st_size
    return render("download", name=file.name, size=size, caption=caption)
