"""The labelled files that a command's flags name, under "train", "eval" and "test"."""

import os
from collections.abc import Mapping, Sequence

from beam_pipelines.core.files import info
from beam_pipelines.core.formats.posts import ReadSettings
from beam_pipelines.errors import UserError
from trainer.labels.table import Table
from trainer.models.config import LabelColumn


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
