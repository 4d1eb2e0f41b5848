"""Settles several coders' judgements of one post, and measures how well the coders agree."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np


def majority(labels: Sequence[str]) -> str:
    """Returns the label that was given most often, or "" for a tie. An empty label is no vote."""
    ranked = Counter(filter(None, labels)).most_common(2)
    is_tie = len(ranked) == 2 and ranked[0][1] == ranked[1][1]
    return "" if is_tie or not ranked else ranked[0][0]


@dataclass(frozen=True)
class Agreement:
    """How far coders agree on the posts that more than one of them has judged."""

    posts: int
    disputed: int  # The posts whose coders did not all give the same label.
    ties: int  # The disputed posts that have no majority.
    alpha: float | None  # Krippendorff's alpha. It is undefined if all the labels are the same.

    @classmethod
    def of(
        cls, posts: Iterable[Sequence[str]], settle: Callable[[Sequence[str]], str] = majority
    ) -> Self:
        """Each of `posts` holds its coders' labels. An empty label means that one skipped it.

        `settle` returns a post's label, or "" for a tie.
        """
        given = ([label for label in labels if label] for labels in posts)
        shared = [labels for labels in given if len(labels) > 1]
        return cls(
            posts=len(shared),
            disputed=sum(len(set(labels)) > 1 for labels in shared),
            ties=sum(not settle(labels) for labels in shared),
            alpha=krippendorff_alpha(shared),
        )

    def describe(self) -> str:
        ties = f", and {self.ties:,} of those are ties, which get no label" if self.ties else ""
        alpha = "undefined" if self.alpha is None else f"{self.alpha:.3f}"
        return (
            f"Of {self.posts:,} posts that were judged more than once, {self.disputed:,} are "
            f"disputed{ties}. Krippendorff's alpha is {alpha}."
        )


def krippendorff_alpha(posts: Sequence[Sequence[str]] | Sequence[Sequence[float]]) -> float | None:
    """Returns 1 - observed / expected disagreement, for posts that each have two values or more.

    Strings are compared as classes (the nominal metric), and floats as scores (the interval one).
    """
    everything = [value for values in posts for value in values]
    if len(set(everything)) < 2:
        return None
    return 1 - sum(map(_disagreement, posts)) / _disagreement(everything)


def _disagreement(values: Sequence[str | float]) -> float:
    """Returns the squared distance summed over all ordered pairs of values, divided by n - 1."""
    count = len(values)
    if isinstance(values[0], str):
        distance = float(count**2 - sum(same**2 for same in Counter(values).values()))
    else:
        distance = 2 * count**2 * float(np.var(np.array(values)))
    return distance / (count - 1)
