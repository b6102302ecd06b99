"""Compiles a step's kernels for a GPU that isn't there, by the launcher's own route, and reads the result.

Triton compiles only if TRITON_INTERPRET was unset when it was imported, so `compile_apart` starts a process.
"""

import contextlib
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.kernels.cases import Case
from optdsl.runtime.backends.triton.backend import TritonBackend
from optdsl.runtime.backends.triton.launch import Launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_EXECUTABLE = 4


class Compiled(NamedTuple):
    name: str
    tile: list[int]
    vector: int
    registers: int
    spilled: int  # Bytes of stack for each thread.
    instructions: int  # In the machine code, whether they run once, in a loop or never.
    # The widths in bits of the instructions that reach global memory, each with how many there are.
    loads: dict[str, int]
    stores: dict[str, int]
    inexact: list[str]  # Instructions that approximate a division or a root, or flush subnormals.
    atomics: bool
    offset_types: list[str]


def compile_apart(cases: Sequence[Case], environment: Mapping[str, str] = os.environ) -> Iterator[list[Compiled]]:
    """For each case, the kernel of each launch."""
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    variables = {name: value for name, value in environment.items() if name != "TRITON_INTERPRET"}
    with subprocess.Popen(command, env=variables, cwd=root, stdin=PIPE, stdout=PIPE, text=True) as process:
        assert process.stdin and process.stdout
        with process.stdin:
            json.dump(list(map(asdict, cases)), process.stdin)
        for line in process.stdout:
            yield [Compiled(*each) for each in json.loads(line)]
    if process.returncode:
        raise RuntimeError("a case did not compile: its error is above")


@dataclass
class Driver:
    """As much of a driver as compiling needs. Triton keeps its kernels by device, so each target is one."""

    target: str

    def get_current_target(self) -> Any:
        return TARGETS[self.target]

    def get_current_device(self) -> int:
        return list(TARGETS).index(self.target)

    def get_current_stream(self, device: int) -> int:
        return 0


@contextlib.contextmanager
def on_cpu_tensors(driver: Driver) -> Iterator[None]:
    """Has the Triton back end take CPU tensors, and compile and launch its kernels through `driver`."""
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(TritonBackend, "can_run_on"),
        mock.patch("optdsl.runtime.backends.triton.launch.check_device"),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
    ):
        yield


def _launches_of(case: Case) -> list[Launch]:
    with on_cpu_tensors(Driver(case.target)), mock.patch.object(Launch, "load"):
        return case.launches(case.optimizer())


def _from_nvidia(code: Mapping[str, Any], has_dead_lanes: bool) -> tuple[Any, ...]:
    """The PTX keeps accesses that a constant mask switches off. The machine code doesn't, but is slow to list."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(code["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", *["-sass"] * has_dead_lanes, cubin.name]
        listing = subprocess.check_output(command, text=True)
    [(registers, stack)] = re.findall(r"REG:(\d+) STACK:(\d+)", listing)

    def widths(access: str) -> Counter[int]:
        if has_dead_lanes:
            found = re.findall(rf"\b{access.upper()}G\.E(?:\.[US]?(8|16|64|128))?\b", listing)
            return Counter(int(bits or 32) for bits in found)
        found = re.findall(rf"\b{access}\.global[.\w:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", code["ptx"])
        return Counter(int(count or 1) * int(bits) for count, bits in found)

    inexact = re.findall(r"\b(?:div\.(?:full|approx)|sqrt\.approx|(?:div|sqrt)\.rn\.ftz)[.\w]*", code["ptx"])
    return int(registers), int(stack), _instructions(code["cubin"]), widths("ld"), widths("st"), sorted(set(inexact))


def _instructions(cubin: bytes) -> int:
    """A cubin is a 64-bit ELF file, and each instruction in its executable sections takes 16 bytes."""
    start, size, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    sections = (struct.unpack_from("<8xQ16xQ", cubin, start + at * size) for at in range(count))
    return sum(length // 16 for flags, length in sections if flags & _EXECUTABLE)


def _from_amd(code: Mapping[str, Any]) -> tuple[Any, ...]:
    [registers] = re.findall(r"\.vgpr_count:\s+(\d+)", code["amdgcn"])
    [stack] = re.findall(r"\.private_segment_fixed_size:\s+(\d+)", code["amdgcn"])

    def widths(access: str) -> Counter[int]:
        found = re.findall(rf"global_{access}_[us]?(byte|short|dword)(?:x(\d))?", code["amdgcn"])
        return Counter({"byte": 8, "short": 16, "dword": 32}[unit] * int(count or 1) for unit, count in found)

    instructions = re.findall(r"^\t[a-z]\w*_\w+", code["amdgcn"], re.MULTILINE)
    return int(registers), int(stack), len(instructions), widths("load"), widths("store"), []


def _compiled(launch: Launch) -> tuple[Any, ...]:
    kernel, config = launch.compile(), launch.arguments[3]
    code, tile = kernel.asm, [config.matrices, config.rows, config.columns]
    offsets = re.findall(r"tt\.addptr .*: tensor<\S*ptr<b?f\d+>>, tensor<\S*x(i\d+)>", code["ttir"])
    machine = _from_nvidia(code, any(config.sides)) if "ptx" in code else _from_amd(code)
    if machine[1] and (roomier := launch.with_all_registers()):  # As `Launch.load` does, where a driver tells of it.
        return _compiled(roomier)
    return kernel.name, tile, config.vector, *machine, "tt.atomic" in code["ttir"], sorted(set(offsets))


if __name__ == "__main__":
    for each in json.load(sys.stdin):
        print(json.dumps(list(map(_compiled, _launches_of(Case(**each))))), flush=True)
