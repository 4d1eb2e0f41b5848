"""Asks the teacher about posts and single words, unless its answer is stored."""

from collections.abc import Iterator

import numpy as np

from beam_pipelines.core.hashing import mix, text_hashes
from beam_pipelines.core.records.sequences import Sequences
from trainer.distilling.answers import Answers
from trainer.distilling.teacher import Teacher
from trainer.engine.reporting import say, with_progress
from trainer.objectives.distillation import Lesson

_WORDS_A_POST = 2  # A word costs a tenth of a post.


class Lessons:
    def __init__(self, teacher: Teacher, answers: Answers, is_chief: bool) -> None:
        self._teacher, self._answers, self._is_chief = teacher, answers, is_chief
        self._tokenizer = teacher.source.preprocessing.tokenizer

    def on_posts(self, normalized: list[str], what: str) -> Lesson:
        return self._ask(text_hashes(normalized), self._tokenizer.encode(normalized), what)

    def on_words(self, posts: Sequences) -> Lesson:
        """Each piece that begins a word, as a text of its own: first those that `posts` use."""
        tokenizer = self._tokenizer
        pieces = tokenizer.ordinary_ids[tokenizer.word_starts[tokenizer.ordinary_ids]]
        unused = ~np.isin(pieces, posts.values)  # A vocabulary lists its commonest pieces first.
        pieces = pieces[np.argsort(unused, kind="stable")][: _WORDS_A_POST * len(posts)]
        ids = Sequences.from_lengths(pieces, np.ones(len(pieces), np.int64))
        return self._ask(mix(pieces.astype(np.uint64)), ids, "single words")

    def _ask(self, keys: np.ndarray, ids: Sequences, what: str) -> Lesson:
        new = np.flatnonzero(~np.isin(keys, self._answers.keys))
        if len(new):
            batches: Iterator[tuple[np.ndarray, np.ndarray]] = (
                (keys[new[texts]], logits) for texts, logits in self._teacher.logits(ids.take(new))
            )
            if self._is_chief:
                kept = f" It has already done {len(keys) - len(new):,}." * (len(new) < len(keys))
                say(f"The teacher labels {len(new):,} {what}.{kept}")
                batches = with_progress(batches, lambda batch: len(batch[0]), len(new), what)
            self._answers.add(batches)
        return Lesson(ids, self._answers[keys])
