"""The estimator and its intervals, on made-up posts whose true shares are known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import linregress

from trainer.labels import sampling
from trainer.labels.sampling import Selection
from trainer.labels.shares import Estimator, Population

POSTS = 2000
EVERYONE = np.arange(POSTS)
ONE_GROUP = np.zeros(POSTS, int)


def made_up(skill=2.0):
    """Three groups of unequal size and make-up, a class of 9%, and a model that overcounts."""
    rng = np.random.default_rng(1)
    groups = rng.choice(3, POSTS, p=[0.7, 0.2, 0.1])
    priors = np.array([[0.7, 0.22, 0.08], [0.4, 0.5, 0.1], [0.2, 0.65, 0.15]])[groups]
    labels = rng.multinomial(1, priors).astype(float)
    probs = softmax(skill * (skill * labels + rng.normal(size=labels.shape)) + [1.5, 0, 0], axis=1)
    nobody = np.zeros(POSTS, bool)
    return Population(probs, labels, nobody, nobody, EVERYONE.astype(np.uint64), groups)


GOOD, BAD = made_up(), made_up(skill=0.2)
TRUTH = GOOD.labels.mean(axis=0)


def estimator(population, *sheets, skipped=()):
    """Hides every label that the sheets lack, so that the estimator cannot use it."""
    is_labelled = np.isin(EVERYONE, np.concatenate([sheet.rows for sheet in sheets]))
    is_labelled[list(skipped)] = False
    labels = population.labels * is_labelled[:, None]
    return Estimator(replace(population, labels=labels, is_labelled=is_labelled), sheets)


def at_random(size, rng, *earlier, groups=ONE_GROUP):
    taken = [row for sheet in earlier for row in sheet.rows]
    return sampling.draw(np.delete(EVERYONE, taken), groups, size, rng)


def likeliest_rare(size, rng, *earlier):
    ranked = sampling.by_likelihood(GOOD.probs[:, 2:])
    ranked = ranked[~np.isin(ranked, [row for sheet in earlier for row in sheet.rows])]
    return sampling.pick(ranked, ONE_GROUP, size, rng)


def covers(estimate, truth):
    return (estimate.low <= truth) & (truth <= estimate.high)


DESIGNS = {
    "400 labels": (GOOD, lambda rng: [at_random(400, rng)]),
    "50 labels": (GOOD, lambda rng: [at_random(50, rng)]),
    "a bad model": (BAD, lambda rng: [at_random(50, rng)]),
    "stratified": (GOOD, lambda rng: [at_random(150, rng, groups=GOOD.groups)]),
    "two sheets": (
        GOOD,
        lambda rng: [one := at_random(240, rng, groups=GOOD.groups), at_random(60, rng, one)],
    ),
}


@pytest.mark.parametrize(
    "design", [*list(DESIGNS)[:-1], pytest.param("two sheets", marks=pytest.mark.extended)]
)
def test_intervals_cover_the_truth(design):
    population, sheets = DESIGNS[design]
    rng = np.random.default_rng(0)
    hits = [covers(estimator(population, *sheets(rng)).whole, TRUTH) for _ in range(1000)]
    assert np.mean(hits, axis=0).min() >= 0.94


@pytest.mark.extended
def test_intervals_cover_the_truth_of_each_group():
    truths = [GOOD.labels[GOOD.groups == group].mean(axis=0) for group in range(3)]
    rng = np.random.default_rng(0)
    estimates = (estimator(GOOD, at_random(300, rng)).by_group() for _ in range(1000))
    hits = [list(map(covers, groups, truths)) for groups in estimates]
    assert np.mean(hits, axis=0).min() >= 0.94


def test_a_good_model_narrows_the_intervals_and_a_bad_one_does_not_widen_them():
    sheet = at_random(400, np.random.default_rng(0))
    no_model = replace(GOOD, probs=np.zeros_like(GOOD.probs))
    good, bad, alone = (estimator(each, sheet).whole for each in (GOOD, BAD, no_model))
    assert alone.shares == pytest.approx(GOOD.labels[sheet.rows].mean(axis=0))
    assert np.all(good.high - good.low < 0.85 * (alone.high - alone.low))
    assert np.all(bad.high - bad.low < 1.02 * (alone.high - alone.low))
    assert good.shares.sum() == pytest.approx(1)


def test_two_classes_get_the_regression_estimate():
    f, y = GOOD.probs[:, 0].round(), GOOD.labels[:, 0]
    two = replace(GOOD, probs=np.column_stack([f, 1 - f]), labels=np.column_stack([y, 1 - y]))
    sheet = at_random(200, np.random.default_rng(0))
    line = linregress(f[sheet.rows], y[sheet.rows])
    assert estimator(two, sheet).whole.shares[0] == pytest.approx(
        line.intercept + line.slope * f.mean()
    )


@pytest.mark.parametrize("picked_first", [True, False])
def test_picked_posts_bias_nothing_in_either_order(picked_first):
    rng, shares = np.random.default_rng(0), []
    no_model = replace(GOOD, probs=np.zeros_like(GOOD.probs))  # A model would hide a bias.
    for _ in range(100):
        first = likeliest_rare(200, rng) if picked_first else at_random(400, rng)
        second = at_random(400, rng, first) if picked_first else likeliest_rare(200, rng, first)
        whole = estimator(no_model, second, first).whole
        assert whole.labels == 400
        shares.append(whole.shares)
    assert np.mean(shares, axis=0) == pytest.approx(TRUTH, abs=0.006)


def test_posts_that_the_model_has_learnt_are_no_sample():
    rng = np.random.default_rng(0)
    training = at_random(600, rng)
    is_trained = np.isin(EVERYONE, training.rows)
    probs = np.where(is_trained[:, None], BAD.labels, BAD.probs)
    learnt = replace(BAD, probs=probs, is_trained=is_trained)
    assert not estimator(learnt, training).draws
    for given in ([training], []):
        wholes = [
            estimator(learnt, *given, at_random(200, rng, training)).whole for _ in range(100)
        ]
        assert {whole.labels for whole in wholes} == {200}
        assert np.mean([whole.shares for whole in wholes], axis=0) == pytest.approx(TRUTH, abs=0.01)


def test_copies_of_a_training_post_take_its_label():
    is_copy = EVERYONE < 800
    labels = np.where(is_copy[:, None], [0, 0, 1], GOOD.labels)
    probs = np.where(is_copy[:, None], [0.3, 0.2, 0.5], GOOD.probs)
    viral = replace(
        GOOD, labels=labels, probs=probs, is_trained=is_copy, text_keys=~is_copy * EVERYONE
    )
    sheet = sampling.draw(EVERYONE[800:], ONE_GROUP, 200, np.random.default_rng(0))
    known = estimator(viral, sheet, Selection(np.array([5]), np.array([np.nan]))).whole
    assert covers(known, labels.mean(axis=0)).all() and (known.high - known.low).max() < 0.08
    assert covers(estimator(viral, sheet).whole, labels.mean(axis=0)).all()


def test_a_sheet_counts_once_however_it_is_copied_or_split():
    sheet = at_random(240, np.random.default_rng(0), groups=GOOD.groups)
    is_first = GOOD.groups[sheet.rows] == 0
    halves = [Selection(sheet.rows[part], sheet.chances[part]) for part in (is_first, ~is_first)]
    expected = estimator(GOOD, sheet).whole
    for sheets in ([sheet, sheet], halves, [halves[1], sheet]):
        assert np.array(estimator(GOOD, *sheets).whole[:3]) == pytest.approx(np.array(expected[:3]))


def test_rows_left_for_lack_of_time_only_make_the_sample_smaller():
    sheet = at_random(400, np.random.default_rng(0))
    half = Selection(sheet.rows[:200], sheet.chances[:200] / 2)
    stopped = estimator(GOOD, sheet, skipped=sheet.rows[200:]).whole
    assert np.array(stopped[:3]) == pytest.approx(np.array(estimator(GOOD, half).whole[:3]))


@pytest.mark.parametrize("how", ["skipped", "deleted", "drawn from a part"])
def test_a_lopsided_sample_gets_intervals_that_still_hold(how):
    rng = np.random.default_rng(0)
    sheet, skipped = at_random(600, rng), []
    is_second_class = GOOD.labels[sheet.rows, 1] == 1
    if how == "skipped":
        skipped = sheet.rows[is_second_class][::2]
    elif how == "deleted":
        sheet = Selection(sheet.rows[~is_second_class], sheet.chances[~is_second_class])
    else:
        sheet = sampling.draw(EVERYONE[GOOD.groups == 0], ONE_GROUP, 600, rng)
    lopsided = estimator(GOOD, sheet, skipped=skipped)
    assert lopsided.draws[0].is_lopsided and covers(lopsided.whole, TRUTH).all()


def test_too_few_labels_give_no_interval_and_all_labels_give_the_truth():
    rng = np.random.default_rng(0)
    smallest = estimator(GOOD, at_random(30, rng)).by_group()[2]
    assert np.isnan(smallest.low).all() and smallest.shares.sum() == pytest.approx(1)
    first = at_random(500, rng)
    census = estimator(GOOD, first, at_random(POSTS, rng, first)).whole
    assert np.array(census[:3]) == pytest.approx(np.array([TRUTH] * 3))


def test_the_advised_number_of_labels_halves_an_interval():
    rng = np.random.default_rng(0)
    before = estimator(BAD, first := at_random(200, rng)).whole
    after = estimator(BAD, first, at_random(before.labels_to_halve, rng, first)).whole
    assert (after.high - after.low)[0] / (before.high - before.low)[0] == pytest.approx(
        0.5, abs=0.06
    )


def test_each_post_is_drawn_with_the_chance_that_it_is_given():
    groups, rng = np.repeat([0, 1, 2], [2, 8, 30]), np.random.default_rng(0)
    sheets = [sampling.draw(np.arange(40), groups, 12, rng) for _ in range(2000)]
    chances = np.array([1, 5 / 8, 5 / 30])[groups]
    assert all(np.array_equal(sheet.chances, chances[sheet.rows]) for sheet in sheets)
    drawn = np.bincount(np.concatenate([sheet.rows for sheet in sheets]))
    assert drawn / 2000 == pytest.approx(chances, abs=0.04)
