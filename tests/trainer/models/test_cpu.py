from importlib import metadata

import numpy as np
import pytest
import tensorflow as tf

from beam_pipelines.errors import UserError
from trainer.models import cpu
from trainer.models.layers import FeedForward
from trainer.tasks.token_loss import losses_and_hits
from trainer.training.devices import connect
from trainer.training.options import RunOptions

IS_TPU_BUILD = any(metadata.distributions(name="tensorflow-tpu"))


def output_and_gradients(kind, tuned, dtype="float32", tokens=(8, 128), use_bias=True):
    """Of a layer the size of bert-mini's. Also says which shortcuts its graph took."""
    random = np.random.default_rng(0)
    layer = FeedForward(256, 1024, kind, use_bias)
    layer.assign({name: random.normal(0, 0.1, x.shape) for name, x in layer.arrays().items()})
    x, up = tf.cast(random.normal(size=(2, *tokens, 256)), dtype)

    def run(x, up):
        with tf.GradientTape() as tape, cpu.fast_paths(tuned):
            tape.watch(x)
            y = layer(x)
        return y, *tape.gradient(y, [x, *(w.value for w in layer.weights().values())], up)

    traced = tf.function(run, autograph=False).get_concrete_function(x, up)
    operations = traced.graph.get_operations()
    shortcuts = {"padded" for op in operations if op.type.startswith("Pad")}
    shortcuts |= {"fused" for op in operations if "_XlaMustCompile" in op.node_def.attr}
    return [np.asarray(each, np.float32) for each in traced(x, up)], shortcuts


@pytest.mark.parametrize(
    ("kind", "dtype", "use_bias", "shortcuts", "tolerance"),
    [
        ("gelu", "float32", True, {"fused", "padded"}, 1e-5),
        ("gelu_new", "float32", False, {"fused", "padded"}, 1e-5),
        ("gelu", "bfloat16", True, {"fused"}, 3e-2),
    ],
)
def test_shortcuts_change_no_output_and_no_gradient(kind, dtype, use_bias, shortcuts, tolerance):
    expected, plain = output_and_gradients(kind, False, use_bias=use_bias)
    found, taken = output_and_gradients(kind, True, dtype, use_bias=use_bias)
    assert (plain, taken) == (set(), set() if IS_TPU_BUILD else shortcuts)
    for ours, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, wanted, atol=tolerance * abs(wanted).max())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_the_tuned_loss_is_the_stock_cross_entropy(dtype, tolerance):
    random = np.random.default_rng(0)
    labels = random.integers(1000, size=(4, 128), dtype=np.int32)
    logits = random.normal(0, 2, (*labels.shape, 1000))
    logits[0, range(128), labels[0]] += 12
    logits[1, 0, labels[1, 0]] = -500  # Its share rounds to zero.
    logits, up = tf.cast(logits, dtype), tf.cast(random.random(labels.shape), tf.float32)
    exact = tf.cast(logits, tf.float32)
    logits = exact if IS_TPU_BUILD else logits
    with tf.GradientTape(persistent=True) as tape, cpu.fast_paths(True):
        tape.watch([logits, exact])
        losses, hits = losses_and_hits(tf.constant(labels), logits)
        stock = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, exact)
    np.testing.assert_allclose(np.minimum(losses, 87), np.minimum(stock, 87), atol=tolerance)
    gradient = tf.cast(tape.gradient(losses, logits, up), tf.float32)
    np.testing.assert_allclose(gradient, tape.gradient(stock, exact, up), atol=tolerance)
    own = np.take_along_axis(exact.numpy(), labels[..., None], -1)[..., 0]
    np.testing.assert_array_equal(hits, own == np.max(exact, -1))


def test_a_small_batch_compiles_nothing():
    assert output_and_gradients("gelu", True, tokens=(1, 64))[1] == set()


@pytest.mark.parametrize(("xla", "tuned"), [(None, True), (False, False), (True, False)])
def test_the_xla_flag_turns_the_shortcuts_off_either_way(xla, tuned, monkeypatch):
    monkeypatch.setattr(cpu, "has_xla", lambda: True)
    assert connect(RunOptions(model_dir="unused", device="cpu", xla=xla)).tunes_for_cpu == tuned


def test_xla_is_refused_where_the_cpu_has_none(monkeypatch):
    monkeypatch.setattr(cpu, "has_xla", lambda: False)
    with pytest.raises(UserError, match="Leave out --xla"):
        connect(RunOptions(model_dir="unused", device="cpu", xla=True))
