"""The correction of a classifier's logits, which its folder keeps beside the checkpoints.

A checkpoint holds the weights as training left them, so that a run can resume. Whatever else reads
the model gets the correction folded into the head's last layer, and so does an export.
"""

from dataclasses import dataclass, replace
from typing import Self

import msgspec
import numpy as np

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.json_files import to_json
from beam_pipelines.errors import UserError
from trainer.families.config import LabelColumn
from trainer.families.weights import Arrays, has_column_per_class

CALIBRATION = "calibration.json"


@dataclass(frozen=True)
class Calibration:
    """Each logit becomes `scale * logit + shift`."""

    scale: list[float]
    shift: list[float]
    label_weights: list[list[float]]  # The `LabelColumn.label_weights` of each label column.
    rows: int = 0  # It was fitted on this many held-out rows, or on none while the run is going.

    @classmethod
    def read(cls, folder: Folder) -> Self | None:
        """Returns None for a model that was not fine-tuned here, or by an earlier release."""
        if not folder.exists(CALIBRATION):
            return None
        try:
            return msgspec.json.decode(folder.read(CALIBRATION), type=cls)
        except msgspec.DecodeError:
            raise UserError(
                f"{folder.join(CALIBRATION)} is damaged. Restore it from a copy."
            ) from None

    def write(self, folder: Folder) -> None:
        folder.write(CALIBRATION, self.content, durable=True)

    @property
    def content(self) -> bytes:
        return to_json(self)

    @property
    def inverse(self) -> "Calibration":
        scale = np.reciprocal(self.scale)
        return replace(self, scale=scale.tolist(), shift=(-scale * self.shift).tolist())

    def then(self, other: "Calibration") -> "Calibration":
        """Returns the one correction that makes this one and then the other."""
        scale = np.multiply(self.scale, other.scale)
        shift = other.of_logits(np.array(self.shift))
        return replace(other, scale=scale.tolist(), shift=shift.tolist())

    def of_logits(self, logits: np.ndarray) -> np.ndarray:
        return logits * self.scale + self.shift

    def of_columns(self, columns: tuple[LabelColumn, ...]) -> tuple[LabelColumn, ...]:
        """Returns the label columns with the weights by which their labels are chosen."""
        return tuple(
            replace(column, label_weights=tuple(weights))
            for column, weights in zip(columns, self.label_weights, strict=True)
        )

    def of_weights(self, arrays: Arrays) -> Arrays:
        """Returns a classifier's weights, changed so that they give the corrected logits."""
        arrays = dict(arrays)
        for name in filter(has_column_per_class, arrays):
            shift = self.shift if name.endswith("bias") else 0
            arrays[name] = (arrays[name] * np.array(self.scale) + shift).astype(np.float32)
        return arrays
