import pytest

from beam_pipelines.core.text.lexicon import Lexicon
from beam_pipelines.core.text.normalizer import NormalizerSettings, make_normalizer


@pytest.fixture(scope="package")
def lexicon():
    counts = {"buona scuola": 4, "la buona": 3, "a roma": 9, "#ZorBlat": 3}
    counts |= dict.fromkeys(["la", "buona", "scuola", "a", "roma"], 9)
    return Lexicon.build("it", counts.items())


@pytest.fixture(scope="package")
def social(lexicon):
    return make_normalizer(NormalizerSettings(), lexicon)
