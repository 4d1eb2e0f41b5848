import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import tensorflow as tf

from beam_pipelines.errors import UserError
from tests.trainer import toys
from trainer.models import backend
from trainer.training import devices
from trainer.training.options import RunOptions


def connect(**flags):
    return devices.connect(RunOptions(model_dir="unused", **flags))


@pytest.fixture
def tpu(monkeypatch):
    """Stands in for the TPU wheel and for everything in it that would look for hardware."""
    calls = mock.Mock()
    monkeypatch.setattr(metadata, "version", lambda name: "2.19.1")
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", calls.resolver)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", calls.connect)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", calls.initialize)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", calls.strategy)
    return calls


@pytest.mark.parametrize(
    ("flags", "name"), [({"tpu_name": "pod"}, "pod"), ({"device": "tpu"}, "local")]
)
def test_a_tpu_is_joined_and_initialized_in_order(tpu, flags, name):
    found = connect(**flags)
    resolver, call = tpu.resolver.return_value, mock.call
    steps = [call.connect(resolver), call.initialize(resolver), call.strategy(resolver)]
    assert tpu.mock_calls == [call.resolver(tpu=name), *steps]
    assert found == devices.Devices(tpu.strategy.return_value, "TPU", "bfloat16", False, 100)


def test_a_tpu_that_does_not_answer_is_named(tpu):
    tpu.resolver.side_effect = ValueError("The lookup failed:\nno such TPU.")
    with pytest.raises(UserError, match=r"Cannot reach the TPU 'pod'.*failed: no such TPU"):
        connect(tpu_name="pod")


def test_the_install_has_what_tensorflow_looks_a_pod_up_with():
    from tensorflow.python.tpu.client import client

    assert client._GOOGLE_API_CLIENT_INSTALLED


def test_a_tpu_on_the_ordinary_wheel_names_the_right_one(tpu, monkeypatch):
    monkeypatch.setattr(metadata, "version", mock.Mock(side_effect=metadata.PackageNotFoundError))
    with pytest.raises(UserError, match=r"^[^\n]*tensorflow-tpu==2\.19\.1[^\n]*$"):
        connect(tpu_name="pod")
    assert not tpu.mock_calls


def test_a_missing_gpu_is_an_error_and_not_a_slow_run(monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [])
    with pytest.raises(UserError, match="sees no GPU"):
        connect(device="gpu")


@pytest.mark.parametrize(("installed", "cause"), [(None, "pip install -e"), ("a.so", "driver")])
def test_a_gpu_that_cannot_be_used_is_named_and_the_cpu_trains(
    installed, cause, monkeypatch, tmp_path, capsys
):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(backend, "_DEVICE_FILES", [f"{tmp_path}/nvidia[0-9]*"])
    monkeypatch.setattr(backend, "_installed", lambda _: installed)
    assert connect().kind == "CPU", "the tests hide every GPU"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert connect(device="cpu").kind == "CPU"
    assert not capsys.readouterr().err
    assert connect().kind == connect().kind == "CPU"
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and "The CPU is used" in line
    with pytest.raises(UserError, match=cause):
        connect(device="gpu")


@pytest.fixture
def hide_gpus(monkeypatch):
    """Stands in for an RTX 50 card, and returns the call that hides it."""
    card = {"device_name": "NVIDIA GeForce RTX 5070", "compute_capability": (12, 0)}
    build = {"cuda_compute_capabilities": ["sm_60", "sm_89", "compute_90"]}
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [card] * (kind == "GPU"))
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: gpu)
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: build)
    monkeypatch.setattr(tf.config, "set_visible_devices", hide := mock.Mock())
    return hide


def test_a_gpu_that_is_too_new_is_named_and_hidden(hide_gpus, capsys):
    with pytest.raises(UserError, match=r"RTX 5070 has compute capability 12\.0"):
        connect(device="gpu")
    assert connect().kind == "CPU"
    assert "RTX 5070" in capsys.readouterr().err
    hide_gpus.assert_called_once_with([], "GPU")


def test_asking_for_the_cpu_hides_the_gpu(hide_gpus):
    assert connect(device="cpu").kind == "CPU"
    hide_gpus.assert_called_once_with([], "GPU")


def test_a_process_takes_gpu_memory_only_as_it_needs_it():
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


# What TensorFlow opens or cuSOLVER needs, where NVIDIA's wheels put it.
CUDA_LIBRARIES = {
    "cuda_runtime": ["libcudart.so.12"],
    "cublas": ["libcublas.so.12", "libcublasLt.so.12"],
    "cufft": ["libcufft.so.11"],
    "cusolver": ["libcusolver.so.11"],
    "cusparse": ["libcusparse.so.12"],
    "cudnn": ["libcudnn.so.9"],
    "nvjitlink": ["libnvJitLink.so.12"],
}
FIND_CUDA = """
import ctypes, sys
from trainer.models import backend
if sys.argv[2] == "True":
    backend.preload_libraries()
ctypes.CDLL(sys.argv[1])._ZN3tsl8internal9DsoLoader22TryDlopenCUDALibrariesEv((ctypes.c_int * 8)())
"""


@pytest.mark.extended
def test_tensorflows_own_loader_finds_every_cuda_library(tmp_path):
    """The libraries are empty stand-ins with the right names."""
    for package, names in CUDA_LIBRARIES.items():
        (folder := tmp_path / "nvidia" / package / "lib").mkdir(parents=True)
        for name in names:
            build = ["cc", "-shared", f"-Wl,-soname,{name}", "-o", folder / name, "-xc", os.devnull]
            subprocess.run(build, check=True)
    (framework := tmp_path / "tensorflow/libtensorflow_framework.so.2").parent.mkdir()
    framework.symlink_to(Path(tf.__file__).with_name(framework.name))
    env = {"PYTHONPATH": f"{tmp_path}:{toys.ROOT}", "TF_CPP_VMODULE": "dso_loader=1"}

    def log(preload):
        command = [sys.executable, "-c", FIND_CUDA, framework, str(preload)]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr

    assert "Could not load dynamic library 'libcusolver.so.11'" in log(preload=False)
    assert "Could not load" not in (preloaded := log(preload=True))
    assert "opened dynamic library libcusolver.so.11" in preloaded


@pytest.mark.parametrize(
    ("capability", "precision"), [((8, 0), "bfloat16"), ((7, 5), "float16"), ((6, 1), "float32")]
)
def test_two_gpus_are_mirrored_in_the_precision_of_the_older(monkeypatch, capability, precision):
    gpus = [{"compute_capability": (9, 0)}, {"compute_capability": capability}]
    for listing in ("list_physical_devices", "list_logical_devices"):
        monkeypatch.setattr(tf.config, listing, lambda kind: gpus if kind == "GPU" else [])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: gpu)
    monkeypatch.setattr(devices, "mirrored", lambda: "mirrored")
    assert connect() == devices.Devices("mirrored", "GPU", precision, True, 10)
