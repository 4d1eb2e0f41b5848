"""Prepare: files in, a dataset out, with a preview before it starts."""

from dataclasses import replace
from typing import Any

import gradio as gr

from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.errors import UserError
from trainer.web import pickers, plans, published, views
from trainer.web.commands import options_of
from trainer.web.form import Form, Refusal, on
from trainer.web.panel import JobPanel
from trainer.web.preview import preview
from trainer.web.stage import Stage, two_sides
from trainer.web.uploads import SAMPLE
from trainer.web.workshop import Values, Workshop

_LAYOUTS = [("Posts", "packed"), ("Running text", "continuous")]
_PROFILES = [
    *[("Automatic", ""), ("Social media", "social"), ("Light", "light")],
    *[("AlBERTo's recipe", "alberto"), ("None", "none")],
]
_TOKENIZERS = [("Automatic", ""), ("Characters", "char"), ("GPT-2's", published.GPT2)]
_DUPLICATES = [("Automatic", ""), ("Drop near", "near"), ("Drop exact", "exact"), ("Keep", "none")]
_LANGUAGES = [
    *[("English", "en"), ("French", "fr"), ("German", "de")],
    *[("Italian", "it"), ("Portuguese", "pt"), ("Spanish", "es")],
]
_PREVIEWED = (
    *("input", "text_field", "time_field", "encoding", "base_model", "keep_languages"),
    *("layout", "profile", "tokenizer", "language"),
)


def build(stage: Stage) -> None:
    shop, form = stage.shop, Form()
    left, right = two_sides()
    with left:
        formats = "Text, CSV, Excel, JSON or Parquet; also compressed, or in a zip or tar."
        upload = pickers.file_picker(stage, form, "input", several=True, suggest=True, info=formats)
        _fields(stage, form)
        refusal, start = Refusal(shop), gr.Button("Prepare the dataset", variant="primary")
    with right, gr.Column(elem_classes="card"), gr.Tabs() as sides:
        with gr.Tab("Preview", id="preview"):
            shown = gr.HTML(_preview(shop, {"input": []}), apply_default_css=False)
        with gr.Tab("Result", id="result"):
            empty = "What was kept, and a link to the report, will appear here."
            panel = JobPanel(stage, "prepare", views.dataset, empty, {"train": "Train on it"})

    def show_if_idle(idle: str | None) -> Any:
        is_busy = any(job.is_active for job in shop.jobs.of("prepare"))
        side = "result" if is_busy else idle
        return gr.Tabs(selected=side) if side else gr.skip()

    pickers.offer_columns(stage, form, "input")
    to_result = {sides: gr.Tabs(selected="result", render=False)}
    panel.started_by(start, form, plans.prepare, refusal, to_result)
    changes = [form.fields[flag].change for flag in _PREVIEWED]
    form.on(changes, lambda values: _preview(shop, values), shown)
    on([upload.upload], lambda: gr.Tabs(selected="preview"), None, sides)
    on(changes, lambda: show_if_idle("preview"), None, sides)
    on(stage.opened, lambda: show_if_idle(None), None, sides)


def _fields(stage: Stage, form: Form) -> None:
    with gr.Row():
        pickers.column_picker(form, "text_field")
        pickers.column_picker(form, "time_field")
        pickers.encoding_picker(form)
    info = "A model to continue on these posts: yours, or any name on the Hugging Face hub."
    pickers.folder_picker(stage, form, "base_model", "model", published.ALL, "Nothing", info=info)
    with gr.Row():
        languages = [("All", ""), *_LANGUAGES]
        form.choice("keep_languages", languages, allow_custom_value=True, info="Or codes: it,en")
        form.name(info="Of the new dataset.")
    with gr.Accordion("More", open=False):
        form.add("layout", gr.Radio, choices=_LAYOUTS, value="packed")
        info = "Posts that match one in these files are dropped, so that its score is fair."
        pickers.file_picker(stage, form, "exclude", several=True, info=info)
        with gr.Row():
            form.choice("profile", _PROFILES)
            form.choice("tokenizer", _TOKENIZERS)
        with gr.Row():
            languages = [("Automatic", ""), *_LANGUAGES, ("Other", "none")]
            form.choice("language", languages, allow_custom_value=True)
            form.choice("dedup", _DUPLICATES)
        with gr.Row():
            form.number("eval_fraction", placeholder="0.05")
            form.number("vocab_size", placeholder="automatic")
            form.number("max_seq_length", placeholder="128")


def _preview(shop: Workshop, values: Values) -> str:
    if not values["input"]:
        advice = "Choose or upload posts to see how they will be read. "
        return views.notice(advice + "With a labelled table alone, go to Fine-tune.", "empty")
    try:
        [command] = plans.prepare(shop, {flag: values[flag] for flag in _PREVIEWED}).commands
        options, folders = options_of(PrepareOptions, command), shop.folders
        options = replace(options, input=[str(folders.allowed(path)) for path in options.input])
        if options.base_model and not published.is_hub_name(options.base_model, folders):
            options = replace(options, base_model=str(folders.allowed(options.base_model)))
        found = preview(options)
    except (UserError, OSError) as error:
        return views.refusal(shop, error)
    return views.render("preview", preview=found, is_sample=found.files == [SAMPLE])
