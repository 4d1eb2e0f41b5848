"""The student's first embeddings, made from the teacher's.

A sample of posts holds few of a language's words. These say what the teacher knows of the others.
"""

from collections.abc import Iterable

import numpy as np

_PIECES_TO_FIT_ON = 50_000
SCALE = 0.05
SHARE = 1.0


def token_table(names: Iterable[str]) -> str:
    return next(name for name in names if name.endswith("tokens.table"))


def first_embeddings(
    table: np.ndarray, pieces: np.ndarray, logits: np.ndarray, width: int
) -> np.ndarray:
    """The teacher's `table`, and its `logits` for some `pieces` alone, as [vocabulary, width]."""
    meanings = table - table.mean(axis=0)
    meanings /= np.linalg.norm(meanings, axis=1, keepdims=True) + 1e-9
    verdicts = np.zeros((len(table), 0), np.float32)
    if len(pieces):
        own = _narrowed(logits - np.median(logits, axis=0), min(logits.shape[1], width // 4))
        verdicts = np.zeros((len(table), own.shape[1]), np.float32)
        verdicts[pieces] = own / own.std() * SHARE
    meanings = _narrowed(meanings, width - verdicts.shape[1])
    return (SCALE * np.hstack([meanings / meanings.std(), verdicts])).astype(np.float32)


def _narrowed(vectors: np.ndarray, width: int) -> np.ndarray:
    """Along their principal axes, and with zeros if they have too few."""
    sample = vectors[:: len(vectors) // _PIECES_TO_FIT_ON + 1]
    axes = np.linalg.eigh(sample.T @ sample).eigenvectors[:, ::-1][:, :width]
    return np.pad(vectors @ axes, [(0, 0), (0, width - axes.shape[1])])
