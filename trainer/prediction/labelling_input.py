"""Opens the --input of rondine-predict: files of posts, or the corpus of a dataset."""

import contextlib
import io
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import IO, BinaryIO

from beam_pipelines.core.base import files
from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.commits import Shard
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.reading.columns import CLASH_PREFIX
from beam_pipelines.core.reading.find_files import describe_skipped, find_files
from beam_pipelines.core.reading.input_file import InputFile
from beam_pipelines.core.reading.listing import SkippedFile
from beam_pipelines.core.reading.open_table import Table, TableBatch, open_table
from beam_pipelines.core.reading.posts import NO_FIELD, Fields, ReadSettings
from beam_pipelines.errors import UserError
from trainer.prediction.deletions import (
    Deletions,
    deleted_by_notices,
    due_in_dataset,
    with_blank_rows,
)

# Every labelled table has these two columns side by side, and the readers know it by them.
TRUNCATED_COLUMN, SKIPPED_COLUMN = "truncated", "skipped"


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


@contextlib.contextmanager
def open_input(pattern: str, text_field: str | None, encoding: str) -> Iterator[LabellingInput]:
    """Opens --input, which may be a dataset: that stands for the committed files of its corpus."""
    # Authors are read, because an account may be private or deleted.
    settings = ReadSettings(Fields(text_field, time=NO_FIELD), encoding)
    dataset = dataset_at(pattern)
    if dataset is None:
        yield LabellingInput(_without_labelled_tables(open_table(pattern, settings)))
        return
    dataset.check()
    normalized_by = dataset.preprocessing().settings if text_field in (None, "text") else None
    # A compaction or a removal may delete the corpus' files while they are labelled, so they are
    # copied first. The copy has no name, and goes with the process however that ends.
    with tempfile.TemporaryFile() as spool:

        def snapshot(dataset: Dataset) -> LabellingInput:
            spool.seek(0)
            copies = [_copy(dataset, shard, spool) for shard in _named_shards(dataset, pattern)]
            table = open_table(copies, settings, typed_as=pattern)
            return LabellingInput(table, normalized_by, due_in_dataset(dataset, table))

        yield dataset.read_consistently(snapshot)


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


@dataclass(frozen=True, kw_only=True)
class _CopiedFile(InputFile):
    """A file whose content is read from a copy, which lies at `offset` in `spool`."""

    spool: IO[bytes]
    offset: int

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        self.spool.seek(self.offset)
        yield io.BufferedReader(io.BytesIO(self.spool.read(self.size)))


def _copy(dataset: Dataset, shard: Shard, spool: IO[bytes]) -> InputFile:
    """Appends a file of the dataset to `spool`, and returns it as an input."""
    offset = spool.tell()
    size = spool.write(dataset.read_shard(shard))
    path, name = dataset.folder.join(shard.path), shard.path.rpartition("/")[2]
    return _CopiedFile(path, name, size, modified=0, spool=spool, offset=offset)


def _named_shards(dataset: Dataset, pattern: str) -> list[Shard]:
    """Returns the files of the corpus that --input names. It may name one, or be a glob of them."""
    shards = dataset.shards("corpus")
    if files.absolute(pattern) in (dataset.folder.path, dataset.folder.join("corpus")):
        return shards
    named = {file.path for file in find_files(pattern).files}
    shards = [shard for shard in shards if dataset.folder.join(shard.path) in named]
    if not shards:
        raise UserError(f"--input={pattern} matches no file of the dataset's corpus.", flag="input")
    return shards
