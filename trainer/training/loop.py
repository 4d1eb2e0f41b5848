"""The training loop: update, report, evaluate, save."""

import contextlib
import math
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.processes import handling_signals
from beam_pipelines.errors import UserError
from trainer.families.weights import Arrays
from trainer.model_folder.checkpoints import OPTIMIZER, WEIGHTS, State
from trainer.model_folder.pretrained import Pretrained
from trainer.models.adapters import Adapters
from trainer.models.model import Model, build_model
from trainer.training.backend_errors import READ_ERRORS, explaining_failures
from trainer.training.collapse import CollapseWatch
from trainer.training.data.batches import EvalBatches, train_batches
from trainer.training.data.following import CorpusFollower
from trainer.training.objective import Objective
from trainer.training.optimizer import AdamW
from trainer.training.outcome import Outcome
from trainer.training.plan import Plan
from trainer.training.reporting import ChiefReporter, Reporter, format_metrics
from trainer.training.step import EvalSteps, Scores, TrainSteps, releasing_graphs, sum_scores

_RESTARTS = 2  # A run that collapses starts again this often, each time at a lower rate.
_RATE_DIVISOR = 3
_KEPT_CHECKPOINTS = 3


def fit(plan: Plan, task: Objective, follower: CorpusFollower | None = None) -> Outcome:
    """Trains to the end of the plan, and leaves the result in the model folder.

    With --eval_only, or if the run is finished, it only evaluates. `follower` lets the run go on
    when a dataset's files change under it.
    """
    start, is_chief = plan.start, plan.devices.is_chief
    with explaining_failures():
        if not plan.options.eval_only:
            start.check_same_data(task.data)
            if plan.is_finished:
                plan.devices.say("This run is already finished. To go on, raise --num_train_steps.")
        if plan.options.eval_only or plan.is_finished:
            with releasing_graphs():
                return _Run(plan, task, follower).evaluate_only()
        with start.folder.lock() if is_chief else contextlib.nullcontext():
            if is_chief and start.folder.checkpoint_to_resume() != start.resumed:
                raise UserError(f"Another trainer has just written to {start.folder.path}.")
            return _train_and_mend(plan, task, follower)


def _train_and_mend(plan: Plan, task: Objective, follower: CorpusFollower | None) -> Outcome:
    """Trains. A new run that collapses at its default rate starts again at a lower one."""
    start, devices = plan.start, plan.devices
    restarts = _RESTARTS if start.pretrained and plan.options.learning_rate is None else 0
    while True:
        with releasing_graphs():
            try:
                return _Run(plan, task, follower).train()
            except _Collapsed as collapse:
                step, sound_step = collapse.args
        if devices.is_chief:
            start.folder.checkpoints.discard(after=0 if restarts else sound_step, until=step)
        rate = plan.schedule.learning_rate
        finding = f"By step {step:,}, the model does no better than one answer for every text"
        if not restarts:
            raise UserError(
                f"{finding}, so the run has stopped.\nIt has collapsed or has not begun to learn. "
                f"Check that the labels follow from the texts, or try another --learning_rate "
                f"than {rate:g}: a lower one if it has collapsed.",
                code="collapsed",
                flag="learning_rate",
            )
        restarts -= 1
        rate = max(float(f"{rate / _RATE_DIVISOR:.1e}"), plan.schedule.min_learning_rate)
        devices.say(f"{finding}: it has collapsed. Starting again at a rate of {rate:g}.")
        plan = replace(plan, schedule=replace(plan.schedule, learning_rate=rate))


class _Collapsed(Exception):
    """Its arguments are the step at which that was noticed, and the last that was surely sound."""


def try_one_step(plan: Plan, task: Objective) -> str:
    """Makes one update for --check and keeps nothing of it. Returns a line on how long it took.

    The weights are random, since those compile and fill the memory as any others do.
    """
    options, devices, began = plan.options, plan.devices, time.monotonic()
    batch_size = plan.schedule.train_batch_size
    if not options.eval_only:
        plan.start.check_same_data(task.data)
    with explaining_failures():
        with devices.strategy.scope():
            model = build_model(plan.start.config, devices.precision)
            adapters = Adapters(model, plan.adapter_rank, plan.freeze_layers)
            optimizer = AdamW(model, options, adapters.frozen)
        model.assign(model.initial_weights(np.random.default_rng(options.random_seed)))
        batches = train_batches(task, devices, options, batch_size, first_row=0)
        TrainSteps(model, task, optimizer, devices, seed=0)(batches, 0, [plan.schedule.rate(0)])
    return f"{batch_size} rows in {time.monotonic() - began:.1f} s, compiling included"


