"""Train: a dataset, and a preset or a model to continue, in; a language model out."""

import contextlib
from dataclasses import asdict
from typing import Any

import gradio as gr

from beam_pipelines.errors import UserError
from trainer.families import FAMILIES, family_of
from trainer.families.config_files import preset_names
from trainer.families.shape import Shape
from trainer.train import TrainOptions
from trainer.web import pickers, plans, published, views
from trainer.web.form import Form, Refusal, on
from trainer.web.panel import JobPanel
from trainer.web.stage import Stage, two_sides

_FOR_POSTS, _FOR_RUNNING_TEXT = "bert-tiny", "gpt-nano"
_WIDEST_FOR_A_CPU = 256


def build(stage: Stage) -> None:
    form = Form()
    left, right = two_sides()
    with left:
        _fields(stage, form)
        refusal, start = Refusal(stage.shop), gr.Button("Start training", variant="primary")
    with right, gr.Column(elem_classes="card"):
        empty = "The loss curves will appear here. You can close this page while a model trains."
        next_tabs = {"finetune": "Fine-tune it", "try": "Try it"}
        panel = JobPanel(stage, "train", views.training, empty, next_tabs)
    panel.started_by(start, form, plans.train, refusal)


def _fields(stage: Stage, form: Form) -> None:
    stage.entrances["train"] = data = pickers.folder_picker(stage, form, "data", "dataset")
    start = pickers.folder_picker(
        stage, form, "init_checkpoint", "model", published.ALL, "Random weights"
    )
    model = form.choice("model", _presets(), value=_FOR_POSTS)
    with gr.Row():
        form.number("num_train_steps")
        form.number("train_batch_size")
        form.number("learning_rate")
    form.name()
    with gr.Accordion("Architecture", open=False) as architecture:
        with gr.Row():
            for flag in ("layers", "heads", "width"):
                form.number(flag)
        with gr.Row():
            form.number("context")
            form.number("dropout")
            bias = form.choice("bias", [("Preset's", ""), ("Yes", "true"), ("No", "false")])
    with gr.Accordion("Optimizer and checkpoints", open=False):
        with gr.Row():
            form.choice("schedule", [("Linear", ""), ("Cosine", "cosine"), ("None", "constant")])
            form.number("min_learning_rate", placeholder="0")
            form.number("num_warmup_steps", placeholder="a tenth")
        with gr.Row():
            form.number("weight_decay", placeholder=str(TrainOptions.weight_decay))
            form.number("gradient_accumulation_steps", placeholder="1")
            form.number("random_seed", placeholder=str(TrainOptions.random_seed))
        with gr.Row():
            form.number("num_train_epochs", placeholder="by steps")
            form.number("freeze_layers", placeholder="none")
        with gr.Row():
            form.number("log_steps", placeholder="10", info="Steps for each train point.")
            info = "Steps for each eval point."
            form.number("save_checkpoints_steps", placeholder="automatic", info=info)
    suggested = gr.State("")

    def suit_dataset(dataset: str | None, name: str, chosen: str | None, last: str) -> Any:
        """A start that the user chose stays. One that came with a dataset goes with it."""
        catalog, updates = stage.shop.catalog, {suggested: last}
        with contextlib.suppress(UserError, OSError):  # Starting says why.
            layout = catalog.dataset(dataset or "").settings.records.layout
            is_running_text = layout == "continuous" or not catalog.can_mask(dataset or "")
            if is_running_text and family_of(plans.preset(name)).kind.needs_mask:
                updates[model] = _FOR_RUNNING_TEXT
            if (chosen or "") in ("", last):
                base_model = plans.base_model_of(stage.shop, dataset or "") or ""
                updates |= {start: base_model, suggested: base_model}
        return updates

    def defaults(name: str, continued: str | None) -> dict[Any, Any]:
        """What a blank field means stands in it, greyed."""
        config = plans.preset(name)
        values = asdict(Shape.of(config)) | asdict(config.training)
        del values["masked_lm_prob"]  # The page has no field for it.
        if family_of(config).kind.context_from_data:
            values["context"] = "a row"
        has_bias = values.pop("bias") is not None
        if continued:
            values = dict.fromkeys(values, "automatic")
        hints = {form.fields[flag]: gr.update(placeholder=str(x)) for flag, x in values.items()}
        of_a_preset = {part: gr.update(visible=not continued) for part in (model, architecture)}
        return hints | of_a_preset | {bias: gr.update(interactive=has_bias)}

    on([data.change], suit_dataset, [data, model, start, suggested], [model, start, suggested])
    triggers = [*stage.opened, model.change, start.change]
    on(triggers, defaults, [model, start], [*form.fields.values(), architecture])


def _presets() -> list[tuple[str, str]]:
    """By family, the smallest first."""
    configs = {name: plans.preset(name) for name in preset_names()}
    order = sorted(
        configs, key=lambda x: ([*FAMILIES].index(configs[x].model_type), configs[x].width)
    )
    choices = []
    for name in order:
        device = "a CPU will do" if configs[name].width <= _WIDEST_FOR_A_CPU else "needs a GPU"
        choices.append((f"{name} · {family_of(configs[name]).kind.skill} · {device}", name))
    return choices
