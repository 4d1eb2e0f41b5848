"""Opens the --input of rondine-predict: files of posts, or the corpus of a dataset."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from beam_pipelines.core.base import files
from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.reading.find_files import describe_skipped, find_files
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.listing import SkippedFile
from beam_pipelines.core.reading.open_table import Table, TableBatch, open_table
from beam_pipelines.core.reading.posts import NO_FIELD, Fields, ReadSettings
from trainer.prediction.deletions import Deletions, deleted_by_notices, with_blank_rows

# Every labelled table has these two columns side by side. Any added column whose name the input has
# too gets the prefix.
TRUNCATED_COLUMN, SKIPPED_COLUMN = "truncated", "skipped"
CLASH_PREFIX = "predicted_"


@dataclass(frozen=True)
class LabellingInput:
    """The rows to label."""

    table: Table
    normalized_by: NormalizerSettings | None = None  # What the texts have been through, if any.
    # A dataset's posts whose removal is due. For other input this is None, and notices decide.
    due: Deletions | None = None

    def batches(self, max_rows: int) -> Iterator[TableBatch]:
        """Yields every row. That of a private or deleted post is blank, but for its reason."""
        deletions = deleted_by_notices(self.table) if self.due is None else self.due
        for batch in self.table.batches(max_rows):
            yield with_blank_rows(batch, deletions)


def open_input(pattern: str, text_field: str | None, encoding: str) -> LabellingInput:
    """Opens --input, which may be a dataset: that stands for the committed files of its corpus."""
    # Authors are read, because an account may be private or deleted.
    settings = ReadSettings(Fields(text_field, time=NO_FIELD), encoding)
    dataset = dataset_at(pattern)
    if dataset is None:
        return LabellingInput(_without_labelled_tables(open_table(pattern, settings)))
    if files.absolute(pattern) in (dataset.folder.path, dataset.folder.join("corpus")):
        dataset.check()
        paths = list(map(dataset.locate, dataset.shards("corpus")))
        shards = [file for path in paths for file in find_files(path).files]
        table = open_table(shards, settings, typed_as=pattern)
    else:
        table = open_table(pattern, settings)
    normalized_by = dataset.preprocessing().settings if text_field in (None, "text") else None
    return LabellingInput(table, normalized_by, due={})


def dataset_at(path: str) -> Dataset | None:
    """Returns the dataset that is at this path, or whose corpus is or holds it."""
    folder = Folder(re.sub(r"/corpus(/[^/]*)?$", "", files.absolute(path)))
    return Dataset.read(folder) if Dataset.exists(folder) else None


def _without_labelled_tables(table: Table) -> Table:
    """Passes over earlier outputs that lie among other files, whose rows they would repeat."""
    if len(table.files) == 1:
        return table
    labelled = {file for file in table.files if _is_labelled_table(file, table)}
    others = tuple(file for file in table.files if file not in labelled)
    if not (labelled and others):
        return table
    say(describe_skipped(sorted(SkippedFile(file.name, "a labelled table") for file in labelled)))
    return replace(table, files=others)


def _is_labelled_table(file: InputFile, table: Table) -> bool:
    columns = replace(table, files=(file,)).columns
    names = (re.sub(f"^({CLASH_PREFIX})+", "", name) for name in columns)
    return (TRUNCATED_COLUMN, SKIPPED_COLUMN) in pairwise(names)
