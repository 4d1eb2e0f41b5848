"""The student's first embeddings, made from the teacher's.

A sample of posts holds few of a language's words. These carry over what is known of the others.
"""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import csr_array
from sklearn.linear_model import Ridge

from trainer.model_folder.weights import TOKEN_TABLE
from trainer.tasks.distillation import Lesson

_ROWS_TO_FIT_ON = 50_000
_SPREAD = 0.3  # Wide, so that training moves the words it sees little from those it does not.
_STRESS_ON_THE_TASK = 2


def token_table(names: Iterable[str]) -> str:
    return next(name for name in names if name.endswith(TOKEN_TABLE))


def first_embeddings(table: np.ndarray, lesson: Lesson, width: int) -> np.ndarray:
    """The teacher's `table` as [vocabulary, width]: along its principal axes, and along those that
    best predict the teacher's logits, most of which the principal ones would lose."""
    meanings = table - table.mean(axis=0)
    meanings /= np.linalg.norm(meanings, axis=1, keepdims=True) + 1e-9
    ids, logits = lesson.take(np.arange(min(len(lesson.ids), _ROWS_TO_FIT_ON)))
    shares = np.repeat(np.maximum(ids.lengths, 1) ** -0.5, ids.lengths).astype(np.float32)
    posts = csr_array((shares, (ids.owners, ids.values)), (len(ids), len(table))) @ meanings
    leanings = meanings @ Ridge().fit(posts, logits).coef_.T  # [vocabulary, classes]
    leanings = _narrowed(leanings, min(logits.shape[1], max(width // 4, 1)))
    meanings = _narrowed(meanings, width - leanings.shape[1])
    return (_SPREAD * np.hstack([meanings, _STRESS_ON_THE_TASK * leanings])).astype(np.float32)


def _narrowed(vectors: np.ndarray, width: int) -> np.ndarray:
    """Along their principal axes, with zeros if they have too few, and with a spread of 1."""
    sample = vectors[:: len(vectors) // _ROWS_TO_FIT_ON + 1]
    axes = np.linalg.eigh(sample.T @ sample).eigenvectors[:, ::-1][:, :width]
    narrow = np.pad(vectors @ axes, [(0, 0), (0, width - axes.shape[1])])
    return narrow / (narrow.std() or 1)
