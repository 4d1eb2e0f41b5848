"""The interface that every task's predictor has, and the arrays in which it answers.

A predictor's module can be imported without TensorFlow, which is loaded only by those that need it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.classifier.answers import Answers
from beam_pipelines.core.classifier.graph import CompiledRunner
from trainer.model_folder.pretrained import Pretrained
from trainer.models import backend
from trainer.prediction.batching import Batcher
from trainer.prediction.compiling import Output, compiled_graph, forward_pass
from trainer.prediction.options import ENCODER_BATCH_SIZE, ModelOptions
from trainer.prediction.results import NO_TEXT, TOO_LONG, Result, Skipped

OnText = Callable[[str], object]  # It is given a GPT's text, piece by piece, as that is generated.

_MAX_TENSORS_TO_WARM_UP = 100  # A graph of six layers takes a second to build.


@dataclass(frozen=True)
class Predictions:
    """A predictor's answers for a batch of texts. Each array has one entry for each text."""

    values: np.ndarray  # Each predictor says what they are. A skipped text's entry means nothing.
    truncated: np.ndarray  # True where the model read only part of the text.
    skipped: np.ndarray  # None, or the reason why the text has no answer.
    details: np.ndarray  # None, or more about that reason, for people.

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_skipped(self) -> np.ndarray:
        return self.skipped.astype(bool)

    def take(self, indices: np.ndarray) -> Self:
        return type(self)(**{name: array[indices] for name, array in vars(self).items()})

    def put(self, indices: Sequence[int] | np.ndarray, other: Self) -> None:
        """Overwrites the entries at `indices` with all those of `other`."""
        for name, array in vars(self).items():
            array[indices] = getattr(other, name)

    def skip_too_long(self, index: int, tokens: int, limit: int) -> None:
        """Marks a text that the model cannot cut, as the part to fill may lie past the cut."""
        self.skipped[index] = TOO_LONG
        self.details[index] = f"it has {tokens:,} tokens, and the model reads at most {limit:,}"


class Predictor(ABC):
    """Runs one task's model on raw texts, and gives its answers as columns or as `Result`s."""

    answer_keys: tuple[str, ...]  # The fields of its results that hold the answer.
    flags: ClassVar[tuple[str, ...]] = ()  # Those of `ModelOptions` that not every task has.
    default_batch_size: ClassVar[int] = ENCODER_BATCH_SIZE
    precisions: ClassVar[tuple[str, ...]] = ("auto", "float32")  # Its values of --precision.
    # True if it samples continuations. A repeated text then gets samples of its own, and --text
    # may be empty.
    continues_text: ClassVar[bool] = False

    schema: pa.Schema  # The columns that it adds to a table.
    label_names: Sequence[str] = ()  # Those of them that hold a class.
    runs_on: str | None = None  # The device and the precision, where there was a choice to make.

    def __init__(
        self,
        pretrained: Pretrained,
        options: ModelOptions | None = None,
        on_text: OnText | None = None,
    ) -> None:
        self.pretrained = pretrained
        self.options = options or ModelOptions()
        self.batch_size = self.options.batch_size or self.default_batch_size
        self.max_tokens = pretrained.max_tokens
        self._on_text = on_text
        self._load()

    @property
    def parquet_schema(self) -> pa.Schema:
        """The types that its columns are cast to in a Parquet file."""
        return self.schema

    @abstractmethod
    def _load(self) -> None:
        """Builds the model from `self.pretrained`, and sets `self.schema`."""

    @abstractmethod
    def predict(self, texts: Sequence[str]) -> Predictions:
        """Computes the answer for each of at least one raw text."""

    @abstractmethod
    def columns(self, predictions: Predictions) -> list[pa.Array]:
        """Returns one array for each field of `schema`, which is null where a text was skipped."""

    @abstractmethod
    def _results(self, texts: Sequence[str], values: np.ndarray) -> list[Result]:
        """Makes the results of texts that were not skipped, from their `Predictions.values`."""

    def results(self, texts: Sequence[str], predictions: Predictions) -> list[Result]:
        """Returns the objects that Python callers and --json get, one for each text."""
        answered = np.flatnonzero(~predictions.is_skipped).tolist()
        answers = iter(self._results([texts[i] for i in answered], predictions.values[answered]))
        results: list[Result] = []
        for index, text in enumerate(texts):
            if reason := predictions.skipped[index]:
                results.append(Skipped(text, predictions.details[index], skipped=reason))
            elif predictions.truncated[index]:
                results.append(replace(next(answers), truncated=True))
            else:
                results.append(next(answers))
        return results

    def blank_predictions(self, count: int, skipped: str | None = None) -> Predictions:
        """Returns predictions for `count` texts, whose values are still to be filled in."""
        return Predictions(
            values=self._blank_values(count),
            truncated=np.zeros(count, bool),
            skipped=np.full(count, skipped, object),
            details=np.full(count, None, object),
        )

    def _blank_values(self, count: int) -> np.ndarray:
        return np.full(count, None, object)

    @classmethod  # noqa: B027
    def check_text(cls, text: str) -> None:
        """Raises a UserError, with a code, if it makes no sense to ask about just this text."""

    def warm_up(self) -> None:  # noqa: B027
        """Builds the graphs for single texts now, where that is quick, so that no call waits."""

    def printed(self, result: Result, is_row: bool) -> str | None:
        """Returns what is printed for a result without --json, or None to print nothing.

        For a row of --input, it is one line of tab-separated cells that a table reader loads.
        """
        if not is_row:
            return str(result)
        line = self._skipped_line(result) if result.skipped else str(result)
        return "\t".join(map(_quote_cell, line.split("\t"))) or '""'

    def _skipped_line(self, result: Result) -> str:
        """Returns a line that has as many cells as an answer's line has."""
        return ""


