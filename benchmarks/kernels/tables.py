"""The tables of `python -m benchmarks.kernels`, in Markdown."""

import cProfile
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any
from unittest import mock

import torch

from benchmarks.kernels.cases import Case, class_of
from benchmarks.kernels.least import least_bytes
from benchmarks.kernels.offline import Compiled, compile_apart
from benchmarks.kernels.traffic import Traffic, traffic_of
from optdsl import optim, wrappers
from optdsl.loading.wrappers import Wrapper, program_of
from optdsl.runtime.backends.triton.launch import Launch
from optdsl.tools.trials import busiest, changes
from optdsl.tools.workloads import WORKLOADS

# They reach every path: with and without vectors, folded, and the three ways to take small matrices.
_SHAPES = [(769,), (64, 512), (127, 257), (128, 1, 1), (128, 3, 3), (128, 5, 5), (8, 7, 7)]
FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "float32": ("float32", {}),
    "bfloat16": ("bfloat16", {}),
    "exact-bfloat16-int8": ("bfloat16", {"state_dtype": "int8", "exact_weights": True}),
    "exact-float16-clipped": ("float16", {"exact_weights": True, "max_grad_norm": 1.0}),
}


def _heading(*names: str) -> None:
    _row(*names)
    print("|---" * len(names) + "|")


def _row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in cells), "|", flush=True)


def _widths(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[bits]}×{bits}" for bits in sorted(counts, key=int))


def _idle(traffic: Traffic) -> str:
    return f"{1 - traffic.busy_lanes / traffic.lanes:.1%}" if traffic.lanes else ""


def _measured(
    names: Sequence[str], workloads: Sequence[str]
) -> Iterator[tuple[str, Any, list[Launch], list[Compiled]]]:
    cases = {f"{name} on {each}": Case(name, WORKLOADS[each]) for name, each in product(names, workloads)}
    for (label, case), kernels in zip(cases.items(), compile_apart(list(cases.values())), strict=True):
        optimizer = case.optimizer()
        yield label, optimizer, case.launches(optimizer), kernels


def steps(names: Sequence[str], workloads: Sequence[str]) -> None:
    _heading(
        *(
            "Step",
            "Launches",
            "Programs",
            "Idle lanes",
            "In vectors",
            "Bytes",
            "Least",
            "Scratch",
            "Registers",
            "Spills",
        )
    )
    for label, optimizer, launches, kernels in _measured(names, workloads):
        total = Traffic(*map(sum, zip(*map(traffic_of, launches), strict=True)))
        params = optimizer.param_groups[0]["params"]
        elements = sum(param.numel() for param in params)
        extras = (each.untyped_storage() for one in launches for each in (one.scratch, *one.arguments[:3]))
        extra = sum({each.data_ptr(): each.nbytes() for each in extras}.values())
        _row(
            label,
            len(launches),
            sum(launch.programs for launch in launches),
            _idle(total),
            f"{total.lanes_in_vectors / total.busy_lanes:.0%}",
            f"{total.moved / elements:.1f}",
            f"{least_bytes(optimizer) / elements:.1f}",
            f"{extra / sum(param.nbytes for param in params):.1%}",
            max(kernel.registers for kernel in kernels),
            sum(kernel.spilled for kernel in kernels),
        )


def launches(names: Sequence[str], workloads: Sequence[str]) -> None:
    for label, _, each, kernels in _measured(names, workloads):
        print(f"\n{label}\n")
        _heading(
            "Kernel", "Tile", "Programs", "Idle lanes", "kB", "Loads", "Stores", "Instructions", "Registers", "Spills"
        )
        for launch, kernel in zip(each, kernels, strict=True):
            traffic = traffic_of(launch)
            counts = launch.programs, _idle(traffic), traffic.moved // 1000
            code = _widths(kernel.loads), _widths(kernel.stores), kernel.instructions, kernel.registers, kernel.spilled
            _row(kernel.name, "×".join(map(str, kernel.tile)), *counts, *code)


def host(names: Sequence[str], workloads: Sequence[str]) -> None:
    """A step that finds nothing changed, with its launches left out."""
    _heading("Step", "Calls", "CPU time, µs")
    for name, workload in product(names, workloads):
        optimizer, times = Case(name, WORKLOADS[workload]).optimizer(), []
        with mock.patch.object(Launch, "load", lambda launch: lambda *arguments, stream: None):
            getattr(optimizer, "train", list)()
            for _ in range(30):
                start = time.thread_time()
                for _ in range(20):
                    optimizer.step()
                times.append((time.thread_time() - start) / 20)
            with cProfile.Profile() as profile:
                optimizer.step()
        _row(f"{name} on {workload}", sum(each.callcount for each in profile.getstats()), round(min(times) * 1e6))


def bundled(names: Sequence[str] | None, formats: Sequence[str]) -> int:
    """Returns 1 if a kernel spills, or if one that was promised vectors has no 128-bit load."""
    classes = [name for name in optim.__all__ if "rule" in vars(getattr(optim, name))]
    wrapped = [f"{name}[AdamW]" for name in wrappers.__all__ if isinstance(getattr(wrappers, name), Wrapper)]
    cases = {(name, each): _busy_case(name, each) for each, name in product(formats, names or wrapped + classes)}
    _heading("Optimizer", "Format", "Kernels", "With vectors", "With 128-bit loads", "Registers", "Spills")
    failed = False
    for labels, each in zip(cases, compile_apart(list(cases.values())), strict=True):
        kernels = {repr(kernel): kernel for kernel in each}.values()
        vectors = [kernel for kernel in kernels if kernel.vector > 1]
        wide, spilled = sum("128" in kernel.loads for kernel in vectors), sum(kernel.spilled for kernel in kernels)
        _row(*labels, len(kernels), len(vectors), wide, max(kernel.registers for kernel in kernels), spilled)
        for kernel in (kernel for kernel in kernels if kernel.spilled):
            print(f"{kernel.name} spills, with tile {kernel.tile} and vectors of {kernel.vector}", file=sys.stderr)
        failed |= spilled > 0 or wide < len(vectors)
    return int(failed)


def _busy_case(name: str, storage: str) -> Case:
    """With options that switch on as much of the rule as they can."""
    cls = class_of(name)
    program = program_of(cls)
    options = busiest(program, {}, changes(program))
    shapes = [shape for shape in _SHAPES if _accepts(cls, shape, options)]
    dtype, settings = FORMATS[storage]
    return Case(name, shapes, dtype, options | settings, with_methods=True)


def _accepts(cls: Any, shape: Sequence[int], options: dict[str, Any]) -> bool:
    try:
        cls([torch.zeros(shape)], **options)
    except ValueError:
        return False
    return True
