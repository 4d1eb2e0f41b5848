"""Fine-tunes a model on a labelled table, and scores it: the body of rondine-finetune."""

import shlex
from dataclasses import replace

import numpy as np

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from trainer.exchange.opening import is_model_folder
from trainer.families.options import DROPOUT_KEYS, check_flags_apply
from trainer.labels.baseline import Embed
from trainer.labels.calibration import Calibrator
from trainer.labels.history import TrainingHistory
from trainer.labels.predictions_file import check_predictions_file, write_predictions
from trainer.labels.splits import EvalSet, Split, Splitter
from trainer.labels.table import LabelledFiles
from trainer.model_folder.calibration import CALIBRATION
from trainer.model_folder.checkpoints import Details
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.mean_pooling import with_mean_pooling
from trainer.model_folder.pretrained import Pretrained
from trainer.tasks import FINETUNING_TASKS, finetuning_task
from trainer.tasks.classification import Classification
from trainer.tasks.scoring import ClassifierScorer
from trainer.tasks.task import FinetuningTask, Labels
from trainer.training import loop
from trainer.training.devices import Devices, connect
from trainer.training.options import FinetuneOptions
from trainer.training.outcome import Outcome
from trainer.training.plan import plan_finetuning
from trainer.training.start import Start, StartFinder
from trainer.workflows.calibrating import calibrate, cross_validate
from trainer.workflows.evaluation import report_scores, store_scores
from trainer.workflows.starting_model import open_origin, starting_embeddings, with_fitted_head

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
    if options.predictions_file:
        check_predictions_file(options.predictions_file)
    devices = connect(options)
    task_class, labels, start = _open_labels_and_model(options)

    eval_files = {role: table for role, table in labels.tables.items() if role != "train"}
    notes = [note for table in labels.tables.values() for note in table.notes]
    notes += [
        f"The column {column.name} holds scores, which are learnt by regression."
        for column in labels.columns
        if column.kind == "score"
    ]
    splitter = Splitter(
        labels.tables.get("train"), eval_files, labels.columns, start.preprocessing, notes
    )
    if start.step or options.eval_only:
        split = splitter.for_trained(start.folder, only_scoring=options.eval_only)
    else:
        split = splitter.for_new_run(_history_of(start.pretrained), options.folds or 0)
    for note in dict.fromkeys(splitter.notes):
        devices.say(note)

    if not options.eval_only:
        _check_folds(options, start, split)
        for eval_set in split.eval_sets.values():  # A test file's mistake must not wait.
            task_class.check_labels(eval_set.table, start.config, start.preprocessing)
    embed = None
    if labels.columns and split.train is not None:
        texts = [text for table in labels.tables.values() for text in table.texts]
        embed = starting_embeddings(start, texts)

    if not options.eval_only:
        assert split.history
        split = replace(split, history=splitter.with_eval_file(split.history))
        outcome = _train(options, devices, start, task_class, split, embed)
        if not (outcome and outcome.stopped_by):
            outcome = _train_folds(options, devices, start, split, embed) or outcome
        if outcome and (outcome.stopped_by or not devices.is_chief):
            return outcome
    if not devices.is_chief:
        return Outcome(0, {})
    if not options.eval_only:  # The eval rows have now chosen a checkpoint, which a score must say.
        split = splitter.for_trained(start.folder, only_scoring=True)

    outcome = _score(options, start, task_class, split, embed)
    if not options.eval_only:
        store_scores(start.folder, outcome.details["scores"])
        flags = f"--model_dir={shlex.quote(options.model_dir)} --input=YOUR_POSTS"
        if split.history and split.history.fold_count:  # Then the labels can correct a share too.
            flags += " --cross_fitted"
        say(f"\nNext: rondine-predict {flags} --output=labelled.csv")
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
    if start.pretrained:
        pretrained = with_mean_pooling(start.pretrained)
        start = replace(start, config=pretrained.config, pretrained=pretrained)
    flags_by_kind = {kind: task.flags for kind, task in FINETUNING_TASKS.items()}
    check_flags_apply(options, flags_by_kind, start.config)
    return task_class, labels, replace(start, config=start.config.with_dropout(options.dropout))


def _history_of(pretrained: Pretrained | None) -> TrainingHistory | None:
    """Returns what the --init_checkpoint was fine-tuned on, if it is a classifier of Rondine's."""
    if pretrained and pretrained.state.step:
        return TrainingHistory.read(Folder.at(pretrained.name))
    return None


def _check_folds(options: FinetuneOptions, start: Start, split: Split) -> None:
    """Refuses flags that do not fit the way in which the run holds rows out."""
    folds = split.history.fold_count if split.history else 0
    if options.folds not in (None, folds):
        began = f"with --folds={folds}" if folds else "without --folds"
        raise UserError(f"{options.model_dir} holds a run {began}. Name a new --model_dir.")
    if folds and start.resumed and not start.step:
        raise UserError(
            f"Each fold starts from the --init_checkpoint. Give {options.model_dir} as that, and "
            "name a new --model_dir."
        )
    if folds and options.eval_file:
        raise UserError(f"{options.model_dir} holds a run with --folds. Leave out --eval_file.")
    if not folds and "eval" not in split.eval_sets:
        raise UserError("This run began with an --eval_file, and held out no rows. Give one again.")


