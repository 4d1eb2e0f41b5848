"""Reads sheets for the Annotate tab, and saves each label into its sheet's own file.

The file is the only record of the labels, so every window and every command sees the same ones.
"""

import csv
import hashlib
import io
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import msgspec

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.reading.open_table import open_table
from beam_pipelines.core.reading.posts import MAX_RECORD_CHARACTERS, Fields, ReadSettings
from beam_pipelines.core.reading.spreadsheets import guarded, unguarded
from beam_pipelines.core.reading.write_table import write_table
from beam_pipelines.errors import UserError
from trainer.labels.agreement import Agreement
from trainer.labels.classes import canonical_form, clean_label, is_missing
from trainer.web.folders import AllowedFolders, read_struct, write_struct

_COLUMNS = ("id", "text", "chance", "label")
_CLASSES_FILE = "classes.json"
_HEADER_BYTES = 4096
_MAX_CLASSES = 200

csv.field_size_limit(MAX_RECORD_CHARACTERS)


@dataclass(frozen=True)
class Sheet:
    """The cells of a CSV sheet as they are stored. Saving changes none but a label."""

    path: Path
    delimiter: str
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def read(cls, path: Path) -> Self:
        delimiter = sheet_delimiter(path)
        if not delimiter:
            raise UserError(
                f"{path.name} is no sheet, which has the columns {', '.join(_COLUMNS)}. "
                "Draw one in the Sample tab."
            )
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                header, *rows = filter(any, csv.reader(file, delimiter=delimiter, strict=True))
        except (UnicodeDecodeError, csv.Error) as error:
            raise UserError(
                f"{path.name} cannot be read ({error}). Save it as CSV UTF-8."
            ) from None
        if not rows:
            raise UserError(f"{path.name} has no posts.")
        return cls(path, delimiter, header, [row + [""] * (len(header) - len(row)) for row in rows])

    @property
    def ids(self) -> list[str]:
        return self._column("id")

    @property
    def texts(self) -> list[str]:
        return self._column("text")

    @property
    def labels(self) -> list[str]:
        """Each row's label, which is blank if it has none."""
        labels = map(clean_label, self._column("label"))
        return ["" if is_missing(label) else label for label in labels]

    @property
    def digest(self) -> str:
        """It is equal for sheets of the same posts, such as two coders' copies."""
        return hashlib.sha256(
            ascii(sorted(zip(self.ids, self.texts, strict=True))).encode()
        ).hexdigest()

    def next_unlabelled(self, start: int) -> int:
        """Returns the first row from `start` on that has no label, or else the number of rows."""
        labels = self.labels
        return next((row for row in range(start, len(labels)) if not labels[row]), len(labels))

    def row_to_resume_at(self) -> int:
        """Returns the row after the last one that has a label, which leaves skipped ones behind."""
        return max((row + 1 for row, label in enumerate(self.labels) if label), default=0)

    def with_labels(self, labels: dict[int, str]) -> Self:
        rows = [row.copy() for row in self.rows]
        for row, label in labels.items():
            rows[row][self.header.index("label")] = guarded(label)
        return replace(self, rows=rows)

    def write(self) -> None:
        """Replaces the file at once, so that a crash leaves the old one or the new one."""
        content = io.StringIO(newline="")
        csv.writer(content, delimiter=self.delimiter).writerows([self.header, *self.rows])
        folder = Folder(str(self.path.parent))
        folder.write(self.path.name, content.getvalue().encode("utf-8-sig"), durable=True)

    def agreement(self, other: "Sheet") -> Agreement:
        """Compares the labels of the posts that both sheets have."""
        if self.path == other.path:
            raise UserError("Choose the other coder's copy, and not the sheet itself.")
        ours, theirs = self._labels_by_post(), other._labels_by_post()
        if ours.keys().isdisjoint(theirs):
            raise UserError(f"{other.path.name} has none of the posts of {self.path.name}.")
        return Agreement.of((ours[post], theirs[post]) for post in ours if post in theirs)

    def _labels_by_post(self) -> dict[tuple[str, str], str]:
        forms = (str(canonical_form(label)) for label in self.labels)
        return dict(zip(zip(self.ids, self.texts, strict=True), forms, strict=True))

    def _column(self, name: str) -> list[str]:
        index = self.header.index(name)
        return [unguarded(row[index]) for row in self.rows]


