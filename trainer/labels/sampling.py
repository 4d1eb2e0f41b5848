"""Chooses the posts of a sheet: at random, or by what a classifier says of them."""

from typing import NamedTuple

import numpy as np


class Selection(NamedTuple):
    """The posts of one sheet."""

    rows: np.ndarray  # int [posts]: their places among all the posts.
    chances: np.ndarray  # float [posts]: the probability of being drawn, or NaN for a picked post.


def draw(
    candidates: np.ndarray, groups: np.ndarray, size: int, rng: np.random.Generator
) -> Selection:
    """Draws from the candidate rows without replacement, evenly over their groups.

    `groups` is int [all posts]. The rows come shuffled, so that the first part of a sheet is a
    random sample too.
    """
    rows, fractions = _first_of_each_group(rng.permutation(candidates), groups, size)
    order = rng.permutation(len(rows))
    return Selection(rows[order], fractions[order])


def pick(ranked: np.ndarray, groups: np.ndarray, size: int, rng: np.random.Generator) -> Selection:
    """Takes the first of the ranked rows, evenly over their groups, and shuffles them."""
    rows, _ = _first_of_each_group(ranked, groups, size)
    return Selection(rng.permutation(rows), np.full(len(rows), np.nan))


def by_doubt(probs: np.ndarray, are_exclusive: bool) -> np.ndarray:
    """Returns the order of `probs` [posts, classes] that has the closest decision first."""
    if not are_exclusive:
        return np.argsort(np.abs(probs - 0.5).min(axis=1), kind="stable")
    second, first = np.sort(probs, axis=1)[:, -2:].T
    return np.argsort(first - second, kind="stable")


def rare_classes(probs: np.ndarray) -> np.ndarray:
    """Returns the classes with under half of the average share, or else the rarest one."""
    shares = probs.mean(axis=0, dtype=np.float64)
    return np.flatnonzero((shares < shares.mean() / 2) | (shares == shares.min()))


def by_likelihood(probs: np.ndarray) -> np.ndarray:
    """Returns the order of `probs` [posts, classes] that has each class's likeliest in turn."""
    ranks = np.argsort(np.argsort(-probs, axis=0, kind="stable"), axis=0)
    return np.argsort(ranks.min(axis=1), kind="stable")


def members_of(groups: np.ndarray) -> list[np.ndarray]:
    """Returns, for each group from 0, the places in `groups` that hold it, in order."""
    return np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])


def _first_of_each_group(
    rows: np.ndarray, groups: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `size` rows, and for each the fraction of its group that was taken.

    A group that is too small for an equal part gives all its rows, and the others make up for it.
    """
    members = sorted(filter(len, members_of(groups[rows])), key=len)
    taken, fractions = [], []
    for index, places in enumerate(members):
        count = min(len(places), size // (len(members) - index))
        size -= count
        taken.append(rows[places[:count]])
        fractions.append(np.full(count, count / len(places)))
    return np.concatenate(taken), np.concatenate(fractions)
