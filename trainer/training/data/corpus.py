"""Opens what --data names: dataset folders, or TFRecords that another tool wrote."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar

import tensorflow as tf
from google.protobuf.message import DecodeError

from beam_pipelines.core.base.files import Folder, file_checksum, match
from beam_pipelines.core.dataset.commits import MANIFEST, DamagedError, Shard
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.records.schema import FLOAT_FEATURES, RecordSettings
from beam_pipelines.core.tokenizers.loading import load_tokenizer
from beam_pipelines.errors import UserError
from trainer.model_folder.checkpoints import DataVersion
from trainer.models.layers import Tensor
from trainer.training.backend_errors import READ_ERRORS, in_one_line
from trainer.training.data.sources import EvalRows, FirstRows, Mixture, RecordFiles, TrainRows
from trainer.training.objective import Batch
from trainer.training.start import check_normalizer

ResultT = TypeVar("ResultT")

_THREADS = 16  # Asking about files is mostly waiting.
_STAND_IN_EVAL_ROWS = 1024


@dataclass(frozen=True, eq=False)
class CorpusPart:
    """The records of one --data or --eval_data flag."""

    name: str
    records: RecordSettings
    preprocessing: Preprocessing
    train: RecordFiles
    eval: RecordFiles
    dataset: Dataset | None = None  # It is None for another tool's records.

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

    def latest(self) -> "CorpusPart":
        """Returns the part with its dataset's newest commit, having checked any new files."""
        if not self.dataset or (dataset := self.dataset.latest()) is self.dataset:
            return self

        def open_and_check(now: Dataset) -> "CorpusPart":
            part = self.of(now, self.preprocessing)
            part.check(part.paths - self.paths)
            return part

        return dataset.read_consistently(open_and_check)

    def check(self, paths: set[str], content: bool = False) -> None:
        """Raises if a record file is missing or damaged. Checking `content` takes a full read."""
        if not self.dataset:
            _open_foreign_records(sorted(paths))
            return
        folder = self.dataset.folder

        def check_one(shard: Shard) -> None:
            path, size = folder.join(shard.path), folder.size(shard.path)
            if size != shard.size or (content and file_checksum(path) != shard.checksum):
                raise DamagedError(f"{path} is {'missing' if size is None else 'damaged'}.")

        shards = [*self.dataset.shards("train"), *self.dataset.shards("eval")]
        wanted = [shard for shard in shards if folder.join(shard.path) in paths]
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(check_one, wanted))


@dataclass(frozen=True)
class Corpus:
    """All the data of a run, as it stood at one time."""

    parts: Sequence[CorpusPart]
    weights: Sequence[float] | None
    eval_parts: Sequence[CorpusPart]  # These come from --eval_data.
    # `eval` is read from these. They may be older than `parts`, so that losses stay comparable.
    evaluated_parts: Sequence[CorpusPart]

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
    def train(self) -> TrainRows:
        return _mix([part.train for part in self.parts], self.weights)

    @property
    def has_held_out_rows(self) -> bool:
        """False if there are none, in which case `eval` is some of the training rows."""
        return bool(self._held_out.rows)

    @cached_property
    def eval(self) -> EvalRows:
        if self.has_held_out_rows:
            return self._held_out
        stand_in = _mix([part.train for part in self.evaluated_parts], self.weights)
        return FirstRows(stand_in, _STAND_IN_EVAL_ROWS)

    @cached_property
    def eval_digest(self) -> str:
        return self.read_with_retry(lambda now: _digest(now.eval, now._held_out.rows_by_file))

    @cached_property
    def paths(self) -> set[str]:
        return {path for part in (*self.parts, *self.eval_parts) for path in part.paths}

    def parse(self, serialized: Tensor, names: Sequence[str]) -> Batch:
        """Parses the named features of a batch of records, as int32 or float32 [rows, length]."""
        lengths = self.records.feature_lengths()
        types = {name: tf.float32 if name in FLOAT_FEATURES else tf.int64 for name in names}
        spec = {name: tf.io.FixedLenFeature([lengths[name]], types[name]) for name in names}
        return {
            name: x if name in FLOAT_FEATURES else tf.cast(x, tf.int32)
            for name, x in tf.io.parse_example(serialized, spec).items()
        }

    def latest(self) -> Self:
        """Takes in the datasets' new commits. The evaluation rows stay while their files do."""
        parts = [part.latest() for part in self.parts]
        eval_parts = [part.latest() for part in self.eval_parts]
        if (parts, eval_parts) == (self.parts, self.eval_parts):
            return self
        now = replace(self, parts=parts, eval_parts=eval_parts)
        needed = self._held_out.paths or [
            path for part in self.evaluated_parts for path in part.paths
        ]
        return (
            now
            if now.paths.issuperset(needed)
            else replace(now, evaluated_parts=eval_parts or parts)
        )

    def after_failure(self, failure: tf.errors.OpError) -> Self:
        """Returns the corpus to go on with, if a read failed because files were rewritten.

        That happens when a dataset is compacted or has posts removed. Any other cause is raised.
        """
        latest = self.latest()
        if not latest.paths >= self.paths:
            return latest
        for part in (*self.parts, *self.eval_parts):
            part.check(part.paths, content=isinstance(failure, tf.errors.DataLossError))
        raise UserError(in_one_line(failure))

    def read_with_retry(self, read: Callable[[Self], ResultT]) -> ResultT:
        """Calls `read`, and calls it again on the latest corpus if files are replaced meanwhile."""
        corpus = self
        while True:
            try:
                return read(corpus)
            except READ_ERRORS as failure:
                corpus = corpus.after_failure(failure)

    @cached_property
    def _held_out(self) -> RecordFiles:
        # Where --eval_data has nothing held out, all of it is meant.
        files = [
            part.train if self.eval_parts and not part.eval.rows else part.eval
            for part in self.evaluated_parts
        ]
        paths = [path for group in files for path in group.paths]
        return RecordFiles(paths, [rows for group in files for rows in group.rows_by_file])


