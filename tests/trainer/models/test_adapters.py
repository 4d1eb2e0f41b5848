import numpy as np
import pytest
import tensorflow as tf

from tests.trainer import toy_families
from trainer.models import cpu
from trainer.models.adapters import Adapters
from trainer.models.layers import Adapter, FeedForward
from trainer.models.model import build_model

TEXTS = [[2, 7, 9, 8, 3], [2, 11, 3]]


def adapted(family, dtype="float32"):
    """Returns a plain model, and a copy with adapters that have large random weights."""
    plain = toy_families.random_model(family)
    model = build_model(plain.config, dtype)
    adapters, random = Adapters(model, rank=3), np.random.default_rng(0)
    drawn = {name: random.normal(0, 0.2, x.shape) for name, x in adapters.arrays().items()}
    model.assign(plain.arrays() | drawn)
    return plain, model, adapters


@pytest.mark.parametrize("family", ["roberta", "modernbert", "gpt2", "bart"])
def test_the_merged_weights_are_an_ordinary_model_that_answers_the_same(family):
    plain, model, adapters = adapted(family)
    before, expected = (toy_families.logits(each, TEXTS, TEXTS) for each in (plain, model))
    assert np.abs(before - expected).max() > 0.1
    assert adapters.merged().keys() == plain.arrays().keys()
    plain.assign(adapters.merged())
    np.testing.assert_allclose(toy_families.logits(plain, TEXTS, TEXTS), expected, atol=1e-4)


def test_frozen_kernels_are_bfloat16_and_come_back_exactly_from_merged_ones():
    _, model, adapters = adapted("roberta", "bfloat16")
    before = model.arrays()
    assert before["bert.layers.0.attention.query.kernel"].dtype.name == "bfloat16"
    assert {array.dtype.name for array in adapters.merged().values()} == {"float32"}
    model.assign(adapters.unmerged(adapters.merged(), adapters.arrays()))
    np.testing.assert_equal(model.arrays(), before)


def test_a_layer_that_is_padded_for_the_cache_keeps_its_adapter():
    layer, random = FeedForward(128, 1024, "relu"), np.random.default_rng(0)
    layer.expand.adapter, layer.contract.adapter = Adapter(128, 1024, 2), Adapter(1024, 128, 2)
    layer.assign({name: random.normal(0, 0.1, x.shape) for name, x in layer.arrays().items()})
    x = tf.constant(random.normal(size=(8, 128, 128)), "float32")
    with cpu.fast_paths(True):
        padded = layer(x)
    np.testing.assert_allclose(padded, layer(x), atol=1e-4)
