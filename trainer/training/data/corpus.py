"""Opens what --data names: dataset folders, or TFRecords that another tool wrote."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar

import tensorflow as tf

from beam_pipelines.core.base.files import Folder, file_checksum, match
from beam_pipelines.core.dataset.commits import MANIFEST, DamagedError, Shard
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.records.schema import FLOAT_FEATURES, RecordSettings
from beam_pipelines.core.tokenizers.loading import import_tokenizer
from beam_pipelines.errors import UserError
from trainer.model_folder.checkpoints import DataVersion
from trainer.models.module import Tensor
from trainer.training.backend_errors import READ_ERRORS, in_one_line
from trainer.training.data.compatibility import check_normalizer
from trainer.training.data.foreign_records import describe_shape, open_records
from trainer.training.data.sources import FirstRows, Mixture, RecordFiles, Rows, Source
from trainer.training.objective import Batch

ResultT = TypeVar("ResultT")

_THREADS = 16  # Asking about files is mostly waiting.
_STAND_IN_EVAL_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Part:
    """What one --data names."""

    name: str
    records: RecordSettings
    preprocessing: Preprocessing
    train: RecordFiles
    eval: RecordFiles
    dataset: Dataset | None = None  # None for another tool's records.

    @classmethod
    def of(cls, dataset: Dataset, preprocessing: Preprocessing) -> Self:
        def files(kind: str) -> RecordFiles:
            shards = [shard for shard in dataset.shards(kind) if shard.rows]
            paths = [dataset.folder.join(shard.path) for shard in shards]
            return RecordFiles(paths, [shard.rows for shard in shards])

        name, records = dataset.folder.path, dataset.settings.records
        return cls(name, records, preprocessing, files("train"), files("eval"), dataset)

    @cached_property
    def version(self) -> DataVersion:
        if self.dataset:
            return DataVersion(self.name, self.dataset.id, self.dataset.commit)
        return DataVersion(self.name, _digest(self.train, self.train.rows_by_file))

    @property
    def paths(self) -> set[str]:
        return {*self.train.paths, *self.eval.paths}

    def latest(self) -> "Part":
        if not self.dataset or (dataset := self.dataset.latest()) is self.dataset:
            return self

        def opened(now: Dataset) -> "Part":
            part = self.of(now, self.preprocessing)
            part.check(part.paths - self.paths)
            return part

        return dataset.consistently(opened)

    def check(self, paths: set[str], content: bool = False) -> None:
        """Names a record file that is missing or damaged. To check `content` takes a full read."""
        if not self.dataset:
            open_records(sorted(paths))
            return
        folder = self.dataset.folder

        def check_one(shard: Shard) -> None:
            path, size = folder.join(shard.path), folder.size(shard.path)
            if size != shard.size or (content and file_checksum(path) != shard.checksum):
                raise DamagedError(f"{path} is {'missing' if size is None else 'damaged'}.")

        shards = [*self.dataset.shards("train"), *self.dataset.shards("eval")]
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(check_one, (each for each in shards if folder.join(each.path) in paths)))


@dataclass(frozen=True)
class Corpus:
    """All the data of a run, as it stood at one time."""

    parts: Sequence[Part]
    weights: Sequence[float] | None
    eval_parts: Sequence[Part]  # Those of --eval_data.
    scored: Sequence[Part]  # Where `eval` comes from. They may be older: losses must compare.

    def __post_init__(self) -> None:
        for part in (*self.parts, *self.eval_parts):
            if not (part.train.rows or (part in self.eval_parts and part.eval.rows)):
                raise UserError(f"{part.name} has no training records. Lower --eval_fraction.")

    @property
    def records(self) -> RecordSettings:
        return self.parts[0].records

    @property
    def preprocessing(self) -> Preprocessing:
        return self.parts[0].preprocessing

    @cached_property
    def train(self) -> Source:
        return _mix([part.train for part in self.parts], self.weights)

    @property
    def held_out(self) -> bool:
        """False where, for want of others, `eval` is some of the training rows."""
        return bool(self._held_out.rows)

    @cached_property
    def eval(self) -> Rows:
        if self.held_out:
            return self._held_out
        stand_in = _mix([part.train for part in self.scored], self.weights)
        return FirstRows(stand_in, _STAND_IN_EVAL_ROWS)

    @cached_property
    def eval_digest(self) -> str:
        return self.read(lambda now: _digest(now.eval, now._held_out.rows_by_file))

    @cached_property
    def paths(self) -> set[str]:
        return {path for part in (*self.parts, *self.eval_parts) for path in part.paths}

    def parse(self, serialized: Tensor, names: Sequence[str]) -> Batch:
        """Some features of a batch of records, as int32 and float32 [rows, length]."""
        lengths = self.records.feature_lengths()
        types = {name: tf.float32 if name in FLOAT_FEATURES else tf.int64 for name in names}
        spec = {name: tf.io.FixedLenFeature([lengths[name]], types[name]) for name in names}
        return {
            name: x if name in FLOAT_FEATURES else tf.cast(x, tf.int32)
            for name, x in tf.io.parse_example(serialized, spec).items()
        }

    def latest(self) -> Self:
        """With its datasets' new commits. The evaluation rows stay while their files do."""
        parts, eval_parts = ([each.latest() for each in x] for x in (self.parts, self.eval_parts))
        if (parts, eval_parts) == (self.parts, self.eval_parts):
            return self
        now = replace(self, parts=parts, eval_parts=eval_parts)
        needed = self._held_out.paths or [path for part in self.scored for path in part.paths]
        return now if now.paths.issuperset(needed) else replace(now, scored=eval_parts or parts)

    def after(self, failure: tf.errors.OpError) -> Self:
        """What to go on with, if a read failed because files were compacted or had posts removed.
        Otherwise it raises the cause."""
        if not (now := self.latest()).paths >= self.paths:
            return now
        for part in (*self.parts, *self.eval_parts):
            part.check(part.paths, content=isinstance(failure, tf.errors.DataLossError))
        raise UserError(in_one_line(failure))

    def read(self, how: Callable[[Self], ResultT]) -> ResultT:
        """Tries again on the dataset as it now stands, if files are replaced meanwhile."""
        corpus = self
        while True:
            try:
                return how(corpus)
            except READ_ERRORS as failure:
                corpus = corpus.after(failure)

    @cached_property
    def _held_out(self) -> RecordFiles:
        # Where --eval_data has nothing held out, all of it is meant.
        files = [p.train if self.eval_parts and not p.eval.rows else p.eval for p in self.scored]
        sizes = [rows for each in files for rows in each.rows_by_file]
        return RecordFiles([path for each in files for path in each.paths], sizes)


