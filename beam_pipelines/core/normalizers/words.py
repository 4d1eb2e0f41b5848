"""Working a word at a time: most words repeat, so each is processed once and remembered."""

import contextlib
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

ValueT = TypeVar("ValueT")

LONGEST_WORD = 1000  # Some patterns take quadratic time in a run without white space.
REMEMBERED_WORDS = 400_000
CHUNK_CHARACTERS = 50_000

_OVERLONG_WORD = re.compile(rf"(?<!\S)\S{{{LONGEST_WORD + 1},}}")
_LAST_SINGLE_SPACE = re.compile(r".*\S( )\S", re.DOTALL)

_remembered: ContextVar[int] = ContextVar("remembered_words")


class Memo(dict[str, ValueT]):
    """`memo[word]` is `compute(word)`. A hit costs one dict look-up, half an lru_cache call."""

    def __init__(self, compute: Callable[[str], ValueT]) -> None:
        self._compute = compute

    def __missing__(self, word: str) -> ValueT:
        if len(self) >= _remembered.get(REMEMBERED_WORDS):
            self.clear()
        value = self[word] = self._compute(word)
        return value


@contextlib.contextmanager
def remembering(words: int) -> Iterator[None]:
    """Smaller memos, for a caller to whom memory matters more than this part of its time."""
    before = _remembered.set(words)
    try:
        yield
    finally:
        _remembered.reset(before)


def break_overlong_words(text: str) -> str:
    def spaced(match: re.Match[str]) -> str:
        word = match[0]
        return " ".join(word[i : i + LONGEST_WORD] for i in range(0, len(word), LONGEST_WORD))

    return _OVERLONG_WORD.sub(spaced, text) if len(text) > LONGEST_WORD else text


def chunks(text: str, size: int = CHUNK_CHARACTERS) -> Iterator[str]:
    """Cuts a long text before a space, so that a book never becomes one list of words."""
    start = 0
    while len(text) - start > size:
        space = _LAST_SINGLE_SPACE.match(text, start, start + size)
        end = space.start(1) if space else start + size
        yield text[start:end]
        start = end
    yield text[start:]
