"""Fields that offer what is on disk. Their lists are refreshed without losing what was chosen."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from beam_pipelines.errors import UserError
from trainer.web import views
from trainer.web.catalog import Catalog, EntryKind
from trainer.web.form import Form, TabContext, listen, notice_box, show_notice
from trainer.web.input_files import FILE_SETTINGS, SAMPLE_FILE, FileSettings, as_list, store_upload
from trainer.web.preview import column_names
from trainer.web.state import AppState

_SAMPLE_PATH = f"uploads/{SAMPLE_FILE}"  # It is selected until an upload takes its place.
# The fields under each chosen file have these choices. A column's field adds the file's columns.
_FILE_SETTING_CHOICES = {
    "text_field": [("Automatic", "")],
    "time_field": [("Automatic", ""), ("None", "none")],
    "date_order": [("Automatic", ""), ("Day first", ":dmy"), ("Month first", ":mdy")],
    "encoding": [("UTF-8", ""), ("Windows-1252", "cp1252"), ("UTF-16", "utf-16")],
}
TEXT_SETTINGS = ("text_field", "encoding")
TEXT_AND_TIME_SETTINGS = ("text_field", "encoding", "time_field", "date_order")


def folder_picker(
    tab: TabContext,
    form: Form,
    flag: str,
    kind: EntryKind,
    *,
    hub_models: Mapping[str, str] | None = None,
    blank_label: str = "",
    is_offered: Callable[[str], bool] = lambda path: True,
    **options: Any,
) -> gr.Dropdown:
    """Adds a list of the datasets or models on disk, followed by `hub_models`.

    With `blank_label`, choosing nothing is the first choice. Without it, a blank field takes the
    newest folder.
    """
    blank = [(blank_label, "")] if blank_label else []
    on_hub = [(f"{name} · {about}", name) for name, about in (hub_models or {}).items()]
    picker = form.dropdown(
        flag, [*blank, *on_hub], value="" if blank else None, allow_custom_value=True, **options
    )

    def refresh(chosen: str | None) -> Any:
        paths = list(filter(is_offered, tab.app.catalog.paths(kind)))
        choices = [*blank, *((path, path) for path in paths), *on_hub]
        if paths and not (chosen or blank):
            return gr.update(choices=choices, value=paths[0])
        return gr.update(choices=choices)

    listen(tab.open_events, refresh, picker, picker)
    return picker


def file_picker(
    tab: TabContext,
    form: Form,
    flag: str,
    *,
    multiple: bool = False,
    select_sample: bool = False,
    settings: Sequence[str] = TEXT_SETTINGS,
    offered: Callable[[Catalog], list[str]] = lambda catalog: catalog.paths("file"),
    **options: Any,
) -> gr.UploadButton:
    """Adds a list of files, in which a path can also be typed, and returns its upload button.

    Each chosen file gets the fields that `settings` names. With `select_sample`, the sample posts
    are chosen while they are the only upload.
    """
    app = tab.app
    with gr.Group(elem_classes="files"):
        picker = form.dropdown(flag, [], multiselect=multiple, allow_custom_value=True, **options)
        upload = gr.UploadButton(
            "Upload…",
            file_count="multiple" if multiple else "single",
            size="sm",
            elem_id=f"upload-{flag}",
        )
    upload_notices = notice_box()
    if settings:
        form.fields[FILE_SETTINGS] = tab.file_settings
        _add_file_settings(tab, picker, settings, elem_id=f"settings-{flag}")

    def refresh(chosen: Any) -> Any:
        files = offered(app.catalog)
        uploaded = [file for file in files if file.startswith("uploads/")]
        if select_sample and not chosen and uploaded == [_SAMPLE_PATH]:
            return gr.update(choices=files, value=uploaded if multiple else _SAMPLE_PATH)
        return gr.update(choices=files if multiple else [("None", ""), *files])

    def store_and_select(received: Any, chosen: Any) -> tuple[Any, Any]:
        paths, notices = [], []
        for file in received if multiple else [received]:
            try:
                paths.append(store_upload(app.folders, Path(file), flag))
            except (UserError, OSError) as error:
                notices.append(views.error_notice(app, error))
        if not paths:
            return gr.skip(), show_notice("".join(notices))
        value: str | list[str] = paths[0]
        if multiple:
            earlier = [path for path in chosen or () if path != _SAMPLE_PATH]
            value = list(dict.fromkeys([*earlier, *paths]))
        return refresh(value) | {"value": value}, show_notice("".join(notices))

    listen(tab.open_events, refresh, picker, picker)
    listen([upload.upload], store_and_select, [upload, picker], [picker, upload_notices])
    listen([picker.input], lambda: show_notice(""), None, upload_notices)
    return upload


def sheet_picker(tab: TabContext, form: Form, flag: str, **options: Any) -> None:
    file_picker(tab, form, flag, settings=(), offered=Catalog.sheets, **options)


def column_picker(
    tab: TabContext,
    form: Form,
    flag: str,
    files_flag: str,
    fixed_choices: Sequence[tuple[str, str]] = (),
    **options: Any,
) -> None:
    """Adds a list of `fixed_choices` and the columns of the files in `files_flag`."""
    picker = form.dropdown(flag, fixed_choices, allow_custom_value=True, **options)
    files_field = form.fields[files_flag]

    def refresh(files: Any, settings: FileSettings) -> Any:
        columns = [
            column
            for path in as_list(files)
            for column in _column_choices(tab.app, path, settings.get(path, {}).get("encoding"))
        ]
        return gr.update(choices=[*fixed_choices, *dict.fromkeys(columns)])

    events = [files_field.change, tab.file_settings.change]
    listen(events, refresh, [files_field, tab.file_settings], picker)


def _add_file_settings(
    tab: TabContext, picker: gr.Dropdown, flags: Sequence[str], elem_id: str
) -> None:
    """Adds a row of fields for each file that is chosen in `picker`, whatever their number."""

    def remember(path: str, flag: str) -> str:
        """Returns a script. The browser runs it at once, so that a quick start misses no choice."""
        return (
            f"(value, all, path = {json.dumps(path)}) => "
            f"({{ ...all, [path]: {{ ...all[path], {flag}: value ?? '' }} }})"
        )

    def choices(path: str, flag: str, encoding: str | None) -> list[tuple[str, str]]:
        columns = _column_choices(tab.app, path, encoding) if flag.endswith("_field") else []
        return [*_FILE_SETTING_CHOICES[flag], *columns]

    def relist(path: str, encoding: str | None) -> list[Any]:
        return [gr.update(choices=choices(path, flag, encoding)) for flag in flags]

    def add_rows(chosen: Any, settings: FileSettings) -> None:
        paths = as_list(chosen)
        for path in paths:
            own, row = settings.get(path, {}), Form()
            with gr.Column(elem_classes="file-settings"):
                if len(paths) > 1:
                    gr.HTML(views.render("file_name", path=path), apply_default_css=False)
                with gr.Row():
                    for flag in flags:
                        field = row.dropdown(
                            flag,
                            choices(path, flag, own.get("encoding")),
                            value=own.get(flag, ""),
                            allow_custom_value=flag != "date_order",
                        )
                        store = tab.file_settings
                        field.change(None, [field, store], store, js=remember(path, flag))
            # A file's columns may not be readable until its encoding is right.
            encoding = row.fields["encoding"]
            listen([encoding.change], partial(relist, path), encoding, list(row.fields.values()))

    with gr.Column(elem_id=elem_id, elem_classes="file-rows"):
        triggers = [picker.change, *tab.open_events]
        gr.render([picker, tab.file_settings], triggers, show_progress="hidden")(add_rows)


def _column_choices(app: AppState, path: str, encoding: str | None) -> list[tuple[str, str]]:
    try:
        file = app.folders.resolve(app.folders.checked_input(path))
        names = column_names([file], encoding or "utf-8")
    except (UserError, OSError):  # The preview, or the job, says why.
        return []
    return [(f"Column {name}" if name.isdecimal() else name, name) for name in names]
