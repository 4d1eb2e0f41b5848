"""The tabs that write a model folder: Train, Fine-tune and Distil."""

import contextlib
from dataclasses import asdict
from typing import Any

import gradio as gr

from beam_pipelines.errors import UserError
from trainer.distill import DistillOptions
from trainer.families import FAMILIES, family_of
from trainer.families.config_files import preset_names
from trainer.families.options import ArchitectureOptions
from trainer.train import TrainOptions
from trainer.web import pickers, views
from trainer.web.catalog import FINETUNABLE_HUB_MODELS, HUB_MODELS
from trainer.web.form import ErrorBox, Form, TabContext, Updates, form_and_result_columns, listen
from trainer.web.job_panel import JobPanel, NextStep
from trainer.web.submissions import (
    base_model_of,
    distill_job,
    finetune_job,
    preset_config,
    train_job,
)

_PRESET_FOR_POSTS = "bert-tiny"
_PRESET_FOR_RUNNING_TEXT = "gpt-nano"
_MAX_WIDTH_FOR_CPU = 256
_FOLDS_FOR_A_SHEET = "5"


def build_train_tab(tab: TabContext) -> None:
    """Train makes a language model from a dataset, and a preset or a model to continue."""
    form = tab.form
    form_column, result_column = form_and_result_columns()
    with form_column:
        architecture = _add_train_fields(tab, form)
        _suggest_model_for_dataset(tab, form)
        _show_preset_defaults(tab, form, architecture)
        error_box = ErrorBox(tab.app)
        start_button = gr.Button("Start training", variant="primary")
    with result_column, gr.Column(elem_classes="card"):
        panel = JobPanel(
            tab,
            "train",
            views.training_result,
            placeholder=(
                "The loss curves will appear here. You can close this page while a model trains."
            ),
            next_steps=[
                NextStep("Fine-tune it", "finetune.init_checkpoint", tab.app.catalog.can_finetune),
                NextStep("Try it", "try.model_dir"),
            ],
        )
    panel.start_on_click(start_button, form, train_job, error_box)


def build_finetune_tab(tab: TabContext) -> None:
    """Fine-tune makes a classifier from a model and a labelled table, and shows its scores."""
    form = tab.form
    form_column, result_column = form_and_result_columns()
    with form_column:
        _add_finetune_fields(tab, form)
        error_box = ErrorBox(tab.app)
        start_button = gr.Button("Start fine-tuning", variant="primary")
    with result_column, gr.Column(elem_classes="card"):
        panel = JobPanel(
            tab,
            "finetune",
            views.training_result,
            placeholder=(
                "The scores for each class will appear here, beside those of a simple baseline."
            ),
            next_steps=[
                NextStep("Label a table", "label.model_dir"),
                NextStep("Try it", "try.model_dir"),
                NextStep("Distil it", "distill.teacher", tab.app.catalog.is_classifier),
            ],
        )
    panel.start_on_click(start_button, form, finetune_job, error_box)


def build_distill_tab(tab: TabContext) -> None:
    """Distil trains a small, fast classifier on a large one's answers, and compares the two."""
    app, form = tab.app, tab.form
    form_column, result_column = form_and_result_columns()
    with form_column:
        info = "The classifier whose answers the student learns."
        pickers.folder_picker(
            tab, form, "teacher", "model", is_offered=app.catalog.is_classifier, info=info
        )
        info = "Posts for the teacher to label. Prepare them with the teacher in “Start from”."
        pickers.folder_picker(tab, form, "data", "dataset", info=info)
        info = "Optional. Both models are scored on its labels."
        pickers.file_picker(tab, form, "test_file", info=info)
        with gr.Row():
            form.number("max_posts", placeholder=str(DistillOptions.max_posts or "automatic"))
            form.output_name()
        with gr.Accordion("More", open=False):
            pickers.folder_picker(
                tab,
                form,
                "init_checkpoint",
                "model",
                hub_models=FINETUNABLE_HUB_MODELS,
                blank_label="The default student",
                is_offered=app.catalog.can_finetune,
            )
            info = "Those of the test table, if they are not called as the teacher's are."
            pickers.column_picker(
                tab, form, "label_field", "test_file", multiselect=True, info=info
            )
            with gr.Row():
                for flag in ("num_train_epochs", "train_batch_size", "learning_rate"):
                    form.number(flag, placeholder="automatic")
        error_box = ErrorBox(app)
        start_button = gr.Button("Start distilling", variant="primary")
    with result_column, gr.Column(elem_classes="card"):
        panel = JobPanel(
            tab,
            "distill",
            views.training_result,
            placeholder="The student's scores and speed will appear here, beside its teacher's.",
            next_steps=[
                NextStep("Label a table", "label.model_dir"),
                NextStep("Try it", "try.model_dir"),
            ],
        )
    panel.start_on_click(start_button, form, distill_job, error_box)


