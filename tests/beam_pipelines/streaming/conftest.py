import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.lexicons import build_lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.tokenizers.learning import learn_tokenizer
from beam_pipelines.streaming import service
from tests.beam_pipelines.streaming import pubsub
from tests.beam_pipelines.streaming.support import WORDS, Site


@pytest.fixture(scope="session")
def preprocessing(tmp_path_factory):
    settings = NormalizerSettings(language="none")
    counts = dict.fromkeys([*WORDS, "ancora", *"abcdefghijklmnopqrstuvwxyz"], 50)
    tokenizer = learn_tokenizer(counts, 300, 0, settings.placeholders)
    folder = tmp_path_factory.mktemp("preprocessing")
    for name, content in Preprocessing(
        settings, build_lexicon("none", counts.items()), tokenizer
    ).files.items():
        Folder(str(folder)).write(name, content)
    return folder


@pytest.fixture
def site(tmp_path, preprocessing, monkeypatch):
    monkeypatch.setattr(service, "_TICK_SECONDS", 0.01)
    monkeypatch.setenv("no_proxy", "*")
    return Site(tmp_path, preprocessing)


@pytest.fixture(scope="session")
def pubsub_host():
    jar = pubsub.find_jar()
    if jar is None:
        pytest.skip("needs java, and gcloud with its pubsub-emulator component")
    with pubsub.emulator(jar) as host, pubsub.relay(host) as relayed:
        yield relayed


@pytest.fixture
def topic(pubsub_host, monkeypatch):
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", pubsub_host)
    return pubsub.Topic(pubsub_host)
