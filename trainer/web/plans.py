"""From a form's values to a job. What the commands would refuse is refused here, at once."""

from dataclasses import fields
from pathlib import Path

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.normalizers.normalizer import MASK
from beam_pipelines.core.options import settings as flag_settings
from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.file_names import suffix_of
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.errors import UserError
from trainer.families import family_of, task_of
from trainer.families.config import ModelConfig
from trainer.families.config_files import parse_config, preset_names, read_preset
from trainer.families.shape import Shape
from trainer.finetune import FinetuneOptions
from trainer.predict import PredictOptions
from trainer.train import TrainOptions
from trainer.training.plan import Plan
from trainer.web.answers import Answer
from trainer.web.commands import command_line, options_of
from trainer.web.jobs import Job
from trainer.web.published import GPT2, is_hub_name
from trainer.web.uploads import check_file
from trainer.web.workshop import Values, Workshop

FORMATS = ("csv", "parquet", "jsonl")
OF_A_NEW_MODEL = ("model", *(field.name for field in fields(Shape)))
_CHECKPOINT_STEPS = 200  # More often than the command's default, so that the eval curve shows.
_MOST_SAMPLES = 20


def prepare(shop: Workshop, values: Values) -> Job:
    flags = _with_files(shop, values, "input", "exclude")
    if flags.get("tokenizer") not in (None, "char", GPT2):
        raise UserError("Choose one of the listed tokenizers.")
    if start := flags.get("base_model"):
        flags["base_model"], config = _language_model(shop, start)
        length = RecordSettings.max_seq_length
        if config.max_length < length and not flags.get("max_seq_length"):
            flags["max_seq_length"] = config.max_length
    is_running_text = flags.get("layout") == "continuous"
    if is_running_text and not flags.get("profile") and not _has_a_normalizer(shop, start):
        flags["profile"] = "none"  # A book has no handles, and its line breaks matter.
    name, first = flags.pop("name", ""), _stem(flags["input"][0])
    folder = _new_folder(shop, "prepare", shop.settings.data_folder, name, first)
    command = command_line("rondine-prepare", flags | {"output": folder})
    options = options_of(PrepareOptions, command)
    settings = flag_settings.dataset_settings(options, flag_settings.normalizer_settings(options))
    if start:
        _check_rows(config, settings.records)
    return Job("prepare", Path(folder).name, folder, [command])


def train(shop: Workshop, values: Values) -> Job:
    if not values["data"]:
        raise UserError("There is no dataset to train on. Make one in the Prepare tab.")
    data = shop.folders.source(values["data"])
    dataset = shop.catalog.dataset(data)
    flags = values | {"data": data}
    if start := values.get("init_checkpoint"):
        start, config = _language_model(shop, start)
        flags |= dict.fromkeys(OF_A_NEW_MODEL) | {"init_checkpoint": start}
    else:
        config = preset(values["model"], dataset.header.vocab_size)
        flags["save_checkpoints_steps"] = flags.get("save_checkpoints_steps") or _CHECKPOINT_STEPS
    if Shape.of(config).bias is None:
        flags["bias"] = None
    if family_of(config).kind.needs_mask and not shop.catalog.can_mask(data):
        raise UserError(f"The tokenizer of {data} has no mask token. Choose a GPT.")
    suggestion = f"{Path(data).name}-{Path(start or values['model']).name}"
    job = _run(shop, "train", suggestion, flags)
    options = options_of(TrainOptions, job.commands[0])
    _check_rows(config if start else options.fit_new(config), dataset.settings.records)
    Plan.make(options, config.training, train_rows=1)
    return job


def finetune(shop: Workshop, values: Values) -> Job:
    start, config = _start(shop, values["init_checkpoint"])
    if not family_of(config).kind.finetuning:
        raise UserError(
            f"{start} is a GPT, which cannot learn labels. Start from a BERT or a BART."
        )
    flags = _with_files(shop, values, "train_file", "eval_file", "test_file")
    if not values["label_field"]:
        raise UserError("Choose the column that holds the labels, in --label_field.")
    suggestion = f"{_stem(flags['train_file'])}-{values['label_field'][0]}"
    job = _run(shop, "finetune", suggestion, flags | {"init_checkpoint": start})
    options_of(FinetuneOptions, job.commands[0])
    return job


def label(shop: Workshop, values: Values) -> Job:
    model = _trained(shop, values["model_dir"])
    if not shop.catalog.can_label(model):
        raise UserError(f"{model} has learnt no labels. Teach it some in the Fine-tune tab.")
    flags = _with_files(shop, values, "input")
    if (kind := flags.pop("format")) not in FORMATS:
        raise UserError("Choose one of the listed formats.")
    stem, exports = f"{_stem(flags['input'])}-labelled", shop.folders.exports.name
    output = shop.folders.spell(shop.folders.new_path(exports, stem, f".{kind}"))
    command = command_line("rondine-predict", flags | {"model_dir": model, "output": output})
    options_of(PredictOptions, command)
    return Job("label", Path(output).name, output, [command])


