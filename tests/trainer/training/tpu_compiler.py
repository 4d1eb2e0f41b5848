"""Compiles StableHLO files for a TPU v5e, with no TPU. It runs in the environment that has JAX.

The arguments are the target, v5e or cpu, and the files. It prints one line of JSON for each file.
"""

import json
import sys
from pathlib import Path

import jax
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax.experimental import topologies

target, *paths = sys.argv[1:]
if target == "v5e":
    chip = topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    compile_module = chip.client.compile
else:
    chip = jax.devices(target)[0]
    compile_module = chip.client.compile_and_load
for path in map(Path, paths):
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(path.read_text())
        options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
        program = compile_module(module, xla_client.DeviceList((chip,)), options)
    memory = program.get_compiled_memory_stats()
    used = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    used += memory.output_size_in_bytes - memory.alias_size_in_bytes
    flops = program.cost_analysis()["flops"]
    print(json.dumps({"device": chip.device_kind, "flops": flops, "bytes": used}))
