"""What makes a short run learn quickly: its model, its first embeddings, and its share of masks."""

import json

import numpy as np
import pytest

from tests.trainer import toy_families, toys
from trainer import train
from trainer.models.first_weights import bigram_embeddings
from trainer.tasks.masked_lm import MaskedLm
from trainer.workflows import pretraining


@pytest.mark.parametrize(("size", "width"), [(len(toys.PIECES), 16), (5000, 64)])
def test_first_embeddings_put_a_topics_words_together_and_leave_unseen_ones(size, width):
    special, rows = toys.TOKENIZER.special, []
    for ids in toys.TOKENIZER.encode(toys.posts(600)):
        rows.append([special.start, *ids, special.end, *[special.padding] * (12 - len(ids))])
    random = np.random.default_rng(0).normal(0, 0.02, (size, width)).astype(np.float32)
    table = bigram_embeddings(np.array(rows), special, random)

    words = table[[toys.PIECES.index(word) for word in toys.WORDS]]
    distances = np.linalg.norm(words[:, None] - words, axis=2)
    topics = np.arange(len(words)) // 3
    assert (topics[np.argsort(distances, axis=1)[:, :3]] == topics[:, None]).all()
    assert words.std() == pytest.approx(0.05, rel=0.2)  # However few of the tokens were seen.
    unseen = np.setdiff1d(np.arange(size), rows)
    assert table.dtype == np.float32 and (table[unseen] == random[unseen]).all()


@pytest.fixture
def shares(monkeypatch):
    """Of each run, which stops before it has built a model."""
    found = []

    def fit(plan, objective, follower):
        assert isinstance(objective, MaskedLm)
        found.append(objective._settings.masked_lm_prob)
        raise InterruptedError

    def run(folder, **flags):
        with monkeypatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr("trainer.training.loop.fit", fit)
            toys.train(folder, **flags)
        return found.pop()

    return run


def test_the_share_of_masks_is_the_flags_or_the_datas_or_the_presets(dataset, shares, tmp_path):
    chosen = toys.write_dataset(tmp_path / "chosen", masked_lm_prob=0.2)
    assert shares(tmp_path / "a", data=dataset) == 0.3
    assert shares(tmp_path / "b", data=chosen) == 0.2
    assert shares(tmp_path / "c", data=chosen, masked_lm_prob=0.15) == 0.15


@pytest.mark.parametrize(
    ("layout", "expected"), [("packed", "modernbert"), ("pairs", "bert"), ("continuous", "gpt2")]
)
def test_the_default_model_suits_the_layout(layout, expected, tmp_path):
    if layout == "continuous":
        data = toy_families.write_running_text(
            tmp_path / "data", toys.posts(30), toys.posts(1)[0] * 2
        )
    else:
        data = toys.write_dataset(tmp_path / "data", layout=layout)
    _, start = pretraining.open_data_and_model(
        train.TrainOptions(data=[data], model_dir=tmp_path / "model")
    )
    assert start.config.model_type == expected


def test_a_run_resumes_with_the_masks_that_it_began_with(flags, trained, shares, tmp_path):
    assert json.loads((trained / "config.json").read_text())["training"]["masked_lm_prob"] is None
    assert shares(trained, data=flags["data"]) == 0.15
    toys.train(tmp_path, **flags | {"num_train_steps": 1, "masked_lm_prob": 0.4})
    assert shares(tmp_path, data=flags["data"]) == 0.4
