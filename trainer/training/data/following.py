"""Keeps a run's rows in step with datasets that other programs write to."""

import time
from collections.abc import Callable, Sequence

import tensorflow as tf

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.errors import UserError
from trainer.training.data.corpus import Corpus
from trainer.training.devices import in_cluster

_SECONDS_BETWEEN_POLLS = 2.0
# Reopening the stream of rows reads some files again, which must stay a small part of the run.
_ROWS_REOPENED_A_SECOND = 10_000
_LONGEST_PAUSE_SECONDS = 600


def wait_for_records(data: Sequence[str]) -> None:
    """Waits, for --follow, until each dataset has some training records."""
    if in_cluster():
        raise UserError("Workers could see different increments. Remove --follow or TF_CONFIG.")
    for folder in map(Folder.at, data):
        if "*" in folder.path or not (folder.is_empty() or folder.is_folder()):
            raise UserError(f"--follow needs dataset folders, and {folder.path} is not one.")
        if not _has_records(folder):
            say(f"Waiting for the first training records in {folder.path}.")
            while not _has_records(folder):
                time.sleep(_SECONDS_BETWEEN_POLLS)


class CorpusFollower:
    """Hands each new state of the corpus to `on_change`, and returns a line for the user.

    With `polls`, it looks for new commits. Without, it acts only after a read has failed.
    """

    def __init__(self, corpus: Corpus, on_change: Callable[[Corpus], None], polls: bool) -> None:
        self._corpus, self._on_change, self._polls = corpus, on_change, polls
        self._next_poll = 0.0

    def poll(self) -> str | None:
        """Takes in new commits, if it is time to look. Returns None if the rows are the same."""
        if not self._polls or time.monotonic() < self._next_poll:
            return None
        self._next_poll = time.monotonic() + _SECONDS_BETWEEN_POLLS
        latest = self._corpus.latest()
        if latest.paths == self._corpus.paths:
            self._corpus = latest  # Its commits then need not be read again.
            return None
        self._next_poll += min(latest.train.rows / _ROWS_REOPENED_A_SECOND, _LONGEST_PAUSE_SECONDS)
        return self._switch_to(latest)

    def recover(self, failure: tf.errors.OpError) -> str:
        """Moves on to the files that have replaced an unreadable one, or raises UserError."""
        latest = self._corpus.after_failure(failure)
        if in_cluster():
            raise UserError(
                "The dataset's files were rewritten, and workers cannot change files together. "
                "The same command resumes."
            )
        return self._switch_to(latest)

    def _switch_to(self, latest: Corpus) -> str:
        before, self._corpus = self._corpus, latest
        self._on_change(latest)
        added, rows = _rows_added(latest) - _rows_added(before), latest.train.rows
        if added:
            news = f"took in {added:,} new rows, of {rows:,} in all."
        else:
            news = f"going on with {rows:,} rows."
        if not latest.paths >= before.paths:
            news = f"the dataset was compacted or had posts removed; {news}"
        if latest.evaluated_parts is not before.evaluated_parts:
            news += " The evaluation rows are new too."
        return news


def _rows_added(corpus: Corpus) -> int:
    return sum(part.dataset.rows_added for part in corpus.parts if part.dataset)


def _has_records(folder: Folder) -> bool:
    if not Dataset.exists(folder):
        return False
    return any(shard.rows for shard in Dataset.read(folder).shards("train"))
