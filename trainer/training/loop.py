"""The training loop: update, report, evaluate, save."""

import contextlib
import dataclasses
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.console import say
from beam_pipelines.errors import UserError
from trainer.model_folder.checkpoints import OPTIMIZER, WEIGHTS, State
from trainer.model_folder.pretrained import Pretrained
from trainer.models.model import build_model
from trainer.training.backend_errors import READ_ERRORS, explaining_failures
from trainer.training.data.compatibility import check_same_data
from trainer.training.data.following import Feed
from trainer.training.data.inputs import EvalBatches, train_batches
from trainer.training.devices import Devices
from trainer.training.objective import Metrics, Objective
from trainer.training.optimizer import AdamW
from trainer.training.options import RunOptions
from trainer.training.plan import Plan
from trainer.training.reporting import ChiefReporter, Reporter, describe
from trainer.training.start import Start
from trainer.training.step import EvalSteps, Scores, TrainSteps, add_scores

# Beside the plan, the flags whose change makes a resumed run differ from an unbroken one.
_DECISIVE_FLAGS = [
    "random_seed",
    "shuffle_buffer",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "clip_norm",
    "freeze_layers",
]


@dataclass(frozen=True)
class Outcome:
    step: int
    metrics: Metrics  # Of the final evaluation; empty if a signal came first.
    stopped_by: signal.Signals | None = None
    details: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of that evaluation.


def fit(
    options: RunOptions,
    devices: Devices,
    start: Start,
    objective: Objective,
    feed: Feed | None = None,
) -> Outcome:
    """Trains to the end of the plan, or evaluates only, and leaves the result in the folder."""
    with explaining_failures():
        run = _Run(options, devices, start, objective, feed)
        if not run.will_train:
            return run.evaluate_only()
        with start.folder.lock() if devices.is_chief else contextlib.nullcontext():
            if devices.is_chief and start.folder.checkpoint_to_resume() != start.resumed:
                raise UserError(f"Another trainer has just written to {start.folder.path}.")
            return run.train()


