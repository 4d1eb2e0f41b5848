import numpy as np
from scipy.special import expit, softmax

from beam_pipelines.core.classifier.answers import Answers, LabelColumn


def test_each_label_column_has_its_own_probabilities_and_answer():
    answers = Answers(
        [
            LabelColumn("topic", ("a", "b", "c")),
            LabelColumn("tags", ("x", "y"), "labels"),
            LabelColumn("likes", (), "score"),
        ]
    )
    logits = np.float32([[0, 2, 1, 900, 899, -7.5], [-3, -4, -1, -900, -1, 12], [0] * 6])
    probs = answers.probabilities(logits)
    expected = np.hstack([softmax(logits[:, :3], axis=1), expit(logits[:, 3:5]), logits[:, 5:]])
    np.testing.assert_allclose(probs, expected, rtol=1e-6)
    columns = answers.columns(probs, is_skipped=np.array([False, False, True]))
    assert len(columns) == len(answers.schema) == 8
    assert dict(zip(answers.schema.names[:3], (x.to_pylist() for x in columns), strict=False)) == {
        "label_topic": ["b", "c", None],
        "label_tags": ["x, y", "", None],
        "score_likes": [-7.5, 12, None],
    }


def test_weights_move_the_label_and_its_margin_but_not_the_probabilities():
    answers = Answers([LabelColumn("irony", ("no", "yes"), label_weights=(1, 3))])
    logits = np.log([[0.8, 0.2], [0.75, 0.25], [0.7, 0.3]])
    probs = answers.probabilities(logits)
    np.testing.assert_allclose(probs, np.exp(logits))
    assert answers.predicted(probs)[0][[0, 2]].tolist() == [0, 1]
    assert answers.margins(logits)[1] < 1e-9
