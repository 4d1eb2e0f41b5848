"""Reads a table of labelled texts, and numbers its labels."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import orjson
import xxhash

from beam_pipelines.core.base.files import info, open_file
from beam_pipelines.core.reading.posts import ReadSettings, Reject
from beam_pipelines.core.reading.read_posts import UNREADABLE_REASONS, check_unreadable, read_rows
from beam_pipelines.errors import UserError
from trainer.families.config import LabelColumn
from trainer.labels.classes import find_classes, is_missing, meaning, tidy

NO_LABEL = -1


@dataclass(frozen=True)
class Table:
    name: str
    positions: list[int]
    texts: list[str]
    labels: list[tuple[str, ...]]  # By text, by column. An empty one is unknown.
    notes: tuple[str, ...] = ()

    @classmethod
    def read(
        cls, path: str, settings: ReadSettings, columns: Sequence[str], as_text: bool = False
    ) -> Self:
        """`as_text` keeps each label as it is spelt, for a model that is to write it."""
        positions, texts, labels = [], [], []
        skipped: Counter[str] = Counter()
        missing: Counter[str] = Counter()
        cause = ""

        def label_in(cell: str) -> str:
            if as_text:
                return cell.strip()
            if is_missing(label := tidy(cell)):
                missing[label] += 1
                return ""
            return label

        with open_file(path) as file:
            for row in read_rows(file, path, settings, columns):
                if isinstance(row, Reject):
                    skipped[row.reason] += 1
                    cause = cause or row.detail
                elif not row[0].text.strip():
                    skipped["no_text"] += 1
                elif not any(values := tuple(map(label_in, row[1]))):
                    skipped["no_label"] += 1
                else:
                    positions.append(row[0].position)
                    texts.append(row[0].text)
                    labels.append(values)
        unreadable = sum(skipped[reason] for reason in UNREADABLE_REASONS)
        check_unreadable(path, len(texts) + skipped.total(), unreadable, cause)
        reasons = ", ".join(f"{n:,} {reason.replace('_', ' ')}" for reason, n in skipped.items())
        reasons += f" ({cause})" if cause else ""
        if not texts:
            raise UserError(f"{path} has no row with a text and a label: {reasons or 'no rows'}.")
        notes = [f"Skipped in {path}: {reasons}."] if skipped else []
        notes += [
            f"{count:,} cells of {path} hold {label!r}, which is taken for no label. If it is a "
            "class, rename it."
            for label, count in missing.most_common(5)
        ]
        return cls(path, positions, texts, labels, tuple(notes))

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def digest(self) -> str:
        """Of the texts and labels, whatever format they were saved in."""
        return xxhash.xxh3_128_hexdigest(orjson.dumps([self.texts, self.labels]))

    def columns(self, names: Sequence[str]) -> tuple[LabelColumn, ...]:
        return tuple(
            LabelColumn(name, find_classes(name, self.name, labels, self.positions))
            for name, labels in zip(names, zip(*self.labels, strict=True), strict=True)
        )

    def class_ids(self, columns: Sequence[LabelColumn]) -> np.ndarray:
        """int32 [texts, columns]"""
        ids = np.empty((len(self), len(columns)), np.int32)
        for index, column in enumerate(columns):
            by_meaning = {meaning(tidy(label)): n for n, label in enumerate(column.classes)}
            known = {"": NO_LABEL} | {label: n for n, label in enumerate(column.classes)}
            for row, labels in enumerate(self.labels):
                number = known.get(label := labels[index])
                if number is None and (number := by_meaning.get(meaning(label))) is None:
                    raise UserError(
                        f"{self.name}:{self.positions[row]} has {column.name} {label!r}, which no "
                        f"training row has. They have: {', '.join(column.classes[:10])}."
                    )
                ids[row, index] = number
        return ids

    def take(self, rows: np.ndarray) -> "Table":
        texts, labels = [self.texts[row] for row in rows], [self.labels[row] for row in rows]
        return Table(self.name, [self.positions[row] for row in rows], texts, labels)


def given_files(**by_role: str | None) -> dict[str, str]:
    paths = {role: path for role, path in by_role.items() if path}
    for role, path in paths.items():
        if not info(path) or os.path.isdir(path):
            raise UserError(f"--{role}_file={path} is not a file. Name one table of labelled rows.")
    return paths


def label_fields(given: Sequence[str], known: Sequence[LabelColumn]) -> list[str]:
    """`known` are the columns of a trained model. An only column may have another name."""
    names = [column.name for column in known]
    fields = list(given or names or ["label"])
    if not (names[1:] or (names and fields[1:])):
        return fields
    if sorted(fields) != sorted(names):
        raise UserError(f"The model's label columns are {', '.join(names)}. Give them all.")
    return names


def read_tables(
    paths: Mapping[str, str],
    settings: ReadSettings,
    fields: Sequence[str],
    were_given: bool,
    as_text: bool = False,
) -> dict[str, Table]:
    try:
        return {role: Table.read(path, settings, fields, as_text) for role, path in paths.items()}
    except UserError as error:
        if were_given or f"called {fields[0]!r}" not in str(error):
            raise
        raise UserError(f"{error}\nGive the column of the labels as --label_field.") from None
