"""First embeddings, in which tokens that stand among the same neighbours already lie close.

Counting finds in seconds what a short run from random embeddings spends most of its steps on.
"""

import math

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from beam_pipelines.core.records.schema import SpecialIds

WIDEST = 256  # Wider models are trained for long, and were not tried.

# Against 0.02 for random ones. At 0.1 a model of width 256 learns little.
_SPREAD = 0.05
_NOISE = 0.25  # Of the random table, so that tokens with the same neighbours still differ.


def first_embeddings(rows: np.ndarray, special: SpecialIds, random_table: np.ndarray) -> np.ndarray:
    """From clean `rows` of ids, [vocabulary, width]. A token that they lack stays random."""
    width = random_table.shape[1]
    before, after = rows[:, :-1].ravel(), rows[:, 1:].ravel()
    inside = (after != special.padding) & (after != special.start)
    seen, pairs = np.unique(np.stack([before[inside], after[inside]]), return_inverse=True)
    followers = sparse.csr_array((np.ones(inside.sum()), pairs.reshape(2, -1)), [len(seen)] * 2)
    counts = sparse.hstack([followers, followers.T]).tocoo()  # [seen, right and left neighbours]

    # Roots of each token's shares, with a little more stress on the rarer neighbours.
    uses, popularity = counts.sum(axis=1), counts.sum(axis=0) / counts.sum()
    counts.data = np.sqrt(counts.data / (uses[counts.row] + 2))
    counts.data /= (popularity[counts.col] + 1e-4) ** 0.125
    axes, weights, _ = randomized_svd(counts.tocsr(), width, n_iter=1, random_state=0)
    vectors = axes * np.sqrt(weights)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6
    vectors -= vectors.mean(axis=0)
    # Turned, or the first few units, which also hold the positions, would take most of it.
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((width, width))).Q
    vectors = vectors @ turn[: len(weights)]

    table = random_table.copy()
    table[seen] = vectors * (_SPREAD / (vectors.std() or math.inf)) + _NOISE * table[seen]
    return table
