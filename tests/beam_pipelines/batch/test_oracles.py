"""Our records beside Google's script, and our schema read by tensorflow-transform."""

import subprocess
import sys

import numpy as np
import pytest

from benchmarks.prepare import SETTINGS
from tests.beam_pipelines.batch.outputs import read_features, write_lines
from tests.posts import made_up

pytestmark = pytest.mark.extended


def mask_statistics(paths):
    rows = {name: np.array(values) for name, values in read_features(paths).items()}
    row, slot = np.nonzero(rows["masked_lm_weights"])
    shown = rows["input_ids"][row, rows["masked_lm_positions"][row, slot]]
    assert not np.isin(rows["masked_lm_ids"][row, slot], [0, 2, 3, 4]).any()  # Control ids.
    return {name: (values.shape[1], values.dtype) for name, values in rows.items()}, {
        "chosen": len(row) / (rows["input_mask"].sum() - 3 * len(rows["input_mask"])),
        "masked": (shown == 4).mean(),
        "unchanged": (shown == rows["masked_lm_ids"][row, slot]).mean(),
        "foreign": rows["next_sentence_labels"].mean(),
    }


def test_pairs_match_create_pretraining_data(run, tmp_path, sample_dataset):
    path = write_lines(tmp_path / "posts.txt", made_up(3000))
    ours = run(path, layout="pairs", dupe_factor=5, random_seed=34)
    command = [sys.executable, "-m", "bert.create_pretraining_data", f"--input_file={path}"]
    command += [f"--output_file={tmp_path}/google.tfrecord", "--do_lower_case=false", *SETTINGS]
    command += [f"--vocab_file={sample_dataset.folder}/preprocessing/vocab.txt"]
    subprocess.run(command, check=True, capture_output=True)

    our_schema, our_shares = mask_statistics(ours.paths("train"))
    google_schema, google_shares = mask_statistics([tmp_path / "google.tfrecord"])
    print(our_shares, google_shares)
    assert our_schema == google_schema
    assert our_shares.pop("foreign") == pytest.approx(google_shares.pop("foreign"), abs=0.03)
    assert our_shares == pytest.approx(google_shares, abs=0.01)


def test_tensorflow_transform_parses_the_records_by_the_schema(sample_dataset):
    script = """
import sys, tensorflow as tf
from tensorflow_transform.tf_metadata import metadata_io, schema_utils
schema = metadata_io.read_metadata(sys.argv[1]).schema
spec = schema_utils.schema_as_feature_spec(schema).feature_spec
record = next(iter(tf.data.TFRecordDataset(sys.argv[2])))
print(sum(int(tf.size(each)) for each in tf.io.parse_single_example(record, spec).values()))
"""
    command = [
        sys.executable,
        "-c",
        script,
        sample_dataset.folder,
        sample_dataset.paths("train")[0],
    ]
    assert int(subprocess.check_output(command)) == 4 * 128 + 3 * 20 + 1
