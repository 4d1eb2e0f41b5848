"""The teacher's logits, kept in the student's folder so that none is computed twice.

A file holds hashes of the texts, and never the texts.
"""

import io
import time
import uuid
import zipfile
from collections.abc import Iterable
from typing import Any

import numpy as np

from beam_pipelines.core.files import Folder
from beam_pipelines.errors import UserError
from trainer.engine.reporting import say

FOLDER = "teacher_answers"

_FORMAT_VERSION = 1
_SECONDS_BETWEEN_SAVES = 30


class Answers:
    def __init__(self, folder: Folder, teacher: str, writes: bool) -> None:
        """`teacher` is a digest of all that decides its logits."""
        self._folder, self._teacher, self._writes = folder, teacher, writes
        self._logits: dict[int, np.ndarray] = {}
        for name in sorted(x for x in folder.names(FOLDER) if x.endswith(".npz")):
            self._read(name)

    @property
    def keys(self) -> np.ndarray:
        return np.fromiter(self._logits, np.uint64)

    def __getitem__(self, keys: np.ndarray) -> np.ndarray:
        """float32 [keys, classes]"""
        return np.array([self._logits[key] for key in keys.tolist()])

    def add(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """Takes keys with their logits, and saves them as they come."""
        unsaved: list[int] = []
        saved_at = time.monotonic()
        try:
            for keys, logits in batches:
                self._logits.update(zip(keys.tolist(), logits, strict=True))
                unsaved += keys.tolist()
                if time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
                    self._write(unsaved)
                    unsaved, saved_at = [], time.monotonic()
        finally:
            self._write(unsaved)

    def _write(self, new: list[int]) -> None:
        if new and self._writes:
            keys = np.array(new, np.uint64)
            stored: dict[str, Any] = {"format_version": _FORMAT_VERSION, "teacher": self._teacher}
            np.savez(content := io.BytesIO(), **stored, keys=keys, logits=self[keys])
            name = f"{FOLDER}/{uuid.uuid4().hex}.npz"
            self._folder.write(name, content.getvalue(), durable=True)

    def _read(self, name: str) -> None:
        try:
            stored = np.load(io.BytesIO(self._folder.read(name)))
            if stored["format_version"] > _FORMAT_VERSION:
                raise UserError(
                    f"{self._folder.join(name)} is of a later release. Upgrade Rondine."
                )
            teacher, keys, logits = str(stored["teacher"]), stored["keys"], stored["logits"]
        except (ValueError, EOFError, KeyError, zipfile.BadZipFile):
            say(f"{self._folder.join(name)} is damaged, and is passed over.")
            return
        if teacher != self._teacher:
            raise UserError(
                f"{self._folder.path} holds the answers of another teacher, or of this one before "
                "it was trained further. Name a new --model_dir."
            )
        self._logits.update(zip(keys.tolist(), logits, strict=True))
