"""Reads tables of labelled texts, and numbers their labels."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Self

import numpy as np
import orjson
import xxhash

from beam_pipelines.core.classifier.answers import LabelColumn
from beam_pipelines.core.reading.open_table import Table, open_table
from beam_pipelines.core.reading.posts import NO_SUCH_COLUMN, Fields, ReadSettings
from beam_pipelines.errors import UserError
from trainer.labels.classes import canonical_form, clean_label, find_column, split_labels
from trainer.labels.posts import read_labelled_posts

NO_LABEL = -1  # The class id of an empty cell.

_BETWEEN_PATHS = " + "


@dataclass(frozen=True)
class LabelledTable:
    """The posts of a table that have a text and at least one label, in memory."""

    paths: tuple[str, ...]  # What its flag named, as the user typed it.
    positions: list[int]
    texts: list[str]
    # [texts][columns]. An empty label is unknown, and several are joined by `join_labels`.
    labels: list[tuple[str, ...]]
    notes: tuple[str, ...] = ()  # What the user should be told about the reading.
    files: list[str] | None = None  # Each row's file, if the table has several.
    ids: list[str] = field(default_factory=list)
    names: tuple[str, ...] = ()  # The label columns' names.

    @classmethod
    def read(
        cls,
        paths: Sequence[str],
        table: Table,
        columns: Sequence[str] = (),
        as_text: bool = False,
        known: Sequence[LabelColumn] = (),
    ) -> Self:
        """Reads the label `columns`, or finds them. They must be of the kinds of the `known` ones.

        With `as_text`, each row stays and keeps its label's spelling, for a model to write it.
        """
        found = read_labelled_posts(_BETWEEN_PATHS.join(paths), table, columns, known, as_text)
        return cls(
            tuple(paths),
            positions=[row.position for row in found.rows],
            texts=[row.text for row in found.rows],
            labels=found.labels,
            notes=tuple(found.notes),
            files=[row.file for row in found.rows] if len(table.files) > 1 else None,
            ids=[row.id for row in found.rows],
            names=tuple(found.names),
        )

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def name(self) -> str:
        """What messages call the table."""
        return _BETWEEN_PATHS.join(self.paths)

    @property
    def base_name(self) -> str:
        """Its name without folders, which is what a model stores, since it may be published."""
        return _BETWEEN_PATHS.join(map(os.path.basename, self.paths))

    @property
    def digest(self) -> str:
        """A hash of the texts and labels, which does not depend on the format of their file."""
        return xxhash.xxh3_128_hexdigest(orjson.dumps([self.texts, self.labels]))

    def location(self, row: int) -> str:
        """Returns where the user finds a row, as `file:position`."""
        return f"{self.files[row] if self.files else self.name}:{self.positions[row]}"

    def columns(self, names: Sequence[str]) -> tuple[LabelColumn, ...]:
        """Finds the kind and the classes of each label column. Refuses one that holds no labels."""
        return tuple(
            find_column(name, self.name, labels, self.location)
            for name, labels in zip(names, zip(*self.labels, strict=True), strict=True)
        )

    def targets(self, columns: Sequence[LabelColumn]) -> list[np.ndarray]:
        """Returns an array for each column. Refuses a label that does not fit its column.

        Classes are int32 [texts], and several labels are 0 or 1 in int32 [texts, classes]. Both are
        NO_LABEL where unknown. Scores are float64 [texts], and NaN where unknown.
        """
        return [
            self._scores(column, labels) if column.kind == "score" else self._ids(column, labels)
            for column, labels in zip(columns, zip(*self.labels, strict=True), strict=False)
        ]

    def take(self, rows: np.ndarray) -> "LabelledTable":
        return LabelledTable(
            self.paths,
            positions=[self.positions[row] for row in rows],
            texts=[self.texts[row] for row in rows],
            labels=[self.labels[row] for row in rows],
            files=[self.files[row] for row in rows] if self.files else None,
            ids=[self.ids[row] for row in rows] if self.ids else [],
            names=self.names,
        )

    def _ids(self, column: LabelColumn, labels: Sequence[str]) -> np.ndarray:
        by_spelling = {label: n for n, label in enumerate(column.classes)}
        by_form = {canonical_form(clean_label(label)): n for label, n in by_spelling.items()}

        def class_id(label: str, row: int) -> int:
            found = by_spelling.get(label)
            if found is None:
                found = by_form.get(canonical_form(label))
            if found is None:
                raise UserError(
                    f"{self.location(row)} has {column.name} {', '.join(split_labels(label))!r}, "
                    f"which no training row has. They have: {', '.join(column.classes[:10])}."
                )
            return found

        if column.kind == "class":
            ids = [class_id(label, row) if label else NO_LABEL for row, label in enumerate(labels)]
            return np.array(ids, np.int32)
        applies = np.full((len(labels), len(column.classes)), NO_LABEL, np.int32)
        for row, joined in enumerate(labels):
            if joined:
                applies[row] = 0
                applies[row, [class_id(label, row) for label in split_labels(joined)]] = 1
        return applies

    def _scores(self, column: LabelColumn, labels: Sequence[str]) -> np.ndarray:
        scores = np.full(len(labels), np.nan)
        for row, label in enumerate(labels):
            if isinstance(number := canonical_form(label), Decimal):
                scores[row] = float(number)
            elif label:
                raise UserError(
                    f"{self.location(row)} has {column.name} {label!r}, where the others are "
                    "scores. Make it a number, or empty the cell."
                )
        return scores


class LabelledFiles:
    """The tables that a command's flags name, opened but not yet read.

    `paths` has the value of --train_file, --eval_file or --test_file under "train", "eval" or
    "test". The other arguments are the flags of the same names.
    """

    def __init__(
        self,
        paths: Mapping[str, Sequence[str] | str | None],
        text_field: str | None,
        label_field: Sequence[str],
        encoding: str,
    ) -> None:
        self.text_field, self.label_field = text_field, label_field
        self._paths = {
            role: (named,) if isinstance(named, str) else tuple(dict.fromkeys(named))
            for role, named in paths.items()
            if named
        }
        settings = ReadSettings(Fields(text_field), encoding)
        self.tables = {
            role: _open_as_one(named, settings, flag=f"--{role}_file")
            for role, named in self._paths.items()
        }

    def read_labels(self, known: Sequence[LabelColumn] = ()) -> dict[str, LabelledTable]:
        """Reads each table for a classifier, and returns it under its role.

        The `known` columns are those of a model that is already trained. Without them, the first
        table decides which columns the others have, and of what kind.
        """
        named = self._named_columns(known)
        tables = {}
        for role, table in self.tables.items():
            try:
                tables[role] = LabelledTable.read(self._paths[role], table, named, known=known)
            except UserError as error:
                if named or (error.code, error.flag) != (NO_SUCH_COLUMN, "label_field"):
                    raise
                message = (
                    f"{error}\nGive the column of the labels as --label_field, once for each "
                    "question to learn. If each coder has a column instead, rename those to "
                    "coder1, coder2 and so on, and their majority is learnt."
                )
                raise UserError(message, code=error.code, flag=error.flag) from None
            known = known or tables[role].columns(tables[role].names)
        return tables

    def read(
        self, text_column: str | None, label_columns: Sequence[str], as_text: bool = False
    ) -> dict[str, LabelledTable]:
        """Reads these columns of each table, and returns it under its role."""
        return {
            role: LabelledTable.read(
                self._paths[role], table.with_text_column(text_column), label_columns, as_text
            )
            for role, table in self.tables.items()
        }

    def _named_columns(self, known: Sequence[LabelColumn]) -> Sequence[str]:
        """Returns --label_field in the order of a model's `known` columns.

        A model with a single label column accepts it under any name.
        """
        named, own = self.label_field, [column.name for column in known]
        if not (named and own) or len(named) == len(own) == 1:
            return named
        if sorted(named) != sorted(own):
            raise UserError(f"The model's label columns are {', '.join(own)}. Give them all.")
        return own


def _open_as_one(paths: Sequence[str], settings: ReadSettings, flag: str) -> Table:
    """Opens the files of all the paths as one table. A file that two of them name is read once."""
    tables = [open_table(path, settings, flag=flag) for path in paths]
    files = {file.path: file for table in tables for file in table.files}
    return replace(tables[0], files=tuple(files.values()))
