"""Estimates each class's share of the posts, from a model's probabilities and a sample of labels.

This is prediction-powered inference (Angelopoulos et al., 2023), with the unequal chances of
design-based supervised learning (Egami et al., 2023). With f a post's probability of a class and y
its label, as 0 or 1:

    share = slope * (mean of f over all the posts) + (mean of y - slope * f over the sample)

The second term takes out whatever the model gets wrong, so a bad model only widens the interval.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from trainer.labels.sampling import Selection, members_of

FEWEST_LABELS = 10  # A group with fewer gets no interval.

_UPPER_QUANTILE = 0.975
_WHOLE_SHEET = 0.95  # A sheet that stands for less of the posts than this may be a part of one.
_SUSPECT_DISTANCE = 3.5  # In standard errors. Chance goes this far once in 2,000 times.
_GROUPS_COMPARED = 20


@dataclass(frozen=True)
class Population:
    """What is known of all the posts."""

    probs: np.ndarray  # float [posts, classes]. They are zeros where there is no model.
    labels: np.ndarray  # float [posts, classes]: 1 for a post's class. A tie is split.
    is_labelled: np.ndarray  # bool [posts]
    is_trained: np.ndarray  # bool [posts]: the post trained the model, or chose its checkpoint.
    text_keys: np.ndarray  # uint64 [posts]: equal for equal texts.
    groups: np.ndarray  # int [posts], from 0.
    are_exclusive: bool = True  # False if a post may have several classes, or none.

    def __len__(self) -> int:
        return len(self.probs)


class GroupShares(NamedTuple):
    """The estimate for one group. The arrays are float [classes]."""

    shares: np.ndarray
    low: np.ndarray  # The bounds of the 95% interval are NaN if there are too few labels.
    high: np.ndarray
    posts: int
    labels: int  # The labels that count as a random sample.
    labels_to_halve: int = 0  # About so many more, drawn at random, would halve the interval.


@dataclass(frozen=True)
class Draw:
    """One random sample, as arrays over all the posts."""

    weights: np.ndarray  # float: 1 / chance for its labelled posts, and 0 for all others.
    in_frame: np.ndarray  # bool: the posts that it stands for.
    is_lopsided: bool = False  # Some of it is missing, and that part is unlike the rest.

    def missing(self, rows: np.ndarray | slice) -> float:
        """Returns the fraction of its frame, within these rows, for which no label stands."""
        return max(0.0, 1 - self.weights[rows].sum() / max(1, self.in_frame[rows].sum()))


class Estimator:
    """Estimates the shares of a population from the sheets that were taken from it."""

    def __init__(self, population: Population, sheets: Sequence[Selection]) -> None:
        self.population = _with_labels_of_copies(population)
        self.draws = _find_draws(self.population, sheets)
        self._all = np.arange(len(population))

    @cached_property
    def slope(self) -> float:
        """How far the model is trusted, from 0 to 1. This value gives the least variance.

        All classes have the same one, so that their shares sum to 1. So do all groups, since a
        slope that is fitted to a group's few labels makes its interval too narrow.
        """
        rows, weights, _ = self._sample(self._all)
        probs, labels = self.population.probs[rows], self.population.labels[rows]
        probs = probs - np.average(probs, axis=0, weights=weights)
        labels = labels - np.average(labels, axis=0, weights=weights)
        variance = (weights**2 @ probs**2).sum()
        covariance = (weights**2 @ (probs * labels)).sum()
        return float(np.clip(covariance / variance, 0, 1)) if variance else 0.0

    @cached_property
    def whole(self) -> GroupShares:
        """The estimate for all the posts."""
        return self._estimate(self._all)

    def by_group(self) -> list[GroupShares]:
        return [self._estimate(rows) for rows in members_of(self.population.groups)]

    @cached_property
    def _whole_correction(self) -> np.ndarray:
        """What the labels add to the model's count of all the posts, as shares."""
        return self._total(self._all)[0] / len(self.population) - _mean(self.population.probs)

    def _estimate(self, group: np.ndarray) -> GroupShares:
        population, size = self.population, len(group)
        count = sum(int(np.count_nonzero(draw.weights[group])) for draw in self.draws)
        if population.is_labelled[group].all():
            shares = population.labels[group].mean(axis=0, dtype=np.float64)
            return GroupShares(shares, shares, shares, size, count)
        if count < FEWEST_LABELS:
            # Its own labels would say next to nothing, so it is corrected as the whole is.
            shares = _mean(population.probs[group]) + self._whole_correction
            unknown = np.full(len(shares), np.nan)
            return GroupShares(self._feasible(shares), unknown, unknown, size, count)

        total, variance, correction = self._total(group)
        _, weights, spreads = self._sample(group)
        effective = weights.sum() ** 2 / (weights**2).sum()  # This is Kish's effective sample size.
        guessed = group[population.is_trained[group] & ~population.is_labelled[group]]
        variance += _variance_by_text(population, guessed)
        shares = self._feasible(total / size)
        low, high = _interval(shares, variance / size**2, spreads.sum() / size**2, effective, count)
        # On the posts that it has learnt, a model errs at most as much as on the others.
        slack = correction * len(guessed) / size
        low, high = low + slack.clip(max=0), high + slack.clip(min=0)
        # The posts for which a lopsided sample does not stand may be of any class.
        missing = self._unknown_fraction(group)
        low, high = low * (1 - missing), high * (1 - missing) + missing
        # The variance goes with 1 / labels - 1 / posts, and must fall to a quarter.
        needed = 4 / (1 / effective + 3 / size)
        more = min(math.ceil(needed - effective), size - population.is_labelled[group].sum())
        return GroupShares(shares, low.clip(0, 1), high.clip(0, 1), size, count, int(more))

    def _total(self, group: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns a group's posts in each class, their variance, and the mean of y - f.

        Each is float [classes]. The mean is over the posts that the model has not learnt.
        """
        population, slope = self.population, self.slope
        is_trained = population.is_trained[group]
        trained, unseen = group[is_trained], group[~is_trained]
        model_total = population.probs[unseen].sum(axis=0, dtype=np.float64)

        def residuals(rows: np.ndarray) -> np.ndarray:
            return population.labels[rows] - slope * population.probs[rows].astype(np.float64)

        rows, weights, spreads = self._sample(group)
        total = slope * model_total + weights @ residuals(rows)
        for draw, say in zip(self.draws, self._says(group), strict=True):
            # A labelled post that a draw passed over counts as itself.
            known = unseen[population.is_labelled[unseen] & ~draw.in_frame[unseen]]
            total += say * residuals(known).sum(axis=0)
        deviations = residuals(rows) - np.average(residuals(rows), axis=0, weights=weights)
        variance = spreads @ deviations**2 * len(rows) / max(1, len(rows) - 1)
        correction = (total - model_total) / len(unseen)

        is_known = population.is_labelled[trained, None]
        learnt = np.where(is_known, population.labels[trained], population.probs[trained])
        return total + learnt.sum(axis=0, dtype=np.float64), variance, correction

    def _says(self, group: np.ndarray) -> np.ndarray:
        """Returns each draw's part in a group's estimate, which follows its effective size."""
        weights = [draw.weights[group] for draw in self.draws]
        sizes = np.array([each.sum() ** 2 / ((each**2).sum() or 1) for each in weights])
        return sizes / sizes.sum()

    def _sample(self, group: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the rows of a group's random labels, their weights, and their variance factors.

        A weight is the number of posts for which a label stands. Each draw's are scaled to its
        frame (Hájek's estimator), so rows that were left unlabelled at random do no harm.
        """
        population, parts = self.population, []
        for draw, say in zip(self.draws, self._says(group), strict=True):
            if not say:
                continue
            rows = group[draw.weights[group] > 0]
            is_unknown = ~population.is_trained[group] & ~population.is_labelled[group]
            frame_size = np.count_nonzero(draw.in_frame[group] | is_unknown)
            weights = draw.weights[rows] * frame_size / draw.weights[rows].sum()
            parts.append((rows, say * weights, say**2 * weights * (weights - 1).clip(min=0)))
        rows, weights, spreads = map(np.concatenate, zip(*parts, strict=True))
        return rows, weights, spreads

    def _unknown_fraction(self, group: np.ndarray) -> float:
        return sum(
            say * max(draw.missing(group), draw.missing(slice(None)))
            for draw, say in zip(self.draws, self._says(group), strict=True)
            if draw.is_lopsided
        )

    def _feasible(self, shares: np.ndarray) -> np.ndarray:
        """Mends shares that a correction has taken below 0 or above 1."""
        shares = shares.clip(0, 1)
        return shares / shares.sum() if self.population.are_exclusive else shares


def _interval(
    shares: np.ndarray, variance: np.ndarray, unit_variance: float, effective: float, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bounds of a 95% interval that also holds for a rare class and few labels.

    `unit_variance` is what the variance would be if each residual were 1, which is about 1 / n.
    """
    quantile = stdtrit(count - 2, _UPPER_QUANTILE)
    # A count moves in whole steps, so half a step is added. This is the continuity correction.
    usual = quantile * np.sqrt(variance) + unit_variance / 2
    # A small sample may show none of the model's errors. So the interval is at least as wide as
    # with half an error more in each direction, as Agresti and Min (2005) have it for pairs.
    least = quantile * np.sqrt(variance + unit_variance / effective)
    # A rare class's variance grows with its share, so the interval leans towards one half, as
    # Wilson's does.
    lean = quantile**2 * unit_variance * (0.5 - shares) / 2
    below, above = (
        np.maximum(usual + outwards.clip(max=0), least + outwards.clip(min=0))
        for outwards in (-lean, lean)
    )
    return shares - below, shares + above


def _mean(probs: np.ndarray) -> np.ndarray:
    return probs.mean(axis=0, dtype=np.float64)


def _with_labels_of_copies(population: Population) -> Population:
    """Gives each post that the model has learnt the label of another such post with its text."""
    known = np.flatnonzero(population.is_trained & population.is_labelled)
    known = known[np.argsort(population.text_keys[known])]
    unknown = population.is_trained & ~population.is_labelled
    copies = np.flatnonzero(unknown & np.isin(population.text_keys, population.text_keys[known]))
    if not len(copies):
        return population
    originals = known[np.searchsorted(population.text_keys[known], population.text_keys[copies])]
    labels, is_labelled = population.labels.copy(), population.is_labelled.copy()
    labels[copies], is_labelled[copies] = labels[originals], True
    return replace(population, labels=labels, is_labelled=is_labelled)


def _variance_by_text(population: Population, rows: np.ndarray) -> np.ndarray:
    """Returns the variance of the model's count of some posts, whose copies err together."""
    _, firsts, copies = np.unique(population.text_keys[rows], return_index=True, return_counts=True)
    probs = population.probs[rows[firsts]]
    return copies.astype(np.float64) ** 2 @ (probs * (1 - probs))


def _find_draws(population: Population, sheets: Sequence[Selection]) -> list[Draw]:
    """Works out, from the chances alone, which posts each random sheet stands for.

    The sum of 1 / chance over a sheet is the number of posts that it was drawn from. So the sheet
    with the largest sum came first, and a shortfall shows which other posts it passed over.
    """
    picks = [sheet.rows[np.isnan(sheet.chances)] for sheet in sheets]
    is_earlier = np.zeros(len(population), bool)
    draws = []
    for sheet in sorted(_random_sheets(population, sheets), key=_frame_size, reverse=True):
        is_passed, shortfall = is_earlier.copy(), len(population) - _frame_size(sheet)
        for rows in (np.flatnonzero(population.is_trained), *picks):
            if is_passed.sum() + np.count_nonzero(~is_passed[rows]) / 2 <= shortfall:
                is_passed[rows] = True
        is_earlier[sheet.rows] = True

        in_frame = ~is_passed & ~population.is_trained
        weights = np.zeros(len(population))
        weights[sheet.rows] = in_frame[sheet.rows] / sheet.chances
        draw = Draw(weights * population.is_labelled, in_frame)
        if draw.weights.any():
            is_lopsided = draw.missing(slice(None)) > 0.01 and any(
                _is_unlike_frame(population, in_frame, part)
                for part in (draw.weights, weights - draw.weights)
            )
            draws.append(replace(draw, is_lopsided=is_lopsided))
    return draws


def _frame_size(sheet: Selection) -> float:
    return float((1 / sheet.chances).sum())


def _random_sheets(population: Population, sheets: Sequence[Selection]) -> list[Selection]:
    """Returns the drawn rows of each sheet. Sheets that may be parts of one are joined again."""
    is_listed = population.is_trained.copy()
    for sheet in sheets:
        is_listed[sheet.rows] = True
    wholes: list[Selection] = []
    parts: list[Selection] = []
    for rows, chances in sheets:
        drawn = Selection(rows[~np.isnan(chances)], chances[~np.isnan(chances)])
        accounted = _frame_size(drawn) + is_listed.sum() - len(drawn.rows)
        (wholes if accounted >= _WHOLE_SHEET * len(population) else parts).append(drawn)
    if parts:
        rows, chances = map(np.concatenate, zip(*parts, strict=True))
        rows, firsts = np.unique(rows, return_index=True)
        wholes.append(Selection(rows, chances[firsts]))
    return wholes


def _is_unlike_frame(population: Population, in_frame: np.ndarray, weights: np.ndarray) -> bool:
    """True if the posts that have a weight are too unlike their frame to be a random sample."""
    rows = np.flatnonzero(weights)
    if not len(rows):
        return False
    parts = weights[rows] / weights[rows].sum()
    for trait in _traits(population):
        of_frame, mean = trait[in_frame].astype(np.float64), parts @ trait[rows]
        # For a rare trait, either variance alone is at times far too small.
        variance = max(parts**2 @ (trait[rows] - mean) ** 2, of_frame.var() * (parts**2).sum())
        if abs(mean - of_frame.mean()) > _SUSPECT_DISTANCE * math.sqrt(variance) + 1e-6:
            return True
    return False


def _traits(population: Population) -> Iterator[np.ndarray]:
    """Yields numbers [posts] that are known for every post, and that may go with its class."""
    yield from population.probs.T
    yield population.probs.max(axis=1)
    yield np.linspace(0, 1, len(population))
    for group in np.argsort(-np.bincount(population.groups))[:_GROUPS_COMPARED]:
        yield population.groups == group
