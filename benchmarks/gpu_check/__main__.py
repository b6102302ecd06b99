"""Tests and times the GPU back ends on real hardware, in stages, and keeps a report that is current at every moment."""

import argparse
import os
import sys
from importlib.metadata import packages_distributions, version
from pathlib import Path

import torch

from benchmarks.gpu_check.runner import run
from benchmarks.gpu_check.stages import LIMIT, stages

# A process that tests takes about a gigabyte on the card, beside its tensors.
_BYTES_FOR_A_PROCESS = 2 << 30


def main() -> int:
    known = {stage.name: stage for stage in stages()}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="run only these, and keep the others' results")
    parser.add_argument("--list", action="store_true", help=f"list the stages, each of which is stopped at {LIMIT} s")
    parser.add_argument("--report", type=Path, default=Path("reports/gpu-check.md"), help="(default: %(default)s)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.stages if name not in known]:
        parser.error(f"there is no stage {', '.join(unknown)}: choose from {', '.join(known)}")
    if arguments.list:
        print(*(f"{stage.name:10}{stage.covers}" for stage in known.values()), sep="\n")
        return 0
    if not torch.cuda.is_available():
        parser.error("it needs a GPU, and a build of torch that can use it")

    card = torch.cuda.get_device_properties()
    processes = max(1, min(len(os.sched_getaffinity(0)), card.total_memory // _BYTES_FOR_A_PROCESS))
    tritons = (f"{name} {version(name)}" for name in packages_distributions().get("triton", ()))
    machine = ", ".join([card.name, f"torch {torch.__version__}", *tritons])
    return 0 if run(stages(processes), arguments.stages or list(known), arguments.report, machine) else 1


if __name__ == "__main__":
    sys.exit(main())