def _add_train_fields(tab: TabContext, form: Form) -> gr.Accordion:
    """Adds the fields, and returns the section that holds those of the architecture."""
    pickers.folder_picker(tab, form, "data", "dataset")
    pickers.folder_picker(
        tab, form, "init_checkpoint", "model", hub_models=HUB_MODELS, blank_label="Random weights"
    )
    form.dropdown("model", _preset_choices(), value=_PRESET_FOR_POSTS)
    with gr.Row():
        form.number("num_train_steps")
        form.number("train_batch_size")
        form.number("learning_rate")
    form.output_name()
    with gr.Accordion("Architecture", open=False) as architecture:
        with gr.Row():
            for flag in ("layers", "heads", "width"):
                form.number(flag)
        with gr.Row():
            form.number("context")
            form.number("dropout")
            form.dropdown("bias", [("Preset's", ""), ("Yes", "true"), ("No", "false")])
    with gr.Accordion("Optimizer and checkpoints", open=False):
        with gr.Row():
            form.dropdown("schedule", [("Linear", ""), ("Cosine", "cosine"), ("None", "constant")])
            form.number("min_learning_rate", placeholder="0")
            form.number("num_warmup_steps", placeholder="a tenth")
        with gr.Row():
            form.number("weight_decay", placeholder=str(TrainOptions.weight_decay))
            form.number("gradient_accumulation_steps", placeholder="1")
            form.number("random_seed", placeholder=str(TrainOptions.random_seed))
        with gr.Row():
            form.number("num_train_epochs", placeholder="by steps")
            form.number("freeze_layers", placeholder="none")
            form.number("adapter_rank", placeholder="automatic")
        with gr.Row():
            form.number("log_steps", placeholder="10", info="Steps for each train point.")
            info = "Steps for each eval point."
            form.number("save_checkpoints_steps", placeholder="automatic", info=info)
    return architecture


def _suggest_model_for_dataset(tab: TabContext, form: Form) -> None:
    """Makes a change of dataset select a preset that can read it, and its base model.

    A starting model that the user chose stays. One that came with a dataset goes with it.
    """
    data_field = form.fields["data"]
    preset_field = form.fields["model"]
    start_field = form.fields["init_checkpoint"]
    suggested_start = gr.State("")

    def suggest(dataset: str | None, preset: str, start: str | None, suggested: str) -> Updates:
        catalog, dataset = tab.app.catalog, dataset or ""
        updates: Updates = {suggested_start: suggested}
        with contextlib.suppress(UserError, OSError):  # Starting the job says why.
            layout = catalog.dataset(dataset).settings.records.layout
            needs_gpt = layout == "continuous" or not catalog.has_mask_token(dataset)
            if needs_gpt and family_of(preset_config(preset)).kind.needs_mask:
                updates[preset_field] = _PRESET_FOR_RUNNING_TEXT
            if not start or start == suggested:
                base_model = base_model_of(tab.app, dataset) or ""
                updates |= {start_field: base_model, suggested_start: base_model}
        return updates

    outputs = [preset_field, start_field, suggested_start]
    listen([data_field.change], suggest, [data_field, *outputs], outputs)