def predict(shop: Workshop, values: Values) -> Answer:
    model = _trained(shop, values["model_dir"])
    task, text = task_of(shop.catalog.config(model)), values["text"] or ""
    if not text and task != "generate":
        raise UserError("Write a text first.")
    if task == "fill" and MASK not in text and shop.catalog.is_our_own(model):
        raise UserError(f"There is nothing to fill. Write {MASK} in place of a word.")
    command = command_line("rondine-predict", values | {"model_dir": model, "text": text})
    answer = Answer(command, generates=task == "generate")
    if answer.question.num_samples > _MOST_SAMPLES:
        raise UserError(f"The page shows at most {_MOST_SAMPLES} samples. Lower --num_samples.")
    return answer


def export(shop: Workshop, values: Values) -> Job:
    model = _trained(shop, values["model_dir"])
    folder = shop.folders.new_path(shop.folders.exports.name, Path(model).name)
    output = shop.folders.spell(folder)
    convert = command_line("rondine-convert", {"input": model, "output": output})
    archive = shop.folders.spell(shop.folders.allowed(f"{output}.zip"))
    pack = ["python", "-m", "zipfile", "-c", archive, output]
    return Job("export", folder.name, output, [[*convert, "--to=huggingface"], pack])


def preset(name: str, vocab_size: int = 1) -> ModelConfig:
    if name not in preset_names():
        raise UserError(f"Choose a preset: {', '.join(preset_names())}.")
    return parse_config(read_preset(name), name, vocab_size)


def base_model_of(shop: Workshop, dataset: str) -> str | None:
    """The model that it was prepared for. A dataset stores only a name on the hub."""
    for job in shop.jobs.of("prepare"):
        if job.folder == dataset:
            return options_of(PrepareOptions, job.commands[0]).base_model
    return Preprocessing.read(Folder(str(shop.folders.allowed(dataset)))).base_model


def _with_files(shop: Workshop, values: Values, required: str, *optional: str) -> Values:
    def checked(flag: str, path: str) -> str:
        source = shop.folders.source(path)
        check_file(shop.folders.allowed(source), flag, values.get("encoding"))
        return source

    if not values[required]:
        raise UserError(f"Choose or upload a file first, in --{required}.")
    flags = dict(values)
    for flag in filter(values.get, (required, *optional)):
        given = values[flag]
        is_one = isinstance(given, str)
        flags[flag] = checked(flag, given) if is_one else [checked(flag, each) for each in given]
    return flags


def _stem(path: str) -> str:
    name = Path(path).name
    return name[: name.lower().rindex(f".{suffix}")] if (suffix := suffix_of(name)) else name


def _trained(shop: Workshop, model: str | None) -> str:
    if not model:
        raise UserError("There is no model yet. Make one in the Train or Fine-tune tab.")
    return shop.folders.source(model)


def _start(shop: Workshop, name: str | None) -> tuple[str, ModelConfig]:
    if not name:
        raise UserError("Choose the model to start from.")
    model = name if is_hub_name(name, shop.folders) else shop.folders.source(name)
    return model, shop.catalog.config(model)


def _language_model(shop: Workshop, name: str) -> tuple[str, ModelConfig]:
    model, config = _start(shop, name)
    if config.label_columns:
        raise UserError(f"{model} is a classifier. Start from the model that it was made from.")
    return model, config


def _has_a_normalizer(shop: Workshop, model: str | None) -> bool:
    if not (model and shop.catalog.is_our_own(model)):
        return False
    return not Preprocessing.read(Folder(str(shop.folders.allowed(model)))).is_plain


def _new_folder(shop: Workshop, kind: str, parent: str, name: str | None, suggestion: str) -> str:
    """The name of a job that failed is free for the next attempt, which finds what it left."""
    failed = [job.folder for job in shop.jobs.of(kind) if job.state == "failed"]
    return shop.folders.spell(shop.folders.new_folder(parent, name, suggestion, failed))


def _run(shop: Workshop, kind: str, suggestion: str, values: Values) -> Job:
    """A job that writes a new model folder, on the device that the settings name."""
    flags = dict(values)
    folder = _new_folder(shop, kind, shop.settings.model_folder, flags.pop("name", ""), suggestion)
    flags["model_dir"] = folder
    for flag in ("device", "precision"):
        if (value := getattr(shop.settings, flag)) != "auto":
            flags[flag] = value
    command = command_line(f"rondine-{kind}", flags)
    return Job(kind, Path(folder).name, folder, [command])


def _check_rows(config: ModelConfig, records: RecordSettings) -> None:
    if records.layout == "continuous":
        if not family_of(config).kind.reads_running_text:
            raise UserError(
                f"A {config.title} learns from posts, and this is running text. Choose a GPT."
            )
    elif records.max_seq_length > config.max_length:
        raise UserError(
            f"--context={config.max_length} is less than the {records.max_seq_length} tokens in "
            "a row of this dataset. Raise it, or prepare the data with a lower --max_seq_length."
        )
