"""The lexicon's analysis in tensorflow-transform: a program, JSON counts in and JSON terms out."""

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

_NAME = "lexicon"
_SCHEMA = pa.schema({"term": pa.large_list(pa.large_binary()), "count": pa.large_list(pa.int64())})


def _top_terms(most: int, descriptor: int, folder: Path) -> dict[str, int]:
    """The `most` commonest terms, in order. Of equal counts, the later in the alphabet leads."""

    def analyze(features: dict[str, tf.SparseTensor]) -> dict[str, tf.SparseTensor]:
        tft.vocabulary(
            features["term"].values,
            weights=features["count"].values,
            top_k=most,
            store_frequency=True,
            vocab_filename=_NAME,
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
        batches = pipeline | beam.Impulse() | beam.FlatMap(_read_counts, descriptor)
        transform = (batches, adapter) | tft_beam.AnalyzeDataset(analyze)
        _ = transform | tft_beam.WriteTransformFn(str(folder))
    path = tft.TFTransformOutput(str(folder)).vocabulary_file_by_name(_NAME)
    assert path
    lines = Path(path).read_bytes().splitlines()  # TensorFlow's own reader is slow by the line.
    rows = (line.decode().split(" ", 1) for line in lines)
    return {term: round(float(count)) for count, term in rows}


def _read_counts(_: bytes, descriptor: int) -> Iterator[pa.RecordBatch]:
    """Reading inside the pipeline lets its graph be built while the posts are still counted."""
    sys.stdin.read()  # It closes once the counts are written.
    with open(descriptor, "rb") as file:
        partitions = orjson.loads(file.read())
    for counts in filter(None, partitions):
        yield pa.record_batch([[column] for column in zip(*counts, strict=True)], schema=_SCHEMA)


if __name__ == "__main__":
    gc.disable()  # The process is short, and a collection walks through all of TensorFlow.
    with tempfile.TemporaryDirectory() as scratch:
        terms = _top_terms(int(sys.argv[1]), int(sys.argv[2]), Path(scratch))
    sys.stdout.buffer.write(orjson.dumps(terms))
    sys.stdout.flush()
    os._exit(0)  # Unloading TensorFlow takes a second.
