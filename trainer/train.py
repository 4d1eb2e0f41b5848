"""rondine-train: pre-trains a model on a dataset."""

import functools
import math
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from beam_pipelines.core.base.checks import CHECK_HELP, Checks, Unknown, try_writing
from beam_pipelines.core.options import cli
from beam_pipelines.core.options.cli import Options, option
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.errors import UserError
from trainer.families import family_of
from trainer.families.config import ModelConfig
from trainer.families.config_files import preset_names
from trainer.families.shape import DECIDED_BY_DATA, Shape, check_family
from trainer.models.backend import load_tensorflow
from trainer.training import plan
from trainer.training.options import RunOptions

if TYPE_CHECKING:
    from trainer.tasks.pretraining import Pretraining
    from trainer.training.data.corpus import Corpus
    from trainer.training.loop import Outcome
    from trainer.training.start import Start

_OWN_FLAGS = {
    "fill": ("masking", "masked_lm_prob", "whole_word_mask"),
    "infill": ("infilling_rate", "permute_sentences", "sentence_end_token"),
    "generate": ("bias",),
}


@dataclass(frozen=True, kw_only=True)
class _PretrainingOptions(Options):
    data: Sequence[str] = option(
        "A dataset folder, or a glob of BERT's TFRecords with --tokenizer. Repeat it to mix."
    )
    model: str | None = option(
        f"A config file, or a preset: {', '.join(preset_names())} (default: modernbert-mini; "
        "bert-mini for pairs, and gpt-nano for running text).",
        None,
    )
    data_weights: str | None = option(
        "Each --data's share of the rows, as in 3,1 (default: by size).", None
    )
    eval_data: Sequence[str] = option(
        "Evaluate on this instead of the held-out part of --data.", ()
    )
    tokenizer: str | None = option("The tokenizer of TFRecords that another tool wrote.", None)
    mask_token: str | None = option("The mask of --tokenizer, if it has an unusual name.", None)
    masking: Literal["dynamic", "stored"] = option(
        "Encoders: train on fresh masks, or on those in the records. Evaluation uses those.",
        "dynamic",
    )
    masked_lm_prob: float | None = option(
        "Encoders: the share of tokens that fresh masks pick (default: the dataset's; for "
        "the mini presets, 0.3 in place of 0.15).",
        None,
        minimum=0,
        maximum=1,
    )
    whole_word_mask: bool | None = option(
        "Encoders: fresh masks cover whole words (default: as in the dataset).", None
    )
    infilling_rate: float = option(
        "BART: the share of tokens that masked spans cover; 0 for none.", 0.3, minimum=0, maximum=1
    )
    permute_sentences: bool = option("BART: shuffle the sentences of each text.", True)
    sentence_end_token: str | None = option(
        "BART: the piece that ends a sentence (default: any that ends in . ! ? or the like).", None
    )
    follow: bool = option(
        "Take in the increments that are committed to --data during the run, and wait for the "
        "first if there are no records yet.",
        False,
    )
    check: bool = option(CHECK_HELP, False)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(RunOptions, Shape, _PretrainingOptions):
    """Trains a language model on a dataset that rondine-prepare made.

    rondine-train --data=dataset --model_dir=model

    Stop it at any time: the same command resumes.
    """

    num_train_steps: int | None = option(
        "Length in updates (default: the preset's; from --init_checkpoint, three epochs, up to "
        "10,000 updates).",
        None,
        minimum=1,
    )
    save_checkpoints_steps: int | None = option(
        f"Evaluate and save this often (default: {plan.SAVE_STEPS}; from --init_checkpoint, at "
        "least ten times).",
        None,
        minimum=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise UserError("--data is required.")
        if self.masking == "stored" and (self.masked_lm_prob, self.whole_word_mask) != (None, None):
            raise UserError(
                "--masked_lm_prob and --whole_word_mask shape fresh masks. "
                "Remove them, or --masking=stored."
            )
        if self.follow and self.num_train_epochs:
            raise UserError("A dataset that grows has no epochs. Give --follow --num_train_steps.")
        self.weights()

    def weights(self) -> list[float] | None:
        if self.data_weights is None:
            return None
        try:
            weights = [float(weight) for weight in self.data_weights.split(",")]
        except ValueError:
            weights = []
        if len(weights) != len(self.data) or not all(0 < weight < math.inf for weight in weights):
            raise UserError(
                f"--data_weights={self.data_weights} must be {len(self.data)} positive number(s) "
                "with commas between: one for each --data."
            )
        return weights


def train(options: TrainOptions) -> "Outcome":
    return _train(options, owns_process=False)


def _train(options: TrainOptions, owns_process: bool) -> "Outcome":
    load_tensorflow()
    from beam_pipelines.core.base.console import say
    from trainer.training import lanes
    from trainer.training.data.following import Feed, wait_for_records
    from trainer.training.devices import connect, is_one_tuned_cpu
    from trainer.training.loop import Outcome, fit

    if options.check:
        _check(options)
        return Outcome(0, {})
    if options.follow:
        wait_for_records(options.data)
    opened = functools.cache(lambda: _open(options))
    if owns_process and is_one_tuned_cpu(options):  # Other devices must be connected first.
        lanes.claim(options, opened()[1].config)
    devices = connect(options)
    corpus, start = opened()
    objective = _objective(options, start.config, corpus)
    options, start = _with_defaults(options, start, objective.train.rows)
    if devices.is_chief and not corpus.held_out:
        say("No records are held out, so evaluation uses training rows. See --eval_data.")
    outcome = fit(options, devices, start, objective, Feed(corpus, objective.use, options.follow))
    if devices.is_chief and not (outcome.stopped_by or options.eval_only):
        if _is_worse_than_guessing(outcome):
            say(
                "On held-out posts, the model does worse than guessing from token frequencies. "
                "It has too few posts to learn more than those, or too few steps."
            )
        folder = shlex.quote(options.model_dir)
        text = family_of(start.config).kind.example
        say(f"Next: rondine-predict --model_dir={folder} --text='{text}'")
    return outcome


def _open(options: TrainOptions) -> tuple["Corpus", "Start"]:
    from trainer.exchange.opening import open_pretrained
    from trainer.training.backend_errors import explaining_failures
    from trainer.training.data.corpus import open_corpus
    from trainer.training.start import choose_start

    with explaining_failures():
        corpus = open_corpus(
            options.data,
            options.weights(),
            options.eval_data,
            options.tokenizer,
            options.mask_token,
        )
        overridden = [*options.config_keys(), *DECIDED_BY_DATA]
        start = choose_start(
            options,
            options.model,
            corpus.preprocessing,
            open_pretrained,
            overridden=overridden,
            default=corpus.records.preset,
        )
        config = _with_masking(options, _config(options, start, corpus), start, corpus)
        return corpus, replace(start, config=config)


def _check(options: TrainOptions) -> None:
    from trainer.training.devices import connect
    from trainer.training.loop import try_one_step

    devices = objective = None
    with Checks(options.model_dir, *options.data, *options.eval_data) as checks:
        with checks.of("Devices") as line:
            line += [str(devices := connect(options))]
        with checks.of("Data") as line:
            corpus, start = _open(options)
            objective = _objective(options, start.config, corpus)
            line += [f"{objective.train.rows:,} rows for a {start.config.title}"]
        if not options.eval_only:
            with checks.of("Model folder") as line:
                line += [try_writing(options.model_dir)]
        with checks.of("One step") as line:
            if not (devices and objective):
                raise Unknown("it needs the devices and the data")
            options, start = _with_defaults(options, start, objective.train.rows)
            line += [try_one_step(options, devices, start, objective)]


def _is_worse_than_guessing(outcome: "Outcome") -> bool:
    metrics = outcome.metrics
    return metrics.get("masked_lm_loss", metrics["loss"]) > metrics.get("frequency_loss", math.inf)


def _config(options: TrainOptions, start: "Start", corpus: "Corpus") -> ModelConfig:
    """The config that the run starts from, as the flags and the data change it."""
    config, records = start.config, corpus.records
    check_family(options, _OWN_FLAGS, config)
    if start.resumed:
        return options.fit_trained(config, start.folder.path)
    family, is_running_text = family_of(config), records.layout == "continuous"
    config, context = family.for_records(config, records), options.context
    if start.borrowed:
        config = options.fit_trained(config, start.borrowed.name)
    elif family.kind.context_from_data:
        if options.model in (None, *preset_names()):
            # A position that training never reaches would spoil whatever is generated there.
            config = Shape(context=records.max_seq_length).fit_new(config)
        config = options.fit_new(config)
        context = config.max_length
    else:
        config = options.fit_new(config)
    if is_running_text and context:  # Stored, so that a later run cuts the same windows.
        config = replace(config, training=replace(config.training, context=context))
    return config


def _with_masking(
    options: TrainOptions, config: ModelConfig, start: "Start", corpus: "Corpus"
) -> ModelConfig:
    """The share is stored with the run, so that it resumes as it began."""
    share = options.masked_lm_prob
    is_chosen_by_data = corpus.records.masked_lm_prob != RecordSettings.masked_lm_prob
    if share is None and (start.resumed or not is_chosen_by_data):
        share = config.training.masked_lm_prob
    return replace(config, training=replace(config.training, masked_lm_prob=share))


def _with_defaults(
    options: TrainOptions, start: "Start", rows: int
) -> tuple[TrainOptions, "Start"]:
    defaults, period = start.config.training, plan.SAVE_STEPS
    if start.borrowed and not options.follow:  # A dataset that grows has no epochs.
        defaults = plan.for_continuing(options, defaults, rows)
    if start.borrowed or (start.resumed and start.resumed.state.origin):
        period = plan.steps_between_evaluations(plan.Plan.make(options, defaults, rows))
    return (
        replace(options, save_checkpoints_steps=options.save_checkpoints_steps or period),
        replace(start, config=replace(start.config, training=defaults)),
    )


def _objective(options: TrainOptions, config: ModelConfig, corpus: "Corpus") -> "Pretraining":
    from trainer.tasks.causal_lm import CausalLm
    from trainer.tasks.denoising import Denoising, NoiseSettings
    from trainer.tasks.masked_lm import MaskedLm
    from trainer.training.backend_errors import explaining_failures

    context = options.context
    if corpus.records.layout == "continuous":
        context = context or config.training.context
    with explaining_failures():
        match family_of(config).kind.task:
            case "fill":
                fresh, share = options.masking == "dynamic", config.training.masked_lm_prob
                return MaskedLm(corpus, config, fresh, share, options.whole_word_mask)
            case "infill":
                noise = NoiseSettings(
                    options.infilling_rate, options.permute_sentences, options.sentence_end_token
                )
                return Denoising(corpus, config, noise, context)
            case "generate":
                return CausalLm(corpus, config, context)


def _command(options: TrainOptions) -> None:
    if signal := _train(options, owns_process=True).stopped_by:
        sys.exit(128 + signal)  # As if it had died of it: scripts must not take it for finished.


def main() -> None:
    cli.run(TrainOptions, _command)


if __name__ == "__main__":
    main()
