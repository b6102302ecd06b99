"""Times `step()` beside its peers in one run, and writes a table and a chart.

python -m benchmarks.steps [SECTION ...] [--optimizer NAME] [--workload NAME] [--device cuda]
"""

import argparse
import gc
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

import optdsl.optim
from benchmarks import report
from benchmarks.cases import Case, Factory, all_cases, compiling_peers
from benchmarks.report import Result
from optdsl.compiler import units_of
from optdsl.frontend import analyse, read_source
from optdsl.resources import folder
from optdsl.tools import timing
from optdsl.tools.costs import Costs
from optdsl.tools.workloads import WORKLOADS, make_params


@cache
def _bytes_per_element(name: str, rank: int, dtype: str) -> int:
    """What the schedule's sweeps move, with default options."""
    stem = getattr(optdsl.optim, name).rule.package.rpartition(".")[2]
    program = analyse(read_source(folder("specs") / f"{stem}.opt")).program
    assert program is not None
    unit = next(unit for unit in units_of(program) if unit.variant.serves(rank))
    return sum(sweep.bytes_per_element for sweep in Costs(program, unit, {}, dtype).sweeps)


def _started(factory: Factory, params: list[torch.nn.Parameter]) -> timing.Step:
    step = factory(params).step
    step()
    return step


def measure(case: Case, device: str, seconds: float) -> Result:
    by_dtype = {
        dtype: make_params(case.workload, dtype, device) for dtype in {torch.float32, case.dtype, case.peer_dtype}
    }
    params, own = by_dtype[torch.float32], by_dtype[case.dtype]
    ours = getattr(optdsl.optim, case.name)(own, **case.options)
    ours.preinitialize()
    # The first step allocates the scratch that the kernels keep, so it shows their peak.
    extra = {"optdsl": timing.peak_bytes(ours.step, device)}
    steps: dict[str, timing.Step] = {"optdsl": ours.step}
    steps |= {label: _started(peer, by_dtype[case.peer_dtype]) for label, peer in case.peers.items()}
    if case.section == "adafactor":
        extra |= {label: timing.peak_bytes(steps[label], device) for label in case.peers}
    times = timing.time_steps({**steps, "floor": timing.floor_step(params)}, device, seconds)
    floor = times.pop("floor")
    dtype = str(case.dtype).removeprefix("torch.")
    moved = sum(param.numel() * _bytes_per_element(case.name, param.ndim, dtype) for param in own)
    floor_rate = sum(param.numel() for param in params) * timing.FLOOR_BYTES_PER_FLOAT32 / floor
    size = sum(param.nbytes for param in own)
    return Result(
        case, times, floor, moved, moved / times["optdsl"] / floor_rate, {k: v / size for k, v in extra.items()}
    )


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
    results = []
    for case in cases:
        peers = case.peers | (compiling_peers(case) if arguments.compile else {})
        results.append(measure(replace(case, peers=peers), arguments.device, arguments.seconds))
        print(report.line(results[-1]), flush=True)
        # Optimizers and their bound steps form cycles, and each holds up to a few gigabytes.
        gc.collect()
    if arguments.out:
        report.write(arguments.out, results, arguments.device)
        print(f"wrote {arguments.out}")


if __name__ == "__main__":
    main()
