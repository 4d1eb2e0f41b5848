"""Labels each post with the model of one fold, so that no training row meets its own model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from beam_pipelines.errors import UserError
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.prediction.classifier import ClassifierPredictor
from trainer.prediction.predictor import Predictions


class CrossFittedPredictor(ClassifierPredictor):
    """Holds a predictor for each fold of a classifier that was trained with --folds."""

    def _load(self) -> None:
        source, seen = self.pretrained, self._seen_texts
        if not (seen and seen.fold_count):
            raise UserError(
                f"--cross_fitted needs the folder of a classifier that was trained with --folds, "
                f"and {source.name} is not one.",
                flag="cross_fitted",
            )
        folders = list(map(ModelFolder.at(source.name).fold, range(seen.fold_count)))
        if not all(map(ModelFolder.is_calibrated, folders)):
            raise UserError(
                f"Some folds of {source.name} are unfinished or missing. Run its rondine-finetune "
                "command again.",
                flag="cross_fitted",
            )
        self._folds = [
            ClassifierPredictor(
                replace(Pretrained.from_folder(folder), preprocessing=source.preprocessing),
                self.options,
            )
            for folder in folders
        ]
        self._describe_answers()
        self.runs_on = self._folds[0].runs_on

    def warm_up(self) -> None:
        for predictor in self._folds:
            predictor.warm_up()

    def predict(self, texts: Sequence[str]) -> Predictions:
        assert self._seen_texts
        folds, predictions = self._seen_texts.folds(texts), self.blank_predictions(len(texts))
        for fold in set(folds.tolist()):
            rows = np.flatnonzero(folds == fold).tolist()
            predictions.put(rows, self._folds[fold].predict([texts[row] for row in rows]))
        return predictions
