"""Compiles the launches of a step for a GPU that isn't there, by the launcher's own route.

Triton compiles only if TRITON_INTERPRET was unset when it was imported, so the tests run this as a program.
It reads cases as JSON, and prints for each the facts about every kernel that it launches.
"""

import contextlib
import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import optdsl
from optdsl.runtime.backends.triton.backend import TritonBackend
from optdsl.runtime.backends.triton.launch import Launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@dataclasses.dataclass
class Driver:
    """As much of a driver as compiling needs. Triton keeps its kernels by device, so each target is one."""

    target: str

    def get_current_target(self):
        return TARGETS[self.target]

    def get_current_device(self):
        return list(TARGETS).index(self.target)

    def get_current_stream(self, device):
        return 0


def launches_of(case):
    """The launches of one step on CPU tensors. They are compiled, and not run."""
    dtype = getattr(torch, case["dtype"])
    params = [torch.zeros(shape, dtype=dtype) for shape in case["shapes"]]
    for param in params:
        param.grad = torch.ones_like(param)
        if order := case.get("order"):
            param.data = torch.empty_permuted(param.shape, order, dtype=dtype)
            param.grad = torch.ones_like(param.grad if case.get("row_major_gradient") else param)
    optimizer = optdsl.load(case["spec"])(params, backend="triton", **case["options"])
    getattr(optimizer, "train", list)()
    launches = []
    with (
        mock.patch.object(TritonBackend, "can_run_on"),
        mock.patch("optdsl.runtime.backends.triton.launch.check_device"),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
        mock.patch.object(Launch, "load"),
        mock.patch.object(Launch, "run", lambda launch: launches.append(launch)),
    ):
        optimizer.step()
    return launches


def nvidia_facts(kernel):
    ptx = kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    wide = r"\.global[.\w:]*\.(?:v4\.[bf]32|v2\.[bf]64)"
    return {
        "registers": int(registers),
        "spilled": int(stack),
        "wide_loads": len(re.findall(f"ld{wide}", ptx)),
        "wide_stores": len(re.findall(f"st{wide}", ptx)),
        "moves_bytes": bool(re.search(r"(?:ld|st)\.global[.\w:]*\.[bus]8\b", ptx)),
        "inexact": sorted(set(re.findall(r"\b(?:div\.(?:full|approx)|sqrt\.approx|(?:div|sqrt)\.rn\.ftz)[.\w]*", ptx))),
    }


def amd_facts(kernel):
    code = kernel.asm["amdgcn"]
    return {
        "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", code)[1]),
        "spilled": int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", code)[1]),
        "wide_loads": len(re.findall(r"global_load_dwordx4", code)),
        "wide_stores": len(re.findall(r"global_store_dwordx4", code)),
        "moves_bytes": bool(re.search(r"global_(?:load|store)_[us]?byte", code)),
        "inexact": [],
    }


def facts(launch):
    kernel, config = launch.compile(), launch.arguments[3]
    ir = kernel.asm["ttir"]
    return {
        "name": kernel.name,
        "tile": [config.matrices, config.rows, config.columns],
        "vector": config.vector,
        "atomics": "tt.atomic" in ir,
        "offset_types": sorted(set(re.findall(r"tt\.addptr .*: tensor<\S*ptr<b?f\d+>>, tensor<\S*x(i\d+)>", ir))),
        **(nvidia_facts(kernel) if "ptx" in kernel.asm else amd_facts(kernel)),
    }


def main():
    results = []
    for case in json.load(sys.stdin):
        triton.runtime.driver.set_active(Driver(case["target"]))
        results.append([facts(launch) for launch in launches_of(case)])
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
