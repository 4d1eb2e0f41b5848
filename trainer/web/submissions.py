"""Turns a submitted form into a job. What the command would refuse is refused here, at once.

The builders write nothing, so they also serve to check a form while it is being edited.
"""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.core.options.preprocessing import normalizer_settings
from beam_pipelines.core.options.settings import dataset_settings
from beam_pipelines.core.reading.file_names import suffix_of
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.errors import UserError
from trainer.distill import DistillOptions
from trainer.estimate import EstimateOptions
from trainer.families import family_of
from trainer.families.config import ModelConfig
from trainer.families.config_files import parse_config, preset_names, read_preset
from trainer.families.family import DECODER
from trainer.families.options import ArchitectureOptions
from trainer.finetune import FinetuneOptions
from trainer.predict import PredictOptions
from trainer.sample import SampleOptions
from trainer.train import TrainOptions
from trainer.training.schedule import Schedule, check_rows_fit
from trainer.web.catalog import GPT2
from trainer.web.commands import build_command, parse_command
from trainer.web.input_files import FILE_SETTINGS, as_list, with_file_flags
from trainer.web.jobs import Job
from trainer.web.model_process import PredictionRequest
from trainer.web.state import AppState, FormValues
from trainer.workflows.predicting import predictor_class

TABLE_FORMATS = {"csv": "CSV", "parquet": "Parquet", "jsonl": "JSON Lines"}

_NEW_MODEL_FLAGS = ("model", *(field.name for field in fields(ArchitectureOptions)))
_TEXT_AND_TIME_FLAGS = ("text_field", "time_field", "encoding")
_CHECKPOINT_STEPS = 200  # This is below the command's default, so that the eval curve shows.
_MAX_SAMPLES = 20


def prepare_job(app: AppState, values: FormValues) -> Job:
    flags = with_file_flags(app.folders, values, "input", ["exclude"], _TEXT_AND_TIME_FLAGS)
    if flags.get("tokenizer") not in (None, "char", GPT2):
        raise UserError("Choose one of the listed tokenizers.", flag="tokenizer")
    config = None
    if flags.get("base_model"):
        flags["base_model"], config = _starting_model(app, flags["base_model"])
        if config.max_length < RecordSettings.max_seq_length and not flags.get("max_seq_length"):
            flags["max_seq_length"] = config.max_length
    is_running_text = flags.get("layout") == "continuous"
    base_model = flags.get("base_model")
    if is_running_text and not flags.get("profile") and not _has_normalizer(app, base_model):
        flags["profile"] = "none"  # A book has no handles, and its line breaks matter.
    name = flags.pop("name", "")
    suggestion = _file_stem(values["input"])
    output = _output_folder(app, "prepare", app.settings.data_folder, name, suggestion)
    command = build_command("rondine-prepare", flags | {"output": output})
    options = parse_command(PrepareOptions, command)
    settings = dataset_settings(options, normalizer_settings(options))
    if config:
        _check_records_fit(config, settings.records)
    return Job("prepare", Path(output).name, output, [command])


def train_job(app: AppState, values: FormValues) -> Job:
    if not values["data"]:
        raise UserError(
            "There is no dataset to train on. Make one in the Prepare tab.", flag="data"
        )
    data = app.folders.checked_input(values["data"])
    dataset = app.catalog.dataset(data)
    flags = values | {"data": data}
    init_checkpoint = values.get("init_checkpoint")
    if init_checkpoint:
        init_checkpoint, config = _language_model(app, init_checkpoint)
        flags |= dict.fromkeys(_NEW_MODEL_FLAGS) | {"init_checkpoint": init_checkpoint}
    else:
        config = preset_config(values["model"], dataset.header.vocab_size)
        flags["save_checkpoints_steps"] = flags.get("save_checkpoints_steps") or _CHECKPOINT_STEPS
    if ArchitectureOptions.of(config).bias is None:  # The family has no such choice.
        flags["bias"] = None
    if family_of(config).kind.needs_mask and not app.catalog.has_mask_token(data):
        raise UserError(f"The tokenizer of {data} has no mask token. Choose a GPT.")
    suggestion = f"{Path(data).name}-{Path(init_checkpoint or values['model']).name}"
    job = _training_job(app, "train", suggestion, flags)
    options = parse_command(TrainOptions, job.commands[0])
    resized = config if init_checkpoint else options.apply_to_new(config)
    _check_records_fit(resized, dataset.settings.records)
    # The schedule is made only because that refuses flags which contradict each other.
    Schedule.from_flags(options, config.training, train_rows=1)
    return job


