"""Calibrates a trained classifier: on its eval rows, or on what its folds' models make of all."""

from dataclasses import replace

import numpy as np

from trainer.labels.baseline import Embed
from trainer.labels.calibration import Calibrator
from trainer.labels.table import LabelledTable
from trainer.model_folder.calibration import Calibration
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.tasks.scoring import ClassifierScorer, score_logits
from trainer.tasks.task import TableScore


def calibrate(folder: ModelFolder, calibrator: Calibrator, held_out: LabelledTable) -> None:
    """Fits the folder's calibration, unless it has a fitted one, or began without any."""
    stored = Calibration.read(folder)
    if stored and not stored.rows:
        source = Pretrained.from_folder(folder)
        logits = ClassifierScorer(source, train=None).logits(held_out)
        targets = held_out.targets(source.config.label_columns)
        stored.then(calibrator.fit(logits, targets)).write(folder)


def cross_validate(
    folder: ModelFolder,
    table: LabelledTable,
    folds: np.ndarray,
    class_weights: str,
    embed: Embed | None,
    may_write: bool,
) -> TableScore:
    """Scores each row by its own fold's model, and calibrates all the models from those logits.

    A fold's calibration is fitted on the other folds, so that nothing of its model has seen its own
    rows. The model that learnt from every row gets the calibration of all the folds.
    """
    columns = folder.config.label_columns
    targets = table.targets(columns)
    calibrator = Calibrator(columns, targets, class_weights)
    logits = np.zeros((len(table), folder.config.num_classes))
    baselines: dict[str, list[np.ndarray]] = {}
    firsts = []
    for fold in range(folds.max() + 1):
        rows, train = np.flatnonzero(folds == fold), table.take(np.flatnonzero(folds != fold))
        firsts.append(Calibrator(columns, train.targets(columns), class_weights).first)
        source = Pretrained.from_folder(folder.fold(fold), firsts[fold])
        scorer, held_out = ClassifierScorer(source, train, embed), table.take(rows)
        logits[rows] = scorer.logits(held_out)
        for name, predictions in scorer.baselines(held_out).items():
            of_all_rows = baselines.setdefault(name, list(map(np.empty_like, targets)))
            for of_column, predicted in zip(of_all_rows, predictions, strict=True):
                of_column[rows] = predicted

    pooled, calibrated = calibrator.fit(logits, targets), np.empty_like(logits)
    for fold, first in enumerate(firsts):
        others = folds != fold
        fitted = calibrator.fit(logits[others], [of_column[others] for of_column in targets])
        calibrated[~others] = fitted.of_logits(logits[~others])
        if may_write:  # All the models choose their labels by one rule.
            first.then(replace(fitted, label_weights=pooled.label_weights)).write(folder.fold(fold))
    if may_write:
        calibrator.first.then(pooled).write(folder)
    return score_logits(pooled.of_columns(columns), table, calibrated, baselines)
