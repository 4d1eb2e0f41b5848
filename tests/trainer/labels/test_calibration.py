"""Calibration, on logits whose true probabilities are known."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import f1_score

from beam_pipelines.core.classifier.answers import Answers, LabelColumn
from trainer.labels.calibration import Calibrator

CLASSES = LabelColumn("label", ("usual", "rare", "rarest"))


def draw(shares, rows, seed=0):
    """Returns class ids, and the logits that are exactly right for some noisy evidence of them."""
    random = np.random.default_rng(seed)
    ids = random.choice(len(shares), rows, p=shares)
    evidence = np.eye(len(shares))[ids] + random.standard_normal((rows, len(shares)))
    return ids, evidence + np.log(shares)


def calibrated(column, targets, raw_logits, class_weights="sqrt"):
    calibrator = Calibrator([column], [targets], class_weights)
    first = calibrator.first
    return first.then(calibrator.fit(first.of_logits(raw_logits), [targets]))


def test_a_model_that_is_too_sure_and_favours_rare_classes_gets_the_true_probabilities():
    shares = np.array([0.8, 0.15, 0.05])
    ids, exact = draw(shares, 4000)
    raw = 3 * (exact - 0.5 * np.log(shares))
    calibration = calibrated(CLASSES, ids, raw)
    probs = softmax(calibration.of_logits(raw), axis=1)
    assert np.abs(softmax(raw, axis=1) - softmax(exact, axis=1)).mean() > 0.08
    assert np.abs(probs - softmax(exact, axis=1)).mean() < 0.01

    (labels,) = Answers(calibration.of_columns((CLASSES,))).predicted(probs)
    ours, before, likeliest = (
        f1_score(ids, x, average="macro") for x in (labels, raw.argmax(1), probs.argmax(1))
    )
    assert ours > before - 0.01 and ours > likeliest + 0.03


@pytest.mark.parametrize(
    ("shares", "class_weights"), [([0.4, 0.3, 0.3], "sqrt"), ([0.8, 0.15, 0.05], "none")]
)
def test_the_label_is_the_likeliest_class_unless_weights_gain_something(shares, class_weights):
    ids, exact = draw(shares, 2000)
    assert calibrated(CLASSES, ids, exact, class_weights).label_weights == [[]]


@pytest.mark.parametrize(("counts", "has_weights"), [([16, 3, 1], True), ([8, 6, 6], False)])
def test_rows_too_few_to_show_a_gain_keep_the_weights_of_skewed_classes(counts, has_weights):
    ids = np.repeat(np.arange(3), counts)
    assert bool(calibrated(CLASSES, ids, 9.0 * np.eye(3)[ids]).label_weights[0]) == has_weights


def test_a_few_rows_that_are_all_right_do_not_make_a_model_certain():
    ids = np.arange(6) % 3
    raw = 2.0 * np.eye(3)[ids]
    assert softmax(calibrated(CLASSES, ids, raw).of_logits(raw), axis=1).max() < 0.97


def test_each_of_several_labels_gets_its_true_probability():
    random = np.random.default_rng(0)
    exact = random.normal([0, -2, -3], 1.5, (4000, 3))
    targets = (random.random(exact.shape) < expit(exact)).astype(np.int32)
    targets[:100] = -1
    raw = 2 * exact + [0, 2, 3]
    column = LabelColumn("tags", ("a", "b", "c"), "labels")
    probs = expit(calibrated(column, targets, raw).of_logits(raw))
    assert np.abs(probs - expit(exact)).mean() < 0.01


def test_a_score_gets_its_units_back_and_the_least_squared_error():
    random = np.random.default_rng(0)
    raw = random.standard_normal((2000, 1))
    scores = 5000 + 300 * raw[:, 0] + 300 * random.standard_normal(2000)
    calibration = calibrated(LabelColumn("likes", (), "score"), scores, raw)
    slope, intercept = np.polyfit(raw[:, 0], scores, 1)
    assert calibration.scale + calibration.shift == pytest.approx([slope, intercept], rel=0.01)
    assert calibration.inverse.of_logits(calibration.of_logits(raw)) == pytest.approx(raw)
