"""rondine-finetune: trains a classifier on labelled texts, or a BART on sources and targets."""

import functools
import math
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from beam_pipelines.core.options import cli
from beam_pipelines.core.options.cli import Options, option
from beam_pipelines.errors import UserError
from trainer.families.shape import DROPOUT_KEYS, check_family
from trainer.models.backend import load_tensorflow
from trainer.training.options import RunOptions
from trainer.training.plan import for_finetuning

if TYPE_CHECKING:
    from trainer.families.config import LabelColumn
    from trainer.labels.splits import Split
    from trainer.labels.table import Table
    from trainer.training.devices import Devices
    from trainer.training.loop import Outcome
    from trainer.training.start import Start

_BALANCE = {"none": 0.0, "sqrt": 0.5, "balanced": 1.0}
# The flags that make another model of the same table, other than a longer run.
_RECIPE = (
    *("random_seed", "learning_rate", "min_learning_rate", "schedule", "num_warmup_steps"),
    *("warmup_proportion", "train_batch_size", "weight_decay", "adam_beta1", "adam_beta2"),
    *("adam_epsilon", "clip_norm", "freeze_layers", "dropout", "class_weights", "max_seq_length"),
)


@dataclass(frozen=True, kw_only=True)
class _TaskOptions(Options):
    train_file: str | None = option(
        "A table of texts and labels, in a format that rondine-prepare reads. It is required, but "
        "for --eval_only.",
        None,
    )
    eval_file: str | None = option(
        "The same, to choose the best checkpoint on (default: a tenth of each class).", None
    )
    test_file: str | None = option("The same, to score that checkpoint on, once.", None)
    text_field: str | None = option("The column or key that holds the text.", None)
    label_field: Sequence[str] = option(
        "The column or key that holds the label. Repeat it to learn several at once. "
        "By default it is `label`. A BART learns to write it as text.",
        (),
    )
    encoding: str = option("The encoding of those files.", "utf-8")
    class_weights: Literal["sqrt", "balanced", "none"] = option(
        "A class's texts weigh 1/√frequency, 1/frequency, or all the same.", "sqrt"
    )
    max_seq_length: int | None = option(
        "Cut longer texts at this many tokens, in predicting too (default: training cuts at 128, "
        "or up to 512 if many texts are longer, and predicting reads all that the model can).",
        None,
        minimum=3,
    )
    dropout: float = option("The model's dropout rates.", 0.1, minimum=0, maximum=0.9)
    preprocessing: str | None = option(
        "A dataset or model folder whose normalizer and tokenizer to use (default: the model's).",
        None,
    )
    model: str | None = option("A preset or config file, to start from random weights.", None)


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions(RunOptions, _TaskOptions):
    """Trains a classifier on labelled texts, and keeps the epoch with the best macro F1.

    rondine-finetune --init_checkpoint=model --train_file=train.csv --test_file=test.csv \\
        --label_field=mood --model_dir=classifier

    A BART learns to write the label, which can be any text, and keeps the epoch with the least
    loss. Columns named source and target, or the only two of a table, need no flags.
    """

    num_train_steps: int | None = option("Length in updates.", None, minimum=1)
    num_train_epochs: float | None = option(
        "Length in passes over the texts (default: 3, or 4 for a published base model, and up to "
        "five times that for a small table).",
        None,
        minimum=0,
    )
    train_batch_size: int | None = option(
        "About this many texts in one update, packed into rows (default: 32, or 16 for a published "
        "base model).",
        None,
        minimum=1,
    )
    learning_rate: float | None = option(
        "The peak rate (default: 2e-5 for most published base models, and more for narrower ones).",
        None,
        minimum=0,
    )
    freeze_layers: int | None = option(
        "Leave the embeddings and this many lower layers as they are, which is faster; -1 trains "
        "all (default: 0 for a multilingual base model, else -1).",
        None,
        minimum=-1,
    )
    save_checkpoints_steps: int | None = option(
        "Evaluate and save this often (default: after each epoch, or each few of a small table).",
        None,
        minimum=1,
    )
    keep_checkpoints: int = option("Keep this many of the last, and the best.", 1, minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.label_field)) < len(self.label_field):
            raise UserError("Give --label_field once for each label column.")
        if not (self.train_file or self.eval_only):
            raise UserError("--train_file is required: a table of texts and labels.")
        if not (self.train_file or self.eval_file or self.test_file):
            raise UserError("Give the rows to score on, as --test_file or --eval_file.")


