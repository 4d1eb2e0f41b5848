"""Decides which rows are trained on and which are scored, so that no text is in both."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from trainer.families.config import LabelColumn
from trainer.labels.history import Fingerprints, TrainingHistory
from trainer.labels.table import NO_LABEL, LabelledTable
from trainer.labels.targets import has_label, strata

_HELD_OUT_SHARE = 0.1
_MOST_CELLS_NAMED = 5


@dataclass(frozen=True)
class EvalSet:
    """Rows to score a model on, none of which it was trained on."""

    table: LabelledTable
    is_held_out: bool  # True if the rows come from the training file.
    checkpoint_selection_rows: int | None  # How many of them chose the checkpoint, if known.
    folds: int = 0  # If they are scored by cross-validation, it has this many folds.


@dataclass(frozen=True)
class Split:
    train: LabelledTable | None  # It is None if a model is scored without its training file.
    eval_sets: dict[str, EvalSet]  # They are under "eval" and "test".
    history: TrainingHistory | None


@dataclass
class Splitter:
    """Splits `train`, given the `eval_files` to score on, which are under "eval" and "test".

    Exact and near copies count as the same text. What the user should be told gathers in `notes`.
    """

    train: LabelledTable | None
    eval_files: dict[str, LabelledTable]
    columns: Sequence[LabelColumn]
    preprocessing: Preprocessing
    notes: list[str] = field(default_factory=list)

    def for_new_run(self, earlier: TrainingHistory | None = None, folds: int = 0) -> Split:
        """Makes a new split. `earlier` is the history of a classifier that the run starts from."""
        history = self._new_history(folds)
        return self._split(history.after(earlier) if earlier else history)

    def for_trained(self, folder: Folder, only_scoring: bool) -> Split:
        """Restores the split of the model in `folder`. It cannot train on another table."""
        history = TrainingHistory.read(folder)
        if self.train is not None and not history:
            history = self._first_release_history()
        elif self.train is not None and history and history.digest != self.train.digest:
            mismatch = (
                f"{self.train.name} is not this run's training file: its texts or labels differ "
                f"from those of the {history.file} that {folder.path} was trained on."
            )
            if not (only_scoring and self.eval_files):
                raise UserError(f"{mismatch}\nTo train on it, name a new --model_dir.")
            self.notes.append(f"{mismatch} It is not used.")
            self.train = None
        return self._split(history)

    def with_eval_file(self, history: TrainingHistory) -> TrainingHistory:
        """Returns the history, with --eval_file's rows among those that select checkpoints."""
        if "eval" not in self.eval_files:
            return history
        return history.with_choosing(self._fingerprints(self.eval_files["eval"]))

    def _new_history(self, folds: int) -> TrainingHistory:
        """Takes the copies of rows to score on out of training, and holds rows out if need be."""
        assert self.train is not None
        train, fingerprints = self.train, self._fingerprints(self.train)
        rows = np.arange(len(train))
        for other in self.eval_files.values():
            is_copy = fingerprints.take(rows).has_copy_in(self._fingerprints(other))
            if is_copy.all():
                raise UserError(
                    f"Every row of {train.name} is also in {other.name}, so none is left to learn "
                    "from. Give other rows to score on, or no such file, to have some held out."
                )
            if is_copy.any():
                self.notes.append(
                    f"Training leaves out {is_copy.sum():,} of the rows of {train.name}, for being "
                    f"in {other.name} too, or for copying its rows."
                )
            rows = rows[~is_copy]
        self._check_every_class_is_left(train.take(rows))

        is_held_out = np.zeros(len(rows), bool)
        if "eval" in self.eval_files:
            return self._history(fingerprints, rows, rows[is_held_out])
        groups, class_ids = fingerprints.take(rows).groups(), self._strata(train.take(rows))
        if folds:
            if groups.max() < folds - 1:
                raise UserError(
                    f"{train.name} has {groups.max() + 1} different texts, too few for "
                    f"--folds={folds}."
                )
            history = self._history(fingerprints, rows, rows[is_held_out])
            return replace(history, folds=deal_into_folds(groups, class_ids, folds))
        self._note_classes_of_one_row(train)
        is_held_out = hold_out(groups, class_ids)
        if not is_held_out.any():
            raise UserError(f"{train.name} has too few texts to hold any out. Give --eval_file.")
        return self._history(fingerprints, rows[~is_held_out], rows[is_held_out])

    def _strata(self, table: LabelledTable) -> np.ndarray:
        """Returns int [rows, columns]. Labels that are free text count as one class."""
        if not self.columns:
            return np.zeros((len(table), 1), np.int32)
        return np.column_stack(list(map(strata, self.columns, table.targets(self.columns))))

    def _first_release_history(self) -> TrainingHistory:
        """Works out the split of a model that stores none. It held out the lowest text hashes."""
        assert self.train is not None
        train, is_held_out = self.train, np.zeros(len(self.train), bool)
        if "eval" not in self.eval_files:
            keys = (" ".join(text.lower().split()).encode() for text in train.texts)
            hashes = np.fromiter(map(xxhash.xxh64_intdigest, keys), np.uint64)
            distinct = np.unique(hashes)
            count = max(1, round(_HELD_OUT_SHARE * len(distinct)))
            is_held_out = np.isin(hashes, distinct[:count])
        self.notes.append(f"The model does not record its training file. Assuming {train.name}.")
        trained_rows, held_rows = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        return self._history(self._fingerprints(train), trained_rows, held_rows)

    def _history(
        self, fingerprints: Fingerprints, trained_rows: np.ndarray, held_rows: np.ndarray
    ) -> TrainingHistory:
        assert self.train is not None
        history = TrainingHistory(
            file=self.train.base_name,
            digest=self.train.digest,
            trained_rows=trained_rows,
            held_rows=held_rows,
            trained=fingerprints.take(trained_rows),
            choosing=fingerprints.take(held_rows),
        )
        return self.with_eval_file(history)

    def _split(self, history: TrainingHistory | None) -> Split:
        if history is None:
            eval_sets = {
                role: EvalSet(table, is_held_out=False, checkpoint_selection_rows=None)
                for role, table in self.eval_files.items()
            }
            return Split(None, eval_sets, None)
        train, tables = None, dict(self.eval_files)
        if self.train is not None:
            train = self.train.take(history.trained_rows)
            if len(history.held_rows):
                tables = {"eval": self.train.take(history.held_rows)} | tables
        eval_sets = {role: self._eval_set(role, table, history) for role, table in tables.items()}
        return Split(train, eval_sets, history)

    def _eval_set(self, role: str, table: LabelledTable, history: TrainingHistory) -> EvalSet:
        """Leaves out the copies of what the model was trained on, which it cannot unlearn."""
        fingerprints, trained = self._fingerprints(table), history.trained
        if history.inherited and role == "test":
            trained += history.inherited
        elif history.inherited and (known := fingerprints.has_copy_in(history.inherited).sum()):
            # They stay, since a run that learns the same table again has no other rows.
            self.notes.append(
                f"The model that this one started from was trained on {known:,} of the eval "
                "rows, or on copies of them. Only a --test_file gives a fair score."
            )
        unseen = np.flatnonzero(~fingerprints.has_copy_in(trained))
        if not len(unseen):
            raise UserError(
                f"The model has been trained on every row to score in {table.name}, or on a "
                f"copy of it. Give other rows as --{role}_file."
            )
        if len(unseen) < len(table):
            self.notes.append(
                f"{len(table) - len(unseen):,} rows of {table.name} are not scored: the model has "
                "been trained on them, or on copies of them."
            )
        return EvalSet(
            table.take(unseen),
            is_held_out=role not in self.eval_files,
            checkpoint_selection_rows=int(
                fingerprints.take(unseen).has_copy_in(history.choosing).sum()
            ),
        )

    def _check_every_class_is_left(self, train: LabelledTable) -> None:
        for column, targets in zip(self.columns, train.targets(self.columns), strict=True):
            known = targets[has_label(targets)]
            if column.kind == "score":
                absent = [] if len(known) else ["any score"]
            else:
                left = np.flatnonzero(known.any(axis=0)) if column.kind == "labels" else known
                absent = [repr(column.classes[n]) for n in np.setdiff1d(range(column.size), left)]
            if absent:
                raise UserError(
                    f"Every row of {train.name} with {column.name} {absent[0]} is also among the "
                    "rows to score on, so that cannot be learnt."
                )

    def _note_classes_of_one_row(self, train: LabelledTable) -> None:
        """Names their cells, since such a label may be a stray remark and no class."""
        for column, ids in zip(self.columns, train.targets(self.columns), strict=True):
            if column.kind != "class":
                continue
            _, first_rows, counts = np.unique(ids, return_index=True, return_counts=True)
            rows = [row for row in first_rows[counts == 1] if ids[row] != NO_LABEL]
            cells = [f"{column.classes[ids[row]]!r} ({train.location(row)})" for row in rows]
            if len(cells) > _MOST_CELLS_NAMED:
                cells[_MOST_CELLS_NAMED:] = [f"and {len(cells) - _MOST_CELLS_NAMED:,} more"]
            if cells:
                self.notes.append(
                    f"Classes of {column.name} with one row, which is learnt and not held out: "
                    f"{', '.join(cells)}."
                )

    def _fingerprints(self, table: LabelledTable) -> Fingerprints:
        return Fingerprints.of(table.texts, self.preprocessing)


