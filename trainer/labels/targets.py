"""Helpers for one label column's truths or predictions, whichever its kind.

They are class ids [rows], 0 and 1 for each of several labels [rows, labels], or scores [rows].
"""

import numpy as np

from beam_pipelines.core.classifier.answers import LabelColumn
from trainer.labels.table import NO_LABEL

_SCORE_STRATA = 5


def has_label(targets: np.ndarray) -> np.ndarray:
    """Returns bool [rows], which is false where the cell was empty."""
    if targets.dtype.kind == "f":
        return ~np.isnan(targets)
    return (targets if targets.ndim == 1 else targets[:, 0]) != NO_LABEL


def as_matrix(column: LabelColumn, targets: np.ndarray) -> np.ndarray:
    """Returns [rows, logits], with class ids as one-hot rows."""
    if column.kind == "class":
        return (targets[:, None] == np.arange(column.size)).astype(np.int8)
    return targets.reshape(len(targets), column.size)


def strata(column: LabelColumn, targets: np.ndarray) -> np.ndarray:
    """Numbers the groups of rows that a split should divide evenly. Returns int [rows].

    A row's group is its class, the rarest of its labels, or the fifth of the scores that it is in.
    """
    if column.kind == "class":
        return targets
    known = has_label(targets)
    if column.kind == "score":
        bounds = np.quantile(targets[known], np.arange(1, _SCORE_STRATA) / _SCORE_STRATA)
        groups = np.searchsorted(bounds, targets)
    else:
        counts = np.where(targets == 1, targets[known].sum(axis=0), np.inf)
        groups = np.where(targets.any(axis=1), counts.argmin(axis=1), column.size)
    return np.where(known, groups, NO_LABEL)
