"""The tabs before and after Annotate: Sample draws a sheet, and Estimate turns it into shares."""

from typing import Any

import gradio as gr

from trainer.sample import SampleOptions
from trainer.web import pickers, views
from trainer.web.catalog import Catalog
from trainer.web.form import ErrorBox, TabContext, form_and_result_columns, listen
from trainer.web.job_panel import JobPanel, NextStep
from trainer.web.submissions import (
    estimate_job,
    latest_table_of,
    posts_of_sheets,
    sample_job,
    sheets_drawn_from,
)

_GROUPINGS = [("Nothing", ""), ("Day", "day"), ("Week", "week"), ("Month", "month")]
_PICKS = [("At random", "random"), ("The least sure", "unsure"), ("Rare classes", "rare")]


def build_sample_tab(tab: TabContext) -> None:
    form = tab.form
    form_column, result_column = form_and_result_columns()
    with form_column:
        _add_posts_picker(tab, "Posts, a dataset, or a table from Predict.", select_sample=True)
        with gr.Row():
            form.number("size", placeholder=str(SampleOptions.size), info="Posts in the sheet.")
            pickers.column_picker(tab, form, "by", "input", _GROUPINGS, info="Each gets as many.")
        info = "Only a random sheet can correct a count. The others need a table from Predict."
        form.add("pick", gr.Radio, choices=_PICKS, value="random", info=info)
        _add_sheets_picker(
            tab, "exclude", label="Earlier sheets", info="Their posts are passed over."
        )
        with gr.Accordion("More", open=False), gr.Row():
            _add_rare_fields(tab)
            form.number("random_seed", placeholder=str(SampleOptions.random_seed))
        error_box = ErrorBox(tab.app)
        start_button = gr.Button("Draw the sheet", variant="primary")
    with result_column, gr.Column(elem_classes="card"):
        panel = JobPanel(
            tab,
            "sample",
            views.sample_result,
            placeholder="Your sheet will appear here, to label in Annotate or in a spreadsheet.",
            next_steps=[NextStep("Annotate it", "annotate.sheet")],
        )
    panel.start_on_click(start_button, form, sample_job, error_box)


def build_estimate_tab(tab: TabContext) -> None:
    form = tab.form
    form_column, result_column = form_and_result_columns()
    with form_column:
        _add_posts_picker(tab, "A table from Predict. With plain posts, the intervals are wider.")
        _add_sheets_picker(tab, "labels", info="Sheets that were drawn from these posts.")
        pickers.column_picker(tab, form, "by", "input", _GROUPINGS)
        with gr.Accordion("More", open=False), gr.Row():
            _add_rare_fields(tab)
        error_box = ErrorBox(tab.app)
        start_button = gr.Button("Estimate the shares", variant="primary")
    with result_column, gr.Column(elem_classes="card"):
        placeholder = "Each class's share will appear here, with a 95% interval and a figure."
        panel = JobPanel(tab, "estimate", views.estimate_result, placeholder=placeholder)
    panel.start_on_click(start_button, form, estimate_job, error_box)

    def suggest_posts(sheets: list[str], chosen: str | None) -> Any:
        posts = posts_of_sheets(tab.app, sheets)
        return latest_table_of(tab.app, posts) if posts and not chosen else gr.skip()

    posts_field, sheets_field = form.fields["input"], form.fields["labels"]
    listen([sheets_field.change], suggest_posts, [sheets_field, posts_field], posts_field)


def _add_posts_picker(tab: TabContext, info: str, **options: Any) -> None:
    pickers.file_picker(
        tab,
        tab.form,
        "input",
        settings=pickers.TEXT_AND_TIME_SETTINGS,
        offered=Catalog.posts,
        info=info,
        **options,
    )


def _add_sheets_picker(tab: TabContext, flag: str, **options: Any) -> None:
    """Adds a list of sheets, in which those that were drawn from the chosen posts are selected."""
    form = tab.form
    pickers.sheet_picker(tab, form, flag, multiple=True, **options)
    posts_field, sheets_field = form.fields["input"], form.fields[flag]
    suggested = gr.State([])

    def suggest(posts: str | None, chosen: list[str] | None, earlier: list[str]) -> Any:
        drawn = sheets_drawn_from(tab.app, posts)
        if drawn == earlier:  # The user may have taken some of them out.
            return gr.skip()
        own = [sheet for sheet in chosen or () if sheet not in earlier]
        return list(dict.fromkeys([*own, *drawn])), drawn

    fields = [sheets_field, suggested]
    listen([posts_field.change, *tab.open_events], suggest, [posts_field, *fields], fields)


def _add_rare_fields(tab: TabContext) -> None:
    tab.form.add("time_zone", gr.Textbox, max_lines=1, placeholder="UTC", info="As in Europe/Rome.")
    info = "If there are several."
    tab.form.add("label_field", gr.Textbox, max_lines=1, placeholder="label", info=info)
