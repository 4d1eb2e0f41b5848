"""The two tabs that use a trained model: Predict, for a table, and Try, for one text."""

from functools import partial
from typing import Any, NamedTuple

import gradio as gr

from beam_pipelines.errors import UserError
from trainer.families import family_of
from trainer.families.family import DECODER, ENCODER, ENCODER_DECODER
from trainer.web import pickers, views
from trainer.web.catalog import Catalog
from trainer.web.commands import as_shell_script
from trainer.web.form import (
    ErrorBox,
    Form,
    TabContext,
    Updates,
    command_box,
    form_and_result_columns,
    listen,
    scroll_to_result,
)
from trainer.web.job_panel import JobPanel, NextStep
from trainer.web.model_process import PredictionRequest
from trainer.web.state import AppState, FormValues
from trainer.web.submissions import (
    TABLE_FORMATS,
    export_job,
    label_job,
    posts_of_sheets,
    prediction_request,
)


class _TryMode(NamedTuple):
    """What the Try tab shows for one sort of model."""

    button_label: str
    text_hint: str
    example: str
    flags: tuple[str, ...] = ()  # Only these are sent, since a model refuses those of others.


_FILL_MASKS = _TryMode("Fill the masks", "Write [MASK] in place of a word.", "Buongiorno a [MASK]!")
_REWRITE = _TryMode(
    "Rewrite",
    "Write [MASK] in place of some words. After a table of pairs, write a source text.",
    "Buongiorno a [MASK]!",
    flags=("num_beams",),
)
_CLASSIFY = _TryMode("Classify", "A raw post, as it was written.", "Che bella giornata!")
_GENERATE = _TryMode(
    "Generate",
    "The start of a text. It may be blank.",
    "",
    flags=("num_samples", "max_new_tokens", "temperature", "top_k"),
)
_LANGUAGE_MODEL_MODES = {ENCODER: _FILL_MASKS, ENCODER_DECODER: _REWRITE, DECODER: _GENERATE}
_EXAMPLES = {mode.example for mode in (_CLASSIFY, *_LANGUAGE_MODEL_MODES.values())}

_REFRESH_SECONDS = 0.5
_QUICK_ANSWER_SECONDS = 0.5  # A click waits this long, which spares a quick answer a refresh.


def build_label_tab(tab: TabContext) -> None:
    """Predict runs a classifier on a table, and offers the table with its answers to download."""
    app, form = tab.app, tab.form
    form_column, result_column = form_and_result_columns()
    with form_column:
        model_field = pickers.folder_picker(
            tab, form, "model_dir", "model", is_offered=app.catalog.can_label, label="Model"
        )
        info = "No post is labelled by a model that learnt it, so its label can correct the shares."
        cross_fitted_field = form.add(
            "cross_fitted", gr.Checkbox, value=True, visible=False, info=info
        )
        teacher_field = pickers.folder_picker(
            tab,
            form,
            "teacher",
            "model",
            blank_label="None",
            is_offered=app.catalog.is_classifier,
            visible=False,
            info="It labels the posts that the student is unsure of, which takes longer.",
        )
        info = "A table, any other file of posts, or a dataset."
        pickers.file_picker(tab, form, "input", offered=Catalog.posts, info=info)
        formats = [(label, suffix) for suffix, label in TABLE_FORMATS.items()]
        form.add("format", gr.Radio, label="Save as", choices=formats, value="csv")
        error_box = ErrorBox(app)
        start_button = gr.Button("Label the table", variant="primary")
    with result_column, gr.Column(elem_classes="card"):
        next_steps = [
            NextStep("Estimate shares", "estimate.input"),
            NextStep("Draw a sheet", "sample.input"),
        ]
        placeholder = "Your table will appear here to download, with a label for every row."
        panel = JobPanel(
            tab, "label", views.label_result, placeholder=placeholder, next_steps=next_steps
        )
    panel.start_on_click(start_button, form, label_job, error_box)

    def adapt_to_model(model: str | None, posts: str | None) -> Updates:
        """Shows the fields that apply to the model, and suggests the posts of its sheet."""
        jobs = [job for job in app.jobs.of_kind("finetune") if job.output == model]
        source = posts_of_sheets(app, [job.flag("train_file") or "" for job in jobs])
        return {
            cross_fitted_field: gr.update(visible=app.catalog.has_folds(model or "")),
            teacher_field: gr.update(visible=app.catalog.is_student(model or "")),
            posts_field: source if source and not posts else gr.skip(),
        }

    def suggest_teacher(model: str | None) -> str | None:
        jobs = (job for job in app.jobs.of_kind("distill") if job.output == model)
        return next((job.flag("teacher") for job in jobs), "")

    posts_field = form.fields["input"]
    outputs = [cross_fitted_field, teacher_field, posts_field]
    listen(
        [model_field.change, *tab.open_events], adapt_to_model, [model_field, posts_field], outputs
    )
    listen([model_field.change], suggest_teacher, model_field, teacher_field)


