"""Compiles what the Triton back end would launch, with no GPU, and prints each kernel's resources as JSON.

Usage: python -m tests.kernels.compile_triton CAPABILITY DTYPE WIDTH CHANNELS STATES
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from brainscale.kernels import check
from brainscale.kernels import triton as backend


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "target": re.search(r"\.target (sm_\d+)", ptx)[1],
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]),
        "shared_bytes": kernel.metadata.shared,
        "atomics": len(re.findall(r"\b(atom|red)\.", ptx)),
    }


def compile_all(capability, dtype, width, channels, states):
    """Runs a block's two passes with each launch turned into Triton's warm-up, which only compiles."""
    target, kernels = GPUTarget("cuda", capability, 32), []
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )

    def warm_up(kernel, programs, *arguments, **constants):
        kernels.append(
            kernel.run(*arguments, grid=(programs,), warmup=True, enable_fp_fusion=True, **constants)
        )

    def block(x, weights):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            return backend.block(x, weights)

    backend.conv.launch = backend.scan.launch = warm_up
    check.results(block, *check.example(1, 2100, width, channels, states), "cpu")
    return kernels


if __name__ == "__main__":
    capability, dtype, *sizes = sys.argv[1:]
    print(json.dumps([resources(kernel) for kernel in compile_all(int(capability), dtype, *map(int, sizes))]))
