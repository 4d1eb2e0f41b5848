"""A model in memory, to call on raw texts."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from beam_pipelines.core.base.console import say
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.normalizers.words import remembering
from beam_pipelines.core.reading.cells import as_text
from beam_pipelines.core.reading.posts import showable
from beam_pipelines.errors import UserError
from trainer.families import task_of
from trainer.families.shape import check_family
from trainer.model_folder.pretrained import Pretrained
from trainer.models.model import load_model
from trainer.prediction import options as defaults
from trainer.prediction.fill import MaskFiller
from trainer.prediction.generation.bart import Infiller
from trainer.prediction.generation.decoding import Sampling
from trainer.prediction.generation.gpt import Generation, Generator
from trainer.prediction.options import ModelOptions
from trainer.prediction.results import NO_TEXT, Result, Skipped
from trainer.prediction.runner import Graphs
from trainer.prediction.whole_texts import Classifying, Embedding

Show = Callable[[str], object]

_REMEMBERED_WORDS = 20_000
_MOST_WEIGHTS_TO_WARM_UP = 100  # Tensors. A graph of six layers takes a second to build.


class LoadedModel:
    def __init__(
        self, source: Pretrained, options: ModelOptions, show: Show = lambda piece: None
    ) -> None:
        """`show` is given a GPT's text as it is made."""
        check_family(options, defaults.OWN_FLAGS, source.config)
        if not options.embed:
            source.check_head()
        self.config, self.most_tokens = source.config, source.most_tokens
        self.task = "embed" if options.embed else task_of(source.config)
        writes = self.task in ("infill", "generate")
        usual = defaults.WRITTEN_AT_ONCE if writes else defaults.TEXTS_AT_ONCE
        self.batch_size = options.batch_size or usual
        self.is_random = self.task == "generate"  # Then a repeated text gets samples of its own.
        model = load_model(source)
        if self.task == "fill" and "transform.kernel" in model.random_weights:
            raise UserError(f"{source.name} was saved without the head that fills masks.")
        self._is_shallow = len(model.weights()) <= _MOST_WEIGHTS_TO_WARM_UP
        self._graphs: Graphs | None = None
        self.answer = self._answerer(model, source, options, show)

    def warm_up(self) -> None:
        """Builds the graphs for single texts now, where that is quick, so that no call waits."""
        if self._graphs and self._is_shallow:
            self._graphs.warm_up(self.most_tokens)

    def __call__(self, texts: Iterable[Any]) -> list[Result]:
        """One result for each text of a list or a pandas column, in order."""
        is_many = isinstance(texts, Iterable) and not isinstance(texts, str | bytes | Mapping)
        if not is_many or len(getattr(texts, "shape", [0])) != 1:
            raise UserError('Call the model on a list or a column of texts: model(["a text"]).')
        with remembering(_REMEMBERED_WORDS):  # A service's memory must not creep up.
            return self.results(list(map(_as_text, getattr(texts, "to_pylist", lambda: texts)())))

    def results(self, given: list[str]) -> list[Result]:
        wanted = [text for text in given if text.strip()]
        computed = wanted if self.is_random else list(dict.fromkeys(wanted))
        results: list[Result] = []
        for first in range(0, len(computed), self.batch_size):
            results += self.answer(computed[first : first + self.batch_size])
        by_text = dict(zip(computed, results, strict=True))
        answers = iter(results if self.is_random else map(by_text.__getitem__, wanted))
        return [next(answers) if text.strip() else Skipped(text, skipped=NO_TEXT) for text in given]

    def _answerer(
        self, model: Any, source: Pretrained, options: ModelOptions, show: Show
    ) -> Callable[[list[str]], Iterable[Result]]:
        match self.task:
            case "embed" | "classify":
                whole = (Embedding if options.embed else Classifying)(model, source)
                self._graphs = whole.graphs
                return whole
            case "fill":
                fill = MaskFiller(model, source.preprocessing)
                self._graphs = fill.graphs
                return partial(fill, top_k=options.top_k or defaults.CANDIDATES)
            case "infill":
                write = Infiller(model, source.preprocessing)
                return partial(write, beams=options.num_beams, most_tokens=options.max_new_tokens)
        settings = Generation(
            Sampling(options.temperature, options.top_k, options.top_p),
            options.max_new_tokens or defaults.NEW_TOKENS,
            options.num_samples,
            self.batch_size,
            options.random_seed,
            options.precision,
        )
        generate = Generator(model, source.preprocessing, settings)
        return lambda texts: (generate(text, show) for text in texts)


def for_normalized(source: Pretrained, done: NormalizerSettings) -> Pretrained:
    """For a dataset's corpus, which does not keep the raw texts."""
    own, untouched = source.preprocessing.settings, NormalizerSettings("none", "none", False)
    if (own.profile, own.lowercase) == (done.profile, done.lowercase):
        return replace(source, preprocessing=replace(source.preprocessing, settings=untouched))
    if done.profile != "none" or (done.lowercase and not own.lowercase):
        say(
            f"The dataset holds only normalized texts ({_named(done)}), and the model was trained "
            f"on others ({_named(own)}). The raw posts would get better answers."
        )
    return source


def _named(settings: NormalizerSettings) -> str:
    return f"{settings.profile}, {'lower-cased' if settings.lowercase else 'cased'}"


def _as_text(value: object) -> str:
    """pandas makes a number of a post like "2024", and has several ways to say missing."""
    if isinstance(value, str):
        return showable(value)
    if type(value).__name__ in ("NoneType", "NAType", "NaTType"):
        return ""
    if isinstance(value, numbers.Real):
        return as_text(value if isinstance(value, numbers.Integral) else float(value))
    raise UserError(f"A text must be a string, and this is a {type(value).__name__}: {value!r:.60}")
