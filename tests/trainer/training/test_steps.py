import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.trainer import toys
from trainer.families.config import TrainingDefaults
from trainer.models import cpu
from trainer.models.model import build_model
from trainer.tasks.masked_lm import MaskedLm
from trainer.training.data.batches import EvalBatches, train_batches
from trainer.training.data.corpus import open_corpus
from trainer.training.devices import Devices, mirrored
from trainer.training.optimizer import AdamW
from trainer.training.options import RunOptions
from trainer.training.schedule import Schedule
from trainer.training.step import EvalSteps, TrainSteps

CONFIG = toys.config()


def one_device(**settings):
    return Devices(tf.distribute.OneDeviceStrategy("/CPU:0"), **settings)


def two_replicas(**settings):
    return Devices(mirrored(("CPU:0", "CPU:1")), **settings)


def new_model(devices):
    with devices.strategy.scope():
        model = build_model(CONFIG, devices.precision)
    model.assign(model.initial_weights(np.random.default_rng(0)))
    return model


@pytest.fixture(scope="module")
def objective(tmp_path_factory):
    """Two training rows, of 3 and 60 tokens."""
    posts = toys.posts(1, 0, 3, 3) + toys.posts(1, 1, 60, 60)
    folder = toys.write_dataset(
        tmp_path_factory.mktemp("uneven"),
        posts,
        [],
        layout="pairs",
        max_seq_length=64,
        max_predictions_per_seq=10,
    )
    return MaskedLm(open_corpus([folder]), CONFIG)


def update(objective, devices, loss_scale=None, steps=3, **flags):
    """The weights, optimizer state and losses after a few steps, with clipping at work."""
    options = RunOptions(model_dir="unused", clip_norm=0.1, **flags)
    model = new_model(devices)
    with devices.strategy.scope():
        optimizer = AdamW(model, options)
    if loss_scale:
        optimizer.assign(optimizer.arrays() | {"loss_scale": np.float32(loss_scale)})
    batches = train_batches(objective, devices, options, batch_size=2, first_row=0)
    run = TrainSteps(model, objective, optimizer, devices, seed=0)
    scores = []
    for done in range(0, steps, devices.steps_per_call):
        scores += run(batches, done, [1e-3] * min(devices.steps_per_call, steps - done))[0]
    assert loss_scale or all(each["gradient_norm"].total > 0.1 for each in scores)
    return model.arrays(), optimizer.arrays(), [np.divide(*each["loss"]) for each in scores]


@pytest.fixture(scope="module")
def plain_update(objective):
    return update(objective, one_device())


@pytest.mark.parametrize(
    ("devices", "parts"),
    [
        pytest.param(one_device, 2, id="two micro-batches"),
        pytest.param(lambda: one_device(lanes=2), 1, id="two lanes"),
        pytest.param(
            lambda: two_replicas(steps_per_call=2), 1, id="two replicas, two steps a call"
        ),
        pytest.param(lambda: two_replicas(xla=True), 1, id="XLA", marks=pytest.mark.extended),
        pytest.param(
            lambda: one_device(xla=True, steps_per_call=2),
            2,
            id="XLA, micro-batches, two steps a call",
            marks=pytest.mark.extended,
        ),
    ],
)
def test_the_update_does_not_depend_on_how_the_batch_is_split(
    objective, plain_update, devices, parts
):
    weights, state, losses = update(objective, devices(), gradient_accumulation_steps=parts)
    assert losses == pytest.approx(plain_update[2], abs=1e-5)
    for name, expected in plain_update[0].items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-5, err_msg=name)
        mean = f"mean.{name}"  # The running mean of the gradients.
        np.testing.assert_allclose(state[mean], plain_update[1][mean], atol=1e-7, err_msg=name)


def test_the_cpu_shortcuts_hold_across_replicas(objective, plain_update, monkeypatch):
    monkeypatch.setattr(cpu, "_MIN_ELEMENTS", 0)
    monkeypatch.setattr(cpu, "_FLOATS_IN_A_PAGE", CONFIG.intermediate_size)
    weights, _, losses = update(objective, two_replicas(tunes_for_cpu=True))
    assert losses == pytest.approx(plain_update[2], abs=1e-5)
    for name, expected in plain_update[0].items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-5, err_msg=name)


