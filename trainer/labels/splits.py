"""Decides which rows are learnt and which are scored, so that no text is both."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from trainer.families.config import LabelColumn
from trainer.labels.history import Fingerprints, History
from trainer.labels.table import NO_LABEL, Table

SHARE = 0.1


@dataclass(frozen=True)
class Scored:
    table: Table
    is_held_out: bool  # From the training file.
    chose_checkpoint: int | None  # How many of its rows did, if that is known.


@dataclass(frozen=True)
class Split:
    train: Table | None  # None where a model is only scored, without its training file.
    scored: dict[str, Scored]  # Under "eval" and "test".
    history: History | None


@dataclass
class Splitter:
    """`files` are the tables to score on, under "eval" and "test"."""

    table: Table | None
    files: dict[str, Table]
    columns: Sequence[LabelColumn]
    preprocessing: Preprocessing
    notes: list[str] = field(default_factory=list)

    def for_new_run(self, earlier: History | None = None) -> Split:
        """`earlier` is that of the classifier which it starts from."""
        history = self._begin()
        return self._split(history.after(earlier) if earlier else history)

    def for_trained(self, folder: Folder, only_scoring: bool) -> Split:
        history = History.read(folder)
        if self.table is not None and not history:
            history = self._reconstruct()
        elif self.table is not None and history and history.digest != self.table.digest:
            other = (
                f"{self.table.name} is not this run's training file: its texts or labels differ "
                f"from those of the {history.file} that {folder.path} was trained on."
            )
            if not (only_scoring and self.files):
                raise UserError(f"{other}\nTo train on it, name a new --model_dir.")
            self.notes.append(f"{other} It is not used.")
            self.table = None
        return self._split(history)

    def _begin(self) -> History:
        """Rows that are to be scored leave training, with their copies."""
        assert self.table is not None
        table, prints = self.table, self._fingerprints(self.table)
        rows = np.arange(len(table))
        for other in self.files.values():
            shared = prints.take(rows).has_copy_in(self._fingerprints(other))
            if shared.all():
                raise UserError(
                    f"Every row of {table.name} is also in {other.name}, so none is left to learn "
                    "from. Give other rows to score on, or no such file, to have some held out."
                )
            if shared.any():
                self.notes.append(
                    f"{shared.sum():,} rows of {table.name} are left out of training: they are "
                    f"also in {other.name}, or are copies of its rows."
                )
            rows = rows[~shared]
        self._check_classes(table.take(rows))
        held = np.zeros(len(rows), bool)
        if "eval" not in self.files:
            ids = table.take(rows).class_ids(self.columns)
            ids = ids if self.columns else np.zeros((len(rows), 1), np.int32)
            if not (held := hold_out(prints.take(rows).groups(), ids)).any():
                raise UserError(
                    f"{table.name} has too few texts to hold any out. Give --eval_file."
                )
        return self._history(prints, rows[~held], rows[held])

    def _reconstruct(self) -> History:
        """For a run that kept no history: the first release held out the lowest hashes."""
        assert self.table is not None
        table, held = self.table, np.zeros(len(self.table), bool)
        if "eval" not in self.files:
            words = (" ".join(text.lower().split()).encode() for text in table.texts)
            hashes = np.fromiter(map(xxhash.xxh64_intdigest, words), np.uint64)
            distinct = np.unique(hashes)
            held = np.isin(hashes, distinct[: max(1, round(SHARE * len(distinct)))])
        self.notes.append(f"The model does not record its training file. Assuming {table.name}.")
        return self._history(self._fingerprints(table), *map(np.flatnonzero, (~held, held)))

    def also_choosing(self, history: History) -> History:
        """For a run that goes on, perhaps with another --eval_file."""
        if "eval" not in self.files:
            return history
        prints = self._fingerprints(self.files["eval"])
        new = np.flatnonzero(~np.isin(prints.keys, history.choosing.keys))
        return replace(history, choosing=history.choosing + prints.take(new))

    def _split(self, history: History | None) -> Split:
        if history is None or self.table is None:
            return Split(None, self._scored(history), history)
        return Split(self.table.take(history.trained_rows), self._scored(history), history)

    def _scored(self, history: History | None) -> dict[str, Scored]:
        """What has been trained on cannot be unlearnt, so its copies are not scored."""
        tables = dict(self.files)
        if history and self.table is not None and len(history.held_rows):
            tables = {"eval": self.table.take(history.held_rows)} | tables
        if not history:
            return {role: Scored(table, False, None) for role, table in tables.items()}
        found = {}
        for role, table in tables.items():
            prints = self._fingerprints(table)
            trained = history.trained
            if history.inherited and role == "test":
                trained += history.inherited
            elif history.inherited and (known := prints.has_copy_in(history.inherited).sum()):
                # They stay, since a run that learns the same table again has no other rows.
                self.notes.append(
                    f"The model that this one started from was trained on {known:,} of the eval "
                    "rows, or on copies of them. Only a --test_file gives a fair score."
                )
            fresh = np.flatnonzero(~prints.has_copy_in(trained))
            if not len(fresh):
                raise UserError(
                    f"The model has been trained on every row to score in {table.name}, or on a "
                    f"copy of it. Give other rows as --{role}_file."
                )
            if seen := len(table) - len(fresh):
                self.notes.append(
                    f"{seen:,} rows of {table.name} are not scored: the model has been trained on "
                    "them, or on copies of them."
                )
            chose = int(prints.take(fresh).has_copy_in(history.choosing).sum())
            found[role] = Scored(table.take(fresh), role not in self.files, chose)
        return found

    def _history(self, prints: Fingerprints, trained: np.ndarray, held: np.ndarray) -> History:
        assert self.table is not None
        parts = trained, held, prints.take(trained), prints.take(held)
        return self.also_choosing(History(self.table.name, self.table.digest, *parts))

    def _check_classes(self, train: Table) -> None:
        for column, ids in zip(self.columns, train.class_ids(self.columns).T, strict=True):
            for number in np.setdiff1d(np.arange(len(column.classes)), ids):
                raise UserError(
                    f"Every row of {train.name} with {column.name} {column.classes[number]!r} is "
                    "also among the rows to score on, so that class cannot be learnt."
                )

    def _fingerprints(self, table: Table) -> Fingerprints:
        return Fingerprints.of(table.texts, self.preprocessing)


def hold_out(groups: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
    """bool [rows]: about a tenth of each class, in whole groups of copies.

    Every class keeps a row to learn from, and gives at least one if it can. `groups` must be
    numbered in an order that says nothing about their texts. `class_ids` is [rows, columns].
    """
    firsts = np.cumsum([0, *(class_ids.max(axis=0) + 1)])
    classes = np.where(class_ids == NO_LABEL, NO_LABEL, class_ids + firsts[:-1])
    totals = np.bincount(classes[classes != NO_LABEL], minlength=firsts[-1])
    wanted = np.maximum(1, np.round(SHARE * totals))
    order = np.argsort(groups, kind="stable")
    bounds = np.searchsorted(groups[order], np.arange(groups.max() + 2))
    held, taken = np.zeros(len(groups), bool), np.zeros_like(totals)

    def take(group: int, own: int, room: float) -> None:
        rows = order[bounds[group] : bounds[group + 1]]
        gained = np.bincount(classes[rows][classes[rows] != NO_LABEL], minlength=len(totals))
        spares_each_class = ((taken + gained < totals) | (gained == 0)).all()
        if spares_each_class and gained[own] <= room and not held[rows[0]]:
            held[rows] = True
            taken[:] += gained

    for own in np.argsort(totals, kind="stable"):  # The rarest class has the least choice.
        candidates, sizes = np.unique(groups[(classes == own).any(axis=1)], return_counts=True)
        for group in candidates:
            if taken[own] < wanted[own]:
                take(group, own, room=max(2, wanted[own] // 4, wanted[own] - taken[own]))
        for group in candidates[np.argsort(sizes, kind="stable")]:
            if not taken[own]:
                take(group, own, room=np.inf)
    return held
