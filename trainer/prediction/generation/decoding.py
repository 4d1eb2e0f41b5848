"""What GPT and BART share as they generate: sampling, beam search, and detokenizing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.console import say
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from trainer.models.module import Tensor

_LENGTH_AXIS_BY_RANK = {2: 1, 4: 2}  # Of sequence ids, and of keys and values.
_MOST_NAMED = 10
_MOST_PIECES_IN_A_CHARACTER = 4


@dataclass(frozen=True)
class Sampling:
    """Fields are named after their flags, and apply in this order."""

    temperature: float = 1.0  # 0 always takes the likeliest token.
    top_k: int | None = None
    top_p: float = 1.0

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids that may be picked, and their probabilities."""
        if self.temperature == 0:
            return logits.argmax(0, keepdims=True), np.ones(1)
        ids = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(ids):
            ids = np.argpartition(-logits, self.top_k)[: self.top_k]
        with np.errstate(over="ignore"):
            shares = np.exp((logits[ids].astype(np.float64) - logits.max()) / self.temperature)
        if self.top_p < 1:
            order = np.argsort(-shares)
            sums = np.cumsum(shares[order])
            kept = order[: np.searchsorted(sums, self.top_p * sums[-1]) + 1]
            ids, shares = ids[kept], shares[kept]
        return ids, shares / shares.sum()

    def pick(self, logits: np.ndarray, random: np.random.Generator) -> int:
        """A logit of minus infinity is never picked."""
        ids, probabilities = self.candidates(logits)
        return int(random.choice(ids, p=probabilities))


class BeamSearch:
    """The search for one output. It ends once it has as many finished outputs as beams."""

    def __init__(self, beams: int, end: int, most_tokens: int) -> None:
        self._end, self._most_tokens = end, most_tokens
        self._scores = np.full(beams, -np.inf)
        self._scores[0] = 0  # All beams start alike, and one of them is enough.
        self._paths: list[list[int]] = [[] for _ in range(beams)]
        self._finished: list[tuple[float, list[int]]] = []
        self.parents = np.arange(beams)  # The beam that each one has just grown from,
        self.tokens = np.full(beams, end)  # and by which token.
        self.is_done = False

    def advance(self, log_probabilities: np.ndarray) -> None:
        """[beams, vocabulary]"""
        beams, vocabulary = log_probabilities.shape
        totals = (self._scores[:, None] + log_probabilities).ravel()
        count = min(2 * beams, len(totals))  # Enough to go on, should half of them end here.
        best = np.sort(np.argpartition(-totals, count - 1)[:count])
        best = best[np.argsort(-totals[best], kind="stable")]

        is_last = len(self._paths[0]) + 1 == self._most_tokens
        growing = []
        for rank, candidate in enumerate(best):
            parent, token = divmod(int(candidate), vocabulary)
            path = [*self._paths[parent], token]
            if token != self._end and not is_last:
                growing.append((totals[candidate], parent, path))
            elif rank < beams and totals[candidate] > -np.inf:
                # The mean, or short outputs would always win. The start token counts as one.
                self._finished.append((totals[candidate] / (len(path) + 1), path))

        self.is_done = is_last or len(self._finished) >= beams
        if not self.is_done:
            scores, parents, paths = zip(*growing[:beams], strict=True)
            self._scores, self.parents, self._paths = np.array(scores), np.array(parents), [*paths]
            self.tokens = np.array([path[-1] for path in paths])

    def best(self) -> list[int]:
        """It lacks the end token if it was cut off."""
        return max(self._finished, key=lambda output: output[0])[1]


def traced(step: Callable[..., Any]) -> Callable[..., Any]:
    """A decoding step as one graph for each batch size, however long its cache and source are."""
    function = tf.function(step, autograph=False)
    graphs: dict[int, Callable[..., Any]] = {}

    def any_length(x: Tensor) -> tf.TensorSpec:
        axis = _LENGTH_AXIS_BY_RANK.get(len(x.shape))
        return tf.TensorSpec([None if n == axis else s for n, s in enumerate(x.shape)], x.dtype)

    def call(ids: Tensor, *others: Any) -> Any:
        if len(ids) not in graphs:
            specs = tf.nest.map_structure(any_length, (ids, *others))
            graphs[len(ids)] = function.get_concrete_function(*specs)
        return graphs[len(ids)](ids, *others)

    return call


def forbidden_ids(tokenizer: Tokenizer, *allowed: int | None) -> np.ndarray:
    """Control tokens and reserved slots, but for the end token and those `allowed`."""
    others = [index for index in (tokenizer.special.end, *allowed) if index is not None]
    return np.setdiff1d(np.arange(tokenizer.vocab_size), [*tokenizer.ordinary_ids, *others])


def tell_unknown(tokenizer: Tokenizer, normalized: str, outcome: str) -> None:
    unknown = tokenizer.special.unknown
    characters = list(dict.fromkeys(normalized))
    encoded = zip(characters, tokenizer.encode(characters), strict=True)
    if found := [repr(character) for character, ids in encoded if unknown in ids.tolist()]:
        named = ", ".join(found[:_MOST_NAMED]) + (", …" if found[_MOST_NAMED:] else "")
        say(f"The model's vocabulary lacks {named}, which {outcome}.")


def whole_characters(decoded: str) -> str:
    return decoded.rstrip("\ufffd")


class Speller:
    """Turns ids into text as they come. A character may take several, and waits for the last."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._before = list(before)  # How a piece is spaced depends on there being one before it.
        self._waiting: list[int] = []
        self.text = ""

    def add(self, token: int | None) -> str:
        """What the text gains by it."""
        if token is None:
            return ""
        self._waiting.append(token)
        is_partial = self._pending().endswith("\ufffd")
        if is_partial and len(self._waiting) < 4 * _MOST_PIECES_IN_A_CHARACTER:
            return ""
        return self._accept(self._pending())

    def finish(self) -> str:
        """The rest, less a character whose last piece never came."""
        return self._accept(whole_characters(self._pending()))

    def _accept(self, text: str) -> str:
        self._before, self._waiting = self._waiting or self._before, []
        self.text += text
        return text

    def _pending(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._before + self._waiting)[len(decode(self._before)) :]
