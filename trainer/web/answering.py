"""The process behind the Try tab. It loads one model, and answers until the page hangs up."""

import contextlib
import functools
import io
import os
import signal
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from beam_pipelines.core.normalizers.normalizer import MASK
from beam_pipelines.errors import UserError
from trainer.models.backend import load_tensorflow
from trainer.predict import PredictOptions, load
from trainer.prediction.options import NEW_TOKENS
from trainer.prediction.results import Result
from trainer.web.child import cause_of

if TYPE_CHECKING:
    from trainer.models.model import load_model
    from trainer.prediction.generation.gpt import Generation, Generator

STOP = "stop"  # From the page. Anything else that it sends is a question.

_loaded = functools.lru_cache(maxsize=1)(load)


def serve(pipe: Connection, workdir: str, generates: bool) -> None:
    """Sends a GPT's samples as they grow, then a Result or a failure's cause, with any notes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which ends this.
    os.chdir(workdir)
    load_tensorflow()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if (question := pipe.recv()) == STOP:  # It came after the end.
                continue
            outcome: Result | str
            try:
                with contextlib.redirect_stderr(notes := io.StringIO()):
                    outcome = _continued(question, pipe) if generates else _answered(question)
            except Exception as error:
                outcome = cause_of(error)
            pipe.send((outcome, notes.getvalue()))


def _answered(question: PredictOptions) -> Result:
    model = _loaded(question.model_dir, num_beams=question.num_beams)
    if model.task == "fill" and MASK not in (question.text or ""):
        raise UserError(f"There is nothing to fill. Write {MASK} in place of a word.")
    return model([question.text])[0]


def _continued(question: PredictOptions, pipe: Connection) -> Result:
    from trainer.prediction.generation.decoding import Sampling
    from trainer.prediction.generation.gpt import Generation

    sampling = Sampling(question.temperature, question.top_k, question.top_p)
    length, samples = question.max_new_tokens or NEW_TOKENS, question.num_samples
    settings = Generation(sampling, length, samples, samples_at_once=samples)
    return _generator(question.model_dir, settings, pipe)(question.text or "", lambda piece: None)


@functools.cache
def _built(folder: str) -> tuple[Any, Any]:
    """Kept apart from the settings, so that another temperature does not load it again."""
    from trainer.exchange.opening import open_pretrained

    source = open_pretrained(folder)
    return load_model(source), source.preprocessing


@functools.lru_cache(maxsize=1)
def _generator(folder: str, settings: "Generation", pipe: Connection) -> "Generator":
    from trainer.prediction.generation.decoding import Speller
    from trainer.prediction.generation.gpt import Generator

    model, preprocessing = _built(folder)
    tokenizer = preprocessing.tokenizer

    class Watched(Generator):
        """A terminal can show one sample as it grows. The page shows them all, and can stop."""

        def tokens(self, prompt: Sequence[int], randoms: Sequence[Any]) -> Iterator[Any]:
            before = [token for token in prompt if token != tokenizer.special.start]
            spellers = [Speller(tokenizer, before) for _ in randoms]
            for step in super().tokens(prompt, randoms):
                yield step
                pipe.send([each.add(token) for each, token in zip(spellers, step, strict=True)])
                if pipe.poll():
                    return

    return Watched(model, preprocessing, settings)