def _train_folds(
    options: FinetuneOptions, devices: Devices, start: Start, split: Split, embed: Embed | None
) -> Outcome | None:
    """Trains a model without each fold, as the run has on all. Returns an outcome if it is stopped.

    No model is evaluated, since its own fold must not choose its checkpoint.
    """
    assert split.history and split.train is not None
    for fold in range(split.history.fold_count):
        devices.say(f"\nFold {fold + 1} of {split.history.fold_count}:")
        folder = start.folder.fold(fold)
        fold_start = replace(start, folder=folder, resumed=folder.checkpoint_to_resume())
        if fold_start.resumed:
            fold_start = replace(fold_start, pretrained=None)
        elif not start.pretrained:
            source = open_origin(start)
            fold_start = replace(fold_start, pretrained=source and with_mean_pooling(source))
        train = split.train.take(np.flatnonzero(split.history.folds != fold))
        fold_split = Split(train, {}, split.history.without_fold(fold))
        outcome = _train(options, devices, fold_start, Classification, fold_split, embed)
        if outcome and outcome.stopped_by:
            return outcome
    return None


def _train(
    options: FinetuneOptions,
    devices: Devices,
    start: Start,
    task_class: type[FinetuningTask],
    split: Split,
    embed: Embed | None,
) -> Outcome | None:
    """Makes the task and the plan, and fits. Returns None if the run is already finished."""
    assert split.train is not None and split.history
    train, files = split.train, split.history.files
    held_out = split.eval_sets["eval"].table if "eval" in split.eval_sets else None
    if start.pretrained and not options.preprocessing:
        start.pretrained.check_unknown_tokens(train.texts)

    columns = start.config.label_columns
    # A run of an earlier release has no calibration, and goes on without.
    if columns and (not start.step or start.folder.exists(CALIBRATION)):
        first = Calibrator(columns, train.targets(columns), options.class_weights).first
        files |= {CALIBRATION: first.content}
        if start.pretrained:  # A head that is kept gives calibrated logits, and training wants raw.
            source = start.pretrained.with_calibration(first.inverse)
            if embed:
                source = with_fitted_head(source, train, embed, options.class_weights)
            start = replace(start, pretrained=source)

    task = task_class.from_options(options, train, held_out, start.config, start.preprocessing)
    plan = plan_finetuning(options, devices, start, rows=task.train.rows, texts=len(train))
    if start.resumed and plan.is_finished:
        _check_same_recipe(options, start.resumed.state.details.recipe or {})
        devices.say("This run is already finished. To go on, raise --num_train_epochs.")
        return None

    texts_in_an_update = round(plan.schedule.train_batch_size * len(train) / task.train.rows)
    to_score = f", and {len(held_out):,} to score on" if held_out else ""
    devices.say(
        f"{len(train):,} texts to learn from{to_score}. An update takes about "
        f"{texts_in_an_update:,} texts, packed into rows."
    )
    if task.truncated:
        devices.say(
            f"Training cuts {task.truncated:,} of the texts at {task.max_tokens} tokens. "
            "See --max_seq_length."
        )
    details = Details(
        max_seq_length=options.length_for(start.config),
        texts_in_an_update=texts_in_an_update,
        recipe={flag: getattr(options, flag) for flag in _RECIPE_FLAGS},
        train_file=train.base_name,
        train_texts=len(train),
        eval_file=held_out.base_name if held_out else None,
        eval_texts=len(held_out) if held_out else None,
    )
    return loop.fit(replace(plan, details=details, files=files), task)


def _score(
    options: FinetuneOptions,
    start: Start,
    task_class: type[FinetuningTask],
    split: Split,
    embed: Embed | None,
) -> Outcome:
    """Calibrates a classifier that has just been trained, and scores the model as users get it."""
    folder, columns, train = start.folder, start.config.label_columns, split.train
    folds = split.history.folds if split.history else None
    scored = {}
    if columns and train is None:
        say("There is no baseline without the run's --train_file.")
    elif columns and train is not None:
        recipe = folder.best_checkpoint().state.details.recipe or {}
        weights = recipe.get("class_weights", options.class_weights)
        if folds is not None and "eval" not in split.eval_sets:
            if options.eval_only and not folder.is_calibrated():
                raise UserError(f"The folds of {folder.path} are unfinished. Resume its run first.")
            score = cross_validate(folder, train, folds, weights, embed, not options.eval_only)
            scored["eval"] = EvalSet(train, True, 0, folds=int(folds.max()) + 1), score
        elif not options.eval_only:
            calibrator = Calibrator(columns, train.targets(columns), weights)
            calibrate(folder, calibrator, split.eval_sets["eval"].table)

    best = Pretrained.from_folder(folder)
    if split.eval_sets:
        scorer = ClassifierScorer(best, train, embed) if embed else task_class.scorer(best, train)
        scored |= {role: (each, scorer(each.table)) for role, each in split.eval_sets.items()}
    outcome = report_scores(best, split.history, scored)
    for column in best.config.label_columns:
        if weights_of_labels := column.label_weights:
            say(
                f"\nRare classes of {column.name} are chosen more often than they are the "
                f"likeliest: its labels weigh probabilities by {min(weights_of_labels):.2g} to "
                f"{max(weights_of_labels):.2g}. See --class_weights."
            )
    if options.predictions_file:
        rows = {role: (each.table, score.probs) for role, (each, score) in scored.items()}
        write_predictions(options.predictions_file, best.config.label_columns, rows)
        say(f"\nWrote the scored rows to {options.predictions_file}, surest mistakes first.")
    return outcome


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
