import math

import numpy as np
import pytest
import tensorflow as tf

from tests.trainer import toys
from trainer.families.config_files import parse_config, read_preset
from trainer.models import layers
from trainer.models.layers import Dropout
from trainer.models.model import build_model
from trainer.training.step import seeded_dropouts


@pytest.fixture(scope="module")
def model():
    """Every weight is large and random, so that a leak or a forgotten bias shows."""
    model = build_model(toys.config(num_hidden_layers=2))
    random = np.random.default_rng(0)
    model.assign({name: random.normal(0, 0.4, x.shape) for name, x in model.arrays().items()})
    return model


def logits(model, ids, sequence_ids, at=None):
    ids, at = tf.constant([ids]), at and tf.constant([at])
    states = model.bert(ids, tf.zeros_like(ids), tf.constant([sequence_ids]), Dropout(), at)
    return model.token_logits(states).numpy()[0]


def test_a_packed_post_scores_as_it_does_alone(model):
    posts = [[2, 7, 4, 9, 3], [2, 12, 3], [2, 20, 21, 4, 8, 8, 3]]
    ids = [*posts[0], *posts[1], *posts[2], 0, 0]
    packed = logits(model, ids, [1] * 5 + [2] * 3 + [3] * 7 + [0, 0])
    alone = np.concatenate([logits(model, post, [1] * len(post)) for post in posts])
    np.testing.assert_allclose(packed[:-2], alone, atol=1e-5)
    assert abs(logits(model, ids, [1] * 15 + [0, 0])[:-2] - alone).max() > 1e-2


def test_computing_some_positions_changes_none_of_them(model):
    ids, sequence_ids = [2, 7, 4, 3, 2, 4, 9, 3, 0], [1, 1, 1, 1, 2, 2, 2, 2, 0]
    everywhere = logits(model, ids, sequence_ids)
    some = logits(model, ids, sequence_ids, at=[5, 2, 0])
    np.testing.assert_allclose(some, everywhere[[5, 2, 0]], atol=1e-5)


def test_positions_start_again_in_each_post():
    positions = layers.positions_in_sequence(tf.constant([[1, 1, 1, 2, 2, 3]]))
    assert positions.numpy().tolist() == [[0, 1, 2, 0, 1, 0]]


def test_dropout_is_unbiased_seeded_and_new_at_each_use():
    ones, (dropout,) = tf.ones((333, 301)), seeded_dropouts(tf.constant([1, 2]), 1)
    first, second = dropout(ones, 0.1).numpy(), dropout(ones, 0.1).numpy()
    assert (first == 0).mean() == pytest.approx(0.1, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.005)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.01, abs=0.002)
    thirds = [each(ones[:111], 0.1) for each in seeded_dropouts(tf.constant([1, 2]), 3)]
    assert (np.concatenate(thirds) == first).all()


def test_bert_tiny_has_as_many_weights_as_googles():
    model = build_model(parse_config(read_preset("bert-tiny"), "bert-tiny", 30522))
    assert sum(math.prod(weight.shape) for weight in model.bert.weights().values()) == 4_385_920


def test_a_new_models_first_heads_attend_to_neighbours():
    model = build_model(parse_config(read_preset("bert-mini"), "bert-mini", 500))
    random = np.random.default_rng(0)
    model.assign(model.initial_weights(random))
    bert, ids = model.bert, random.integers(500, size=(1, 64))
    x = bert.embedding_norm(bert.tokens(ids) + bert.positions(np.arange(64)) + bert.segments(0))
    attention = bert.layers[0].attention
    queries = attention.query(x).numpy().reshape(64, 4, 64)
    scores = np.einsum("qhd,hkd->hqk", queries, attention.project_kv(x).keys[0])
    distances = scores.argmax(axis=-1) - np.arange(64)
    assert ((distances == [[-1], [1], [-2], [2]]).mean(axis=1) > 0.7).all()
