import numpy as np
from scipy.special import softmax

from trainer.families.config import LabelColumn, ModelConfig
from trainer.prediction.classifier import class_probabilities, predicted_classes


def test_each_label_column_has_its_own_softmax_and_its_own_best_class():
    columns = (LabelColumn("topic", ("a", "b", "c")), LabelColumn("irony", ("no", "yes")))
    config = ModelConfig(vocab_size=10, label_columns=columns)
    logits = np.float32([[0, 2, 1, 900, 899], [-3, -4, -1, 5, 7]])
    probs = class_probabilities(logits, config)
    expected = np.hstack([softmax(logits[:, :3], axis=1), softmax(logits[:, 3:], axis=1)])
    np.testing.assert_allclose(probs, expected, rtol=1e-6)
    assert predicted_classes(probs, config).tolist() == [[1, 0], [2, 1]]
