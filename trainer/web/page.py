"""Puts the page together: its theme, its tabs, and the small Settings tab."""

import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio as gr
import msgspec

from beam_pipelines.errors import UserError
from trainer.training.options import RunOptions
from trainer.web import views
from trainer.web.annotate_tab import build_annotate_tab
from trainer.web.form import (
    Form,
    TabContext,
    form_and_result_columns,
    listen,
    notice_box,
    show_notice,
)
from trainer.web.prediction_tabs import build_label_tab, build_try_tab
from trainer.web.prepare_tab import build_prepare_tab
from trainer.web.shares_tabs import build_estimate_tab, build_sample_tab
from trainer.web.state import AppState, FormValues, PageSettings
from trainer.web.training_tabs import build_distill_tab, build_finetune_tab, build_train_tab

_TEMPLATES = Path(__file__).with_name("templates")
ICON = _TEMPLATES / "swallow.svg"
CSS = (_TEMPLATES / "page.css").read_text("utf-8")
HEAD = f"<script>{(_TEMPLATES / 'page.js').read_text('utf-8')}</script>"

# The font ships with Gradio, and the colours are those of the dataset report.
_FONT = [gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"]
THEME = gr.themes.Base(primary_hue="blue", neutral_hue="slate", radius_size="md", font=_FONT).set(
    body_background_fill="#fbfaf8",
    body_background_fill_dark="#10151d",
    body_text_color_subdued="*neutral_500",
    block_background_fill="white",
    block_background_fill_dark="#181f2a",
    block_title_text_color="*neutral_700",
    block_title_text_color_dark="*neutral_200",
    block_title_text_weight="500",
    border_color_primary="#e4e2dd",
    border_color_primary_dark="#2b3544",
    input_background_fill="#f4f3f0",
    input_background_fill_dark="#232c3a",
    input_placeholder_color="#76839a",  # It must be readable, since it shows the default.
    input_placeholder_color_dark="#8593a8",
    checkbox_background_color_dark="*neutral_600",
    button_primary_background_fill="#2d66a8",
    button_primary_background_fill_dark="#3573b9",
    button_primary_background_fill_hover="#25578f",
    button_primary_background_fill_hover_dark="#4482c8",
    button_secondary_background_fill="#eae8e3",
    button_secondary_background_fill_dark="#2b3544",
    button_large_text_weight="700",
    button_medium_text_weight="400",
    color_accent="#3f7fc6",
    checkbox_background_color_selected="#3573b9",
    checkbox_background_color_selected_dark="#3573b9",
)

_RUN_OPTION_HINTS = {
    "device": "auto takes a GPU if there is one.",
    "precision": "The type to train in. auto takes the fastest.",
}


def build_page(app: AppState) -> gr.Blocks:
    # A tab that runs jobs has their kind as its id.
    tabs = {
        "prepare": ("Prepare", build_prepare_tab),
        "train": ("Train", build_train_tab),
        "sample": ("Sample", build_sample_tab),
        "annotate": ("Annotate", build_annotate_tab),
        "finetune": ("Fine-tune", build_finetune_tab),
        "distill": ("Distil", build_distill_tab),
        "label": ("Predict", build_label_tab),
        "estimate": ("Estimate", build_estimate_tab),
        "try": ("Try", build_try_tab),
        "settings": ("Settings", _build_settings_tab),
    }

    def select_first_tab(sheet: str) -> Any:
        """Opens the sheet that the window showed before a reload, or else a running job's tab."""
        if sheet:
            return gr.Tabs(selected="annotate"), sheet
        busy = [job.kind for job in app.jobs.active() if job.kind in tabs]
        return gr.Tabs(selected=busy[-1]) if busy else gr.skip(), gr.skip()

    def show_warnings() -> Any:
        return show_notice("".join(views.notice(text, "warning") for text in app.warnings))

    with gr.Blocks(title="Rondine", analytics_enabled=False) as page:
        gr.HTML(views.render("header", start_id=app.start_id), apply_default_css=False)
        warnings_box = notice_box()
        file_settings = gr.JSON({}, visible="hidden")
        forms = {tab_id: Form() for tab_id in tabs}
        deferred_wiring: list[Callable[[], object]] = []
        with gr.Tabs() as tab_bar:
            for tab_id, (title, build_tab) in tabs.items():
                with gr.Tab(title, id=tab_id, elem_id=tab_id) as tab:
                    open_events = [tab.select, page.load] if tab_id == "prepare" else [tab.select]
                    form = forms[tab_id]
                    build_tab(
                        TabContext(
                            app, tab_bar, form, open_events, forms, file_settings, deferred_wiring
                        )
                    )
        for wire in deferred_wiring:
            wire()
        listen([page.load, tab_bar.change], show_warnings, None, warnings_box)
        sheet_field = forms["annotate"].fields["sheet"]
        last_sheet = "() => sessionStorage.sheet ?? ''"  # templates/annotator.js stores it.
        listen([page.load], select_first_tab, sheet_field, [tab_bar, sheet_field], js=last_sheet)
    return page


def _build_settings_tab(tab: TabContext) -> None:
    """Settings chooses where new datasets and models go, and what they are trained on."""
    app, form = tab.app, tab.form
    form_column, result_column = form_and_result_columns()
    with form_column:
        form.add("data_folder", gr.Textbox, info="New datasets go here.")
        form.add("model_folder", gr.Textbox, info="New models go here.")
        for flag, info in _RUN_OPTION_HINTS.items():
            choices = typing.get_args(typing.get_type_hints(RunOptions)[flag])
            form.add(flag, gr.Radio, choices=choices, info=info)
        save_button = gr.Button("Save", variant="primary")
        outcome = notice_box()
    with result_column, gr.Column(elem_classes="card"):
        gr.HTML(views.render("folders", roots=app.folders.roots), apply_default_css=False)

    def save(values: FormValues) -> Any:
        filled_in = {key: value for key, value in values.items() if value}
        try:
            app.save_settings(PageSettings(**filled_in))
        except (UserError, OSError) as error:
            return show_notice(views.error_notice(app, error))
        return show_notice(views.notice("Saved, for this start and the next.", "good"))

    def show_saved_settings() -> tuple[Any, ...]:
        return (*msgspec.structs.astuple(app.settings), show_notice(""))

    form.listen([save_button.click], save, outcome)
    listen(tab.open_events, show_saved_settings, None, [*form.fields.values(), outcome])
