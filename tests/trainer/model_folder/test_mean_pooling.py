from dataclasses import replace

import numpy as np

from beam_pipelines.core.preprocessing import Preprocessing
from tests.trainer import toy_families, toys
from trainer.model_folder.checkpoints import Details, State
from trainer.model_folder.mean_pooling import with_mean_pooling
from trainer.model_folder.pretrained import Pretrained
from trainer.prediction.embedder import EmbeddingPredictor


def pooled_by(source, pooling):
    return replace(source, state=State(details=Details(pooling=pooling)))


def test_the_first_token_gets_the_models_own_embedding():
    model = toy_families.random_model("bert", len(toys.PIECES), (), layers=1, context=64)
    source = Pretrained("model", model.config, Preprocessing.plain(toys.TOKENIZER), model.arrays)
    assert with_mean_pooling(source) is source
    source, texts = pooled_by(source, "mean"), toys.posts(8)
    means = EmbeddingPredictor(source).predict(texts).values
    firsts = EmbeddingPredictor(pooled_by(with_mean_pooling(source), "cls")).predict(texts).values
    assert min(np.corrcoef(a, b)[0, 1] for a, b in zip(means, firsts, strict=True)) > 0.999
