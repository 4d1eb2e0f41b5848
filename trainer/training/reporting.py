"""Where a run's numbers go: metrics.jsonl, TensorBoard and the terminal."""

import io
import time
import uuid
from typing import Any

import orjson
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from trainer.model_folder.folder import ModelFolder
from trainer.training.outcome import Metrics

# With this share of the time, a local file is fresh each second and a slow store costs little.
_SHARE_SPENT_WRITING = 0.01
_SECONDS_BETWEEN_LINES = 30  # Lines replace the bar where there is no terminal.


def format_metrics(metrics: Metrics) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in metrics.items())


class Reporter:
    """Reports nothing, as every worker but the chief should."""

    def advance(self, steps: int) -> None: ...

    def record(self, step: int, split: str, metrics: Metrics) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class ChiefReporter(Reporter):
    """Writes the metrics into the model folder, and shows the progress."""

    def __init__(self, folder: ModelFolder, steps_done: int, total_steps: int) -> None:
        self._folder = folder
        # Lines past the checkpoint belong to work that was lost, and is about to be done again.
        self._lines = [line for line in folder.metric_lines() if _step_of(line) <= steps_done]
        self._boards = {split: _EventFile(folder / f"logs/{split}") for split in ("train", "eval")}
        self._bar = tqdm(
            initial=steps_done,
            total=total_steps,
            disable=None,
            leave=False,
            dynamic_ncols=True,
            smoothing=0.05,
            bar_format="{percentage:3.0f}% |{bar}| step {n}/{total}{postfix}, {remaining} left",
        )
        self._first_step, self._total_steps = steps_done, total_steps
        self._began = self._next_write = self._printed = time.monotonic()

    def advance(self, steps: int) -> None:
        self._bar.update(steps)

    def record(self, step: int, split: str, metrics: Metrics) -> None:
        line: dict[str, Any] = {"step": step, "split": split, **metrics}
        if split == "train":
            steps_left = self._total_steps - step
            pace = (time.monotonic() - self._began) / (step - self._first_step)
            line |= {"steps_left": steps_left, "seconds_left": round(pace * steps_left)}
        self._lines.append(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))
        self._boards[split].add(step, metrics)
        if split == "eval":
            say(f"step {step:,}: eval {format_metrics(metrics)}")
        else:
            self._show_progress(step, metrics, line["seconds_left"])
        if time.monotonic() >= self._next_write:
            self.flush()

    def flush(self) -> None:
        began = time.monotonic()
        self._folder.write_metrics(self._lines)
        for board in self._boards.values():
            board.flush()
        self._next_write = began + max(1, (time.monotonic() - began) / _SHARE_SPENT_WRITING)

    def close(self) -> None:
        self._bar.close()
        self.flush()

    def _show_progress(self, step: int, metrics: Metrics, left: int) -> None:
        status = f"loss {metrics['loss']:.3f}, {metrics['tokens_per_second']:,.0f} tokens/s"
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.set_postfix_str(status)
        elif now - self._printed > _SECONDS_BETWEEN_LINES:
            say(f"step {step:,}/{self._total_steps:,}: {status}, {tqdm.format_interval(left)} left")
            self._printed = now


def _step_of(line: bytes) -> float:
    """Returns the step of a line of metrics.jsonl, or infinity if the line is damaged."""
    try:
        return orjson.loads(line)["step"]
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return float("inf")


class _EventFile:
    """A TensorBoard log. TensorFlow's own writer would need rights on the bucket itself."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        # TensorBoard reads the files of a folder in the order of their names.
        self._name = f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}"
        self._waiting = [Event(wall_time=time.time(), file_version="brain.Event:2")]

    def add(self, step: int, scalars: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._waiting.append(Event(wall_time=time.time(), step=step, summary={"value": values}))

    def flush(self) -> None:
        records = RecordWriter(content := io.BytesIO())
        for event in self._waiting:
            records.write(event.SerializeToString())
        if self._waiting:
            self._folder.append(self._name, content.getvalue())
        self._waiting = []