def open_corpus(
    data: Sequence[str],
    weights: Sequence[float] | None = None,
    eval_data: Sequence[str] = (),
    tokenizer: str | None = None,
    mask_token: str | None = None,
) -> Corpus:
    foreign = None
    if tokenizer:
        foreign = Preprocessing.plain(import_tokenizer(tokenizer, mask_token))
    parts, eval_parts = ([_open(name, foreign) for name in names] for names in (data, eval_data))
    for other in [*parts[1:], *eval_parts]:
        _check_alike(parts[0], other)
    # The normalizer of another tool's records is not known.
    for first, other in itertools.pairwise(part for part in parts if part.dataset):
        advice = f"To mix it with {first.name}, prepare it with --preprocessing={first.name}."
        check_normalizer(other.name, other.preprocessing, first.preprocessing, advice)
    return Corpus(parts, weights, eval_parts, eval_parts or parts)


def _mix(sources: Sequence[Source], weights: Sequence[float] | None) -> Source:
    if len(sources) == 1:
        return sources[0]
    return Mixture(sources, weights or [source.rows for source in sources])


def _digest(rows: Rows, sizes: Sequence[int]) -> str:
    """Not of the paths: records are the same after they have moved."""
    first_record = next(iter(rows.once())).numpy()
    return hashlib.sha256(first_record + repr(sizes).encode()).hexdigest()[:16]


def _open(name: str, foreign: Preprocessing | None) -> Part:
    folder = Folder.at(name)
    if Dataset.exists(folder):
        dataset = Dataset.read(folder)
        dataset.check()
        part = Part.of(dataset, dataset.preprocessing())
        if foreign and foreign.tokenizer.digest != part.preprocessing.tokenizer.digest:
            raise UserError(f"{name} was made with another tokenizer. Leave out --tokenizer.")
        return part
    if folder.is_folder():
        raise UserError(
            f"{name} is not a finished dataset: it has no {MANIFEST}. Make one with "
            "rondine-prepare, or name TFRecord files by a glob and give --tokenizer."
        )
    paths = [file.path for file in match(folder.path)]
    if not paths:
        raise UserError(f"No dataset folder or TFRecord file matches {name}.")
    if foreign is None:
        raise UserError(
            f"{name} is not a dataset folder. Make one with rondine-prepare or, if these are "
            "BERT's TFRecords, give their vocabulary as --tokenizer."
        )
    files, records = open_records(paths)
    return Part(name, records, foreign, files, RecordFiles([], []))


def _check_alike(first: Part, other: Part) -> None:
    if first.preprocessing.tokenizer.digest != other.preprocessing.tokenizer.digest:
        raise UserError(
            f"{other.name} has another tokenizer than {first.name}. "
            f"Prepare it with --preprocessing={first.name}."
        )
    if first.records.feature_lengths() != other.records.feature_lengths():
        raise UserError(
            f"{other.name} has {describe_shape(other.records)}, but {first.name} has "
            f"{describe_shape(first.records)}. Prepare them alike."
        )
