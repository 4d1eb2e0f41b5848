"""Embeds texts as their pooled final states. At length 1, a dot product is a cosine."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from beam_pipelines.errors import UserError
from trainer.prediction.options import PRECISIONS
from trainer.prediction.predictor import PackedPredictor, Predictions
from trainer.prediction.results import Embedded, Result

_DECIMALS = 7

# Each takes one text's states, [tokens, width]. The names are those of sentence-transformers.
_POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len": lambda states: states.mean(axis=0),  # At length 1, it equals the mean.
    "max": lambda states: states.max(axis=0),
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
}


class EmbeddingPredictor(PackedPredictor):
    """Its values are the embeddings, float64 [texts, width]. It takes a model of any family."""

    answer_keys = ("embedding",)
    precisions = PRECISIONS
    # As text, a float32 would gain digits that mean nothing. Stored, it holds all the decimals.
    schema = pa.schema([("embedding", pa.list_(pa.float64()))])
    parquet_schema = pa.schema([("embedding", pa.list_(pa.float32()))])

    def _load(self) -> None:
        pooling = self.pretrained.state.details.pooling or "mean"
        if pooling not in _POOLINGS:
            raise UserError(
                f"{self.pretrained.name} makes its embeddings by {pooling}, which is not "
                f"supported. These are: {', '.join(_POOLINGS)}."
            )
        self._pool = _POOLINGS[pooling]
        self._use_runner("states")

    def predict(self, texts: Sequence[str]) -> Predictions:
        ids = self.pretrained.preprocessing.encode(texts)
        embeddings = self._blank_values(len(ids))
        for index, states in self._batcher.token_outputs(ids, self.max_tokens):
            embeddings[index] = self._pool(states)
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
        return self._whole_text_predictions(ids, embeddings.round(_DECIMALS))

    def columns(self, predictions: Predictions) -> list[pa.Array]:
        is_skipped = predictions.is_skipped
        lengths = np.where(is_skipped, 0, self.pretrained.config.width)
        offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        numbers = predictions.values[~is_skipped].ravel()
        return [pa.ListArray.from_arrays(offsets, numbers, mask=pa.array(is_skipped))]

    def _results(self, texts: Sequence[str], values: np.ndarray) -> list[Result]:
        return list(map(Embedded, texts, values.tolist()))

    def _blank_values(self, count: int) -> np.ndarray:
        return np.zeros((count, self.pretrained.config.width))

    def _skipped_line(self, result: Result) -> str:
        return " ".join(["nan"] * self.pretrained.config.width)
