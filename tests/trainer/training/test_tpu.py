"""The steps that a command would run, through the real TPU compiler. It needs no TPU."""

import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from beam_pipelines.core.tokenizers.building import from_wordpiece
from benchmarks import accelerator_export
from tests.trainer import corpora, toys
from tests.trainer.training.stablehlo import export_steps, up_to_the_loop
from trainer.distill import DistillOptions, distill
from trainer.finetune import finetune
from trainer.models.model import build_model
from trainer.train import TrainOptions
from trainer.training.data.batches import EvalBatches, train_batches
from trainer.training.devices import Devices
from trainer.training.optimizer import AdamW
from trainer.training.step import EvalSteps, TrainSteps

# The CPU's compiler shows only that a step is whole StableHLO, not that a TPU's would take it.
TARGET = "cpu" if os.environ.get("RONDINE_WITHOUT_LIBTPU") else "v5e"
pytestmark = pytest.mark.extended

DEVICES = {"v5e": "TPU v5 lite", "cpu": "cpu"}
V5E_BYTES = 16 * 2**30
SMALL = {"layers": 1, "heads": 2, "width": 16, "dropout": 0.1, "train_batch_size": 8}
# The flags of rondine-train. A batch is one chip's.
RUNS = {
    "bert": {"model": "bert-tiny", **SMALL, "layers": 2, "gradient_accumulation_steps": 2},
    "modernbert": {"model": "modernbert-tiny", **SMALL, "layers": 2},
    "bart": {"model": "bart-tiny", **SMALL},
    "gpt": {"model": "gpt-nano", **SMALL},
}
# The configs of families that have no preset.
SIBLINGS = {
    "roberta": {"model_type": "roberta", **toys.SIZES},
    "distilbert": {
        "model_type": "distilbert",
        "dim": 16,
        "n_layers": 1,
        "n_heads": 2,
        "hidden_dim": 32,
    },
}


@pytest.fixture(scope="module")
def jax_python():
    python = toys.ROOT / ".venv-jax" / "bin" / "python"
    if not python.exists():
        pytest.skip("needs the TPU compiler: run `make tpu-compiler`")
    return python


def assert_compiles(command, target, jax_python, folder):
    script = [jax_python, Path(__file__).with_name("tpu_compiler.py"), target]
    # It must neither ask a metadata server what it runs on, nor look for a TPU.
    env = {"TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu", "TPU_LOG_DIR": "disabled"}
    env |= {"TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost"}
    printed = subprocess.check_output(
        [*script, *export_steps(command, folder).files], env=os.environ | env
    )
    train, evaluation = map(json.loads, printed.splitlines())
    print(f"train: {train}\neval: {evaluation}")
    assert train["device"] == DEVICES[target]
    assert train["flops"] > evaluation["flops"] > 0
    assert train["bytes"] < V5E_BYTES


@pytest.mark.parametrize("target", [TARGET])
@pytest.mark.parametrize("family", RUNS)
def test_pre_training_compiles(family, target, dataset, jax_python, tmp_path):
    flags = {"data": dataset, **RUNS[family]}
    assert_compiles(lambda: toys.train(tmp_path / "model", **flags), target, jax_python, tmp_path)


@pytest.mark.parametrize("target", [TARGET])
def test_fine_tuning_compiles(target, classifier, jax_python, tmp_path):
    options = replace(classifier, model_dir=tmp_path / "model")
    assert_compiles(lambda: finetune(options), target, jax_python, tmp_path)


def test_the_accelerator_benchmark_runs_on_a_cpu(dataset, jax_python, peer_python, tmp_path):
    flags = {"model": "modernbert-tiny", **SMALL}
    options = TrainOptions(data=[dataset], model_dir=tmp_path / "model", **flags)
    accelerator_export.export(options, tmp_path / "exported" / "tiny")
    script = [jax_python, toys.ROOT / "benchmarks" / "accelerator.py", tmp_path / "exported"]
    flags = ["--seconds=0", "--nocompile", f"--peer_python={peer_python}"]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([*script, *flags], env=env, text=True)
    loss = re.fullmatch(r"tiny on cpu: .* a ratio of .* random weights is ([\d.]+)\.\n", printed)[1]
    # Weights that are nearly zero guess every piece alike.
    assert float(loss) == pytest.approx(np.log(len(toys.PIECES)), abs=0.1)


