"""Scores a classifier by the predictions that users get, beside its baselines."""

from collections.abc import Mapping, Sequence

import numpy as np

from beam_pipelines.core.base.console import say
from beam_pipelines.core.classifier.answers import Answers, LabelColumn
from trainer.labels.baseline import Baseline, Embed
from trainer.labels.calibration import log_losses
from trainer.labels.scores import ColumnScore, score_columns
from trainer.labels.table import LabelledTable
from trainer.labels.targets import as_matrix, has_label
from trainer.model_folder.pretrained import Pretrained
from trainer.model_folder.score_notes import MEASURES, main_measure
from trainer.prediction.classifier import ClassifierPredictor
from trainer.tasks.task import TableScore
from trainer.training.outcome import Metrics


class ClassifierScorer:
    """The baselines learn from `train`. `embed` gives the starting model's embeddings."""

    def __init__(
        self, source: Pretrained, train: LabelledTable | None, embed: Embed | None = None
    ) -> None:
        self.predictor = ClassifierPredictor(source)
        self._source = source
        self._baselines = {}
        if train is not None:
            columns = source.config.label_columns
            targets = train.targets(columns)
            self._baselines["baseline"] = tf_idf = Baseline(train.texts, columns, targets)
            if tf_idf.rows < len(train):
                say(f"The baseline learns from a sample of {tf_idf.rows:,} rows.")
            if embed:
                baseline = Baseline(train.texts, columns, targets, embed)
                self._baselines["embedding_baseline"] = baseline

    def logits(self, table: LabelledTable) -> np.ndarray:
        return self.predictor.logits(self._source.preprocessing.encode(table.texts))

    def baselines(self, table: LabelledTable) -> dict[str, list[np.ndarray]]:
        """Returns each baseline's predictions, with an array for each label column."""
        return {name: baseline(table.texts) for name, baseline in self._baselines.items()}

    def __call__(self, table: LabelledTable) -> TableScore:
        columns = self._source.config.label_columns
        return score_logits(columns, table, self.logits(table), self.baselines(table))


def score_logits(
    columns: Sequence[LabelColumn],
    table: LabelledTable,
    logits: np.ndarray,
    baselines: Mapping[str, Sequence[np.ndarray]],
) -> TableScore:
    """Scores `logits`, [rows, logits]. The loss has no class weights, and leaves scores out."""
    answers, targets = Answers(columns), table.targets(columns)
    probs = answers.probabilities(logits)
    scores = score_columns(columns, targets, answers.predicted(probs), baselines)
    losses = [
        log_losses(column, logits[:, part], as_matrix(column, truths))[has_label(truths)]
        for column, part, truths in zip(columns, answers.class_ranges, targets, strict=True)
        if column.kind != "score" and column.name in scores
    ]
    metrics = {"loss": float(np.concatenate(losses).mean())} if losses else {}
    return TableScore(metrics | mean_measures(scores, len(columns) > 1), scores, probs)


def mean_measures(scores: Mapping[str, ColumnScore], name_each: bool) -> Metrics:
    """Averages each measure over the columns that have it. `name_each` adds "measure/COLUMN"."""
    metrics = {}
    for key in MEASURES:
        if values := [score[key] for score in scores.values() if key in score]:
            metrics[key] = float(np.mean(values))
    if name_each:
        for name, score in scores.items():
            metrics[f"{main_measure(score)}/{name}"] = score[main_measure(score)]
    return metrics