def finetune_job(app: AppState, values: FormValues) -> Job:
    init_checkpoint, config = _starting_model(app, values["init_checkpoint"])
    if family_of(config).kind is DECODER:
        raise UserError(
            f"{init_checkpoint} is a GPT, which cannot learn labels. Start from a BERT or a BART.",
            flag="init_checkpoint",
        )
    flags = with_file_flags(app.folders, values, "train_file", ["eval_file", "test_file"])
    suggestion = "-".join([_file_stem(values["train_file"]), *as_list(values["label_field"])[:1]])
    job = _training_job(app, "finetune", suggestion, flags | {"init_checkpoint": init_checkpoint})
    parse_command(FinetuneOptions, job.commands[0])
    return job


def distill_job(app: AppState, values: FormValues) -> Job:
    if not values["teacher"]:
        raise UserError(
            "There is no classifier to distil. Make one in the Fine-tune tab.", flag="teacher"
        )
    if not values["data"]:
        raise UserError(
            "There is no dataset to learn from. Make one in the Prepare tab.", flag="data"
        )
    flags = {flag: value for flag, value in values.items() if flag != FILE_SETTINGS}
    if values.get("test_file"):
        flags = with_file_flags(app.folders, values, "test_file")
    flags["teacher"] = _trained_model(app, values["teacher"])
    if not app.catalog.is_classifier(flags["teacher"]):
        raise UserError(
            f"{flags['teacher']} is no classifier. Fine-tune a BERT first.", flag="teacher"
        )
    flags["data"] = app.folders.checked_input(values["data"])
    if values.get("init_checkpoint"):
        flags["init_checkpoint"], _ = _language_model(app, values["init_checkpoint"])
    job = _training_job(app, "distill", f"{Path(flags['teacher']).name}-student", flags)
    parse_command(DistillOptions, job.commands[0])
    return job


def label_job(app: AppState, values: FormValues) -> Job:
    model = _trained_model(app, values["model_dir"])
    if not app.catalog.can_label(model):
        raise UserError(
            f"{model} has learnt no labels. Teach it some in the Fine-tune tab.", flag="model_dir"
        )
    flags = with_file_flags(app.folders, values, "input")
    flags["cross_fitted"] = (values.get("cross_fitted") and app.catalog.has_folds(model)) or None
    is_helped = values.get("teacher") and app.catalog.is_student(model)
    flags["teacher"] = _trained_model(app, values["teacher"]) if is_helped else None
    table_format = flags.pop("format")
    if table_format not in TABLE_FORMATS:
        raise UserError("Choose one of the listed formats.")
    output = app.folders.new_export(f"{_file_stem(values['input'])}-labelled", f".{table_format}")
    flags |= {"model_dir": model, "output": output, "device": _predicting_device(app)}
    command = build_command("rondine-predict", flags)
    parse_command(PredictOptions, command)
    return Job("label", Path(output).name, output, [command])


def sample_job(app: AppState, values: FormValues) -> Job:
    flags = _posts_and_sheets(app, values, "exclude")
    output = app.folders.new_export(f"{_file_stem(values['input'])}-sheet", ".csv")
    command = build_command("rondine-sample", flags | {"output": output})
    parse_command(SampleOptions, command)
    return Job("sample", Path(output).name, output, [command])