def open_corpus(
    data: Sequence[str],
    weights: Sequence[float] | None = None,
    eval_data: Sequence[str] = (),
    tokenizer: str | None = None,
    mask_token: str | None = None,
) -> Corpus:
    """Opens the values of --data and --eval_data, and refuses parts that cannot be mixed."""
    foreign = None
    if tokenizer:
        foreign = Preprocessing.plain(load_tokenizer(tokenizer, mask_token))
    parts = [_open_part(name, foreign) for name in data]
    eval_parts = [_open_part(name, foreign) for name in eval_data]
    for other in [*parts[1:], *eval_parts]:
        _check_alike(parts[0], other)
    # The normalizer of another tool's records is not known.
    for first, other in itertools.pairwise(part for part in parts if part.dataset):
        advice = f"To mix it with {first.name}, prepare it with --preprocessing={first.name}."
        check_normalizer(other.name, other.preprocessing, first.preprocessing, advice)
    return Corpus(parts, weights, eval_parts, eval_parts or parts)


def _mix(sources: Sequence[TrainRows], weights: Sequence[float] | None) -> TrainRows:
    if len(sources) == 1:
        return sources[0]
    return Mixture(sources, weights or [source.rows for source in sources])


def _digest(rows: EvalRows, sizes: Sequence[int]) -> str:
    """Identifies records by their content and not their paths, since they may be moved."""
    first_record = next(iter(rows.once())).numpy()
    return hashlib.sha256(first_record + repr(sizes).encode()).hexdigest()[:16]


def _open_part(name: str, foreign: Preprocessing | None) -> CorpusPart:
    """Opens a dataset or a glob of records. `foreign` holds --tokenizer, if that is given."""
    folder = Folder.at(name)
    if Dataset.exists(folder):
        dataset = Dataset.read(folder)
        dataset.check()
        part = CorpusPart.of(dataset, dataset.preprocessing())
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
    files, records = _open_foreign_records(paths)
    return CorpusPart(name, records, foreign, files, RecordFiles([], []))


def _check_alike(first: CorpusPart, other: CorpusPart) -> None:
    if first.preprocessing.tokenizer.digest != other.preprocessing.tokenizer.digest:
        raise UserError(
            f"{other.name} has another tokenizer than {first.name}. "
            f"Prepare it with --preprocessing={first.name}."
        )
    if first.records.feature_lengths() != other.records.feature_lengths():
        raise UserError(
            f"{other.name} has {_describe_shape(other.records)}, but {first.name} has "
            f"{_describe_shape(first.records)}. Prepare them alike."
        )


def _open_foreign_records(paths: list[str]) -> tuple[RecordFiles, RecordSettings]:
    """Opens TFRecords that another tool wrote, such as Google's script, and finds their layout."""
    with ThreadPoolExecutor(_THREADS) as pool:
        surveys = dict(zip(paths, pool.map(_survey, paths), strict=True))
    found = {path: (rows, records) for path, (rows, records) in surveys.items() if records}
    if not found:
        raise UserError(f"{paths[0]} holds no records.")
    first, (_, records) = next(iter(found.items()))
    for path, (_, other) in found.items():
        if other != records:
            raise UserError(
                f"{path} has {_describe_shape(other)}, but {first} has {_describe_shape(records)}."
            )
    return RecordFiles(list(found), [rows for rows, _ in found.values()]), records


def _survey(path: str) -> tuple[int, RecordSettings | None]:
    """Counts a file's records, and reads their layout from the first."""
    records = tf.data.TFRecordDataset(path)
    try:
        rows = sum(len(batch) for batch in records.batch(4096))
        if not rows:
            return 0, None
        example = tf.train.Example.FromString(next(iter(records)).numpy())
    except (tf.errors.DataLossError, DecodeError):
        raise UserError(f"{path} is cut off, compressed or not a TFRecord file.") from None
    lengths = {
        name: len((feature.float_list if name in FLOAT_FEATURES else feature.int64_list).value)
        for name, feature in example.features.feature.items()
    }
    settings = RecordSettings(
        layout="packed" if "sequence_ids" in lengths else "pairs",
        max_seq_length=lengths.get("input_ids", 0),
        max_predictions_per_seq=lengths.get("masked_lm_ids", 0),
    )
    for name, length in settings.feature_lengths().items():
        if not length or lengths.get(name) != length:
            raise UserError(f"{path} does not hold BERT's records: {name} is missing or misshapen.")
    return rows, settings


def _describe_shape(records: RecordSettings) -> str:
    return (
        f"{records.layout} rows of {records.max_seq_length} tokens and "
        f"{records.max_predictions_per_seq} predictions"
    )
