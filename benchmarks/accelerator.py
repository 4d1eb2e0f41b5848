"""Times the steps of benchmarks.accelerator_export on a GPU, beside compiled transformers.

It needs only JAX, PyTorch and transformers. Each side runs in a process of its own, in bfloat16,
with AdamW and as many real tokens. The peer's posts all have the mean length, so it pads nothing.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

_UNTIMED_STEPS = 2  # The compilers do their work in these.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exported", type=Path, help="the --output of benchmarks.accelerator_export")
    parser.add_argument("--seconds", type=float, default=10, help="for each side")
    parser.add_argument("--peer_python", default=sys.executable, help="if PyTorch is elsewhere")
    parser.add_argument("--nocompile", action="store_true", help="leave the peer uncompiled")
    parser.add_argument("--side", choices=["rondine", "transformers"], help=argparse.SUPPRESS)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        time_side = time_rondine if arguments.side == "rondine" else time_transformers
        print(json.dumps(time_side(arguments.exported / arguments.model, arguments)))
        return

    def run(python: str, side: str, model: str) -> dict:
        command = [python, "-P", __file__, *sys.argv[1:], f"--side={side}", f"--model={model}"]
        return json.loads(subprocess.check_output(command))

    for model in sorted(path.parent.name for path in arguments.exported.glob("*/train.mlir")):
        ours = run(sys.executable, "rondine", model)
        theirs = run(arguments.peer_python, "transformers", model)
        print(
            f"{model} on {ours['device']}: {ours['rate']:,.0f} tokens a second, and transformers "
            f"{theirs['rate']:,.0f}, a ratio of {ours['rate'] / theirs['rate']:.2f}. Rondine's "
            f"step reaches {ours['share_of_peak']:.0%} of the FLOP/s of a large matrix product, "
            f"and its loss on random weights is {ours['loss']:.1f}."
        )


def seconds_a_step(step: Callable[[], object], wait: Callable, seconds: float) -> float:
    """Steps are queued ten at a time, as a training loop does, and `wait` is given the last."""
    for _ in range(_UNTIMED_STEPS):
        wait(step())
    started, steps = time.monotonic(), 0
    while not steps or time.monotonic() - started < seconds:
        for _ in range(10):
            result = step()
        wait(result)
        steps += 10
    return (time.monotonic() - started) / steps


def time_rondine(folder: Path, arguments: argparse.Namespace) -> dict:
    import jax
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client

    device = jax.devices()[0]
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse((folder / "train.mlir").read_text())
        (entry,) = (op for op in module.body.operations if op.name.value == "main")
        types = [(each.shape, str(each.element_type)) for each in entry.type.inputs]
        updated = {  # The output that takes the place of each weight.
            each["alias"]["parameter_number"].value: each["output_index"][0]
            for each in module.operation.attributes["mhlo.input_output_alias"]
        }
        options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
        program = device.client.compile_and_load(module, xla_client.DeviceList((device,)), options)

    given = list(np.load(folder / "arguments.npz").values())
    assert [list(each.shape) for each in given] == [shape for shape, _ in types[: len(given)]]
    assert all(kind == "f32" for _, kind in types[len(given) :])
    # They are positive, since some are Adam's second moments.
    random = np.random.default_rng(0)
    state = [0.02 * random.random(shape, np.float32) for shape, _ in types[len(given) :]]
    with jax.enable_x64():
        inputs = [jax.device_put(np.asarray(each), device) for each in [*given, *state]]

    def step() -> jax.Array:
        outputs = program.execute(inputs)
        for argument, output in updated.items():
            inputs[argument] = outputs[output]
        return outputs[0]  # The scores, as [names, 2].

    work = read_work(folder)
    loss_total, loss_weight = np.asarray(step())[work["loss_row"]]
    seconds = seconds_a_step(step, jax.block_until_ready, arguments.seconds)

    size = 1024 if device.platform == "cpu" else 8192
    square = jax.random.normal(jax.random.key(0), (size, size), "bfloat16")
    product = seconds_a_step(lambda: square @ square, jax.block_until_ready, arguments.seconds / 5)
    return {
        "device": device.device_kind,
        "rate": work["tokens"] / seconds,
        "share_of_peak": program.cost_analysis()["flops"] / seconds / (2 * size**3 / product),
        "loss": float(loss_total / loss_weight),
    }


def time_transformers(folder: Path, arguments: argparse.Namespace) -> dict:
    import torch
    import transformers

    work, device = read_work(folder), "cuda" if torch.cuda.is_available() else "cpu"
    no_special_ids = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
    config = transformers.AutoConfig.for_model(
        **work["config"] | no_special_ids | {"pad_token_id": 0}
    )
    model = transformers.AutoModelForMaskedLM.from_config(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    forward = model if arguments.nocompile else torch.compile(model)
    shape = (work["posts"], round(work["tokens"] / work["posts"]))
    ids = torch.randint(1, config.vocab_size, shape, device=device)
    is_masked = torch.rand(shape, device=device) < work["masked"] / work["tokens"]
    labels = torch.where(is_masked, ids, -100)

    def step() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            loss = forward(input_ids=ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return {"rate": math.prod(shape) / seconds_a_step(step, torch.Tensor.item, arguments.seconds)}


def read_work(folder: Path) -> dict:
    return json.loads((folder / "work.json").read_text())


if __name__ == "__main__":
    main()
