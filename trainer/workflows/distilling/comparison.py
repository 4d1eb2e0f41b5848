"""Scores a student alone and with its teacher, and chooses which posts it hands on."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from beam_pipelines.core.base.console import say
from beam_pipelines.core.classifier.answers import Answers
from trainer.labels.baseline import Baseline
from trainer.labels.scores import macro_f1, score_columns
from trainer.labels.splits import Split
from trainer.model_folder.pretrained import Pretrained
from trainer.prediction.classifier import ClassifierPredictor
from trainer.prediction.results import printable_line
from trainer.prediction.student import THRESHOLD_KEY
from trainer.tasks.scoring import score_logits
from trainer.training.outcome import Outcome
from trainer.workflows.evaluation import METRIC_PREFIXES, report_scores

# The student hands on the fewest posts that give it this macro F1 against the teacher's labels.
# On labelled posts, which are harder than most, the pair then keeps as much of the teacher's score.
_WANTED_F1 = 0.98
_SHARES_TRIED = np.linspace(0, 1, 101)

_POSTS_TO_TIME_THE_TEACHER = 400


class Taught(NamedTuple):
    """Normalized posts, with the teacher's logits, [texts, classes]."""

    texts: list[str]
    logits: np.ndarray


def score_student(
    student: Pretrained, teacher: Pretrained, train: Taught, held_out: Taught, split: Split
) -> Outcome:
    """Prints the scores and the speeds. The outcome's details["scores"] is the new scores.json."""
    columns, answers = student.config.label_columns, Answers(student.config.label_columns)
    fast, slow = ClassifierPredictor(student), ClassifierPredictor(teacher)
    held_out_logits = fast.logits(student.preprocessing.tokenizer.encode(held_out.texts))
    threshold = choose_threshold(answers, held_out_logits, held_out.logits)

    baseline = None
    if split.eval_sets and train.texts:
        baseline = Baseline(train.texts, columns, _labels(answers, train.logits))
        say(f"The baseline learns from the teacher's labels of {baseline.rows:,} posts.")
    alone = {}
    comparison: dict[str, dict[str, Any]] = {}
    for role, eval_set in split.eval_sets.items():
        table = eval_set.table
        texts = student.preprocessing.normalize.many(table.texts)
        own, teachers = (
            model.logits(model.pretrained.preprocessing.tokenizer.encode(texts))
            for model in (fast, slow)
        )
        baselines = {"baseline": baseline(texts)} if baseline else {}
        alone[role] = eval_set, score_logits(columns, table, own, baselines)
        is_unsure = answers.margins(own) < threshold
        of_teacher, together = (
            score_logits(columns, table, logits, {})
            for logits in (teachers, np.where(is_unsure[:, None], teachers, own))
        )
        comparison[role] = {
            "macro_f1": of_teacher.metrics["macro_f1"],
            "columns": of_teacher.columns,
            "together": {
                "macro_f1": together.metrics["macro_f1"],
                "columns": together.columns,
                "handed_on": float(is_unsure.mean()),
            },
        }

    outcome = report_scores(student, split.history, alone)
    metrics = dict(outcome.metrics)
    agreement = _report_agreement(answers, student, held_out_logits, held_out.logits, threshold)
    for role, figures in comparison.items():
        name = f"{METRIC_PREFIXES[role]}macro_f1"
        metrics[f"teacher_{name}"] = figures["macro_f1"]
        metrics[f"together_{name}"] = figures["together"]["macro_f1"]
        say(_describe_scores(role, outcome.details["scores"][role], figures))
    rates = _report_speeds(fast, slow, held_out.texts, agreement["handed_on"])
    metrics["agreement"] = agreement["agreement"]
    metrics |= {"posts_a_second": rates["student"], "teacher_posts_a_second": rates["teacher"]}

    stored = {THRESHOLD_KEY: threshold, "held_out": agreement, "posts_a_second": rates}
    scores = outcome.details["scores"] | {"teacher": stored | comparison}
    return replace(outcome, metrics=metrics, details=outcome.details | {"scores": scores})


