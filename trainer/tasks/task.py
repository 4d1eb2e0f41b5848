"""What a task is: all that depends on what a model is trained to do.

A task's class knows its flags, how to read its labels and how to score a model. An instance also
holds the rows of one run, and is the `Objective` that the loop trains on. A task's answer columns
belong to its predictor in `prediction/`, so that predicting imports none of training.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from trainer.families.config import LabelColumn, ModelConfig
from trainer.labels.scores import ColumnScore
from trainer.labels.table import LabelledFiles, LabelledTable
from trainer.model_folder.pretrained import Pretrained
from trainer.models.layers import Tensor
from trainer.tasks.masking import MASK_FEATURES, unmask
from trainer.training.data.corpus import Corpus
from trainer.training.data.sources import WindowShape, as_windows
from trainer.training.objective import Objective
from trainer.training.options import FinetuneOptions, TrainOptions
from trainer.training.outcome import Metrics
from trainer.training.schedule import check_rows_fit

_SAMPLE_TOKENS = 2_000_000


class Task(Objective):
    flags: ClassVar[tuple[str, ...]] = ()  # Its command refuses these for any other task.


class PretrainingTask(Task):
    """A task that learns from a dataset's tokens, in any layout, and needs no labels."""

    @classmethod
    @abstractmethod
    def from_options(cls, options: TrainOptions, corpus: Corpus, config: ModelConfig) -> Self: ...

    def __init__(self, corpus: Corpus, context: int, window: WindowShape | None = None) -> None:
        """A row is one record or, if the records hold running text, one `window` of that text."""
        self.is_running_text = corpus.records.layout == "continuous"
        self._window = window if self.is_running_text else None
        self.use_corpus(corpus)
        if not self._window:
            check_rows_fit(corpus.records, context)
            self.sample = self._read_sample()

    def use_corpus(self, corpus: Corpus) -> None:
        """Sets the rows. It is called again during a run, whenever its datasets have changed."""
        self._corpus = corpus
        self.data = tuple(part.version for part in corpus.parts)
        self.train, self.eval, self.eval_digest = corpus.train, corpus.eval, corpus.eval_digest
        if self._window:
            record_length = corpus.records.max_seq_length
            self.train = as_windows(corpus.train, record_length, self._window)
            self.eval = as_windows(corpus.eval, record_length, self._window)
            self.eval_digest += f"/{self._window.length}"

    def unmasked_posts(self, records: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the records' original ids and their sequence ids. A pair counts as one text."""
        feature = "sequence_ids" if self._corpus.records.layout == "packed" else "input_mask"
        batch = self._corpus.parse(records, [*MASK_FEATURES, feature])
        return unmask(batch), batch[feature]

    def _read_sample(self) -> np.ndarray:
        """Returns the ids of some training rows, having checked that they fit the tokenizer."""
        corpus, tokenizer = self._corpus, self._corpus.preprocessing.tokenizer
        count = min(corpus.train.rows, math.ceil(_SAMPLE_TOKENS / corpus.records.max_seq_length))

        def first_rows(latest: Corpus) -> Tensor:
            rows = latest.train.forever(seed=0, start=0, shuffle_buffer=count)
            return next(iter(rows.batch(count)))

        ids = self.unmasked_posts(corpus.read_with_retry(first_rows))[0].numpy()
        start = tokenizer.special.start
        if ids.min() < 0 or ids.max() >= tokenizer.vocab_size or (ids[:, 0] != start).any():
            raise UserError(
                f"The records were not made with this tokenizer: their ids reach {ids.max():,} and "
                f"start with {ids[0, 0]}; it has {tokenizer.vocab_size:,} pieces and starts with "
                f"{start}. Check --tokenizer."
            )
        return ids


class Labels(NamedTuple):
    """A run's labelled tables, under "train", "eval" and "test", and the classes in them."""

    tables: dict[str, LabelledTable]
    columns: tuple[LabelColumn, ...]  # There are none if the labels are free text.


class TableScore(NamedTuple):
    """How well a model does on one table, in all and in each of its label columns."""

    metrics: Metrics
    columns: dict[str, ColumnScore]
    probs: np.ndarray = np.empty(0)  # A classifier's, as [rows, logits].


Scorer: TypeAlias = Callable[[LabelledTable], TableScore]


class FinetuningTask(Task):
    """A task that learns from a table of texts and labels."""

    max_tokens: int  # Training cuts a text at this length.
    truncated: int  # It cuts this many texts.

    @classmethod
    @abstractmethod
    def read_labels(cls, files: LabelledFiles, known: tuple[LabelColumn, ...]) -> Labels:
        """Reads the tables. `known` are the label columns of a model that is only being scored."""

    @classmethod
    @abstractmethod
    def check_labels(
        cls, table: LabelledTable, config: ModelConfig, preprocessing: Preprocessing
    ) -> None:
        """Refuses a table with a label that the model could never give."""

    @classmethod
    @abstractmethod
    def from_options(
        cls,
        options: FinetuneOptions,
        train: LabelledTable,
        held_out: LabelledTable | None,
        config: ModelConfig,
        preprocessing: Preprocessing,
    ) -> Self: ...

    @classmethod
    @abstractmethod
    def scorer(cls, source: Pretrained, train: LabelledTable | None) -> Scorer:
        """Loads a model for scoring. A task that has a baseline fits it on `train`, if given."""
