"""The scores to beat: linear models on character TF-IDF, and on a model's embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from beam_pipelines.core.base.console import with_progress
from beam_pipelines.core.classifier.answers import LabelColumn
from trainer.labels.targets import as_matrix, has_label

# TF-IDF's matrix takes 100 bytes a character, so it learns from a sample of a larger table.
_MOST_CHARACTERS = 10_000_000
_MOST_CHARACTERS_IN_ALL_FITS = 100_000_000  # Each class or label takes a fit of its own.
_MOST_FEATURES = 200_000
_MOST_CLASSES_TO_FIT = 50  # With more, a text gets the class whose mean is nearest.
_INVERSE_PENALTY = 3
_SURE_LOGIT = 5.0  # It is for a class that all the rows have, or none.

Embed: TypeAlias = Callable[[Sequence[str]], np.ndarray]  # It returns [texts, width].
_Predict: TypeAlias = Callable[[Any], np.ndarray]  # It takes features, [texts, features].


class Baseline:
    """A linear model for each label column, on TF-IDF or on what `embed` makes of the texts."""

    def __init__(
        self,
        texts: Sequence[str],
        columns: Sequence[LabelColumn],
        targets: Sequence[np.ndarray],
        embed: Embed | None = None,
    ) -> None:
        # scikit-learn takes a second to import, which predicting must not pay.
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.preprocessing import StandardScaler, normalize

        fits = sum(1 if _has_many_classes(column) else column.size for column in columns)
        budget = min(_MOST_CHARACTERS, _MOST_CHARACTERS_IN_ALL_FITS // fits)
        order = np.random.default_rng(0).permutation(len(texts))
        characters_before = np.cumsum([0, *(len(texts[row]) for row in order[:-1])])
        rows = np.sort(order[characters_before < budget])
        self.rows = len(rows)
        sample = [texts[row] for row in rows]
        if embed:  # Some models give all texts nearly one embedding, until its mean is taken off.
            scaler = StandardScaler().fit(embed(sample))
            self._features = lambda texts: normalize(scaler.transform(embed(texts)))
            features = self._features(sample)
        else:
            vectorizer = TfidfVectorizer(
                analyzer="char_wb",
                ngram_range=(2, 5),
                sublinear_tf=True,
                max_features=_MOST_FEATURES,
            )
            features, self._features = vectorizer.fit_transform(sample), vectorizer.transform
        self._models = []
        for column, of_column in zip(columns, targets, strict=True):
            known = has_label(of_column[rows])
            self._models.append(_fit(column, features[known], of_column[rows][known]))

    def __call__(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the predictions for each column, in the form of its targets."""
        features = self._features(texts)
        return [predict(features) for predict in self._models]


def _has_many_classes(column: LabelColumn) -> bool:
    return column.kind == "class" and column.size > _MOST_CLASSES_TO_FIT


def linear_probe(
    column: LabelColumn, features: Any, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fits the logits of balanced classes, or a score. Returns [features, logits] and [logits]."""
    from sklearn.linear_model import Ridge

    if not len(targets):  # The sample, or the fold, has no label in this column.
        return np.zeros((features.shape[1], column.size)), np.zeros(column.size)
    if column.kind == "score":
        model = Ridge().fit(features, targets)
        return model.coef_.reshape(-1, 1), np.array([model.intercept_])
    each_class = with_progress(as_matrix(column, targets).T, lambda _: 1, column.size, "classes")
    fitted = [_logistic_regression(features, has_it) for has_it in each_class]
    weights, biases = zip(*fitted, strict=True)
    return np.column_stack(weights), np.array(biases)


def _fit(column: LabelColumn, features: Any, targets: np.ndarray) -> _Predict:
    from sklearn.preprocessing import normalize

    if _has_many_classes(column) and len(targets):
        means = normalize(csr_array(as_matrix(column, targets).T) @ features)
        return lambda new: np.asarray((new @ means.T).argmax(axis=1)).ravel()
    kernel, bias = linear_probe(column, features, targets)
    unweighted = replace(column, label_weights=())
    return lambda new: unweighted.predicted(column.probabilities(new @ kernel + bias))


def _logistic_regression(features: Any, truths: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the weights and the bias that tell one class from the rest."""
    from sklearn.linear_model import LogisticRegression

    if truths.min() == truths.max():
        return np.zeros(features.shape[1]), _SURE_LOGIT if truths[0] else -_SURE_LOGIT
    model = LogisticRegression(
        C=_INVERSE_PENALTY, class_weight="balanced", solver="liblinear", random_state=0
    )
    model.fit(features, truths)
    return model.coef_[0], model.intercept_[0]
