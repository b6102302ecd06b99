"""Prints tables about the Triton kernels. It needs no GPU, and times nothing on one."""

import argparse
import os

# Triton reads this when it is imported. Compiling is done in another process.
os.environ["TRITON_INTERPRET"] = "1"

from benchmarks.kernels import tables
from optdsl.tools.workloads import WORKLOADS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument(
        "table",
        nargs="?",
        default="steps",
        choices=("steps", "launches", "host", "bundled"),
        help="a row for each workload (the default); for each launch; for the host's work; for each spec and format",
    )
    parser.add_argument("--optimizers", nargs="+", metavar="NAME", help="by default Adafactor, or all for `bundled`")
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["gpt2", "resnet50", "odd", "lora", "tiny"]
    )
    parser.add_argument("--formats", nargs="+", choices=tables.FORMATS, default=[*tables.FORMATS], help="for `bundled`")
    arguments = parser.parse_args()
    if arguments.table == "bundled":
        return tables.bundled(arguments.optimizers, arguments.formats)
    getattr(tables, arguments.table)(arguments.optimizers or ["Adafactor"], arguments.workloads)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
