"""Goes when its last caller uses `ClassifierPredictor`."""

from typing import Any

from trainer.prediction.classifier import ClassifierPredictor


class Classifying(ClassifierPredictor):
    def __init__(self, model: Any, source: Any) -> None:
        super().__init__(source)

    vectors = ClassifierPredictor.logits
    __call__ = ClassifierPredictor.predict
