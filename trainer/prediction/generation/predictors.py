"""The predictors that generate text. They import the generators, and TensorFlow, only to load."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from trainer.prediction.options import DEFAULT_NEW_TOKENS, GENERATION_BATCH_SIZE, ModelOptions
from trainer.prediction.predictor import Predictions, Predictor
from trainer.prediction.results import Continued, Result, Written

if TYPE_CHECKING:
    from trainer.prediction.generation.gpt import GenerationSettings


class BartPredictor(Predictor):
    """A text's value is one string: the text with each [MASK] filled, or a fine-tuned target."""

    answer_keys = ("outputs",)
    flags = ("max_new_tokens", "num_beams")
    default_batch_size = GENERATION_BATCH_SIZE
    schema = pa.schema([("output", pa.string())])

    def _load(self) -> None:
        from trainer.models.model import load_model
        from trainer.prediction.generation.bart import BartGenerator

        self.pretrained.check_head()
        model: Any = load_model(self.pretrained)
        self._generator = BartGenerator(model, self.pretrained.preprocessing)

    def predict(self, texts: Sequence[str]) -> Predictions:
        predictions = self.blank_predictions(len(texts))
        limit = self.pretrained.config.max_length
        sources: dict[int, list[int]] = {}
        for index, text in enumerate(texts):
            ids = self._generator.encode(text)
            if len(ids) > limit:
                predictions.skip_too_long(index, len(ids), limit)
            else:
                sources[index] = ids
        if sources:
            beams, max_new_tokens = self.options.num_beams, self.options.max_new_tokens
            outputs = self._generator.tokens(list(sources.values()), beams, max_new_tokens)
            for index, ids in zip(sources, outputs, strict=True):
                predictions.values[index] = self._generator.decode(ids, texts[index])
        return predictions

    def columns(self, predictions: Predictions) -> list[pa.Array]:
        return [pa.array(predictions.values, pa.string())]

    def _results(self, texts: Sequence[str], values: np.ndarray) -> list[Result]:
        return [Written(text, [output]) for text, output in zip(texts, values, strict=True)]


class GptPredictor(Predictor):
    """A text's value is a list of strings, each of which is one sample of what follows it."""

    answer_keys = ("outputs",)
    flags = ("max_new_tokens", "num_samples", "temperature", "top_k", "top_p")
    precisions = ("auto", "float32", "bfloat16")
    default_batch_size = GENERATION_BATCH_SIZE
    continues_text = True
    schema = pa.schema([("outputs", pa.list_(pa.string()))])

    def _load(self) -> None:
        from trainer.models.model import load_model
        from trainer.prediction.generation.gpt import GptGenerator

        self.pretrained.check_head()
        model: Any = load_model(self.pretrained)
        self._generator = GptGenerator(
            model, self.pretrained.preprocessing, self._settings(self.options)
        )

    def _settings(self, options: ModelOptions) -> "GenerationSettings":
        from trainer.prediction.generation.decoding import Sampling
        from trainer.prediction.generation.gpt import GenerationSettings

        return GenerationSettings(
            sampling=Sampling(options.temperature, options.top_k, options.top_p),
            max_new_tokens=options.max_new_tokens or DEFAULT_NEW_TOKENS,
            samples=options.num_samples,
            batch_size=options.batch_size or self.default_batch_size,
            seed=options.random_seed,
            precision="bfloat16" if self.options.precision == "bfloat16" else "float32",
        )

    def predict(self, texts: Sequence[str]) -> Predictions:
        predictions = self.blank_predictions(len(texts))
        for index, text in enumerate(texts):
            samples = self._generator.generate(text, on_text=self._on_text)
            predictions.values[index] = samples.outputs
            predictions.truncated[index] = samples.truncated
        return predictions

    def stream(
        self, text: str, options: ModelOptions, on_step: Callable[[list[str]], bool]
    ) -> Continued:
        """Continues one text with other options than those of loading, except for the precision.

        After each step, `on_step` is given the new text of every sample in the batch. If it returns
        True, generation stops, and the result holds the text so far.
        """
        generator = self._generator.with_settings(self._settings(options))
        samples = generator.generate(text, on_step=on_step)
        return Continued(text, samples.outputs, truncated=samples.truncated)

    def columns(self, predictions: Predictions) -> list[pa.Array]:
        return [pa.array(predictions.values.tolist(), pa.list_(pa.string()))]

    def _results(self, texts: Sequence[str], values: np.ndarray) -> list[Result]:
        return list(map(Continued, texts, values))

    def printed(self, result: Result, is_row: bool) -> str | None:
        """The samples were printed as they grew. Their line is ended, and a row's set apart."""
        if result.skipped:
            return None
        return "\n" if is_row else ""
