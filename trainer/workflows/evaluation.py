"""Scores a fine-tuned model's best checkpoint as it will be used, and prints and stores that."""

import os
from dataclasses import asdict
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.special import log_softmax

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.json_files import read_json, to_json
from trainer.labels.baseline import Baseline
from trainer.labels.report import describe_column, describe_mean, describe_rows
from trainer.labels.scores import ColumnScore, score_columns
from trainer.labels.splits import Split
from trainer.labels.table import NO_LABEL, Table
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.models.model import load_model
from trainer.prediction.whole_texts import Classifying
from trainer.tasks.seq2seq import Pairs
from trainer.training.data.inputs import EvalBatches
from trainer.training.devices import Devices
from trainer.training.loop import Outcome
from trainer.training.objective import Metrics
from trainer.training.step import EvalSteps

SCORES = "scores.json"

_FORMAT_VERSION = 1
_PAIR_ROWS_AT_ONCE = 4


def report_scores(folder: ModelFolder, split: Split, store: bool) -> Outcome:
    """The outcome's metrics are of the eval rows, and those that start with test_ of the test's."""
    source = Pretrained.from_folder(folder)
    scorer = (ClassScorer if source.config.label_columns else _PairScorer)(source, split.train)
    step, details = source.state.step, dict(source.state.details)
    metrics: Metrics = {}
    scores: dict[str, Any] = {"format_version": _FORMAT_VERSION, "step": step}
    if split.history:
        name, rows = os.path.basename(split.history.file), len(split.history.trained_rows)
        scores["train"] = {"file": name, "rows": rows}
    details.pop("confusion", None)
    for role, scored in split.scored.items():
        own, columns = scorer(scored.table)
        say(describe_rows(role, scored, step))
        for name, each in columns.items():  # One table is enough, and the test's matters most.
            say(describe_column(name, each, len(scored.table), role == list(split.scored)[-1]))
        if len(columns) != 1:
            say(describe_mean(own, columns))
        scores[role] = {
            "file": os.path.basename(scored.table.name),
            "rows": len(scored.table),
            "held_out": scored.is_held_out,
            "chose_checkpoint": scored.chose_checkpoint,
            **own,
            "columns": {name: asdict(each) for name, each in columns.items()},
        }
        metrics |= {name if role == "eval" else f"test_{name}": x for name, x in own.items()}
        if columns:
            details.setdefault("confusion", {name: x.confusion for name, x in columns.items()})
    if store:
        before = read_json(folder, SCORES) if folder.exists(SCORES) else {}
        if "test" in before and before["step"] == step:  # It holds until another replaces it.
            scores.setdefault("test", before["test"])
        folder.write(SCORES, to_json(scores))
    return Outcome(step, metrics, None, details | {"scores": scores})


class ClassScorer:
    def __init__(self, source: Pretrained, train: Table | None) -> None:
        model: Any = load_model(source)
        self._source, self.classifying = source, Classifying(model, source)
        self._baseline = None
        if train is None:
            return
        self._baseline = Baseline(train.texts, train.class_ids(source.config.label_columns))
        if self._baseline.rows < len(train):
            say(f"The baseline learns from a sample of {self._baseline.rows:,} rows.")

    def __call__(self, table: Table) -> tuple[Metrics, dict[str, ColumnScore]]:
        config = self._source.config
        truths = table.class_ids(config.label_columns)
        logits = self.classifying.vectors(self._source.preprocessing.encode(table.texts))
        logs = [log_softmax(logits[:, own], axis=1) for own in config.class_ranges]
        guesses = np.column_stack([each.argmax(axis=1) for each in logs])
        rival = self._baseline(table.texts) if self._baseline else None
        columns = score_columns(config.label_columns, truths, guesses, rival)

        known, rows = truths != NO_LABEL, np.arange(len(table))
        of_truth = np.column_stack([x[rows, ids] for x, ids in zip(logs, truths.T, strict=True)])
        metrics = {
            "loss": -float(of_truth[known].mean()),
            "accuracy": float((truths == guesses)[known].mean()),
            "macro_f1": float(np.mean([each.macro_f1 for each in columns.values()])),
        }
        if config.label_columns[1:]:
            metrics |= {f"macro_f1/{name}": each.macro_f1 for name, each in columns.items()}
        return metrics, columns


class _PairScorer:
    def __init__(self, source: Pretrained, train: Table | None) -> None:
        self._source, self._model = source, load_model(source)

    def __call__(self, table: Table) -> tuple[Metrics, dict[str, ColumnScore]]:
        source = self._source
        objective = Pairs(table, table, source.config, source.preprocessing, source.most_tokens)
        # Without the run's devices: in a cluster, the other workers have left by now.
        devices = Devices(tf.distribute.get_strategy())
        batches = EvalBatches(objective, devices, _PAIR_ROWS_AT_ONCE, None)
        return objective.summarize(EvalSteps(self._model, objective, devices)(batches)), {}