def deal_into_folds(groups: np.ndarray, class_ids: np.ndarray, folds: int) -> np.ndarray:
    """Returns each row's fold. Groups of copies are sorted by class, and dealt out in turn."""
    _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    places = np.argsort(np.lexsort(class_ids[first_rows].T))
    return (places % folds)[group_of_row]


def hold_out(groups: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
    """Picks about a tenth of each class, in whole groups of copies. Returns bool [rows].

    Every class keeps a row to learn from, and gives at least one if it can. `groups` must be
    numbered in an order that says nothing about their texts. `class_ids` is [rows, columns].
    """
    # The classes of all columns are numbered in one sequence.
    offsets = np.cumsum([0, *(class_ids.max(axis=0) + 1)])
    classes = np.where(class_ids == NO_LABEL, NO_LABEL, class_ids + offsets[:-1])
    totals = np.bincount(classes[classes != NO_LABEL], minlength=offsets[-1])
    wanted = np.maximum(1, np.round(_HELD_OUT_SHARE * totals))
    order = np.argsort(groups, kind="stable")
    bounds = np.searchsorted(groups[order], np.arange(groups.max() + 2))
    is_held_out, taken = np.zeros(len(groups), bool), np.zeros_like(totals)

    def take_if_it_fits(group: int, class_id: int, room: float) -> None:
        rows = order[bounds[group] : bounds[group + 1]]
        gained = np.bincount(classes[rows][classes[rows] != NO_LABEL], minlength=len(totals))
        spares_each_class = ((taken + gained < totals) | (gained == 0)).all()
        if spares_each_class and gained[class_id] <= room and not is_held_out[rows[0]]:
            is_held_out[rows] = True
            taken[:] += gained

    for class_id in np.argsort(totals, kind="stable"):  # The rarest class has the least choice.
        candidates, sizes = np.unique(groups[(classes == class_id).any(axis=1)], return_counts=True)
        for group in candidates:
            missing = wanted[class_id] - taken[class_id]
            if missing > 0:
                # A group may overshoot if it has at most two rows of the class, or a quarter of
                # its quota.
                take_if_it_fits(group, class_id, room=max(2, wanted[class_id] // 4, missing))
        # If every group was too large, the class gives its smallest one.
        for group in candidates[np.argsort(sizes, kind="stable")]:
            if not taken[class_id]:
                take_if_it_fits(group, class_id, room=np.inf)
    return is_held_out
