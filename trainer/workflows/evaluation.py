"""Scores a trained model as it will be used, prints the scores, and stores them in scores.json."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from beam_pipelines.core.base.console import say
from beam_pipelines.core.classifier.answers import Answers
from trainer.labels.history import TrainingHistory
from trainer.labels.report import describe_split
from trainer.labels.scores import score_columns
from trainer.labels.splits import EvalSet, Split
from trainer.model_folder.folder import ModelFolder, new_scores
from trainer.model_folder.pretrained import Pretrained
from trainer.prediction.classifier import ClassifierPredictor
from trainer.prediction.results import printable_line
from trainer.tasks.scoring import ClassifierScorer
from trainer.tasks.task import Scorer, TableScore
from trainer.training.outcome import Metrics, Outcome

_METRIC_PREFIXES = {"eval": "", "test": "test_"}

_POSTS_TO_TIME = 160
_SECONDS_TO_TIME = 1.0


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
        metrics |= {_METRIC_PREFIXES[role] + name: x for name, x in score.metrics.items()}
        matrices = {name: x["confusion"] for name, x in score.columns.items() if "confusion" in x}
        confusion = confusion or matrices or None
    details = replace(source.state.details, confusion=confusion).to_json()
    return Outcome(step, metrics, details=details | {"scores": scores})


def score_student(
    student: Pretrained, teacher: Pretrained, texts: list[str], logits: np.ndarray, split: Split
) -> Outcome:
    """Scores a student, and sets it beside its teacher in agreement, macro F1 and speed.

    `texts` are normalized held-out posts, and `logits` the teacher's for them, [texts, classes].
    """
    student_scorer = ClassifierScorer(student, train=None)
    teacher_scorer = ClassifierScorer(teacher, train=None)
    outcome = score_model(student, student_scorer, split)
    metrics = dict(outcome.metrics)

    metrics["agreement"] = _report_agreement(student_scorer.predictor, texts, logits)
    comparison: dict[str, Any] = {
        "held_out": {"posts": len(texts), "agreement": metrics["agreement"]}
    }

    for role, eval_set in split.eval_sets.items():
        teacher_metrics, columns, _ = teacher_scorer(eval_set.table)
        name = f"{_METRIC_PREFIXES[role]}macro_f1"
        teacher_f1, student_f1 = teacher_metrics["macro_f1"], metrics[name]
        metrics[f"teacher_{name}"] = teacher_f1
        line = f"{role.capitalize()} macro F1: teacher {teacher_f1:.3f}, student {student_f1:.3f}"
        if student_f1 < teacher_f1:
            line += f": it keeps about {student_f1 / teacher_f1:.0%}"
        say(f"{line}.")
        comparison[role] = {"macro_f1": teacher_f1, "columns": columns}

    fast = _posts_a_second(student_scorer.predictor, texts[:_POSTS_TO_TIME])
    slow = _posts_a_second(teacher_scorer.predictor, texts[:_POSTS_TO_TIME])
    gain = f"{fast / slow:.0f} times as fast" if fast > 2 * slow else "which is little gain"
    say(f"Posts a second here: teacher {slow:,.0f}, student {fast:,.0f}, {gain}.")
    metrics |= {"posts_a_second": fast, "teacher_posts_a_second": slow}
    comparison["posts_a_second"] = {"teacher": round(slow, 1), "student": round(fast, 1)}

    scores = outcome.details["scores"] | {"teacher": comparison}
    return replace(outcome, metrics=metrics, details=outcome.details | {"scores": scores})


def store_scores(folder: ModelFolder, scores: dict[str, Any]) -> None:
    """Writes scores.json. If `scores` has no test score, it gains the checkpoint's stored one."""
    stored = folder.read_scores(scores["step"])
    if "test" in stored and "test" not in scores:
        scores["test"] = stored["test"]
        if "teacher" in scores and "test" in stored.get("teacher", {}):
            scores["teacher"]["test"] = stored["teacher"]["test"]
    folder.write_scores(scores)


def _report_agreement(student: ClassifierPredictor, texts: list[str], logits: np.ndarray) -> float:
    """Prints and returns how often the student has the label that the teacher's `logits` give."""
    config, tokenizer = student.pretrained.config, student.pretrained.preprocessing.tokenizer
    answers = Answers(config.label_columns)
    teacher_ids, student_ids = (
        answers.predicted(answers.probabilities(each))
        for each in (logits, student.logits(tokenizer.encode(texts)))
    )
    agreement = float(np.equal(student_ids, teacher_ids).mean())
    say(
        f"\nOn {len(texts):,} held-out posts, the student has the teacher's label "
        f"{agreement:.1%} of the time."
    )
    # Agreement alone would hide a rare class that the student has lost.
    for name, column in score_columns(config.label_columns, teacher_ids, student_ids, None).items():
        recalls = [
            f"{label} {score['recall']:.0%} of {score['rows']:,}"
            for label, score in column["classes"].items()
            if score["rows"]
        ]
        say(printable_line(f"  By the teacher's {name}: {', '.join(recalls)}"))
    return agreement


def _posts_a_second(predictor: ClassifierPredictor, texts: list[str]) -> float:
    predictor.predict(texts)  # The first call builds the graphs.
    began, done = time.monotonic(), 0
    while not done or time.monotonic() - began < _SECONDS_TO_TIME:
        done += len(predictor.predict(texts))
    return done / (time.monotonic() - began)