def test_bfloat16_follows_float32(objective, plain_update):
    weights, _, losses = update(objective, one_device(precision="bfloat16"))
    assert losses == pytest.approx(plain_update[2], abs=0.02)
    assert losses != plain_update[2]
    assert {array.dtype.name for array in weights.values()} == {"float32"}


def test_float16_skips_updates_until_the_loss_scale_fits(objective):
    devices = one_device(precision="float16")
    weights, state, losses = update(objective, devices, loss_scale=2.0**24, steps=30)
    assert 1 <= state["loss_scale"] < 2.0**24
    assert 0 < state["steps_since_overflow"] < 30
    assert all(np.isfinite(array).all() for array in weights.values())
    assert np.mean(losses[-5:]) < np.mean(losses[:5])


def test_every_evaluation_row_counts_once_and_shapes_stay_static(tmp_path):
    folder = toys.write_dataset(tmp_path, held_out=toys.posts(17, 0, 35, 60), max_seq_length=64)
    objective = MaskedLm(open_corpus([folder]), CONFIG)

    def evaluate(devices, batch_size):
        batches = EvalBatches(objective, devices, batch_size, None)
        parts = [devices.strategy.experimental_local_results(b["input_ids"]) for b in batches]
        assert {tuple(x.shape) for p in parts for x in p} == {(batch_size // devices.replicas, 64)}
        return EvalSteps(new_model(devices), objective, devices)(batches)

    in_eights, at_once = evaluate(two_replicas(lanes=2), 8), evaluate(one_device(lanes=2), 17)
    assert in_eights["tokens"].weight == 17
    for name, mean in at_once.items():
        np.testing.assert_allclose(in_eights[name], mean, rtol=1e-5, err_msg=name)


def test_no_tuner_is_started_that_could_hold_up_the_exit(objective):
    batches = EvalBatches(objective, one_device(), 2, None)._dataset
    assert batches.options().autotune.enabled is False


def test_adamw_equals_keras_and_spares_norms_and_biases():
    random = np.random.default_rng(0)
    ours, theirs = new_model(one_device()), build_model(CONFIG)
    theirs.assign(ours.arrays())
    options = RunOptions(model_dir="unused", weight_decay=0.3, adam_beta1=0.8, adam_epsilon=1e-12)
    optimizer = AdamW(ours, options)
    oracle = keras.optimizers.AdamW(0.01, 0.3, 0.8, 0.98, 1e-12, global_clipnorm=1.0)
    spared = [x for name, x in theirs.weights().items() if name.endswith(("bias", "scale"))]
    oracle.exclude_from_weight_decay(spared)
    for step in (1, 2, 3):
        means = {
            name: tf.constant(random.normal(0, 0.01 * step, x.shape), tf.float32)
            for name, x in ours.weights().items()
        }
        sums = {name: 7 * mean for name, mean in means.items()}
        optimizer.apply(sums, tf.constant(7.0), tf.constant(0.01), tf.constant(step))
        oracle.apply(list(means.values()), list(theirs.weights().values()))
    for name, expected in theirs.arrays().items():
        np.testing.assert_allclose(ours.arrays()[name], expected, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [("constant", [9, 9, 9, 9]), ("linear", [9, 7, 5, 3]), ("cosine", [9, 7.828, 5, 2.172])],
)
def test_schedules(schedule, decay):
    plan = Schedule(
        7, 1, learning_rate=9, min_learning_rate=1, num_warmup_steps=3, schedule=schedule
    )
    assert [plan.rate(step) for step in range(7)] == pytest.approx([3, 6, 9, *decay], abs=1e-3)


def test_epochs_and_a_warm_up_share_become_steps():
    options = RunOptions(model_dir="unused", num_train_epochs=2.5, warmup_proportion=0.2)
    plan = Schedule.from_flags(options, TrainingDefaults(train_batch_size=10), train_rows=201)
    assert (plan.num_train_steps, plan.num_warmup_steps) == (51, 10)
    none = dataclasses.replace(options, warmup_proportion=0.0)
    assert Schedule.from_flags(none, TrainingDefaults(), 201).num_warmup_steps == 0
