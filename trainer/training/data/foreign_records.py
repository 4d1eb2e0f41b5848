"""Finds the layout of TFRecords that another tool wrote, such as Google's script for BERT."""

from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf
from google.protobuf.message import DecodeError

from beam_pipelines.core.records.schema import FLOAT_FEATURES, RecordSettings
from beam_pipelines.errors import UserError
from trainer.training.data.sources import RecordFiles

_THREADS = 16


def open_records(paths: list[str]) -> tuple[RecordFiles, RecordSettings]:
    with ThreadPoolExecutor(_THREADS) as pool:
        surveys = dict(zip(paths, pool.map(_survey, paths), strict=True))
    found = {path: (rows, records) for path, (rows, records) in surveys.items() if records}
    if not found:
        raise UserError(f"{paths[0]} holds no records.")
    first, (_, records) = next(iter(found.items()))
    for path, (_, other) in found.items():
        if other != records:
            raise UserError(
                f"{path} has {describe_shape(other)}, but {first} has {describe_shape(records)}."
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


def describe_shape(records: RecordSettings) -> str:
    return (
        f"{records.layout} rows of {records.max_seq_length} tokens and "
        f"{records.max_predictions_per_seq} predictions"
    )
