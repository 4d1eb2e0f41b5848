"""What a run has read, kept in its folder as fingerprints: hashes, and never the texts."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from beam_pipelines.core.base.blocks import deserialize_table, serialize_table
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import comparable_texts, fingerprints_of
from beam_pipelines.core.dedup.fingerprint import keys_of
from beam_pipelines.core.dedup.verdicts import near_duplicate_pairs
from beam_pipelines.core.normalizers.identifiers import mask_identifiers
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained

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
        # SciPy is slow to import, and predicting does without it.
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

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
    choosing: Fingerprints  # These texts were used to choose the checkpoint and calibration.
    inherited: Fingerprints | None = None  # The --init_checkpoint was fine-tuned on these.
    folds: np.ndarray | None = None  # With --folds, each trained row's fold, from 0.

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
        name, digest, folds = str(stored["name"]), str(stored["digest"]), stored.get("folds")
        return cls(name, digest, trained, held, folds=folds, **fingerprints)

    @property
    def fold_count(self) -> int:
        """The value of --folds, or 0."""
        return 0 if self.folds is None else int(self.folds.max()) + 1

    def without_fold(self, fold: int) -> Self:
        """Returns the history of the model that learns from all the other folds."""
        rows = np.flatnonzero(self.folds != fold)
        trained_rows, trained = self.trained_rows[rows], self.trained.take(rows)
        return replace(self, trained_rows=trained_rows, trained=trained, folds=None)

    def keys_only(self) -> "TrainingHistory":
        """Returns just one hash for each text, in no telling order, for a folder that is shared."""
        parts = filter(None, (self.trained, self.choosing, self.inherited))
        keys = Fingerprints(pa.table({"key": np.unique(np.concatenate([x.keys for x in parts]))}))
        no_rows = np.zeros(0, np.int64)
        return TrainingHistory("", "", no_rows, no_rows, keys, keys.take(no_rows))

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
        if self.folds is not None:
            arrays["folds"] = self.folds
        for name in _FINGERPRINT_FIELDS:
            if fingerprints := getattr(self, name):
                arrays[name] = np.frombuffer(serialize_table(fingerprints.table), np.uint8)
        content = io.BytesIO()
        np.savez(content, **arrays)
        return {_FILE: content.getvalue()}


class SeenTexts:
    """Tells which posts a classifier has seen. Posts with the same words count as one."""

    def __init__(self, history: TrainingHistory, preprocessing: Preprocessing) -> None:
        self.fold_count = history.fold_count
        self._preprocessing = preprocessing
        keys = history.trained.keys.tolist()
        folds = [0] * len(keys) if history.folds is None else history.folds.tolist()
        self._fold_of_trained = dict(zip(keys, folds, strict=True))
        others = history.choosing + history.inherited if history.inherited else history.choosing
        self._seen_by_every_fold = set(others.keys.tolist())

    @classmethod
    def of(cls, source: Pretrained) -> Self | None:
        """Returns None for a model that keeps no such record, as a published one does not."""
        folder = ModelFolder.at(source.name)
        history = TrainingHistory.read(folder) if source.state.step else None
        return cls(history, folder.preprocessing) if history else None

    def trained_on(self, texts: Sequence[str], cross_fitted: bool = False) -> np.ndarray:
        """Returns bool [texts]: whether each trained the model, or chose its checkpoint."""
        trained = () if cross_fitted else self._fold_of_trained
        seen = [key in trained or key in self._seen_by_every_fold for key in self._keys(texts)]
        return np.array(seen, bool)

    def folds(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the fold that each text's hash picks: for a training row, its own."""
        keys = self._keys(texts)
        return np.array([self._fold_of_trained.get(key, key % self.fold_count) for key in keys])

    def _keys(self, texts: Sequence[str]) -> list[int]:
        """Returns each text's hash, or that of its masked form if the model has seen that.

        People label sheets in which handles and links are masked, as the `light` profile does.
        """
        preprocessing = self._preprocessing

        def keys_of_raw(texts: Sequence[str]) -> list[int]:
            normalized = preprocessing.normalize.many(texts)
            return keys_of(comparable_texts(preprocessing.settings, normalized)).tolist()

        keys = keys_of_raw(texts)
        if preprocessing.settings.profile == "light":
            return keys
        masked_keys = keys_of_raw(list(map(mask_identifiers, texts)))
        return [
            masked if masked in self._fold_of_trained or masked in self._seen_by_every_fold else key
            for key, masked in zip(keys, masked_keys, strict=True)
        ]
