"""A student that answers where it is sure, and hands the other posts on to its teacher."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from beam_pipelines.errors import UserError
from trainer.exchange.opening import open_pretrained
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.prediction.classifier import ClassifierPredictor
from trainer.prediction.predictor import Predictions
from trainer.prediction.results import Result

LABELLED_BY = "labelled_by"
# Under "teacher" in a student's scores.json. A post whose margin is below it is handed on.
THRESHOLD_KEY = "hand_on_below"

_MODELS = ("student", "teacher")


class StudentWithTeacher(ClassifierPredictor):
    """Its values, [texts, classes + 1], are the probabilities and a 1 if the teacher gave them.

    Whether a post is handed on follows from its own margin alone, so never from its neighbours.
    """

    def _load(self) -> None:
        student, options = self.pretrained, self.options
        self._threshold = _stored_threshold(student)
        self._teacher = ClassifierPredictor(_open_teacher(options.teacher or "", student), options)
        if options.precision == "int8":  # It would gain nothing, and move the student's margins.
            self.options = replace(options, precision="auto")
        super()._load()
        self.runs_on = self._teacher.runs_on
        self.schema = self.schema.append(pa.field(LABELLED_BY, pa.string()))
        self.answer_keys = (*self.answer_keys, LABELLED_BY)

    def warm_up(self) -> None:
        super().warm_up()
        self._teacher.warm_up()

    def predict(self, texts: Sequence[str]) -> Predictions:
        ids = self.pretrained.preprocessing.encode(texts)
        logits = self.logits(ids)
        is_unsure = (self._answers.margins(logits) < self._threshold) & (ids.lengths > 0)
        values = np.column_stack([self._answers.probabilities(logits), is_unsure])
        predictions = self._whole_text_predictions(ids, values)
        if len(rows := np.flatnonzero(is_unsure)):
            teachers = self._teacher.predict([texts[row] for row in rows.tolist()])
            values = np.column_stack([teachers.values, is_unsure[rows]])
            predictions.put(rows, replace(teachers, values=values))
        return predictions

    def columns(self, predictions: Predictions) -> list[pa.Array]:
        by_teacher = pa.array(predictions.values[:, -1].astype(int), mask=predictions.is_skipped)
        return [*super().columns(predictions), pa.array(_MODELS).take(by_teacher)]

    def trained_on(self, texts: Sequence[str], predictions: Predictions) -> pa.Array:
        """Asks the model that labelled each text."""
        has_seen = super().trained_on(texts, predictions).to_pylist()
        rows = np.flatnonzero(predictions.values[:, -1])
        teachers = self._teacher.trained_on(
            [texts[row] for row in rows.tolist()], predictions.take(rows)
        )
        for row, answer in zip(rows, teachers.to_pylist(), strict=True):
            has_seen[row] = answer
        return pa.array(has_seen, pa.bool_())

    def _results(self, texts: Sequence[str], values: np.ndarray) -> list[Result]:
        return [
            replace(result, labelled_by=_MODELS[int(by_teacher)])
            for result, by_teacher in zip(
                super()._results(texts, values), values[:, -1], strict=True
            )
        ]

    def _blank_values(self, count: int) -> np.ndarray:
        return np.zeros((count, self.pretrained.config.num_classes + 1))


def _stored_threshold(student: Pretrained) -> float:
    if student.state.details.teacher is None:
        raise UserError(
            f"--teacher needs a --model_dir that rondine-distill wrote, and {student.name} is not "
            "one.",
            flag="teacher",
        )
    scores = ModelFolder.at(student.name).read_scores(student.state.step)
    threshold = scores.get("teacher", {}).get(THRESHOLD_KEY)
    if threshold is None:
        raise UserError(
            f"{student.name} has no threshold yet for asking its teacher. Run its rondine-distill "
            "command again, which chooses one when the training is done.",
            flag="teacher",
        )
    return threshold


def _open_teacher(name: str, student: Pretrained) -> Pretrained:
    """Opens the teacher, with the normalizer that it had in distilling: the student's."""
    teacher = open_pretrained(name)
    if teacher.config.label_columns != student.config.label_columns:
        raise UserError(
            f"--teacher={name} is not the teacher of {student.name}, which was distilled from "
            f"{student.state.details.teacher}: they label differently.",
            flag="teacher",
        )
    preprocessing = replace(student.preprocessing, tokenizer=teacher.preprocessing.tokenizer)
    return replace(teacher, preprocessing=preprocessing)