def choose_threshold(answers: Answers, students: np.ndarray, teachers: np.ndarray) -> float:
    """Returns the lowest margin below which to hand on, given both models' logits for some posts.

    Macro F1 counts a rare class as much as a common one, so the threshold rises to keep it.
    """
    margins, wanted = answers.margins(students), _labels(answers, teachers)
    own = _labels(answers, students)
    for threshold in (0.0, *np.quantile(margins, _SHARES_TRIED[1:]).tolist()):
        scores = [
            _macro_f1(truths, np.where(margins < threshold, truths, guesses))
            for truths, guesses in zip(wanted, own, strict=True)
        ]
        if np.mean(scores) >= _WANTED_F1:
            break
    return threshold


def _labels(answers: Answers, logits: np.ndarray) -> list[np.ndarray]:
    return answers.predicted(answers.probabilities(logits))


def _macro_f1(truths: np.ndarray, guesses: np.ndarray) -> float:
    size = max(truths.max(), guesses.max()) + 1
    hits = truths[truths == guesses]
    return macro_f1(*(np.bincount(ids, minlength=size) for ids in (hits, truths, guesses)))


def _report_agreement(
    answers: Answers, student: Pretrained, own: np.ndarray, teachers: np.ndarray, threshold: float
) -> dict[str, float]:
    """Prints and returns how often the student's logits give the label that the teacher's give."""
    wanted, found = _labels(answers, teachers), _labels(answers, own)
    agrees, is_unsure = np.equal(wanted, found), answers.margins(own) < threshold
    figures = {
        "posts": len(own),
        "agreement": float(agrees.mean()),
        "handed_on": float(is_unsure.mean()),
        "agreement_together": float((agrees | is_unsure).mean()),
    }
    say(
        f"\nOn {len(own):,} held-out posts, the student has the teacher's label "
        f"{figures['agreement']:.1%} of the time."
    )
    # Agreement alone would hide a rare class that the student has lost.
    for name, column in score_columns(student.config.label_columns, wanted, found).items():
        recalls = [
            f"{label} {score['recall']:.0%} of {score['rows']:,}"
            for label, score in column["classes"].items()
            if score["rows"]
        ]
        say(printable_line(f"  By the teacher's {name}: {', '.join(recalls)}"))
    say(
        f"With --teacher it hands on the {figures['handed_on']:.0%} that it is least sure of, and "
        f"they agree {figures['agreement_together']:.1%} of the time."
    )
    return figures


def _describe_scores(role: str, own: dict[str, Any], teachers: dict[str, Any]) -> str:
    def beside_teacher(score: float) -> str:
        is_lower = score < teachers["macro_f1"]
        return f"{score:.3f}" + (f" ({score / teachers['macro_f1']:.0%} of it)" if is_lower else "")

    together = teachers["together"]
    lines = [
        f"{role.capitalize()} macro F1:",
        f"  the teacher               {teachers['macro_f1']:.3f}",
        f"  the student with it       {beside_teacher(together['macro_f1'])}, handing on "
        f"{together['handed_on']:.0%}",
        f"  the student alone         {beside_teacher(own['macro_f1'])}",
    ]
    if baselines := [x["baseline"]["macro_f1"] for x in own["columns"].values() if x["baseline"]]:
        lines.append(f"  the TF-IDF baseline       {beside_teacher(float(np.mean(baselines)))}")
    return "\n".join(lines)


def _report_speeds(
    student: ClassifierPredictor, teacher: ClassifierPredictor, texts: list[str], handed_on: float
) -> dict[str, float]:
    student.predict(texts)  # A small model's first call is mostly spent on meeting new shapes.
    fast = _posts_a_second(student, texts)
    slow = _posts_a_second(teacher, texts[:_POSTS_TO_TIME_THE_TEACHER])
    together = 1 / (1 / fast + handed_on / slow)
    gain = f"{fast / slow:.0f} times as fast" if fast > 2 * slow else "which is little gain"
    say(
        f"Posts a second here: teacher {slow:,.0f}, together {together:,.0f}, "
        f"student {fast:,.0f}, {gain}."
    )
    return {"teacher": round(slow, 1), "student": round(fast, 1), "together": round(together, 1)}


def _posts_a_second(predictor: ClassifierPredictor, texts: Sequence[str]) -> float:
    predictor.warm_up()
    began = time.perf_counter()
    predictor.predict(texts)
    return len(texts) / (time.perf_counter() - began)
