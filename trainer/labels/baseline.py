"""The score to beat: character TF-IDF and logistic regression, which need no pre-training."""

from collections.abc import Sequence

import numpy as np

from trainer.labels.table import NO_LABEL

# Its matrix takes 100 bytes a character, so it learns from a sample of a larger table.
_MOST_CHARACTERS = 10_000_000
_MOST_FEATURES = 200_000


class Baseline:
    """A classifier for each label column, fitted on texts and their class ids [texts, columns]."""

    def __init__(self, texts: Sequence[str], class_ids: np.ndarray) -> None:
        # scikit-learn takes a second to import, which predicting must not pay.
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.linear_model import LogisticRegression
        from sklearn.multiclass import OneVsRestClassifier

        order = np.random.default_rng(0).permutation(len(texts))
        characters_before = np.cumsum([0, *(len(texts[row]) for row in order[:-1])])
        rows = np.sort(order[characters_before < _MOST_CHARACTERS])
        self.rows = len(rows)
        self._vectorizer = TfidfVectorizer(
            analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, max_features=_MOST_FEATURES
        )
        features = self._vectorizer.fit_transform([texts[row] for row in rows])
        self._models = []
        for ids in class_ids[rows].T:
            model = LogisticRegression(
                C=3, class_weight="balanced", solver="liblinear", random_state=0
            )
            known = ids != NO_LABEL
            self._models.append(OneVsRestClassifier(model).fit(features[known], ids[known]))

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the predicted class ids, as [texts, columns]."""
        features = self._vectorizer.transform(texts)
        return np.column_stack([model.predict(features) for model in self._models])