class PackedPredictor(Predictor):
    """A predictor that needs one forward pass over its texts, which a runner computes."""

    _batcher: Batcher | CompiledRunner

    def _use_runner(self, output: Output, answers: Answers | None = None) -> None:
        """Makes the batcher: the compiled graph on a CPU, and TensorFlow's on a GPU."""
        source, precision = self.pretrained, self.options.precision
        if precision == "int8" or not runs_on_gpu(self.options.device):
            folder = compiled_graph(source, output, in_int8=precision == "int8")
            special = source.preprocessing.tokenizer.special
            self._batcher = CompiledRunner(folder, special, precision, answers)
            self.runs_on = f"the CPU in {self._batcher.description}"
            self._is_quick_to_warm_up = True
            return
        from trainer.models.model import load_model

        dtype = "float32" if precision == "auto" else precision
        model = load_model(source, dtype)
        self._use_tensorflow(model, forward_pass(model, output))
        self.runs_on = f"the GPU in {dtype}"

    def _use_tensorflow(self, model: Any, forward: Callable[..., Any]) -> None:
        """Makes the batcher, whose runner calls `forward` of `model` on packed texts."""
        from trainer.prediction.tensorflow_runner import TensorFlowRunner

        special = self.pretrained.preprocessing.tokenizer.special
        self._batcher = Batcher(
            TensorFlowRunner(forward), special, self.pretrained.config.max_length
        )
        self._is_quick_to_warm_up = len(model.weights()) <= _MAX_TENSORS_TO_WARM_UP

    def warm_up(self) -> None:
        if self._is_quick_to_warm_up:
            self._batcher.warm_up(self.max_tokens)

    def _whole_text_predictions(self, ids: Sequences, values: np.ndarray) -> Predictions:
        """Marks the texts that were cut, and skips those that had only invisible characters."""
        return Predictions(
            values=values,
            truncated=ids.lengths + 2 > self.max_tokens,
            skipped=np.where(ids.lengths == 0, np.array(NO_TEXT, object), np.array(None)),
            details=np.full(len(ids), None, object),
        )


def runs_on_gpu(device: str) -> bool:
    """True if --device leads to a GPU. Where there can be none, TensorFlow is not loaded."""
    if device == "cpu" or (device == "auto" and not backend.has_visible_gpu()):
        return False
    backend.load_tensorflow()
    import tensorflow as tf

    # Training in this process may have hidden the GPU already.
    return backend.use_gpu(device) and bool(tf.config.get_visible_devices("GPU"))


def _quote_cell(cell: str) -> str:
    """A reader takes an opening quote for the start of a cell that runs on to the next quote."""
    return '"' + cell.replace('"', '""') + '"' if cell.startswith('"') else cell
