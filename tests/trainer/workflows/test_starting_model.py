from dataclasses import replace

import numpy as np

from tests.trainer import toys
from trainer.exchange.opening import open_pretrained
from trainer.labels.baseline import Baseline
from trainer.labels.table import LabelledTable
from trainer.model_folder.checkpoints import Details, State
from trainer.model_folder.mean_pooling import with_mean_pooling
from trainer.prediction.classifier import ClassifierPredictor
from trainer.prediction.embedder import EmbeddingPredictor
from trainer.workflows.starting_model import with_fitted_head


def test_a_classifier_starts_as_good_as_a_linear_model_of_its_embeddings(trained):
    source = replace(open_pretrained(str(trained)), state=State(details=Details(pooling="mean")))
    embedder = EmbeddingPredictor(source)

    def embed(texts):
        return embedder.predict(texts).values

    def table_of(rows):
        labels = [(row["topic"],) for row in rows]
        return LabelledTable(("t.csv",), list(range(len(rows))), [x["text"] for x in rows], labels)

    train, test = table_of(toys.labelled(40)), table_of(toys.labelled(100, seed=1))
    columns = train.columns(["topic"])
    untrained = with_mean_pooling(source.with_labels(columns))
    predictor = ClassifierPredictor(with_fitted_head(untrained, train, embed, "balanced"))
    (truths,), guesses = test.targets(columns), predictor.predict(test.texts).values.argmax(axis=1)
    (rival,) = Baseline(train.texts, columns, train.targets(columns), embed)(test.texts)
    assert np.mean(guesses == truths) >= np.mean(rival == truths) - 0.03 > 0.8
