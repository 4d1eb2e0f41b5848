"""Scores a trained model as it will be used, prints the scores, and stores them in scores.json."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from beam_pipelines.core.base.console import say
from trainer.labels.history import TrainingHistory
from trainer.labels.report import describe_split
from trainer.labels.splits import EvalSet, Split
from trainer.model_folder.folder import ModelFolder, new_scores
from trainer.model_folder.pretrained import Pretrained
from trainer.tasks.task import Scorer, TableScore
from trainer.training.outcome import Metrics, Outcome

METRIC_PREFIXES = {"eval": "", "test": "test_"}


def score_model(source: Pretrained, scorer: Scorer, split: Split) -> Outcome:
    """Scores and prints each eval set. The outcome's details["scores"] is the new scores.json."""
    scored = {role: (each, scorer(each.table)) for role, each in split.eval_sets.items()}
    return report_scores(source, split.history, scored)


def report_scores(
    source: Pretrained,
    history: TrainingHistory | None,
    scored: Mapping[str, tuple[EvalSet, TableScore]],
) -> Outcome:
    """Prints the scores under "eval" and "test", and returns them as `score_model` does."""
    step = source.state.step
    metrics: Metrics = {}
    scores = new_scores(step)
    confusion = None
    if history:
        scores["train"] = {"file": history.file, "rows": len(history.trained_rows)}
    for role, (eval_set, score) in scored.items():
        scores[role] = {
            "file": eval_set.table.base_name,
            "rows": len(eval_set.table),
            "held_out": eval_set.is_held_out,
            **({"folds": eval_set.folds} if eval_set.folds else {}),
            "chose_checkpoint": eval_set.checkpoint_selection_rows,
            **score.metrics,
            "columns": score.columns,
        }
        # One table of classes is enough, and that of the test file matters most.
        is_last = role == list(scored)[-1]
        say(describe_split(role, scores[role], eval_set.table.name, step, in_full=is_last))
        metrics |= {METRIC_PREFIXES[role] + name: x for name, x in score.metrics.items()}
        matrices = {name: x["confusion"] for name, x in score.columns.items() if "confusion" in x}
        confusion = confusion or matrices or None
    details = replace(source.state.details, confusion=confusion).to_json()
    return Outcome(step, metrics, details=details | {"scores": scores})


def store_scores(folder: ModelFolder, scores: dict[str, Any]) -> None:
    """Writes scores.json. If `scores` has no test score, it gains the checkpoint's stored one."""
    stored = folder.read_scores(scores["step"])
    if "test" in stored and "test" not in scores:
        scores["test"] = stored["test"]
        if "teacher" in scores and "test" in stored.get("teacher", {}):
            scores["teacher"]["test"] = stored["teacher"]["test"]
    folder.write_scores(scores)
