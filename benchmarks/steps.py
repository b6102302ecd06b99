"""Times `step()` beside its peers in one run, and writes a table and a chart.

python -m benchmarks.steps [SECTION ...] [--optimizer NAME] [--workload NAME] [--device cuda]
"""

import argparse
import gc
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.cases import Case, all_cases, compiling_peers
from benchmarks.gpu_timing import copier
from benchmarks.report import Result
from optdsl import interpret
from optdsl.compiler import units_of
from optdsl.loading.wrappers import program_of
from optdsl.passes.family import family_of
from optdsl.tools import timing
from optdsl.tools.costs import Costs
from optdsl.tools.workloads import WORKLOADS, make_params


@cache
def _bytes_per_element(cls: type, rank: int, dtype: str, in_8_bits: bool, exact_weights: bool) -> float:
    """What the schedule's sweeps move, with default options."""
    family, total = family_of(program_of(cls)), 0.0
    for member in (*family.measures, family):
        unit = next(unit for unit in units_of(member) if unit.variant.serves(rank))
        costs = Costs(member.program, unit.viewed or unit, {}, dtype, in_8_bits, exact_weights)
        total += sum(sweep.bytes_per_element for sweep in costs.sweeps)
    return total


@cache
def _seen_rank(cls: type, shape: torch.Size) -> int:
    program = program_of(cls)
    return len(interpret.seen_as(program, interpret.settings_of(program, {}), tuple(shape)).shape)


def _laid_out(param: torch.nn.Parameter, layout: Callable[[torch.Tensor], torch.Tensor]) -> torch.nn.Parameter:
    assert param.grad is not None
    copy = torch.nn.Parameter(layout(param.detach().clone()))
    copy.grad = layout(param.grad.clone())
    return copy


def measure(case: Case, device: str, seconds: float) -> Result:
    def grouped(params: list[torch.nn.Parameter]) -> list[Any]:
        return [{"params": [param]} for param in params] if case.group_for_each else params

    by_dtype = {
        dtype: make_params(case.workload, dtype, device) for dtype in {torch.float32, case.dtype, case.peer_dtype}
    }
    params, own = by_dtype[torch.float32], by_dtype[case.dtype]
    if case.layout:
        own = [_laid_out(param, case.layout) for param in own]
    ours = timing.in_training(case.make(case.cls, grouped(own), **case.options))
    ours.preinitialize()
    # The first step allocates the scratch that the kernels keep, so it shows their peak.
    extra = {"optdsl": timing.peak_bytes(ours.step, device)}
    peers = {label: timing.in_training(peer(grouped(by_dtype[case.peer_dtype]))) for label, peer in case.peers.items()}
    for peer in peers.values():
        peer.step()
    if case.section == "adafactor":
        extra |= {label: timing.peak_bytes(peer.step, device) for label, peer in peers.items()}
    steps = {label: each.step for label, each in {"optdsl": ours, **peers}.items()}
    before = case.change(own, [ours, *peers.values()])
    times = timing.time_steps({**steps, "floor": timing.floor_step(params)}, device, seconds, before)
    floor = times.pop("floor")

    storage = str(case.dtype).removeprefix("torch."), "state_dtype" in case.options, "exact_weights" in case.options
    cls = case.cls
    moved = sum(param.numel() * _bytes_per_element(cls, _seen_rank(cls, param.shape), *storage) for param in own)
    moved += sum(param.nbytes for param in own) * ("max_grad_norm" in case.options)
    if device == "cpu":
        queued, limit = {}, sum(param.numel() for param in params) * timing.FLOOR_BYTES_PER_FLOAT32 / floor
    else:
        queued = {label: copier(device).queued_seconds(step, times[label], before) for label, step in steps.items()}
        limit = copier(device).bytes_per_second
    size = sum(param.nbytes for param in own)
    return Result(case, times, queued, floor, moved, limit, {label: each / size for label, each in extra.items()})


def measure_each(cases: Iterable[Case], device: str, seconds: float) -> list[Result]:
    results = []
    for case in cases:
        results.append(measure(case, device, seconds))
        print(report.line(results[-1]), flush=True)
        # Optimizers and their bound steps form cycles, and each holds up to a few gigabytes.
        gc.collect()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(report.SECTIONS)}")
    parser.add_argument("--optimizer", action="append", help="only this optimizer")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="only this workload")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=3, help="to time each row for, at least")
    parser.add_argument("--compile", action="store_true", help="add torch.compile and HeavyBall, which take minutes")
    parser.add_argument("--out", type=Path, help="write the table here as Markdown, and the chart beside it")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(report.SECTIONS):
        parser.error(f"there is no section {', '.join(unknown)}")

    warnings.filterwarnings("ignore", module="torch.profiler")
    cases = [
        case
        for case in all_cases(on_gpu=arguments.device != "cpu")
        if case.section in (arguments.sections or report.SECTIONS)
        and case.name in (arguments.optimizer or [case.name])
        and case.workload in (arguments.workload or WORKLOADS)
    ]
    if arguments.compile:
        cases = [replace(case, peers=case.peers | compiling_peers(case)) for case in cases]
    results = measure_each(cases, arguments.device, arguments.seconds)
    if arguments.out:
        report.write(arguments.out, results, arguments.device)
        print(f"wrote {arguments.out}")


if __name__ == "__main__":
    main()