@pytest.fixture(scope="module")
def two_chips():
    """The real TPUStrategy. Its variables and inputs lie on the CPU, so it can only trace."""
    host = "/job:localhost/replica:0/task:0/device:"
    chips = [SimpleNamespace(name=f"{host}TPU:{n}") for n in range(2)]
    cpus = [f"{host}CPU:{n}" for n in range(2)]
    system = tf.tpu.experimental.TPUSystemMetadata(2, 1, 2, None, chips)
    strategy = tf.distribute.TPUStrategy(mock.Mock(get_tpu_system_metadata=lambda: system))
    strategy.extended._tpu_devices = np.array(cpus, object)[:, None]
    strategy.extended._device_input_worker_devices = {cpus[0]: cpus}
    return Devices(strategy, "TPU", "bfloat16", steps_per_call=100)


def assert_traces(command, devices):
    plan, objective = up_to_the_loop(command)
    options, start = plan.options, plan.start
    with devices.strategy.scope():
        model = build_model(start.config, devices.precision)
        optimizer = AdamW(model, options)
    batches = train_batches(objective, devices, options, 8, 0)
    arguments = (batches, tf.constant(0), tf.constant(2), tf.zeros(100), tf.constant(0.0))
    held_out = next(iter(EvalBatches(objective, devices, 8, None)))
    for step in (
        TrainSteps(model, objective, optimizer, devices, 1)._call.get_concrete_function(*arguments),
        EvalSteps(model, objective, devices)._call.get_concrete_function(held_out),
    ):
        graph = step.graph.as_graph_def()
        bodies = [graph.node, *(function.node_def for function in graph.library.function)]
        ops = [node.op for body in bodies for node in body]
        assert ops.count("TPUReplicateMetadata") == 1 and "CrossReplicaSum" in ops


@pytest.mark.parametrize("family", [*RUNS, *SIBLINGS])
def test_pre_training_traces_under_tpu_strategy(family, two_chips, dataset, tmp_path):
    flags = RUNS.get(family) or {**SMALL, "model": tmp_path / "config.json"}
    (tmp_path / "config.json").write_text(json.dumps(SIBLINGS.get(family)))
    assert_traces(lambda: toys.train(tmp_path / "model", data=dataset, **flags), two_chips)


def test_fine_tuning_traces_under_tpu_strategy(two_chips, classifier, tmp_path):
    assert_traces(lambda: finetune(replace(classifier, model_dir=tmp_path / "model")), two_chips)


@pytest.mark.parametrize("target", [TARGET])
def test_distilling_compiles_and_traces(target, two_chips, classifier, jax_python, tmp_path):
    posts = corpora.write_posts(tmp_path / "posts", train=toys.posts(200, longest=7))
    flags = {"teacher": classifier.model_dir, "data": posts, "train_batch_size": 8}
    options = DistillOptions(model_dir=tmp_path / "model", **flags)
    assert_compiles(lambda: distill(options), target, jax_python, tmp_path)
    assert_traces(lambda: distill(options), two_chips)


if os.environ.get("RONDINE_LARGE"):

    def test_bert_base_with_128_000_pieces_compiles_for_v5e(jax_python, tmp_path):
        tokenizer = from_wordpiece([*toys.PIECES, *map(str, range(128_000 - len(toys.PIECES)))])
        records = {"layout": "pairs", "max_seq_length": 128, "max_predictions_per_seq": 20}
        data = toys.write_dataset(tmp_path / "data", tokenizer=tokenizer, **records)
        flags = {"data": data, "model": "bert-base", "train_batch_size": 32}
        assert_compiles(
            lambda: toys.train(tmp_path / "model", **flags), "v5e", jax_python, tmp_path
        )