class _Run:
    def __init__(
        self,
        options: RunOptions,
        devices: Devices,
        start: Start,
        objective: Objective,
        feed: Feed | None,
    ) -> None:
        if start.resumed:  # It decides the default rate, and need not be given again.
            options = dataclasses.replace(options, init_checkpoint=start.resumed.state.origin)
        self.options, self.devices, self.start, self.objective = options, devices, start, objective
        self.plan = Plan.make(options, start.config.training, objective.train.rows)
        self.state = start.resumed.state if start.resumed else State()
        if not options.eval_only:
            check_same_data(start.folder.path, self.state.data, objective.data)
        self.will_train = not options.eval_only and self.state.step < self.plan.num_train_steps
        self.feed, self.saved_step = feed, self.state.step
        self.settings = dataclasses.asdict(self.plan)
        self.settings |= {flag: getattr(options, flag) for flag in _DECISIVE_FLAGS}

    def build(self) -> None:
        options, devices, start, objective = self.options, self.devices, self.start, self.objective
        with devices.strategy.scope():
            self.model = build_model(start.config, devices.precision)
        if start.resumed and self.state.step:
            self.model.assign(start.resumed.read(WEIGHTS), start.resumed.path)
        else:  # Step 0 is another program's model, as rondine-convert stored it.
            source = Pretrained.from_folder(start.folder) if start.resumed else start.borrowed
            arrays = source.read_weights() if source else {}
            if not arrays.keys() >= self.model.weights().keys():  # At the least, a head is new.
                drawn = self.model.initial_weights(np.random.default_rng(options.random_seed))
                new = {name: x for name, x in drawn.items() if name not in arrays}
                arrays = new | objective.initial_weights(new) | arrays
            self.model.assign(arrays)

        self.eval_steps = EvalSteps(self.model, objective, devices)
        self.open_batches()

    def open_batches(self) -> None:
        options, devices, objective = self.options, self.devices, self.objective
        at_once = self.plan.train_batch_size // options.gradient_accumulation_steps
        eval_size = (
            options.eval_batch_size or max(at_once // devices.replicas, 1) * devices.replicas
        )
        self.eval_batches = EvalBatches(objective, devices, eval_size, options.max_eval_rows)
        if self.will_train:
            size, first_row = self.plan.train_batch_size, self.state.rows_seen
            self.batches = train_batches(objective, devices, options, size, first_row)

    def evaluate_only(self) -> Outcome:
        self.build()
        if not self.options.eval_only:
            self.say("This run is already finished. To go on, raise --num_train_steps.")
        self.say(f"Evaluating on {self.devices}.")
        outcome = self.evaluate()
        self.say(f"step {outcome.step:,}: eval {describe(outcome.metrics)}")
        return outcome

    def evaluate(self) -> Outcome:
        while True:
            try:
                sums, objective = self.eval_steps(self.eval_batches), self.objective
                break
            except READ_ERRORS as failure:
                self.recover(failure)
        return Outcome(self.state.step, objective.summarize(sums), None, objective.details(sums))

    def train(self) -> Outcome:
        options, devices, plan, start = self.options, self.devices, self.plan, self.start
        self.build()
        with devices.strategy.scope():
            self.optimizer = AdamW(self.model, options)
        if start.resumed:
            self.optimizer.assign(start.resumed.read(OPTIMIZER))
        elif devices.is_chief:
            start.folder.begin(start.config, start.preprocessing)
        if devices.is_chief:
            start.folder.record_run(plan.as_defaults(start.config.training))
            for name, content in start.files.items():
                start.folder.write(name, content, durable=True)
        self.steps = TrainSteps(
            self.model, self.objective, self.optimizer, devices, options.random_seed
        )
        self.reporter = Reporter()
        with _catching_signals() as signals:
            self.introduce()
            if devices.is_chief:
                self.reporter = ChiefReporter(start.folder, self.state.step, plan.num_train_steps)
            with contextlib.closing(self.reporter):
                if start.borrowed and not start.config.label_columns:  # What there is to beat.
                    self.reporter.record(0, "eval", self.evaluate().metrics)
                return self.loop(signals)

    def loop(self, signals: list[signal.Signals]) -> Outcome:
        last_step = self.plan.num_train_steps
        save_steps = self.options.save_checkpoints_steps or last_step
        log_steps = self.options.log_steps or max(10, self.devices.steps_per_call)
        while True:
            step = self.state.step
            until = min(
                _next_multiple(step, log_steps), _next_multiple(step, save_steps), last_step
            )
            stop = self.train_until(until, signals)
            step = self.state.step
            is_due = step == last_step or (step % save_steps == 0 and not stop)
            if is_due:
                outcome = self.evaluate()
                self.check_finite(step, "evaluation loss", outcome.metrics["loss"])
                self.reporter.record(step, "eval", outcome.metrics)
                self.save(outcome.metrics, outcome.details)
                if step == last_step:
                    return outcome
            if stop or self.may_stop_alone(signals):
                if not is_due:
                    self.save({}, {})  # With no evaluation: a pre-empted machine has seconds left.
                self.say(f"Stopped and saved at step {step:,}. The same command resumes.")
                return Outcome(step, {}, signals[0] if signals else signal.SIGTERM)
            if self.feed:
                self.change_rows(self.feed.look)

    def train_until(self, until: int, signals: list[signal.Signals]) -> bool:
        """Updates and records one line of metrics. True if a signal asks for the run to stop."""
        began, stop = time.monotonic(), False
        history: list[Scores] = []
        while (step := self.state.step) < until and not stop:
            count = min(self.devices.steps_per_call, until - step)
            rates = [self.plan.rate(step + index) for index in range(count)]
            try:
                steps, stop = self.steps(self.batches, step, rates, bool(signals))
            except READ_ERRORS as failure:
                self.advance(self.steps.finished(step) - step)
                self.recover(failure)
                continue
            for number, scores in enumerate(steps, step + 1):
                self.check_finite(number, "loss", scores["loss"].total)
                self.check_finite(number, "gradient", scores["gradient_norm"].total)
            history += steps
            self.advance(count)
            stop = stop or self.may_stop_alone(signals)

        sums = add_scores(history)
        metrics = self.objective.summarize(sums)
        metrics["learning_rate"] = rates[-1]
        metrics["tokens_per_second"] = round(sums["tokens"].total / (time.monotonic() - began))
        self.reporter.record(self.state.step, "train", metrics)
        return stop

    def advance(self, steps: int) -> None:
        rows_seen = self.state.rows_seen + steps * self.plan.train_batch_size
        self.state = State(self.state.step + steps, rows_seen)
        self.reporter.advance(steps)

    def recover(self, failure: tf.errors.OpError) -> None:
        if not self.feed:
            raise failure
        self.change_rows(functools.partial(self.feed.recover, failure))

    def change_rows(self, ask_feed: Callable[[], str | None]) -> None:
        """Where the data allows the run no further, what it has learnt is saved."""
        try:
            news = ask_feed()
        except (UserError, OSError) as error:
            if self.state.step != self.saved_step:
                self.save({}, {})
            saved = f" The run is saved at step {self.saved_step:,}." * bool(self.saved_step)
            raise UserError(f"{error}{saved}") from None
        if news:
            self.say(f"step {self.state.step:,}: {news}")
            self.open_batches()

    def may_stop_alone(self, signals: list[signal.Signals]) -> bool:
        """Workers must agree on a step, and learn of each other's signals only in the next call."""
        in_cluster = isinstance(self.devices.strategy, tf.distribute.MultiWorkerMirroredStrategy)
        return bool(signals) and not in_cluster

    def save(self, metrics: Metrics, details: dict[str, Any]) -> None:
        weights = self.model.arrays()
        for array in weights.values():
            self.check_finite(self.state.step, "largest weight", np.abs(array).max())
        if self.devices.is_chief:
            self.reporter.flush()
            digest = f"{self.objective.eval_digest}/{self.options.max_eval_rows or 'all'}"
            badness = self.objective.badness(metrics) if metrics else None
            step, rows_seen = self.state.step, self.state.rows_seen
            origin, details = self.options.init_checkpoint, {**self.start.details, **details}
            state = State(step, rows_seen, badness, digest, self.settings, metrics, details, origin)
            state = dataclasses.replace(state, data=self.objective.data)
            files = {WEIGHTS: weights, OPTIMIZER: self.optimizer.arrays()}
            self.start.folder.save(state, files, self.options.keep_checkpoints)
        self.saved_step = self.state.step

    def check_finite(self, step: int, what: str, value: float) -> None:
        if not math.isfinite(value):
            last = self.start.folder.checkpoints.latest().checkpoint
            spared = f"The checkpoint of step {last.state.step:,} is intact. " if last else ""
            raise UserError(
                f"The {what} became {'NaN' if math.isnan(value) else 'infinite'} at step {step:,}, "
                f"so the run has stopped.\n{spared}Run again with a lower --learning_rate."
            )

    def introduce(self) -> None:
        plan, start = self.plan, self.start
        size = sum(math.prod(variable.shape) for variable in self.model.weights().values())
        epochs = plan.num_train_steps * plan.train_batch_size / self.objective.train.rows
        self.say(
            f"Training a {start.config.title} of {size / 1e6:.1f}M weights on "
            f"{self.devices}.\n{plan.num_train_steps:,} steps of {plan.train_batch_size} rows "
            f"({epochs:,.1f} epochs), peak learning rate {plan.learning_rate:g}."
        )
        if plan.num_warmup_steps > plan.num_train_steps:
            self.say("The warm-up is longer than the run, so that rate is never reached.")
        if start.borrowed:
            self.say(f"Starting from the weights in {start.borrowed.name}.")
            for note in start.borrowed.notes:
                self.say(note)
        if start.resumed:
            self.say(f"Resuming from step {self.state.step:,}.")
            for flag, before in (self.state.settings or {}).items():
                if self.settings.get(flag, before) != before:
                    self.say(f"--{flag} was {before} and is now {self.settings[flag]}.")

    def say(self, text: str) -> None:
        if self.devices.is_chief:
            say(text)


def _next_multiple(step: int, period: int) -> int:
    return (step // period + 1) * period


@contextlib.contextmanager
def _catching_signals() -> Iterator[list[signal.Signals]]:
    """Notes SIGTERM and Ctrl-C instead of obeying them. A second Ctrl-C is obeyed."""
    caught: list[signal.Signals] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and caught:
            raise KeyboardInterrupt
        caught.append(signal.Signals(number))

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def try_one_step(options: RunOptions, devices: Devices, start: Start, objective: Objective) -> str:
    """From random weights, which compile and fill the memory as any others do."""
    began, plan = time.monotonic(), Plan.make(options, start.config.training, objective.train.rows)
    if start.resumed and not options.eval_only:
        check_same_data(start.folder.path, start.resumed.state.data, objective.data)
    with explaining_failures():
        with devices.strategy.scope():
            model = build_model(start.config, devices.precision)
            optimizer = AdamW(model, options)
        model.assign(model.initial_weights(np.random.default_rng(options.random_seed)))
        batches = train_batches(objective, devices, options, plan.train_batch_size, 0)
        TrainSteps(model, objective, optimizer, devices, 0)(batches, 0, [plan.rate(0)])
    return f"{plan.train_batch_size} rows in {time.monotonic() - began:.1f} s, compiling included"
