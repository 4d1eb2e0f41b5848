import pytest

from beam_pipelines.core.lexicons import build_lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.preprocessing import make_normalizer
from beam_pipelines.prepare import PrepareOptions, prepare
from tests.beam_pipelines import tiny_classifier
from tests.beam_pipelines.batch.outputs import Outputs
from tests.posts import SAMPLE_PATH


@pytest.fixture(scope="session")
def sample_dataset(tmp_path_factory):
    """The packaged sample, through every stage with the default flags."""
    folder = tmp_path_factory.mktemp("sample") / "data"
    prepare(PrepareOptions(input=[SAMPLE_PATH], output=folder))
    return Outputs(folder)


@pytest.fixture
def run(sample_dataset, tmp_path):
    """Runs prepare with the sample's preprocessing, which saves learning it again."""

    def run(*inputs, output="data", **flags):
        flags.setdefault("preprocessing", sample_dataset.folder)
        prepare(PrepareOptions(input=inputs, output=tmp_path / output, **flags))
        return Outputs(tmp_path / output)

    return run


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    return tiny_classifier.write(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="session")
def lexicon():
    counts = {"buona scuola": 4, "la buona": 3, "a roma": 9, "#ZorBlat": 3}
    counts |= dict.fromkeys(["la", "buona", "scuola", "a", "roma"], 9)
    return build_lexicon("it", counts.items())


@pytest.fixture(scope="session")
def social(lexicon):
    return make_normalizer(NormalizerSettings(), lexicon)