def build_try_tab(tab: TabContext) -> None:
    """Try fills masks, classifies or writes, whichever the model does. It also exports it."""
    app, form = tab.app, tab.form
    form_column, result_column = form_and_result_columns()
    with form_column:
        model_field = pickers.folder_picker(tab, form, "model_dir", "model", label="Model")
        text_field = form.add(
            "text", gr.Textbox, value=_FILL_MASKS.example, info=_FILL_MASKS.text_hint, lines=3
        )
        with gr.Column(visible=False) as sampling_fields:
            with gr.Row():
                form.number("num_samples", 1)
                form.number("max_new_tokens", 200, label="Length in tokens")
            with gr.Row():
                form.number("temperature", 0.8, info="0 takes the likeliest token.")
                form.number("top_k", placeholder="all", info="Draw from this many tokens.")
        beams_field = form.number("num_beams", 1, visible=False)
        error_box = ErrorBox(app)
        start_button = gr.Button(_FILL_MASKS.button_label, variant="primary")
    with result_column, gr.Column(elem_classes="card"):
        _add_answer_panel(tab, form, [start_button.click, text_field.submit], error_box)
    # The download stands beside its button, so that no long answer can push it out of view.
    with form_column:
        export_error_box = ErrorBox(app)
        export_button = gr.Button("Export for Hugging Face", size="md")
        export_panel = JobPanel(tab, "export", views.export_result, has_history=False)

    def adapt_to_model(model: str | None, text: str) -> Updates:
        mode = _try_mode(app, model)
        text_update = gr.update(info=mode.text_hint)
        # A value is sent only if it differs, since it would undo whatever was typed meanwhile.
        if text in _EXAMPLES and text != mode.example:
            text_update["value"] = mode.example
        return {
            text_field: text_update,
            sampling_fields: gr.update(visible=mode is _GENERATE),
            beams_field: gr.update(visible=mode is _REWRITE),
            start_button: mode.button_label,
        }

    outputs = [text_field, sampling_fields, beams_field, start_button]
    listen([model_field.change], adapt_to_model, [model_field, text_field], outputs)
    export_panel.start_on_click(export_button, form, export_job, export_error_box)


def _add_answer_panel(
    tab: TabContext, form: Form, submit_events: list[Any], error_box: ErrorBox
) -> None:
    """Adds the result side of Try, which follows the last request until it ends."""
    app = tab.app
    with gr.Row(elem_classes="actions"):  # It stands above the answer, which may be growing.
        stop_button = gr.Button("Stop", size="md", visible=False)
    body = gr.HTML(apply_default_css=False, elem_id="try-answer")
    command = command_box()
    timer = gr.Timer(_REFRESH_SECONDS, active=False)

    def refresh(wait_seconds: float = 0) -> Updates:
        request = app.model_process.last_request
        if not request:
            return {body: views.notice("The model's answer will appear here.", "empty")}
        is_active = not request.ended.wait(wait_seconds)
        script = as_shell_script(app.folders.workdir, [request.command])
        return {
            body: views.prediction(app, request),
            stop_button: gr.update(visible=is_active),
            command: gr.update(visible=True, value=script),
            timer: gr.Timer(timer.value, active=is_active),
        }

    def submit(values: FormValues) -> Updates:
        try:
            app.model_process.submit(_request_for_mode(app, values))
        except (UserError, OSError) as error:
            return error_box.show(error)
        return error_box.hide() | refresh(_QUICK_ANSWER_SECONDS)

    def stop() -> Updates:
        app.model_process.stop_request()
        return refresh(_QUICK_ANSWER_SECONDS)

    outputs = [body, stop_button, command, timer]
    submitted = form.listen(submit_events, submit, [*error_box.outputs, *outputs])
    scroll_to_result(submitted, body)
    error_box.recheck_on_change(form, partial(_request_for_mode, app))
    listen([*tab.open_events, timer.tick], lambda: refresh(), None, outputs)
    listen([stop_button.click], stop, None, outputs)


def _try_mode(app: AppState, model: str | None) -> _TryMode:
    try:
        config = app.catalog.config(model or "")
    except (UserError, OSError):  # Running it says why.
        return _FILL_MASKS
    return _CLASSIFY if config.is_classifier else _LANGUAGE_MODEL_MODES[family_of(config).kind]


def _request_for_mode(app: AppState, values: FormValues) -> PredictionRequest:
    """Returns the form's request, without the fields that are hidden for its model."""
    flags = ("model_dir", "text", *_try_mode(app, values["model_dir"]).flags)
    return prediction_request(app, {flag: values[flag] for flag in flags})
