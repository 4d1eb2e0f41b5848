"""Reads tables of labelled texts, and numbers their labels."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import orjson
import xxhash

from beam_pipelines.core.reading.open_table import Table, open_table
from beam_pipelines.core.reading.posts import NO_SUCH_COLUMN, Fields, ReadSettings
from beam_pipelines.errors import UserError
from trainer.families.config import LabelColumn
from trainer.labels.classes import canonical_form, clean_label, find_classes, is_missing

NO_LABEL = -1  # The class id of an empty cell.

_MOST_MISSING_MARKERS_SHOWN = 5
_BETWEEN_PATHS = " + "


@dataclass(frozen=True)
class LabelledTable:
    """The rows of a table that have a text and at least one label, in memory."""

    paths: tuple[str, ...]  # What its flag named, as the user typed it.
    positions: list[int]
    texts: list[str]
    labels: list[tuple[str, ...]]  # [texts][columns]. An empty label is unknown.
    notes: tuple[str, ...] = ()  # What the user should be told about the reading.
    files: list[str] | None = None  # Each row's file, if the table has several.

    @classmethod
    def read(
        cls, paths: Sequence[str], table: Table, columns: Sequence[str], as_text: bool = False
    ) -> Self:
        """With `as_text`, each label keeps its spelling, for a model that is to write it."""
        name = _BETWEEN_PATHS.join(paths)
        skipped: Counter[str] = Counter()
        missing_markers: Counter[str] = Counter()
        first_detail = None

        def label_in(cell: str) -> str:
            if as_text:
                return cell.strip()
            label = clean_label(cell)
            if is_missing(label):
                missing_markers[label] += 1
                return ""
            return label

        positions, texts, labels, files = [], [], [], []
        for row in table.rows(columns):
            if row.reason:
                skipped[row.reason] += 1
                first_detail = first_detail or row.detail
            elif not row.text.strip():
                skipped["no_text"] += 1
            elif not any(row_labels := tuple(map(label_in, row.values))):
                skipped["no_label"] += 1
            else:
                positions.append(row.position)
                texts.append(row.text)
                labels.append(row_labels)
                files.append(row.file)

        reasons = ", ".join(f"{n:,} {reason.replace('_', ' ')}" for reason, n in skipped.items())
        if first_detail:
            reasons += f" ({first_detail})"
        if not texts:
            raise UserError(f"{name} has no row with a text and a label: {reasons or 'no rows'}.")
        notes = [f"Skipped in {name}: {reasons}."] if skipped else []
        notes += [
            f"{count:,} cells of {name} hold {marker!r}, which is taken for no label. If it is a "
            "class, rename it."
            for marker, count in missing_markers.most_common(_MOST_MISSING_MARKERS_SHOWN)
        ]
        has_several_files = len(table.files) > 1
        return cls(
            tuple(paths),
            positions,
            texts,
            labels,
            tuple(notes),
            files if has_several_files else None,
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
        """Finds the classes of each label column. Refuses a column that holds no classes."""
        return tuple(
            LabelColumn(name, find_classes(name, self.name, labels, self.location))
            for name, labels in zip(names, zip(*self.labels, strict=True), strict=True)
        )

    def class_ids(self, columns: Sequence[LabelColumn]) -> np.ndarray:
        """Returns int32 [texts, columns]. Refuses a label that is none of a column's classes."""
        ids = np.empty((len(self), len(columns)), np.int32)
        for index, column in enumerate(columns):
            by_spelling = {"": NO_LABEL} | {label: n for n, label in enumerate(column.classes)}
            by_form = {
                canonical_form(clean_label(label)): n for n, label in enumerate(column.classes)
            }
            for row, labels in enumerate(self.labels):
                label = labels[index]
                class_id = by_spelling.get(label)
                if class_id is None:
                    class_id = by_form.get(canonical_form(label))
                if class_id is None:
                    raise UserError(
                        f"{self.location(row)} has {column.name} {label!r}, which no training row "
                        f"has. They have: {', '.join(column.classes[:10])}."
                    )
                ids[row, index] = class_id
        return ids

    def take(self, rows: np.ndarray) -> "LabelledTable":
        return LabelledTable(
            self.paths,
            positions=[self.positions[row] for row in rows],
            texts=[self.texts[row] for row in rows],
            labels=[self.labels[row] for row in rows],
            files=[self.files[row] for row in rows] if self.files else None,
        )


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

    def label_names(self, known: Sequence[LabelColumn]) -> list[str]:
        """Returns the columns to read, given the `known` ones of a model that is already trained.

        A model with a single label column accepts it under any name.
        """
        known_names = [column.name for column in known]
        names = list(self.label_field or known_names or ["label"])
        if not known_names or len(known_names) == len(names) == 1:
            return names
        if sorted(names) != sorted(known_names):
            raise UserError(
                f"The model's label columns are {', '.join(known_names)}. Give them all."
            )
        return known_names

    def read(
        self, text_column: str | None, label_columns: Sequence[str], as_text: bool = False
    ) -> dict[str, LabelledTable]:
        """Reads each table, and returns it under its role."""
        try:
            return {
                role: LabelledTable.read(
                    self._paths[role], table.with_text_column(text_column), label_columns, as_text
                )
                for role, table in self.tables.items()
            }
        except UserError as error:
            lacks_labels = (error.code, error.flag) == (NO_SUCH_COLUMN, "label_field")
            if self.label_field or not lacks_labels:
                raise
            message = f"{error}\nGive the column of the labels as --label_field."
            raise UserError(message, code=error.code, flag=error.flag) from None


def _open_as_one(paths: Sequence[str], settings: ReadSettings, flag: str) -> Table:
    """Opens the files of all the paths as one table. A file that two of them name is read once."""
    tables = [open_table(path, settings, flag=flag) for path in paths]
    files = {file.path: file for table in tables for file in table.files}
    return replace(tables[0], files=tuple(files.values()))