def estimate_job(app: AppState, values: FormValues) -> Job:
    flags = _posts_and_sheets(app, values, "labels")
    if not flags["labels"]:
        raise UserError(
            "Choose a sheet in --labels. Draw one in Sample, and fill it in Annotate.",
            flag="labels",
        )
    stem = _file_stem(values["input"]).removesuffix("-labelled")
    output = app.folders.new_export(f"{stem}-shares", ".csv")
    command = build_command("rondine-estimate", flags | {"output": output})
    parse_command(EstimateOptions, command)
    return Job("estimate", Path(output).name, output, [command])


def export_job(app: AppState, values: FormValues) -> Job:
    """Returns a job that converts a model for Hugging Face, and then zips the folder."""
    model = _trained_model(app, values["model_dir"])
    archive = app.folders.new_export(Path(model).name, ".zip")
    output = archive.removesuffix(".zip")
    convert_flags = {"input": model, "output": output, "to": "huggingface"}
    commands = [
        build_command("rondine-convert", convert_flags),
        ["python", "-m", "zipfile", "-c", archive, output],
    ]
    return Job("export", Path(output).name, archive, commands)


def prediction_request(app: AppState, values: FormValues) -> PredictionRequest:
    """Returns the Try tab's request, which goes to the loaded model and is not a job."""
    model = _trained_model(app, values["model_dir"])
    predictor = predictor_class(app.catalog.config(model))
    text = values["text"] or ""
    if not text and not predictor.continues_text:
        raise UserError("Write a text first.", flag="text")
    # Another program's model may be a classifier, which shows only once it is loaded.
    if app.catalog.is_rondine_model(model):
        predictor.check_text(text)
    flags = values | {"model_dir": model, "text": text, "device": _predicting_device(app)}
    command = build_command("rondine-predict", flags)
    request = PredictionRequest(command, is_generation=predictor.continues_text)
    if request.options.num_samples > _MAX_SAMPLES:
        raise UserError(
            f"The page shows at most {_MAX_SAMPLES} samples. Lower --num_samples.",
            flag="num_samples",
        )
    return request


def preset_config(name: str, vocab_size: int = 1) -> ModelConfig:
    """Returns a preset's config. Unlike --model, the page takes no path to a config file."""
    if name not in preset_names():
        raise UserError(f"Choose a preset: {', '.join(preset_names())}.", flag="model")
    return parse_config(read_preset(name), name, vocab_size)


def base_model_of(app: AppState, dataset: str) -> str | None:
    """Returns the model that a dataset was prepared for.

    A dataset stores only a name on the hub, so a local model is found in the job's command.
    """
    for job in app.jobs.of_kind("prepare"):
        if job.output == dataset:
            return job.flag("base_model")
    return app.catalog.preprocessing(dataset).base_model


def is_for_distilling(app: AppState, dataset: str) -> bool:
    """True if the dataset was prepared for a classifier, which cannot be trained on it."""
    try:
        return app.catalog.config(base_model_of(app, dataset) or "").is_classifier
    except (UserError, OSError):
        return False


def sheets_drawn_from(app: AppState, posts: str | None) -> list[str]:
    """Returns the sheets that the page has drawn from these posts, or from a table of them."""
    return [
        job.output
        for job in reversed(app.jobs.of_kind("sample"))
        if _unlabelled(app, job.flag("input")) == _unlabelled(app, posts)
        and app.catalog.is_sheet(job.output)
    ]


def posts_of_sheets(app: AppState, sheets: Sequence[str] | None) -> str | None:
    """Returns the posts that one of the sheets was drawn from, if the page drew it."""
    jobs = (job for job in app.jobs.of_kind("sample") if job.output in (sheets or ()))
    return _unlabelled(app, next((job.flag("input") for job in jobs), None))


def latest_table_of(app: AppState, posts: str | None) -> str | None:
    """Returns the last table that Predict made of these posts, or else the posts themselves."""
    jobs = (job for job in app.jobs.of_kind("label") if job.state == "done")
    return next((job.output for job in jobs if job.flag("input") == posts), posts)


