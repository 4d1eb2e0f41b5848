"""Our reader of TensorFlow's checkpoints, against TensorFlow's own writer and reader."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from beam_pipelines.core.base.files import Folder
from trainer.exchange.tensor_bundle import UnsupportedBundle, read_tensor_bundle


def save(prefix, tensors, slices=None):
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(tensors),
        shape_and_slices=slices or [""] * len(tensors),
        tensors=list(map(tf.constant, tensors.values())),
    )
    return str(prefix)


def assert_read_as_tensorflow_reads(tensors, prefix, names):
    assert sorted(tensors) == sorted(names)
    reader = tf.train.load_checkpoint(prefix)
    for name, tensor in tensors.items():
        expected = np.asarray(reader.get_tensor(name))
        assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
        assert tensor.tobytes() == expected.tobytes()


@pytest.fixture
def small(tmp_path):
    tensors = {"dense/bias": np.float32([1, 2]), "dense/kernel": np.float32([[3, 4], [5, 6]])}
    return save(tmp_path / "small", tensors)


def test_every_float_type_and_rank_is_read_and_nothing_else(tmp_path):
    random = np.random.default_rng(0)
    floats = {
        f"città/{np.dtype(dtype).name}/{index}": np.asarray(random.normal(size=shape)).astype(dtype)
        for dtype in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)
        for index, shape in enumerate([(), (5,), (300, 70), (2, 0, 3)])
    }
    prefix = save(tmp_path / "model", floats | {"global_step": np.int64(7), "note": b"text"})
    assert_read_as_tensorflow_reads(read_tensor_bundle(prefix), prefix, floats)


def test_an_index_of_many_blocks_is_read(tmp_path):
    tensors = {f"layer_{n}/{'x' * 2000}": np.float32([n]) for n in range(300)}
    prefix = save(tmp_path / "model", tensors)
    assert os.path.getsize(f"{prefix}.index") > 2 * 256 * 1024  # That is the size of a block.
    assert_read_as_tensorflow_reads(read_tensor_bundle(prefix), prefix, tensors)


def test_shards_are_read_locally_and_from_a_bucket(tmp_path, bucket):
    """An Estimator writes a bundle on each device, and merges their indexes."""
    parts = [
        save(tmp_path / f"part-{n}", {f"a{n}": np.float32([n]), f"b{n}": np.float32([[n, 9]])})
        for n in range(3)
    ]
    prefix = f"{tmp_path}/model.ckpt-5"
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
    )
    files = list(tmp_path.glob("model.ckpt-5.*"))
    assert len(files) == 4
    for file in files:
        Folder.at(bucket).write(file.name, file.read_bytes())
    names = [f"{letter}{n}" for letter in "ab" for n in range(3)]
    for copy in (prefix, f"{bucket}/model.ckpt-5"):
        assert_read_as_tensorflow_reads(read_tensor_bundle(copy), prefix, names)


def test_only_the_wanted_tensors_are_read(small):
    os.truncate(f"{small}.data-00000-of-00001", 8)
    assert list(read_tensor_bundle(small, lambda name: name.endswith("bias"))) == ["dense/bias"]
    with pytest.raises(ValueError, match="ends before the tensor dense/kernel"):
        read_tensor_bundle(small)


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_no_flipped_bit_changes_what_is_read(small, suffix):
    expected, file = read_tensor_bundle(small), Path(small + suffix)
    content, refusals = file.read_bytes(), 0
    for index in range(len(content)):
        damaged = bytearray(content)
        damaged[index] ^= 1 << index % 8
        file.write_bytes(damaged)
        try:
            np.testing.assert_equal(read_tensor_bundle(small), expected)
        except ValueError:
            refusals += 1
    assert refusals > len(content) / 2  # Only the padding of the index's footer may change.


def test_a_partitioned_variable_is_refused_by_name(tmp_path):
    prefix = save(tmp_path / "model", {"table": np.ones((2, 3), np.float32)}, ["4 3 0,2:-"])
    with pytest.raises(UnsupportedBundle, match="table is a partitioned variable"):
        read_tensor_bundle(prefix)
