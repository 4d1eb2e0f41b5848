import numpy as np
import pytest
import tensorflow as tf

from beam_pipelines.core.records.tfrecords import to_tfrecords


@pytest.mark.parametrize("highest", [0, 127, 128, 16383, 16384, 2**31 - 1])
def test_tensorflow_reads_what_we_write(tmp_path, highest):
    ids = np.random.default_rng(0).integers(highest + 1, size=(3, 200), dtype=np.int32)
    ids[0, :2] = 0, highest
    weights = np.array([[1, 0.5], [0, 0], [1, 1]], np.float32)
    path = tmp_path / "rows.tfrecord"
    path.write_bytes(to_tfrecords({"input_ids": ids, "masked_lm_weights": weights}).tobytes())

    records = next(iter(tf.data.TFRecordDataset(str(path)).batch(9)))
    spec = {
        "input_ids": tf.io.FixedLenFeature([200], tf.int64),
        "masked_lm_weights": tf.io.FixedLenFeature([2], tf.float32),
    }
    parsed = tf.io.parse_example(records, spec)
    np.testing.assert_array_equal(parsed["input_ids"], ids)
    np.testing.assert_array_equal(parsed["masked_lm_weights"], weights)
    example = tf.train.Example.FromString(records[0].numpy())
    assert list(example.features.feature["input_ids"].int64_list.value) == ids[0].tolist()
