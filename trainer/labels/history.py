"""What a run has read, kept in its folder as fingerprints: hashes, and never the texts."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from beam_pipelines.core.base.blocks import deserialize_table, serialize_table
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import fingerprints_of
from beam_pipelines.core.dedup.verdicts import near_duplicate_pairs
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError

_FILE = "training_data.npz"

_FINGERPRINT_FIELDS = ("trained", "choosing", "inherited")


@dataclass(frozen=True)
class Fingerprints:
    """One fingerprint for each text, to find copies by the pipelines' rule for test sets."""

    table: pa.Table

    @classmethod
    def of(cls, raw_texts: Sequence[str], preprocessing: Preprocessing) -> Self:
        return cls(fingerprints_of(preprocessing.settings, preprocessing.normalize.many(raw_texts)))

    @property
    def keys(self) -> np.ndarray:
        return self.table["key"].to_numpy()

    def __add__(self, other: "Fingerprints") -> "Fingerprints":
        return Fingerprints(pa.concat_tables([self.table, other.table]))

    def union(self, other: "Fingerprints") -> "Fingerprints":
        """Appends those of `other` that are not exact copies of any of these."""
        return self + other.take(np.flatnonzero(~np.isin(other.keys, self.keys)))

    def take(self, rows: np.ndarray) -> "Fingerprints":
        return Fingerprints(self.table.take(rows))

    def groups(self) -> np.ndarray:
        """Returns a number for each text, which its exact and near copies share, and theirs."""
        _, firsts, of_row = np.unique(self.keys, return_index=True, return_inverse=True)
        pairs = near_duplicate_pairs(self.table.take(firsts))
        graph = coo_array((np.ones(len(pairs[0])), pairs), shape=(len(firsts), len(firsts)))
        return connected_components(graph, directed=False)[1][of_row]

    def has_copy_in(self, others: "Fingerprints") -> np.ndarray:
        """Returns bool [texts]: whether each text is in a group with any of `others`."""
        groups, other_groups = np.split((self + others).groups(), [len(self.keys)])
        return np.isin(groups, other_groups)


@dataclass(frozen=True)
class TrainingHistory:
    """The texts that a model has seen, so that none of them is later taken for a fair test."""

    file: str  # The names of the training files, without their folders.
    digest: str
    # These index that file's labelled rows.
    trained_rows: np.ndarray
    held_rows: np.ndarray
    trained: Fingerprints
    choosing: Fingerprints  # These texts were used to choose the best checkpoint.
    inherited: Fingerprints | None = None  # The --init_checkpoint was fine-tuned on these.

    @classmethod
    def read(cls, folder: Folder) -> Self | None:
        """Returns None for a model that was converted, or made by the first release."""
        if not folder.exists(_FILE):
            return None
        try:
            stored = dict(np.load(io.BytesIO(folder.read(_FILE))))
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise UserError(f"{folder.join(_FILE)} is damaged. Restore it from a copy.") from None
        fingerprints = {
            name: Fingerprints(deserialize_table(stored[name].tobytes()))
            for name in _FINGERPRINT_FIELDS
            if name in stored
        }
        trained, held = stored["trained_rows"], stored["held_rows"]
        return cls(str(stored["name"]), str(stored["digest"]), trained, held, **fingerprints)

    def after(self, earlier: "TrainingHistory") -> Self:
        """Adds the history of the model whose weights, or answers, this run starts from."""
        seen = earlier.trained + earlier.inherited if earlier.inherited else earlier.trained
        return replace(self, choosing=self.choosing + earlier.choosing, inherited=seen)

    def with_choosing(self, fingerprints: Fingerprints) -> Self:
        """Adds more texts that have been used to choose the best checkpoint."""
        return replace(self, choosing=self.choosing.union(fingerprints))

    @property
    def files(self) -> dict[str, bytes]:
        """The file that `read` reads, by its name in the model folder."""
        arrays: dict[str, Any] = {
            "name": self.file,
            "digest": self.digest,
            "trained_rows": self.trained_rows,
            "held_rows": self.held_rows,
        }
        for name in _FINGERPRINT_FIELDS:
            if fingerprints := getattr(self, name):
                arrays[name] = np.frombuffer(serialize_table(fingerprints.table), np.uint8)
        content = io.BytesIO()
        np.savez(content, **arrays)
        return {_FILE: content.getvalue()}
