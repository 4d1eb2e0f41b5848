import pytest

from trainer.exchange.opening import open_pretrained
from trainer.prediction.options import ModelOptions
from trainer.workflows import predicting


@pytest.fixture(scope="module")
def loaded(classifier):
    source = open_pretrained(classifier.model_dir)
    return predicting.load_source(
        source.with_labels(source.config.label_columns[:1]), ModelOptions(batch_size=2)
    )


@pytest.fixture
def model(loaded, monkeypatch):
    """Stands in for every --model_dir, so that it is traced only once."""
    monkeypatch.setattr(predicting, "load_folder", lambda *arguments, **more: loaded)
    return loaded