def finetune(options: FinetuneOptions) -> "Outcome":
    """Returns the scores of the checkpoint that is kept as the best."""
    load_tensorflow()
    from beam_pipelines.core.base.console import say
    from beam_pipelines.core.base.files import Folder
    from beam_pipelines.core.preprocessing import Preprocessing
    from trainer.exchange.opening import is_model_folder, open_pretrained
    from trainer.labels.history import History
    from trainer.labels.splits import Splitter
    from trainer.training.devices import connect
    from trainer.training.loop import Outcome
    from trainer.training.start import choose_start, kind_to_start
    from trainer.workflows.evaluation import report_scores

    if options.eval_only and not is_model_folder(Folder.at(options.model_dir)):
        raise UserError(
            f"{options.model_dir} is not a model folder. To score a published or exported "
            "classifier, make one of it with rondine-convert."
        )
    devices = connect(options)
    given = Preprocessing.read(Folder.at(options.preprocessing)) if options.preprocessing else None
    open_once = functools.cache(open_pretrained)
    kind = kind_to_start(options, options.model, given, open_once)
    writes = kind is not None and kind.finetuning == "pairs"
    tables, columns = _read_tables(options, writes)

    start = choose_start(options, options.model, given, open_once, columns, DROPOUT_KEYS)
    start = replace(start, config=start.config.with_dropout(options.dropout))
    check_family(options, {"fill": ["class_weights"]}, start.config)
    notes = [note for table in tables.values() for note in table.notes]
    splitter = Splitter(tables.pop("train", None), tables, columns, start.preprocessing, notes)
    if start.resumed and (start.resumed.state.step or options.eval_only):
        split = splitter.for_trained(start.folder, options.eval_only)
    else:
        origin = start.borrowed
        earlier = History.read(Folder.at(origin.name)) if origin and origin.state.step else None
        split = splitter.for_new_run(earlier)
    for note in dict.fromkeys(notes) if devices.is_chief else ():
        say(note)

    outcome = Outcome(0, {})
    if not options.eval_only:
        assert split.history
        start = replace(start, files=splitter.also_choosing(split.history).files)
        outcome = _train(options, devices, start, split, writes) or outcome
    if outcome.stopped_by or not devices.is_chief:
        return outcome
    if outcome.step:  # The rows to score on have now chosen a checkpoint.
        split = splitter.for_trained(start.folder, only_scoring=True)
    if columns and split.train is None:
        say("There is no baseline without the run's --train_file.")
    outcome = report_scores(start.folder, split, store=not options.eval_only)
    if not options.eval_only:
        folder = shlex.quote(options.model_dir)
        say(f"\nNext: rondine-predict --model_dir={folder} --input=posts.csv --output=labelled.csv")
    return outcome


def _read_tables(
    options: FinetuneOptions, writes: bool
) -> tuple[dict[str, "Table"], tuple["LabelColumn", ...]]:
    """Those that are given, under "train", "eval" and "test", and the classes."""
    from beam_pipelines.core.reading.posts import Fields, ReadSettings
    from trainer.labels.table import given_files, label_fields, read_tables
    from trainer.model_folder.folder import ModelFolder
    from trainer.tasks.seq2seq import pair_fields

    paths = given_files(train=options.train_file, eval=options.eval_file, test=options.test_file)
    known = ModelFolder.at(options.model_dir).config.label_columns if options.eval_only else ()
    text_field, fields = options.text_field, label_fields(options.label_field, known)
    if writes:
        if fields[1:]:
            raise UserError("A BART writes one column. Give --label_field once.")
        target, first = fields[0] if options.label_field else None, next(iter(paths.values()))
        text_field, fields[0] = pair_fields(first, options.encoding, text_field, target)
    elif options.eval_only and not known:
        raise UserError(
            f"{options.model_dir} holds a language model, which has no labels to score."
        )
    settings = ReadSettings(Fields(text_field), options.encoding)
    tables = read_tables(paths, settings, fields, bool(options.label_field), writes)
    return tables, () if writes else known or tables["train"].columns(fields)