def _show_preset_defaults(tab: TabContext, form: Form, architecture: gr.Accordion) -> None:
    """Keeps the preset's values as placeholders, and hides its fields if a model is continued."""
    preset_field = form.fields["model"]
    start_field = form.fields["init_checkpoint"]

    def show_defaults(preset: str, start: str | None) -> Updates:
        config = preset_config(preset)
        defaults = asdict(ArchitectureOptions.of(config)) | asdict(config.training)
        del defaults["masked_lm_prob"]  # The page has no field for it.
        defaults["num_train_steps"] = "automatic"  # The length follows the data.
        if family_of(config).kind.context_from_data:
            defaults["context"] = "a row"
        can_choose_bias = defaults.pop("bias") is not None
        updates: Updates = {
            form.fields[flag]: gr.update(placeholder="automatic" if start else str(value))
            for flag, value in defaults.items()
        }
        updates[preset_field] = gr.update(visible=not start)
        updates[architecture] = gr.update(visible=not start)
        updates[form.fields["bias"]] = gr.update(interactive=can_choose_bias)
        return updates

    events = [*tab.open_events, preset_field.change, start_field.change]
    outputs = [*form.fields.values(), architecture]
    listen(events, show_defaults, [preset_field, start_field], outputs)


def _preset_choices() -> list[tuple[str, str]]:
    """Returns a label and a name for each preset, by family and then the smallest first."""
    configs = {name: preset_config(name) for name in preset_names()}

    def family_and_width(name: str) -> tuple[int, int]:
        return list(FAMILIES).index(configs[name].model_type), configs[name].width

    choices = []
    for name in sorted(configs, key=family_and_width):
        device = "a CPU will do" if configs[name].width <= _MAX_WIDTH_FOR_CPU else "needs a GPU"
        choices.append((f"{name} · {family_of(configs[name]).kind.skill} · {device}", name))
    return choices


def _add_finetune_fields(tab: TabContext, form: Form) -> None:
    info = "One of your models, or any name on the Hugging Face hub."
    pickers.folder_picker(
        tab,
        form,
        "init_checkpoint",
        "model",
        hub_models=FINETUNABLE_HUB_MODELS,
        is_offered=tab.app.catalog.can_finetune,
        info=info,
    )
    info = "A BERT learns to choose each text's label. A BART learns to write it."
    pickers.file_picker(tab, form, "train_file", multiple=True, info=info)
    info = "If blank, they are found by their usual names."
    pickers.column_picker(tab, form, "label_field", "train_file", multiselect=True, info=info)
    info = "With 5, every row is scored, and a sheet's labels can also correct the shares."
    folds_field = form.number("folds", placeholder="none", info=info)

    def suggest_folds(tables: list[str] | None, folds: str) -> Any:
        has_sheet = any(map(tab.app.catalog.is_sheet, tables or ()))
        return _FOLDS_FOR_A_SHEET if has_sheet and not folds else gr.skip()

    tables_field = form.fields["train_file"]
    listen([tables_field.change], suggest_folds, [tables_field, folds_field], folds_field)
    info = "Optional. It is scored once, at the end, and never trained on."
    pickers.file_picker(tab, form, "test_file", info=info)
    with gr.Accordion("More", open=False):
        info = "The run is scored on it after each epoch. If blank, a tenth of the labelled table."
        pickers.file_picker(tab, form, "eval_file", info=info)
        form.output_name()
        with gr.Row():
            for flag in ("num_train_epochs", "train_batch_size", "learning_rate"):
                form.number(flag, placeholder="automatic")
        with gr.Row():
            form.number("gradient_accumulation_steps", placeholder="1")
            form.number("freeze_layers", placeholder="automatic")
            form.number("adapter_rank", placeholder="automatic")
            form.number("random_seed", placeholder="12345")
