"""Keeps a run's rows in step with datasets that other programs write to."""

import os
import time
from collections.abc import Callable, Sequence

import tensorflow as tf

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.errors import UserError
from trainer.training.data.corpus import Corpus

_SECONDS_BETWEEN_LOOKS = 2.0
# Re-entering the stream re-reads some files, so it must stay a small part of the run.
_ROWS_REOPENED_A_SECOND = 10_000
_LONGEST_PAUSE_SECONDS = 600


def wait_for_records(data: Sequence[str]) -> None:
    if os.environ.get("TF_CONFIG"):
        raise UserError("Workers could see different increments. Remove --follow or TF_CONFIG.")
    for folder in map(Folder.at, data):
        if "*" in folder.path or not (folder.is_empty() or folder.is_folder()):
            raise UserError(f"--follow needs dataset folders, and {folder.path} is not one.")
        if not _has_records(folder):
            say(f"Waiting for the first training records in {folder.path}.")
            while not _has_records(folder):
                time.sleep(_SECONDS_BETWEEN_LOOKS)


class Feed:
    """Hands each new state of the corpus to `use`. Its methods return the news for the user."""

    def __init__(self, corpus: Corpus, use: Callable[[Corpus], None], follows: bool) -> None:
        self._corpus, self._use, self._follows = corpus, use, follows
        self._next_look = 0.0

    def look(self) -> str | None:
        """For --follow. None if the rows are as they were."""
        if not self._follows or time.monotonic() < self._next_look:
            return None
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        now = self._corpus.latest()
        if now.paths == self._corpus.paths:
            self._corpus = now  # So that its commits are not read again.
            return None
        self._next_look += min(now.train.rows / _ROWS_REOPENED_A_SECOND, _LONGEST_PAUSE_SECONDS)
        return self._take(now)

    def recover(self, failure: tf.errors.OpError) -> str:
        """For any run whose read has failed. Raises UserError if it cannot go on."""
        now = self._corpus.after(failure)
        if os.environ.get("TF_CONFIG"):
            raise UserError(
                "The dataset's files were rewritten, and workers cannot change files together. "
                "The same command resumes."
            )
        return self._take(now)

    def _take(self, now: Corpus) -> str:
        before, self._corpus = self._corpus, now
        self._use(now)
        added, rows = _rows_added(now) - _rows_added(before), now.train.rows
        news = f"going on with {rows:,} rows."
        if added:
            news = f"took in {added:,} new rows, of {rows:,} in all."
        if not now.paths >= before.paths:
            news = f"the dataset was compacted or had posts removed; {news}"
        return news + " The evaluation rows are new too." * (now.scored is not before.scored)


def _rows_added(corpus: Corpus) -> int:
    return sum(part.dataset.rows_added for part in corpus.parts if part.dataset)


def _has_records(folder: Folder) -> bool:
    return Dataset.exists(folder) and any(s.rows for s in Dataset.read(folder).shards("train"))
