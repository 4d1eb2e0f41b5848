"""The classification head's stored names and dropout. test_every_family.py checks its logits."""

import numpy as np
import pytest
import tensorflow as tf

from tests.trainer import toy_families
from trainer.families.config import LabelColumn
from trainer.models.heads import mean_pool

LABELS = (LabelColumn("label", ("a", "b", "c")),)
ONE_LAYER = ["kernel", "bias"]
TWO_LAYERS = ["hidden.kernel", "hidden.bias", "output.kernel", "output.bias"]


@pytest.mark.parametrize(
    ("family", "names", "dropouts"),
    [
        ("bert", ONE_LAYER, 1),
        ("roberta", TWO_LAYERS, 2),
        ("distilbert", TWO_LAYERS, 1),
        ("modernbert", ONE_LAYER, 1),
    ],
)
def test_the_head_keeps_its_stored_names_and_its_familys_dropout(family, names, dropouts):
    model = toy_families.random_model(family, labels=LABELS, dropout=0.25)
    assert list(model.weights())[-len(names) :] == [f"classifier.{name}" for name in names]
    rates = []

    def dropout(x, rate):
        rates.append(rate)
        return x

    model.head(tf.ones((1, model.config.width)), dropout)
    assert [rate for rate in rates if rate] == [0.25] * dropouts


def test_mean_pooling_keeps_posts_and_padding_apart():
    states = tf.constant([[[1.0], [3.0], [10.0], [99.0]]])
    pooled = mean_pool(states, tf.constant([[1, 1, 2, 0]]), slots=3)
    np.testing.assert_array_equal(pooled, [[[2], [10], [0]]])
