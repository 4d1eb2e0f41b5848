"""Fields that offer what is on disk. Their lists are refreshed without losing what was chosen."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from beam_pipelines.errors import UserError
from trainer.web import views
from trainer.web.catalog import EntryKind
from trainer.web.form import Form, TabContext, Updates, listen, notice_box, show_notice
from trainer.web.preview import column_names
from trainer.web.state import FormValues
from trainer.web.uploads import SAMPLE_FILE, store_upload

_SAMPLE_PATH = f"uploads/{SAMPLE_FILE}"  # It is selected until an upload takes its place.
_ENCODINGS = [("UTF-8", ""), ("Windows-1252", "cp1252"), ("UTF-16", "utf-16")]
# Each column picker offers these before the chosen files' columns.
_FIXED_COLUMN_CHOICES: dict[str, Sequence[tuple[str, str]]] = {
    "text_field": [("Automatic", "")],
    "time_field": [
        ("Automatic", ""),
        ("Day first (:dmy)", ":dmy"),
        ("Month first (:mdy)", ":mdy"),
        ("None", "none"),
    ],
    "label_field": [],
}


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
    **options: Any,
) -> gr.UploadButton:
    """Adds a list of files, in which a path can also be typed, and returns its upload button.

    With `select_sample`, the sample posts are chosen while they are the only upload. The form must
    also get an `encoding_picker`, which each upload resets.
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

    def refresh(chosen: Any) -> Any:
        files = app.catalog.paths("file")
        uploaded = [file for file in files if file.startswith("uploads/")]
        if select_sample and not chosen and uploaded == [_SAMPLE_PATH]:
            return gr.update(choices=files, value=uploaded)
        return gr.update(choices=files if multiple else [("None", ""), *files])

    def store_and_select(received: Any, chosen: Any, encoding: str | None) -> tuple[Any, Any, Any]:
        paths, notices = [], []
        for file in received if multiple else [received]:
            try:
                paths.append(store_upload(app.folders, Path(file), flag))
            except (UserError, OSError) as error:
                notices.append(views.error_notice(app, error))
        if not paths:
            return gr.skip(), gr.skip(), show_notice("".join(notices))
        if encoding:
            reset = "--encoding is back to UTF-8, for the new file."
            notices.append(views.notice(reset, "warning"))
        value: str | list[str] = paths[0]
        if multiple:
            earlier = [path for path in chosen or () if path != _SAMPLE_PATH]
            value = list(dict.fromkeys([*earlier, *paths]))
        return refresh(value) | {"value": value}, "", show_notice("".join(notices))

    def wire_upload() -> None:
        encoding = form.fields["encoding"]
        inputs, outputs = [upload, picker, encoding], [picker, encoding, upload_notices]
        listen([upload.upload], store_and_select, inputs, outputs)
        listen([picker.input, encoding.input], lambda: show_notice(""), None, upload_notices)

    listen(tab.open_events, refresh, picker, picker)
    tab.deferred_wiring.append(wire_upload)
    return upload


def column_picker(form: Form, flag: str, **options: Any) -> None:
    form.dropdown(flag, _FIXED_COLUMN_CHOICES[flag], allow_custom_value=True, **options)


def encoding_picker(form: Form) -> None:
    form.dropdown("encoding", _ENCODINGS, allow_custom_value=True)


def offer_columns(tab: TabContext, form: Form, files_flag: str) -> None:
    """Keeps the form's column pickers listing the columns of the files in `files_flag`."""
    folders = tab.app.folders
    flags = [flag for flag in _FIXED_COLUMN_CHOICES if flag in form.fields]

    def refresh(values: FormValues) -> Updates:
        chosen = values[files_flag] or []
        paths = [chosen] if isinstance(chosen, str) else chosen
        names = []
        with contextlib.suppress(UserError, OSError):  # The preview, or the job, says why.
            files = [folders.resolve(folders.checked_input(path)) for path in paths]
            names = column_names(files, values["encoding"] or "utf-8")
        columns = [(f"Column {name}" if name.isdecimal() else name, name) for name in names]
        updates = {
            flag: gr.update(choices=[*_FIXED_COLUMN_CHOICES[flag], *columns]) for flag in flags
        }
        named_label = [name for name in names if name.strip().lower() == "label"]
        if "label_field" in flags and named_label and not values["label_field"]:
            updates["label_field"]["value"] = named_label
        return {form.fields[flag]: update for flag, update in updates.items()}

    changes = [form.fields[flag].change for flag in (files_flag, "encoding")]
    form.listen(changes, refresh, [form.fields[flag] for flag in flags])
