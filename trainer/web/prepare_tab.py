"""The Prepare tab turns files into a dataset, and previews their posts before it starts."""

from dataclasses import replace
from functools import partial
from typing import Any

import gradio as gr

from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.errors import UserError
from trainer.web import pickers, views
from trainer.web.catalog import GPT2, HUB_MODELS
from trainer.web.commands import parse_command
from trainer.web.form import ErrorBox, Form, TabContext, form_and_result_columns, listen
from trainer.web.input_files import FILE_SETTINGS, SAMPLE_FILE
from trainer.web.job_panel import JobPanel, NextStep
from trainer.web.preview import preview
from trainer.web.state import AppState, FormValues
from trainer.web.submissions import is_for_distilling, prepare_job

# A choice pairs a label with the flag's value. A blank value leaves the flag out.
_LAYOUTS = [("Posts", "packed"), ("Running text", "continuous")]
_PROFILES = [
    ("Automatic", ""),
    ("Social media", "social"),
    ("Light", "light"),
    ("AlBERTo's recipe", "alberto"),
    ("None", "none"),
]
_TOKENIZERS = [("Automatic", ""), ("Characters", "char"), ("GPT-2's", GPT2)]
_DUPLICATES = [("Automatic", ""), ("Drop near", "near"), ("Drop exact", "exact"), ("Keep", "none")]
_LANGUAGES = [
    ("English", "en"),
    ("French", "fr"),
    ("German", "de"),
    ("Italian", "it"),
    ("Portuguese", "pt"),
    ("Spanish", "es"),
]
_PREVIEW_FLAGS = (
    "input",
    FILE_SETTINGS,
    "base_model",
    "keep_languages",
    "layout",
    "profile",
    "tokenizer",
    "language",
)


def build_prepare_tab(tab: TabContext) -> None:
    app, form = tab.app, tab.form
    form_column, result_column = form_and_result_columns()
    with form_column:
        info = "Text, CSV, Excel, JSON or Parquet; also compressed, or in a zip or tar."
        upload = pickers.file_picker(
            tab,
            form,
            "input",
            multiple=True,
            select_sample=True,
            settings=pickers.TEXT_AND_TIME_SETTINGS,
            info=info,
        )
        _add_fields(tab, form)
        error_box = ErrorBox(app)
        start_button = gr.Button("Prepare the dataset", variant="primary")
    with result_column, gr.Column(elem_classes="card"), gr.Tabs() as subtabs:
        with gr.Tab("Preview", id="preview"):
            preview_box = gr.HTML(_render_preview(app, {"input": []}), apply_default_css=False)
        with gr.Tab("Result", id="result"):
            panel = JobPanel(
                tab,
                "prepare",
                views.prepare_result,
                placeholder="What was kept, and a link to the report, will appear here.",
                next_steps=[
                    NextStep(
                        "Train on it", "train.data", lambda data: not is_for_distilling(app, data)
                    ),
                    NextStep("Distil on it", "distill.data", partial(is_for_distilling, app)),
                ],
            )

    def select_subtab(when_idle: str | None) -> Any:
        """Selects Result while a job runs, and otherwise `when_idle`, if that is given."""
        is_busy = any(job.is_active for job in app.jobs.of_kind("prepare"))
        selected = "result" if is_busy else when_idle
        return gr.Tabs(selected=selected) if selected else gr.skip()

    select_result = {subtabs: gr.Tabs(selected="result", render=False)}
    panel.start_on_click(start_button, form, prepare_job, error_box, updates_on_start=select_result)
    changes = [form.fields[flag].change for flag in _PREVIEW_FLAGS]
    form.listen(changes, lambda values: _render_preview(app, values), preview_box)
    listen([upload.upload], lambda: gr.Tabs(selected="preview"), None, subtabs)
    listen(changes, lambda: select_subtab(when_idle="preview"), None, subtabs)
    listen(tab.open_events, lambda: select_subtab(when_idle=None), None, subtabs)


def _add_fields(tab: TabContext, form: Form) -> None:
    info = (
        "A model to continue or distil on these posts: yours, or any name on the Hugging Face hub."
    )
    pickers.folder_picker(
        tab, form, "base_model", "model", hub_models=HUB_MODELS, blank_label="Nothing", info=info
    )
    with gr.Row():
        languages = [("All", ""), *_LANGUAGES]
        form.dropdown("keep_languages", languages, allow_custom_value=True, info="Or codes: it,en")
        form.output_name(info="Of the new dataset.")
    with gr.Accordion("More", open=False):
        form.add("layout", gr.Radio, choices=_LAYOUTS, value="packed")
        info = "Posts that match one in these files are dropped, so that its score is fair."
        pickers.file_picker(tab, form, "exclude", multiple=True, info=info)
        with gr.Row():
            form.dropdown("profile", _PROFILES)
            form.dropdown("tokenizer", _TOKENIZERS)
        with gr.Row():
            languages = [("Automatic", ""), *_LANGUAGES, ("Other", "none")]
            form.dropdown("language", languages, allow_custom_value=True)
            form.dropdown("dedup", _DUPLICATES)
        with gr.Row():
            form.number("eval_fraction", placeholder="0.05")
            form.number("vocab_size", placeholder="automatic")
            form.number("max_seq_length", placeholder="128")


def _render_preview(app: AppState, values: FormValues) -> str:
    if not values["input"]:
        advice = "Choose or upload posts to see how they will be read. "
        return views.notice(advice + "With a labelled table alone, go to Fine-tune.", "empty")
    try:
        [command] = prepare_job(app, {flag: values[flag] for flag in _PREVIEW_FLAGS}).commands
        result = preview(_with_absolute_paths(app, parse_command(PrepareOptions, command)))
    except (UserError, OSError) as error:
        return views.error_notice(app, error)
    return views.render("preview", preview=result, is_sample=result.files == [SAMPLE_FILE])


def _with_absolute_paths(app: AppState, options: PrepareOptions) -> PrepareOptions:
    """The preview runs in the server, whose current folder is not the work folder."""
    options = replace(options, input=[str(app.folders.workdir / path) for path in options.input])
    if options.base_model and not app.catalog.is_hub_name(options.base_model):
        options = replace(options, base_model=str(app.folders.resolve(options.base_model)))
    return options
