"""What a run has read, kept in its folder as fingerprints: hashes, and never the texts."""

import io
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from beam_pipelines.core.base.blocks import from_arrow, to_arrow
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import fingerprints_of
from beam_pipelines.core.dedup.verdicts import near_pairs
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError

FILE = "training_data.npz"

_PRINTS = ("trained", "choosing", "inherited")


@dataclass(frozen=True)
class Fingerprints:
    table: pa.Table

    @classmethod
    def of(cls, raw_texts: Sequence[str], preprocessing: Preprocessing) -> Self:
        return cls(fingerprints_of(preprocessing.settings, preprocessing.normalize.many(raw_texts)))

    @property
    def keys(self) -> np.ndarray:
        return self.table["key"].to_numpy()

    def __add__(self, other: "Fingerprints") -> "Fingerprints":
        return Fingerprints(pa.concat_tables([self.table, other.table]))

    def take(self, rows: np.ndarray) -> "Fingerprints":
        return Fingerprints(self.table.take(rows))

    def groups(self) -> np.ndarray:
        """A number for each text, which it shares with its exact and near copies, and theirs."""
        _, firsts, of_row = np.unique(self.keys, return_index=True, return_inverse=True)
        pairs = near_pairs(self.table.take(firsts))
        graph = coo_array((np.ones(len(pairs[0])), pairs), shape=(len(firsts), len(firsts)))
        return connected_components(graph, directed=False)[1][of_row]

    def has_copy_in(self, others: "Fingerprints") -> np.ndarray:
        own, theirs = np.split((self + others).groups(), [len(self.keys)])
        return np.isin(own, theirs)


@dataclass(frozen=True)
class History:
    file: str  # The training file,
    digest: str
    trained_rows: np.ndarray  # and which of its labelled rows were trained on and held out.
    held_rows: np.ndarray
    trained: Fingerprints
    choosing: Fingerprints  # Of the rows that the checkpoints were compared on.
    inherited: Fingerprints | None = None  # Of what the --init_checkpoint was fine-tuned on.

    @classmethod
    def read(cls, folder: Folder) -> Self | None:
        """None for a model that was converted, or made by the first release."""
        if not folder.exists(FILE):
            return None
        try:
            stored = dict(np.load(io.BytesIO(folder.read(FILE))))
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise UserError(f"{folder.join(FILE)} is damaged. Restore it from a copy.") from None
        prints = {x: Fingerprints(from_arrow(stored[x].tobytes())) for x in _PRINTS if x in stored}
        trained, held = stored["trained_rows"], stored["held_rows"]
        return cls(str(stored["name"]), str(stored["digest"]), trained, held, **prints)

    def after(self, earlier: "History") -> Self:
        """For a run that starts from that run's weights."""
        seen = earlier.trained + earlier.inherited if earlier.inherited else earlier.trained
        return replace(self, choosing=self.choosing + earlier.choosing, inherited=seen)

    @property
    def files(self) -> dict[str, bytes]:
        arrays: dict[str, Any] = {
            "name": os.path.basename(self.file),
            "digest": self.digest,
            "trained_rows": self.trained_rows,
            "held_rows": self.held_rows,
        }
        for role in _PRINTS:
            if each := getattr(self, role):
                arrays[role] = np.frombuffer(to_arrow(each.table), np.uint8)
        np.savez(content := io.BytesIO(), **arrays)
        return {FILE: content.getvalue()}