def sheet_delimiter(path: Path) -> str | None:
    """Returns the delimiter of a CSV file that has a sheet's columns, and None for other files."""
    with path.open("rb") as file:
        head = file.read(_HEADER_BYTES).decode("utf-8-sig", "replace")
    header = re.split("[\r\n]", head)[0].replace('"', "")
    return next((mark for mark in ",;\t" if set(_COLUMNS) <= set(header.split(mark))), None)


class _StoredClasses(msgspec.Struct):
    by_sheet: dict[str, list[str]] = {}  # The keys are digests, and the latest choice comes last.


class Sheets:
    """Opens and changes the sheets in the allowed folders, and keeps their classes."""

    def __init__(self, folders: AllowedFolders) -> None:
        self._folders = folders
        self._classes_file = folders.private / _CLASSES_FILE
        self._lock = threading.Lock()  # Two windows may save at the same moment.

    def open(self, path: str) -> Sheet:
        return Sheet.read(self._folders.resolve(self._folders.checked_input(path)))

    def as_csv(self, path: str) -> str:
        """Returns the path of a sheet, or that of a new CSV copy if it has another format."""
        file = self._folders.resolve(self._folders.checked_input(path))
        if file.suffix.lower() not in (".jsonl", ".parquet", ".xlsx"):
            return path
        table = open_table(str(file), ReadSettings(Fields("text")))
        if not set(_COLUMNS) <= set(table.columns):
            return path  # Opening it says what is wrong.
        copy = self._folders.new_export(file.stem, ".csv")
        batches = (batch.cells for batch in table.batches())
        write_table(str(self._folders.resolve(copy)), table.schema, batches)
        return copy

    def blank_copy(self, path: str) -> str:
        """Writes the sheet without its labels, for another coder, and returns the copy's path."""
        sheet = self.open(path)
        with self._lock:
            copy = self._folders.new_export(f"{sheet.path.stem}-copy", ".csv")
            blank = sheet.with_labels(dict.fromkeys(range(len(sheet.rows)), ""))
            replace(blank, path=self._folders.resolve(copy)).write()
        return copy

    def save_label(self, path: str, row: int, post_id: str, label: str, seen_label: str) -> Sheet:
        """Saves a label, unless the row has changed since a window showed it with `seen_label`."""
        with self._lock:
            sheet = self.open(path)
            if sheet.ids[row : row + 1] != [post_id]:
                raise UserError("The sheet's rows have changed, so that label was not saved.")
            stored = sheet.labels[row]
            if stored not in (seen_label, label):
                raise UserError(
                    "This post's label was changed elsewhere, so yours was not saved. "
                    "Give it again to replace that one."
                )
            changed = sheet.with_labels({row: label})
            changed.write()
            return changed

    def classes_of(self, sheet: Sheet) -> list[str]:
        """Returns the classes that were chosen for the sheet or for a copy of it.

        A sheet that is new to the page gets the labels that it holds, or else the latest classes.
        They are then kept, so that a key never changes its meaning.
        """
        stored = self._stored_classes()
        if sheet.digest in stored:
            return stored[sheet.digest]
        latest = next(reversed(stored.values()), [])
        labels = set(filter(None, sheet.labels))
        classes = latest if labels <= set(latest) else sorted(labels)[:_MAX_CLASSES]
        if classes:
            self._store_classes(sheet, classes)
        return classes

    def set_classes(self, sheet: Sheet, names: Sequence[str]) -> None:
        classes = list(filter(None, map(clean_label, names)))
        if missing := next(filter(is_missing, classes), None):
            raise UserError(f"{missing} is read as a missing label. Give that class another name.")
        if len(set(map(canonical_form, classes))) < len(classes):
            raise UserError("Two of the classes have the same name.")
        self._store_classes(sheet, classes)

    def _stored_classes(self) -> dict[str, list[str]]:
        exists = self._classes_file.exists()
        return read_struct(self._classes_file, _StoredClasses).by_sheet if exists else {}

    def _store_classes(self, sheet: Sheet, classes: list[str]) -> None:
        with self._lock:
            stored = self._stored_classes()
            stored.pop(sheet.digest, None)
            write_struct(self._classes_file, _StoredClasses(stored | {sheet.digest: classes}))
