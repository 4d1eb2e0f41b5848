"""What GPT and BART share as they generate: sampling, beam search, and detokenizing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from beam_pipelines.core.base.console import say
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer
from trainer.models.layers import Tensor

_LENGTH_AXIS_BY_RANK = {2: 1, 4: 2}  # Sequence ids have rank 2; keys and values have 4.
_MAX_CHARACTERS_NAMED = 10
_MAX_PENDING_TOKENS = 16  # That is four characters of four bytes each.
_INCOMPLETE = "\ufffd"  # Part of a character's bytes decode to this.


@dataclass(frozen=True)
class Sampling:
    """How the next token is drawn. The fields are named after flags, and apply in this order."""

    temperature: float = 1.0  # 0 always takes the likeliest token.
    top_k: int | None = None
    top_p: float = 1.0

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids that may be picked and their probabilities, from [vocabulary] logits."""
        if self.temperature == 0:
            return logits.argmax(0, keepdims=True), np.ones(1)
        ids = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(ids):
            ids = np.argpartition(-logits, self.top_k)[: self.top_k]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[ids].astype(np.float64) - logits.max()) / self.temperature)
        if self.top_p < 1:
            order = np.argsort(-weights)
            cumulative = np.cumsum(weights[order])
            kept = order[: np.searchsorted(cumulative, self.top_p * cumulative[-1]) + 1]
            ids, weights = ids[kept], weights[kept]
        return ids, weights / weights.sum()

    def pick(self, logits: np.ndarray, rng: np.random.Generator) -> int:
        """Draws one token. A logit of minus infinity is never picked."""
        ids, probs = self.candidates(logits)
        return int(rng.choice(ids, p=probs))


class BeamSearch:
    """The search for one output. It ends once it has as many finished outputs as beams."""

    def __init__(self, beams: int, end: int, max_new_tokens: int) -> None:
        self._end, self._max_new_tokens = end, max_new_tokens
        self._scores = np.full(beams, -np.inf)
        self._scores[0] = 0  # All beams start alike, and one of them is enough.
        self._sequences: list[list[int]] = [[] for _ in range(beams)]
        self._finished: list[tuple[float, list[int]]] = []
        self.parents = np.arange(beams)  # The beam that each one has just grown from.
        self.tokens = np.full(beams, end)  # The token that each one has just gained.
        self.is_done = False

    def advance(self, log_probs: np.ndarray) -> None:
        """Extends the beams by one token, from that token's `log_probs`, [beams, vocabulary]."""
        beams, vocabulary = log_probs.shape
        totals = (self._scores[:, None] + log_probs).ravel()
        count = min(2 * beams, len(totals))  # That is enough, should half of them end here.
        best = np.sort(np.argpartition(-totals, count - 1)[:count])
        best = best[np.argsort(-totals[best], kind="stable")]

        is_last_step = len(self._sequences[0]) + 1 == self._max_new_tokens
        growing = []
        for rank, candidate in enumerate(best):
            parent, token = divmod(int(candidate), vocabulary)
            sequence = [*self._sequences[parent], token]
            if token != self._end and not is_last_step:
                growing.append((totals[candidate], parent, sequence))
            elif rank < beams and totals[candidate] > -np.inf:
                # The score is the mean over the tokens and the start token, or short outputs would
                # always win.
                self._finished.append((totals[candidate] / (len(sequence) + 1), sequence))

        self.is_done = is_last_step or len(self._finished) >= beams
        if not self.is_done:
            scores, parents, sequences = zip(*growing[:beams], strict=True)
            self._scores = np.array(scores)
            self._sequences = list(sequences)
            self.parents = np.array(parents)
            self.tokens = np.array([sequence[-1] for sequence in sequences])

    def best(self) -> list[int]:
        """Returns the best finished output. It lacks the end token if it was cut off."""
        return max(self._finished, key=lambda output: output[0])[1]


def trace_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Traces a decoding step once for each batch size, however long its cache and source are."""
    function = tf.function(step, autograph=False)
    graphs: dict[int, Callable[..., Any]] = {}

    def any_length(x: Tensor) -> tf.TensorSpec:
        axis = _LENGTH_AXIS_BY_RANK.get(len(x.shape))
        shape = [None if index == axis else size for index, size in enumerate(x.shape)]
        return tf.TensorSpec(shape, x.dtype)

    def call(ids: Tensor, *others: Any) -> Any:
        if len(ids) not in graphs:
            specs = tf.nest.map_structure(any_length, (ids, *others))
            graphs[len(ids)] = function.get_concrete_function(*specs)
        return graphs[len(ids)](ids, *others)

    return call


def forbidden_ids(tokenizer: Tokenizer, *allowed: int | None) -> np.ndarray:
    """Returns the special and reserved tokens, except for the end token and those `allowed`."""
    exceptions = [index for index in (tokenizer.special.end, *allowed) if index is not None]
    return np.setdiff1d(np.arange(tokenizer.vocab_size), [*tokenizer.ordinary_ids, *exceptions])


def warn_of_unknown(tokenizer: Tokenizer, normalized: str, outcome: str) -> None:
    """Names the characters of a text that the vocabulary lacks. `outcome` ends the sentence."""
    characters = list(dict.fromkeys(normalized))
    unknown = [
        repr(character)
        for character, ids in zip(characters, tokenizer.encode(characters), strict=True)
        if tokenizer.special.unknown in ids.tolist()
    ]
    if unknown:
        named = ", ".join(unknown[:_MAX_CHARACTERS_NAMED])
        if len(unknown) > _MAX_CHARACTERS_NAMED:
            named += ", …"
        say(f"The model's vocabulary lacks {named}, which {outcome}.")


def whole_characters(decoded: str) -> str:
    """Drops a last character whose remaining bytes were never generated."""
    return decoded.rstrip(_INCOMPLETE)


class IncrementalDecoder:
    """Turns ids into text as they come. A character of several tokens waits for its last."""

    def __init__(self, tokenizer: Tokenizer, prefix: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._prefix = list(prefix)  # How a piece is spaced depends on there being one before it.
        self._pending: list[int] = []
        self.text = ""

    def add(self, token: int | None) -> str:
        """Returns the text that this token completes. None stands for no token."""
        if token is None:
            return ""
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(_INCOMPLETE) and len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        return self._emit(text)

    def finish(self) -> str:
        """Returns the rest of the text, without a character whose last token never came."""
        return self._emit(whole_characters(self._pending_text()))

    def _emit(self, text: str) -> str:
        if self._pending:
            self._prefix = self._pending
            self._pending = []
        self.text += text
        return text

    def _pending_text(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._prefix + self._pending)[len(decode(self._prefix)) :]
