"""Majorities, and agreement against the `krippendorff` package."""

import krippendorff
import numpy as np
import pytest

from trainer.labels.agreement import Agreement, krippendorff_alpha, majority


@pytest.mark.parametrize(
    ("labels", "winner"),
    [("aab", "a"), ("abcb", "b"), ("ab", ""), ("abc", ""), (["", "", "a"], "a"), ([""], "")],
)
def test_the_commonest_label_wins_and_a_tie_is_no_label(labels, winner):
    assert majority(labels) == winner


def test_disputes_and_ties_are_counted_among_posts_with_several_labels():
    found = Agreement.of(["aaa", "aab", "ab", "bb", "a", ["a", ""]])
    assert (found.posts, found.disputed, found.ties) == (4, 2, 1)
    assert "Of 4 posts" in found.describe() and "2 are disputed, and 1 of" in found.describe()
    assert Agreement.of(["aa", "aa"]).alpha is None and Agreement.of([]).alpha is None


@pytest.mark.parametrize("seed", range(5))
def test_alpha_is_that_of_the_krippendorff_package(seed):
    rng = np.random.default_rng(seed)
    shape = (2 + seed, 40)  # [coders, posts]
    values = np.where(rng.random(shape) < 0.6, rng.integers(0, 4, 40), rng.integers(0, 5, shape))
    values = np.where(rng.random(shape) < 0.3, np.nan, values)

    labels = [["" if np.isnan(value) else str(value) for value in post] for post in values.T]
    nominal = krippendorff.alpha(values, level_of_measurement="nominal")
    assert Agreement.of(labels).alpha == pytest.approx(nominal)

    scores = [post[~np.isnan(post)].tolist() for post in values.T]
    interval = krippendorff.alpha(values, level_of_measurement="interval")
    assert krippendorff_alpha([post for post in scores if post[1:]]) == pytest.approx(interval)
