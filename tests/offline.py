"""Compiles a function for an NVIDIA GPU that is not here, with the CUDA plugin's own compiler.

XLA compiles for a description of a device as it would for the device, Mosaic's passes, libdevice and ptxas included.
Nothing is run. It needs four wheels, of which the first two have jaxlib's version:

    pip install --no-deps jax-cuda13-plugin==VERSION jax-cuda13-pjrt==VERSION nvidia-cuda-nvcc nvidia-nvvm

With only those, set JAX_PLATFORMS=cpu, or every process will log that CUDA's libraries are missing.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jaxlib.xla_client
from jax._src.interpreters import mlir
from jax._src.lib import cuda_path
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core as mosaic_core
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.extend.backend import get_compile_options
from jaxlib.mlir import ir

AVAILABLE = cuda_path is not None and importlib.util.find_spec("jax_cuda13_plugin") is not None


class CompilationError(Exception):
    """Holds what the compiler printed."""


class Architecture(NamedTuple):
    major: int
    minor: int
    shared_bytes_per_multiprocessor: int
    threads_per_multiprocessor: int

    @property
    def shared_bytes_per_block(self):
        """The driver keeps 1 KiB for itself."""
        return self.shared_bytes_per_multiprocessor - 1024


ARCHITECTURES = {
    "sm_80": Architecture(8, 0, 164 * 1024, 2048),
    "sm_86": Architecture(8, 6, 100 * 1024, 1536),
    "sm_89": Architecture(8, 9, 100 * 1024, 1536),
    "sm_90": Architecture(9, 0, 228 * 1024, 2048),
    "sm_100": Architecture(10, 0, 228 * 1024, 2048),
    "sm_120": Architecture(12, 0, 100 * 1024, 1536),
}


class Kernel(NamedTuple):
    """`registers` and `spill_bytes`, stores and loads together, are for one thread. `shared_bytes` is for a block."""

    ptx: str
    registers: int
    spill_bytes: int
    shared_bytes: int


def compile_for(architecture, function, *arguments, compiler_options=None):
    """The function's Mosaic kernels, in the order lowered. The arguments are those of `jax.jit(function).trace`.

    Raises what JAX raises if the function cannot be lowered, and `CompilationError` if it cannot then be compiled.
    """
    program, shared_bytes = _lower(ARCHITECTURES[architecture], function, arguments)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Mosaic looks here for ptxas and libdevice first, and otherwise might find another toolkit's.
        (folder / "cuda_sdk_lib").symlink_to(Path(cuda_path).resolve())
        # The plugin gives ptxas the first architecture that it met, whichever is asked for later, and dumps nothing
        # for a kernel that it has seen. So each compilation has its own process.
        compiler = subprocess.run(
            [sys.executable, __file__, architecture, json.dumps(compiler_options or {})],
            input=program,
            cwd=folder,
            env=os.environ | {"JAX_PLATFORMS": "cpu", "MOSAIC_GPU_DUMP_TO": name},
            capture_output=True,
            text=True,
        )
        if compiler.returncode:
            raise CompilationError(compiler.stderr)
        return [_read_kernel(folder, kernel, size) for kernel, size in shared_bytes.items()]


def _lower(card, function, arguments):
    """The program as StableHLO, and each kernel's shared memory by the name of its dumps."""
    serialise = mosaic_core._run_serde_pass
    shared_bytes = {}

    def note(module, **options):
        name = f"kernel_{len(shared_bytes)}"
        shared_bytes[name] = _shared_bytes(module)
        # Dumps take the second name in jax 0.11.2, and in 0.12.2 the first with a number after it.
        module.operation.attributes["sym_name"] = ir.StringAttr.get(name)
        module.operation.attributes["mosaic_gpu.dump_basename"] = ir.StringAttr.get(f"{name}_0")
        return serialise(module, **options)

    # Mosaic asks the default device for its architecture and its shared memory, whatever it is lowering for.
    with (
        mock.patch.object(mosaic_utils, "_infer_arch", lambda: (card.major, card.minor)),
        mosaic_core.artificial_shared_memory_limit(card.shared_bytes_per_block),
        mock.patch.object(mosaic_core, "_run_serde_pass", note),
    ):
        # A new function, since JAX would reuse the lowering of one that it knew.
        traced = jax.jit(lambda *same: function(*same)).trace(*arguments)
        return traced.lower(lowering_platforms=("cuda",)).as_text(), shared_bytes


def _shared_bytes(module):
    """Mosaic's shared memory is dynamic, so the launch knows its size and ptxas does not."""
    functions = (op for op in module.body if op.operation.name == "func.func" and not op.is_external)
    (launch,) = (op for function in functions for op in function.body.blocks[0] if op.operation.name == "gpu.launch")
    return launch.dynamicSharedMemorySize.owner.attributes["value"].value


def _read_kernel(folder, name, shared_bytes):
    (ptx,) = folder.glob(f"{name}_*.ptx")
    log = ptx.with_suffix(".ptxas").read_text()
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    spill_bytes = sum(map(int, re.findall(r"(\d+) bytes spill", log)))
    return Kernel(ptx.read_text(), registers, spill_bytes, shared_bytes)


def _device(architecture):
    """A device that can be compiled for. Its speeds and sizes guide only XLA's fusion, and are no real card's."""
    card = ARCHITECTURES[architecture]
    features = "ACCELERATED_FEATURES" if card.major >= 9 else "NONE"
    description = f"""
        platform_name: "CUDA"
        device_description_str: "{architecture}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {card.major} minor: {card.minor} feature_extension: {features} }}
            shared_memory_per_block: 49152
            shared_memory_per_block_optin: {card.shared_bytes_per_block}
            shared_memory_per_core: {card.shared_bytes_per_multiprocessor}
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: {card.threads_per_multiprocessor}
            registers_per_block_limit: 65536
            registers_per_core_limit: 65536
            thread_dim_limit_x: 1024
            thread_dim_limit_y: 1024
            thread_dim_limit_z: 64
            block_dim_limit_x: {2**31 - 1}
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            core_count: 100
            fpus_per_core: 128
            clock_rate_ghz: 1.5
            l2_cache_size: {2**25}
            memory_bandwidth: {10**12}
            device_memory_size: {2**35}
        }}
    """
    return topologies.get_topology_desc(architecture, "cuda", target_config=description, topology="1x1x1").devices[0]


def _compile(architecture, compiler_options, program):
    device = _device(architecture)
    options = get_compile_options(num_replicas=1, num_partitions=1, env_options_overrides=compiler_options)
    with mlir.make_ir_context():
        module = ir.Module.parse(program)
        device.client.compile(module, jaxlib.xla_client.DeviceList((device,)), options)


if __name__ == "__main__":
    _compile(sys.argv[1], json.loads(sys.argv[2]), sys.stdin.read())
