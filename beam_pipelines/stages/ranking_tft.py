"""The program that ranking.py starts, in which tensorflow-transform ranks the lexicon's terms.

Its arguments are the most terms that may come, and the descriptor of an open file. Once its
standard input is closed, that file holds the counts as JSON. It prints the ranked terms.
"""

import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import apache_beam as beam
import orjson
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from tfx_bsl.tfxio import tensor_adapter, tensor_representation_util

_VOCABULARY_NAME = "lexicon"
_SCHEMA = pa.schema({"term": pa.large_list(pa.large_binary()), "count": pa.large_list(pa.int64())})


def _ranked_terms(top_k: int, counts_descriptor: int, folder: Path) -> bytes:
    """Returns the terms in order, one a line. Of equal counts, the later in the alphabet leads."""

    def analyze(features: dict[str, tf.SparseTensor]) -> dict[str, tf.SparseTensor]:
        # With room for every term its sketch is exact, and far quicker than `tft.vocabulary`.
        tft.experimental.approximate_vocabulary(
            features["term"].values,
            top_k,
            weights=features["count"].values,
            vocab_filename=_VOCABULARY_NAME,
        )
        return features

    features = {"term": tf.io.VarLenFeature(tf.string), "count": tf.io.VarLenFeature(tf.int64)}
    schema = tft.DatasetMetadata.from_feature_spec(features).schema
    adapter = tensor_adapter.TensorAdapterConfig(
        _SCHEMA, tensor_representation_util.InferTensorRepresentationsFromSchema(schema)
    )
    with (
        beam.Pipeline(FnApiRunner(), PipelineOptions([], pipeline_type_check=False)) as pipeline,
        tft_beam.Context(temp_dir=str(folder / "temp")),
    ):
        batches = pipeline | beam.Impulse() | beam.FlatMap(_read_counts, counts_descriptor)
        transform = (batches, adapter) | tft_beam.AnalyzeDataset(analyze)
        _ = transform | tft_beam.WriteTransformFn(str(folder))
    path = tft.TFTransformOutput(str(folder)).vocabulary_file_by_name(_VOCABULARY_NAME)
    assert path
    return Path(path).read_bytes()


def _read_counts(_impulse: bytes, descriptor: int) -> Iterator[pa.RecordBatch]:
    """Waits for the counts inside the pipeline, so its graph is built while posts are counted."""
    sys.stdin.read()  # The parent closes it once the counts are written.
    with open(descriptor, "rb") as file:
        partitions = orjson.loads(file.read())
    for rows in filter(None, partitions):
        terms, counts = zip(*rows, strict=True)
        yield pa.record_batch([[terms], [counts]], schema=_SCHEMA)  # One example has them all.


def _main() -> None:
    top_k, counts_descriptor = map(int, sys.argv[1:])
    gc.disable()  # The process is short, and a collection walks through all of TensorFlow.
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch  # AutoGraph would remove its files only at an ordinary exit.
        terms = _ranked_terms(top_k, counts_descriptor, Path(scratch))
    sys.stdout.buffer.write(terms)
    sys.stdout.flush()
    os._exit(0)  # Unloading TensorFlow takes a second.


if __name__ == "__main__":
    _main()