def _train(
    options: FinetuneOptions, devices: "Devices", start: "Start", split: "Split", writes: bool
) -> "Outcome | None":
    """None if the run is already finished."""
    from beam_pipelines.core.base.console import say
    from trainer.model_folder.pretrained import MOST_TOKENS
    from trainer.tasks.classification import Classification
    from trainer.tasks.seq2seq import Pairs, spelt_targets
    from trainer.training.loop import fit

    if "eval" not in split.scored:
        raise UserError("This run began with an --eval_file, and held out no rows. Give one again.")
    assert split.train is not None
    train, held_out, config = split.train, split.scored["eval"].table, start.config
    length = options.max_seq_length and min(options.max_seq_length, config.max_length)
    for each in split.scored.values():  # A mistake in the test file must not wait for the end.
        each.table.class_ids(config.label_columns)
        if writes:
            spelt_targets(each.table, start.preprocessing.tokenizer)
    if start.borrowed and not options.preprocessing:
        start.borrowed.check_spelling(train.texts)
    objective: Classification | Pairs
    if writes:
        objective = Pairs(train, held_out, config, start.preprocessing, length)
    else:
        balance = _BALANCE[options.class_weights]
        objective = Classification(train, held_out, config, start.preprocessing, length, balance)

    tell = say if devices.is_chief else lambda text: None
    run = _in_rows(options, objective.train.rows, len(train), devices.replicas, start)
    if start.resumed and start.resumed.state.step >= (run.num_train_steps or 0):
        _check_recipe(options, start.resumed.state.details.get("recipe", {}))
        tell("This run is already finished. To go on, raise --num_train_epochs.")
        return None
    in_update = round((run.train_batch_size or 0) * len(train) / objective.train.rows)
    tell(
        f"{len(train):,} texts to learn from, and {len(held_out):,} to score on. An update takes "
        f"about {in_update:,} texts, packed into rows."
    )
    if cut := objective.truncated:
        tell(f"{cut:,} texts were cut at {objective.most_tokens} tokens. See --max_seq_length.")
    details: dict[str, object] = {MOST_TOKENS: length} if length else {}
    details["texts_in_an_update"] = in_update
    details["recipe"] = {flag: getattr(options, flag) for flag in _RECIPE}
    for role, table in {"train": train, "eval": held_out}.items():
        details |= {f"{role}_file": os.path.basename(table.name), f"{role}_texts": len(table)}
    return fit(run, devices, replace(start, details=details), objective)


def _check_recipe(options: FinetuneOptions, ran: dict[str, object]) -> None:
    """Or a search over seeds or rates in one folder would get the first run's scores each time."""
    for flag, before in ran.items():
        if (now := getattr(options, flag)) not in (before, getattr(FinetuneOptions, flag)):
            raise UserError(
                f"{options.model_dir} holds a finished run, which did not have --{flag}={now}.\n"
                "Name a new --model_dir, or raise --num_train_epochs to go on with this one."
            )


def _in_rows(
    options: FinetuneOptions, rows: int, texts: int, replicas: int, start: "Start"
) -> RunOptions:
    """The engine counts in packed rows, where the flags count in texts and epochs."""
    usual = for_finetuning(start.config, bool(start.preprocessing.settings.placeholders))
    frozen = options.freeze_layers
    if frozen is None:
        frozen = 0 if usual.freezes_embeddings else -1
    parts = replicas * options.gradient_accumulation_steps
    wanted = min(options.train_batch_size or usual.texts_in_an_update, texts) * rows / texts
    batch_size = parts * max(1, round(wanted / parts))
    epoch = math.ceil(rows / batch_size)
    has_length = options.num_train_steps or options.num_train_epochs
    period = epoch * (1 if has_length else usual.stretch(epoch))
    epochs = options.num_train_epochs or usual.epochs
    steps = options.num_train_steps or math.ceil(epochs * period)
    return replace(
        options,
        train_batch_size=batch_size,
        num_train_steps=steps,
        num_train_epochs=None,
        save_checkpoints_steps=options.save_checkpoints_steps or period,
        freeze_layers=None if frozen < 0 else frozen,
        learning_rate=usual.learning_rate
        if options.learning_rate is None
        else options.learning_rate,
    )


def _command(options: FinetuneOptions) -> None:
    if signal := finetune(options).stopped_by:
        sys.exit(128 + signal)


def main() -> None:
    cli.run(FinetuneOptions, _command)


if __name__ == "__main__":
    main()
