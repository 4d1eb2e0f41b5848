"""Fits a classifier's probabilities to held-out rows, and decides how its labels are chosen.

Class weights make a model overstate rare classes, and training makes it too sure. A temperature
and a bias for each class undo both. All functions here take the arrays of `LabelledTable.targets`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp

from beam_pipelines.core.classifier.answers import LabelColumn, class_ranges
from trainer.labels.targets import as_matrix, has_label
from trainer.model_folder.calibration import Calibration

# A text's weight is frequency(class) ** -exponent. The keys are --class_weights.
_WEIGHT_EXPONENTS = {"none": 0.0, "sqrt": 0.5, "balanced": 1.0}

# The standard deviations of the priors, which keep a few rows from moving a model far.
_LOG_SCALE_STD = 0.7
_FREQUENCY_STD = 0.5
_BIAS_STD = 0.3

# The label is the likeliest class, unless the class weights are worth this much macro F1.
_LEAST_GAIN = 0.01
# With fewer rows of the rarest class, that gain cannot be told. Weights this uneven are then kept.
_ROWS_TO_TELL_A_GAIN = 10
_UNEVEN_WEIGHTS = 1.5


@dataclass(frozen=True)
class TrainingLabels:
    """What one label column's training rows are like. Each array has an entry for each logit."""

    column: LabelColumn
    exponent: float
    # A class's share of the rows, a label's odds against its absence, or 1 for a score.
    frequencies: np.ndarray
    # A model learns (score - mean) / std. For the other kinds these are 0 and 1.
    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def of(cls, column: LabelColumn, targets: np.ndarray, class_weights: str) -> "TrainingLabels":
        exponent = _WEIGHT_EXPONENTS[class_weights]
        known = targets[has_label(targets)]
        if column.kind == "score":
            return cls(column, exponent, np.ones(1), float(known.mean()), float(known.std()) or 1)
        counts = np.maximum(as_matrix(column, known).sum(axis=0), 1)
        others = np.maximum(len(known) - counts, 1) if column.kind == "labels" else counts.sum()
        return cls(column, exponent, counts / others)

    @property
    def weights(self) -> np.ndarray:
        """What a text of each class weighs in the loss. A label's absence weighs 1."""
        weights = self.frequencies**-self.exponent
        if self.column.kind == "class":  # The average text weighs 1.
            weights /= weights @ self.frequencies
        return weights

    @property
    def constant_logits(self) -> np.ndarray:
        """The logits with the least weighted loss, for a model that cannot read the text."""
        return np.log(self.weights * self.frequencies)


class Calibrator:
    """Makes the calibrations of a model that was trained on labels with these `targets`."""

    def __init__(
        self, columns: Sequence[LabelColumn], targets: Sequence[np.ndarray], class_weights: str
    ) -> None:
        self._ranges = class_ranges(columns)
        self._labels = [
            TrainingLabels.of(column, of_column, class_weights)
            for column, of_column in zip(columns, targets, strict=True)
        ]

    @property
    def first(self) -> Calibration:
        """It undoes the class weights as theory has it, and gives scores their units back."""
        scale = [np.full(each.column.size, each.std) for each in self._labels]
        shift = [each.mean - np.log(each.weights) for each in self._labels]
        weights: list[list[float]] = [
            each.weights.tolist() if each.column.classes else [] for each in self._labels
        ]
        return Calibration(np.hstack(scale).tolist(), np.hstack(shift).tolist(), weights)

    def fit(self, logits: np.ndarray, targets: Sequence[np.ndarray]) -> Calibration:
        """Returns a correction for held-out `logits`, [rows, logits], that `first` has been in."""
        scales, shifts, label_weights = [], [], []
        for labels, part, of_column in zip(self._labels, self._ranges, targets, strict=True):
            rows = has_label(of_column)
            scale, shift = _fit_column(labels, logits[rows, part], of_column[rows])
            scales.append(np.full(len(shift), scale))
            shifts.append(shift)
            label_weights.append(_label_weights(labels, scale * logits[:, part] + shift))
        return Calibration(
            np.hstack(scales).tolist(), np.hstack(shifts).tolist(), label_weights, len(logits)
        )


def log_losses(column: LabelColumn, logits: np.ndarray, truths: np.ndarray) -> np.ndarray:
    """Returns each row's negative log-likelihood. `truths` are what `as_matrix` returns."""
    if column.kind == "score":
        return 0.5 * (logits - truths)[:, 0] ** 2
    if column.kind == "labels":
        return (np.logaddexp(0, logits) - truths * logits).sum(axis=1)
    return logsumexp(logits, axis=1) - (truths * logits).sum(axis=1)


def _fit_column(
    labels: TrainingLabels, logits: np.ndarray, targets: np.ndarray
) -> tuple[float, np.ndarray]:
    """Returns the likeliest scale and shifts, given the rows and the priors.

    A model that has learnt its rows by heart has less bias than its class weights imply. So one
    parameter shifts all classes by their frequencies, and even a few rows can set it.
    """
    column, log_frequencies = labels.column, np.log(labels.frequencies)
    truths = (as_matrix(column, targets) - labels.mean) / labels.std
    # The temperature is for what the text adds to the classes' frequencies.
    evidence = (logits - labels.mean) / labels.std - log_frequencies
    stds = np.array([_LOG_SCALE_STD, _FREQUENCY_STD] + [_BIAS_STD] * column.size)

    def unpack(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_scale, by_frequency, *biases = parameters
        return float(np.exp(log_scale)), (1 + by_frequency) * log_frequencies + biases

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale, shift = unpack(parameters)
        corrected = scale * evidence + shift
        errors = column.probabilities(corrected) - truths  # The gradient, for all three kinds.
        by_class = errors.sum(axis=0)
        gradient = [scale * (errors * evidence).sum(), by_class @ log_frequencies, *by_class]
        loss = log_losses(column, corrected, truths).sum() + 0.5 * ((parameters / stds) ** 2).sum()
        return loss, gradient + parameters / stds**2

    best = minimize(loss_and_gradient, np.zeros(len(stds)), jac=True, method="L-BFGS-B")
    scale, shift = unpack(best.x)
    return scale, (shift - scale * log_frequencies) * labels.std + (1 - scale) * labels.mean


def _label_weights(labels: TrainingLabels, logits: np.ndarray) -> list[float]:
    """Returns the class weights if labels that are chosen by them should score clearly better.

    A rare class is seldom the likeliest, even where it is many times likelier than usual. The rows
    are too few to show what that costs, so their calibrated probabilities stand in for the truth.
    """
    column = labels.column
    if column.kind == "score":
        return []
    if len(logits) * labels.frequencies.min() < _ROWS_TO_TELL_A_GAIN:
        lightest = 1 if column.kind == "labels" else labels.weights.min()
        return labels.weights.tolist() if labels.weights.max() > _UNEVEN_WEIGHTS * lightest else []
    probs = column.probabilities(logits)

    def expected_macro_f1(weights: np.ndarray) -> float:
        weighted = LabelColumn(column.name, column.classes, column.kind, tuple(weights))
        chosen = as_matrix(column, weighted.predicted(probs))
        hits, rows = (chosen * probs).sum(axis=0), (chosen + probs).sum(axis=0)
        return float(np.mean(2 * hits / np.maximum(rows, 1e-9)))

    gain = expected_macro_f1(labels.weights) - expected_macro_f1(np.ones(column.size))
    return labels.weights.tolist() if gain > _LEAST_GAIN else []
