"""Exports the steps that a command would run, for a compiler or a device that JAX reaches."""

import math
import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from trainer.models.model import build_model
from trainer.training import loop
from trainer.training.data.batches import EvalBatches, train_batches
from trainer.training.optimizer import AdamW
from trainer.training.step import EvalSteps, TrainSteps


def up_to_the_loop(command):
    with (
        mock.patch.object(loop, "fit", side_effect=InterruptedError) as fit,
        pytest.raises(InterruptedError),
    ):
        command()
    plan, task = fit.call_args.args[:2]
    return plan, task


def export_steps(command, folder):
    """Writes the training and evaluation steps of `command` as StableHLO, in bfloat16."""
    plan, objective = up_to_the_loop(command)
    options, start = plan.options, plan.start
    devices = replace(plan.devices, precision="bfloat16", tunes_for_cpu=False)
    size = plan.schedule.train_batch_size
    model = build_model(start.config, devices.precision)
    training = TrainSteps(model, objective, AdamW(model, options), devices, options.random_seed)
    batch = next(train_batches(objective, devices, options, size, 0))
    steps = {
        "train": (training, (batch, tf.constant(1), tf.constant(1e-4), tf.constant(0.0))),
        "eval": (
            EvalSteps(model, objective, devices),
            (next(iter(EvalBatches(objective, devices, size, None))),),
        ),
    }
    for name, (step, arguments) in steps.items():
        function = tf.function(step.replica_step, jit_compile=True, autograph=False)
        text = function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
        assert "bf16" in text
        (folder / f"{name}.mlir").write_text(in_jaxs_dialect(text))
    files = [folder / f"{name}.mlir" for name in steps]
    return SimpleNamespace(
        files=files, plan=plan, train_arguments=steps["train"][1], score_names=training._score_names
    )


def in_jaxs_dialect(text):
    """TensorFlow's MLIR is older: it has an op for a plain copy, and packs booleans into bits."""

    def unpack(constant):
        count = math.prod(map(int, constant[2].split("x")))
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(constant[1]), np.uint8), bitorder="little")
        return f'"0x{bits[:count].tobytes().hex()}"> : tensor<{constant[2]}xi1>'

    text = text.replace("mhlo.copy", "stablehlo.convert")
    return re.sub(r'"0x(\w+)"> : tensor<([\dx]+)xi1>', unpack, text)
