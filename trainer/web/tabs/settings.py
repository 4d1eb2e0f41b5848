"""Settings: where new datasets and models go, and what they are trained on."""

import typing
from dataclasses import astuple

import gradio as gr

from beam_pipelines.errors import UserError
from trainer.training.options import RunOptions
from trainer.web import views
from trainer.web.form import Form, notice_box, on, shown_if
from trainer.web.settings import Settings
from trainer.web.stage import Stage, two_sides
from trainer.web.workshop import Values

_INFO = {
    "device": "For training. auto takes a GPU if there is one.",
    "precision": "The type to compute in. auto takes the fastest.",
}


def build(stage: Stage) -> None:
    shop, form = stage.shop, Form()
    left, right = two_sides()
    with left:
        form.add("data_folder", gr.Textbox, label="Data folder", info="New datasets go here.")
        form.add("model_folder", gr.Textbox, label="Model folder", info="New models go here.")
        for flag, info in _INFO.items():
            choices = typing.get_args(typing.get_type_hints(RunOptions)[flag])
            form.add(flag, gr.Radio, choices=choices, info=info)
        save, answer = gr.Button("Save", variant="primary"), notice_box()
    with right, gr.Column(elem_classes="card"):
        gr.HTML(views.render("folders", roots=shop.folders.roots), apply_default_css=False)

    def saved(values: Values) -> object:
        try:
            shop.change(Settings(**{key: value for key, value in values.items() if value}))
        except (UserError, OSError) as error:
            return shown_if(views.refusal(shop, error))
        return shown_if(views.notice("Saved, for this start and the next.", "good"))

    form.on([save.click], saved, answer)
    stored = [*form.fields.values(), answer]
    on(stage.opened, lambda: (*astuple(shop.settings), shown_if("")), None, stored)
