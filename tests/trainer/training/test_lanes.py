import subprocess
import sys
from unittest import mock

import pytest
import tensorflow as tf

from tests.trainer import toys
from trainer.training import devices
from trainer.training.options import RunOptions
from trainer.training.start import read_config

ON_TWO_CORES = """
from trainer import train
train.load_tensorflow()
from trainer.training import devices
devices.usable_cores = lambda: 2
train.main()
"""


@pytest.fixture
def set_threads(monkeypatch):
    monkeypatch.setattr(
        tf.config.threading, "set_intra_op_parallelism_threads", call := mock.Mock()
    )
    return call


@pytest.mark.parametrize(
    ("model", "cores", "flags", "is_claimed"),
    [
        ("modernbert-mini", 2, {}, True),
        ("bert-tiny", 4, {}, True),
        ("modernbert-mini", 1, {}, False),
        ("modernbert-mini", 3, {}, False),
        ("bert-tiny", 8, {}, False),
        ("bert-base", 2, {}, False),
        ("bert-tiny", 2, {"train_batch_size": 1}, False),
        ("bert-tiny", 2, {"gradient_accumulation_steps": 8}, False),
    ],
)
def test_operations_keep_their_threads_unless_every_core_gets_rows(
    model, cores, flags, is_claimed, set_threads, monkeypatch
):
    monkeypatch.setattr(devices, "usable_cores", lambda: cores)
    devices.enable_lanes(RunOptions(model_dir="unused", **flags), read_config(model, 100))
    assert set_threads.call_args_list == [mock.call(1)] * is_claimed


def test_a_cluster_and_the_xla_flag_go_without(monkeypatch):
    assert devices.may_use_lanes(RunOptions(model_dir="unused"))
    assert not devices.may_use_lanes(RunOptions(model_dir="unused", xla=False))
    monkeypatch.setenv("TF_CONFIG", "{}")
    assert not devices.may_use_lanes(RunOptions(model_dir="unused"))


@pytest.mark.extended
@pytest.mark.parametrize("model", ["modernbert-tiny", "bart-tiny", "gpt-nano"])
def test_the_command_takes_lanes_and_has_the_losses_of_a_call_that_does_not(
    model, tmp_path, set_threads, monkeypatch
):
    flags = {"data": toys.write_dataset(tmp_path / "data"), "model": model, "layers": 1}
    flags |= {"dropout": 0.1, "precision": "float32", "num_train_steps": 4, "log_steps": 1}
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    command = [sys.executable, "-c", ON_TWO_CORES, f"--model_dir={tmp_path}/command", *arguments]
    output = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT, cwd=toys.ROOT)
    assert "2 lanes" in output

    monkeypatch.setattr(devices, "usable_cores", lambda: 2)
    toys.train(tmp_path / "call", **flags)
    set_threads.assert_not_called()  # The caller's later work would be left with one.
    for split in ("train", "eval"):
        expected = toys.losses(tmp_path / "call", split)
        assert toys.losses(tmp_path / "command", split) == pytest.approx(expected, abs=1e-4)