def _unlabelled(app: AppState, table: str | None) -> str | None:
    """Returns the posts that Predict made this table from, or else the table itself."""
    jobs = (job for job in app.jobs.of_kind("label") if job.output == table)
    return next((job.flag("input") for job in jobs), table)


def _posts_and_sheets(app: AppState, values: FormValues, sheets_flag: str) -> FormValues:
    """Returns the flags of Sample or Estimate, whose sheets have no settings of their own."""
    flags = with_file_flags(app.folders, values, "input", setting_flags=_TEXT_AND_TIME_FLAGS)
    sheets = as_list(values.get(sheets_flag))
    return flags | {sheets_flag: [app.folders.checked_input(sheet) for sheet in sheets]}


def _file_stem(files: str | Sequence[str]) -> str:
    """Returns the first file's name without the suffixes of its format and compression."""
    name = Path(as_list(files)[0]).name
    suffix = suffix_of(name)
    return name[: name.lower().rindex(f".{suffix}")] if suffix else name


def _trained_model(app: AppState, model: str | None) -> str:
    """Returns a local or published model as an argument."""
    if not model:
        raise UserError(
            "There is no model yet. Make one in the Train or Fine-tune tab.", flag="model_dir"
        )
    return _starting_model(app, model)[0]


def _starting_model(app: AppState, name: str | None) -> tuple[str, ModelConfig]:
    """Returns a local or published model as an argument, and its config."""
    if not name:
        raise UserError("Choose the model to start from.")
    model = name if app.catalog.is_hub_name(name) else app.folders.checked_input(name)
    return model, app.catalog.config(model)


def _language_model(app: AppState, name: str) -> tuple[str, ModelConfig]:
    """Returns the same as `_starting_model`, but refuses a classifier."""
    model, config = _starting_model(app, name)
    if config.is_classifier:
        raise UserError(f"{model} is a classifier. Start from the model that it was made from.")
    return model, config


def _has_normalizer(app: AppState, model: str | None) -> bool:
    if not (model and app.catalog.is_rondine_model(model)):
        return False
    return not app.catalog.preprocessing(model).is_plain


def _output_folder(app: AppState, kind: str, parent: str, name: str | None, suggestion: str) -> str:
    """Returns a new folder as an argument. A failed job's may be used again."""
    failed = [job.output for job in app.jobs.of_kind(kind) if job.state == "failed"]
    folder = app.folders.new_folder(parent, name, suggestion, reusable=failed)
    return app.folders.as_argument(folder)


def _training_job(app: AppState, kind: str, suggestion: str, values: FormValues) -> Job:
    """Returns a job that writes a new model folder, on the device that the settings name."""
    flags = dict(values)
    name = flags.pop("name", "")
    output = _output_folder(app, kind, app.settings.model_folder, name, suggestion)
    flags["model_dir"] = output
    for flag in ("device", "precision"):
        value = getattr(app.settings, flag)
        if value != "auto":
            flags[flag] = value
    return Job(kind, Path(output).name, output, [build_command(f"rondine-{kind}", flags)])


def _predicting_device(app: AppState) -> str | None:
    """Returns the device in the settings, or None for the automatic choice. A TPU only trains."""
    return app.settings.device if app.settings.device in ("cpu", "gpu") else None


def _check_records_fit(config: ModelConfig, records: RecordSettings) -> None:
    """Refuses running text for an encoder, and rows that are longer than the model's context."""
    if records.layout == "continuous":
        if not family_of(config).kind.reads_running_text:
            raise UserError(
                f"A {config.title} learns from posts, and this is running text. Choose a GPT."
            )
        return
    try:
        check_rows_fit(records, config.max_length)
    except UserError as error:  # The page's message starts with the field to change.
        raise UserError(
            f"--context={config.max_length} is less than the {records.max_seq_length} tokens in "
            "a row of this dataset. Raise it, or prepare the data with a lower --max_seq_length.",
            code=error.code,
            flag=error.flag,
        ) from None