class _Run:
    """The state of one call of `fit`."""

    def __init__(self, plan: Plan, task: Objective, follower: CorpusFollower | None) -> None:
        self.plan, self.task, self.follower = plan, task, follower
        self.options, self.devices, self.start = plan.options, plan.devices, plan.start
        self.will_train = not (plan.options.eval_only or plan.is_finished)
        self.step = self.saved_step = plan.start.step
        self.rows_seen = plan.start.resumed.state.rows_seen if plan.start.resumed else 0
        self.signals: list[signal.Signals] = []  # Those that have asked the run to stop.
        self.reporter = Reporter()
        self.watch = CollapseWatch(plan.schedule, self.step, plan.start.is_trained)

    def train(self) -> Outcome:
        plan, start, devices = self.plan, self.start, self.devices
        self.build_model_and_batches()
        with devices.strategy.scope():
            self.optimizer = AdamW(self.model, self.options, self.adapters.frozen)
        if start.resumed:
            self.optimizer.assign(start.resumed.read(OPTIMIZER))
        if devices.is_chief:
            self.describe_in_folder()
        self.train_steps = TrainSteps(
            self.model, self.task, self.optimizer, devices, self.options.random_seed
        )
        with handling_signals(self.note_signal):
            self.introduce()
            if devices.is_chief:
                last_step = plan.schedule.num_train_steps
                self.reporter = ChiefReporter(start.folder, self.step, last_step)
            with contextlib.closing(self.reporter):
                if start.pretrained and self.task.eval and not start.config.is_classifier:
                    self.reporter.record(
                        0, "eval", self.evaluate()[0].metrics
                    )  # The score to beat.
                return self.loop()

    def loop(self) -> Outcome:
        last_step = self.plan.schedule.num_train_steps
        save_steps = self.plan.save_checkpoints_steps
        log_steps = self.options.log_steps or max(10, self.devices.steps_per_call)
        while True:
            next_log = _next_multiple(self.step, log_steps)
            next_save = _next_multiple(self.step, save_steps)
            must_stop = self.train_until(min(next_log, next_save, last_step))

            is_evaluation_due = self.step == last_step or (self.step == next_save and not must_stop)
            if is_evaluation_due:
                outcome = self.evaluate_and_save()
                if self.step == last_step:
                    return outcome

            if must_stop or self.may_stop_alone():
                if not is_evaluation_due:
                    self.save()  # A pre-empted machine has only seconds left.
                self.devices.say(
                    f"Stopped and saved at step {self.step:,}. The same command resumes."
                )
                return Outcome(self.step, {}, self.signals[0] if self.signals else signal.SIGTERM)
            if self.follower:
                self.change_rows(self.follower.poll)

    def train_until(self, last_step: int) -> bool:
        """Makes updates and records one line of metrics. True if a signal asks the run to stop."""
        began, must_stop = time.monotonic(), False
        history: list[Scores] = []
        while self.step < last_step and not must_stop:
            count = min(self.devices.steps_per_call, last_step - self.step)
            rates = [self.plan.schedule.rate(self.step + index) for index in range(count)]
            try:
                steps, must_stop = self.train_steps(
                    self.batches, self.step, rates, stop=bool(self.signals)
                )
            except READ_ERRORS as failure:
                self.advance(self.train_steps.last_finished_step(self.step) - self.step)
                self.recover(failure)
                continue
            for number, scores in enumerate(steps, self.step + 1):
                self.check_finite(number, "loss", scores["loss"].total)
                self.check_finite(number, "gradient", scores["gradient_norm"].total)
                if self.watch.has_collapsed(number, scores):
                    raise _Collapsed(number, self.watch.sound_step)
            history += steps
            self.advance(count)
            must_stop = must_stop or self.may_stop_alone()
        sums = sum_scores(history)
        metrics = self.task.summarize(sums)
        metrics["learning_rate"] = rates[-1]
        metrics["tokens_per_second"] = round(sums["tokens"].total / (time.monotonic() - began))
        self.reporter.record(self.step, "train", metrics)
        return must_stop

    def advance(self, steps: int) -> None:
        self.step += steps
        self.rows_seen += steps * self.plan.schedule.train_batch_size
        self.reporter.advance(steps)

    def evaluate(self) -> tuple[Outcome, Scores]:
        """Returns the evaluation, and the sums that it was made from."""
        while True:
            try:
                sums = self.eval_steps(self.eval_batches)
            except READ_ERRORS as failure:
                self.recover(failure)
            else:
                metrics = self.task.summarize(sums)
                return Outcome(self.step, metrics, details=self.task.details(sums)), sums

    def evaluate_and_save(self) -> Outcome:
        if not self.task.eval:
            self.save()
            return Outcome(self.step, {})
        outcome, sums = self.evaluate()
        self.check_finite(self.step, "evaluation loss", outcome.metrics["loss"])
        self.reporter.record(self.step, "eval", outcome.metrics)
        self.save(
            selection_loss=self.task.selection_loss(outcome.metrics),
            selection_margin=float(self.task.selection_margin(sums)),
            metrics=outcome.metrics,
            details=replace(self.plan.details, **outcome.details),
        )
        return outcome

    def evaluate_only(self) -> Outcome:
        if not self.task.eval:
            return Outcome(self.step, {})
        self.build_model_and_batches()
        self.devices.say(f"Evaluating on {self.devices}.")
        outcome, _ = self.evaluate()
        self.devices.say(f"step {outcome.step:,}: eval {format_metrics(outcome.metrics)}")
        return outcome

    def save(self, **evaluation: Any) -> None:
        """Writes a checkpoint. `evaluation` is the fields of its `State` that rank it, if any."""
        weights = self.adapters.merged()
        for array in weights.values():
            self.check_finite(self.step, "largest weight", np.abs(array).max())
        if self.devices.is_chief:
            self.reporter.flush()
            state = State(
                step=self.step,
                rows_seen=self.rows_seen,
                eval_digest=f"{self.task.eval_digest}/{self.plan.max_eval_rows or 'all'}",
                settings=self.plan.settings,
                details=self.plan.details,
                origin=self.start.origin,
                data=self.task.data,
            )
            # The adapters lie with the optimizer's state, since only resuming needs them apart.
            optimizer = self.optimizer.arrays() | self.adapters.arrays()
            is_last = self.step == self.plan.schedule.num_train_steps
            keep = self.options.keep_checkpoints or (1 if is_last else _KEPT_CHECKPOINTS)
            arrays = {WEIGHTS: weights, OPTIMIZER: optimizer}
            self.start.folder.save(replace(state, **evaluation), arrays, keep)
        self.saved_step = self.step

    def build_model_and_batches(self) -> None:
        plan, start = self.plan, self.start
        with self.devices.strategy.scope():
            self.model = build_model(start.config, self.devices.precision)
            rank = plan.adapter_rank if self.will_train else 0
            self.adapters = Adapters(self.model, rank, plan.freeze_layers)
        if start.resumed and start.step:
            stored = start.resumed.read(OPTIMIZER) if rank else {}
            arrays = self.adapters.unmerged(start.resumed.read(WEIGHTS), stored)
            self.model.assign(arrays, start.resumed.path)
        else:
            self.model.assign(_first_weights(self.model, self.adapters, plan, self.task))
        self.eval_steps = EvalSteps(self.model, self.task, self.devices)
        self.open_batches()

    def open_batches(self) -> None:
        options, devices = self.options, self.devices
        batch_size = self.plan.schedule.train_batch_size
        micro_batch_size = batch_size // options.gradient_accumulation_steps
        usual_eval_size = max(micro_batch_size // devices.replicas, 1) * devices.replicas
        eval_size = options.eval_batch_size or usual_eval_size
        if self.task.eval:
            self.eval_batches = EvalBatches(self.task, devices, eval_size, self.plan.max_eval_rows)
        if self.will_train:
            self.batches = train_batches(self.task, devices, options, batch_size, self.rows_seen)

    def describe_in_folder(self) -> None:
        """Writes what the model folder holds beside its checkpoints."""
        start = self.start
        if not start.resumed:
            start.folder.begin(start.config, start.preprocessing)
        start.folder.write_training_defaults(self.plan.schedule.as_defaults(start.config.training))
        for name, content in self.plan.files.items():
            start.folder.write(name, content, durable=True)

    def recover(self, failure: tf.errors.OpError) -> None:
        """Goes on after a failed read, if the cause is that the dataset's files were rewritten."""
        if not self.follower:
            raise failure
        self.change_rows(partial(self.follower.recover, failure))

    def change_rows(self, update_corpus: Callable[[], str | None]) -> None:
        """Reopens the batches if the corpus has changed. If it is unusable, saves and stops."""
        try:
            news = update_corpus()
        except (UserError, OSError) as error:
            if self.step != self.saved_step:
                self.save()
            saved = f" The run is saved at step {self.saved_step:,}." if self.saved_step else ""
            raise UserError(f"{error}{saved}") from None
        if news:
            self.devices.say(f"step {self.step:,}: {news}")
            self.open_batches()

    def note_signal(self, number: signal.Signals) -> None:
        """Lets the run save before it stops. A second Ctrl-C stops it at once."""
        if number == signal.SIGINT and self.signals:
            raise KeyboardInterrupt
        self.signals.append(number)

    def may_stop_alone(self) -> bool:
        """True after a signal, except in a cluster, whose workers must agree on the last step."""
        in_cluster = isinstance(self.devices.strategy, tf.distribute.MultiWorkerMirroredStrategy)
        return bool(self.signals) and not in_cluster

    def check_finite(self, step: int, what: str, value: float) -> None:
        if math.isfinite(value):
            return
        last = self.start.folder.checkpoints.latest().checkpoint
        intact = f"The checkpoint of step {last.state.step:,} is intact. " if last else ""
        raise UserError(
            f"The {what} became {'NaN' if math.isnan(value) else 'infinite'} at step {step:,}, "
            f"so the run has stopped.\n{intact}Run again with a lower --learning_rate."
        )

    def introduce(self) -> None:
        """Tells the user what is about to be trained, and from where."""
        schedule, start, say = self.plan.schedule, self.start, self.devices.say
        sizes = {name: math.prod(x.shape) for name, x in self.model.weights().items()}
        size = sum(count for name, count in sizes.items() if name not in self.adapters.weights)
        rows = schedule.train_batch_size
        epochs = schedule.num_train_steps * rows / self.task.train.rows
        say(
            f"Training {start.config.title} with {size / 1e6:.1f}M weights on {self.devices}.\n"
            f"{schedule.num_train_steps:,} steps of {rows} {'row' if rows == 1 else 'rows'} "
            f"({epochs:,.2f} epochs), peak learning rate {schedule.learning_rate:g}."
        )
        if rank := self.plan.adapter_rank:
            trained = sum(sizes[name] for name in self.optimizer.weights)
            say(f"Adapters of rank {rank} leave {trained / 1e6:.1f}M weights to train.")
        if self.plan.token_budget:
            say(
                f"That is the budget of {self.plan.token_budget / 1e6:,.1f}M tokens for this "
                "device. To read more, give --num_train_epochs."
            )
        if schedule.num_warmup_steps > schedule.num_train_steps:
            say("The warm-up is longer than the run, so that rate is never reached.")
        if start.pretrained:
            say(f"Starting from the weights in {start.pretrained.name}.")
            for note in start.pretrained.notes:
                say(note)
        if start.resumed:
            say(f"Resuming from step {self.step:,}.")
            settings = self.plan.settings
            for flag, before in start.settings.items():
                if settings.get(flag, before) != before:
                    say(f"--{flag} was {before} and is now {settings[flag]}.")


def _first_weights(model: Model, adapters: Adapters, plan: Plan, task: Objective) -> Arrays:
    """Takes each weight from the trained model if there is one, else the task, else at random."""
    start, random = plan.start, np.random.default_rng(plan.options.random_seed)
    # A checkpoint of step 0 is another program's model, as rondine-convert stored it.
    source = Pretrained.from_folder(start.folder) if start.resumed else start.pretrained
    known = (source.read_weights() if source else {}) | adapters.initial_weights(random)
    if known.keys() >= model.weights().keys():
        return known
    new = {name: x for name, x in model.initial_weights(random).items() if name not in known}
    return new | task.initial_weights(new) | known


def _next_multiple(step: int, period: int) -> int:
    return (step // period + 1) * period
