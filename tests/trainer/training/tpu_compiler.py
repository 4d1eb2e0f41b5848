"""Compiles StableHLO files for a TPU v5e, with no TPU. It runs in the environment that has JAX.

The arguments are the target, v5e or cpu, and the files. It prints one line of JSON for each file.
"""

import json
import math
import re
import sys
from pathlib import Path

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax.experimental import topologies


def in_jaxs_dialect(text):
    """TensorFlow's MLIR is older: it has an op for a plain copy, and packs booleans into bits."""

    def unpack(constant):
        count = math.prod(map(int, constant[2].split("x")))
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(constant[1]), np.uint8), bitorder="little")
        return f'"0x{bits[:count].tobytes().hex()}"> : tensor<{constant[2]}xi1>'

    text = text.replace("mhlo.copy", "stablehlo.convert")
    return re.sub(r'"0x(\w+)"> : tensor<([\dx]+)xi1>', unpack, text)


target, *paths = sys.argv[1:]
if target == "v5e":
    chip = topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    compile_module = chip.client.compile
else:
    chip = jax.devices(target)[0]
    compile_module = chip.client.compile_and_load
for path in map(Path, paths):
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(in_jaxs_dialect(path.read_text()))
        options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
        program = compile_module(module, xla_client.DeviceList((chip,)), options)
    memory = program.get_compiled_memory_stats()
    used = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    used += memory.output_size_in_bytes - memory.alias_size_in_bytes
    flops = program.cost_analysis()["flops"]
    print(json.dumps({"device": chip.device_kind, "flops": flops, "bytes": used}))
