"""Fields that offer what is on disk, and keep up with it."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from beam_pipelines.errors import UserError
from trainer.web.catalog import Kind
from trainer.web.form import Form, on, update
from trainer.web.preview import column_names
from trainer.web.stage import Stage
from trainer.web.uploads import keep_upload

ENCODINGS = [("UTF-8", ""), ("Windows-1252", "cp1252"), ("UTF-16", "utf-16")]
LAYOUTS = [("Posts", "packed"), ("Running text", "continuous")]


def folder_picker(
    stage: Stage,
    form: Form,
    flag: str,
    kind: Kind,
    others: Sequence[tuple[str, str]] = (),
    **options: Any,
) -> gr.Dropdown:
    """Moves to a dataset or model that has just been made, and otherwise keeps the choice."""
    picker = form.add(flag, gr.Dropdown, choices=[], allow_custom_value=True, **options)
    seen = gr.State(None)

    def refresh(chosen: str | None, newest_before: str | None) -> tuple[Any, str | None]:
        choices = [*((path, path) for path in stage.shop.catalog.paths(kind)), *others]
        newest = choices[0][1] if choices else None
        value = chosen if chosen and newest == newest_before else newest
        return update(chosen, value, choices=choices), newest

    on(stage.opened, refresh, [picker, seen], [picker, seen])
    return picker


def file_picker(
    stage: Stage, form: Form, flag: str, *, several: bool, suggest: bool = False, **options: Any
) -> gr.Dropdown:
    """With a place to upload to. A path within the allowed folders can also be typed."""
    shop = stage.shop
    with gr.Group():
        picker = form.add(
            flag, gr.Dropdown, choices=[], multiselect=several, allow_custom_value=True, **options
        )
        upload = gr.UploadButton(
            "Upload…",
            file_count="multiple" if several else "single",
            size="sm",
            elem_id=f"upload-{flag}",
        )

    def refresh(chosen: Any) -> Any:
        files = shop.catalog.paths("file")
        return gr.update(choices=files, **({"value": files[:1]} if suggest and not chosen else {}))

    def keep(received: Any) -> Any:
        files = received if several else [received]
        paths = [keep_upload(shop.folders, Path(file)) for file in files]
        return gr.update(choices=shop.catalog.paths("file"), value=paths if several else paths[0])

    on(stage.opened, refresh, picker, picker)
    on([upload.upload], keep, upload, picker)
    return picker


def offer_columns(
    stage: Stage, files: gr.Dropdown, encoding: gr.Dropdown, *fields: gr.Dropdown
) -> None:
    """Fills `fields` with the columns of the first file, whenever that changes."""

    def refresh(chosen: Any, codec: str) -> Any:
        names = []
        if first := next(iter(chosen), None) if isinstance(chosen, list) else chosen:
            with contextlib.suppress(UserError, OSError):  # The preview, or the job, says why.
                names = column_names(stage.shop.folders.allowed(first), codec or "utf-8")
        usual = [name for name in names if name.strip().lower() == "label"]
        updates = [
            gr.update(choices=names, value=usual)
            if field.multiselect
            else gr.update(choices=[("Automatic", ""), *names], value="")
            for field in fields
        ]
        return dict(zip(fields, updates, strict=True))

    on([files.change, encoding.change], refresh, [files, encoding], list(fields))


def text_column(form: Form) -> gr.Dropdown:
    return form.add("text_field", gr.Dropdown, choices=[("Automatic", "")], allow_custom_value=True)
