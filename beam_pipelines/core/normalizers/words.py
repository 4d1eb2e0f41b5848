"""Helpers for working a word at a time: a cache of results, and limits on words and texts."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from itertools import filterfalse
from typing import Generic, TypeVar

ValueT = TypeVar("ValueT")

MAX_WORD_LENGTH = 1000  # Some patterns take quadratic time in a run without white space.
MAX_CACHED_WORDS = 400_000
CHUNK_CHARACTERS = 50_000

_OVERLONG_WORD = re.compile(rf"(?<!\S)\S{{{MAX_WORD_LENGTH + 1},}}")
_LAST_SINGLE_SPACE = re.compile(r".*\S( )\S", re.DOTALL)

_cache_limit: ContextVar[int] = ContextVar("word_cache_limit")


class WordCache(dict[str, ValueT]):
    """`cache[word]` is `compute(word)`, computed once. The cache is emptied when it is full.

    Most words repeat, and a hit costs one dict look-up, which is half of an lru_cache call.
    """

    def __init__(self, compute: Callable[[str], ValueT]) -> None:
        self._compute = compute

    def __missing__(self, word: str) -> ValueT:
        if len(self) >= _cache_limit.get(MAX_CACHED_WORDS):
            self.clear()
        value = self[word] = self._compute(word)
        return value


class BatchCache(Generic[ValueT]):
    """Gives `rewrite` only the words that it has not had before, all in one call."""

    def __init__(self, rewrite: Callable[[list[str]], Iterable[ValueT]]) -> None:
        self._rewrite = rewrite
        self._known: dict[str, ValueT] = {}

    def __call__(self, words: Sequence[str]) -> list[ValueT]:
        if len(self._known) >= _cache_limit.get(MAX_CACHED_WORDS):
            self._known = {}  # It is not cleared, since another thread may still be reading it.
        known = self._known
        if new := list(dict.fromkeys(filterfalse(known.__contains__, words))):
            known.update(zip(new, self._rewrite(new), strict=True))
        return list(map(known.__getitem__, words))


@contextlib.contextmanager
def limiting_word_caches(words: int) -> Iterator[None]:
    """Keeps every word cache this small, for a caller to whom memory matters more than speed."""
    token = _cache_limit.set(words)
    try:
        yield
    finally:
        _cache_limit.reset(token)


def break_overlong_words(text: str) -> str:
    """Puts a space after every MAX_WORD_LENGTH characters of a run without white space."""

    def spaced(match: re.Match[str]) -> str:
        word = match[0]
        return " ".join(word[i : i + MAX_WORD_LENGTH] for i in range(0, len(word), MAX_WORD_LENGTH))

    return _OVERLONG_WORD.sub(spaced, text) if len(text) > MAX_WORD_LENGTH else text


def split_into_chunks(text: str, size: int = CHUNK_CHARACTERS) -> Iterator[str]:
    """Cuts a long text before a space, so that a book never becomes one list of words."""
    start = 0
    while len(text) - start > size:
        space = _LAST_SINGLE_SPACE.match(text, start, start + size)
        end = space.start(1) if space else start + size
        yield text[start:end]
        start = end
    yield text[start:]
