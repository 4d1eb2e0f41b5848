"""One answer for each whole text: its class, or its embedding."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from beam_pipelines.core.base.sequences import Sequences
from beam_pipelines.core.records.packing import PackedTexts
from beam_pipelines.errors import UserError
from trainer.model_folder.pretrained import POOLING, Pretrained
from trainer.models.layers import Dropout
from trainer.models.model import Classifier
from trainer.models.module import Model, Tensor
from trainer.prediction.results import (
    NO_TEXT,
    Classified,
    ClassifiedByColumn,
    Embedded,
    Result,
    Skipped,
)
from trainer.prediction.runner import Graphs, Place

# From a text's states, [tokens, width]. The names are those of sentence-transformers.
_POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len": lambda states: states.mean(axis=0),  # The same, at length 1.
    "max": lambda states: states.max(axis=0),
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
}


class _WholeTexts:
    def __init__(self, source: Pretrained, compute: Callable[[PackedTexts], Tensor]) -> None:
        self._preprocessing, self._most_tokens = source.preprocessing, source.most_tokens
        special = source.preprocessing.tokenizer.special
        self.graphs = Graphs(compute, special, source.config.max_length)

    def __call__(self, texts: Sequence[str]) -> list[Result]:
        ids = self._preprocessing.encode(texts)
        answers = self._answers(self.vectors(ids))
        return [
            kind(text, *answer, truncated=length + 2 > self._most_tokens)
            if length
            else Skipped(text, skipped=NO_TEXT)  # It had only invisible characters.
            for text, length, (kind, *answer) in zip(
                texts, ids.lengths.tolist(), answers, strict=True
            )
        ]

    def vectors(self, ids: Sequences) -> np.ndarray:
        """[texts, size]: logits, or pooled states."""
        places = self.graphs(ids, self._most_tokens)
        by_text = {place.text: self._vector(place, row) for place, row in places}
        return np.array([by_text[number] for number in range(len(ids))], np.float64)

    def _vector(self, place: Place, row: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _answers(self, vectors: np.ndarray) -> list[tuple[Any, ...]]:
        """For each text, its kind of result and that result's fields."""
        raise NotImplementedError


class Classifying(_WholeTexts):
    def __init__(self, model: Classifier, source: Pretrained) -> None:
        super().__init__(source, lambda texts: model.class_logits(texts, Dropout()))
        self._config = model.config

    def _vector(self, place: Place, row: np.ndarray) -> np.ndarray:
        return row[place.slot]

    def _answers(self, vectors: np.ndarray) -> list[tuple[Any, ...]]:
        columns, labels, odds = self._config.label_columns, [], []
        for column, own in zip(columns, self._config.class_ranges, strict=True):
            shares = np.exp(vectors[:, own] - vectors[:, own].max(axis=1, keepdims=True))
            shares /= shares.sum(axis=1, keepdims=True)
            labels.append([column.classes[best] for best in shares.argmax(axis=1).tolist()])
            odds.append([dict(zip(column.classes, x, strict=True)) for x in shares.tolist()])
        if len(columns) == 1:
            return [(Classified, *each) for each in zip(*labels, *odds, strict=True)]

        def by_column(values: list[list[Any]]) -> list[dict[str, Any]]:
            return [
                {c.name: own[n] for c, own in zip(columns, values, strict=True)}
                for n in range(len(vectors))
            ]

        return [
            (ClassifiedByColumn, *each)
            for each in zip(by_column(labels), by_column(odds), strict=True)
        ]


class Embedding(_WholeTexts):
    """A text's final states, pooled and scaled to length 1: a dot product is then a cosine."""

    def __init__(self, model: Model, source: Pretrained) -> None:
        super().__init__(source, model.token_states)
        pooling = source.state.details.get(POOLING, "mean")
        if pooling not in _POOLINGS:
            raise UserError(
                f"{source.name} makes its embeddings by {pooling}, which is not supported. These "
                f"are: {', '.join(_POOLINGS)}."
            )
        self._pool = _POOLINGS[pooling]

    def _vector(self, place: Place, row: np.ndarray) -> np.ndarray:
        return self._pool(row[place.tokens]).copy()  # A view would keep the whole batch.

    def _answers(self, vectors: np.ndarray) -> list[tuple[Any, ...]]:
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return [(Embedded, vector) for vector in vectors.round(7).tolist()]
