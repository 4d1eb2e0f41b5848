"""What a student has kept of its teacher, and how much faster it is."""

import time
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.json_files import read_json, to_json
from trainer.labels.scores import score_columns
from trainer.labels.splits import Split
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.prediction.results import shown
from trainer.tasks.distillation import Lesson
from trainer.training.loop import Outcome
from trainer.workflows.distilling.teacher import Teacher
from trainer.workflows.evaluation import SCORES, ClassScorer, report_scores

_POSTS_TO_TIME = 160
_SECONDS_TO_TIME = 1.0


class _Pair(NamedTuple):
    student: ClassScorer
    teacher: ClassScorer


def compare(
    folder: ModelFolder,
    teacher: Teacher,
    texts: list[str],
    held_out: Lesson,
    split: Split,
    store: bool,
) -> Outcome:
    """`texts` are those of `held_out`. Both models are scored and timed as they predict."""
    earlier = read_json(folder, SCORES).get("teacher", {}) if folder.exists(SCORES) else {}
    outcome = report_scores(folder, split, store)
    student = Pretrained.from_folder(folder)
    models = _Pair(ClassScorer(student, None), ClassScorer(teacher.source, None))
    metrics = dict(outcome.metrics)
    found: dict[str, Any] = {}

    logits = models.student.classifying.vectors(held_out.ids)
    theirs, ours = (
        np.column_stack([x[:, own].argmax(axis=1) for own in student.config.class_ranges])
        for x in (held_out.logits, logits)
    )
    metrics["agreement"] = float((ours == theirs).mean())
    say(
        f"\nOn {len(texts):,} held-out posts, the student has the teacher's label "
        f"{metrics['agreement']:.1%} of the time."
    )
    columns = score_columns(student.config.label_columns, theirs, ours, None)
    for name, each in columns.items():  # Agreement alone would hide a rare class that is lost.
        classes = [(label, own) for label, own in each.classes.items() if own.rows]
        shares = (f"{label} {own.recall:.0%} of {own.rows:,}" for label, own in classes)
        say(shown(f"  By the teacher's {name}: {', '.join(shares)}"))
    found["held_out"] = {"posts": len(texts), "agreement": metrics["agreement"]}

    for role, scored in split.scored.items():
        own, columns = models.teacher(scored.table)
        prefix = "" if role == "eval" else "test_"
        metrics[f"teacher_{prefix}macro_f1"] = whole = own["macro_f1"]
        kept = metrics[f"{prefix}macro_f1"]
        share = f": it keeps about {kept / whole:.0%}" if kept < whole else ""
        say(f"{role.capitalize()} macro F1: teacher {whole:.3f}, student {kept:.3f}{share}.")
        by_column = {name: asdict(each) for name, each in columns.items()}
        found[role] = {"macro_f1": whole, "columns": by_column}

    fast, slow = (_posts_a_second(each, texts[:_POSTS_TO_TIME]) for each in models)
    gain = f"{fast / slow:.0f} times as fast" if fast > 2 * slow else "which is little gain"
    say(f"Posts a second here: teacher {slow:,.0f}, student {fast:,.0f}, {gain}.")
    metrics |= {"posts_a_second": fast, "teacher_posts_a_second": slow}
    found["posts_a_second"] = {"teacher": round(slow, 1), "student": round(fast, 1)}
    if "test" in outcome.details["scores"] and "test" in earlier:  # It holds as the student's does.
        found.setdefault("test", earlier["test"])
    scores: dict[str, Any] = outcome.details["scores"] | {"teacher": found}
    if store:
        folder.write(SCORES, to_json(scores))
    return Outcome(outcome.step, metrics, None, outcome.details | {"scores": scores})


def _posts_a_second(model: ClassScorer, texts: list[str]) -> float:
    model.classifying(texts)  # It builds the graphs.
    began, done = time.monotonic(), 0
    while not done or time.monotonic() - began < _SECONDS_TO_TIME:
        done += len(model.classifying(texts))
    return done / (time.monotonic() - began)
