"""Fine-tunes a model on a labelled table, and scores it: the body of rondine-finetune."""

import shlex
from dataclasses import replace

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from trainer.exchange.opening import is_model_folder
from trainer.families.options import DROPOUT_KEYS, check_flags_apply
from trainer.labels.history import TrainingHistory
from trainer.labels.splits import Split, Splitter
from trainer.labels.table import LabelledFiles
from trainer.model_folder.checkpoints import Details
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.tasks import FINETUNING_TASKS, finetuning_task
from trainer.tasks.classification import Classification
from trainer.tasks.task import FinetuningTask, Labels
from trainer.training import loop
from trainer.training.devices import Devices, connect
from trainer.training.options import FinetuneOptions
from trainer.training.outcome import Outcome
from trainer.training.plan import plan_finetuning
from trainer.training.start import Start, StartFinder
from trainer.workflows.evaluation import score_model, store_scores

# These flags make another model of the same table, where the others only make a longer run.
_RECIPE_FLAGS = (
    "random_seed",
    "learning_rate",
    "min_learning_rate",
    "schedule",
    "num_warmup_steps",
    "warmup_proportion",
    "train_batch_size",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "clip_norm",
    "adapter_rank",
    "freeze_layers",
    "dropout",
    "class_weights",
    "max_seq_length",
)


def run(options: FinetuneOptions) -> Outcome:
    """Reads the labels, splits them, trains, and scores the best checkpoint."""
    if options.eval_only and not is_model_folder(Folder.at(options.model_dir)):
        raise UserError(
            f"{options.model_dir} is not a model folder. To score a published or exported "
            "classifier, make one of it with rondine-convert."
        )
    devices = connect(options)
    task_class, labels, start = _open_labels_and_model(options)

    eval_files = {role: table for role, table in labels.tables.items() if role != "train"}
    notes = [note for table in labels.tables.values() for note in table.notes]
    splitter = Splitter(
        labels.tables.get("train"), eval_files, labels.columns, start.preprocessing, notes
    )
    if start.step or options.eval_only:
        split = splitter.for_trained(start.folder, only_scoring=options.eval_only)
    else:
        split = splitter.for_new_run(_history_of(start.pretrained))
    for note in dict.fromkeys(splitter.notes):
        devices.say(note)

    outcome = None
    if not options.eval_only:
        assert split.history
        history = splitter.with_eval_file(split.history)
        outcome = _train(options, devices, start, task_class, split, history)
    if not devices.is_chief or (outcome and outcome.stopped_by):
        return outcome or Outcome(0, {})
    if outcome:  # The eval rows have now chosen a checkpoint, which their score must say.
        split = splitter.for_trained(start.folder, only_scoring=True)

    if labels.columns and split.train is None:
        say("There is no baseline without the run's --train_file.")
    best = Pretrained.from_folder(start.folder)
    outcome = score_model(best, task_class.scorer(best, split.train), split)
    if not options.eval_only:
        store_scores(start.folder, outcome.details["scores"])
        folder = shlex.quote(options.model_dir)
        say(f"\nNext: rondine-predict --model_dir={folder} --input=posts.csv --output=labelled.csv")
    return outcome


def _open_labels_and_model(options: FinetuneOptions) -> tuple[type[FinetuningTask], Labels, Start]:
    """The model's kind decides how the labels are read, and the labels then decide its head."""
    preprocessing = None
    if options.preprocessing:
        preprocessing = Preprocessing.read(Folder.at(options.preprocessing))
    finder = StartFinder(options, options.model, preprocessing)
    config = finder.peek_config()
    task_class = finetuning_task(config) if config else Classification

    paths = {"train": options.train_file, "eval": options.eval_file, "test": options.test_file}
    files = LabelledFiles(paths, options.text_field, options.label_field, options.encoding)
    known = ModelFolder.at(options.model_dir).config.label_columns if options.eval_only else ()
    if options.eval_only and task_class is Classification and not known:
        raise UserError(
            f"{options.model_dir} holds a language model, which has no labels to score."
        )
    labels = task_class.read_labels(files, known)

    start = finder.find(labels.columns, overridden=DROPOUT_KEYS)
    flags_by_kind = {kind: task.flags for kind, task in FINETUNING_TASKS.items()}
    check_flags_apply(options, flags_by_kind, start.config)
    return task_class, labels, replace(start, config=start.config.with_dropout(options.dropout))


def _history_of(pretrained: Pretrained | None) -> TrainingHistory | None:
    """Returns what the --init_checkpoint was fine-tuned on, if it is a classifier of Rondine's."""
    if pretrained and pretrained.state.step:
        return TrainingHistory.read(Folder.at(pretrained.name))
    return None


def _train(
    options: FinetuneOptions,
    devices: Devices,
    start: Start,
    task_class: type[FinetuningTask],
    split: Split,
    history: TrainingHistory,
) -> Outcome | None:
    """Makes the task and the plan, and fits. Returns None if the run is already finished."""
    if "eval" not in split.eval_sets:
        raise UserError("This run began with an --eval_file, and held out no rows. Give one again.")
    assert split.train is not None
    train, held_out = split.train, split.eval_sets["eval"].table
    for eval_set in split.eval_sets.values():  # A test file's mistake must not wait for the end.
        task_class.check_labels(eval_set.table, start.config, start.preprocessing)
    if start.pretrained and not options.preprocessing:
        start.pretrained.check_unknown_tokens(train.texts)

    task = task_class.from_options(options, train, held_out, start.config, start.preprocessing)
    plan = plan_finetuning(options, devices, start, rows=task.train.rows, texts=len(train))
    if start.resumed and plan.is_finished:
        _check_same_recipe(options, start.resumed.state.details.recipe or {})
        devices.say("This run is already finished. To go on, raise --num_train_epochs.")
        return None

    texts_in_an_update = round(plan.schedule.train_batch_size * len(train) / task.train.rows)
    devices.say(
        f"{len(train):,} texts to learn from, and {len(held_out):,} to score on. An update takes "
        f"about {texts_in_an_update:,} texts, packed into rows."
    )
    if task.truncated:
        devices.say(
            f"{task.truncated:,} texts were cut at {task.max_tokens} tokens. See --max_seq_length."
        )
    details = Details(
        max_seq_length=options.length_for(start.config),
        texts_in_an_update=texts_in_an_update,
        recipe={flag: getattr(options, flag) for flag in _RECIPE_FLAGS},
        train_file=train.base_name,
        train_texts=len(train),
        eval_file=held_out.base_name,
        eval_texts=len(held_out),
    )
    return loop.fit(replace(plan, details=details, files=history.files), task)


def _check_same_recipe(options: FinetuneOptions, recipe: dict[str, object]) -> None:
    """Refuses new flags for a finished run.

    Otherwise a search over seeds or rates in one folder would get the first run's scores each time.
    """
    for flag, before in recipe.items():
        value, default = getattr(options, flag), getattr(FinetuneOptions, flag)
        if value not in (before, default):
            raise UserError(
                f"{options.model_dir} holds a finished run, which did not have --{flag}={value}.\n"
                "Name a new --model_dir, or raise --num_train_epochs to go on with this one."
            )
