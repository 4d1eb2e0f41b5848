"""The Annotate tab shows a sheet's posts one at a time, and saves a label at every key."""

import string
from importlib import resources
from typing import Any, Literal

import gradio as gr
import msgspec
from markupsafe import Markup

from beam_pipelines.errors import UserError
from trainer.web import pickers, views
from trainer.web.form import TabContext, Updates, listen, notice_box, show_notice
from trainer.web.job_panel import hand_on
from trainer.web.sheets import Sheet
from trainer.web.state import AppState

_SCRIPT = (resources.files("trainer.web") / "templates/annotator.js").read_text("utf-8")
_CLASS_KEYS = "1234567890" + string.ascii_lowercase
_NO_SHEET = "Choose a sheet to label, or draw one in the Sample tab."


class Action(msgspec.Struct):
    """A key or a click, with what its window was showing. templates/annotator.js sends it."""

    kind: Literal["label", "show", "next_unlabelled", "classes"]
    sheet: str
    row: int  # The number of rows stands for the screen that follows the last post.
    post_id: str = ""
    label: str = ""  # A blank one takes the post's label away.
    seen_label: str = ""
    classes: str = ""  # As they were typed, with commas between them.


def build_annotate_tab(tab: TabContext) -> None:
    app, form = tab.app, tab.form

    def act(action: dict[str, Any]) -> str:
        return perform(app, msgspec.convert(action, Action))

    with gr.Row(elem_classes="sides"):
        with gr.Column(scale=4, min_width=300, elem_classes=["card", "fields"]):
            info = "Each label is saved into this file at once."
            pickers.sheet_picker(tab, form, "sheet", info=info, elem_id="sheet")
            info = "With commas between them. Press Enter to begin."
            classes_field = form.add(
                "classes", gr.Textbox, max_lines=1, info=info, elem_id="classes"
            )
            with gr.Accordion("Second coder", open=False):
                copy_button = gr.Button("Make a copy without the labels", size="md")
                copy_link = notice_box()
                pickers.sheet_picker(tab, form, "other_sheet")
                agreement_box = notice_box()
        with gr.Column(scale=6, min_width=300, elem_classes="card"):
            annotator = gr.HTML(
                views.notice(_NO_SHEET, "empty"),
                apply_default_css=False,
                js_on_load=_SCRIPT,
                server_functions=[act],
            )
            with gr.Row(elem_classes="actions", visible=False) as next_steps:
                finetune_button = gr.Button("Fine-tune on it →", size="md")
                estimate_button = gr.Button("Estimate shares →", size="md")
    sheet_field, other_field = form.fields["sheet"], form.fields["other_sheet"]

    opened = gr.State("")  # The sheet that this window shows.

    def open_sheet(path: str | None, opened_path: str) -> Any:
        if path and path == opened_path:  # Opening it again could move the post under a key.
            return gr.skip()
        updates: Updates = {copy_link: show_notice(""), next_steps: gr.update(visible=False)}
        updates[opened] = ""
        if not path:
            return updates | {annotator: views.notice(_NO_SHEET, "empty")}
        try:
            if (csv_path := app.sheets.as_csv(path)) != path:
                return {sheet_field: csv_path}
            sheet = app.sheets.open(path)
            return updates | {
                annotator: _render(app, sheet, sheet.row_to_resume_at()),
                classes_field: ", ".join(app.sheets.classes_of(sheet)),
                other_field: _other_copy(app, sheet),
                next_steps: gr.update(visible=True),
                opened: path,
            }
        except (UserError, OSError) as error:
            return updates | {annotator: views.error_notice(app, error)}

    def make_copy(path: str | None) -> Updates:
        if not path:
            return {copy_link: show_notice(views.notice(_NO_SHEET, "refusal"))}
        try:
            copy = app.sheets.blank_copy(path)
        except (UserError, OSError) as error:
            return {copy_link: show_notice(views.error_notice(app, error))}
        caption = "The other coder chooses it in another window, or sends it back filled in."
        return {copy_link: show_notice(views.download_link(app, copy, caption)), other_field: copy}

    def compare(path: str | None, other_path: str | None) -> Any:
        if not (path and other_path):
            return show_notice("")
        try:
            agreement = app.sheets.open(path).agreement(app.sheets.open(other_path))
        except (UserError, OSError) as error:
            return show_notice(views.error_notice(app, error))
        return show_notice(views.render("agreement", agreement=agreement))

    outputs = [annotator, sheet_field, classes_field, other_field, copy_link, next_steps, opened]
    listen([sheet_field.change, *tab.open_events], open_sheet, [sheet_field, opened], outputs)
    listen([copy_button.click], make_copy, sheet_field, [copy_link, other_field])
    changes = [sheet_field.change, other_field.change, annotator.input, *tab.open_events]
    listen(changes, compare, [sheet_field, other_field], agreement_box)
    hand_on(tab, finetune_button, "finetune.train_file", sheet_field, str)
    hand_on(tab, estimate_button, "estimate.labels", sheet_field, str)


def perform(app: AppState, action: Action) -> Markup:
    """Carries out an action, and renders the post that its window is to show next."""
    try:
        sheet, row = app.sheets.open(action.sheet), action.row
        try:
            if action.kind == "classes":
                app.sheets.set_classes(sheet, action.classes.split(","))
            elif action.kind == "label":
                sheet = app.sheets.save_label(
                    action.sheet, row, action.post_id, action.label, action.seen_label
                )
        except (UserError, OSError) as error:
            return _render(app, app.sheets.open(action.sheet), row, error)
        if action.kind in ("label", "next_unlabelled"):
            row = sheet.next_unlabelled(row)
        return _render(app, sheet, row)
    except (UserError, OSError) as error:
        return views.error_notice(app, error)


def _render(app: AppState, sheet: Sheet, row: int, error: Exception | None = None) -> Markup:
    """Renders one post, with no model's guess and no other coder's label to sway the coder."""
    return views.render(
        "annotator",
        sheet=sheet,
        path=app.folders.as_argument(sheet.path),
        row=min(max(row, 0), len(sheet.rows)),
        classes=app.sheets.classes_of(sheet),
        keys=_CLASS_KEYS,
        error=views.error_notice(app, error) if error else "",
    )


def _other_copy(app: AppState, sheet: Sheet) -> str:
    """Returns the newest other sheet of the same posts, or "" if there is none."""
    for path in app.catalog.sheets():
        try:
            other = app.sheets.open(path)
        except (UserError, OSError):
            continue
        if other.path != sheet.path and other.digest == sheet.digest:
            return path
    return ""
