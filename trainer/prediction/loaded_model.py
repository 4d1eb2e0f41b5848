"""A model in memory, to call on raw texts. It computes each distinct text once."""

import copy
import numbers
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache
from more_itertools import chunked
from xxhash import xxh3_128_digest

from beam_pipelines.core.normalizers.words import limiting_word_caches
from beam_pipelines.core.reading.cells import as_text
from beam_pipelines.core.reading.posts import replace_undecodable
from beam_pipelines.errors import UserError
from trainer.prediction.predictor import Predictions, Predictor
from trainer.prediction.results import NO_TEXT, TOO_LONG, Result

_CACHED_WORDS = 20_000  # Of the normalizer, so that a service's memory does not creep up.
_CACHE_BYTES = 256 * 2**20
_CACHE_BYTES_PER_ENTRY = 350  # What the cache spends on an entry besides its value.


class PredictionCache:
    """The latest answers, in bounded memory. A text is known by its hash."""

    def __init__(self) -> None:
        self._entries: LRUCache[bytes, tuple[Any, bool]] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda entry: sys.getsizeof(entry[0]) + _CACHE_BYTES_PER_ENTRY
        )

    def fill(self, texts: Sequence[str], predictions: Predictions) -> list[int]:
        """Fills in the predictions of the texts that it knows. Returns the others' indices."""
        missing = []
        for index, text in enumerate(texts):
            entry = self._entries.get(xxh3_128_digest(text.encode()))
            if entry is None:
                missing.append(index)
            else:
                predictions.values[index], predictions.truncated[index] = entry
                predictions.skipped[index] = None
        return missing

    def add(self, texts: Sequence[str], predictions: Predictions) -> None:
        for index in np.flatnonzero(~predictions.is_skipped).tolist():
            value = copy.copy(predictions.values[index])  # A view would keep the whole batch.
            key = xxh3_128_digest(texts[index].encode())
            self._entries[key] = (value, predictions.truncated[index])


class LoadedModel:
    """What `trainer.predict.load` returns. Its predictor does all that depends on the task."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def __call__(self, texts: Iterable[Any]) -> list[Result]:
        """Returns one result for each text of a list or a pandas column, in order."""
        strings = _as_strings(texts)
        with limiting_word_caches(_CACHED_WORDS):
            return self.predictor.results(strings, self.predict(strings))

    def predict(self, texts: Sequence[str], cache: PredictionCache | None = None) -> Predictions:
        """Returns the answers as arrays. A blank text is skipped, and keeps its place."""
        if self.predictor.continues_text:
            return self._predict_each(texts, cache=None)
        distinct: dict[str, int] = {}
        indices = [distinct.setdefault(text, len(distinct)) for text in texts]
        return self._predict_each(list(distinct), cache).take(np.array(indices, np.int64))

    def _predict_each(self, texts: Sequence[str], cache: PredictionCache | None) -> Predictions:
        predictions = self.predictor.blank_predictions(len(texts), skipped=NO_TEXT)
        missing = cache.fill(texts, predictions) if cache else range(len(texts))
        to_compute = [index for index in missing if texts[index].strip()]
        for indices in chunked(to_compute, self.predictor.batch_size):
            batch = [texts[index] for index in indices]
            computed = self.predictor.predict(batch)
            predictions.put(indices, computed)
            if cache:
                cache.add(batch, computed)
        return predictions

    def predict_one(self, text: str) -> Result:
        """Answers --text. A text with nothing to fill, or one that is too long, is a UserError."""
        predictor = self.predictor
        predictor.check_text(text)
        if predictor.continues_text and not text.strip():  # It can begin a text from nothing.
            (result,) = predictor.results([text], predictor.predict([text]))
        else:
            (result,) = self([text])
        if result.skipped == TOO_LONG:
            message = f"--text is too long: {result.why}. Shorten it."
            raise UserError(message, code=TOO_LONG, flag="text")
        return result


def _as_strings(texts: Any) -> list[str]:
    is_collection = isinstance(texts, Iterable) and not isinstance(texts, str | bytes | Mapping)
    if not is_collection or (hasattr(texts, "shape") and len(texts.shape) != 1):
        raise UserError('Call the model on a list or a column of texts: model(["a text"]).')
    if hasattr(texts, "to_pylist"):  # An Arrow array's own items are not Python's.
        texts = texts.to_pylist()
    return list(map(_as_string, texts))


def _as_string(value: object) -> str:
    """pandas makes a number of a post like "2024", and has several ways to say missing."""
    if isinstance(value, str):
        return replace_undecodable(value)
    if type(value).__name__ in ("NoneType", "NAType", "NaTType"):
        return ""
    if isinstance(value, numbers.Real):
        return as_text(value if isinstance(value, numbers.Integral) else float(value))
    raise UserError(f"A text must be a string, and this is a {type(value).__name__}: {value!r:.60}")
